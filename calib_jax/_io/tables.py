"""Reading CSV and TSV files however Excel, pandas or R saved them. Every cell stays text."""

import codecs
import csv
import dataclasses
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from calib_jax._io.atomic import PathLike

TEXT = np.dtypes.StringDType()
MAX_BYTES = 2 * 1024**3
_DELIMITERS = "\t;|,"  # on a tie the comma loses, because it may be a decimal mark
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,?\d+([eE][-+]?\d+)?")
_SAMPLE_LINES = 200
_CELLS_A_CHUNK = 20_000  # few enough to stay in the CPU cache and spare the garbage collector
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed",
    b"PAR1": "a Parquet file",
    b"\x80\x04": "a pickle, which is never opened",
    b"\x80\x05": "a pickle, which is never opened",
}


def name_key(name: str) -> str:
    """A name without the differences of case, spacing and punctuation between words."""
    return "_".join(re.sub(r"[-._]", " ", unicodedata.normalize("NFKC", name).casefold()).split())


@dataclasses.dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    columns: list[np.ndarray]
    lines: np.ndarray  # each row's line in the file
    delimiter: str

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
        if (position := self.find(name)) is None:
            raise ValueError(f"{self.path} has no column {name!r}. Its columns are: {listed(self.header)}.")
        return position

    def text(self, name: str, *, allow_empty: bool = False) -> np.ndarray:
        position = self.require(name)
        cells = np.strings.strip(self.columns[position])
        if not allow_empty and (empty := cells == "").any():
            raise ValueError(f"{self.where(int(empty.argmax()), position)} is empty. Fill it in or remove the row.")
        return cells

    def where(self, row: int, column: int) -> str:
        return f"{self.path}, row {self.lines[row]}, column {self.header[column] or column + 1!r}"


def listed(names: Collection[object], most: int = 12) -> str:
    return ", ".join(repr(str(name)) for name in itertools.islice(names, most)) + (", ..." if len(names) > most else "")


def read_table(path: PathLike, known_columns: Collection[str] = ()) -> Table:
    """Read a table. `known_columns` are names that mark the header when a title stands above it."""
    path = Path(path)
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_BYTES >> 30} GiB. Split it into parts.")
    try:
        try:
            return _read(path, _encoding(path), known_columns)
        except UnicodeDecodeError:
            return _read(path, "cp1252", known_columns)
    except UnicodeError as error:
        raise ValueError(f"{path} is not text in a known encoding. Save it as CSV in UTF-8.") from error


def _encoding(path: Path) -> str:
    with open(path, "rb") as file:
        start = file.read(4096)
    for magic, kind in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise ValueError(f"{path} is {kind}. Save the table as plain CSV.")
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-32" if start.startswith(codecs.BOM_UTF32_LE) else "utf-16"
    if b"\0" in start:
        raise ValueError(f"{path} is binary, or UTF-16 without a byte-order mark. Save it as CSV in UTF-8.")
    return "utf-8-sig"


def _read(path: Path, encoding: str, known_columns: Collection[str]) -> Table:
    with open(path, encoding=encoding, newline="") as file:
        start = list(itertools.islice(file, _SAMPLE_LINES))
        delimiter = _delimiter(path, start)
        rows = _rows(path, itertools.chain(start, file), delimiter)
        sample = list(itertools.islice(rows, _SAMPLE_LINES))
        if len(sample) < 2:
            raise ValueError(f"{path} has no data: it needs a header and at least one row below it.")
        top = _header_position([row for _, row in sample], {name_key(name) for name in known_columns})
        header, body = sample[top][1], sample[top + 1 :]
        if not body:
            raise ValueError(f"{path} has a header but no rows below it.")
        names = [name.strip() for name in header]
        if _lacks_row_name_column(names, [row for _, row in body]):
            names.insert(0, "")
        data = (numbered for numbered in itertools.chain(body, rows) if numbered[1] != header)
        lines, columns = _columns(path, data, len(names))
    used = [i for i, name in enumerate(names) if name or (np.strings.strip(columns[i]) != "").any()]
    return Table(path, [names[i] for i in used], [columns[i] for i in used], lines, delimiter)


def _delimiter(path: Path, lines: list[str]) -> str:
    def agreeing_rows(delimiter: str) -> int:
        try:
            widths = [len(row) for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]
        except csv.Error:
            return 0
        return sum(width > 1 for width in widths) + max(Counter(w for w in widths if w > 1).values(), default=0)

    best = max(_DELIMITERS, key=agreeing_rows)
    if agreeing_rows(best) == 0:
        return ","
    # One column of numbers with decimal commas looks like two columns under a header of one.
    header, *body = (line.strip() for line in lines if line.strip())
    if best == "," and "," not in header and all(_DECIMAL_COMMA.fullmatch(line) for line in body):
        return ";"
    return best


def _swallows_rows(row: list[str], delimiter: str) -> bool:
    """Whether a cell holds whole lines of the table, as after a stray quotation mark."""
    return any("\n" in cell and cell.count(delimiter) >= (len(row) - 1) * cell.count("\n") for cell in row)


def _rows(path: Path, lines: Iterator[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            if "".join(row).strip(" \t\xa0\x1a"):
                if reader.line_num > line and _swallows_rows(row, delimiter):
                    raise csv.Error("a quoted cell swallows the rows below it")
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, row {line}: {error}. Look for a quotation mark that is not closed.") from error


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


def _columns(path: Path, rows: Iterator[tuple[int, list[str]]], width: int) -> tuple[np.ndarray, list[np.ndarray]]:
    lines: list[int] = []
    pieces: list[list[np.ndarray]] = [[] for _ in range(width)]
    while chunk := list(itertools.islice(rows, max(_CELLS_A_CHUNK // width, 200))):
        for line, row in chunk:
            if len(row) != width:
                if "".join(row[width:]).strip():
                    raise ValueError(
                        f"{path}, row {line} has {len(row)} cells but the header has {width}. "
                        "Put quotation marks around cells that hold the separator."
                    )
                row[:] = (row + [""] * width)[:width]
            lines.append(line)
        for piece, cells in zip(pieces, zip(*(row for _, row in chunk), strict=True), strict=True):
            piece.append(np.array(cells, TEXT))
    if not lines:
        raise ValueError(f"{path} has a header but no rows below it.")
    return np.array(lines), [np.concatenate(pieces.pop(0)) for _ in range(width)]
