"""Members that train side by side: their compiled steps, and how their arrays lie on devices."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from calib_jax._runtime.mesh import BATCH, MEMBERS, place, to_host
from calib_jax.training._member import Member, State

Data = tuple[jax.Array, jax.Array]  # images and labels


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

    # A CPU calls each step from Python, because its convolution gradients are ten times slower inside `scan`.
    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def step(self, state: State, images: jax.Array, labels: jax.Array, number: int) -> tuple[State, jax.Array]:
        images = self._shard(images, MEMBERS, BATCH)
        state, loss = self._mapped(self.member.step, (0, 0, 0, None))(state, images, labels, number)
        return self._shard(state, MEMBERS), self._shard(loss)

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def epochs(self, state: State, data: Data, orders: jax.Array, first: int, count: int) -> tuple[State, jax.Array]:
        """Train for `count` epochs from the epoch `first`, on data that are on the device.

        `orders` [members, E, N] holds each epoch's order of the rows. It has room for more epochs than `count`, so that
        one program serves every count. Each epoch's summed loss comes back as [E, members].
        """
        steps, size = self.member.steps // self.member.recipe.epochs, self.member.recipe.batch_size
        full_steps = orders.shape[-1] // size

        def on_rows(state: State, number: Any, rows: jax.Array) -> tuple[State, jax.Array]:
            return self.step(state, *self.take(data, rows), number)

        def epoch(index: jax.Array, carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
            state, losses = carry
            order, start = orders[..., index, :], (first + index) * steps

            def full_step(state: State, step: jax.Array) -> tuple[State, jax.Array]:
                return on_rows(state, start + step, jax.lax.dynamic_slice_in_dim(order, step * size, size, axis=-1))

            state, loss = jax.lax.scan(full_step, state, jnp.arange(full_steps))
            total = loss.sum(axis=0, dtype=losses.dtype)
            if steps > full_steps:
                state, loss = on_rows(state, start + full_steps, order[..., full_steps * size :])
                total += loss.astype(losses.dtype)
            return state, losses.at[index].set(total)

        state = _with_settled_dtypes(lambda state: on_rows(state, first, orders[..., 0, :size])[0], state)
        state, losses = jax.lax.fori_loop(0, count, epoch, (state, jnp.zeros((orders.shape[-2], self.size))))
        return self._shard(state, MEMBERS), self._shard(losses)

    @functools.partial(jax.jit, static_argnums=0)
    def take(self, data: Data, rows: jax.Array) -> Data:
        return data[0][rows], data[1][rows]

    @functools.partial(jax.jit, static_argnums=0)
    def statistics_from(self, state: State, images: jax.Array, old_value: float) -> Any:
        images = self._shard(images, MEMBERS, BATCH)
        return self._mapped(self.member.statistics_from, (0, 0, None))(state, images, old_value)


def _with_settled_dtypes(step: Callable[[State], State], state: State) -> State:
    """A step can widen a dtype, as from bfloat16, but the state of a loop must keep its own."""
    after = jax.eval_shape(step, state)
    if jax.tree.all(jax.tree.map(lambda old, new: old.dtype == new.dtype, state, after)):
        return state
    return _with_settled_dtypes(step, jax.tree.map(lambda old, new: old.astype(new.dtype), state, after))
