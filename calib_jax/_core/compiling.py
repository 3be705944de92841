"""Compiling calls that may hold a user's function. Traced programs that compute the same share a compilation.

The comparison errs on the safe side: what it does not know, it compares by identity, which costs a compilation.
The lowered text would be a simpler key, but it makes a warm call 3 to 17 times slower, and leaves out derivatives.
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from calib_jax._core.checks import is_concrete
from calib_jax._core.frozen import fields_of, is_builtin

# Custom derivatives are new objects in every trace, and matter only to a call that may be differentiated.
_DERIVATIVE_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}


def snapshot(function: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
    """`function` as it is now, compiled for arguments of these types.

    `jax.jit` looks a function up by identity, so it misses a change to what the function reads, and compiles
    an equal one again. This traces afresh and looks the trace up. Arrays that it closes over become arguments.
    """
    closed, shapes = jax.make_jaxpr(lambda *traced: function(*traced), return_shape=True)(*arguments)
    # From JAX 0.11 on, a jaxpr holds the values of its constants, and the cache would keep them alive.
    jaxpr = closed.jaxpr.replace(constvars=[], invars=[*closed.jaxpr.constvars, *closed.jaxpr.invars])
    run = _executable(_Program(jaxpr, with_rules=not is_concrete(arguments, closed.consts)))
    structure = jax.tree.structure(shapes)
    return lambda *arguments: jax.tree.unflatten(structure, run(*closed.consts, *jax.tree.leaves(arguments)))


class _Program:
    def __init__(self, jaxpr: Jaxpr, with_rules: bool) -> None:
        self.jaxpr, self.key = jaxpr, (with_rules, _equations(jaxpr, with_rules))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Program) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


@functools.lru_cache(maxsize=256)
def _executable(program: _Program) -> Callable[..., Any]:
    return jax.jit(functools.partial(jax.core.eval_jaxpr, program.jaxpr, ()))


def _equations(jaxpr: Jaxpr, with_rules: bool) -> Hashable:
    numbers: dict[Any, int] = {}

    def name(variable: Any) -> Hashable:
        if isinstance(variable, Literal):
            return variable.aval, np.asarray(variable.val).tobytes()
        return variable.aval, numbers.setdefault(variable, len(numbers))

    def parameter(value: Any) -> Hashable:
        if isinstance(value, tuple | list):
            return tuple(map(parameter, value))
        if hasattr(value, "expand") and not with_rules:  # JAX 0.12 makes such an object of each `custom_root`
            return parameter(jax.make_jaxpr(value.expand)(*value.in_avals))
        if isinstance(value, ClosedJaxpr):
            return value if value.consts else _equations(value.jaxpr, with_rules)
        return _equations(value, with_rules) if isinstance(value, Jaxpr) else value

    def equation(step: Any) -> Hashable:
        cached = step.primitive.name == "jit"  # JAX hands out one object for each such trace
        parameters = tuple(
            (key, value if cached else parameter(value))
            for key, value in step.params.items()
            if key not in _DERIVATIVE_RULES or (with_rules and not _is_jaxs_own(step.params["call_jaxpr"]))
        )
        return step.primitive, step.ctx, parameters, tuple(map(name, [*step.invars, *step.outvars]))

    inputs = tuple(map(name, jaxpr.constvars)), tuple(map(name, jaxpr.invars))
    return inputs, tuple(map(equation, jaxpr.eqns)), tuple(map(name, jaxpr.outvars))


def _is_jaxs_own(function: ClosedJaxpr) -> bool:
    """Such as `relu`, whose derivative reads no variable."""
    return (function.jaxpr.debug_info.func_filename or "").startswith(jax.__path__[0] + os.sep)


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
