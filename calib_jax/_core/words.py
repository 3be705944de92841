"""Wording that the decisions share."""

from collections.abc import Sequence
from typing import Protocol

import jax
import numpy as np

from calib_jax._core.checks import is_concrete, warn
from calib_jax._core.types import ArrayLike

SAME_SITE = "This holds for data like the validation set, not for a shifted site."


class Decision(Protocol):
    """Both methods take the names of the classes."""

    def _in_words(self, names: Sequence[str]) -> str: ...

    def _warning(self, names: Sequence[str]) -> str | None: ...


def percent(fraction: float) -> str:
    return f"{100 * fraction:.8g}%"


def class_called(name: str) -> str:
    """A bare number would read as a count."""
    return f"class {name}" if name.lstrip("-").isdecimal() else name


def any_of(names: Sequence[str]) -> str:
    return " or ".join(map(class_called, names))


def described(decision: Decision, scalar: ArrayLike, classes: int) -> str:
    """`scalar` is a field that shows whether the decision is traced, or one of a batch."""
    if not is_concrete(scalar) or np.ndim(scalar):
        return repr(decision)
    return "\n".join(filter(None, [decision._in_words(_numbered(classes)), decision._warning(_numbered(classes))]))


def warn_about_decision(decision: Decision, classes: int) -> None:
    if is_concrete(decision) and (message := jax.device_get(decision)._warning(_numbered(classes))):
        warn(message)


def _numbered(classes: int) -> list[str]:
    return [str(number) for number in range(classes)]
