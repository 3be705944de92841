"""Linen and NNX modules as `Network`s."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from calib_jax._core.rows import count_rows
from calib_jax.shift._features.networks import Running, moments_of

_EVALUATION = {
    "train": False,
    "training": False,
    "is_training": False,
    "deterministic": True,
    "use_running_average": True,
}
_SOWN = "batch_norm_inputs"


class Program(Protocol):
    """A network without its arrays. Those are a flat dict, which holds a layer's statistics at `places(layer)`."""

    def layers(self, arrays: dict) -> list[str]: ...

    def places(self, layer: str) -> tuple[Any, Any]: ...

    def run(self, arrays: dict, batch: Any) -> tuple[Any, list[str], dict[str, jax.Array]]:
        """The output, the layers in the order of their calls, and their inputs with the channels last."""

    def rebuilt(self, arrays: dict) -> tuple[Any, Any]:
        """The model and its variables, as a user holds them."""


def for_evaluation(call: Callable) -> dict[str, bool]:
    return {name: value for name, value in _EVALUATION.items() if name in inspect.signature(call).parameters}


@dataclasses.dataclass(frozen=True)
class Linen:
    model: nn.Module = dataclasses.field(hash=False)  # it may hold a list

    def layers(self, arrays: dict) -> list[str]:
        return ["/".join(path[1:-1]) for path in arrays if (path[0], path[-1]) == ("batch_stats", "var")]

    def places(self, layer: str) -> tuple[Any, Any]:
        return ("batch_stats", *layer.split("/"), "mean"), ("batch_stats", *layer.split("/"), "var")

    def run(self, arrays: dict, batch: Any) -> tuple[Any, list[str], dict[str, jax.Array]]:
        calls = []

        def watch(call: Callable, args: Any, kwargs: Any, context: Any) -> Any:
            layer = context.module
            if isinstance(layer, nn.BatchNorm) and context.method_name == "__call__":
                calls.append("/".join(layer.path))
                # Sowing gets the input out of nn.remat and nn.jit too.
                layer.sow(_SOWN, "input", jnp.moveaxis(args[0] if args else kwargs["x"], np.max(layer.axis), -1))
            return call(*args, **kwargs)

        options = for_evaluation(self.model.__call__)
        with nn.intercept_methods(watch):
            output, sown = self.model.apply(unflatten_dict(arrays), batch, mutable=[_SOWN], **options)  # type: ignore[arg-type]
        return output, calls, {"/".join(path[1:-1]): inputs[0] for path, inputs in flatten_dict(sown).items()}

    def rebuilt(self, arrays: dict) -> tuple[Any, Any]:
        return self.model, unflatten_dict(arrays)


class FlaxNetwork:
    def __init__(self, program: Program, arrays: dict) -> None:
        self.program, self.arrays, self.most_rows = program, jax.tree.map(jnp.asarray, arrays), 0

    def copy(self) -> "FlaxNetwork":
        return FlaxNetwork(self.program, self.arrays)

    def running(self) -> dict[str, Running]:
        found = {
            layer: Running(*(np.asarray(self.arrays[place], np.float32) for place in self.program.places(layer)))
            for layer in self.program.layers(self.arrays)
        }
        return {layer: running for layer, running in found.items() if running.mean.ndim == 1}

    def set_running(self, layer: str, running: Running) -> None:
        for place, values in zip(self.program.places(layer), running, strict=True):
            self.arrays[place] = jnp.asarray(values.astype(self.arrays[place].dtype))

    def norms(self) -> list[float]:
        floats = (x for x in jax.tree.leaves(self.arrays) if jnp.issubdtype(x.dtype, jnp.floating))
        return [float(np.linalg.norm(np.asarray(x, float))) for x in floats]

    def calls(self, batch: Any) -> list[str]:
        calls: list[str] = []
        jax.eval_shape(lambda *arguments: calls.extend(self.program.run(*arguments)[1]), self.arrays, batch)
        return calls

    def moments(self, batch: Any, layers: Mapping[str, Running]) -> dict[str, np.ndarray]:
        return self._at_one_size(functools.partial(_moments, self.program, self.arrays, dict(layers)), batch)

    def logits(self, batch: Any) -> Any:
        return self._at_one_size(self, batch)

    def __call__(self, batch: Any) -> Any:
        return _output(self.program, self.arrays, batch)

    def _at_one_size(self, function: Callable, batch: Any) -> Any:
        """A short last batch is padded, or each layer's program would be compiled for it too."""
        rows = count_rows(batch)
        self.most_rows = max(self.most_rows, rows)
        if rows < self.most_rows:
            batch = jax.tree.map(lambda x: x[np.minimum(np.arange(self.most_rows), rows - 1)], batch)
        return jax.tree.map(lambda x: np.asarray(x)[:rows], function(batch))


@functools.partial(jax.jit, static_argnums=0)
def _output(program: Program, arrays: dict, batch: Any) -> Any:
    return program.run(arrays, batch)[0]


@functools.partial(jax.jit, static_argnums=0)
def _moments(program: Program, arrays: dict, layers: dict[str, Running], batch: Any) -> dict[str, jax.Array]:
    inputs, rows = program.run(arrays, batch)[2], count_rows(batch)  # the compiler drops the later layers
    return {layer: jnp.stack(moments_of(inputs[layer], rows, running), axis=1) for layer, running in layers.items()}


def members_of(program: Program, arrays: dict) -> list[FlaxNetwork] | None:
    """An ensemble's members, if the arrays are stacked on a leading axis, as `train_ensemble` returns them."""
    variances = [arrays[program.places(layer)[1]] for layer in program.layers(arrays)]
    sizes = {np.shape(x)[:1] for x in jax.tree.leaves(arrays)}
    if len(sizes) != 1 or not variances or any(np.ndim(x) < 2 for x in variances):
        return None
    return [FlaxNetwork(program, jax.tree.map(lambda x, k=k: x[k], arrays)) for k in range(len(variances[0]))]
