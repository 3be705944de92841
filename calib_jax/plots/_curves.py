"""Plots of reliability, confidence, risk and conformal sets."""

from typing import TYPE_CHECKING, Any

import numpy as np

from calib_jax import conformal, metrics
from calib_jax._core.numerics import at_label
from calib_jax._core.types import ArrayLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_POINTS = 2000


def reliability(
    ax: "Axes",
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    num_bins: int = 15,
    positive_class: int | None = None,
    gap: bool = False,
    min_count: float = 0,
    weights: ArrayLike | None = None,
    **style: Any,
) -> "Axes":
    """Draw accuracy against confidence for logits [N, C] and labels [N].

    Each bin with more than `min_count` rows gets a point. With `positive_class`, the curve is that class's observed
    rate against its predicted risk. With `gap`, the height is less the diagonal, so that under-confidence lies above 0.

    Returns:
        `ax`, with the curve on it.
    """
    curve = metrics.reliability(logits, labels, num_bins=num_bins, positive_class=positive_class, weights=weights)
    count, confidence, accuracy = map(np.asarray, curve)
    shown = count > min_count
    _mark_calibrated(ax, end=0 if gap else 1)
    style = {"marker": "o", "markersize": 3, **style}
    ax.plot(confidence[shown], (accuracy - gap * confidence)[shown], **style)
    across, up = _axis_names(positive_class)
    ax.set(xlabel=across, ylabel=f"{up} - {across.lower()}" if gap else up, xlim=(0, 1.02))
    return ax


def smooth_reliability(
    ax: "Axes",
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    positive_class: int | None = None,
    bandwidth: float | None = None,
    weights: ArrayLike | None = None,
    **style: Any,
) -> "Axes":
    """Draw the curve of `metrics.smooth_reliability` for logits [N, C] and labels [N].

    Returns:
        `ax`, with the curve and its 95% band on it.
    """
    curve = metrics.smooth_reliability(
        logits, labels, positive_class=positive_class, bandwidth=bandwidth, weights=weights
    )
    _mark_calibrated(ax, end=1)
    (line,) = ax.plot(curve.confidence, curve.accuracy, **style)
    ax.fill_between(curve.confidence, curve.low, curve.high, color=line.get_color(), alpha=0.2, linewidth=0)
    across, up = _axis_names(positive_class)
    ax.set(xlabel=across, ylabel=up, xlim=(0, 1.02))
    return ax


def _axis_names(positive_class: int | None) -> tuple[str, str]:
    return ("Confidence", "Accuracy") if positive_class is None else ("Predicted risk", "Observed rate")


def _mark_calibrated(ax: "Axes", end: float) -> None:
    if not any(line.get_gid() == "calibrated" for line in ax.lines):
        ax.plot([0, 1], [0, end], color="0.5", linestyle=":", linewidth=1, gid="calibrated")


def confidence_histogram(
    ax: "Axes", logits: ArrayLike, *, num_bins: int = 15, weights: ArrayLike | None = None, **style: Any
) -> "Axes":
    """Draw how many rows of logits [N, C] lie in each bin of confidence.

    Returns:
        `ax`, with the histogram on it.
    """
    count = metrics.reliability(logits, np.zeros(np.shape(logits)[:-1], int), num_bins=num_bins, weights=weights).count
    style = {"linewidth": 1.5, **style}
    ax.stairs(np.asarray(count), np.linspace(0, 1, num_bins + 1), **style)
    ax.set(xlabel="Confidence", ylabel="Rows", xlim=(0, 1.02))
    return ax


def risk_coverage(
    ax: "Axes", logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None, **style: Any
) -> "Axes":
    """Draw the error rate among accepted rows against the share accepted, for logits [N, C] and labels [N].

    The most confident rows are accepted first.

    Returns:
        `ax`, with the curve on it.
    """
    coverage, risk, _ = map(np.asarray, metrics.risk_coverage(logits, labels, weights=weights))
    shown = np.unique(np.linspace(0, len(risk) - 1, _MOST_POINTS).astype(int))
    ax.plot(coverage[shown], risk[shown], **style)
    ax.set(xlabel="Coverage", ylabel="Error among accepted", xlim=(0, 1.02))
    return ax


def set_sizes(ax: "Axes", sets: ArrayLike, labels: ArrayLike, **style: Any) -> "Axes":
    """Draw the share of `sets`, booleans [N, C], of each size, split by whether they hold the label [N].

    Returns:
        `ax`, with the bars and a legend on it.
    """
    covered = float(conformal.coverage(sets, labels))
    sizes = np.sum(sets, axis=-1).ravel()
    hits = np.ravel(at_label(np.asarray(sets), np.asarray(labels, int)))  # type: ignore[arg-type]
    held, missed = (np.bincount(sizes, x) / len(sizes) for x in (hits, ~hits))
    ax.bar(range(len(held)), held, **{"label": f"holds the true class ({covered:.1%})", **style})
    ax.bar(range(len(held)), missed, bottom=held, color="#c05621", hatch="///", edgecolor="white", label="misses it")
    ax.set(xlabel="Classes in the set", ylabel="Share of rows", ylim=(0, 1.25 * (held + missed).max()))
    ax.locator_params(axis="x", integer=True)
    ax.legend(frameon=False)
    return ax
