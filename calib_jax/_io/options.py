"""How a message names an option: as a keyword in Python, and as a flag while the command runs.

Every flag is its keyword with dashes. Call these functions when the message is written, never at import.
"""

import contextlib
import contextvars
import csv
import io
import shlex
from collections.abc import Iterator
from typing import Any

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
