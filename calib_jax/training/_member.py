"""The compiled steps of training: those of one network, and of members that train side by side on devices."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from calib_jax import posterior
from calib_jax._core.calling import has_four_axes, logits_in, scaled
from calib_jax._core.images import as_float_images
from calib_jax._core.rows import count_rows, take
from calib_jax._core.sharding import BATCH, MEMBERS, is_key, place, to_host
from calib_jax.augment import HeklerPolicy
from calib_jax.models._catalogue import Classifier
from calib_jax.training._networks import Linen, Network
from calib_jax.training._recipe import Recipe, make_optimizer

# {"variables": the network's, "optimizer": optax's state, "key": raw key data}
State = dict[str, Any]
# loss(key, recipe, forward, rows, labels), where forward(rows) gives the network's outputs
Loss = Callable[[jax.Array, Recipe, Callable[[Any], jax.Array], Any, jax.Array], jax.Array]


def augment_batch(key: jax.Array, recipe: Recipe, rows: Any) -> Any:
    if recipe.augment is None:
        return scaled(rows)
    rows = as_float_images(rows) if has_four_axes(rows) else rows
    return jax.vmap(recipe.augment)(jax.random.split(key, count_rows(rows)), rows)


def _covers(prefix: str, path: str) -> bool:
    return path == prefix or path.startswith((f"{prefix}/", f"{prefix}."))


def _with_raw_keys(tree: Any) -> Any:
    """Some optimisers hold a random key, which NumPy cannot."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, tree)


def _with_typed_keys(tree: Any, like: Any) -> Any:
    return jax.tree.map(lambda x, wanted: jax.random.wrap_key_data(x) if is_key(wanted) else x, tree, like)


@dataclasses.dataclass(frozen=True)
class Member:
    network: Network
    recipe: Recipe
    loss: Loss
    steps: int
    closures: str | None = None  # a hash of what its functions read, so that a change is traced anew

    def start(self, key: jax.Array, example: Any, initial: Any) -> State:
        init_key, key = jax.random.split(key)
        variables = initial
        if initial is None:
            variables = self.network.init(init_key, example)
            if self.recipe.init_scale != 1:
                params = jax.tree.map(lambda x: x * self.recipe.init_scale if x.ndim == 4 else x, variables["params"])
                variables = {**variables, "params": params}
        paths = flatten_dict(variables["params"], sep="/")
        if self.recipe.optimizer == "quick" and not any(path.endswith("whitening/bias") for path in paths):
            raise ValueError('The rates of quick_recipe suit "quick_cnn" alone. For this network, use Recipe().')
        for prefix in self.recipe.frozen:
            if not any(_covers(prefix, path) for path in paths):
                layers = sorted({"/".join(path.split("/")[:2]) for path in paths})
                raise ValueError(f"frozen names no layer with {prefix!r}. The model has: {', '.join(layers)}.")
        optimizer = make_optimizer(self.recipe, self.steps).init(self._trainable(variables))
        return {"variables": variables, "optimizer": _with_raw_keys(optimizer), "key": jax.random.key_data(key)}

    def step(self, state: State, rows: Any, labels: jax.Array, number: jax.Array) -> tuple[State, jax.Array]:
        key = jax.random.fold_in(jax.random.wrap_key_data(state["key"]), number)
        loss_key, dropout_key = jax.random.split(key)

        def objective(trainable: dict) -> tuple[jax.Array, dict]:
            variables, statistics = self._with(state["variables"], trainable), {}

            def forward(x: Any) -> jax.Array:
                outputs, changed = self.network.train(variables, x, dropout_key, self.is_frozen)
                statistics.update(changed)
                return logits_in(outputs)

            return self.loss(loss_key, self._resizing_first(), forward, rows, labels), statistics

        trainable = self._trainable(state["variables"])
        (loss, statistics), gradient = jax.value_and_grad(objective, has_aux=True)(trainable)
        optimizer = make_optimizer(self.recipe, self.steps)
        before = _with_typed_keys(state["optimizer"], jax.eval_shape(optimizer.init, trainable))
        updates, after = optimizer.update(gradient, before, trainable, value=loss, value_fn=lambda x: objective(x)[0])
        variables = self._with({**state["variables"], **statistics}, optax.apply_updates(trainable, updates))
        return {**state, "variables": variables, "optimizer": _with_raw_keys(after)}, loss

    def statistics_after(self, state: State, rows: Any) -> Any:
        key = jax.random.wrap_key_data(state["key"])
        return self.network.train(state["variables"], rows, key, self.is_frozen)[1]["batch_stats"]

    def swag_draws(self, state: State) -> list[Any]:
        """The variables of each, with the last statistics."""
        key = jax.random.fold_in(jax.random.wrap_key_data(state["key"]), self.steps)
        draws = to_host(posterior.sample_swag(key, state["optimizer"][-1], self.recipe.swag_draws))
        return [self._with(state["variables"], draw) for draw in unstack(draws, self.recipe.swag_draws)]

    def _resizing_first(self) -> Recipe:
        """The recipe, warping at the size to which the network would enlarge its images anyway."""
        model = self.network.model if isinstance(self.network, Linen) else None
        policy, side = self.recipe.augment, model.resize if isinstance(model, Classifier) else None
        if isinstance(policy, HeklerPolicy) and policy.interpolation == "cubic" and policy.resize is None:
            return dataclasses.replace(self.recipe, augment=dataclasses.replace(policy, resize=side))
        return self.recipe

    def is_frozen(self, path: str) -> bool:
        return any(_covers(prefix, path) for prefix in self.recipe.frozen)

    def _trainable(self, variables: Any) -> dict[str, jax.Array]:
        return {path: x for path, x in flatten_dict(variables["params"], sep="/").items() if not self.is_frozen(path)}

    def _with(self, variables: Any, trainable: Any) -> dict[str, Any]:
        # A name may itself hold a slash, as WeightNorm's do.
        params = {path: trainable.get("/".join(path), x) for path, x in flatten_dict(variables["params"]).items()}
        return {**variables, "params": unflatten_dict(params)}


Data = tuple[Any, Any]  # rows and labels


def batch_of(data: Data, rows: Any, recipe: Recipe, where: Callable) -> Data:
    """With alternating flips, the row N + i is the mirror image of the row i."""
    if not recipe.alternate_flips:
        return take(data, rows)
    images, labels = take(data, rows % len(data[1]))
    return where((rows >= len(data[1]))[..., None, None, None], images[..., ::-1, :], images), labels


def stack(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def unstack(tree: Any, count: int) -> list[Any]:
    return [jax.tree.map(lambda x, i=i: x[i], tree) for i in range(count)]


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
        return [tree] if self.lone else unstack(tree, self.size)

    def _mapped(self, function: Callable, in_axes: tuple) -> Callable:
        return function if self.lone else jax.vmap(function, in_axes)

    def _shard(self, tree: Any, *axes: str) -> Any:
        if self.mesh is None:
            return tree
        return jax.lax.with_sharding_constraint(tree, NamedSharding(self.mesh, PartitionSpec(*axes)))

    # A CPU calls most steps from Python, because the gradients of Flax's convolutions are ten times slower in a loop.
    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def step(self, state: State, rows: Any, labels: jax.Array, number: int) -> tuple[State, jax.Array]:
        rows = self._shard(rows, MEMBERS, BATCH)
        state, loss = self._mapped(self.member.step, (0, 0, 0, None))(state, rows, labels, number)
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
        return batch_of(data, rows, self.member.recipe, jnp.where)

    @functools.partial(jax.jit, static_argnums=0)
    def statistics_after(self, state: State, rows: Any) -> Any:
        return self._mapped(self.member.statistics_after, (0, 0))(state, self._shard(rows, MEMBERS, BATCH))


def _with_settled_dtypes(step: Callable[[State], State], state: State) -> State:
    """A step can widen a dtype, as from bfloat16, but the state of a loop must keep its own."""
    after = jax.eval_shape(step, state)
    if jax.tree.all(jax.tree.map(lambda old, new: old.dtype == new.dtype, state, after)):
        return state
    return _with_settled_dtypes(step, jax.tree.map(lambda old, new: old.astype(new.dtype), state, after))
