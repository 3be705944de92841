"""Reading a table from text, a workbook, Parquet or JSON lines, gzipped or not."""

import dataclasses
import gzip
import io
import itertools
import json
import re
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from calib_jax._core.atomic import PathLike
from calib_jax._core.delimited import split_lines
from calib_jax._core.tables import MAX_BYTES, TEXT, Table, as_cell, from_rows, listed, name_key
from calib_jax._core.words import option

_ENCODINGS = ["utf_32", "utf_16", "utf_8", "cp1252"]  # the first that decodes counts
_LINES = {".jsonl", ".ndjson"}
_FRACTION = re.compile(r"\s*-?\d*[.,]\d+([eE][-+]?\d+|%)?\s*")


def read_table(
    path: PathLike, known_columns: Collection[str] = (), sheet: str | None = None, number_columns: Collection[str] = ()
) -> Table:
    """`known_columns` are names that mark the header when a title stands above it. `Table` explains the numbers."""
    path = Path(path)
    check_size(path, path.stat().st_size)
    data = path.read_bytes()
    zipped = data.startswith(b"\x1f\x8b")
    if zipped:
        data = _unzipped(path, data)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return _workbook(path, data, known_columns, sheet)
    if data.startswith(b"PAR1"):
        return _parquet(path, data)
    if data.startswith((b"\x80\x04", b"\x80\x05")):
        raise ValueError(f"{path} is a pickle, which is never opened. Save the table as CSV.")
    encoding = _encoding(path, data)
    file = io.BytesIO(data) if zipped or not path.is_file() else path.open("rb")
    with io.TextIOWrapper(file, encoding, newline="") as lines:
        del data  # a large file's bytes would double the memory
        return _text(path, lines, known_columns, number_columns)


def _text(path: Path, lines: Iterator[str], known_columns: Collection[str], number_columns: Collection[str]) -> Table:
    first = next(lines, "").removeprefix("\ufeff")
    if "\0" in first:
        raise ValueError(f"{path} is binary, or UTF-16 without a byte-order mark. Save it as CSV in UTF-8.")
    lines = itertools.chain([first], lines)
    if first.lstrip().startswith(('{"', "[{")) or {".json", *_LINES} & set(path.suffixes):
        return _json(path, lines, first.lstrip().startswith("[") or first.strip() == "{", known_columns)
    return from_rows(path, split_lines(path, lines), known_columns, number_columns)


def check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{path}, unpacked, is larger than the limit of {MAX_BYTES >> 30} GiB. Split it into parts.")


def _unzipped(path: Path, data: bytes) -> bytes:
    try:
        data = gzip.open(io.BytesIO(data)).read(MAX_BYTES + 1)  # noqa: SIM115
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is cut off or damaged ({error}). Copy it again.") from error
    check_size(path, len(data))
    return data


def _encoding(path: Path, data: bytes) -> str:
    from charset_normalizer import from_bytes

    evidence = data[:4096] if data.isascii() else data  # it keeps a decoded copy for each encoding
    # Its own ranking takes "≥65" in UTF-8 for Windows-1252, so ours decides.
    matches = from_bytes(evidence, cp_isolation=_ENCODINGS, threshold=np.inf, preemptive_behaviour=False)
    if not matches:
        raise ValueError(f"{path} is not text in a known encoding. Save it as CSV in UTF-8.")
    return min((x.encoding for x in matches), key=_ENCODINGS.index)


def _workbook(path: Path, data: bytes, known_columns: Collection[str], wanted: str | None) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        if data.startswith(b"PK"):
            check_size(path, sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(data)).infolist()))
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        sheets = {
            name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
            for name in book.sheet_names
        }
    except (CalamineError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"{path} is a workbook that is damaged or has a password, or is a zip archive ({error}). Save it as CSV."
        ) from error
    filled = [name for name, rows in sheets.items() if rows]
    if wanted is not None and (len(filled) > 1 or wanted in sheets):
        choices = [name for name in sheets if name_key(name) == name_key(wanted)]
    else:
        visible = [x.name for x in book.sheets_metadata if x.visible == SheetVisibleEnum.Visible and x.name in filled]
        choices = [name for name in visible if _holds_numbers(sheets[name])] or visible
    if len(choices) != 1:
        raise ValueError(f"{path} has the sheets {listed(sheets)}. Name the one to read with {option('sheet')}.")
    cells = (list(map(as_cell, row)) for row in sheets[choices[0]])
    rows = ((line, row) for line, row in enumerate(cells, 1) if "".join(row).strip())
    return dataclasses.replace(from_rows(path, rows, known_columns), sheet=choices[0])


def _holds_numbers(rows: list[list]) -> bool:
    """A sheet of notes holds none. One number as text may be a version."""
    as_text = (x for row in rows for x in row if isinstance(x, str) and _FRACTION.fullmatch(x))
    return any(isinstance(x, float) for row in rows for x in row) or len(list(itertools.islice(as_text, 2))) == 2


def _parquet(path: Path, data: bytes) -> Table:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise ValueError(f"{path} is a Parquet file. To read those, pip install 'calib_jax[parquet]'.") from error
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        check_size(path, 8 * file.metadata.num_rows * file.metadata.num_columns)
        table = file.read()
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is a damaged Parquet file ({error}). Save or copy it again.") from error
    columns = [
        ("" if name == "__index_level_0__" else name, _values(x))
        for name, x in zip(table.column_names, table.columns, strict=True)
    ]
    # pandas stores an index of evenly spaced numbers, such as consecutive ids, in the metadata alone.
    for index in (table.schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index["kind"] == "range" and index["name"] not in table.column_names:
            ids = range(index["start"], index["stop"], index["step"])
            if len(ids) == len(table) and (index["name"] is not None or ids != range(len(table))):
                columns.insert(0, (as_cell(index["name"]), list(ids)))
    return _from_columns(path, columns, range(len(table)))


def _values(column: Any) -> list:
    try:
        return column.to_pylist()
    except (OverflowError, ValueError):  # a date beyond Python's years
        return column.cast("string").to_pylist()


def _json(path: Path, lines: Iterator[str], whole: bool, known_columns: Collection[str]) -> Table:
    records: dict[int, Any] = {}
    line = 0
    try:
        for line, text in enumerate(["".join(lines)] if whole else lines):
            if text.strip():
                parsed = json.loads(text)
                records |= dict(enumerate(parsed)) if whole and isinstance(parsed, list) else {line: parsed}
        if len(records) == 1 and not _LINES & set(path.suffixes):
            records = dict(enumerate(_records_in(next(iter(records.values())), known_columns)))
        names = dict.fromkeys(name for record in records.values() for name in record.keys())  # noqa: SIM118
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{path}, row {line + 1}: {error}. JSON must have one object for each case, one a line."
        ) from error
    return _from_columns(path, ((name, [x.get(name) for x in records.values()]) for name in names), list(records))


def _records_in(document: dict, known_columns: Collection[str]) -> list[dict]:
    """A file's only object: a whole table, as pandas writes it in its several layouts, or else one case."""
    fields = list(document.values())
    if document.keys() == {"schema", "data"}:
        return document["data"]
    if document.keys() - {"index"} == {"columns", "data"}:
        rows = [dict(zip(map(str, document["columns"]), row, strict=True)) for row in document["data"]]
        return _indexed(rows, document.get("index", range(len(rows))))
    if len(fields) > 1 and all(isinstance(x, list) and len(x) == len(fields[0]) for x in fields):
        return [dict(zip(document, row, strict=True)) for row in zip(*fields, strict=True)]
    if not fields or not all(isinstance(x, dict) for x in fields):
        return [document]
    outer, inner = list(document), list(dict.fromkeys(itertools.chain(*fields)))
    if 2 * sum(map(len, fields)) <= len(outer) * len(inner):  # they have few keys in common
        return [document]
    is_inner_numbered, known = all(map(str.isdecimal, inner)), set(map(name_key, known_columns))
    if known & set(map(name_key, outer)) or is_inner_numbered:
        by_rows = False
    else:
        by_rows = bool(known & set(map(name_key, inner))) or all(map(str.isdecimal, outer))
    if by_rows:
        return _indexed(fields, outer)
    if len(fields) == 1 and not is_inner_numbered and not known & set(map(name_key, outer)):
        return [document]  # one case's scores by class
    return _indexed([{name: column.get(key) for name, column in document.items()} for key in inner], inner)


def _indexed(records: list[dict], index: Collection) -> list[dict]:
    if list(map(str, index)) == list(map(str, range(len(records)))):
        return records
    return [{"": key} | record for key, record in zip(index, records, strict=True)]


def _from_columns(path: Path, columns: Iterable[tuple[str, list]], rows: Collection[int]) -> Table:
    if not rows:
        raise ValueError(f"{path} has no data.")
    flat = [each for name, values in columns for each in _spread(name, values)]
    cells = [np.array(list(map(as_cell, values)), TEXT) for _, values, _ in flat]
    absent = {i: np.array(marks) for i, (_, _, marks) in enumerate(flat) if any(marks)}
    return Table(path, [name.strip() for name, _, _ in flat], cells, np.array(rows) + 1, absent=absent)


def _spread(name: str, values: list) -> list[tuple[str, list, list[bool]]]:
    """A column of lists or mappings, such as "probs", as the columns probs_0, probs_1 and so on.

    Each comes with marks for the rows that have other entries, but not this one.
    """
    if not any(isinstance(x, list | dict) for x in values):
        return [(name, values, [])]
    parts = [dict(enumerate(x)) if isinstance(x, list) else x if isinstance(x, dict) else {} for x in values]
    keys = dict.fromkeys(key for part in parts for key in part)
    if len(keys) * len(parts) > 10 * (len(parts) + sum(map(len, parts))):
        return [(name, values, [])]  # free-form notes
    return [
        (f"{name}_{key}", [part.get(key) for part in parts], [bool(part) and key not in part for part in parts])
        for key in keys
    ]
