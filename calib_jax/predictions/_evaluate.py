"""Did calibration help?"""

from typing import Any, cast

import numpy as np

from calib_jax._core.checks import check_count
from calib_jax._core.groups import group_codes
from calib_jax._core.resamples import FEWEST_UNITS
from calib_jax.ensembles import mean_pool
from calib_jax.predictions._decisions import Outcomes
from calib_jax.predictions._evaluation import Evaluation, Summary
from calib_jax.predictions._intervals import Resampled, resample
from calib_jax.predictions._model import Model
from calib_jax.predictions._row_scores import REPORTED, RowScores
from calib_jax.predictions._types import Predictions, column_text, groups_of, required_labels
from calib_jax.uncertainty import ece_floor

_MOST_SUBGROUPS = 200


def evaluate(
    predictions: Predictions,
    model: Model | None = None,
    *,
    group: str | None = None,
    subgroup: str | None = None,
    num_bins: int = 15,
    seed: int = 0,
) -> Evaluation:
    """Metrics before and after `model`, with paired bootstrap intervals.

    Args:
        predictions: labelled test predictions, from `read`. Members count as their mean pool "before".
        model: without one, only "before" is given.
        group: the column that names each row's patient, to resample whole patients.
        subgroup: a column to break the results down by.
        num_bins: for ECE.
        seed: fixes the resamples: 1,000 of them, or 200 beyond 100,000 rows.

    Returns:
        An object whose `.summary` is what `calib-jax evaluate --json` prints. `report.write_html` takes it.
    """
    check_count("num_bins", num_bins)
    labels = required_labels(predictions)
    codes = group_codes(groups_of(predictions, group), len(labels))
    subgroups = None if subgroup is None else np.unique(column_text(predictions, subgroup), return_inverse=True)
    if subgroups is not None and len(subgroups[0]) > _MOST_SUBGROUPS:
        raise ValueError(
            f"Column {subgroup!r} has {len(subgroups[0]):,} values. "
            f"A subgroup column may have {_MOST_SUBGROUPS} at most."
        )
    logits = {
        "before": np.asarray(mean_pool(predictions.logits) if predictions.num_members > 1 else predictions.logits)
    }
    if model is not None:
        logits["after"] = np.asarray(model(predictions.logits))
    sides = {side: RowScores.of(values, labels, num_bins) for side, values in logits.items()}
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
        summary[side] = rows.measure(np.ones(len(labels)))[0] | {"ece_floor": floor}
    outcomes = None
    if model is not None:
        summary["change"] = {name: summary["after"][name] - summary["before"][name] for name in REPORTED}
        summary["method"] = model.method
        outcomes = Outcomes(model, logits["after"], labels, sides["after"].correct)
        summary |= outcomes.summary()
    summary |= _intervals(sides, codes, num_bins, seed)
    summary["by_class"] = _breakdown(sides, outcomes, predictions.class_names, labels)
    if subgroups is not None:
        summary |= {
            "subgroup": subgroup,
            "by_subgroup": _breakdown(sides, outcomes, subgroups[0].tolist(), subgroups[1]),
        }
    return Evaluation(cast(Summary, summary), logits, labels)


def _intervals(sides: dict[str, RowScores], codes: np.ndarray, num_bins: int, seed: int) -> dict[str, Any]:
    if codes.max() + 1 >= FEWEST_UNITS:
        found = resample(sides, codes, num_bins, seed)
    else:
        unknown: dict[str, Any] = {name: [None, None] for name in REPORTED}
        found = Resampled(dict.fromkeys([*sides, "change"] if "after" in sides else sides, unknown), 0, 0)
    return {"intervals": found.intervals, "resamples": found.total, "resamples_without_a_class": found.without_a_class}


def _breakdown(
    sides: dict[str, RowScores], outcomes: Outcomes | None, names: Any, codes: np.ndarray
) -> list[dict[str, Any]]:
    parts = []
    for code, name in enumerate(names):
        if len(rows := np.flatnonzero(codes == code)):
            part = {"name": name, "rows": len(rows)}
            part |= {side: scores.take(rows).measure(np.ones(len(rows)))[0] for side, scores in sides.items()}
            parts.append(part if outcomes is None else part | outcomes.among(rows))
    return parts
