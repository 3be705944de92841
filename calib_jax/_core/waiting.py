"""Reading the flags of value checks, at once or after all the work has been sent to an accelerator."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from calib_jax._core import backend

Report = Callable[[np.ndarray], None]


class Check(NamedTuple):
    flags: jax.Array
    report: Report
    entries: int
    subject: str


class PendingChecks:
    """A `with` block at whose end the checks that it has put off are made, with one wait for the device.

    They are also made before an exception leaves the block, because a bad value may be its cause. A check keeps its
    input alive, to name the bad row, so they are made early whenever those inputs outgrow the memory budget.
    """

    def __init__(self) -> None:
        self._checks: list[Check] = []
        self._entries = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._make()

    @contextlib.contextmanager
    def putting_off(self, subject: str = "") -> Iterator[None]:
        """Collect the checks of the calls within. The message of a ValueError, now or later, starts with `subject`."""
        token = _putting_off.set((self, subject))
        try:
            with _errors_about(subject):
                yield
        finally:
            _putting_off.reset(token)
        if self._entries > backend.BUDGET:
            self._make()

    def add(self, check: Check) -> None:
        self._checks.append(check)
        self._entries += check.entries

    def _make(self) -> None:
        checks, self._checks, self._entries = self._checks, [], 0
        for check, flags in zip(checks, jax.device_get([check.flags for check in checks]), strict=True):
            with _errors_about(check.subject):
                check.report(flags)


_putting_off: contextvars.ContextVar[tuple[PendingChecks, str] | None] = contextvars.ContextVar("checks", default=None)


def when_known(flags: Any, report: Report, *, entries: int = 0) -> None:
    """Call `report` with the values of `flags`. `entries` is the size of the arrays that it keeps alive until then."""
    if (putting_off := _putting_off.get()) is None or not backend.on_accelerator(flags):
        report(np.asarray(flags))
        return
    pending, subject = putting_off
    pending.add(Check(flags, report, entries, subject))


@contextlib.contextmanager
def _errors_about(subject: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if not subject:
            raise
        raise ValueError(f"{subject}: {error}") from error
