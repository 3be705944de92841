"""How a fit ended."""

import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import all_within, is_concrete, warn
from calib_jax._core.frozen import fields_of, is_builtin, parts
from calib_jax._core.types import Array, ArrayLike


class Status(enum.IntEnum):
    """How a fit ended. A calibrator's `.status` is one of these as an integer array, so it survives `jit`.

    Outside `jit`, anything but `CONVERGED` also gives a warning. A chain or a pool has its worst part's status.

    Attributes:
        CONVERGED: all is well.
        FEW_ROWS: a method with parameters for each class saw under 10 rows a class, or under 5 of some class.
        TOO_FLAT: the scores lie too close together for the method to tell them apart.
        AT_BOUND: there is no best temperature, because the rows hold no mistakes or are no better than chance.
        NOT_CONVERGED: the solver ran out of steps.
        INVALID: a bad value reached the fit under `jit`. The calibrator returns NaN.

    Examples:
        >>> fitted = jax.jit(cj.calibrators.fit_temperature)(jnp.array([[4.0, 0.0]] * 4), jnp.zeros(4, int))
        >>> cj.Status(int(fitted.status)).name
        'AT_BOUND'
    """

    # Saved files hold these numbers. Larger is worse, apart from the -1 of every integer that bad input spoils.
    CONVERGED = 0
    FEW_ROWS = 10
    TOO_FLAT = 20
    AT_BOUND = 30
    NOT_CONVERGED = 40
    INVALID = -1


_WARNINGS = {
    Status.FEW_ROWS: "This method fits each class, and has too few rows a class (under 10 on average, or under 5 of "
    "some class), so it can lower accuracy. Fit on more rows, or use fit_temperature.",
    Status.TOO_FLAT: "The scores lie too close together for this method to tell them apart. "
    "Spread them out first, with fit_chain(fits=[fit_temperature, ...]).",
    Status.AT_BOUND: "The temperature ended on a bound (at_bound is set): the validation rows hold no mistakes "
    "(for ETS, too few), or are no better than chance. Fit on more rows.",
    Status.NOT_CONVERGED: "The fit has not converged (converged is False). Use more rows or more regularisation.",
    Status.INVALID: "A step of the fit was given NaN or +inf, so the calibrator returns NaN. "
    "Check what your own pool or calibrator returns.",
}


def status_if(condition: ArrayLike, status: Status) -> Array:
    return jnp.where(condition, jnp.int32(status), jnp.int32(Status.CONVERGED))


def worst(*statuses: ArrayLike, axis: int | tuple[int, ...] = 0) -> Array:
    """The worst of `statuses`, which are stacked on axis 0."""
    stacked = jnp.stack(jnp.broadcast_arrays(*(jnp.asarray(status, jnp.int32) for status in statuses)))
    return jnp.where(stacked.min(axis) < 0, jnp.int32(Status.INVALID), stacked.max(axis))


def status_of(fitted: Any) -> ArrayLike:
    """A step may be any callable pytree, and need not have a status."""
    status = getattr(fitted, "status", None)
    return int(Status.CONVERGED) if status is None else status


def has_converged(status: ArrayLike) -> Array:
    return (status == Status.CONVERGED.value) | (status == Status.FEW_ROWS.value)


def warn_about(fitted: Any) -> None:
    known = {
        code for status in map(status_of, parts(fitted)) if is_concrete(status) for code in np.asarray(status).flat
    }
    for status, message in _WARNINGS.items():
        if status in known:
            warn(message)


def unsound_part(fitted: Any) -> str | None:
    """The name of a part whose values no fit on legal input gives."""
    for part in parts(fitted):
        if is_builtin(type(part)):
            arrays = [np.asarray(x) for x in fields_of(part).values() if isinstance(x, jax.Array | np.ndarray)]
            known = np.isin(status_of(part), list(Status)).all() and not any(np.isnan(x).any() for x in arrays)
            limits = getattr(part, "_ranges", {}).items()
            known &= all(all_within(getattr(part, name), *ends) for name, ends in limits)
            if not (known and getattr(part, "_is_sound", lambda: True)()):
                return type(part).__name__
        if np.any(np.asarray(status_of(part)) == Status.INVALID):
            return type(part).__name__
    return None
