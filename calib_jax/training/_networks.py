"""Linen and NNX modules behind one interface. Their arrays are nested dicts, by collection, such as "params"."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import flax.linen as nn
import jax
from flax.traverse_util import flatten_dict, unflatten_dict

from calib_jax._core.calling import apply_linen, linen_call
from calib_jax._core.identity import is_at_default

IsFrozen = Callable[[str], bool]


class Network(Protocol):
    def init(self, key: jax.Array, rows: Any) -> Any: ...

    def predict(self, variables: Any, rows: Any) -> Any: ...

    def train(self, variables: Any, rows: Any, key: jax.Array, is_frozen: IsFrozen) -> tuple[Any, Any]:
        """The outputs in training mode, and the collections of state as they are afterwards."""

    def settings(self) -> tuple[dict[str, Any], set[str]]:
        """What a checkpoint depends on, and which of that is at its default."""

    def result(self, variables: Any) -> Any:
        """What the user gets."""


@dataclasses.dataclass(frozen=True)
class Linen:
    model: nn.Module = dataclasses.field(hash=False)  # it may hold a list

    def init(self, key: jax.Array, rows: Any) -> Any:
        variables: dict = {}
        for training in (True, False):  # some parts may run in training only
            model, arguments, keywords = linen_call(self.model, rows, training)
            variables |= flatten_dict(model.init(key, *arguments, **keywords))
        return unflatten_dict(variables)

    def predict(self, variables: Any, rows: Any) -> Any:
        return apply_linen(self.model, variables, rows)

    def train(self, variables: Any, rows: Any, key: jax.Array, is_frozen: IsFrozen) -> tuple[Any, Any]:
        def keep_frozen_statistics(call: Callable, args: Any, kwargs: Any, context: Any) -> Any:
            layer = context.module
            normalises = isinstance(layer, nn.BatchNorm) and context.method_name == "__call__"
            if normalises and is_frozen("/".join(layer.path)):
                object.__setattr__(layer, "use_running_average", None)  # Linen refuses it in two places
                return call(args[0], use_running_average=True)
            return call(*args, **kwargs)

        state = {name: collection for name, collection in variables.items() if name != "params"}
        rngs = {"dropout": key, "params": jax.random.fold_in(key, 1)}  # Linen draws any other stream from "params"
        with nn.intercept_methods(keep_frozen_statistics):
            outputs, after = apply_linen(self.model, variables, rows, True, mutable=list(state), rngs=rngs)
        return outputs, updated(state, after)

    def settings(self) -> tuple[dict[str, Any], set[str]]:
        values, at_default = fields("model", self.model)
        return {"model": type(self.model).__name__} | values, at_default

    def result(self, variables: Any) -> Any:
        return variables


def updated(state: Any, after: Any) -> Any:
    """`state` with its values from `after`, less what was sown, which would grow with each step."""
    old, new = flatten_dict(state), flatten_dict(after)
    return unflatten_dict({path: x if isinstance(x, tuple) else new.get(path, x) for path, x in old.items()})


def fields(prefix: str, owner: Any) -> tuple[dict[str, Any], set[str]]:
    """A dataclass's settings by name, and which of them are at their default."""
    own = {f"{prefix}.{f.name}": f for f in dataclasses.fields(owner) if f.name not in ("parent", "name")}
    values = {name: getattr(owner, field.name) for name, field in own.items()}
    return values, {name for name, field in own.items() if is_at_default(owner, field)}


def as_network(model: Any, initial: Any) -> tuple[Network, Any]:
    """A user's model, and the variables that every member starts from, if any."""
    if isinstance(model, nn.Module):
        model, held = (model, None) if model.scope is None else model.unbind()
        return Linen(model), held if initial is None else initial
    if not callable(model) or (isinstance(model, type) and issubclass(model, nn.Module)):
        raise TypeError(f"model must be a module, such as models.create gives, got {model!r}.")
    if initial is not None:
        raise ValueError("initial is for Linen modules. To fine-tune an NNX module, pass it as the model.")
    from calib_jax.training._nnx import from_nnx  # NNX follows JAX's versions closely, so Linen does without it

    return from_nnx(model)
