"""Methods B, C and D of Rahaman and Thiery (2021)."""

from typing import Any

import jax
import jax.numpy as jnp

from calib_jax._core.numerics import at_label, below_top, ratio
from calib_jax._core.types import Array, ArrayLike
from calib_jax._fitted import Fitted, fit_with, static, stored_as
from calib_jax.calibrators._chain import Fit
from calib_jax.calibrators._temperature import fit_temperature, search_temperature, tempered
from calib_jax.ensembles._pools import NamedPool, Pool, by_value, mean_pool


class _OnMembers(Fitted):
    _layout = "K, N, C"


@stored_as("calibrate_then_pool")
class CalibrateThenPool(_OnMembers):
    calibrators: Any
    pool: Pool = static()
    num_members: int = static()
    num_classes: int = static()

    def _apply(self, logits: Array) -> Array:
        if len(logits) != self.num_members:
            raise ValueError(
                f"logits must have the {self.num_members} members that this was fitted on, got {logits.shape}."
            )
        return self.pool(jax.vmap(lambda calibrator, member: calibrator(member))(self.calibrators, logits))


@stored_as("joint")
class JointScaling(_OnMembers):
    temperature: Array
    at_bound: Array
    pool: Pool = static()
    num_classes: int = static()

    def _apply(self, logits: Array) -> Array:
        self._check_single(self.temperature)
        return self.pool(tempered(logits, self.temperature))


@stored_as("pool_then_calibrate")
class PoolThenCalibrate(_OnMembers):
    calibrator: Any
    pool: Pool = static()
    num_classes: int = static()

    def _apply(self, logits: Array) -> Array:
        return self.calibrator(self.pool(logits))


def fit_calibrate_then_pool(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    pool: Pool = mean_pool,
    fit: Fit = fit_temperature,
    weights: ArrayLike | None = None,
) -> CalibrateThenPool:
    """Method B: calibrate each member of logits [K, N, C] on its own, then pool. It tends to be under-confident.

    The result maps [K, N, C] to [N, C]. Its `.calibrators` are the members' fits, stacked.
    """
    return fit_with(_calibrate_then_pool, logits, labels, weights, layout="K, N, C", pool=by_value(pool), fit=fit)


def fit_joint(
    logits: ArrayLike, labels: ArrayLike, *, pool: Pool = mean_pool, weights: ArrayLike | None = None
) -> JointScaling:
    """Method C: one temperature for all members of logits [K, N, C], chosen for the NLL of their pool.

    The paper takes the best of 100 temperatures from 0.01 to 10. Here a grid that follows the scale of the
    logits finds the basin, and Newton's method its minimum. The result has `.temperature` and `.at_bound`.
    """
    return fit_with(_joint, logits, labels, weights, layout="K, N, C", pool=by_value(pool))


def fit_pool_then_calibrate(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    pool: Pool = mean_pool,
    fit: Fit = fit_temperature,
    weights: ArrayLike | None = None,
) -> PoolThenCalibrate:
    """Method D: pool logits [K, N, C], then calibrate the pool. This is the order that the paper recommends.

    The result maps [K, N, C] to [N, C], and has the inner fit as `.calibrator`.

    Example:
        >>> members = jnp.array([[[4.0, 0.0]] * 4, [[2.0, 0.0]] * 4])
        >>> fitted = cj.ensembles.fit_pool_then_calibrate(members, [0, 0, 0, 1])
        >>> print(jnp.exp(fitted(members))[0].round(2))
        [0.75 0.25]
    """
    return fit_with(_pool_then_calibrate, logits, labels, weights, layout="K, N, C", pool=by_value(pool), fit=fit)


def _calibrate_then_pool(logits: Array, labels: Array, weights: Array, *, pool: Pool, fit: Fit) -> CalibrateThenPool:
    jax.eval_shape(pool, logits)  # a pool that cannot take these members should fail now, not when applied
    calibrators = jax.vmap(lambda member: fit(member, labels, weights=weights))(logits)
    return CalibrateThenPool(calibrators, pool, len(logits), logits.shape[-1])


def _pool_then_calibrate(logits: Array, labels: Array, weights: Array, *, pool: Pool, fit: Fit) -> PoolThenCalibrate:
    return PoolThenCalibrate(fit(pool(logits), labels, weights=weights), pool, logits.shape[-1])


def _joint(logits: Array, labels: Array, weights: Array, *, pool: Pool) -> JointScaling:
    possible = at_label(pool(jax.lax.stop_gradient(logits)), labels) > -jnp.inf
    weights = jnp.where(possible, weights, 0)
    gaps = jnp.maximum(below_top(logits), -1e20)
    label_gaps = at_label(gaps, jnp.broadcast_to(labels, gaps.shape[:2]))

    def nll(temperature: Array) -> Array:
        if pool == NamedPool("mean"):  # which needs only the label's probability
            sharpness = 1 / temperature
            members = label_gaps * sharpness - jnp.log(jnp.exp(gaps * sharpness).sum(axis=-1))
            pooled = jax.nn.logsumexp(members, axis=0) - jnp.log(len(logits))
        else:
            pooled = at_label(jax.nn.log_softmax(pool(tempered(logits, temperature))), labels)
        return jnp.maximum(-ratio(jnp.sum(weights * jnp.where(possible, pooled, 0)), weights.sum(), 0), 0)

    scaling = search_temperature(nll, logits, weights)
    return JointScaling(scaling.temperature, scaling.at_bound, pool, logits.shape[-1])
