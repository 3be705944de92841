"""The names under which release 0.1 showed how to write a calibrator. New code uses those of `calib_jax.base`."""

import dataclasses
import functools
from typing import Any

from calib_jax._core.guard import on_labelled as fit_with
from calib_jax._core.types import Array
from calib_jax.base import Calibrator, register, static

__all__ = ["Fitted", "fit_with", "static", "stored_as"]

stored_as = functools.partial(register, replace=True)


class Fitted(Calibrator):
    status: Any = dataclasses.field(default=None, kw_only=True)  # their pytrees hold their own fields alone

    def apply(self, logits: Array) -> Array:
        return self._apply(logits)  # type: ignore[attr-defined]
