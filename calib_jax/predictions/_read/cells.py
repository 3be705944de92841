"""Numbers, dates and labels from the text of cells."""

import dataclasses
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from calib_jax._core.checks import describe_row, is_concrete
from calib_jax._core.tables import MISSING, Table, as_text, by_text, find_name, finder, listed, name_key, tidy_label
from calib_jax._core.tables import as_names as as_names
from calib_jax._core.tensors import without_tensor
from calib_jax._core.types import ArrayLike
from calib_jax._core.words import either, option, setting
from calib_jax.predictions._read.names import split_name
from calib_jax.predictions._read.source import Labels

Locate = Callable[[int], str]  # names a row's cell
_BINARY_WORDS = (("0", "1"), ("false", "true"), ("no", "yes"), ("negative", "positive"), ("-1", "1"), ("1", "2"))
_NUMBER_START = re.compile(r"(?i)\s*[-+\u2212]?([.,]?\d|inf)")
_THOUSANDS = re.compile(r"[-+\u2212]?[1-9]\d{0,2}(?P<mark>[,.'\u2019\s])\d{3}((?P=mark)\d{3})*((?!(?P=mark))[.,]\d+)?")
_YEAR_FIRST = re.compile(r"(\d{4}([-/.])\d\d?\2\d\d?|\d{8})([T ].*)?")
_TIME_ZONE = re.compile(r"[T ].*(Z|[-+]\d\d(:?\d\d)?)$")


class LabelReading(NamedTuple):
    indices: np.ndarray
    by_position: bool  # the labels are numbers, or yes and no, rather than the classes' names
    first_number: int
    is_conventional: bool  # the classes are a pair such as 0 and 1


def numbers(cells: np.ndarray) -> np.ndarray:
    """Cells as floats, with NaN for those that are not numbers. A comma is a decimal mark."""
    if cells.dtype == float:
        return cells
    try:
        values = cells.astype(float)
    except ValueError:
        if not any(map(_NUMBER_START.match, cells.tolist())):  # which spares a file of plain numbers the import
            return np.full(len(cells), np.nan)
        import pandas as pd

        texts = np.strings.strip(np.strings.replace(np.strings.replace(cells, ",", "."), "\u2212", "-"))
        values = pd.to_numeric(np.strings.rstrip(texts, "%").astype(object), errors="coerce").astype(float)
        values /= np.where(np.strings.endswith(texts, "%"), 100, 1)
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
    words = MISSING.difference(class_names)
    return by_text(lambda cell: cell.strip() in words, as_text(cells), bool)


def check_scores(table: Table, name: str, values: np.ndarray, allow_missing: bool) -> None:
    if name in table.repeated:
        raise table.named_twice(name)
    cells, bad = table.columns[name], np.isnan(values)
    if allow_missing:
        bad[bad] = ~is_missing(cells[bad])
    if bad.any():
        cell = as_text(cells[bad][:1])[0].strip()
        problem = f"holds {cell[:40]!r}, which is not a number" if cell else "is empty"
        way_on = f"pass {setting(drop_missing=True)}" if cell in MISSING else "remove the row"
        raise ValueError(f"{table.where(int(bad.argmax()), name)} {problem}. Correct it or {way_on}.")
    if cells.dtype != float:
        _check_decimal_marks(
            cells[~np.isnan(values)], lambda i: table.where(np.flatnonzero(~np.isnan(values))[i], name)
        )


def _check_decimal_marks(cells: np.ndarray, locate: Locate) -> None:
    commas = np.strings.find(cells, ",") >= 0
    if commas.any() and (np.strings.find(cells, ".") >= 0).any():
        raise ValueError(
            f"{locate(int(commas.argmax()))} holds {str(cells[commas.argmax()])!r}, but other cells use "
            "a decimal point. Use one decimal mark and no thousands separator."
        )


def amounts(cells: np.ndarray, locate: Locate, decimal_commas: bool = False) -> np.ndarray:
    """Numbers that may run to thousands, with NaN where one is missing. `decimal_commas` is what the scores have."""
    missing = is_missing(cells)
    cells = np.where(missing, "", cells)
    mark = _thousands_mark(cells, locate, decimal_commas)
    plain = np.strings.replace(cells, mark, "") if mark else cells
    values = numbers(plain)
    bad = np.isnan(values) & ~missing
    if bad.any():
        raise ValueError(f"{locate(int(bad.argmax()))} holds {cells[bad.argmax()][:40]!r}, which is not a number.")
    _check_decimal_marks(plain, locate)
    return values


def _thousands_mark(cells: np.ndarray, locate: Locate, decimal_commas: bool) -> str:
    """The mark that the column proves to stand between thousands, or none. Alone, 1,250 may be 1250 or 1.25."""
    texts = dict.fromkeys(filter(None, cells.tolist()))
    grouped = {text: match["mark"] for text in texts if (match := _THOUSANDS.fullmatch(text))}
    others = [text for text in texts if text not in grouped]
    proven = [mark for text, mark in grouped.items() if mark not in ",." or len(re.findall(r"[.,]", text)) > 1]
    mark = next(iter(proven or grouped.values()), "")
    if not mark or any(mark in text for text in others) or set(grouped.values()) != {mark}:
        return ""  # it is the decimal mark, or else some cell will be no number
    is_decimal_mark = (mark == ",") == decimal_commas
    if proven or (mark == "." and is_decimal_mark):
        return mark if proven else ""
    # Whatever writes a decimal 1,250 in full writes 900 as 900,000.
    if not is_decimal_mark and others and any(text.endswith("0") for text in grouped):
        return mark
    text = next(iter(grouped))
    raise ValueError(
        f"{locate(cells.tolist().index(text))} holds {text!r}, which could be {text.replace(mark, '')} or "
        f"{float(text.replace(mark, '.')):g}. Save the column without a thousands separator, or with four decimals."
    )


def weights_of(cells: np.ndarray, locate: Locate, decimal_commas: bool = False) -> np.ndarray:
    weights = amounts(cells, locate, decimal_commas)
    bad = ~np.isfinite(weights) | (weights < 0)
    if bad.any():
        cell = cells[bad.argmax()]
        raise ValueError(
            f"{locate(int(bad.argmax()))} {f'holds {cell[:40]!r}' if cell else 'is empty'}, but a weight must be a "
            "number that is not negative. Correct it, or write 0 to leave the row out."
        )
    if not weights.any():
        raise ValueError(f"{locate(0)} and all below it: every weight is 0. Give some rows a positive weight.")
    return weights


def dates_of(cells: np.ndarray, locate: Locate) -> np.ndarray:
    """datetime64[us], in UTC where the cells have time zones."""
    import pandas as pd

    texts = np.where(by_text(lambda text: bool(_YEAR_FIRST.fullmatch(text)), cells, bool), cells, "")
    moments = pd.to_datetime(texts.tolist(), format="ISO8601", utc=True, errors="coerce")
    if moments.hasnans:
        row = int(moments.isna().argmax())
        problem = f"holds {cells[row][:40]!r}, which is ambiguous or not a date" if cells[row] else "is empty"
        raise ValueError(
            f"{locate(row)} {problem}. Write the year, the month and the day, as in 2024-01-31 or 2024-01-31 14:30."
        )
    has_zone = by_text(lambda text: bool(_TIME_ZONE.search(text)), cells, bool)
    if has_zone.any() and not has_zone.all():
        raise ValueError(
            f"{locate(int(has_zone.argmin()))} holds {cells[has_zone.argmin()]!r} without a time zone, but other rows "
            "have one. Give one in every row, as in 2024-01-31 14:30+01:00, or in none."
        )
    return moments.tz_localize(None).to_numpy("datetime64[us]")


def without_labels(labels: Labels, unwanted: Sequence[str]) -> Labels:
    """Blank the labels that are to be dropped, so that those values are never taken for classes."""
    if not unwanted:
        return labels
    keys = by_text(lambda text: name_key(tidy_label(text)), labels.cells, labels.cells.dtype)
    values = {name_key(value): value for value in map(tidy_label, unwanted)}
    dropped = {value: keys == key for key, value in values.items()}
    cells = np.where(np.any(list(dropped.values()), axis=0), "", labels.cells)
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
    return sorted(labels - (MISSING - named))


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
    find = finder(class_names)
    return by_text(lambda text: -1 if (found := find(tidy_label(text))) is None else found, cells, int)


def is_share(label: str) -> bool:
    return bool(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*([eE][-+]?\d+)?", label))


def advice_to_drop(strays: Collection[str]) -> str:
    """Suggest dropping stray labels, unless they are fractions or too many to be marks of an unknown class."""
    if not 0 < len(strays) <= 4 or any(len(label) > 40 or is_share(label) for label in strays):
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
        {text: find(label) for text, label in spellings.items()} for find in map(finder, (class_names, positions))
    )
    readings = (by_position, by_name) if stated else (by_name, by_position)
    index = max(readings, key=lambda index: sum(i is not None for i in index.values()))
    unknown = [text for text in spellings if index[text] is None]
    if unknown:
        strays = {spellings[text] for text in unknown} - MISSING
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
    if label in MISSING:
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


def as_class_names(classes: Sequence[Any] | None, count: int) -> tuple[str, ...]:
    names = () if classes is None else (classes,) if isinstance(classes, str) else tuple(map(str, classes))
    if classes is not None and not len(set(names)) == len(names) == count:
        raise ValueError(f"classes must give each of the logits' {count} classes its own name, got {listed(names)}.")
    return names


def label_positions(labels: ArrayLike, classes: Sequence[Any] | None) -> Any:
    """Labels that are among `classes` become positions in it. Other whole numbers are positions already."""
    if not is_concrete(labels):
        return labels
    labels = np.asarray(without_tensor(labels))
    if classes is None and labels.dtype.kind in "biuf":
        return labels
    texts, inverse = np.unique(labels.astype(str), return_inverse=True)
    position = {str(name): index for index, name in enumerate(() if classes is None else classes)}
    found = np.array([position.get(text, -1) for text in texts.tolist()], int)[inverse]
    if position and (found >= 0).all():
        return found
    # With classes that are numbers, a label that is none of them is a mistake rather than a position.
    if labels.dtype.kind in "biuf" and not any(name.lstrip("-").isdecimal() for name in position):
        return labels
    known = f"the classes are {listed(list(position))}" if position else "no classes were given"
    raise ValueError(
        f"In labels, {describe_row(found < 0)} is {str(labels[found < 0][0])!r}, but {known}. "
        "Pass classes= with the classes' names in the order of the logits, or give labels as positions from 0."
    )
