"""Linen and NNX modules behind one interface. Their arrays are nested dicts, under "params" and "batch_stats"."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import flax.linen as nn
import jax

from calib_jax._core.identity import is_at_default

IsFrozen = Callable[[str], bool]


class Network(Protocol):
    def init(self, key: jax.Array, images: jax.Array) -> Any: ...

    def predict(self, variables: Any, images: jax.Array) -> Any: ...

    def train(self, variables: Any, images: jax.Array, key: jax.Array, is_frozen: IsFrozen) -> Any:
        """The outputs in training mode, and the collections that have changed."""

    def settings(self) -> tuple[dict[str, Any], set[str]]:
        """What a checkpoint depends on, and which of that is at its default."""

    def result(self, variables: Any) -> Any:
        """What the user gets."""


@dataclasses.dataclass(frozen=True)
class Linen:
    model: nn.Module

    def init(self, key: jax.Array, images: jax.Array) -> Any:
        return self.model.init(key, images, train=False)

    def predict(self, variables: Any, images: jax.Array) -> Any:
        return self.model.apply(variables, images, train=False)

    def train(self, variables: Any, images: jax.Array, key: jax.Array, is_frozen: IsFrozen) -> Any:
        def keep_frozen_statistics(call: Callable, args: Any, kwargs: Any, context: Any) -> Any:
            layer = context.module
            normalises = isinstance(layer, nn.BatchNorm) and context.method_name == "__call__"
            if normalises and is_frozen("/".join(layer.path)):
                object.__setattr__(layer, "use_running_average", None)  # Linen refuses it in two places
                return call(args[0], use_running_average=True)
            return call(*args, **kwargs)

        with nn.intercept_methods(keep_frozen_statistics):
            return self.model.apply(variables, images, train=True, mutable=["batch_stats"], rngs={"dropout": key})

    def settings(self) -> tuple[dict[str, Any], set[str]]:
        values, at_default = fields("model", self.model)
        return {"model": type(self.model).__name__} | values, at_default

    def result(self, variables: Any) -> Any:
        return variables


def fields(prefix: str, owner: Any) -> tuple[dict[str, Any], set[str]]:
    """A dataclass's settings by name, and which of them are at their default."""
    own = {f"{prefix}.{f.name}": f for f in dataclasses.fields(owner) if f.name not in ("parent", "name")}
    values = {name: getattr(owner, field.name) for name, field in own.items()}
    return values, {name for name, field in own.items() if is_at_default(owner, field)}


def as_network(model: Any, initial: Any) -> tuple[Network, Any]:
    """A user's model, and the variables that every member starts from, if any."""
    if isinstance(model, nn.Module):
        return Linen(model), initial
    if not callable(model) or (isinstance(model, type) and issubclass(model, nn.Module)):
        raise TypeError(f"model must be a module, such as models.create gives, got {model!r}.")
    if initial is not None:
        raise ValueError("initial is for Linen modules. To fine-tune an NNX module, pass it as the model.")
    from calib_jax.training._nnx import from_nnx  # NNX follows JAX's versions closely, so Linen does without it

    return from_nnx(model)
