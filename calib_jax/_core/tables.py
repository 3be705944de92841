"""Tables of text cells, from rows however Excel, pandas or R laid them out."""

import array
import contextlib
import dataclasses
import decimal
import functools
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

TEXT = np.dtypes.StringDType()
MAX_ROWS, MAX_COLUMNS, MAX_CELLS = 10_000_000, 25_000, 60_000_000
MISSING = frozenset(["", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None", "#N/A", "<NA>", "?", "."])
_NO_NAME = {word.casefold() for word in MISSING} | {"-", "--", "nat", "\\n", "(null)", "(blank)", "missing"}
_SAMPLE_ROWS = 200
_CELLS_A_CHUNK = 20_000  # few enough to stay in the CPU cache and spare the garbage collector
_SIGN_OR_POINT = re.compile(r"((?<![^\W_])-\.?(?=\d)|^\.(?=\d)|-+$)")  # as in -1, p_-1, .5 and HER2-

Rows = Iterator[tuple[int, list[str]]]  # each with its line in the file


@functools.lru_cache(maxsize=2**16)
def name_key(name: str) -> str:
    """A name without the differences of case, spacing and punctuation between words. A minus sign counts."""
    plain = unicodedata.normalize("NFKC", name).casefold().strip().replace("\u2212", "-")
    parts = _SIGN_OR_POINT.split(re.sub(r"^\+(?=\d+$)", "", plain))
    parts[::2] = [re.sub(r"[-._]", " ", part) for part in parts[::2]]
    return "_".join("".join(parts).split())


def finder(names: Iterable[str]) -> Callable[[str], int | None]:
    """Where a name is among `names`: exactly, or else apart from case and spacing, if that is unambiguous."""
    exact: dict[str, int] = {}
    loose: dict[str, int | None] = {}
    for position, name in enumerate(names):
        exact.setdefault(name, position)
        loose[name_key(name)] = None if name_key(name) in loose else position
    return lambda name: exact[name] if name in exact else loose.get(name_key(name.removeprefix("'")))


def find_name(name: str, names: Iterable[str]) -> int | None:
    return finder(names)(name)


def find_names(wanted: Iterable[str], names: Iterable[str]) -> list[int]:
    """Where each of `wanted` is among `names`. Those that are not there are skipped."""
    return [position for position in map(finder(names), wanted) if position is not None]


@dataclasses.dataclass(frozen=True)
class Table:
    path: Path
    columns: dict[str, np.ndarray]  # text, or floats where a column is known to hold nothing else
    lines: np.ndarray  # each row's line in the file
    repeated: frozenset[str] = frozenset()  # names that the file gives several columns; the later ones got a number
    sheet: str | None = None
    absent: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # by column, the rows whose list ended
    arrays: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # those of a NumPy file that are no column
    class_names: tuple[str, ...] = ()  # that a NumPy file stores

    @classmethod
    def of(cls, path: Path, names: Sequence[str], cells: Sequence[np.ndarray], lines: np.ndarray) -> "Table":
        """Give every column a name of its own."""
        columns: dict[str, np.ndarray] = {}
        for position, name in enumerate(names):
            name = name or "index"
            while name in columns:
                name = f"{name}_{position + 1}"
            columns[name] = cells[position]
        return cls(path, columns, lines, frozenset(name for name, count in Counter(names).items() if count > 1))

    def find(self, name: str) -> str | None:
        """The column of that name, apart from case and spacing."""
        found = [column for column in self.columns if name_key(column) == name_key(name)]
        if len(found) > 1 or self.repeated.intersection(found):
            raise self.named_twice(name)
        return next(iter(found), None)

    def named_twice(self, name: str) -> ValueError:
        return ValueError(f"{self.path} has more than one column named {name!r}. Rename or remove one.")

    def where(self, row: int, column: str) -> str:
        return f"{self.path}, row {self.lines[row]}, column {column!r}"


def check_limit(path: object, count: int, most: int, unit: str) -> None:
    if count > most:
        limit = f"{most / 2**30:g} GiB, unpacked" if unit == "bytes" else f"{most:,} {unit}"
        raise ValueError(f"{path} is beyond the limit of {limit}. Split it into parts, or keep only what is needed.")


def check_extent(path: Path, rows: int, columns: int) -> None:
    check_limit(path, rows, MAX_ROWS, "rows")
    check_limit(path, columns, MAX_COLUMNS, "columns")
    check_limit(path, rows * columns, MAX_CELLS, "cells")


def listed(names: Collection[object], most: int = 12) -> str:
    return ", ".join(repr(str(name)) for name in itertools.islice(names, most)) + (", ..." if len(names) > most else "")


def as_cell(value: Any) -> str:
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 1e15 else "" if value != value else str(value)
    if isinstance(value, decimal.Decimal):
        text = format(value, "f")
        return text.rstrip("0").removesuffix(".") if "." in text else text
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None else str(value)


def as_text(cells: np.ndarray) -> np.ndarray:
    return cells if cells.dtype == TEXT else np.array(list(map(as_cell, cells.tolist())), TEXT)


def by_text(function: Callable[[str], Any], cells: np.ndarray, dtype: Any) -> np.ndarray:
    """Apply `function` to text cells, once for each distinct one."""
    texts = cells.tolist()
    results = {text: function(text) for text in set(texts)}
    return np.array([results[text] for text in texts], dtype)


def tidy_label(label: str) -> str:
    """Strip a label's outer spaces, and write 3 for the 3.0 or 3.000e+00 of a column of floats."""
    label = label.strip()
    if re.fullmatch(r"-?\d{1,30}([.,]0*|[.,]\d{1,30}[eE][+-]\d\d)", label):
        number = decimal.Decimal(label.replace(",", "."))
        return str(int(number)) if number == int(number) else label
    return label


def as_names(cells: np.ndarray) -> np.ndarray:
    """Cells as the names of patients or sites: "" where one is missing, and 1 for 1.0."""

    def name(text: str) -> str:
        text = unicodedata.normalize("NFC", text.strip())
        if re.fullmatch(r"\d{1,3}(,\d{3})+", text):  # 1,000 is not the patient 1
            return text.replace(",", "")
        return "" if text.casefold() in _NO_NAME else tidy_label(text)

    return by_text(name, as_text(cells), TEXT)


def from_rows(
    path: Path, rows: Rows, count: int, known_columns: Collection[str], number_columns: Collection[str] = ()
) -> Table:
    """Make a table of about `count` rows. `known_columns` are names that mark the header when a title is above it."""
    sample = list(itertools.islice(rows, _SAMPLE_ROWS))
    if len(sample) < 2:
        raise ValueError(f"{path} has no data: it needs a header and at least one row below it.")
    top = _header_position([row for _, row in sample], {name_key(name) for name in known_columns})
    header, body = sample[top][1], sample[top + 1 :]
    if not body:
        raise ValueError(f"{path} has a header but no rows below it.")
    names = [name.strip() for name in header]
    if any(re.fullmatch(r"-?\d+[.,]\d*[1-9]\d*([eE][-+]?\d+)?", name) for name in names) and not any(
        re.search(r"[^\W\deE]", name) for name in names
    ):
        raise ValueError(f"{path} starts with numbers. Add a first row that names the columns.")
    if _lacks_row_name_column(names, [row for _, row in body]):
        names.insert(0, "")
    check_extent(path, count, len(names))
    data = (numbered for numbered in itertools.chain(body, rows) if numbered[1] != header)
    lines, columns = _columns(path, data, [name in number_columns for name in names])
    used = [i for i, name in enumerate(names) if name or (np.strings.strip(columns[i]) != "").any()]
    return Table.of(path, [names[i] for i in used], [columns[i] for i in used], lines)


def _header_position(rows: list[list[str]], known: set[str]) -> int:
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    usual = Counter(filled[::-1]).most_common(1)[0][0]
    # A header may leave the index column unnamed; a title fills fewer cells.
    wide = [i for i, count in enumerate(filled[:30]) if count >= usual - 1]
    named = [i for i in wide if known & {name_key(cell) for cell in rows[i]}]
    full = [i for i in wide if filled[i] >= min(usual, 2) or not rows[i][0].strip()]
    return next(iter(named or full or [0]))


def _lacks_row_name_column(header: list[str], rows: list[list[str]]) -> bool:
    """R's write.table starts each row with a unique name that has no cell in the header."""
    longer = all(len(row) == len(header) + 1 for row in rows) and any(row[-1].strip() for row in rows)
    return longer and len({row[0] for row in rows}) == len(rows)


def _columns(path: Path, rows: Rows, numeric: list[bool]) -> tuple[np.ndarray, list[np.ndarray]]:
    width, lines = len(numeric), array.array("q")
    pieces: list[list[np.ndarray]] = [[] for _ in range(width)]
    rows_a_chunk = max(_CELLS_A_CHUNK // width, 200)
    for chunk in iter(lambda: list(itertools.islice(rows, rows_a_chunk)), []):
        for line, row in chunk:
            if len(row) != width:
                if "".join(row[width:]).strip():
                    raise ValueError(
                        f"{path}, row {line} has {len(row)} cells but the header has {width}. "
                        "Put quotation marks around cells that hold the separator."
                    )
                row[:] = (row + [""] * width)[:width]
            lines.append(line)
        for i, cells in enumerate(zip(*(row for _, row in chunk), strict=True)):
            pieces[i].append(_as_floats_or_text(cells) if numeric[i] else np.array(cells, TEXT))
    if not lines:
        raise ValueError(f"{path} has a header but no rows below it.")
    return np.array(lines), [_joined(pieces.pop()) for _ in range(width)][::-1]


def _as_floats_or_text(cells: tuple[str, ...]) -> np.ndarray:
    """Floats take a fifth of the memory. Anything unusual stays text, to be judged and quoted later."""
    with contextlib.suppress(ValueError):
        values = np.fromiter(map(float, cells), float, len(cells))
        if not np.isnan(values).any() and "_" not in "".join(cells):
            return values
    return np.array(cells, TEXT)


def _joined(pieces: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(list(map(as_text, pieces)) if any(x.dtype == TEXT for x in pieces) else pieces)
