"""Roots and minima of functions of one number."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from calib_jax._core.types import Array

_MAX_STEPS = 60


def increasing_root(
    value_and_slope: Callable[[Array], tuple[Array, Array]],
    start: Array,
    low: Array | float,
    high: Array | float,
) -> Array:
    """Where an increasing function crosses 0, or the end of [low, high] nearest to that.

    Newton's method, with bisection whenever a step leaves the bracket or fails to shrink.
    """
    precision = float(jnp.finfo(start.dtype).eps)

    def step(state: tuple) -> tuple:
        x, low, high, last_move, last_slope, _, count = state
        value, slope = value_and_slope(x)
        low, high = jnp.where(value < 0, x, low), jnp.where(value < 0, high, x)
        newton = x - value / slope
        trusted = (slope > 0) & (newton >= low) & (newton <= high) & (jnp.abs(newton - x) < 0.75 * last_move)
        new = jnp.where(trusted, newton, (low + high) / 2)
        # A Newton step leaves an error of its own square times the function's bend, which two slopes measure.
        bend = jnp.where(count > 0, jnp.abs(1 - last_slope / slope) / (2 * last_move), 1).clip(0.02, 1)
        done = jnp.abs(new - x) <= jnp.where(trusted, jnp.sqrt(precision / bend), 16 * precision)
        return new, low, high, jnp.abs(new - x), slope, done | jnp.isnan(new), count + 1

    low, high = jnp.asarray(low, start.dtype), jnp.asarray(high, start.dtype)
    state = (start, low, high, jnp.asarray(jnp.inf, start.dtype), jnp.zeros_like(start), False, 0)
    return jax.lax.while_loop(lambda state: ~state[5] & (state[6] < _MAX_STEPS), step, state)[0]


def with_implicit_gradient(function: Callable[[Array], Array], root: Array, on_bound: Array) -> Array:
    """`root`, differentiable in whatever `function` closes over. It costs nothing unless differentiated."""
    return jax.lax.custom_root(
        function,
        jax.lax.stop_gradient(root),
        lambda _, root: root,
        lambda linear, y: y / jnp.where(on_bound, jnp.inf, linear(jnp.ones_like(y))),
    )


def minimise_on_grid(loss: Callable[[Array], Array], grid: Array) -> tuple[Array, Array]:
    """The minimum of a loss that need not be convex, and whether it lies at an end of the grid.

    The grid is walked in turn, to bound memory, and Newton's method refines its best point.
    """

    def slope(x: Array) -> Array:
        return jax.jvp(loss, (x,), (jnp.ones_like(x),))[1]

    def slope_and_curvature(x: Array) -> tuple[Array, Array]:
        return jax.lax.stop_gradient(jax.jvp(slope, (x,), (jnp.ones_like(x),)))

    values = jax.lax.stop_gradient(jax.lax.map(loss, grid))
    last = len(grid) - 1
    # A plateau that runs to the end of the grid has no minimum inside it.
    best = jnp.where(values[last] <= values.min() * (1 + 1e-6), last, values.argmin())
    refined = increasing_root(
        slope_and_curvature, grid[best], grid[jnp.maximum(best - 1, 0)], grid[jnp.minimum(best + 1, last)]
    )
    on_bound = (best == 0) | (best == last)
    return with_implicit_gradient(slope, jnp.where(on_bound, grid[best], refined), on_bound), on_bound
