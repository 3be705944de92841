"""How the risk of one class, or of several together, compares with what happened (Van Calster et al., 2016)."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import as_logits, as_numbers, as_positive_classes, describe_row, is_concrete
from calib_jax._core.guard import ROWS, on_labelled, spoilt_unless
from calib_jax._core.numerics import log_odds_of, nan_unless, tie_width, weighted_mean
from calib_jax._core.solvers.logistic import logistic_regression
from calib_jax._core.solvers.scalar import differentiable_root, increasing_root
from calib_jax._core.types import Array, ArrayLike

Positive = int | Sequence[int] | None
CERTAIN = 1e4  # log-odds that stand for a risk of exactly 1


def observed_to_expected(
    logits: ArrayLike, labels: ArrayLike, *, positive: Positive = None, weights: ArrayLike | None = None
) -> Array:
    """The number of positive cases over the sum of their risks. It is ideally 1, and lower if risks are too high.

    Args:
        logits: [N, C].
        labels: [N].
        positive: the class whose risk is judged, or several to add up. With two classes the default is class 1.
        weights: [N].

    Returns:
        A scalar.

    Examples:
        >>> print(f"{cj.metrics.observed_to_expected(cj.from_binary_probs([0.5] * 4), [1, 0, 0, 0]):.2f}")
        0.50
    """
    return on_labelled(_observed_to_expected, logits, labels, weights, positive=_classes(positive, logits))


def calibration_intercept(
    logits: ArrayLike, labels: ArrayLike, *, positive: Positive = None, weights: ArrayLike | None = None
) -> Array:
    """What to add to every log-odds so that expected equals observed: ideally 0, and lower if risks are too high.

    It is NaN if all cases are of one kind. The arguments are those of `observed_to_expected`.

    Returns:
        A scalar.

    Examples:
        >>> print(f"{cj.metrics.calibration_intercept(cj.from_binary_probs([0.5] * 4), [1, 0, 0, 0]):.2f}")
        -1.10
    """
    return on_labelled(_intercept, logits, labels, weights, positive=_classes(positive, logits))


def calibration_slope(
    logits: ArrayLike, labels: ArrayLike, *, positive: Positive = None, weights: ArrayLike | None = None
) -> Array:
    """The slope of a logistic regression of the outcome on the log-odds: ideally 1, and lower for too extreme risks.

    It is NaN unless positive and negative cases overlap in risk. The arguments are those of `observed_to_expected`.

    Returns:
        A scalar.

    Examples:
        >>> logits = cj.from_binary_probs([0.1] * 4 + [0.9] * 4)
        >>> print(f"{cj.metrics.calibration_slope(logits, [1, 0, 0, 0, 1, 1, 1, 0]):.2f}")
        0.50
    """
    return on_labelled(_slope, logits, labels, weights, positive=_classes(positive, logits))


def net_benefit(
    logits: ArrayLike,
    labels: ArrayLike,
    thresholds: ArrayLike,
    *,
    positive: Positive = None,
    weights: ArrayLike | None = None,
) -> Array:
    """(true positives - false positives t / (1 - t)) / N, when cases with a risk of t or more are treated.

    `thresholds` are fractions below 1. The other arguments are those of `observed_to_expected`.

    Returns:
        An array in the shape of `thresholds`.

    Examples:
        >>> print(f"{cj.metrics.net_benefit(cj.from_binary_probs([0.1, 0.2, 0.6, 0.9]), [0, 0, 1, 1], 0.2):.4f}")
        0.4375

    References:
        Vickers and Elkin, Decision curve analysis, 2006.
    """
    thresholds = as_numbers("thresholds", thresholds)
    if is_concrete(thresholds) and (bad := ~_is_threshold(np.asarray(thresholds))).any():
        raise ValueError(f"thresholds must be fractions from 0 to below 1, but {describe_row(bad)} is not.")
    return on_labelled(_net_benefit, logits, labels, weights, thresholds, positive=_classes(positive, logits))


def _classes(positive: Positive, logits: ArrayLike) -> tuple[int, ...]:
    classes = as_logits(logits, ROWS).shape[-1]
    if positive is None and classes > 2:
        raise ValueError(f"With {classes} classes, say whose risk to judge, as in positive={classes - 1}.")
    return as_positive_classes(1 if positive is None else positive, classes)


def _is_threshold(thresholds: ArrayLike) -> ArrayLike:
    return (thresholds >= 0) & (thresholds < 1)


def _odds_and_outcomes(logits: Array, labels: Array, positive: tuple[int, ...]) -> tuple[Array, Array]:
    outcomes = jnp.isin(labels, np.array(positive)).astype(logits.dtype)
    return log_odds_of(logits, positive).clip(-CERTAIN, CERTAIN), outcomes


def _observed_to_expected(logits: Array, labels: Array, weights: Array, *, positive: tuple[int, ...]) -> Array:
    odds, outcomes = _odds_and_outcomes(logits, labels, positive)
    return weighted_mean(outcomes, weights) / weighted_mean(jax.nn.sigmoid(odds), weights)


def _intercept(logits: Array, labels: Array, weights: Array, *, positive: tuple[int, ...]) -> Array:
    odds, outcomes = _odds_and_outcomes(logits, labels, positive)
    observed = weighted_mean(outcomes, weights)

    def excess_and_slope(shift: Array) -> tuple[Array, Array]:
        risks = jax.nn.sigmoid(odds + shift)
        return weighted_mean(risks - outcomes, weights), weighted_mean(risks * (1 - risks), weights)

    reach = jax.lax.stop_gradient(jnp.where(weights > 0, jnp.abs(odds), 0).max()) + 40
    root, _ = increasing_root(excess_and_slope, jnp.zeros_like(observed), -reach, reach)
    root = differentiable_root(lambda shift: excess_and_slope(shift)[0], root, jnp.array(False))
    return nan_unless((observed > 0) & (weighted_mean(1 - outcomes, weights) > 0), root)


def _slope(logits: Array, labels: Array, weights: Array, *, positive: tuple[int, ...]) -> Array:
    odds, outcomes = _odds_and_outcomes(logits, labels, positive)
    sides = [(weights > 0) & (outcomes == side) for side in (0, 1)]
    lowest = jnp.stack([jnp.where(side, odds, jnp.inf).min() for side in sides])
    highest = jnp.stack([jnp.where(side, odds, -jnp.inf).max() for side in sides])
    found = logistic_regression(odds[None], outcomes, weights)
    return nan_unless((lowest < highest[::-1]).all() & found.converged, found.slopes[0])


def _net_benefit(
    logits: Array, labels: Array, weights: Array, thresholds: Array, *, positive: tuple[int, ...]
) -> Array:
    odds, outcomes = _odds_and_outcomes(logits, labels, positive)
    levels = thresholds.astype(odds.dtype).reshape(-1, 1)
    cuts = jnp.log(levels) - jnp.log1p(-levels)
    worth = outcomes[None] - (1 - outcomes[None]) * levels / (1 - levels)
    benefit = jnp.where(odds[None] >= cuts - tie_width(cuts), worth * weights[None], 0).sum(axis=1) / weights.sum()
    return spoilt_unless(_is_threshold(thresholds), benefit.reshape(thresholds.shape))
