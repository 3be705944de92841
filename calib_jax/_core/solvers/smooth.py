"""Minimising smooth convex losses of several parameters."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from calib_jax._core.types import Array


def lbfgs(loss: Callable[[Any], Array], start: Any, max_steps: int = 500) -> tuple[Any, Array]:
    """The minimiser by optax's L-BFGS, and whether it converged."""
    import optax

    optimizer = optax.lbfgs(linesearch=optax.scale_by_backtracking_linesearch(20, increase_factor=jnp.inf))
    precision = jnp.finfo(jax.tree.leaves(start)[0].dtype).eps

    def step(carry: tuple) -> tuple:
        params, state, count, stalled, _ = carry
        value, gradient = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(gradient, state, params, value=value, grad=gradient, value_fn=loss)
        new_value = optax.tree.get(state, "value")
        improved = new_value <= value
        params = jax.tree.map(lambda x, update: jnp.where(improved, x + update, x), params, updates)
        # Once rounding hides the gain several times running, there is nothing left to find.
        stalled = jnp.where(value - new_value > precision * value, 0, stalled + jnp.where(improved, 1, 5))
        return params, state, count + 1, stalled, optax.tree.norm(gradient)

    carry = (start, optimizer.init(start), 0, 0, jnp.asarray(jnp.inf, precision.dtype))
    params, _, _, stalled, slope = jax.lax.while_loop(lambda c: (c[2] < max_steps) & (c[3] < 5), step, carry)
    return params, (stalled >= 5) & (slope < 1e-2)


def logistic_regression(features: Array, targets: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Coefficients for a few `features` [F, N] and soft targets, their loss, and whether Newton converged.

    A feature that is all 0 gets the coefficient 0.
    """
    weights = weights / weights.sum()
    scale = jnp.sqrt(jnp.sum(weights[None] * features**2, axis=1)) + 1e-20
    features = features / scale[:, None]
    precision = jnp.finfo(features.dtype).eps

    def loss(coefficients: Array) -> Array:
        odds = jnp.sum(coefficients[:, None] * features, axis=0)
        return jnp.sum(weights * (targets * jax.nn.softplus(-odds) + (1 - targets) * jax.nn.softplus(odds)))

    def step(carry: tuple) -> tuple:
        coefficients, value, _, count = carry
        p = jax.nn.sigmoid(jnp.sum(coefficients[:, None] * features, axis=0))
        gradient = jnp.sum((weights * (p - targets))[None] * features, axis=1)
        hessian = jnp.matmul((weights * p * (1 - p))[None] * features, features.T, precision="highest")
        ridge = 8 * precision * jnp.trace(hessian) * jnp.eye(len(features), dtype=features.dtype)
        direction = -jnp.linalg.solve(hessian + ridge, gradient)
        _, length, value = jax.lax.while_loop(
            lambda c: (c[0] < 30) & ~(c[2] <= value * (1 + 8 * precision)),
            lambda c: (c[0] + 1, c[1] / 2, loss(coefficients + c[1] / 2 * direction)),
            (0, jnp.asarray(2, features.dtype), jnp.asarray(jnp.inf, features.dtype)),
        )
        return (
            coefficients + length * direction,
            value,
            -jnp.sum(gradient * direction) < precision * value,
            count + 1,
        )

    start = jnp.zeros(len(features), features.dtype)
    coefficients, value, done, _ = jax.lax.while_loop(
        lambda c: ~c[2] & (c[3] < 100), step, (start, loss(start), False, 0)
    )
    return coefficients / scale, value, jnp.asarray(done)
