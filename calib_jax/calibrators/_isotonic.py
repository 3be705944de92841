"""Isotonic regression, a map a class (Zadrozny and Elkan, 2002) or one for all (Zhang et al., 2020)."""

import jax
import jax.numpy as jnp

from calib_jax._core.numerics import keep_top_class, log_odds, ratio, tie_width
from calib_jax._core.solvers.isotonic import fit_blocks, last_at_or_below
from calib_jax._core.types import Array, ArrayLike
from calib_jax._fitted import Fitted, fit_with, static, stored_as
from calib_jax.calibrators._smoothing import smoothed, uniform_share


@stored_as("isotonic")
class IsotonicRegression(Fitted):
    """The solver's blocks, located by log-odds so that probabilities near 1 stay apart in float32."""

    start: Array
    end: Array
    value: Array
    offsets: Array
    smoothing: Array
    shared: bool = static()
    num_classes: int = static()

    def _apply(self, logits: Array) -> Array:
        self._check_single(self.smoothing)
        odds = log_odds(logits).reshape(-1, 1 if self.shared else self.num_classes)
        log_probs = smoothed(self._frequencies(odds).reshape(logits.shape), self.smoothing, logits)
        return keep_top_class(log_probs, logits) if self.shared else log_probs

    def _frequencies(self, odds: Array) -> Array:
        start, end, value, offsets = map(jnp.asarray, (self.start, self.end, self.value, self.offsets))
        block = last_at_or_below(start, offsets, odds + tie_width(odds))
        following = jnp.minimum(block + 1, offsets[None, 1:] - 1)
        # Interpolate in probability, measured from whichever of 0 and 1 is nearer.
        side = jnp.where(end[block] > 0, -1, 1)
        low, here, high = (jax.nn.sigmoid(side * x) for x in (end[block], odds, start[following]))
        along = jnp.where(odds > end[block] + tie_width(odds), ratio(here - low, high - low, 0), 0).clip(0, 1)
        return value[block] + along * (value[following] - value[block])


def fit_isotonic(logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> IsotonicRegression:
    """IR: one increasing map of probability for each class. It can change the predicted class.

    Maps interpolate linearly between steps and are flat beyond the ends. Rows are then normalised and mixed
    with 1 / (N + 1) of the uniform distribution (`.smoothing`), so no probability is 0 or 1.

    Example:
        >>> logits = cj.from_binary_probs([0.2, 0.5, 0.5, 0.5, 0.8] * 200)
        >>> calibrator = cj.calibrators.fit_isotonic(logits, [0, 1, 0, 0, 1] * 200)
        >>> print(f"{jnp.exp(calibrator(logits))[1, 1]:.2f}")
        0.33
    """
    return fit_with(_fit, logits, labels, weights, shared=False)


def fit_multiclass_isotonic(
    logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None
) -> IsotonicRegression:
    """IRM: one increasing map for all N x C probabilities, otherwise as `fit_isotonic`.

    It keeps the predicted class: a class that lands on the top class's step is put just below it.
    """
    return fit_with(_fit, logits, labels, weights, shared=True)


def _fit(logits: Array, labels: Array, weights: Array, *, shared: bool) -> IsotonicRegression:
    # The barrier makes hits and entries read the very same rounded values.
    odds = jax.lax.optimization_barrier(log_odds(jax.lax.stop_gradient(logits)))
    blocks = fit_blocks(odds, labels, jax.lax.stop_gradient(weights), shared)
    return IsotonicRegression(*blocks, uniform_share(weights), shared, logits.shape[-1])
