"""The public contracts for calibrators, decisions, pools and views.

The members with a leading underscore are hooks for the library's own classes, and no part of a contract.
docs/api/extending.md lists what those classes gain by them.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Protocol, TypeVar, runtime_checkable

import jax
import numpy as np

from calib_jax._core.audit import Audit, Promise
from calib_jax._core.checks import (
    as_logits,
    check_fitted_on,
    is_concrete,
)
from calib_jax._core.decision import Decision
from calib_jax._core.frozen import frozen, register, static
from calib_jax._core.guard import MEMBERS_AND_ROWS, on_labelled, on_logits, on_unlabelled, spoilt_unless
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


@frozen
class Calibrator:
    """The base of every fitted map: a frozen pytree that turns logits [..., C] into log-probabilities [..., C].

    A subclass lists its arrays as fields and writes `apply`. Calling it checks the logits, also against a static
    field `num_classes` if there is one, and runs `apply` compiled.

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

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        frozen(cls)

    def __call__(self, logits: ArrayLike) -> Array:
        return on_logits(_apply, self._usable_on(logits), self, members=self._takes_members)

    def _usable_on(self, logits: ArrayLike) -> Any:
        logits = as_logits(logits, MEMBERS_AND_ROWS if self._takes_members else "..., C")
        check_fitted_on(logits, getattr(self, "num_classes", logits.shape[-1]), np.shape(self.status))
        # Once for each object, as it reads the arrays back from the device. A spoilt fit returns NaN instead.
        if "_was_checked" not in vars(self) and is_concrete(self):
            on_host = jax.device_get(self)  # inside a user's jit, even a concrete JAX array compares to a tracer
            part = None if status_of(on_host) == Status.INVALID.value else unsound_part(on_host)
            if part:
                raise ValueError(f"This {part} holds impossible values, which no fit gives. Fit it again.")
            object.__setattr__(self, "_was_checked", True)
        return logits

    def apply(self, logits: Array) -> Array:
        """The formula, which a subclass writes. To use a calibrator, call it instead.

        Args:
            logits: floats [..., C], which may hold -inf.

        Returns:
            Log-probabilities [..., C].
        """
        raise NotImplementedError(f"{type(self).__name__} must define apply(self, logits).")


def _apply(logits: Array, calibrator: Calibrator) -> Array:
    log_probs = calibrator.apply(logits)
    shape, expected = np.shape(log_probs), logits.shape[1:] if calibrator._takes_members else logits.shape
    if shape != expected:
        raise ValueError(f"{type(calibrator).__name__}.apply must return shape {expected}, got {shape}.")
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
