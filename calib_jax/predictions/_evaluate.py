"""Did calibration help?"""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from calib_jax._core.checks import check_count
from calib_jax._core.groups import group_codes
from calib_jax._core.guard import on_logits
from calib_jax._core.numerics import log_odds_of
from calib_jax._core.resamples import FEWEST_UNITS
from calib_jax._runtime.progress import progress_bar
from calib_jax.ensembles import mean_pool
from calib_jax.predictions._decisions import Outcomes
from calib_jax.predictions._evaluation import Evaluation, Summary
from calib_jax.predictions._intervals import Resampled, resample, resamples_for
from calib_jax.predictions._model import Model
from calib_jax.predictions._row_scores import RowScores
from calib_jax.predictions._subgroups import Division, by_band, by_value
from calib_jax.predictions._types import Predictions, classes_named, groups_of, required_labels
from calib_jax.uncertainty import ece_floor

THRESHOLDS = (0.05, 0.1, 0.2, 0.5)
_CERTAIN = 1e4  # log-odds that stand for a risk of exactly 1


def evaluate(
    predictions: Predictions,
    model: Model | None = None,
    *,
    group: str | None = None,
    subgroup: str | Sequence[str] | None = None,
    num_bins: int = 15,
    seed: int = 0,
    positive: str | Sequence[str] | None = None,
    thresholds: Sequence[float] | None = None,
    bands: Mapping[str, Sequence[float] | None] | None = None,
) -> Evaluation:
    """Metrics before and after `model`, with paired bootstrap intervals.

    Args:
        predictions: labelled test predictions, from `read`. Members count as their mean pool "before".
        model: without one, only "before" is given.
        group: the column that names each row's patient, to resample whole patients.
        subgroup: a column to break the results down by, or several.
        num_bins: for ECE.
        seed: fixes the resamples: 1,000 of them, or 200 beyond 100,000 rows.
        positive: also judge the risk of this class, or of several together. The default is `read`'s or the model's.
        thresholds: the risks at or above which a case would be treated. The default is 5%, 10%, 20% and 50%.
        bands: columns of numbers to break the results down by, each with its edges, or None for the quartiles.

    Returns:
        An object whose `.summary` is what `calib-jax evaluate --json` prints. `report.write_html` takes it.
    """
    check_count("num_bins", num_bins)
    labels = required_labels(predictions)
    codes = group_codes(groups_of(predictions, group), len(labels))
    protected = classes_named(predictions, positive) or predictions.positive or (model.positive if model else ())
    cutoffs = _checked_thresholds(thresholds, protected)
    columns = [] if subgroup is None else np.ravel(subgroup).tolist()
    divisions = {name: by_value(predictions, name) for name in columns}
    divisions |= {name: by_band(predictions, name, edges) for name, edges in (bands or {}).items()}
    logits = {
        "before": np.asarray(mean_pool(predictions.logits) if predictions.num_members > 1 else predictions.logits)
    }
    if model is not None:
        logits["after"] = np.asarray(model(predictions.logits))
    sides = {side: RowScores.of(values, labels, num_bins, predictions.top_only) for side, values in logits.items()}
    summary: dict[str, Any] = {
        "rows": len(labels),
        "units": int(codes.max()) + 1,
        "members": predictions.num_members,
        "scores": predictions.scores,
        "group": group,
        "num_bins": num_bins,
    }
    for side, rows in sides.items():
        floor = ece_floor(logits[side], num_bins=num_bins, seed=seed)
        summary[side] = {"nll": None, "brier": None} if predictions.top_only else {}
        summary[side] |= rows.measure(np.ones(len(labels)))[0] | {"ece_floor": floor}
    outcomes = None
    if model is not None:
        summary["change"] = {name: summary["after"][name] - summary["before"][name] for name in sides["after"].names}
        summary["method"] = model.method + ("" if model.adaptation is None else ", updated for a new site")
        outcomes = Outcomes(model, logits["after"], labels, sides["after"].correct)
        summary |= outcomes.summary()
    summary |= _intervals(sides, codes, num_bins, seed)
    summary["by_class"] = _breakdown(sides, outcomes, Division(predictions.class_names, labels))
    if divisions:
        summary["subgroups"] = {name: _breakdown(sides, outcomes, division) for name, division in divisions.items()}
        last = (columns or list(divisions))[-1]
        summary |= {"subgroup": last, "by_subgroup": summary["subgroups"][last]}
    curves = {}
    if protected:
        odds = {side: np.asarray(on_logits(log_odds_of, x, classes=protected), float) for side, x in logits.items()}
        curves = _add_risks(summary, odds, np.isin(labels, protected), codes, divisions, cutoffs, seed)
        summary["positive"]["classes"] = [predictions.class_names[c] for c in protected]
    return Evaluation(cast(Summary, summary), logits, labels, predictions.notes, curves)


def _checked_thresholds(thresholds: Sequence[float] | None, positive: tuple[int, ...]) -> np.ndarray:
    if thresholds is not None and not positive:
        raise ValueError("--thresholds are risks of a class: name it with --positive.")
    values = np.unique(np.asarray(THRESHOLDS if thresholds is None else thresholds, float))
    if not len(values) or not ((values >= 0) & (values < 1)).all():
        raise ValueError(f"--thresholds are fractions from 0 to below 1, such as 0.2 for 20%, got {values.tolist()}.")
    return values


def _add_risks(
    summary: dict[str, Any],
    odds: dict[str, np.ndarray],
    positive: np.ndarray,
    codes: np.ndarray,
    divisions: dict[str, Division],
    thresholds: np.ndarray,
    seed: int,
) -> dict[Any, dict[str, Any]]:
    """Give the summary and each subgroup a key "positive", and return their curves."""
    from calib_jax.predictions._risks.measure import measure_risks

    parts: dict[Any, tuple[dict[str, Any], Any]] = {None: (summary, slice(None))}
    for column, division in divisions.items():
        for part, (name, rows) in zip(summary["subgroups"][column], division.parts(), strict=True):
            parts[column, name] = part, rows
    curves: dict[Any, dict[str, Any]] = {key: {} for key in parts}
    with progress_bar("Judging the risks", len(parts) * len(odds)) as bar:
        for key, (part, rows) in parts.items():
            for side, values in odds.items():
                cases = values[rows].clip(-_CERTAIN, _CERTAIN), positive[rows], codes[rows]
                figures, curves[key][side] = measure_risks(*cases, thresholds, resamples_for(len(codes)), seed)
                part.setdefault("positive", {})[side] = figures
                bar.update()
    return curves


def _intervals(sides: dict[str, RowScores], codes: np.ndarray, num_bins: int, seed: int) -> dict[str, Any]:
    if codes.max() + 1 >= FEWEST_UNITS:
        found = resample(sides, codes, num_bins, seed)
    else:
        unknown: dict[str, Any] = {name: [None, None] for name in sides["before"].names}
        found = Resampled(dict.fromkeys([*sides, "change"] if "after" in sides else sides, unknown), 0, 0)
    return {"intervals": found.intervals, "resamples": found.total, "resamples_without_a_class": found.without_a_class}


def _breakdown(sides: dict[str, RowScores], outcomes: Outcomes | None, division: Division) -> list[dict[str, Any]]:
    parts = []
    for name, rows in division.parts():
        part = {"name": name, "rows": len(rows)}
        part |= {side: scores.take(rows).measure(np.ones(len(rows)))[0] for side, scores in sides.items()}
        parts.append(part if outcomes is None else part | outcomes.among(rows))
    return parts
