"""Numbers and labels from the text of cells."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from calib_jax._io.tables import Table, listed
from calib_jax.predictions._types import find_name

_BINARY_WORDS = (("0", "1"), ("false", "true"), ("no", "yes"), ("negative", "positive"), ("-1", "1"))


def _number(cell: str) -> float:
    text = cell.strip().replace("\u2212", "-").replace(",", ".")
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return np.nan


def numbers(cells: np.ndarray) -> np.ndarray:
    """Cells as floats, with NaN for those that are not numbers."""
    decimal_commas = any("," in cell for cell in cells[:1000].tolist())  # replacing is slow, and seldom needed
    try:
        values = (np.strings.replace(cells, ",", ".") if decimal_commas else cells).astype(float)
    except ValueError:
        values = np.array([_number(cell) for cell in cells.tolist()])
    return np.where(np.strings.find(cells, "_") >= 0, np.nan, values)  # Python reads 1_2 as twelve


def is_numeric(cells: np.ndarray) -> bool:
    """Whether a column is mostly numbers, so that a stray word in it is an error rather than a reason to skip it."""
    sample = cells[:: max(len(cells) // 500, 1)]
    sample = sample[np.strings.strip(sample) != ""]
    return len(sample) > 0 and bool(np.isnan(numbers(sample)).mean() <= 0.5)


def check_scores(table: Table, position: int, values: np.ndarray) -> None:
    cells = table.columns[position]
    if (bad := np.isnan(values)).any():
        cell = cells[bad.argmax()].strip()
        problem = f"holds {cell[:40]!r}, which is not a number" if cell else "is empty"
        raise ValueError(f"{table.where(int(bad.argmax()), position)} {problem}. Correct it or remove the row.")
    commas = np.strings.find(cells, ",") >= 0
    if commas.any() and (np.strings.find(cells, ".") >= 0).any():
        raise ValueError(
            f"{table.where(int(commas.argmax()), position)} holds {cells[commas.argmax()]!r}, but other cells use "
            "a decimal point. Use one decimal mark and no thousands separator."
        )


def tidy_label(label: str) -> str:
    """Without spaces, and 3 for the 3.0 that a column of floats writes."""
    return re.sub(r"^(-?\d+)[.,]0*$", r"\1", label.strip())


def distinct_labels(cells: np.ndarray) -> list[str]:
    return sorted({tidy_label(cell) for cell in set(cells.tolist())} - {""})


def binary_names(labels: Sequence[str]) -> tuple[str, str] | None:
    """(negative, positive), if the labels are words whose sides are beyond doubt."""
    return next((pair for pair in _BINARY_WORDS if {label.casefold() for label in labels} <= set(pair)), None)


def label_indices(cells: np.ndarray, class_names: Sequence[str], locate: Callable[[int], str]) -> np.ndarray:
    """Labels are class names, or else all positions counted from 0."""
    texts = cells.tolist()
    spellings = {text: tidy_label(text) for text in dict.fromkeys(texts)}
    by_name = {text: find_name(label, class_names) for text, label in spellings.items()}
    positions = [str(i) for i in range(len(class_names))]
    if len(class_names) == 2:
        positions = list(binary_names(list(spellings.values())) or positions)
    by_position = {text: find_name(label, positions) for text, label in spellings.items()}
    index = max(by_name, by_position, key=lambda index: sum(i is not None for i in index.values()))
    for text, label in spellings.items():
        if index[text] is None:
            problem = f"holds {label[:40]!r}, which is not a class" if label else "is empty"
            raise ValueError(
                f"{locate(texts.index(text))} {problem}. Labels must all be class names ({listed(class_names)}) "
                f"or all be positions from 0 to {len(class_names) - 1}."
            )
    other = by_position if index is by_name else by_name
    if None not in other.values() and other != index and sorted(class_names) != sorted(positions):
        raise ValueError(
            f"{locate(0)}: the labels could be class names ({listed(class_names)}) or positions from 0. "
            "Name the classes with words, or number both them and the labels from 0."
        )
    return np.array([index[text] for text in texts], np.int32)
