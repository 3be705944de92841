"""Numbers and labels from the text of cells."""

import dataclasses
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from calib_jax._core.tables import Table, as_text, find_name, listed, name_key
from calib_jax._core.words import either, option, setting
from calib_jax.predictions._read.names import split_name
from calib_jax.predictions._read.source import Labels

_BINARY_WORDS = (("0", "1"), ("false", "true"), ("no", "yes"), ("negative", "positive"), ("-1", "1"), ("1", "2"))
_MISSING = ("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None", "#N/A", "<NA>", "?", ".")


class LabelReading(NamedTuple):
    indices: np.ndarray
    by_position: bool  # the labels are numbers, or yes and no, rather than the classes' names
    first_number: int
    is_conventional: bool  # the classes are a pair such as 0 and 1


def _number(cell: str) -> float:
    text = cell.strip().replace("\u2212", "-").replace(",", ".")
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return np.nan


def numbers(cells: np.ndarray) -> np.ndarray:
    """Cells as floats, with NaN for those that are not numbers."""
    if cells.dtype == float:
        return cells
    decimal_commas = any("," in cell for cell in cells[:1000].tolist())  # replacing is slow, and seldom needed
    try:
        values = (np.strings.replace(cells, ",", ".") if decimal_commas else cells).astype(float)
    except ValueError:
        values = np.array([_number(cell) for cell in cells.tolist()])
    return np.where(np.strings.find(cells, "_") >= 0, np.nan, values)  # Python reads 1_2 as twelve


def is_numeric(cells: np.ndarray) -> bool:
    """Whether a column is mostly numbers, so that a stray word in it is an error rather than a reason to skip it."""
    sample = as_text(cells[:: max(len(cells) // 500, 1)])
    sample = sample[np.strings.strip(sample) != ""]
    return len(sample) > 0 and bool(np.isnan(numbers(sample)).mean() <= 0.5)


def is_fractional(cells: np.ndarray) -> bool:
    values = numbers(cells[:: max(len(cells) // 2000, 1)])
    return is_numeric(cells) and bool((values[np.isfinite(values)] % 1 != 0).any())


def is_missing(cells: np.ndarray, class_names: Collection[str] = ()) -> np.ndarray:
    words = {cell for cell in set(cells.tolist()) if cell.strip() in _MISSING and cell.strip() not in class_names}
    return np.array([cell in words for cell in cells.tolist()]) if words else np.zeros(len(cells), bool)


def check_scores(table: Table, position: int, values: np.ndarray, allow_missing: bool) -> None:
    cells, bad = table.columns[position], np.isnan(values)
    if cells.dtype == float:
        return
    if allow_missing:
        bad[bad] = ~is_missing(cells[bad])
    if bad.any():
        cell = cells[bad.argmax()].strip()
        problem = f"holds {cell[:40]!r}, which is not a number" if cell else "is empty"
        way_on = f"pass {setting(drop_missing=True)}" if cell in _MISSING else "remove the row"
        raise ValueError(f"{table.where(int(bad.argmax()), position)} {problem}. Correct it or {way_on}.")
    _check_decimal_marks(cells, lambda row: table.where(row, position))


def _check_decimal_marks(cells: np.ndarray, locate: Callable[[int], str]) -> None:
    commas = np.strings.find(cells, ",") >= 0
    if commas.any() and (np.strings.find(cells, ".") >= 0).any():
        raise ValueError(
            f"{locate(int(commas.argmax()))} holds {str(cells[commas.argmax()])!r}, but other cells use "
            "a decimal point. Use one decimal mark and no thousands separator."
        )


def place_of(path: Path, column_name: str, cell: int, rows: np.ndarray | None) -> str:
    return f"{path}, data row {(cell if rows is None else rows[cell]) + 1}, column {column_name!r}"


def weights_of(path: Path, column_name: str, cells: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
    """Read a column of weights as float64. `rows` are the cells' positions in the file, for errors."""
    weights = numbers(cells)
    bad = ~np.isfinite(weights) | (weights < 0)
    if bad.any():
        cell = str(cells[bad.argmax()]).strip()
        problem = f"holds {cell[:40]!r}" if cell else "is empty"
        raise ValueError(
            f"{place_of(path, column_name, int(bad.argmax()), rows)} {problem}, but a weight must be a number that is "
            "not negative. Correct it, or write 0 to leave the row out."
        )
    _check_decimal_marks(cells, lambda cell: place_of(path, column_name, cell, rows))
    if not weights.any():
        raise ValueError(f"{path}, column {column_name!r}: every weight is 0. Give some rows a positive weight.")
    return weights


def tidy_label(label: str) -> str:
    """Strip a label's outer spaces, and write 3 for the 3.0 or 3.000e+00 of a column of floats."""
    label = label.strip()
    if re.fullmatch(r"-?\d+([.,]0*|[.,]\d+[eE][+-]\d\d)", label) and _number(label) % 1 == 0:
        return str(int(_number(label)))
    return label


def as_names(cells: np.ndarray) -> np.ndarray:
    """Cells as the names of patients or sites: "" where one is missing, and 1 for 1.0."""
    names = {text: "" if text.strip() in _MISSING else tidy_label(text) for text in set(cells.tolist())}
    return np.array([names[text] for text in cells.tolist()], cells.dtype)


def without_labels(labels: Labels, unwanted: Sequence[str]) -> Labels:
    """Blank the labels that are to be dropped, so that those values are never taken for classes."""
    if not unwanted:
        return labels
    spellings = {text: tidy_label(text) for text in set(labels.cells.tolist())}
    cells, dropped = labels.cells.copy(), {}
    for value in dict.fromkeys(map(tidy_label, unwanted)):
        dropped[value] = np.zeros(len(cells), bool)
        for text in (text for text, label in spellings.items() if name_key(label) == name_key(value)):
            dropped[value] |= cells == text
        cells[dropped[value]] = ""
    return dataclasses.replace(labels, cells=cells, dropped=dropped)


def distinct_labels(cells: np.ndarray, columns: Collection[str] = ()) -> list[str]:
    """List the labels that occur, in order.

    A word for a missing value, such as "NA", is no label unless `columns` has a score for it. "None" is one if there is
    just one other word, as beside "Severe".
    """
    labels = {tidy_label(cell) for cell in set(cells.tolist())} - {""}
    named = {spelling for column in columns for spelling in (column, split_name(column)[1])}
    if len(labels) == 2 and not any(label[-1].isdecimal() for label in labels):
        named.add("None")
    return sorted(labels - (set(_MISSING) - named))


def binary_names(labels: Sequence[str]) -> tuple[str, str] | None:
    """(negative, positive), if the labels are words whose sides are beyond doubt."""
    keys = set(map(name_key, labels))
    if keys == {"-1"}:  # the usual mark of a set without labels
        return None
    return next((pair for pair in _BINARY_WORDS if keys <= set(pair)), None)


def with_positive_last(labels: Sequence[str], positive: Sequence[str]) -> tuple[str, ...]:
    """(negative, positive), if there are two labels and one was named; otherwise nothing."""
    position = find_name(positive[0], labels) if len(labels) == 2 and len(positive) == 1 else None
    return () if position is None else (labels[1 - position], labels[position])


def indices_by_name(cells: np.ndarray, class_names: Sequence[str]) -> np.ndarray:
    """-1 for a cell that names no class."""
    found = {text: find_name(tidy_label(text), class_names) for text in set(cells.tolist())}
    return np.array([-1 if found[text] is None else found[text] for text in cells.tolist()])


def advice_to_drop(strays: Collection[str]) -> str:
    """Suggest dropping stray labels, unless they are fractions or too many to be marks of an unknown class."""
    if not 0 < len(strays) <= 4 or any(len(label) > 40 or _number(label) % 1 > 0 for label in strays):
        return ""
    return f" To leave out such cases because their class is unknown, pass {setting(drop_label=sorted(strays))}."


def how_to_take_all_findings() -> str:
    return either(command="read them all with --multi-label", python="give them all to multilabel.fit as arrays")


def label_indices(labels: Labels, class_names: Sequence[str], first_number: int | None) -> LabelReading:
    """Labels are class names, or else all positions. They count from 1 if told so, or if they only fit that way."""
    texts, count = labels.cells.tolist(), len(class_names)
    spellings = {text: tidy_label(text) for text in dict.fromkeys(texts)}
    present, stated = distinct_labels(labels.cells, class_names), first_number is not None
    first = int("0" not in present and str(count) in present) if first_number is None else first_number
    positions = [str(i + first) for i in range(count)]
    if count == 2 and (not stated or set(map(name_key, present)) == {"-1", "1"}):
        positions = list(binary_names(present) or positions)
    by_name, by_position = (
        {text: find_name(label, known) for text, label in spellings.items()} for known in (class_names, positions)
    )
    readings = (by_position, by_name) if stated else (by_name, by_position)
    index = max(readings, key=lambda index: sum(i is not None for i in index.values()))
    unknown = [text for text in spellings if index[text] is None]
    if unknown:
        strays = {spellings[text] for text in unknown} - set(_MISSING)
        droppable = strays if strays < set(present) or strays == {"-1"} else set()
        raise _not_a_class(labels.locate(texts.index(unknown[0])), spellings[unknown[0]], class_names, first, droppable)
    other = by_position if index is by_name else by_name
    if not stated and None not in other.values() and other != index and sorted(class_names) != sorted(positions):
        raise ValueError(
            f"{labels.locate(0)}: the labels could be class names ({listed(class_names)}) or positions from 0. "
            f"Say where they count from, with {setting(labels_from=1)} or {setting(labels_from=0)}."
        )
    indices = np.array([index[text] for text in texts], np.int32)
    return LabelReading(indices, index is by_position, first, binary_names(class_names) is not None)


def _not_a_class(where: str, label: str, class_names: Sequence[str], first: int, droppable: set[str]) -> ValueError:
    if label in _MISSING:
        problem = f"holds {label!r}" if label else "is empty"
        return ValueError(f"{where} {problem}. Fill it in, or leave out such rows with {setting(drop_missing=True)}.")
    parts = re.split(r" *[|;,+] *", label)
    if len(parts) > 1 and all(find_name(part, class_names) is not None and not part.isdecimal() for part in parts):
        return ValueError(
            f"{where} holds {label[:40]!r}, so the file looks multi-label. Give each finding a column of 0 and 1. Then "
            f"{how_to_take_all_findings()}, or read one at a time with {option('score_column')} and "
            f"{option('label_column')}."
        )
    return ValueError(
        f"{where} holds {label[:40]!r}, which is not a class. Labels must all be class names ({listed(class_names)}) "
        f"or all be positions from {first} to {first + len(class_names) - 1}.{advice_to_drop(droppable)}"
    )
