"""Isotonic regression, a map a class (Zadrozny and Elkan, 2002) or one for all (Zhang et al., 2020)."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import all_within
from calib_jax._core.frozen import register, static
from calib_jax._core.guard import on_labelled
from calib_jax._core.numerics import in_row_blocks, keep_top_class, log_odds, materialised, nan_unless, ratio, tie_width
from calib_jax._core.solvers.isotonic import fit_blocks, last_at_or_below
from calib_jax._core.status import Status
from calib_jax._core.types import Array, ArrayLike
from calib_jax.base import Calibrator, whole_numbers
from calib_jax.calibrators._per_class import few_rows_status, smoothed, uniform_share

# Enough for float32 to keep scores on one step apart, while a probability moves by about as little.
_TILT = 2.5e-4


@register("isotonic")
class IsotonicRegression(Calibrator):
    """Increasing step functions of probability, mixed with `.smoothing` of the uniform distribution."""

    # Steps are located by log-odds, so that probabilities near 1 stay apart in float32.
    start: Array
    end: Array
    value: Array
    offsets: Array
    smoothing: Array
    shared: bool = static()
    num_classes: int = static()
    tilt: float = static(default=0.0)
    _ranges: ClassVar = {"value": (0, 1.001), "smoothing": (1e-7, 1)}

    def apply(self, logits: Array) -> Array:
        odds = log_odds(logits)
        frequencies = self._frequencies(odds.reshape(-1, 1 if self.shared else self.num_classes))
        log_probs = smoothed(frequencies.reshape(logits.shape), self.smoothing, logits)
        if self.tilt:  # only an optimiser can have made the steps fall, and the top class then stays as it was
            log_probs = keep_top_class(log_probs + self.tilt * jnp.arcsinh(odds.clip(-1e6, 1e6)), logits)
            log_probs = jax.nn.log_softmax(log_probs)
        return keep_top_class(log_probs, logits) if self.shared else log_probs

    def _frequencies(self, odds: Array) -> Array:
        start, end, value, offsets = map(jnp.asarray, (self.start, self.end, self.value, self.offsets))
        block = last_at_or_below(start, offsets, odds + tie_width(odds))
        following = jnp.minimum(block + 1, offsets[None, 1:] - 1)
        # Interpolate in probability, measured from whichever of 0 and 1 is nearer.
        side = jnp.where(end[block] > 0, -1, 1)
        low, here, high = (jax.nn.sigmoid(side * x) for x in (end[block], odds, start[following]))
        along = jnp.where(odds > end[block] + tie_width(odds), ratio(here - low, high - low, 0), 0).clip(0, 1)
        return nan_unless(offsets.min() >= 0, value[block] + along * (value[following] - value[block]))

    def _is_sound(self) -> bool:
        *batch, size = np.shape(self.value)
        edges = (*batch, 2 if self.shared else self.num_classes + 1)
        fits = np.shape(self.start) == np.shape(self.end) == (*batch, size) and np.shape(self.offsets) == edges
        ordered = all_within(self.offsets, 0, size) and all_within(np.diff(self.offsets), 1, size)
        return fits and ordered


IsotonicRegression.offsets = whole_numbers("offsets")


def fit_isotonic(logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> IsotonicRegression:
    """IR: one increasing map of probability for each class. It can change the predicted class.

    Maps interpolate linearly between steps and are flat beyond the ends. Rows are then normalised and mixed
    with 1 / (N + 1) of the uniform distribution (`.smoothing`), so no probability is 0 or 1.

    Args:
        logits: [N, C], where N may be any leading shape.
        labels: [N].
        weights: [N]. Weight 0 leaves a row out.

    Returns:
        An `IsotonicRegression` with C maps. Calling it on logits [..., C] gives log-probabilities [..., C].

    Examples:
        >>> logits = cj.from_binary_probs([0.2, 0.5, 0.5, 0.5, 0.8] * 200)
        >>> calibrator = cj.calibrators.fit_isotonic(logits, [0, 1, 0, 0, 1] * 200)
        >>> print(f"{jnp.exp(calibrator(logits))[1, 1]:.2f}")
        0.33

    References:
        Zadrozny and Elkan, Transforming classifier scores into accurate multiclass probability estimates, 2002.
    """
    return on_labelled(_fit, logits, labels, weights, shared=False)


def fit_multiclass_isotonic(
    logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None
) -> IsotonicRegression:
    """IRM: one increasing map for all N x C probabilities, otherwise as `fit_isotonic`.

    The map is strictly increasing, so it keeps the predicted class and, for two classes, the order of the rows.
    The paper's tie-break of 1e-9 p vanishes in float32. Here log-probabilities gain 2.5e-4 asinh(log-odds).

    Returns:
        An `IsotonicRegression` with one map. Calling it on logits [..., C] gives log-probabilities [..., C].

    Examples:
        >>> logits, labels = cj.from_binary_probs([0.1, 0.2, 0.3, 0.4, 0.5, 0.6]), [0, 0, 1, 0, 1, 1]
        >>> print(f"{cj.metrics.auroc(cj.calibrators.fit_multiclass_isotonic(logits, labels)(logits), labels):.3f}")
        0.889

    References:
        Zhang, Kailkhura and Han, Mix-n-Match, 2020.
    """
    return on_labelled(_fit, logits, labels, weights, shared=True)


def _fit(logits: Array, labels: Array, weights: Array, *, shared: bool) -> IsotonicRegression:
    classes = logits.shape[-1]
    # Hits and entries must read the very same rounded values.
    blocks = fit_blocks(materialised(in_row_blocks(log_odds, logits)), labels, weights, shared)
    status = Status.CONVERGED.value if shared else few_rows_status(labels, weights, classes)
    return IsotonicRegression(*blocks, uniform_share(weights), shared, classes, _TILT if shared else 0.0, status=status)
