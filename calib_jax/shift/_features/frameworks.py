"""From a user's model or ensemble to `Network`s, and back to something to call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from calib_jax._core import pytorch
from calib_jax._core.rows import logits_in
from calib_jax._core.tensors import is_from_torch
from calib_jax.shift._features.flax_networks import FlaxNetwork, Linen, Program, members_of
from calib_jax.shift._features.networks import Matched, as_given_to_model


class Members(NamedTuple):
    networks: Sequence[Any]  # each a `Network`
    as_predict: Callable[[list], Matched]  # the mean of versions of those networks, with the most matched last
    is_pytorch: bool = False


def members(model: Any, variables: Any) -> Members:
    is_list = isinstance(model, list | tuple) or is_from_torch(model, "torch.nn", "ModuleList")
    is_list |= isinstance(variables, list | tuple)
    pairs = _pairs(model, variables) if is_list else [(model, variables)]
    if any(given is not None and not isinstance(module, nn.Module) for module, given in pairs):
        raise TypeError(
            "variables go with a Linen module, such as models.create gives. For NNX and PyTorch, pass None."
        )
    if all(pytorch.is_module(module) for module, _ in pairs):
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
    if isinstance(module, nn.Module):
        if not isinstance(variables, Mapping) or "params" not in variables:
            raise TypeError('A Linen module needs all of its variables, as {"params": ..., "batch_stats": ...}.')
        return Linen(module), flatten_dict(variables)
    if not any(kind.__module__.startswith("flax.nnx") for kind in type(module).__mro__):
        raise TypeError(
            f"model must be a Linen, NNX or PyTorch module, or a list of one kind, got {type(module).__name__}. "
            "Matching works inside the network. For a function or logits, use shift.fit_reference."
        )
    from calib_jax.shift._features.nnx_program import split

    return split(module)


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
        batch = as_given_to_model(batch)
        mean = jnp.array([[logits_in(member(batch)) for member in members] for members in self._versions]).mean(axis=0)
        return mean if self._is_ensemble else mean[0]
