"""Whether miscalibration is more than chance."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from calib_jax._core.checks import as_logits
from calib_jax._core.guard import ROWS, on_labelled
from calib_jax._core.numerics import HUGE, as_counts, bin_sums, ratio
from calib_jax._core.types import Array, ArrayLike
from calib_jax._core.weights import group_codes
from calib_jax.metrics._events import Events, check_positive_class, sum_by_level

_OVERSHOOT = 0.5826  # of a step's standard deviation, by which a walk's extreme falls short (Siegmund, 1979)


class CalibrationTest(NamedTuple):
    statistic: Array
    p_value: Array


def calibration_test(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    positive_class: int | None = None,
    groups: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> CalibrationTest:
    """Kuiper's test of calibration, with no bins. A small `.p_value` says that the model is miscalibrated.

    The `.statistic` is the largest sum of outcome less confidence over any range of confidence, in standard
    deviations of the sum over all rows. A large p-value does not show that a model is calibrated: few rows find
    only gross faults. Use rows that the calibrator was not fitted on.

    Args:
        logits: [N, C], where N may be any leading shape.
        labels: [N].
        positive_class: test this class's probability, instead of the top class's. With two classes, that also finds
            a bias towards one of them.
        groups: [N] patient ids. Rows that err together then count for less.
        weights: [N]. They count as rows. Weight 0 leaves a row out.

    Returns:
        A `CalibrationTest` of two scalars, `.statistic` and `.p_value`.

    Examples:
        >>> logits = cj.from_binary_probs([0.9] * 100)
        >>> [bool(cj.metrics.calibration_test(logits, [0] * k + [1] * (100 - k)).p_value < 0.05) for k in (12, 25)]
        [False, True]

    References:
        Arrieta-Ibarra, Gujral, Tannen, Tygert and Xu, Metrics of calibration for probabilistic predictions, 2022.
    """
    check_positive_class(positive_class, logits)
    codes = None if groups is None else group_codes(groups, as_logits(logits, ROWS).shape[:-1])
    return on_labelled(_test, logits, labels, weights, codes, exact_rows=True, positive_class=positive_class)


def _test(
    logits: Array, labels: Array, weights: Array, codes: Array | None, *, positive_class: int | None
) -> CalibrationTest:
    events, counts = Events.of(logits, labels, positive_class), as_counts(weights)
    if codes is not None:
        together = jnp.sum(bin_sums(counts * events.residual, codes, len(codes)) ** 2)
        counts /= jnp.maximum(ratio(together, jnp.sum(counts * events.residual**2), 1), 1)
    walk = jnp.cumsum(sum_by_level(events.odds, counts, events.residual)[2])
    extent = jnp.maximum(walk[walk.argmax()], 0) - jnp.minimum(walk[walk.argmin()], 0)
    variances = events.probability * jax.nn.sigmoid(-events.odds)
    variance = jnp.sum(counts * variances) + 1 / HUGE**0.5
    step = jnp.sqrt(jnp.sum(counts * variances**2) / variance + 1 / HUGE)
    # A confident model's mistakes are rare events, whose tail is Poisson's and not the normal one.
    reach = extent + 2 * _OVERSHOOT * step
    relative = reach / variance
    deviance = jnp.where(
        relative < 0.01, relative * (1 - relative / 3) * reach, 2 * ((variance + reach) * jnp.log1p(relative) - reach)
    )
    return CalibrationTest(extent / jnp.sqrt(variance), _brownian_range_tail(jnp.sqrt(jnp.maximum(deviance, 0.25))))


def _brownian_range_tail(x: Array) -> Array:
    """P(the range of Brownian motion on [0, 1] exceeds x), for x of 0.5 or more (Feller, 1951)."""
    k = jnp.arange(1, 17, dtype=x.dtype)
    return jnp.sum(8 * jnp.where(k % 2 == 1, k, -k) * jax.scipy.special.ndtr(-k * x)).clip(0, 1)
