"""Running the same code on one device, on a mesh with explicit axes, and inside `shard_map`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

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
