"""Logistic regression on a few features, by Newton's method with step halving."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from calib_jax._core.sharding import iterate
from calib_jax._core.solvers.descent import differentiable_minimum, halve_until_lower
from calib_jax._core.types import Array

_MAX_STEPS = 100


class Regression(NamedTuple):
    slopes: Array
    intercept: Array
    loss: Array
    converged: Array
    too_flat: Array  # a feature varies, but by little more than its rounding


class _Data(NamedTuple):
    features: Array
    targets: Array
    shares: Array


class _State(NamedTuple):
    coefficients: Array
    loss: Array
    done: Array
    steps: Array


def logistic_regression(features: Array, targets: Array, weights: Array) -> Regression:
    """The fit of soft `targets` [N] to `features` [F, N]. A feature that is constant gets the slope 0."""
    shares = weights / weights.sum()
    # Standardised, or the features of small logits would be all but a copy of the intercept.
    origin = features[:, weights.argmax(), None]
    mean = jnp.sum(shares[None] * (features - origin), axis=1, keepdims=True)
    centred, centre = features - origin - mean, (origin + mean)[:, 0]
    variance = jnp.sum(shares[None] * centred**2, axis=1)
    varies = variance > (64 * jnp.finfo(features.dtype).eps * centre) ** 2
    scale = jnp.where(varies, jax.lax.rsqrt(jnp.where(varies, variance, 1)), 0)
    data = _Data(jnp.concatenate([scale[:, None] * centred, jnp.ones_like(targets)[None]]), targets, shares)
    last = _newton(jax.lax.stop_gradient(data))
    coefficients = differentiable_minimum(_loss, last.coefficients, data, last.done)
    slopes = scale * coefficients[:-1]
    too_flat = (variance > 0).any() & ~varies.any()
    return Regression(slopes, coefficients[-1] - jnp.sum(slopes * centre), last.loss, last.done, too_flat)


def _loss(coefficients: Array, data: _Data) -> Array:
    odds = jnp.sum(coefficients[:, None] * data.features, axis=0)
    return jnp.sum(data.shares * (data.targets * jax.nn.softplus(-odds) + (1 - data.targets) * jax.nn.softplus(odds)))


def _newton(data: _Data) -> _State:
    features, targets, shares = data
    dtype, precision = features.dtype, jnp.finfo(features.dtype).eps

    def step(state: _State) -> _State:
        p = jax.nn.sigmoid(jnp.sum(state.coefficients[:, None] * features, axis=0))
        gradient = jnp.sum((shares * (p - targets))[None] * features, axis=1)
        hessian = jnp.matmul((shares * p * (1 - p))[None] * features, features.T, precision="highest")
        ridge = 8 * precision * jnp.trace(hessian) * jnp.eye(len(features), dtype=dtype)
        direction = -jnp.linalg.solve(hessian + ridge, gradient)
        trial = halve_until_lower(
            lambda length: _loss(state.coefficients + length * direction, data), state.loss * (1 + 8 * precision)
        )
        done = -jnp.sum(gradient * direction) < precision * trial.loss
        return _State(state.coefficients + trial.length * direction, trial.loss, done, state.steps + 1)

    start = jnp.zeros(len(features), dtype)
    first = _State(start, _loss(start, data), jnp.array(False), jnp.array(0))
    return iterate(step, first, until=lambda state: state.done | (state.steps >= _MAX_STEPS))
