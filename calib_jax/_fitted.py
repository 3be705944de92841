"""What every fitted object is: a frozen pytree with a stable name for storage."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, dataclass_transform

import jax
import numpy as np

from calib_jax._core.checks import as_logits, is_concrete, warn
from calib_jax._core.guard import on_labelled, on_logits
from calib_jax._core.types import Array, ArrayLike

T = TypeVar("T")
KINDS: dict[str, type] = {}


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """A field that belongs to the pytree's structure rather than its arrays."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def stored_as(kind: str) -> Callable[[type[T]], type[T]]:
    """Make a class a frozen pytree. Saved files hold `kind` and the field names, so neither may change."""

    def register(cls: type[T]) -> type[T]:
        KINDS[kind] = jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))
        return cls

    return register


class Fitted:
    """A callable pytree from logits to log-probabilities. Subclasses supply `_apply`."""

    num_classes: int
    _layout = "..., C"

    def __call__(self, logits: ArrayLike) -> Array:
        logits = as_logits(logits, self._layout)
        if logits.shape[-1] != self.num_classes:
            raise ValueError(
                f"logits must have the {self.num_classes} classes that this was fitted on, got shape {logits.shape}."
            )
        return on_logits(_apply, logits, self, layout=self._layout)

    def _apply(self, logits: Array) -> Array:
        raise NotImplementedError

    def _check_single(self, scalar: Array) -> None:
        if np.ndim(scalar):
            raise ValueError(
                f"This holds a batch of {np.shape(scalar)} fits. Apply them with jax.vmap(lambda fit: "
                "fit(logits))(fits)."
            )


def _apply(logits: Array, fitted: Fitted) -> Array:
    return fitted._apply(logits).astype(logits.dtype)


def fit_with(kernel: Callable[..., T], logits: Any, labels: Any, weights: Any, **options: Any) -> T:
    """Run a fit under the input checks, and warn if it did not settle."""
    fitted = on_labelled(kernel, logits, labels, weights, **options)
    for part in parts(fitted):
        at_bound, converged = getattr(part, "at_bound", False), getattr(part, "converged", True)
        if is_concrete(at_bound) and np.asarray(at_bound).any():
            warn(
                "The temperature ended on a bound (at_bound is set): the validation rows hold no mistakes, "
                "or are no better than chance. Fit on more rows."
            )
        elif is_concrete(converged) and not np.asarray(converged).all():
            warn("The fit has not converged (converged is False). Use more rows or more regularisation.")
    return fitted


def parts(fitted: Any) -> Iterator[Any]:
    """A fitted object and those nested in it."""
    if isinstance(fitted, tuple):
        for item in fitted:
            yield from parts(item)
    elif dataclasses.is_dataclass(fitted):
        yield fitted
        yield from parts(tuple(vars(fitted).values()))
