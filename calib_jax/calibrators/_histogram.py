"""Histogram binning (Zadrozny and Elkan, 2001)."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import check_count
from calib_jax._core.frozen import register, static
from calib_jax._core.guard import on_labelled
from calib_jax._core.numerics import (
    bin_index,
    bin_sums,
    class_index,
    is_label,
    ratio,
)
from calib_jax._core.status import Status, status_if, worst
from calib_jax._core.types import Array, ArrayLike
from calib_jax.base import Calibrator
from calib_jax.calibrators._per_class import few_rows_status, smoothed, uniform_share


@register("histogram")
class HistogramBinning(Calibrator):
    """A `.frequency` [C, bins] for each class and bin, mixed with `.smoothing` of the uniform distribution."""

    frequency: Array
    smoothing: Array
    num_classes: int = static()
    _ranges: ClassVar = {"frequency": (0, 1.001), "smoothing": (1e-7, 1)}

    def apply(self, logits: Array) -> Array:
        bins = bin_index(jax.nn.softmax(logits), self.frequency.shape[1])
        return smoothed(jnp.asarray(self.frequency)[class_index(logits), bins], self.smoothing, logits)

    def _is_sound(self) -> bool:
        return np.shape(self.frequency)[:-1] == (*np.shape(self.status), self.num_classes)


def fit_histogram(
    logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None, num_bins: int = 15
) -> HistogramBinning:
    """Histogram binning: each class's probability becomes that class's frequency in its equal-width bin.

    An empty bin gives its centre. Rows are normalised and smoothed as in `fit_isotonic`.

    Args:
        logits: [N, C], where N may be any leading shape.
        labels: [N].
        weights: [N]. Weight 0 leaves a row out.
        num_bins: for each class.

    Returns:
        A `HistogramBinning`, with `.frequency` [C, num_bins]. Calling it on logits [..., C] gives log-probabilities
        [..., C].

    Examples:
        >>> logits = cj.from_binary_probs([0.1, 0.9] * 20)
        >>> print(cj.calibrators.fit_histogram(logits, [0, 1, 0, 1, 1, 0, 0, 1] * 5, num_bins=2).frequency[1])
        [0.25 0.75]

    References:
        Zadrozny and Elkan, Obtaining calibrated probability estimates from decision trees and naive Bayesian
        classifiers, 2001.
    """
    check_count("num_bins", num_bins)
    return on_labelled(_fit, logits, labels, weights, num_bins=num_bins)


def _fit(logits: Array, labels: Array, weights: Array, *, num_bins: int) -> HistogramBinning:
    def one_class(bins: Array, hits: Array) -> Array:
        mass = bin_sums(weights, bins, num_bins)
        centres = (jnp.arange(num_bins, dtype=logits.dtype) + 0.5) / num_bins
        return jnp.where(mass > 0, ratio(bin_sums(weights * hits, bins, num_bins), mass, 0), centres)

    probs, used = jax.nn.softmax(logits), weights[:, None] > 0
    frequency = jax.vmap(one_class, 1)(bin_index(probs, num_bins), is_label(logits, labels))
    widest = (probs.max(axis=0, where=used, initial=0) - probs.min(axis=0, where=used, initial=1)).max()
    status = worst(
        status_if((widest > 0) & (widest < 1 / num_bins), Status.TOO_FLAT),
        few_rows_status(labels, weights, logits.shape[-1]),
    )
    return HistogramBinning(frequency, uniform_share(weights), logits.shape[-1], status=status)
