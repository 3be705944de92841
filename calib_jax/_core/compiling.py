"""Compiling calls that may hold a user's function."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from calib_jax._core.frozen import fields_of, is_builtin
from calib_jax._core.programs import snapshot

Result = TypeVar("Result")


def compiled(function: Callable[..., Result], /, *arguments: Any, **options: Any) -> Result:
    """`function(*arguments, **options)`, compiled, with `options` static.

    The library's own code never changes, so it is traced once. A user's code is traced at every call, because
    what it reads may have changed, and compiled again only if it has.
    """
    if is_all_ours((function, arguments, options)):
        return _traced_once(function, tuple(options.items()), *arguments)
    return snapshot(functools.partial(function, **options), *arguments)(*arguments)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _traced_once(function: Callable[..., Result], options: tuple, *arguments: Any) -> Result:
    return function(*arguments, **dict(options))


def is_all_ours(value: Any) -> bool:
    if isinstance(value, tuple | list | dict) and not callable(value):
        return all(map(is_all_ours, value.values() if isinstance(value, dict) else value))
    if dataclasses.is_dataclass(value):
        return is_builtin(type(value)) and is_all_ours(fields_of(value))
    return not callable(value) or (is_builtin(value) and getattr(value, "__closure__", ()) is None)
