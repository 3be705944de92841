"""Temperature scaling (Guo et al., 2017)."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from calib_jax._core.checks import all_within, is_concrete, is_soft, warn
from calib_jax._core.frozen import frozen, register, static
from calib_jax._core.guard import on_labelled
from calib_jax._core.labels import label_mean
from calib_jax._core.numerics import (
    HUGE,
    at_label,
    below_top,
    in_row_blocks,
    keep_top_class,
    nan_unless,
    ratio,
    sample_size,
)
from calib_jax._core.solvers.scalar import differentiable_root, increasing_root, minimise_on_grid
from calib_jax._core.status import Status, has_converged, status_if
from calib_jax._core.types import Array, ArrayLike
from calib_jax.base import Calibrator

# Bounds on log(margin / T). Measuring T in typical margins makes any scale of logits work.
SOFTEST, SHARPEST = math.log(1e-4), math.log(1e4)
_GRID = (math.log(1e-3), math.log(1e2), 31)
_WIDEST_GAP = math.sqrt(HUGE)  # so that its square is finite too
_PILOT_ROWS = 512  # a search among eight times as many rows or more starts from the answer for about this many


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
    """softmax(z / `.temperature`). `.at_bound` says that the validation set had no best temperature.

    `TemperatureScaling(1.5)` makes one by hand, for any number of classes.
    """

    num_classes: int | None = static(default=None)

    def __post_init__(self) -> None:
        if type(self.temperature) is int:  # which `jax.grad` would refuse
            object.__setattr__(self, "temperature", float(self.temperature))

    def apply(self, logits: Array) -> Array:
        return nan_unless(self.temperature > 0, keep_top_class(tempered(logits, self.temperature), logits))


def fit_temperature(logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> TemperatureScaling:
    """Temperature scaling (TS): softmax(z / T), with the T that minimises NLL. It keeps the predicted class.

    Two kinds of validation set have no best T, and set `at_bound`. With no mistakes, T is the one that expects
    half a mistake, but at most 1. With predictions no better than chance, T is 10,000 typical top-two margins.
    Rows that give their label probability 0 have infinite NLL at every T, and are left out with a warning.

    Args:
        logits: [N, C], where N may be any leading shape.
        labels: [N], or soft labels [N, C], whose rows sum to 1 and count once each.
        weights: [N]. Weight 0 leaves a row out.

    Returns:
        A `TemperatureScaling`, whose `.temperature` is the scalar T. Calling it on logits [..., C] gives
        log-probabilities [..., C].

    Examples:
        >>> calibrator = cj.calibrators.fit_temperature([[4.0, 0.0]] * 4, [0, 0, 0, 1])
        >>> print(f"{calibrator.temperature:.3f}", jnp.exp(calibrator([4.0, 0.0])).round(2))
        3.641 [0.75 0.25]

    References:
        Guo, Pleiss, Sun and Weinberger, On calibration of modern neural networks, 2017.
    """
    fitted, counts = on_labelled(_fit, logits, labels, weights, soft=True)
    if is_concrete(counts):
        warn_of_labels_on_zeros(*counts.tolist())
    return fitted


def _fit(logits: Array, labels: Array, weights: Array) -> tuple[TemperatureScaling, Array]:
    return temperature_kernel(logits, labels, weights), count_labels_on_zeros(logits, labels, weights)


def count_labels_on_zeros(logits: Array, labels: Array, weights: Array) -> Array:
    """Two counts: the rows that give their label probability 0, and all the rows that are used."""
    if is_soft(labels):
        on_zero = ((logits == -jnp.inf) & (labels > 0)).any(axis=-1)
    else:
        on_zero = at_label(logits, labels) == -jnp.inf
    return jnp.stack([(on_zero & (weights > 0)).sum(), (weights > 0).sum()])


def warn_of_labels_on_zeros(count: int, rows: int) -> None:
    if count:
        warn(
            f"{count:,} of {rows:,} rows have a label that the logits give probability 0. No temperature can "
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


def without_labels_on_zeros(logits: Array, labels: Array, weights: Array) -> tuple[Array, Array]:
    if not is_soft(labels):
        return labels, jnp.where(at_label(logits, labels) > -jnp.inf, weights, 0)
    possible = jnp.where(logits > -jnp.inf, labels, 0)
    kept = possible.sum(axis=-1)
    return ratio(possible, kept[:, None], 0), weights * kept


def is_at_edge(root: Any) -> Any:
    """Whether a value of log(margin / T) lies on one of its bounds."""
    return (root < SOFTEST + 1e-3) | (root > SHARPEST - 1e-3)


def temperature_kernel(logits: Array, labels: Array, weights: Array) -> TemperatureScaling:
    """NLL is convex in 1/T, and least where the gap below the top that the model expects is the one observed."""
    labels, weights = without_labels_on_zeros(logits, labels, weights)
    margin = typical_margin(logits, weights)
    rows = _Rows(logits, logits.max(axis=-1), shares=ratio(weights, weights.sum(), 0))
    unit = jax.lax.stop_gradient(margin)

    observed = _observed_gap(rows, labels, unit)
    flawless = observed == 0
    half_a_mistake = 0.5 * (margin / unit) / jnp.maximum(sample_size(weights), 1)
    root, converged = _match_gap(rows, jnp.where(flawless, half_a_mistake, observed), unit)

    at_edge = is_at_edge(root)
    temperature = jnp.where(at_edge, margin, unit) * jnp.exp(-root)  # only a bound moves with the margin
    status = jnp.where(flawless | at_edge, jnp.int32(Status.AT_BOUND), status_if(~converged, Status.NOT_CONVERGED))
    return TemperatureScaling(
        jnp.where(flawless, jnp.minimum(temperature, 1), temperature), logits.shape[-1], status=status
    )


class _Rows(NamedTuple):
    logits: Array
    top: Array
    shares: Array  # of the total weight


def _in_units(gaps: Array, unit: Array) -> Array:
    return jnp.minimum(gaps, jnp.minimum(_WIDEST_GAP * unit, HUGE)) / unit


def _observed_gap(rows: _Rows, labels: Array, unit: Array) -> Array:
    """How far the label's logit lies below the top one, on average."""
    if is_soft(labels):
        return jnp.sum(rows.shares * label_mean(_in_units(rows.top[:, None] - rows.logits, unit), labels))
    return jnp.sum(rows.shares * _in_units(rows.top - at_label(rows.logits, labels), unit))


def _match_gap(rows: _Rows, gap: Array, unit: Array) -> tuple[Array, Array]:
    """The log(unit / T) at which the model expects this mean gap, and whether the search converged."""
    start, count = jnp.log(unit.clip(0.5, 8)), rows.top.shape[0]
    if not jax.export.is_symbolic_dim(count) and count >= 8 * _PILOT_ROWS:
        pilot = jax.tree.map(lambda x: x[:: count // _PILOT_ROWS], rows)
        pilot = pilot._replace(shares=ratio(pilot.shares, pilot.shares.sum(), 0))
        rough, found = increasing_root(partial(_mismatch_and_slope, pilot, gap, unit), start, SOFTEST, SHARPEST)
        start = jnp.where(found & ~is_at_edge(rough), rough, start)
    mismatch_and_slope = partial(_mismatch_and_slope, rows, gap, unit)
    root, converged = increasing_root(mismatch_and_slope, start, SOFTEST, SHARPEST)
    return differentiable_root(lambda x: mismatch_and_slope(x)[0], root, is_at_edge(root)), converged


def _mismatch_and_slope(rows: _Rows, gap: Array, unit: Array, x: Array) -> tuple[Array, Array]:
    """log(`gap` / the expected gap) at x = log(unit / T). It is nearly linear in x, so Newton needs few passes."""

    def moments(logits: Array, top: Array) -> tuple[Array, Array]:
        gaps = _in_units(top[:, None] - logits, unit)
        odds = jnp.exp(-jnp.exp(x) * gaps)
        total = odds.sum(axis=-1)
        # The two sums share no product, because XLA would write that product to memory.
        return (odds * gaps).sum(axis=-1) / total, (odds * gaps**2).sum(axis=-1) / total

    mean, square = in_row_blocks(moments, rows.logits, rows.top)
    expected, variance = jnp.sum(rows.shares * mean), jnp.sum(rows.shares * (square - mean**2))
    return jnp.log(gap) - jnp.log(expected), jnp.exp(x) * variance / expected
