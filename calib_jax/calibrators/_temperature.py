"""Temperature scaling (Guo et al., 2017)."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import all_within, as_numbers, is_concrete, is_soft, warn
from calib_jax._core.frozen import frozen, register, static
from calib_jax._core.guard import on_labelled
from calib_jax._core.labels import label_mean
from calib_jax._core.numerics import HUGE, at_label, below_top, in_row_blocks, keep_top_class, ratio, sample_size
from calib_jax._core.padding import can_pad
from calib_jax._core.solvers.grid import minimise_on_grid
from calib_jax._core.solvers.newton import differentiable_root, increasing_root
from calib_jax._core.status import Status, has_converged, status_if
from calib_jax._core.types import Array, ArrayLike
from calib_jax.base import Calibrator

# Bounds on log(margin / T). Measuring T in typical margins makes any scale of logits work.
_SOFTEST, _SHARPEST = math.log(1e-4), math.log(1e4)
_GRID = (math.log(1e-3), math.log(1e2), 31)
_WIDEST_GAP = math.sqrt(HUGE)  # so that its square is finite too


@frozen
class Tempering(Calibrator):
    temperature: Array

    @property
    def at_bound(self) -> Array:
        return self.status == Status.AT_BOUND.value

    @property
    def converged(self) -> Array:
        return has_converged(self.status)

    def _is_sound(self) -> bool:
        return jnp.shape(self.temperature) == jnp.shape(self.status) and all_within(self.temperature, 1e-38, HUGE)


@register("temperature")
class TemperatureScaling(Tempering):
    """softmax(z / `.temperature`). `.at_bound` says that the validation set had no best temperature."""

    num_classes: int = static()

    def apply(self, logits: Array) -> Array:
        return keep_top_class(tempered(logits, self.temperature), logits)


def fit_temperature(logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> TemperatureScaling:
    """Temperature scaling (TS): softmax(z / T), with the T that minimises NLL. It keeps the predicted class.

    Two kinds of validation set have no best T, and set `at_bound`. With no mistakes, T is the one that expects
    half a mistake, but at most 1. With predictions no better than chance, T is 10,000 typical top-two margins.
    Rows that give their label probability 0 have infinite NLL at every T, and are left out with a warning.

    Args:
        logits: [N, C], where N may be any leading shape.
        labels: [N], or soft labels [N, C], whose rows sum to 1 and count once each.
        weights: [N]. Weight 0 leaves a row out.

    Examples:
        >>> calibrator = cj.calibrators.fit_temperature([[4.0, 0.0]] * 4, [0, 0, 0, 1])
        >>> print(f"{calibrator.temperature:.3f}", jnp.exp(calibrator([4.0, 0.0])).round(2))
        3.641 [0.75 0.25]

    References:
        Guo, Pleiss, Sun and Weinberger, On calibration of modern neural networks, 2017.
    """
    fitted = on_labelled(temperature_kernel, logits, labels, weights, soft=True)
    if is_concrete(fitted):
        _warn_of_labels_on_zeros(as_numbers("logits", logits), as_numbers("labels", labels), weights)
    return fitted


def _warn_of_labels_on_zeros(logits: Array, labels: Array, weights: ArrayLike | None) -> None:
    where_they_are = np if isinstance(logits, np.ndarray) or can_pad(logits) else jnp  # large arrays stay on devices
    if not (where_they_are.asarray(logits) == -np.inf).any():
        return
    zeros = np.asarray(logits).reshape(-1, logits.shape[-1]) == -np.inf
    if labels.shape == logits.shape:
        on_zero = (zeros & (np.asarray(labels).reshape(zeros.shape) > 0)).any(axis=1)
    else:
        on_zero = zeros[np.arange(len(zeros)), np.asarray(labels, int).ravel().clip(0, zeros.shape[1] - 1)]
    used = np.ones(len(zeros), bool) if weights is None else np.asarray(as_numbers("weights", weights)).ravel() > 0
    if count := int((on_zero & used).sum()):
        warn(
            f"{count:,} of {used.sum():,} rows have a label that the logits give probability 0. No temperature can "
            "change a 0, so those labels were left out of the fit, and the NLL stays infinite. Use fit_bayesian, "
            "which learns how often a 0 is wrong."
        )


def tempered(logits: Array, temperature: Array) -> Array:
    gaps = below_top(logits)
    impossible = gaps == -jnp.inf  # kept out of the division, whose gradient would be NaN
    return jax.nn.log_softmax(jnp.where(impossible, -jnp.inf, jnp.where(impossible, 0, gaps) / temperature))


def bounded_gaps(logits: Array) -> Array:
    """Gaps below the top that any temperature can divide."""
    return jnp.maximum(below_top(logits), -_WIDEST_GAP)


def typical_margin(logits: Array, weights: Array) -> Array:
    """The geometric mean of the gap from each row's top logit to the next lower one."""

    def runner_up(rows: Array, top: Array) -> Array:
        return jnp.where(rows < top[..., None], rows, -jnp.inf).max(axis=-1)

    top = logits.max(axis=-1)
    margins = top - in_row_blocks(runner_up, logits, top)
    counted = jnp.where(margins < HUGE, jnp.broadcast_to(weights, margins.shape), 0)
    return jnp.exp(ratio(jnp.sum(counted * jnp.log(jnp.where(counted > 0, margins, 1))), counted.sum(), 0))


def search_temperature(loss: Callable[[Array], Array], logits: Array, weights: Array) -> tuple[Array, Array]:
    """The temperature that minimises a loss with possibly several minima, and the status."""
    margin = typical_margin(logits, weights)
    unit = jax.lax.stop_gradient(margin)
    best, status = minimise_on_grid(lambda x: loss(unit * jnp.exp(-x)), jnp.linspace(*_GRID, dtype=logits.dtype))
    # Only a bound moves with the margin.
    return jnp.where(status == Status.AT_BOUND.value, margin, unit) * jnp.exp(-best), status


def _without_labels_on_zeros(logits: Array, labels: Array, weights: Array) -> tuple[Array, Array]:
    if not is_soft(labels):
        return labels, jnp.where(at_label(logits, labels) > -jnp.inf, weights, 0)
    possible = jnp.where(logits > -jnp.inf, labels, 0)
    kept = possible.sum(axis=-1)
    return ratio(possible, kept[:, None], 0), weights * kept


def temperature_kernel(logits: Array, labels: Array, weights: Array) -> TemperatureScaling:
    """NLL is convex in 1/T, and least where the gap below the top that the model expects is the one observed."""
    labels, weights = _without_labels_on_zeros(logits, labels, weights)
    margin, top = typical_margin(logits, weights), logits.max(axis=-1)
    unit = jax.lax.stop_gradient(margin)

    def in_margins(below: Array) -> Array:
        return jnp.minimum(-jnp.maximum(below, -HUGE) / unit, _WIDEST_GAP)

    shares = ratio(weights, weights.sum(), 0)
    if is_soft(labels):
        observed = jnp.sum(shares * label_mean(in_margins(logits - top[:, None]), labels))
    else:
        observed = jnp.sum(shares * in_margins(at_label(logits, labels) - top))
    flawless = observed == 0
    half_a_mistake = 0.5 * (margin / unit) / jnp.maximum(sample_size(weights), 1)
    target = jnp.log(jnp.where(flawless, half_a_mistake, observed))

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

    root, converged = increasing_root(mismatch_and_slope, jnp.log(unit.clip(0.5, 8)), _SOFTEST, _SHARPEST)
    at_edge = (root < _SOFTEST + 1e-3) | (root > _SHARPEST - 1e-3)
    root = differentiable_root(lambda x: mismatch_and_slope(x)[0], root, at_edge)
    temperature = jnp.where(at_edge, margin, unit) * jnp.exp(-root)
    status = jnp.where(flawless | at_edge, jnp.int32(Status.AT_BOUND), status_if(~converged, Status.NOT_CONVERGED))
    return TemperatureScaling(
        jnp.where(flawless, jnp.minimum(temperature, 1), temperature), logits.shape[-1], status=status
    )
