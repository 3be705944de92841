"""From validation predictions to a model."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from calib_jax import conformal
from calib_jax._core.checks import CalibrationWarning, warn
from calib_jax._core.groups import group_codes, rows_for_a_decision
from calib_jax._core.numerics import rounding
from calib_jax.base import Fit
from calib_jax.predictions._decisions import coverage_warning
from calib_jax.predictions._model import Model
from calib_jax.predictions._site import with_baseline
from calib_jax.predictions._top_label import TopLabel, wrong_and_right
from calib_jax.predictions._types import Predictions, classes_named, groups_of, required_labels
from calib_jax.referral import certify, certify_triage
from calib_jax.selection import Selection, select_calibrator


def fit(
    predictions: Predictions,
    *,
    method: str = "auto",
    max_risk: float | None = None,
    confidence: float = 0.95,
    group: str | None = None,
    seed: int = 0,
    fits: Mapping[str, Fit] | None = None,
    positive: str | Sequence[str] | None = None,
    min_sensitivity: float | None = None,
    min_specificity: float | None = None,
    coverage: float | None = None,
    coverage_by_class: bool = False,
) -> tuple[Model, Selection]:
    """A model to `save`, and the comparison of methods behind it.

    With a decision, a random fifth of the rows or groups fits the calibrator (200 rows at least, half at most), and
    the rest fit the decisions. A triage alone on one binary score needs no split: see docs/decisions.md.

    Args:
        predictions: labelled validation predictions, from `read`.
        method: "auto" or one of `selection.METHODS`.
        max_risk: also certify a referral threshold, by `referral.certify`.
        confidence: the probability with which a certified guarantee holds.
        group: the column that names each row's patient.
        seed: fixes the split and the folds.
        fits: calibrators of your own by name, as in `selection.select_calibrator`.
        positive: the name of the class that must not be missed, or several. The default is `read`'s.
        min_sensitivity: also certify a triage for it, by `referral.certify_triage`.
        min_specificity: let that triage rule cases in as well.
        coverage: also fit LAC sets that hold the true class this often, by `conformal.fit`.
        coverage_by_class: for each class.
    """
    logits, labels = predictions.logits, required_labels(predictions)
    codes = group_codes(groups_of(predictions, group), len(labels))
    protected = classes_named(predictions, positive) or predictions.positive
    if predictions.top_only and coverage is not None:
        raise ValueError("--coverage needs every class's score, and this file has the predicted class's only.")
    targets = 1 * (logits.argmax(axis=1) == labels) if predictions.top_only else labels
    fractions = {"max_risk": max_risk, "min_sensitivity": min_sensitivity, "coverage": coverage}
    _check_requests(fractions | {"min_specificity": min_specificity}, confidence, protected, coverage_by_class)
    asked = [name for name, value in fractions.items() if value is not None]
    if asked and codes.max() < 3:
        raise ValueError("A decision with a guarantee takes far more rows or groups than this file has.")

    def select(rows: Any) -> Selection:
        scores = wrong_and_right(logits[rows]) if predictions.top_only else logits[..., rows, :]
        found = select_calibrator(scores, targets[rows], method=method, groups=codes[rows], seed=seed, fits=fits)
        if predictions.top_only:
            return dataclasses.replace(found, fitted=TopLabel(found.fitted, least=1.0001 / logits.shape[-1]))
        return found

    rows: Any = slice(None)
    selection = select(rows) if not asked or (asked == ["min_sensitivity"] and logits.shape[1:] == (2,)) else None
    if selection is None or (asked and not _keeps_order(selection.fitted, logits)):
        rows = rows_for_a_decision(codes, seed)
        selection = select(~rows)
    decisions: dict[str, Any] = {"certificate": None}
    if asked:
        held_out = np.asarray(selection.fitted(logits))[rows], labels[rows]  # one shape, so one compilation
        groups = None if group is None else codes[rows]
        with warnings.catch_warnings(action="ignore", category=CalibrationWarning):  # repeated below, with names
            if max_risk is not None:
                decisions["certificate"] = certify(*held_out, max_risk=max_risk, confidence=confidence, groups=groups)
            if min_sensitivity is not None:
                goals: dict[str, Any] = {"min_sensitivity": min_sensitivity, "min_specificity": min_specificity}
                decisions["triage"] = certify_triage(
                    *held_out, positive=protected, confidence=confidence, groups=groups, **goals
                )
            if coverage is not None:
                alpha = round(1 - coverage, 12)
                decisions["sets"] = conformal.fit(*held_out, alpha=alpha, by_class=coverage_by_class, groups=groups)
    for decision in filter(None, decisions.values()):
        if message := jax.device_get(decision)._warning(predictions.class_names):
            warn(message)
    if coverage is not None and not coverage_by_class:
        shares = conformal.coverage(decisions["sets"](held_out[0]), held_out[1], by_class=True).tolist()
        classes = zip(predictions.class_names, shares, np.bincount(held_out[1]), strict=False)
        if message := coverage_warning({name: (share, count) for name, share, count in classes if count}, coverage):
            warn(message)
    model = Model(
        calibrator=selection.fitted,
        method=selection.name,
        class_names=predictions.class_names,
        scores=predictions.scores,
        num_members=predictions.num_members,
        score_columns=predictions.score_columns,
        other_columns=tuple(predictions.columns),
        finest_gaps=predictions.finest_gaps,
        positive=protected,
        decision_share=len(labels[rows]) / len(labels),
        layout=predictions.layout,
        percent=predictions.percent,
        **decisions,
    )
    return with_baseline(model, logits, targets, codes, seed), selection


def _check_requests(
    fractions: dict[str, float | None], confidence: float, positive: tuple[int, ...], coverage_by_class: bool
) -> None:
    for name, value in fractions.items():
        if value is not None and not 0 < value < 1:
            raise ValueError(f"Limits are fractions, such as 0.95 for 95%, but --{name.replace('_', '-')} is {value}.")
    if not 0.5 <= confidence < 1:
        raise ValueError(f"Limits are fractions: --confidence must be from 0.5 to below 1, got {confidence}.")
    if fractions["min_sensitivity"] is not None and not positive:
        raise ValueError("--min-sensitivity needs --positive, the class that must not be missed.")
    if fractions["min_specificity"] is not None and fractions["min_sensitivity"] is None:
        raise ValueError("--min-specificity needs --min-sensitivity as well.")
    if coverage_by_class and fractions["coverage"] is None:
        raise ValueError("--coverage-by-class needs --coverage, such as 0.9.")


def _keeps_order(calibrator: Any, logits: np.ndarray) -> bool:
    """Whether a threshold on its output is a threshold on the binary score, which owes nothing to the fit."""
    odds = np.diff(np.asarray(calibrator(logits))[np.argsort(np.diff(logits).ravel())].clip(-1e30)).ravel()
    return bool((np.maximum.accumulate(odds) - odds <= 8 * rounding(odds.dtype) * np.maximum(abs(odds), 1)).all())
