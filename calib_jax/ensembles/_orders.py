"""Methods B, C and D of Rahaman and Thiery (2021)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from calib_jax._core.frozen import register, static
from calib_jax._core.guard import logits_from, on_labelled, spoilt_unless
from calib_jax._core.numerics import (
    at_label,
    ratio,
)
from calib_jax._core.status import status_of, worst
from calib_jax._core.types import Array, ArrayLike
from calib_jax.base import Calibrator, Fit, Pool
from calib_jax.calibrators._temperature import Tempering, bounded_gaps, fit_temperature, search_temperature, tempered
from calib_jax.ensembles._pools import NamedPool, by_value, mean_pool, pooled


@register("calibrate_then_pool")
class CalibrateThenPool(Calibrator):
    """From members [K, N, C] to [N, C]: each through its own of the stacked `.calibrators`, then the `.pool`."""

    _takes_members = True
    calibrators: Any
    pool: Pool = static()
    num_members: int = static()
    num_classes: int = static()

    def apply(self, logits: Array) -> Array:
        _check_members(logits, self.num_members)
        return pooled(self.pool, jax.vmap(logits_from)(self.calibrators, logits))


@register("joint")
class JointScaling(Tempering):
    """From members [K, N, C] to [N, C]: all through one `.temperature`, then the `.pool`. It has `.at_bound`."""

    _takes_members = True
    pool: Pool = static()
    num_classes: int = static()
    num_members: int | None = static(default=None)

    def apply(self, logits: Array) -> Array:
        _check_first_axis(logits, self.num_members)
        return pooled(self.pool, tempered(logits, self.temperature))


@register("pool_then_calibrate")
class PoolThenCalibrate(Calibrator):
    """From members [K, N, C] to [N, C]: the `.pool`, then the `.calibrator`."""

    _takes_members = True
    calibrator: Any
    pool: Pool = static()
    num_classes: int = static()
    num_members: int | None = static(default=None)

    def apply(self, logits: Array) -> Array:
        _check_first_axis(logits, self.num_members)
        result = logits_from(self.calibrator, logits_from(self.pool, logits, members=True))
        return result if isinstance(self.calibrator, Calibrator) else jax.nn.log_softmax(result)


def _check_members(logits: Array, num_members: int) -> None:
    if len(logits) != num_members:
        raise ValueError(
            f"logits must have the {num_members} members that this was fitted on as their first axis, got "
            f"{len(logits)}. Pool any views first, with logit_pool."
        )


def _check_first_axis(logits: Array, num_members: int | None) -> None:
    """[K, N, C] may have any K. With more axes, another count is more likely to be one of views."""
    if logits.ndim > 3 and num_members is not None:
        _check_members(logits, num_members)


def fit_calibrate_then_pool(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    pool: Pool = mean_pool,
    fit: Fit = fit_temperature,
    weights: ArrayLike | None = None,
) -> CalibrateThenPool:
    """Method B: calibrate each member of logits [K, N, C] on its own, then pool. It tends to be under-confident.

    Returns:
        A `CalibrateThenPool`. Calling it on logits [K, ..., C] gives log-probabilities [..., C].

    Examples:
        >>> members = jnp.array([[[4.0, 0.0]] * 4, [[2.0, 0.0]] * 4])
        >>> fitted = cj.ensembles.fit_calibrate_then_pool(members, [0, 0, 0, 1])
        >>> print(np.array(fitted.calibrators.temperature).round(2))
        [3.64 1.82]
    """
    return _in_order(_calibrate_then_pool, logits, labels, weights, pool, fit)


def fit_joint(
    logits: ArrayLike, labels: ArrayLike, *, pool: Pool = mean_pool, weights: ArrayLike | None = None
) -> JointScaling:
    """Method C: one temperature for all members of logits [K, N, C], chosen for the NLL of their pool.

    The paper takes the best of 100 temperatures from 0.01 to 10. Here a grid that follows the scale of the
    logits finds the basin, and Newton's method its minimum.

    Returns:
        A `JointScaling`. Calling it on logits [K, ..., C] gives log-probabilities [..., C].

    Examples:
        >>> members = jnp.array([[[4.0, 0.0]] * 4, [[2.0, 0.0]] * 4])
        >>> print(jnp.exp(cj.ensembles.fit_joint(members, [0, 0, 0, 1])(members))[0].round(2))
        [0.75 0.25]
    """
    return on_labelled(_joint, logits, labels, weights, members=True, pool=by_value(pool))


def fit_pool_then_calibrate(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    pool: Pool = mean_pool,
    fit: Fit = fit_temperature,
    weights: ArrayLike | None = None,
) -> PoolThenCalibrate:
    """Method D: pool logits [K, N, C], then calibrate the pool. This is the order that the paper recommends.

    Args:
        logits: [K, N, C], where N may be any shape.
        labels: [N].
        pool: from [K, N, C] to [N, C].
        fit: any calibrator's.
        weights: [N]. Weight 0 leaves a row out.

    Returns:
        A `PoolThenCalibrate`. Calling it on logits [K, ..., C] gives log-probabilities [..., C].

    Examples:
        >>> members = jnp.array([[[4.0, 0.0]] * 4, [[2.0, 0.0]] * 4])
        >>> fitted = cj.ensembles.fit_pool_then_calibrate(members, [0, 0, 0, 1])
        >>> print(jnp.exp(fitted(members))[0].round(2))
        [0.75 0.25]

    References:
        Rahaman and Thiery, Uncertainty quantification and deep ensembles, 2021.
    """
    return _in_order(_pool_then_calibrate, logits, labels, weights, pool, fit)


def _in_order(
    kernel: Callable[..., Any], logits: ArrayLike, labels: ArrayLike, weights: ArrayLike | None, pool: Pool, fit: Fit
) -> Any:
    exact_rows = fit is not fit_temperature  # another's result may grow with the rows
    return on_labelled(
        kernel, logits, labels, weights, members=True, exact_rows=exact_rows, pool=by_value(pool), fit=fit
    )


def _calibrate_then_pool(logits: Array, labels: Array, weights: Array, *, pool: Pool, fit: Fit) -> CalibrateThenPool:
    pooled(pool, logits)  # a pool that cannot take these members should fail now, not when applied
    calibrators = jax.vmap(lambda member: fit(member, labels, weights=weights))(logits)
    status = worst(jnp.atleast_1d(status_of(calibrators)), axis=(0, 1))
    return CalibrateThenPool(calibrators, pool, len(logits), logits.shape[-1], status=status)


def _pool_then_calibrate(logits: Array, labels: Array, weights: Array, *, pool: Pool, fit: Fit) -> PoolThenCalibrate:
    calibrator = fit(logits_from(pool, logits, members=True), labels, weights=weights)
    return PoolThenCalibrate(calibrator, pool, logits.shape[-1], len(logits), status=status_of(calibrator))


def _joint(logits: Array, labels: Array, weights: Array, *, pool: Pool) -> JointScaling:
    untempered = pooled(pool, jax.lax.stop_gradient(logits))
    possible = at_label(untempered, labels) > -jnp.inf
    weights = jnp.where(possible, weights, 0)
    gaps = bounded_gaps(logits)
    label_gaps = at_label(gaps, jnp.broadcast_to(labels, gaps.shape[:2]))

    def nll(temperature: Array) -> Array:
        if pool == NamedPool("mean"):  # which needs only the label's probability
            sharpness = 1 / temperature
            members = label_gaps * sharpness - jnp.log(jnp.exp(gaps * sharpness).sum(axis=-1))
            of_label = jax.nn.logsumexp(members, axis=0) - jnp.log(len(logits))
        else:
            of_label = at_label(pooled(pool, tempered(logits, temperature)), labels)
        return jnp.maximum(-ratio(jnp.sum(weights * jnp.where(possible, of_label, 0)), weights.sum(), 0), 0)

    temperature, status = search_temperature(nll, logits, weights)
    fitted = JointScaling(temperature, pool, logits.shape[-1], len(logits), status=status)
    return spoilt_unless(~jnp.isnan(untempered).any(), fitted)
