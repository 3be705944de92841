"""Pure functions that train one network: its first state, one step, and its BatchNorm statistics."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from calib_jax._runtime.images import as_float_images
from calib_jax._runtime.mesh import is_key
from calib_jax.augment import HeklerPolicy
from calib_jax.models._catalogue import Classifier
from calib_jax.training._networks import Linen, Network
from calib_jax.training._recipe import Recipe, make_optimizer

# {"variables": the network's, "optimizer": optax's state, "key": raw key data}
State = dict[str, Any]
# loss(key, recipe, forward, images, labels), where forward(images) gives the network's outputs
Loss = Callable[[jax.Array, Recipe, Callable[[jax.Array], jax.Array], jax.Array, jax.Array], jax.Array]


def augment_batch(key: jax.Array, recipe: Recipe, images: jax.Array) -> jax.Array:
    return jax.vmap(recipe.augment)(jax.random.split(key, len(images)), as_float_images(images))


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

    def start(self, key: jax.Array, example: jax.Array, initial: Any) -> State:
        init_key, key = jax.random.split(key)
        variables = initial
        if initial is None:
            variables = self.network.init(init_key, as_float_images(example))
            if self.recipe.init_scale != 1:
                scaled = jax.tree.map(lambda x: x * self.recipe.init_scale if x.ndim == 4 else x, variables["params"])
                variables = {**variables, "params": scaled}
        paths = flatten_dict(variables["params"], sep="/")
        for prefix in self.recipe.frozen:
            if not any(_covers(prefix, path) for path in paths):
                layers = sorted({"/".join(path.split("/")[:2]) for path in paths})
                raise ValueError(f"frozen names no layer with {prefix!r}. The model has: {', '.join(layers)}.")
        optimizer = make_optimizer(self.recipe, self.steps).init(self._trainable(variables))
        return {"variables": variables, "optimizer": _with_raw_keys(optimizer), "key": jax.random.key_data(key)}

    def step(self, state: State, images: jax.Array, labels: jax.Array, number: jax.Array) -> tuple[State, jax.Array]:
        key = jax.random.fold_in(jax.random.wrap_key_data(state["key"]), number)
        loss_key, dropout_key = jax.random.split(key)

        def objective(trainable: dict) -> tuple[jax.Array, dict]:
            variables, statistics = self._with(state["variables"], trainable), {}

            def forward(x: jax.Array) -> jax.Array:
                outputs, changed = self.network.train(variables, x, dropout_key, self.is_frozen)
                statistics.update(changed)
                return outputs

            return self.loss(loss_key, self._resizing_first(), forward, images, labels), statistics

        trainable = self._trainable(state["variables"])
        (loss, statistics), gradient = jax.value_and_grad(objective, has_aux=True)(trainable)
        optimizer = make_optimizer(self.recipe, self.steps)
        before = _with_typed_keys(state["optimizer"], jax.eval_shape(optimizer.init, trainable))
        updates, after = optimizer.update(gradient, before, trainable, value=loss, value_fn=lambda x: objective(x)[0])
        variables = self._with({**state["variables"], **statistics}, optax.apply_updates(trainable, updates))
        return {**state, "variables": variables, "optimizer": _with_raw_keys(after)}, loss

    def statistics_from(self, state: State, images: jax.Array, old_value: jax.Array) -> Any:
        """The running statistics after one batch, had they all been `old_value` before it.

        A layer returns m * old_value + (1 - m) * batch, so calls with 0 and 1 reveal its momentum m.
        """
        statistics = flatten_dict(state["variables"]["batch_stats"], sep="/")
        reset = {path: x if self.is_frozen(path) else jnp.full_like(x, old_value) for path, x in statistics.items()}
        variables = {**state["variables"], "batch_stats": unflatten_dict(reset, sep="/")}
        key = jax.random.wrap_key_data(state["key"])
        return self.network.train(variables, as_float_images(images), key, self.is_frozen)[1]["batch_stats"]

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
        params = flatten_dict(variables["params"], sep="/") | trainable
        return {**variables, "params": unflatten_dict(params, sep="/")}
