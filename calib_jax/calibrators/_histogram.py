"""Histogram binning (Zadrozny and Elkan, 2001)."""

import jax
import jax.numpy as jnp

from calib_jax._core.checks import check_count
from calib_jax._core.numerics import bin_index, bin_sums, class_index, is_label, ratio
from calib_jax._core.types import Array, ArrayLike
from calib_jax._fitted import Fitted, fit_with, static, stored_as
from calib_jax.calibrators._smoothing import smoothed, uniform_share


@stored_as("histogram")
class HistogramBinning(Fitted):
    frequency: Array  # [C, bins]
    smoothing: Array
    num_classes: int = static()

    def _apply(self, logits: Array) -> Array:
        self._check_single(self.smoothing)
        bins = bin_index(jax.nn.softmax(logits), self.frequency.shape[1])
        return smoothed(jnp.asarray(self.frequency)[class_index(logits), bins], self.smoothing, logits)


def fit_histogram(
    logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None, num_bins: int = 15
) -> HistogramBinning:
    """Histogram binning: each class's probability becomes that class's frequency in its equal-width bin.

    An empty bin gives its centre. Rows are normalised and smoothed as in `fit_isotonic`.
    """
    check_count("num_bins", num_bins)
    return fit_with(_fit, logits, labels, weights, num_bins=num_bins)


def _fit(logits: Array, labels: Array, weights: Array, *, num_bins: int) -> HistogramBinning:
    def one_class(bins: Array, hits: Array) -> Array:
        mass = bin_sums(weights, bins, num_bins)
        centres = (jnp.arange(num_bins, dtype=logits.dtype) + 0.5) / num_bins
        return jnp.where(mass > 0, ratio(bin_sums(weights * hits, bins, num_bins), mass, 0), centres)

    frequency = jax.vmap(one_class, 1)(bin_index(jax.nn.softmax(logits), num_bins), is_label(logits, labels))
    return HistogramBinning(frequency, uniform_share(weights), logits.shape[-1])
