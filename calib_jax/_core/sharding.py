"""Running the same code, loops included, on one device or a mesh, and moving arrays on and off a mesh."""

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from calib_jax._core.checks import check_count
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


MEMBERS, BATCH = "members", "batch"
Strategy = Literal["vmap", "loop"]


def count_at_once(strategy: Strategy | None, members_at_once: int | None, num_members: int, *, on_cpu: bool) -> int:
    """How many members run together. On a CPU, vmap over convolution weights is several times slower than a loop."""
    if strategy not in ("vmap", "loop", None):
        raise ValueError(f"strategy must be 'vmap', 'loop' or None, got {strategy!r}.")
    if members_at_once is not None:
        check_count("members_at_once", members_at_once)
        return members_at_once
    return 1 if strategy == "loop" or (strategy is None and on_cpu) else num_members


def resolve_mesh(mesh: Mesh | None) -> Mesh | None:
    """The mesh with automatic axes (explicit ones break vmapped convolution gradients); None for one device."""
    if mesh is None or mesh.size == 1:
        return None
    if set(mesh.axis_names) != {MEMBERS, BATCH}:
        raise ValueError(
            f"mesh must have the axes {MEMBERS!r} and {BATCH!r}, got {mesh.axis_names}. "
            "calib_jax.parallel.make_mesh builds one."
        )
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * 2)


def mesh_for_batches(mesh: Mesh | None) -> Mesh | None:
    """Any mesh can spread a batch. One of ours is resolved as the ensemble on it was."""
    return mesh if mesh is not None and set(mesh.axis_names) != {MEMBERS, BATCH} else resolve_mesh(mesh)


def batch_spec(mesh: Mesh | None) -> PartitionSpec:
    return PartitionSpec() if mesh is None else PartitionSpec(mesh.axis_names)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def place(tree: Any, mesh: Mesh | None, *axes: Any) -> Any:
    """Spread host arrays, which every process holds in full, over the mesh."""
    if mesh is None:
        return jax.device_put(tree)
    sharding = NamedSharding(mesh, PartitionSpec(*axes))

    def spread(x: Any) -> jax.Array:
        if is_key(x):  # as an NNX module holds for dropout
            return jax.random.wrap_key_data(spread(jax.random.key_data(x)), impl=jax.random.key_impl(x))
        return jax.make_array_from_callback(np.shape(x), sharding, np.asarray(x).__getitem__)

    return jax.tree.map(spread, tree)


def is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def to_host(tree: Any) -> Any:
    """Whole NumPy arrays in every process. With several hosts, all must call this together."""

    def fetch(x: Any) -> Any:
        if is_key(x):
            return jax.random.wrap_key_data(fetch(jax.random.key_data(x)), impl=jax.random.key_impl(x))
        if isinstance(x, jax.Array) and not x.is_fully_addressable:
            from jax.experimental import multihost_utils

            return multihost_utils.process_allgather(x, tiled=True)
        return np.asarray(x)

    return jax.tree.map(fetch, tree)
