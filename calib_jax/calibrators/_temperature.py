"""Temperature scaling (Guo et al., 2017)."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from calib_jax._core.numerics import at_label, below_top, in_row_blocks, keep_top_class, ratio, sample_size
from calib_jax._core.solvers.scalar import increasing_root, minimise_on_grid, with_implicit_gradient
from calib_jax._core.types import Array, ArrayLike
from calib_jax._fitted import Fitted, fit_with, static, stored_as

# Bounds on log(margin / T). Measuring T in typical margins makes any scale of logits work.
_SOFTEST, _SHARPEST = math.log(1e-4), math.log(1e4)
_GRID = (math.log(1e-3), math.log(1e2), 31)


@stored_as("temperature")
class TemperatureScaling(Fitted):
    temperature: Array
    at_bound: Array
    num_classes: int = static()

    def _apply(self, logits: Array) -> Array:
        self._check_single(self.temperature)
        return keep_top_class(tempered(logits, self.temperature), logits)


def fit_temperature(logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> TemperatureScaling:
    """Temperature scaling (TS): softmax(z / T), with the T that minimises NLL. It keeps the predicted class.

    The result has `.temperature` and `.at_bound`. Two kinds of validation set have no best T, and set
    `at_bound`. With no mistakes, T is the one that expects half a mistake, but at most 1. With predictions
    no better than chance, T is 10,000 typical top-two margins. Rows that give their label probability 0
    have infinite NLL at every T, and are left out.

    Example:
        >>> calibrator = cj.calibrators.fit_temperature([[4.0, 0.0]] * 4, [0, 0, 0, 1])
        >>> print(f"{calibrator.temperature:.3f}", jnp.exp(calibrator([4.0, 0.0])).round(2))
        3.641 [0.75 0.25]
    """
    return fit_with(temperature_kernel, logits, labels, weights)


def tempered(logits: Array, temperature: Array) -> Array:
    gaps = below_top(logits)
    impossible = gaps == -jnp.inf  # kept out of the division, whose gradient would be NaN
    return jax.nn.log_softmax(jnp.where(impossible, -jnp.inf, jnp.where(impossible, 0, gaps) / temperature))


def typical_margin(logits: Array, weights: Array) -> Array:
    """The geometric mean of the gap from each row's top logit to the next lower one."""

    def runner_up(rows: Array, top: Array) -> Array:
        return jnp.where(rows < top[..., None], rows, -jnp.inf).max(axis=-1)

    logits = jax.lax.stop_gradient(logits)
    top = logits.max(axis=-1)
    margins = top - in_row_blocks(runner_up, logits, top)
    counted = jnp.where(margins < jnp.inf, jnp.broadcast_to(jax.lax.stop_gradient(weights), margins.shape), 0)
    return jnp.exp(ratio(jnp.sum(counted * jnp.log(jnp.where(counted > 0, margins, 1))), counted.sum(), 0))


def search_temperature(loss: Callable[[Array], Array], logits: Array, weights: Array) -> TemperatureScaling:
    """The temperature that minimises a loss with possibly several minima."""
    margin = typical_margin(logits, weights)
    grid = jnp.linspace(*_GRID, dtype=logits.dtype)
    best, at_bound = minimise_on_grid(lambda x: loss(margin * jnp.exp(-x)), grid)
    return TemperatureScaling(margin * jnp.exp(-best), at_bound, logits.shape[-1])


def temperature_kernel(logits: Array, labels: Array, weights: Array) -> TemperatureScaling:
    """NLL is convex in 1/T, and least where the gap below the top that the model expects is the one observed."""
    weights = jnp.where(at_label(logits, labels) > -jnp.inf, weights, 0)
    margin, top = typical_margin(logits, weights), jax.lax.stop_gradient(logits).max(axis=-1)

    def in_margins(below: Array) -> Array:
        return jnp.minimum(-jnp.maximum(below, -1e30) / margin, 1e15)

    shares = ratio(weights, weights.sum(), 0)
    observed = jnp.sum(shares * in_margins(at_label(logits, labels) - top))
    flawless = observed == 0
    target = jnp.log(jnp.where(flawless, 0.5 / jnp.maximum(sample_size(weights), 1), observed))

    def mismatch_and_slope(x: Array) -> tuple[Array, Array]:
        """On logarithmic scales the equation is nearly linear, so Newton needs few passes."""

        def moments(rows: Array, top: Array) -> tuple[Array, Array]:
            gaps = in_margins(rows - top[:, None])
            odds = jnp.exp(-jnp.exp(x) * gaps)
            total = odds.sum(axis=-1)
            return (odds * gaps).sum(axis=-1) / total, (odds * gaps * gaps).sum(axis=-1) / total

        mean, square = in_row_blocks(moments, logits, top)
        expected = jnp.sum(shares * mean)
        return target - jnp.log(expected), jnp.exp(x) * jnp.sum(shares * (square - mean**2)) / expected

    start = jnp.log(margin.clip(0.5, 8))
    root = increasing_root(lambda x: jax.lax.stop_gradient(mismatch_and_slope(x)), start, _SOFTEST, _SHARPEST)
    at_bound = flawless | (root < _SOFTEST + 1e-3) | (root > _SHARPEST - 1e-3)
    temperature = margin * jnp.exp(-with_implicit_gradient(lambda x: mismatch_and_slope(x)[0], root, at_bound))
    return TemperatureScaling(jnp.where(flawless, jnp.minimum(temperature, 1), temperature), at_bound, logits.shape[-1])
