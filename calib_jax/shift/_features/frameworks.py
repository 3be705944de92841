"""From a user's model or ensemble to `Network`s, and back to something to call. PyTorch's have a file of their own."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from calib_jax._core import calling
from calib_jax._core.rows import count_rows, take
from calib_jax._core.tensors import is_from
from calib_jax.shift._features.networks import Matched, Running, moments_of


class Program(Protocol):
    """A Flax network without its arrays, which are a flat dict."""

    def places(self, arrays: dict) -> dict[str, tuple[Any, Any]]:
        """For each BatchNorm layer, the keys of its mean and its variance."""

    def rebuilt(self, arrays: dict) -> tuple[Any, Any]:
        """The model and its variables, as a user holds them."""


@dataclasses.dataclass(frozen=True)
class Linen:
    model: nn.Module = dataclasses.field(hash=False)  # it may hold a list

    def places(self, arrays: dict) -> dict[str, tuple[Any, Any]]:
        layers = [path[:-1] for path in arrays if (path[0], path[-1]) == ("batch_stats", "var")]
        return {"/".join(path[1:]): ((*path, "mean"), (*path, "var")) for path in layers}

    def rebuilt(self, arrays: dict) -> tuple[Any, Any]:
        return self.model, unflatten_dict(arrays)


@dataclasses.dataclass(frozen=True)
class NNX:
    graph: Any
    structure: Any  # of its state, whose leaves are the arrays by number
    statistics: tuple[tuple[str, Any], ...]

    def places(self, arrays: dict) -> dict[str, tuple[Any, Any]]:
        return dict(self.statistics)

    def rebuilt(self, arrays: dict) -> tuple[Any, Any]:
        from flax import nnx

        leaves = [arrays[number] for number in range(len(arrays))]
        return nnx.merge(self.graph, jax.tree.unflatten(self.structure, leaves)), None


class FlaxNetwork:
    def __init__(self, program: Program, arrays: dict) -> None:
        self.program, self.arrays, self.most_rows = program, jax.tree.map(jnp.asarray, arrays), 0

    def copy(self) -> "FlaxNetwork":
        return FlaxNetwork(self.program, self.arrays)

    def running(self) -> dict[str, Running]:
        found = {
            layer: Running(*(np.asarray(self.arrays[place], np.float32) for place in places))
            for layer, places in self.program.places(self.arrays).items()
        }
        return {layer: running for layer, running in found.items() if running.mean.ndim == 1}

    def set_running(self, layer: str, running: Running) -> None:
        for place, values in zip(self.program.places(self.arrays)[layer], running, strict=True):
            self.arrays[place] = jnp.asarray(values.astype(self.arrays[place].dtype))

    def norms(self) -> list[float]:
        floats = (x for x in jax.tree.leaves(self.arrays) if jnp.issubdtype(x.dtype, jnp.floating))
        return [float(np.linalg.norm(np.asarray(x, float))) for x in floats]

    def calls(self, batch: Any) -> list[str]:
        calls: list[str] = []
        jax.eval_shape(
            lambda *arguments: calls.extend(x.name for x in _run(self.program, *arguments)), self.arrays, batch
        )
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
            batch = take(batch, np.minimum(np.arange(self.most_rows), rows - 1))
        return jax.tree.map(lambda x: np.asarray(x)[:rows], function(batch))


def _is_batch_norm(layer: Any) -> bool:
    return isinstance(layer, nn.BatchNorm) or is_from(layer, "flax.nnx", "BatchNorm")


def _run(program: Program, arrays: dict, batch: Any) -> list[calling.Call]:
    return calling.watched(*program.rebuilt(arrays), batch, lambda _, layer: _is_batch_norm(layer))[1]


@functools.partial(jax.jit, static_argnums=0)
def _output(program: Program, arrays: dict, batch: Any) -> Any:
    return calling.as_function(*program.rebuilt(arrays))(batch)


@functools.partial(jax.jit, static_argnums=0)
def _moments(program: Program, arrays: dict, layers: dict[str, Running], batch: Any) -> dict[str, jax.Array]:
    # The compiler drops the later layers.
    inputs = {x.name: jnp.moveaxis(x.input, np.max(x.layer.axis), -1) for x in _run(program, arrays, batch)}
    rows = count_rows(batch)
    return {layer: jnp.stack(moments_of(inputs[layer], rows, running), axis=1) for layer, running in layers.items()}


def members_of(program: Program, arrays: dict) -> list[FlaxNetwork] | None:
    """An ensemble's members, if the arrays are stacked on a leading axis, as `train_ensemble` returns them."""
    variances = [arrays[place] for _, place in program.places(arrays).values()]
    sizes = {np.shape(x)[:1] for x in jax.tree.leaves(arrays)}
    if len(sizes) != 1 or not variances or any(np.ndim(x) < 2 for x in variances):
        return None
    return [FlaxNetwork(program, jax.tree.map(lambda x, k=k: x[k], arrays)) for k in range(len(variances[0]))]


class Members(NamedTuple):
    networks: Sequence[Any]  # each a `Network`
    as_predict: Callable[[list], Matched]  # the mean of versions of those networks, with the most matched last
    is_pytorch: bool = False


def members(model: Any, variables: Any) -> Members:
    is_list = isinstance(model, list | tuple) or is_from(model, "torch.nn", "ModuleList")
    is_list |= isinstance(variables, list | tuple)
    pairs = _pairs(model, variables) if is_list else [(model, variables)]
    for pair in pairs:
        calling.check_module(
            *pair, "Matching works inside the network. For a function or logits, use shift.fit_reference."
        )
    if all(calling.is_torch(module) for module, _ in pairs):
        from calib_jax.shift._features.torch_networks import MatchedModule, TorchNetwork

        copies = [TorchNetwork(module) for module, _ in pairs]
        return Members(copies, lambda versions: MatchedModule(versions, is_list), is_pytorch=True)
    parts = [_split(*pair) for pair in pairs]
    stacked = None if is_list else members_of(*parts[0])
    networks = stacked or [FlaxNetwork(*part) for part in parts]
    return Members(networks, lambda versions: MatchedFlax(versions, is_list, stacked is not None))


def _pairs(model: Any, variables: Any) -> list[tuple[Any, Any]]:
    modules = [model] * len(variables) if callable(model) and isinstance(variables, list | tuple) else list(model)
    given = variables if isinstance(variables, list | tuple) else [variables] * len(modules)
    if not modules or len(modules) != len(given):
        raise ValueError(f"An ensemble needs variables for each member, got {len(given)} for {len(modules)} members.")
    return list(zip(modules, given, strict=True))


def _split(module: Any, variables: Any) -> tuple[Program, dict]:
    if calling.is_linen(module):
        module, variables = calling.unbound(module, variables)
        return Linen(module), flatten_dict(variables)
    from flax import nnx  # which follows JAX's versions closely, so Linen does without it

    graph, state = nnx.split(calling.in_evaluation(module))
    leaves, structure = jax.tree.flatten(state)
    # A copy that holds each array's number in its place shows where the statistics lie.
    numbered = calling.nnx_layers(nnx.merge(graph, jax.tree.unflatten(structure, range(len(leaves)))))
    places = [(name, tuple(jax.tree.leaves((x.mean, x.var)))) for name, x in numbered.items() if _is_batch_norm(x)]
    return NNX(graph, structure, tuple(places)), dict(enumerate(leaves))


class MatchedFlax(Matched):
    def __init__(self, versions: list[list[FlaxNetwork]], is_list: bool, is_stacked: bool) -> None:
        self._versions, self._is_ensemble, networks = versions, is_list or is_stacked, versions[-1]
        if is_list:
            self.model, self.variables = map(list, zip(*(x.program.rebuilt(x.arrays) for x in networks), strict=True))
        else:
            arrays = [network.arrays for network in networks]
            together = jax.tree.map(lambda *x: jnp.stack(x), *arrays) if is_stacked else arrays[0]
            self.model, self.variables = networks[0].program.rebuilt(together)

    def __call__(self, batch: Any) -> Any:
        batch = calling.as_arrays(batch)
        logits = [[calling.logits_in(member(batch)) for member in members] for members in self._versions]
        mean = jnp.array(logits).mean(axis=0)
        return mean if self._is_ensemble else mean[0]
