"""Wording that messages and reports share.

A message names an option as a keyword in Python, and as a flag while the command runs. Every flag is its keyword with
dashes. Call `option`, `setting` and `either` when the message is written, never at import.
"""

import contextlib
import contextvars
import csv
import decimal
import io
import math
import shlex
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

SAME_SITE = (
    "This holds for cases like those that it was fitted on, not for a shifted site, where patients or equipment differ."
)
ISOLATE, END_OF_ISOLATE = "\u2068", "\u2069"
_DIRECTION_MARKS = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def percent(fraction: float) -> str:
    return f"{100 * fraction:.8g}%"


def rounded_up(count: float) -> int:
    """To two digits, for a count that is only an estimate."""
    step = 10 ** max(len(str(math.ceil(count))) - 2, 0)
    return math.ceil(count / step) * step


def threshold(value: float, *, up: bool) -> str:
    """Six digits, rounded to the side on which fewer cases are decided, and more where those would read as 1."""
    digits = 6 + (max(int(-math.log10(1 - value)), 0) if 0.99 < value < 1 else 0)
    rounding = decimal.Context(min(digits, 15), decimal.ROUND_CEILING if up else decimal.ROUND_FLOOR)
    return f"{float(rounding.create_decimal(value)):.15g}"


def isolated(name: str) -> str:
    """A user's name for something, fenced off if it could reverse the words and numbers around it."""
    kinds = set(map(unicodedata.bidirectional, name))
    if not kinds & {*_DIRECTION_MARKS, "R", "AL"}:
        return name
    return ISOLATE + "".join(c for c in name if unicodedata.bidirectional(c) not in _DIRECTION_MARKS) + END_OF_ISOLATE


def class_called(name: str) -> str:
    """A bare number would read as a count."""
    return f"class {name}" if name.lstrip("-").isdecimal() else isolated(name)


def any_of(names: Sequence[str]) -> str:
    return " or ".join(map(class_called, names))


def numbered(classes: int) -> tuple[str, ...]:
    """The names of classes that have none."""
    return tuple(map(str, range(classes)))


def in_columns(rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """A table as text. The columns after the first `text_columns` are set to the right."""
    from tabulate import tabulate  # only now, because every part of the library imports this module

    sides = ["left" if column < text_columns else "right" for column in range(len(rows[0]))]
    return tabulate(rows, tablefmt="plain", disable_numparse=True, colalign=sides)


_IN_COMMAND = contextvars.ContextVar("in_command", default=False)
_TAKE_LISTS = ("classes", "drop_label", "ignore", "positive", "score_column")  # flags that split their value at commas


@contextlib.contextmanager
def naming_flags() -> Iterator[None]:
    """Messages that are written inside this block are for a user of the command."""
    token = _IN_COMMAND.set(True)
    try:
        yield
    finally:
        _IN_COMMAND.reset(token)


def either(*, command: str, python: str) -> str:
    """Pick the wording of advice that differs by more than the spelling of an option."""
    return command if _IN_COMMAND.get() else python


def option(keyword: str) -> str:
    """Name an option without a value: `label_column=` or `--label-column`."""
    return either(command=_flag(keyword), python=f"{keyword}=")


def setting(**values: Any) -> str:
    """Give options that can be pasted into a call or a shell: `scores='probs'` or `--scores probs`."""
    return either(
        command=" ".join(_as_flag(keyword, value) for keyword, value in values.items()),
        python=", ".join(f"{keyword}={_plain(value)!r}" for keyword, value in values.items()),
    )


def _flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def _plain(value: Any) -> Any:
    """Turn NumPy's strings into Python's, because their `repr` names their type."""
    if isinstance(value, list | tuple):
        return [str(item) for item in value]
    return str(value) if isinstance(value, str) else value


def _as_flag(keyword: str, value: Any) -> str:
    if value is True:
        return _flag(keyword)
    text = str(value)
    if keyword in _TAKE_LISTS:
        line = io.StringIO()
        csv.writer(line, lineterminator="").writerow(value if isinstance(value, list | tuple) else [value])
        text = line.getvalue()
    looks_like_a_flag = text.startswith("-") and not text[1:].isdecimal()
    return _flag(keyword) + ("=" if looks_like_a_flag else " ") + shlex.quote(text)
