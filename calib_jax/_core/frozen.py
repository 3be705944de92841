"""Frozen pytrees, and the names under which they are stored."""

import contextlib
import dataclasses
import importlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, dataclass_transform

import jax

T = TypeVar("T")
KINDS: dict[str, type] = {}
# With those that they import. The later ones are imported only for a kind that the earlier ones lack.
_MODULES_WITH_KINDS = ("calibrators", "predictions", "pipeline", "multilabel", "uncertainty", "posterior")


def class_of(kind: str) -> type | None:
    """The class stored under this name, even one of ours that nobody has imported yet."""
    for module in _MODULES_WITH_KINDS:
        if kind not in KINDS:
            importlib.import_module(f"calib_jax.{module}")
    return KINDS.get(kind)


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """A field that holds a Python value, such as a count or a name, rather than an array.

    It belongs to the pytree's structure, so it stays a Python value under `jit`.

    Returns:
        A field for a dataclass.
    """
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def frozen(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass and a pytree, where it is not one already."""
    if "__dataclass_fields__" not in vars(cls):
        return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))
    with contextlib.suppress(ValueError):  # JAX refuses a second registration
        jax.tree_util.register_dataclass(cls)
    return cls


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def register(kind: str, *, replace: bool = False) -> Callable[[type[T]], type[T]]:
    """A class decorator that lets `save` and `load` handle the class, and makes it a frozen pytree.

    Files hold `kind` and the names of the fields, so keep both. A field that you add later needs a default.

    Args:
        kind: a name of your own, such as "mylab.flattening".
        replace: take the name from an earlier class of yours, as when a notebook's cell is run again.

    Returns:
        The decorator, which returns the class.

    Raises:
        ValueError: if the name is taken.
    """
    if not isinstance(kind, str) or not kind:
        raise TypeError(f'register needs a name, as in @calib_jax.register("mylab.flattening"), got {kind!r}.')

    def named(cls: type[T]) -> type[T]:
        holder = KINDS.get(kind) if is_builtin(cls) else class_of(kind)
        if holder is not None and (is_builtin(holder) or not replace):
            advice = "" if is_builtin(holder) else ", or pass replace=True to redefine it"
            raise ValueError(
                f"The name {kind!r} is taken by {holder.__module__}.{holder.__name__}. Choose another{advice}."
            )
        KINDS[kind] = frozen(cls)
        return cls

    return named


def settings(kind: str) -> Callable[[type[T]], type[T]]:
    """`register` for a frozen dataclass of Python values, all of which are static."""
    return lambda cls: register(kind)(jax.tree_util.register_static(cls))  # type: ignore[type-var]


def added(*, default: Any, formerly: Any) -> Any:
    """A field of settings that stored work does not know of, because it was made as with the value `formerly`."""
    return dataclasses.field(default=default, metadata={"formerly": formerly})


def is_builtin(definition: Any) -> bool:
    """Whether a class or a function is one of the library's."""
    return str(getattr(definition, "__module__", "")).startswith("calib_jax.")


def fields_of(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def parts(fitted: Any) -> Iterator[Any]:
    """A fitted object and those nested in it."""
    if isinstance(fitted, tuple | list | dict):
        for item in fitted.values() if isinstance(fitted, dict) else fitted:
            yield from parts(item)
    elif dataclasses.is_dataclass(fitted) and not isinstance(fitted, type):
        yield fitted
        yield from parts(fields_of(fitted))
