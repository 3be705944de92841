"""Running the same code, loops included, on one device, on a mesh with explicit axes, and inside `shard_map`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from calib_jax._core.types import Array

T = TypeVar("T")
WHOLE = PartitionSpec()


def with_automatic_axes(function: Callable[..., T], *arguments: Any, result: Any = WHOLE) -> T:
    """`function(*arguments)`, with the compiler placing what lies on explicit axes. `result` is its spec."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arguments))]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*arguments)
    shardings = jax.tree.map(functools.partial(NamedSharding, mesh), result)
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)(*arguments)


def is_on_one_device(x: jax.Array) -> bool:
    """With no spec either, so that an array of another shape can take its sharding."""
    return x.sharding.num_devices == 1 and not getattr(x.sharding, "spec", ())


def is_in_shard_map() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def varying_like(tree: T, others: Any) -> T:
    """`tree`, marked as differing between shards wherever one of `others` does.

    Unmarked, it cannot start a loop, and a gradient in it is summed over the shards.
    """
    if not is_in_shard_map():
        return tree
    marks = (jnp.zeros_like(x, bool, shape=()) for x in jax.tree.leaves(others))
    mark = functools.reduce(jnp.logical_or, marks)
    return jax.tree.map(lambda x: jnp.where(mark, x, x), tree)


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
