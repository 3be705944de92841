"""Calibration errors from bins of confidence, or with `positive_class` from bins of that class's probability."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from calib_jax._core.checks import check_count
from calib_jax._core.guard import on_labelled
from calib_jax._core.labels import label_shares
from calib_jax._core.numerics import (
    as_counts,
    bin_index,
    bin_sums,
    confidence,
    ratio,
)
from calib_jax._core.types import Array, ArrayLike
from calib_jax.metrics._events import Events, check_positive_class, sum_by_level
from calib_jax.metrics._scoring import row_correct


class Reliability(NamedTuple):
    """For each bin: its rows' total weight, mean confidence and accuracy. Empty bins have count 0 and NaN."""

    count: Array  # type: ignore[assignment]
    confidence: Array
    accuracy: Array


class Bins(NamedTuple):
    """Sums over each bin's rows. Confidence is summed as its distance from the bin's centre, for accuracy."""

    weight: Array
    off_centre: Array
    hits: Array

    @classmethod
    def of(cls, probabilities: Array, outcomes: Array, weights: Array, num_bins: int) -> "Bins":
        bins = bin_index(probabilities, num_bins)
        off_centre = probabilities - (bins.astype(weights.dtype) + 0.5) / num_bins
        return cls(*(bin_sums(weights * x, bins, num_bins) for x in (1, off_centre, outcomes)))

    def reliability(self, empty: float = jnp.nan) -> Reliability:
        centres = (jnp.arange(len(self.weight), dtype=self.weight.dtype) + 0.5) / len(self.weight)
        return Reliability(
            self.weight,
            centres + ratio(self.off_centre, self.weight, empty),
            ratio(self.hits, self.weight, empty),
        )

    def gaps(self) -> Array:
        table = self.reliability(empty=0)
        return jnp.where(self.weight == 0, 0, table.confidence - table.accuracy)

    def ece(self) -> Array:
        return jnp.sum(self.weight * jnp.abs(self.gaps())) / self.weight.sum()

    def mce(self) -> Array:
        sizes = jnp.abs(self.gaps())
        return sizes[sizes.argmax()]  # the gradient of `max` compares two roundings of a size for equality


def reliability(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    num_bins: int = 15,
    positive_class: int | None = None,
    weights: ArrayLike | None = None,
) -> Reliability:
    """`.count`, `.confidence` and `.accuracy` of the top class, in equal-width bins (lo, hi] of confidence.

    With `positive_class`, they are that class's mean probability and its frequency, in bins of that probability.

    Returns:
        A `Reliability` of three arrays [num_bins]. An empty bin has count 0, and NaN for the other two.

    Examples:
        >>> logits, labels = cj.from_binary_probs([0.9, 0.9, 0.7, 0.7]), [1, 1, 1, 0]
        >>> cj.metrics.reliability(logits, labels, num_bins=4).accuracy.tolist()
        [nan, nan, 0.5, 1.0]
    """
    return _binned(_summary, logits, labels, weights, num_bins, positive_class, summary="reliability")


def ece(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    num_bins: int = 15,
    positive_class: int | None = None,
    weights: ArrayLike | None = None,
) -> Array:
    """Expected calibration error: the mean over rows of their bin's |confidence - accuracy| (Naeini et al., 2015).

    Bins are of equal width, (lo, hi]. By default this concerns the top class. With `positive_class`, it
    compares that class's probability with its frequency, which is the other common meaning for two classes.

    Returns:
        A scalar from 0 to 1, where lower is better.

    Examples:
        >>> logits, labels = cj.from_binary_probs([0.2, 0.2, 0.8, 0.8]), [1, 0, 1, 1]
        >>> print(f"{cj.metrics.ece(logits, labels):.2f} {cj.metrics.ece(logits, labels, positive_class=1):.2f}")
        0.05 0.25
    """
    return _binned(_summary, logits, labels, weights, num_bins, positive_class, summary="ece")


def mce(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    num_bins: int = 15,
    positive_class: int | None = None,
    weights: ArrayLike | None = None,
) -> Array:
    """Maximum calibration error: the largest |confidence - accuracy| of any bin that has rows.

    `positive_class` is as in `ece`.

    Returns:
        A scalar from 0 to 1, where lower is better.

    Examples:
        >>> logits, labels = cj.from_binary_probs([0.9, 0.9, 0.7, 0.7]), [1, 1, 1, 0]
        >>> print(f"{cj.metrics.mce(logits, labels):.3f}")
        0.200
    """
    return _binned(_summary, logits, labels, weights, num_bins, positive_class, summary="mce")


def classwise_ece(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    num_bins: int = 15,
    positive_class: int | None = None,
    weights: ArrayLike | None = None,
) -> Array:
    """The mean over classes of `ece(positive_class=c)` (Kull et al., 2019), or with `positive_class` its term alone.

    Returns:
        A scalar from 0 to 1, where lower is better.

    Examples:
        >>> logits, labels = cj.from_binary_probs([0.9, 0.9, 0.7, 0.7]), [1, 1, 1, 0]
        >>> print(f"{cj.metrics.classwise_ece(logits, labels):.3f}")
        0.150
    """
    if positive_class is not None:
        return ece(logits, labels, num_bins=num_bins, positive_class=positive_class, weights=weights)
    check_count("num_bins", num_bins)
    return on_labelled(_classwise, logits, labels, weights, num_bins=num_bins, soft=True)


def equal_mass_ece(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    num_bins: int = 15,
    positive_class: int | None = None,
    weights: ArrayLike | None = None,
) -> Array:
    """`ece` in bins of equal weight. Rows of equal confidence that straddle an edge are shared out.

    Returns:
        A scalar from 0 to 1, where lower is better.

    Examples:
        >>> logits, labels = cj.from_binary_probs([0.9, 0.9, 0.7, 0.7]), [1, 1, 1, 0]
        >>> print(f"{cj.metrics.equal_mass_ece(logits, labels, num_bins=2):.3f}")
        0.150
    """
    return _binned(_equal_mass, logits, labels, weights, num_bins, positive_class)


def debiased_ece(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    num_bins: int = 15,
    positive_class: int | None = None,
    weights: ArrayLike | None = None,
) -> Array:
    """The root-mean-square calibration error, less the part that sampling noise explains (Kumar et al., 2019).

    Each equal-width bin of n rows adds gap^2 - accuracy (1 - accuracy) / (n - 1), by weight. Bins of one row
    add nothing, and a negative total gives 0. Being a root mean square, it can exceed `ece`. `positive_class` is as
    in `ece`.

    Returns:
        A scalar from 0 to 1, where lower is better.

    Examples:
        >>> logits, labels = cj.from_binary_probs([0.9, 0.9, 0.7, 0.7]), [1, 1, 1, 0]
        >>> print(f"{cj.metrics.debiased_ece(logits, labels):.3f}")
        0.000
    """
    return _binned(_debiased, logits, labels, weights, num_bins, positive_class, soft=False)


def _binned(
    kernel: Callable[..., Any],
    logits: ArrayLike,
    labels: ArrayLike,
    weights: ArrayLike | None,
    num_bins: int,
    positive_class: int | None,
    *,
    soft: bool = True,
    **options: Any,
) -> Any:
    check_count("num_bins", num_bins)
    check_positive_class(positive_class, logits)
    return on_labelled(kernel, logits, labels, weights, soft=soft, num_bins=num_bins, of=positive_class, **options)


def claims_and_outcomes(logits: Array, labels: Array, positive_class: int | None) -> tuple[Array, Array]:
    """[N] each: the probability given to the top class or the positive one, and whether that class is the label."""
    if positive_class is None:
        return confidence(logits), row_correct(logits, labels)
    outcomes = label_shares(logits, labels)[:, positive_class].astype(logits.dtype)
    return jax.nn.softmax(logits)[:, positive_class], outcomes


def _summary(logits: Array, labels: Array, weights: Array, *, num_bins: int, of: int | None, summary: str) -> Any:
    return getattr(Bins.of(*claims_and_outcomes(logits, labels, of), weights, num_bins), summary)()


def _classwise(logits: Array, labels: Array, weights: Array, *, num_bins: int) -> Array:
    probs, hits = jax.nn.softmax(logits), label_shares(logits, labels)
    return jax.vmap(lambda p, hit: Bins.of(p, hit, weights, num_bins).ece(), 1)(probs, hits).mean()


def _equal_mass(logits: Array, labels: Array, weights: Array, *, num_bins: int, of: int | None) -> Array:
    claims, outcomes = claims_and_outcomes(logits, labels, of)
    _, mass, excess = sum_by_level(Events.of(logits, labels, of).odds, weights, claims - outcomes)
    mass, excess = (jnp.concatenate([jnp.zeros(1, x.dtype), jnp.cumsum(x)]) for x in (mass, excess))
    at_edges = jnp.interp(jnp.linspace(0, 1, num_bins + 1, dtype=mass.dtype), mass / mass[-1], excess / mass[-1])
    return jnp.abs(jnp.diff(at_edges)).sum()


def _debiased(logits: Array, labels: Array, weights: Array, *, num_bins: int, of: int | None) -> Array:
    bins = Bins.of(*claims_and_outcomes(logits, labels, of), as_counts(weights), num_bins)
    count, _, accuracy = bins.reliability(empty=0)
    squares = jnp.where(count > 1.001, bins.gaps() ** 2 - ratio(accuracy * (1 - accuracy), count - 1, 0), 0)
    mean_square = jnp.sum(count * squares) / count.sum()
    return jnp.where(mean_square > 0, jnp.sqrt(jnp.where(mean_square > 0, mean_square, 1)), 0)
