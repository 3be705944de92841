"""From validation predictions to a model."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import expit

from calib_jax import conformal
from calib_jax._core.checks import warn
from calib_jax._core.guard import on_logits
from calib_jax._core.numerics import top_log_odds
from calib_jax._core.words import any_of, option, setting
from calib_jax.base import Fit
from calib_jax.predictions._gate import cases_of
from calib_jax.predictions._job.calibrated import TopLabel, wrong_and_right
from calib_jax.predictions._job.cases import Cases
from calib_jax.predictions._job.job import Decide, as_deciders, fit_job
from calib_jax.predictions._model import Model
from calib_jax.predictions._types import Predictions, classes_named
from calib_jax.referral import Certificate, certify, certify_triage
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
    decision: Decide | Sequence[Decide] | None = None,
    weight_column: str | None = None,
    coverage_by: str | None = None,
    keep_top_class: bool = False,
) -> tuple[Model, Selection]:
    """Choose and fit a calibrator on validation predictions, and fit any decisions.

    With a decision, a random part of the rows or groups fits the calibrator, and the rest fit the decisions: see
    docs/decisions.md. Cases that would void a promise stop the fit, with the way on: see docs/gate.md.

    Args:
        predictions: labelled validation predictions, from `read` or `from_arrays`.
        method: "auto" or one of `calibrators.METHODS`.
        max_risk: also certify a referral threshold, by `referral.certify`. With a positive class it needs
            `min_sensitivity`, and accepts as negative only what that triage rules out.
        confidence: the probability with which a certified guarantee holds.
        group: the column that names each row's patient. The default is a column of ids that repeat, if any.
        seed: fixes the split and the folds.
        fits: calibrators of your own by name, as in `selection.select_calibrator`.
        positive: the name of the class that must not be missed, or several. The default is `read`'s.
        min_sensitivity: also certify a triage for it, by `referral.certify_triage`.
        min_specificity: let that triage rule cases in as well.
        coverage: also fit LAC sets that hold the true class this often, by `conformal.fit`.
        coverage_by_class: for each class, as it always is with a positive class.
        decision: further decisions, such as your own, as `fit_pipeline` takes them.
        weight_column: the column that holds one over each case's chance of having been labelled. The calibrator is
            weighted by it, and decisions get a random part of the rows in which all cases had the same chance.
        coverage_by: a column, such as the site, within each of whose values `coverage` holds. Later files need it too.
        keep_top_class: put the most probable class in every set, so that none is empty.

    Returns:
        The pair (model, selection). The `Model` turns logits into log-probabilities [N, C], holds the decisions and
        can be saved. Printing the `selection.Selection` shows how the methods compared.
    """
    protected = classes_named(predictions, positive) or predictions.positive
    if predictions.top_only and coverage is not None:
        raise ValueError(
            f"{option('coverage')} needs every class's score, and this file has the predicted class's only."
        )
    fractions = {"max_risk": max_risk, "min_sensitivity": min_sensitivity, "coverage": coverage}
    of_sets = {"coverage_by_class": coverage_by_class, "coverage_by": coverage_by, "keep_top_class": keep_top_class}
    check_requests(fractions | {"min_specificity": min_specificity}, confidence, protected, of_sets)
    cases = cases_of(predictions, group=group, weight_column=weight_column, coverage_by=coverage_by)
    _check_strata(cases, coverage_by)
    deciders: list[Decide] = []
    if min_sensitivity is not None:
        goals: dict[str, Any] = {"min_sensitivity": min_sensitivity, "min_specificity": min_specificity}
        deciders.append(functools.partial(certify_triage, positive=protected, confidence=confidence, **goals))
    if max_risk is not None:
        referral = functools.partial(certify, max_risk=max_risk, confidence=confidence)
        if protected and not deciders:
            raise ValueError(_no_referral_alone(any_of([predictions.class_names[c] for c in protected])))
        deciders.append(functools.partial(_referral_beside, deciders[0], referral) if protected else referral)
    if coverage is not None:
        options: dict[str, Any] = {"by_class": coverage_by_class or bool(protected), "keep_top_class": keep_top_class}
        deciders.append(functools.partial(conformal.fit, alpha=round(1 - coverage, 12), **options))
    deciders += as_deciders(decision)
    if deciders and cases.units < 4:
        grouped = f", which has {cases.units} by {cases.group_column!r}" if cases.group_column else " has"
        way_on = f" If that column names no patients, rename it, or name theirs with {option('group')}."
        raise ValueError(
            f"A decision with a guarantee takes far more rows or groups than this file{grouped}."
            + way_on * bool(cases.notes)
        )
    selections = []

    def calibrate(cases: Cases) -> Model:
        selections.append(_select(cases, predictions.top_only, method=method, seed=seed, fits=fits))
        return _bare_model(predictions, selections[-1], protected, coverage_by)

    for note in cases.notes:
        warn(note)
    files = tuple(path.name for path in predictions.paths)
    model = fit_job(calibrate, cases, deciders, seed, files=files, left_out=tuple(predictions.left_out.items()))
    return model, selections[-1]


def _no_referral_alone(positive: str) -> str:
    return (
        f"{option('max_risk')} limits the errors of all classes together, so it could be met by missing nearly every "
        f"case of {positive}. Ask for a triage in its place or beside it, as with {setting(min_sensitivity=0.95)}."
    )


def _referral_beside(
    triage: Decide, referral: Decide, log_probs: np.ndarray, labels: np.ndarray, groups: Any = None
) -> Certificate:
    """A referral among the cases that are so confident that, if predicted negative, the triage rules them out."""
    least = -np.asarray(triage(log_probs, labels, groups=groups).low)
    trust = np.asarray(on_logits(top_log_odds, log_probs))
    if not (trust > least).any():
        raise ValueError(
            "The triage rules out none of these cases by its confidence alone, so no referral beside it could accept "
            f"one as negative. Label more positive cases, or leave out {option('max_risk')}."
        )
    found = referral(log_probs, labels, groups=groups, weights=trust > least)
    cut = np.maximum(found.log_odds, least)
    threshold, coverage = np.maximum(found.threshold, expit(least)), np.mean(trust > cut, dtype=cut.dtype)
    return dataclasses.replace(found, log_odds=cut, threshold=threshold, coverage=coverage)


def _check_strata(cases: Cases, column: str | None) -> None:
    count = 0 if cases.strata is None else len(np.unique(cases.strata))
    if count > max(len(cases.labels) // 4, 10):
        raise ValueError(
            f"{option('coverage_by')} needs many rows for each value, but {column!r} has {count:,} values in "
            f"{len(cases.labels):,} rows. Add a column of a few bands, and name that."
        )


def _select(cases: Cases, top_only: bool, **options: Any) -> Selection:
    options |= {"groups": cases.codes, "weights": cases.weights}
    if not top_only:
        return select_calibrator(cases.logits, cases.labels, **options)
    found = select_calibrator(
        wrong_and_right(cases.logits), 1 * (cases.logits.argmax(axis=1) == cases.labels), **options
    )
    return dataclasses.replace(found, fitted=TopLabel(found.fitted, least=1.0001 / cases.logits.shape[-1]))


def _bare_model(
    predictions: Predictions, selection: Selection, positive: tuple[int, ...], coverage_by: str | None
) -> Model:
    return Model(
        calibrator=selection.fitted,
        certificate=None,
        method=selection.name,
        class_names=predictions.class_names,
        scores=predictions.scores,
        num_members=predictions.num_members,
        score_columns=predictions.score_columns,
        other_columns=tuple(predictions.columns),
        finest_gaps=predictions.finest_gaps,
        positive=positive,
        layout=predictions.layout,
        percent=predictions.percent,
        coverage_by=coverage_by,
        # A file's zeros have been raised, so -inf is left only for an option that a row does not have.
        keeps_impossible=bool(predictions.paths and np.isneginf(predictions.logits).any()),
    )


def check_requests(
    fractions: dict[str, float | None], confidence: float, positive: tuple[int, ...], of_sets: dict[str, Any]
) -> None:
    for name, value in fractions.items():
        if value is not None and not 0 < value < 1:
            raise ValueError(f"Limits are fractions, such as 0.95 for 95%, but got {setting(**{name: value})}.")
    if not 0.5 <= confidence < 1:
        raise ValueError(f"Limits are fractions: {option('confidence')} must be from 0.5 to below 1, got {confidence}.")
    if fractions["min_sensitivity"] is not None and not positive:
        raise ValueError(f"{option('min_sensitivity')} needs {option('positive')}, the class that must not be missed.")
    if fractions["min_specificity"] is not None and fractions["min_sensitivity"] is None:
        raise ValueError(f"{option('min_specificity')} needs {option('min_sensitivity')} as well.")
    for name, value in of_sets.items():
        if value and fractions["coverage"] is None:
            raise ValueError(f"{option(name)} needs {option('coverage')}, such as 0.9.")
