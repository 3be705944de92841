"""Loops that also run inside `shard_map`."""

from collections.abc import Callable
from typing import TypeVar

import jax

from calib_jax._core.sharding import is_in_shard_map, varying_like
from calib_jax._core.types import Array

State = TypeVar("State")


def iterate(step: Callable[[State], State], start: State, *, until: Callable[[State], Array]) -> State:
    """A solver's loop. Its result is a constant to `grad`: differentiate the optimum, not the way to it."""
    start = _ready_for(step, jax.lax.stop_gradient(start))
    return jax.lax.while_loop(lambda state: ~until(state), lambda state: jax.lax.stop_gradient(step(state)), start)


def repeat(step: Callable[[Array, State], State], start: State, *, times: Array | int) -> State:
    """`step(index, state)` for each index below `times`."""
    first = 0 * times
    return jax.lax.fori_loop(first, times, step, _ready_for(lambda state: step(first, state), start))  # type: ignore[arg-type]


def _ready_for(step: Callable[[State], State], start: State) -> State:
    # Only the types of this extra step are used, so the compiler drops it.
    return varying_like(start, step(start)) if is_in_shard_map() else start
