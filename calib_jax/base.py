"""The public contracts for calibrators, decisions, pools and views.

The members with a leading underscore are hooks for the library's own classes, and no part of a contract.
docs/api/extending.md lists what those classes gain by them.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Protocol, Self, TypeVar, dataclass_transform, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.audit import Audit, Promise
from calib_jax._core.backend import on_accelerator
from calib_jax._core.checks import (
    as_logits,
    check_fitted_on,
    is_concrete,
)
from calib_jax._core.decision import Decision
from calib_jax._core.frozen import is_builtin, register, static
from calib_jax._core.guard import MEMBERS_AND_ROWS, logits_from, on_labelled, on_logits, on_unlabelled, spoilt_unless
from calib_jax._core.numerics import clipped
from calib_jax._core.status import Status, status_of, unsound_part
from calib_jax._core.types import Array, ArrayLike

__all__ = [
    "Audit",
    "Augment",
    "Calibrator",
    "Decision",
    "Fit",
    "Pool",
    "Promise",
    "Status",
    "guarded",
    "register",
    "static",
]

Result = TypeVar("Result")


class _WholeNumbers:
    """An integer field that is floats among the pytree's leaves, because `jax.grad` refuses integers."""

    def __init__(self, name: str, read: Callable[[Any, Any], Any]) -> None:
        self._name, self._read = name, read

    def __set__(self, owner: Any, value: Any) -> None:
        is_array = isinstance(value, jax.Array | np.ndarray | np.generic)
        if isinstance(value, int):
            value = float(value)
        elif is_array and jnp.issubdtype(value.dtype, jnp.integer):
            value = value.astype(np.float32)
        vars(owner)[self._name] = value

    def __get__(self, owner: Any, _: type | None = None) -> Any:
        value = self if owner is None else vars(owner)[self._name]
        if isinstance(value, float):
            return int(self._read(np, value))
        if isinstance(value, jax.core.Tracer) or on_accelerator(value):
            return self._read(jnp, value).astype(np.int32)
        if isinstance(value, jax.Array) and not value.is_fully_addressable:
            value = value.addressable_data(0)
        is_array = isinstance(value, jax.Array | np.ndarray | np.generic)
        return np.asarray(self._read(np, np.asarray(value)), np.int32) if is_array else value


def whole_numbers(name: str) -> Any:
    """For a field of positions. One that is no longer whole, as after weight decay, reads as -1."""
    return _WholeNumbers(name, lambda xp, x: xp.where(x == xp.round(x), x, -1))


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def _as_pytree(cls: type[Result]) -> type[Result]:
    """As `frozen`, but the leaves are the values that it holds, and not those that its attributes give."""
    fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False)(cls))  # type: ignore[arg-type]
    statics = [field.name for field in fields if field.metadata.get("static")]
    leaves = [field.name for field in fields if field.name not in statics]

    def flatten(fitted: Any) -> tuple[list, tuple]:
        return [vars(fitted)[name] for name in leaves], tuple(vars(fitted)[name] for name in statics)

    def with_keys(fitted: Any) -> tuple[list, tuple]:
        values, structure = flatten(fitted)
        return list(zip(map(jax.tree_util.GetAttrKey, leaves), values, strict=True)), structure

    def unflatten(structure: tuple, values: Any) -> Any:
        held = dict(zip(leaves, values, strict=True))
        fitted = cls(**dict(zip(statics, structure, strict=True)), **held)
        vars(fitted).update(held)  # JAX also puts axes and shapes here, which must come back as they are
        return fitted

    jax.tree_util.register_pytree_with_keys(cls, with_keys, unflatten, flatten)
    return cls


@_as_pytree
class Calibrator:
    """The base of every fitted map: a frozen pytree that turns logits [..., C] into log-probabilities [..., C].

    A subclass lists its arrays as fields and writes `apply`. Calling it checks the logits, also against a static
    field `num_classes` if there is one, and runs `apply` compiled.

    `jax.grad` and optax take a calibrator as they take any parameters. Where an update leaves one of ours outside its
    legal range, as with shares that no longer sum to 1, it is used and saved at the nearest legal values.

    Attributes:
        status: how the fit ended, as a `Status`. It is an optional keyword of every subclass.

    Examples:
        >>> class Halving(cj.Calibrator):
        ...     def apply(self, logits):
        ...         return jax.nn.log_softmax(logits / 2)
        >>> print(np.exp(Halving()([2.0, 0.0])).round(2))
        [0.73 0.27]
    """

    status: ArrayLike = dataclasses.field(default=Status.CONVERGED.value, kw_only=True)
    _takes_members: ClassVar[bool] = False
    _ranges: ClassVar[dict[str, tuple[float, float]]] = {}  # of its fields' values

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _as_pytree(cls)

    def __call__(self, logits: ArrayLike) -> Array:
        """Calibrate logits [..., C].

        Returns:
            Log-probabilities [..., C].
        """
        return on_logits(_apply, self._usable_on(logits), self, members=self._takes_members)

    def _usable_on(self, logits: ArrayLike) -> Any:
        logits = as_logits(logits, MEMBERS_AND_ROWS if self._takes_members else "..., C")
        classes = getattr(self, "num_classes", None)  # a subclass need not have one
        check_fitted_on(logits, classes or logits.shape[-1], np.shape(vars(self)["status"]))
        # Once for each object, as it reads the arrays back from the device. A spoilt fit returns NaN instead.
        if "_was_checked" not in vars(self) and is_concrete(self):
            on_host = jax.device_get(self)  # inside a user's jit, even a concrete JAX array compares to a tracer
            part = None if status_of(on_host) == Status.INVALID.value else unsound_part(within_limits(on_host))
            if part:
                raise ValueError(f"This {part} holds impossible values, which no fit gives. Fit it again.")
            object.__setattr__(self, "_was_checked", True)
        return logits

    def apply(self, logits: Array) -> Array:
        """The formula, which a subclass writes. To use a calibrator, call it instead.

        Args:
            logits: floats [..., C], which may hold -inf.

        Returns:
            Log-probabilities [..., C]. Logits or probabilities serve too: a call normalises them.
        """
        raise NotImplementedError(f"{type(self).__name__} must define apply(self, logits).")

    def _within_limits(self) -> Self:
        limited = {name: clipped(getattr(self, name), *limits) for name, limits in self._ranges.items()}
        return dataclasses.replace(self, **limited) if limited else self  # type: ignore[type-var]


# Statuses are multiples of 10, so one that weight decay has shrunk still reads as itself. A spoilt one is NaN.
Calibrator.status = _WholeNumbers("status", lambda xp, x: xp.where(x >= 0, 10 * xp.ceil(x / 10 - 1e-3), -1))


def within_limits(tree: Result) -> Result:
    """`tree`, with each calibrator in it put back into the legal range, which an optimiser may have left."""

    def limited(node: Any) -> Any:
        if not isinstance(node, Calibrator):
            return node
        inner = jax.tree.map(limited, node, is_leaf=lambda x: x is not node and isinstance(x, Calibrator))
        return inner._within_limits()

    return jax.tree.map(limited, tree, is_leaf=lambda x: isinstance(x, Calibrator))


def field_values(tree: Any) -> list[Any]:
    """The leaves of `tree` as they are stored: with a calibrator's integers as integers."""
    values = []
    for leaf in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Calibrator)):
        if isinstance(leaf, Calibrator):
            held = (field.name for field in dataclasses.fields(leaf) if not field.metadata.get("static"))  # type: ignore[arg-type]
            values += field_values([getattr(leaf, name) for name in held])
        else:
            values.append(leaf)
    return values


def _apply(logits: Array, calibrator: Calibrator) -> Array:
    log_probs = logits_from(calibrator._within_limits().apply, logits, members=calibrator._takes_members)
    if not is_builtin(type(calibrator)):
        log_probs = jax.nn.log_softmax(log_probs)
    return spoilt_unless(status_of(calibrator) != Status.INVALID.value, log_probs.astype(logits.dtype))


def guarded(function: Callable[..., Result]) -> Callable[..., Result]:
    """A decorator that gives your fit or metric the library's input checks and warnings, and compiles it.

    Write `function(logits, labels, *, weights)`, or without labels `function(logits, *, weights)`. It receives
    float logits [N, C] whatever leading shape the caller had, and always weights [N]. Rows of weight 0 hold
    harmless values. Further keywords are passed on as they are.

    It may return any pytree, such as a calibrator, a number, or a rule that makes sets or decisions. Bad values
    raise an error that names the row. Under `jit` they turn the result's floats to NaN, its booleans to False
    and its integers to -1.

    Returns:
        The checked function. It takes logits [..., C] and any labels [...], and its `weights` are optional.

    Examples:
        >>> @cj.guarded
        ... def mean_confidence(logits, *, weights):
        ...     return jnp.average(jax.nn.softmax(logits).max(axis=-1), weights=weights)
        >>> float(mean_confidence([[0.0, 0.0], [np.nan, 0.0]], weights=[1, 0]))
        0.5
    """
    parameters = inspect.signature(function).parameters
    inputs = [
        name
        for name, parameter in parameters.items()
        if name != "weights"
        and parameter.default is parameter.empty
        and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]
    if "weights" not in parameters or len(inputs) not in (1, 2):
        raise TypeError(
            "guarded needs a function(logits, labels, *, weights) or a function(logits, *, weights), "
            f"got one of ({', '.join(parameters)})."
        )
    guard: Callable[..., Result] = on_labelled if len(inputs) == 2 else on_unlabelled

    @functools.wraps(function)
    def checked(*arrays: ArrayLike, weights: ArrayLike | None = None, **options: Any) -> Result:
        arrays += tuple(options.pop(name) for name in inputs[len(arrays) :] if name in options)
        if len(arrays) != len(inputs):
            raise TypeError(f"Pass {' and '.join(inputs)}, and everything else by keyword.")
        return guard(lambda *rows: function(*rows[:-1], weights=rows[-1], **options), *arrays, weights)

    return checked


@runtime_checkable
class Fit(Protocol):
    """`fit(logits, labels, *, weights=None)`: logits [N, C] and labels [N] to a callable pytree."""

    def __call__(self, logits: ArrayLike, labels: ArrayLike, /, *, weights: ArrayLike | None = None) -> Any: ...


@runtime_checkable
class Pool(Protocol):
    """`pool(logits)`: members or views [K, ..., C] to log-probabilities [..., C]."""

    def __call__(self, logits: Array, /) -> Array: ...


@runtime_checkable
class Augment(Protocol):
    """`augment(key, image)`: one image [H, W, channels] in [0, 1] to another."""

    def __call__(self, key: Array, image: Array, /) -> Array: ...
