"""Dates from the text of cells."""

import datetime
import re
from pathlib import Path

import numpy as np

from calib_jax.predictions._read.cells import place_of

# Python takes any character between the day and the time, so it would read a count of milliseconds as a date.
_ISO_DAY = re.compile(r"(\d{4}-\d\d-\d\d|\d{8}|\d{4}-?W\d\d-?\d)([T ].*)?")
_FIX = "Write dates with the year first, as in 2024-01-31 or 2024-01-31 14:30."


def dates_of(path: Path, column_name: str, cells: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
    """datetime64[us], in UTC where the cells have time zones. `rows` are their positions in the file, for errors."""
    texts = [cell.strip() for cell in cells.tolist()]

    def refusal(text: str, problem: str) -> ValueError:
        return ValueError(f"{place_of(path, column_name, texts.index(text), rows)} {problem}")

    moments = {}
    for text in dict.fromkeys(texts):
        try:
            moments[text] = _moment(text)
        except (ValueError, OverflowError):
            problem = f"holds {text[:40]!r}, which is ambiguous or not a date" if text else "is empty"
            raise refusal(text, f"{problem}. {_FIX}") from None
    local = [text for text, moment in moments.items() if moment.tzinfo is None]
    if 0 < len(local) < len(moments):
        raise refusal(
            local[0],
            f"holds {local[0]!r} without a time zone, but other rows have one. Give one in every row, as in "
            "2024-01-31 14:30+01:00, or in none.",
        )
    distinct = np.array([moment.replace(tzinfo=None) for moment in moments.values()], "datetime64[us]")
    position = {text: i for i, text in enumerate(moments)}
    return distinct[[position[text] for text in texts]]


def _moment(text: str) -> datetime.datetime:
    if not _ISO_DAY.fullmatch(text):
        raise ValueError(text)
    moment = datetime.datetime.fromisoformat(text)
    return moment if moment.tzinfo is None else moment.astimezone(datetime.UTC)
