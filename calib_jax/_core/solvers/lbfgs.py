"""The minimum of a smooth convex loss of many parameters, by optax's L-BFGS."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from calib_jax._core.sharding import iterate, varying_like
from calib_jax._core.solvers.descent import Loss, differentiable_minimum, halve_until_lower
from calib_jax._core.types import Array

_MAX_STEPS = 500
_PATIENCE = 5


class _State(NamedTuple):
    params: Array
    optimizer: Any
    slope: Array
    stalled: Array
    steps: Array


def lbfgs(loss: Loss, start: Array, data: Any) -> tuple[Array, Array]:
    """The vector that minimises `loss(params, data)`, differentiable in `data`, and whether it converged."""
    import optax

    optimizer = optax.scale_by_lbfgs()  # optax's line searches do not run inside shard_map
    precision, constants = jnp.finfo(start.dtype).eps, jax.lax.stop_gradient(data)

    def objective(params: Array) -> Array:
        return loss(params, constants)

    def step(state: _State) -> _State:
        value, gradient = jax.value_and_grad(objective)(state.params)
        uphill, memory = optimizer.update(gradient, state.optimizer, state.params)
        length, lower = halve_until_lower(lambda length: objective(state.params - length * uphill), value)
        gain = value - lower
        params = jnp.where(gain >= 0, state.params - length * uphill, state.params)
        # Once rounding hides the gain several times running, there is nothing left to find.
        stalled = jnp.where(gain > precision * jnp.abs(value), 0, state.stalled + jnp.where(gain >= 0, 1, _PATIENCE))
        return _State(params, memory, jnp.linalg.norm(gradient), stalled, state.steps + 1)

    first = _State(start, optimizer.init(start), jnp.asarray(jnp.inf, start.dtype), jnp.array(0), jnp.array(0))
    last = iterate(
        step, varying_like(first, data), until=lambda state: (state.steps >= _MAX_STEPS) | (state.stalled >= _PATIENCE)
    )
    converged = (last.stalled >= _PATIENCE) & (last.slope < 1e-2)
    return differentiable_minimum(loss, last.params, data, converged), converged
