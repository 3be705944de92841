"""The root of an increasing function of one number, by safeguarded Newton steps."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from calib_jax._core.loops import iterate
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
