"""Did calibration help?"""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from calib_jax import metrics
from calib_jax._core.types import Array, ArrayLike
from calib_jax.ensembles import mean_pool
from calib_jax.predictions._model import Model
from calib_jax.predictions._types import Predictions, column_text, groups_of, required_labels
from calib_jax.uncertainty import bootstrap, ece_floor

METRIC_NAMES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "nll": "NLL",
    "brier": "Brier",
    "ece": "ECE",
}
_MOST_SUBGROUPS = 200
_MANY_ROWS = 100_000


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """`summary` is plain JSON values. `logits` holds the log-probabilities "before" and "after"."""

    summary: dict[str, Any]
    logits: dict[str, np.ndarray]
    labels: np.ndarray

    def table(self) -> list[list[str]]:
        """The metrics with their intervals, as text with a header row."""
        summary = self.summary
        sides = [side for side in ("before", "after", "change") if side in summary]
        rows = [["Metric", *(side.capitalize() for side in sides)]]
        for metric, name in METRIC_NAMES.items():
            rows.append([name])
            for side in sides:
                style, (low, high) = "+.4f" if side == "change" else ".4f", summary["intervals"][side][metric]
                rows[-1].append(f"{summary[side][metric]:{style}} [{low:{style}}, {high:{style}}]")
        floors = [f"{summary[side]['ece_floor']:.4f}" if side != "change" else "" for side in sides]
        return [*rows, ["ECE if perfectly calibrated", *floors]]

    def findings(self) -> list[str]:
        """The answer in words."""
        summary, lines = self.summary, []
        if "change" in summary:
            low, high = summary["intervals"]["change"]["nll"]
            verdict = "helped" if high < -1e-6 else "made things worse" if low > 1e-6 else "made no clear difference"
            lines.append(
                f"Calibration ({summary['method']}) {verdict}: "
                f"NLL went from {summary['before']['nll']:.4f} to {summary['after']['nll']:.4f}."
            )
        if referral := summary.get("referral"):
            if not referral["certified"]:
                lines.append("The model has no certified threshold, so every case is referred.")
            else:
                errors = "" if referral["risk"] is None else f", with {referral['risk']:.2%} errors among them"
                lines.append(
                    f"The referral threshold accepts {referral['coverage']:.1%} of these rows{errors}. Its limit of "
                    f"{referral['max_risk']:.2%} was certified for data like the validation set, not for a shifted "
                    "site."
                )
        unit = f"groups ({summary['group']})" if summary["group"] else "rows"
        pooled = ' "Before" is the mean of the members.' if summary["members"] > 1 else ""
        lines.append(f"Brackets are 95% bootstrap intervals over {unit}; ECE has {summary['num_bins']} bins.{pooled}")
        return lines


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
    labels, groups = required_labels(predictions), groups_of(predictions, group)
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
    resamples = 1000 if len(labels) <= _MANY_ROWS else 200
    statistic = functools.partial(_compare, num_bins=num_bins)
    interval = bootstrap(statistic, logits, labels, groups=groups, num_resamples=resamples, seed=seed)
    summary: dict[str, Any] = {
        "rows": len(labels),
        "members": predictions.num_members,
        "scores": predictions.scores,
        "group": group,
        "num_bins": num_bins,
    }
    summary |= jax.tree.map(float, interval.estimate)
    summary["intervals"] = jax.tree.map(lambda low, high: [float(low), float(high)], interval.low, interval.high)
    for side, values in logits.items():
        summary[side]["ece_floor"] = ece_floor(values, num_bins=num_bins, seed=seed)
    accepted = None
    if model is not None:
        summary["method"] = model.method
        if (certificate := model.certificate) is not None:
            accepted = np.asarray(certificate.accepts(logits["after"]))
            summary["referral"] = {
                "certified": bool(certificate.certified),
                "threshold": float(certificate.threshold) if certificate.certified else None,
                "max_risk": certificate.max_risk,
            } | _referral(logits["after"], labels, accepted)
    breakdown = functools.partial(_breakdown, logits, labels, accepted, num_bins)
    summary["by_class"] = breakdown(predictions.class_names, labels)
    if subgroups is not None:
        summary |= {"subgroup": subgroup, "by_subgroup": breakdown(subgroups[0].tolist(), subgroups[1])}
    return Evaluation(summary, logits, labels)


def _compare(
    logits: dict[str, ArrayLike], labels: ArrayLike, *, weights: ArrayLike, num_bins: int
) -> dict[str, dict[str, Array]]:
    results = {}
    for side, values in logits.items():
        totals = metrics.Totals.empty(values.shape[-1], num_bins=num_bins).update(values, labels, weights=weights)
        results[side] = {name: value for name, value in totals.compute().items() if name in METRIC_NAMES}
    if "after" in results:
        results["change"] = {name: results["after"][name] - results["before"][name] for name in METRIC_NAMES}
    return results


def _referral(logits: np.ndarray, labels: np.ndarray, accepted: np.ndarray) -> dict[str, float | None]:
    wrong = logits.argmax(axis=1) != labels
    return {"coverage": float(accepted.mean()), "risk": float(wrong[accepted].mean()) if accepted.any() else None}


def _breakdown(
    logits: dict[str, np.ndarray],
    labels: np.ndarray,
    accepted: np.ndarray | None,
    num_bins: int,
    names: Any,
    codes: np.ndarray,
) -> list[dict[str, Any]]:
    parts = []
    for code, name in enumerate(names):
        rows = np.flatnonzero(codes == code)
        if len(rows) == 0:
            continue
        # Padding to a power of eight keeps the number of shapes to compile small.
        padded = np.resize(rows, 8 ** -(-len(rows).bit_length() // 3))
        weights = (np.arange(len(padded)) < len(rows)).astype(np.float32)
        results = _compare(
            {side: x[padded] for side, x in logits.items()}, labels[padded], weights=weights, num_bins=num_bins
        )
        part = {"name": name, "rows": len(rows)} | {side: jax.tree.map(float, results[side]) for side in logits}
        parts.append(
            part if accepted is None else part | _referral(logits["after"][rows], labels[rows], accepted[rows])
        )
    return parts
