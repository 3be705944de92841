"""An NNX module as a `Network`."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from calib_jax._core.calling import call_nnx, needs_rngs, nnx_layers
from calib_jax._core.identity import digest, hidden_digest
from calib_jax.storage import identify
from calib_jax.training._networks import IsFrozen, updated


@dataclasses.dataclass(frozen=True)
class NNX:
    structure: Any  # of the module as a pytree
    places: tuple[str, ...]  # of its leaves among the variables, such as "params/head/kernel"
    layers: str
    build: Callable[[nnx.Rngs], nnx.Module] | None

    @classmethod
    def of(cls, module: nnx.Module, build: Callable[[nnx.Rngs], nnx.Module] | None = None) -> "NNX":
        layers = repr([(path, type(layer).__name__, _options(layer)) for path, layer in nnx.iter_modules(module)])
        graph, state = nnx.split(module)
        return cls((graph, jax.tree.structure(state)), tuple(_by_place(state)), layers, build)

    def variables_of(self, module: nnx.Module) -> Any:
        flat = _by_place(nnx.state(module))
        raw = {place: jax.random.key_data(x) if place.startswith("keys/") else x for place, x in flat.items()}
        return unflatten_dict(raw, sep="/")

    def init(self, key: jax.Array, _: Any) -> Any:
        assert self.build is not None  # a finished module is given as the initial variables
        return self.variables_of(self.build(nnx.Rngs(key)))

    def predict(self, variables: Any, rows: Any) -> Any:
        return call_nnx(self.result(variables), rows)

    def train(self, variables: Any, rows: Any, key: jax.Array, is_frozen: IsFrozen) -> tuple[Any, Any]:
        module = self._module(variables, key)
        module.train()
        for name, layer in nnx_layers(module).items():
            if isinstance(layer, nnx.BatchNorm) and is_frozen(name):
                layer.use_running_average = True
        takes_rngs = "rngs" in inspect.signature(module.__call__).parameters and "keys" not in variables
        outputs = call_nnx(module, rows, True, **{"rngs": nnx.Rngs(key)} if takes_rngs or needs_rngs(module) else {})
        state = {name: variables[name] for name in ("batch_stats", "other") if name in variables}
        return outputs, updated(state, self.variables_of(module))

    def settings(self) -> tuple[dict[str, Any], set[str]]:
        return {"model": f"NNX {digest(self.layers.encode())} {hidden_digest(self.build)}"}, set()

    def result(self, variables: Any) -> nnx.Module:
        module = self._module(variables)
        module.eval()
        return module

    def _module(self, variables: Any, key: jax.Array | None = None) -> nnx.Module:
        """With `key`, dropout draws from that, so that each member and step has its own masks."""
        flat, (graph, state) = flatten_dict(variables, sep="/"), self.structure

        def leaf(index: int, place: str) -> jax.Array:
            if not place.startswith("keys/"):
                return flat[place]
            if key is None:
                return jax.random.wrap_key_data(flat[place])
            return jax.random.split(jax.random.fold_in(key, index), flat[place].shape[:-1])

        return nnx.merge(graph, jax.tree.unflatten(state, [leaf(*each) for each in enumerate(self.places)]))


def _options(layer: nnx.Module) -> list[tuple[str, str]]:
    """A layer's numbers, names and functions, less the switches between training and evaluation."""
    return sorted(
        (name, identify(value))
        for name, value in vars(layer).items()
        if not (name.startswith("_") or name in ("deterministic", "use_running_average"))
        and (isinstance(value, int | float | str) or inspect.isfunction(inspect.unwrap(value)))
    )


def _by_place(state: nnx.State) -> dict[str, jax.Array]:
    collections = {nnx.Param: "params", nnx.BatchStat: "batch_stats", nnx.RngKey: "keys", nnx.RngCount: "counts"}
    places = {}
    for path, held in jax.tree.leaves_with_path(state, is_leaf=lambda x: isinstance(x, nnx.Variable)):
        collection = next((name for kind, name in collections.items() if isinstance(held, kind)), "other")
        leaves = jax.tree.leaves(held)
        for number, leaf in enumerate(leaves):
            name = jax.tree_util.keystr(path, simple=True, separator="/") + f".{number}" * (len(leaves) > 1)
            places[f"{collection}/{name}"] = leaf
    return places


def from_nnx(model: Any) -> tuple[NNX, Any]:
    if isinstance(model, nnx.Module):
        network = NNX.of(model)
        return network, network.variables_of(model)
    if not isinstance(module := nnx.eval_shape(lambda: model(nnx.Rngs(0))), nnx.Module):
        raise TypeError(f"model must be a Linen or NNX module, or a function from nnx.Rngs to one, got {model!r}.")
    return NNX.of(module, model), None
