"""Members that train side by side: their compiled steps, and how their arrays lie on devices."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from calib_jax._runtime.mesh import BATCH, MEMBERS, place, to_host
from calib_jax.training._member import Member, State


def stack(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


@dataclasses.dataclass(frozen=True)
class Group:
    """A lone member on one device has no member axis, because vmap slows convolutions on CPU."""

    member: Member
    size: int
    mesh: Mesh | None

    @property
    def lone(self) -> bool:
        return self.size == 1 and self.mesh is None

    def join(self, per_member: list[Any]) -> Any:
        """One tree on the devices from a host tree for each member."""
        return place(per_member[0] if self.lone else stack(per_member), self.mesh, MEMBERS)

    def split(self, tree: Any) -> list[Any]:
        # Copies, because the next step reuses the device's memory.
        tree = jax.tree.map(np.array, to_host(tree))
        return [tree] if self.lone else [jax.tree.map(lambda x, i=i: x[i], tree) for i in range(self.size)]

    def _mapped(self, function: Callable, in_axes: tuple) -> Callable:
        return function if self.lone else jax.vmap(function, in_axes)

    def _shard(self, tree: Any, *axes: str) -> Any:
        if self.mesh is None:
            return tree
        return jax.lax.with_sharding_constraint(tree, NamedSharding(self.mesh, PartitionSpec(*axes)))

    # Steps are called from Python: on CPU, convolution gradients inside `scan` are ten times slower.
    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def step(self, state: State, images: jax.Array, labels: jax.Array, number: int) -> tuple[State, jax.Array]:
        images = self._shard(images, MEMBERS, BATCH)
        state, loss = self._mapped(self.member.step, (0, 0, 0, None))(state, images, labels, number)
        return self._shard(state, MEMBERS), self._shard(loss)

    @functools.partial(jax.jit, static_argnums=0)
    def statistics_from(self, state: State, images: jax.Array, old_value: float) -> Any:
        images = self._shard(images, MEMBERS, BATCH)
        return self._mapped(self.member.statistics_from, (0, 0, None))(state, images, old_value)
