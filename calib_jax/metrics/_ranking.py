"""Metrics of how well confidence orders the rows."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.backend import map_items
from calib_jax._core.checks import as_logits, as_numbers, describe_row, is_concrete
from calib_jax._core.guard import ROWS, on_labelled, spoilt_unless
from calib_jax._core.numerics import confidence, is_label, log_odds, ratio, rounding, top_log_odds
from calib_jax._core.types import Array, ArrayLike
from calib_jax.metrics._events import Events, sum_by_level
from calib_jax.metrics._scoring import row_correct

Result = TypeVar("Result")
_ENTRIES_A_SORTED_ROW = 64  # most of them in the blocks of `bin_sums`


class Retention(NamedTuple):
    count: Array  # type: ignore[assignment]
    accuracy: Array


class RiskCoverage(NamedTuple):
    coverage: Array
    risk: Array
    confidence: Array


def retention(
    logits: ArrayLike, labels: ArrayLike, thresholds: ArrayLike, *, weights: ArrayLike | None = None
) -> Retention:
    """`.count` and `.accuracy` of the rows with confidence above each threshold (Hekler et al., Table 2).

    Returns:
        A `Retention` of two arrays in the shape of `thresholds`. Accuracy is NaN where no row is kept.

    Examples:
        >>> kept = cj.metrics.retention(cj.from_binary_probs([0.6, 0.9]), [0, 1], [0.5, 0.6])
        >>> kept.count.tolist(), kept.accuracy.tolist()
        ([2.0, 1.0], [0.5, 1.0])
    """
    thresholds = as_numbers("thresholds", thresholds)
    if is_concrete(thresholds) and not (valid := _is_threshold(np.asarray(thresholds))).all():
        raise ValueError(f"thresholds must be fractions in [0, 1], but {describe_row(~valid)} is not.")
    return on_labelled(_retention, logits, labels, weights, thresholds)


def risk_coverage(logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> RiskCoverage:
    """The error rate (`.risk`) among the share of rows (`.coverage`) with at least each `.confidence`.

    Returns:
        A `RiskCoverage` of three arrays [N], from the most confident row down. Rows of equal confidence make one point,
        and the last point is repeated to fill the length.

    Examples:
        >>> logits, labels = cj.from_binary_probs([0.9, 0.9, 0.7, 0.7]), [1, 1, 1, 0]
        >>> cj.metrics.risk_coverage(logits, labels).risk.tolist()
        [0.0, 0.25, 0.25, 0.25]
    """
    return _ranked_as_given(_risk_coverage, logits, labels, weights, exact_rows=True)


def aurc(logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """The area under `risk_coverage`: the mean over rows of the error rate among rows at least as confident.

    Returns:
        A scalar from 0 to 1, where lower is better.

    Examples:
        >>> logits, labels = cj.from_binary_probs([0.9, 0.9, 0.7, 0.7]), [1, 1, 1, 0]
        >>> print(f"{cj.metrics.aurc(logits, labels):.3f}")
        0.125
    """
    return _ranked_as_given(_aurc, logits, labels, weights)


def auroc(logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """The area under the ROC curve, with ties counted as half.

    With more than two classes it is the mean of each class against the rest, over the classes that occur.

    Returns:
        A scalar from 0 to 1, or NaN when all labels are the same.

    Examples:
        >>> logits, labels = cj.from_binary_probs([0.9, 0.9, 0.7, 0.7]), [1, 1, 1, 0]
        >>> print(f"{cj.metrics.auroc(logits, labels):.3f}")
        0.833
    """
    return _ranked_as_given(_auroc, logits, labels, weights)


def failure_auroc(logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """How well confidence finds mistakes: the chance that a right prediction is more confident than a wrong one.

    Returns:
        A scalar from 0 to 1, where 0.5 is chance and ties count as half. It is NaN if all rows are right, or all wrong.

    Examples:
        >>> logits, labels = cj.from_binary_probs([0.9, 0.9, 0.7, 0.7]), [1, 1, 1, 0]
        >>> print(f"{cj.metrics.failure_auroc(logits, labels):.3f}")
        0.833

    References:
        Hendrycks and Gimpel, A baseline for detecting misclassified and out-of-distribution examples, 2017.
    """
    return _ranked_as_given(_failure_auroc, logits, labels, weights)


def _ranked_as_given(
    kernel: Callable[..., Result], logits: ArrayLike, labels: ArrayLike, weights: ArrayLike | None, **options: Any
) -> Result:
    """In float64 for logits that come so, because rounding them would make ties."""
    logits = as_logits(logits, ROWS)
    if logits.dtype != np.float64 or jax.enable_x64.value or not is_concrete(labels, weights):
        return on_labelled(kernel, logits, labels, weights, **options)
    with jax.enable_x64():
        return jax.tree.map(lambda x: x.astype(np.float32), on_labelled(kernel, logits, labels, weights, **options))


def _is_threshold(x: ArrayLike) -> ArrayLike:
    return ((x >= 0) & (x <= 1)) | (x == np.inf)  # an uncertified referral's threshold is infinite


def _retention(logits: Array, labels: Array, weights: Array, thresholds: Array) -> Retention:
    level, correct = confidence(logits) - rounding(logits.dtype), row_correct(logits, labels)

    def above(threshold: Array) -> Retention:
        kept = jnp.where(level > threshold, weights, 0)
        return spoilt_unless(
            _is_threshold(threshold), Retention(kept.sum(), ratio(jnp.sum(kept * correct), kept.sum()))
        )

    found = map_items(above, thresholds.ravel(), entries=len(level))
    return jax.tree.map(lambda x: x.reshape(thresholds.shape), found)


def _risk_coverage(logits: Array, labels: Array, weights: Array) -> RiskCoverage:
    odds, mass, errors = sum_by_level(top_log_odds(logits), weights, 1 - row_correct(logits, labels))
    accepted = jnp.cumsum(mass)
    lowest = jnp.where(mass > 0, odds, jnp.inf).min()
    return RiskCoverage(
        accepted / accepted[-1], jnp.cumsum(errors) / accepted, jax.nn.sigmoid(jnp.maximum(odds, lowest))
    )


def _aurc(logits: Array, labels: Array, weights: Array) -> Array:
    _, mass, errors = sum_by_level(top_log_odds(logits), weights, 1 - row_correct(logits, labels))
    return jnp.sum(mass * (jnp.cumsum(errors) / jnp.cumsum(mass))) / mass.sum()


def _area(odds: Array, hits: Array, weights: Array) -> Array:
    _, _, positives, negatives = sum_by_level(odds, weights, hits, ~hits)
    true_positive_rate = (jnp.cumsum(positives) - positives / 2) / positives.sum()
    return jnp.sum(negatives * true_positive_rate) / negatives.sum()


def _auroc(logits: Array, labels: Array, weights: Array) -> Array:
    odds, hits = log_odds(logits).T, is_label(logits, labels).T
    if len(odds) == 2:
        return _area(odds[1], hits[1], weights)
    entries = _ENTRIES_A_SORTED_ROW * len(labels)
    return jnp.nanmean(map_items(lambda column: _area(column[0], column[1], weights), (odds, hits), entries=entries))


def _failure_auroc(logits: Array, labels: Array, weights: Array) -> Array:
    odds, is_right = Events.of(logits, labels, None)
    return _area(odds, is_right, weights)
