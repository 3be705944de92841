"""Problems in one number: the root of an increasing function, and the minimum of one that need not be convex."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from calib_jax._core.sharding import iterate
from calib_jax._core.status import Status, status_if
from calib_jax._core.types import Array

_MAX_STEPS = 60


class _State(NamedTuple):
    x: Array
    low: Array
    high: Array
    last_move: Array
    last_slope: Array
    done: Array
    steps: Array


def increasing_root(
    value_and_slope: Callable[[Array], tuple[Array, Array]],
    start: Array,
    low: Array | float,
    high: Array | float,
) -> tuple[Array, Array]:
    """Where an increasing function crosses 0, or the end of [low, high] nearest to that, and whether it converged.

    Newton's method, with bisection whenever a step leaves the bracket or fails to shrink.
    """
    precision = float(jnp.finfo(start.dtype).eps)

    def step(state: _State) -> _State:
        x, (value, slope) = state.x, value_and_slope(state.x)
        low, high = jnp.where(value < 0, x, state.low), jnp.where(value < 0, state.high, x)
        newton = x - value / slope
        trusted = (slope > 0) & (newton >= low) & (newton <= high) & (jnp.abs(newton - x) < 0.75 * state.last_move)
        new = jnp.where(trusted, newton, (low + high) / 2)
        # A Newton step leaves an error of its own square times the function's bend, which two slopes measure.
        bend = jnp.where(state.steps > 0, jnp.abs(1 - state.last_slope / slope) / (2 * state.last_move), 1)
        done = jnp.abs(new - x) <= jnp.where(trusted, jnp.sqrt(precision / bend.clip(0.02, 1)), 16 * precision)
        return _State(new, low, high, jnp.abs(new - x), slope, done | jnp.isnan(new), state.steps + 1)

    low, high, infinity = (jnp.asarray(x, start.dtype) for x in (low, high, jnp.inf))
    first = _State(start, low, high, infinity, jnp.zeros_like(start), jnp.array(False), jnp.array(0))
    last = iterate(step, first, until=lambda state: state.done | (state.steps >= _MAX_STEPS))
    return last.x, last.done & ~jnp.isnan(last.x)


def differentiable_root(function: Callable[[Array], Array], root: Array, on_bound: Array) -> Array:
    """`root`, differentiable in whatever `function` closes over. It costs nothing unless differentiated."""
    return jax.lax.custom_root(
        function,
        jax.lax.stop_gradient(root),
        lambda _, root: root,
        lambda linear, y: y / jnp.where(on_bound, jnp.inf, linear(jnp.ones_like(y))),
    )


def minimise_on_grid(loss: Callable[[Array], Array], grid: Array) -> tuple[Array, Array]:
    """The minimiser, and a status that is `AT_BOUND` at an end of the grid.

    The grid is walked in turn, to bound memory, and Newton's method refines its best point.
    """

    def slope(x: Array) -> Array:
        return jax.jvp(loss, (x,), (jnp.ones_like(x),))[1]

    def slope_and_curvature(x: Array) -> tuple[Array, Array]:
        return jax.jvp(slope, (x,), (jnp.ones_like(x),))

    values = jax.lax.stop_gradient(jax.lax.map(loss, grid))
    last = len(grid) - 1
    # A plateau that runs to the end of the grid has no minimum inside it.
    best = jnp.where(values[last] <= values.min() * (1 + 1e-6), last, values.argmin())
    refined, converged = increasing_root(
        slope_and_curvature, grid[best], grid[jnp.maximum(best - 1, 0)], grid[jnp.minimum(best + 1, last)]
    )
    on_bound = (best == 0) | (best == last)
    status = jnp.where(on_bound, jnp.int32(Status.AT_BOUND), status_if(~converged, Status.NOT_CONVERGED))
    return differentiable_root(slope, jnp.where(on_bound, grid[best], refined), on_bound), status
