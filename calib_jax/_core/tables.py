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
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

TEXT = np.dtypes.StringDType()
MAX_BYTES = 2 * 1024**3
SAMPLE_ROWS = 200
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


def find_name(name: str, names: Sequence[str]) -> int | None:
    """Where `name` is among `names`: exactly, or else apart from case and spacing, if that is unambiguous."""
    if name in names:
        return names.index(name)
    key = name_key(name.removeprefix("'"))
    matches = [i for i, other in enumerate(names) if name_key(other) == key]
    return matches[0] if len(matches) == 1 else None


def find_names(wanted: Iterable[str], names: Sequence[str]) -> list[int]:
    """Where each of `wanted` is among `names`. Those that are not there are skipped."""
    positions = (find_name(name, names) for name in wanted)
    return [position for position in positions if position is not None]


@dataclasses.dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    columns: list[np.ndarray]  # text, or floats for a column that was announced as numbers and holds only those
    lines: np.ndarray  # each row's line in the file
    sheet: str | None = None
    absent: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)  # by column, the rows whose list ended

    def find(self, *names: str) -> int | None:
        """The position of the first of `names` that is a column."""
        keys = [name_key(column) for column in self.header]
        for name in names:
            if keys.count(name_key(name)) > 1:
                raise ValueError(f"{self.path} has more than one column named {name!r}. Rename or remove one.")
            if name_key(name) in keys:
                return keys.index(name_key(name))
        return None

    def require(self, name: str) -> int:
        position = self.find(name)
        if position is None:
            raise ValueError(f"{self.path} has no column {name!r}. Its columns are: {listed(self.header)}.")
        return position

    def text(self, name: str, *, allow_empty: bool = False) -> np.ndarray:
        position = self.require(name)
        cells = np.strings.strip(self.columns[position])
        empty = cells == ""
        if not allow_empty and empty.any():
            raise ValueError(f"{self.where(int(empty.argmax()), position)} is empty. Fill it in or remove the row.")
        return cells

    def where(self, row: int, column: int) -> str:
        return f"{self.path}, row {self.lines[row]}, column {self.header[column] or column + 1!r}"


def listed(names: Collection[object], most: int = 12) -> str:
    return ", ".join(repr(str(name)) for name in itertools.islice(names, most)) + (", ..." if len(names) > most else "")


def as_cell(value: Any) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    if isinstance(value, decimal.Decimal):
        text = format(value, "f")
        return text.rstrip("0").removesuffix(".") if "." in text else text
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None else str(value)


def as_text(cells: np.ndarray) -> np.ndarray:
    return cells if cells.dtype == TEXT else np.array(list(map(as_cell, cells.tolist())), TEXT)


def from_rows(path: Path, rows: Rows, known_columns: Collection[str], number_columns: Collection[str] = ()) -> Table:
    """`known_columns` are names that mark the header when a title stands above it."""
    sample = list(itertools.islice(rows, SAMPLE_ROWS))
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
    data = (numbered for numbered in itertools.chain(body, rows) if numbered[1] != header)
    lines, columns = _columns(path, data, [name in number_columns for name in names])
    used = [i for i, name in enumerate(names) if name or (np.strings.strip(columns[i]) != "").any()]
    return Table(path, [names[i] for i in used], [columns[i] for i in used], lines)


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
    return np.array(lines), [_joined(pieces.pop(0)) for _ in range(width)]


def _as_floats_or_text(cells: tuple[str, ...]) -> np.ndarray:
    """Floats take a fifth of the memory. Anything unusual stays text, to be judged and quoted later."""
    with contextlib.suppress(ValueError):
        values = np.fromiter(map(float, cells), float, len(cells))
        if not np.isnan(values).any() and "_" not in "".join(cells):
            return values
    return np.array(cells, TEXT)


def _joined(pieces: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(list(map(as_text, pieces)) if any(x.dtype == TEXT for x in pieces) else pieces)
