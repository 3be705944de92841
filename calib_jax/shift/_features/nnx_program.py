"""An NNX module without its arrays. NNX follows JAX's versions closely, so this is imported on demand."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from calib_jax.shift._features.flax_networks import for_evaluation


@dataclasses.dataclass(frozen=True)
class NNX:
    graph: Any
    structure: Any  # of its state, whose leaves are the arrays by number
    statistics: tuple[tuple[str, tuple[int, int]], ...]  # each layer, and the numbers of its mean and variance

    def layers(self, arrays: dict) -> list[str]:
        return [layer for layer, _ in self.statistics]

    def places(self, layer: str) -> tuple[Any, Any]:
        return dict(self.statistics)[layer]

    def run(self, arrays: dict, batch: Any) -> tuple[Any, list[str], dict[str, jax.Array]]:
        module, seen = self.rebuilt(arrays)[0], []
        for name, layer in _batch_norms(module).items():
            vars(layer)["_watch"] = functools.partial(lambda *call: seen.append(call), name)
            object.__setattr__(layer, "__class__", _watched(type(layer)))  # NNX has no hooks, and this is our copy
        output = module(batch, **for_evaluation(module.__call__))
        return output, [name for name, _ in seen], dict(seen)

    def rebuilt(self, arrays: dict) -> tuple[Any, Any]:
        leaves = [arrays[number] for number in range(len(arrays))]
        return nnx.merge(self.graph, jax.tree.unflatten(self.structure, leaves)), None


def split(model: nnx.Module) -> tuple[NNX, dict]:
    graph, state = nnx.split(model)
    leaves, structure = jax.tree.flatten(state)
    # A copy that holds each array's number in its place shows where the statistics lie.
    numbered = nnx.merge(graph, jax.tree.unflatten(structure, range(len(leaves))))
    numbered.eval()
    statistics = tuple(
        (name, tuple(jax.tree.leaves((layer.mean, layer.var)))) for name, layer in _batch_norms(numbered).items()
    )
    return NNX(nnx.graphdef(numbered), structure, statistics), dict(enumerate(leaves))  # type: ignore[arg-type]


def _batch_norms(module: nnx.Module) -> dict[str, nnx.BatchNorm]:
    return {"/".join(map(str, path)): x for path, x in nnx.iter_modules(module) if isinstance(x, nnx.BatchNorm)}


@functools.cache
def _watched(kind: Any) -> type:
    def call(layer: Any, x: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        layer._watch(jnp.moveaxis(x, layer.axis, -1))
        return kind.__call__(layer, x, *args, **kwargs)

    return type(kind)(kind.__name__, (kind,), {"__call__": call})
