"""Reading a table from text, a workbook, Parquet or JSON, gzipped or not, and writing one as text."""

import csv
import dataclasses
import gzip
import io
import itertools
import json
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from calib_jax._core import tables
from calib_jax._core.atomic import PathLike
from calib_jax._core.tables import TEXT, Rows, Table, as_cell, check_extent, check_limit, from_rows, listed, name_key
from calib_jax._core.words import option

MAX_BYTES = 2**30
MAX_JSON_VALUES, MAX_SHEET_CELLS, MAX_WORKBOOK_BYTES = 20_000_000, 10_000_000, 2**29
_LINES = {".jsonl", ".ndjson"}
_DELIMITERS, _BLANK = ",;\t|", " \t\xa0\x1a"
_ONE_NUMBER = re.compile(r"\s*[-+]?\d*[.,]?\d*([eE][-+]?\d+)? ?%?\s*")
_FRACTION = re.compile(r"\s*-?\d*[.,]\d+([eE][-+]?\d+|%)?\s*")
_FILLED_CELL = re.compile(rb"""<(?:\w+:)?c\s[^>]*?\br=["']([A-Z]+)(\d+)["'][^>]*(?<!/)>(?!</)""")
_FORMULA = re.compile(r"(?![+-](\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?\s*\Z)[=+\-@]")  # but not a plain number


def read_table(
    path: PathLike, known_columns: Collection[str] = (), sheet: str | None = None, number_columns: Collection[str] = ()
) -> Table:
    """`known_columns` mark the header when a title stands above it. `number_columns` are kept as floats."""
    path = Path(path)
    check_limit(path, path.stat().st_size, MAX_BYTES, "bytes")
    with path.open("rb") as opened:
        file: Any = opened if opened.seekable() else io.BytesIO(opened.read(MAX_BYTES + 1))
        file = gzip.GzipFile(fileobj=file) if _start(file).startswith(b"\x1f\x8b") else file
        counts, start = _survey(path, file), _start(file)
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            return _workbook(path, file, known_columns, sheet)
        if start.startswith(b"PAR1"):
            return _parquet(path, file)
        if start.startswith((b"\x80\x04", b"\x80\x05")):
            raise ValueError(f"{path} is a pickle, which is never opened. Save the table as CSV.")
        if re.match(rb'[^!-~]*(\[[^!-~]*)?{[^!-~]*"', start) or {".json", *_LINES} & set(path.suffixes):
            check_limit(path, counts[","] + counts["\n"], MAX_JSON_VALUES, "values in JSON")
            return _json(path, _lines(path, file), known_columns)
        rows = max(counts["\n"], counts["\r"], 2) - 1
        check_extent(path, rows, max(counts[mark] for mark in _DELIMITERS) // (rows + 1) or counts[" "] // (rows + 1))
        return from_rows(path, _split(path, _lines(path, file)), rows, known_columns, set(number_columns))


def _start(file: IO[bytes]) -> bytes:
    file.seek(0)
    start = file.read(64)
    file.seek(0)
    return start


def _survey(path: Path, file: IO[bytes]) -> Counter[str]:
    """Count the line ends and separators, so that a file beyond the limits is refused before it is in memory."""
    counts: Counter[str] = Counter()
    try:
        while block := file.read(2**22):
            check_limit(path, file.tell(), MAX_BYTES, "bytes")
            codes = np.frombuffer(block, np.uint8)
            counts.update({mark: int(np.count_nonzero(codes == ord(mark))) for mark in f"\n\r {_DELIMITERS}"})
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is cut off or damaged ({error}). Copy it again.") from error
    if not file.tell():
        raise ValueError(f"{path} has no data: it is empty.")
    return counts


def _lines(path: Path, file: IO[bytes]) -> Iterator[str]:
    from bs4.dammit import UnicodeDammit

    encoding = UnicodeDammit(file.read(), user_encodings=["utf-8", "windows-1252"]).original_encoding
    file.seek(0)
    with io.TextIOWrapper(file, encoding, errors="replace", newline="") as lines:
        first = next(lines, "").removeprefix("\ufeff")
        if "\0" in first:
            raise ValueError(f"{path} is binary, or UTF-16 without a byte-order mark. Save it as CSV in UTF-8.")
        yield first
        yield from lines


def _delimiter(lines: list[str]) -> str:
    from clevercsv import Detector

    lines = [line.rstrip("\r\n").replace("\0", "") for line in lines if line.strip()] or [" "]
    if not set(lines[0]) & set(_DELIMITERS) and all(map(_ONE_NUMBER.fullmatch, lines[1:])):  # such as 0,5 or 5 %
        return ";"
    # Only a mark that the header has can be the separator, and a header seldom has a fraction.
    headers = "".join(line for line in lines if not re.search(r"\d\.\d|\b0,\d|\d,\d\d", line)) + lines[0]
    is_spaced = len({len(re.findall(r'(?:"[^"]*")+|\S+', line)) for line in lines[1:]}) == 1
    marks = [mark for mark in _DELIMITERS if mark in headers] or list(" " if is_spaced else _DELIMITERS)
    marks += " " * (is_spaced and not set(lines[0]) & {*marks, *_DELIMITERS})
    sample = "\n".join(lines[: max(50_000 // (len(lines[0]) + 1), 3)])[:1_000_000]
    dialect = Detector().detect(sample, delimiters=marks)
    return (dialect and dialect.delimiter) or marks[0]


def _split(path: Path, lines: Iterator[str]) -> Rows:
    start = list(itertools.islice(lines, 200))
    start[0] = start[0].removeprefix("# ")  # as np.savetxt writes a header
    delimiter, line = _delimiter(start), 1
    reader = csv.reader(itertools.chain(start, lines), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if row and (row[0].strip(_BLANK) or "".join(row).strip(_BLANK)):
                if reader.line_num > line and _swallows_rows(row, delimiter):
                    raise csv.Error("a quoted cell swallows the rows below it")
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, row {line}: {error}. Look for a quotation mark that is not closed.") from error


def _swallows_rows(row: list[str], delimiter: str) -> bool:
    """Whether a cell holds whole lines of the table, as after a stray quotation mark."""
    return any("\n" in cell and cell.count(delimiter) >= (len(row) - 1) * cell.count("\n") for cell in row)


def _workbook(path: Path, file: Any, known_columns: Collection[str], wanted: str | None) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        if _start(file).startswith(b"PK"):
            _check_sheets(path, zipfile.ZipFile(file))
        file.seek(0)
        book = CalamineWorkbook.from_filelike(file)
        sheets = {
            name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
            for name in book.sheet_names
        }
    except (CalamineError, zipfile.BadZipFile, zlib.error) as error:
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
    sheet = sheets[choices[0]]
    cells = ((line, list(map(as_cell, row))) for line, row in enumerate(sheet, 1) if row.count("") < len(row))
    rows = ((line, row) for line, row in cells if "".join(row).strip())
    return dataclasses.replace(from_rows(path, rows, len(sheet), known_columns), sheet=choices[0])


def _check_sheets(path: Path, archive: zipfile.ZipFile) -> None:
    """A sheet is loaded as a rectangle up to its farthest cell, however empty that is."""
    check_limit(path, sum(entry.file_size for entry in archive.infolist()), MAX_WORKBOOK_BYTES, "bytes")
    areas = {}
    for entry in (name for name in archive.namelist() if name.endswith(".xml")):
        last_row, last, tail = 0, b"", b""
        with archive.open(entry) as file:
            while block := file.read(2**22):
                found, tail = _FILLED_CELL.findall(tail + block), block[-200:]
                last = max({last, *(column for column, _ in found)}, key=lambda column: (len(column), column))
                last_row = max([last_row, *(int(row) for _, row in found)])
                areas[entry] = last_row * sum((letter - 64) * 26**i for i, letter in enumerate(last[::-1]))
                if sum(areas.values()) > MAX_SHEET_CELLS:
                    raise ValueError(
                        f"{path} reaches to cell {last.decode()}{last_row}, beyond the limit of {MAX_SHEET_CELLS:,} "
                        "cells in a workbook. Delete any stray cell far from the table, or save the sheet as CSV."
                    )


def _holds_numbers(rows: list[list]) -> bool:
    """A sheet of notes holds none. One number as text may be a version."""
    as_text = (x for row in rows for x in row if isinstance(x, str) and _FRACTION.fullmatch(x))
    return any(isinstance(x, float) for row in rows for x in row) or len(list(itertools.islice(as_text, 2))) == 2


def _parquet(path: Path, file: Any) -> Table:
    import pandas as pd

    try:
        import pyarrow.parquet
    except ImportError as error:
        raise ValueError(f"{path} is a Parquet file. To read those, pip install 'calib_jax[parquet]'.") from error
    try:
        _check_parquet(path, pyarrow.parquet.ParquetFile(file))
        frame = pd.read_parquet(file, dtype_backend="pyarrow")
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is a damaged Parquet file ({error}). Save or copy it again.") from error
    if frame.index.names != [None] or not frame.index.equals(pd.RangeIndex(len(frame))):
        levels = [(name or "", frame.index.get_level_values(i)) for i, name in enumerate(frame.index.names)]
    else:
        levels = []
    named = (*(level for level in levels if level[0] not in frame.columns), *frame.items())
    return _from_columns(path, ((str(name), _values(pyarrow.array(x))) for name, x in named), range(len(frame)))


def _check_parquet(path: Path, file: Any) -> None:
    about = file.metadata
    check_extent(path, about.num_rows, about.num_columns)
    chunks = (about.row_group(g).column(c) for g in range(about.num_row_groups) for c in range(about.num_columns))
    check_limit(path, sum(chunk.num_values for chunk in chunks), tables.MAX_CELLS, "cells")  # a list holds many
    for size in itertools.accumulate(batch.nbytes for batch in file.iter_batches(1024)):  # repeated text is stored once
        check_limit(path, size, MAX_BYTES, "bytes")


def _values(column: Any) -> list:
    try:
        return column.to_pylist()
    except (OverflowError, ValueError):  # a date beyond Python's years
        return column.cast("string").to_pylist()


def _json(path: Path, lines: Iterator[str], known_columns: Collection[str]) -> Table:
    first = next(lines)
    lines = itertools.chain([first], lines)
    is_whole = first.lstrip().startswith("[") or first.strip() == "{"
    records: dict[int, dict] = {}
    names: dict[str, Any] = {}
    line = values = 0
    try:
        for line, text in enumerate(["".join(lines)] if is_whole else lines):
            parsed = json.loads(text) if text.strip() else []
            for row, record in enumerate(parsed if isinstance(parsed, list) and (is_whole or not parsed) else [parsed]):
                records[line + row], values = record, values + len(record.keys())
                names |= record
                if len(names) * len(records) > 10 * values + 10**6:
                    raise ValueError("the objects have so few keys in common that 9 in 10 cells would be empty")
        if len(records) == 1 and not _LINES & set(path.suffixes):
            records = dict(enumerate(_records_in(next(iter(records.values())), known_columns)))
            names = dict.fromkeys(name for record in records.values() for name in record.keys())  # noqa: SIM118
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{path}, row {line + 1}: {error}. JSON must have one object for each case, one a line, with the same keys."
        ) from error
    check_extent(path, len(records), len(names))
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
    names, cells, absent = list[str](), [], []
    for name, values, marks in (each for column in columns for each in _spread(*column)):
        check_extent(path, len(rows), len(names) + 1)
        is_fractional = set(map(type, values)) <= {float, type(None)} and any(x and x % 1 > 0 for x in values)
        names.append(name.strip())
        cells.append(np.array(values, float) if is_fractional else np.array(list(map(as_cell, values)), TEXT))
        absent.append(np.array(marks) if any(marks) else None)
    if not rows or not names:
        raise ValueError(f"{path} has no data.")
    table = Table.of(path, names, cells, np.array(rows) + 1)
    ended = {name: marks for name, marks in zip(table.columns, absent, strict=True) if marks is not None}
    return dataclasses.replace(table, absent=ended)


def _spread(name: str, values: list) -> Iterator[tuple[str, list, list[bool]]]:
    """A column of lists or mappings, such as "probs", as the columns probs_0, probs_1 and so on.

    Each comes with marks for the rows that have other entries, but not this one.
    """
    parts = [x if isinstance(x, list | dict) else () for x in values] if {list, dict} & set(map(type, values)) else []
    held = [part.keys() if isinstance(part, dict) else range(len(part)) for part in parts]
    keys = dict.fromkeys(itertools.chain.from_iterable(held))
    if not parts or len(keys) * len(parts) > 10 * (len(parts) + sum(map(len, parts))):  # the latter are free-form notes
        yield name, values, []
        return
    for key in keys:
        has = [key in own for own in held]
        entries = [part[key] if is_there else None for part, is_there in zip(parts, has, strict=True)]
        yield f"{name}_{key}", entries, [bool(part) and not is_there for part, is_there in zip(parts, has, strict=True)]


def write_table(file: IO[bytes], columns: dict[str, np.ndarray], delimiter: str) -> None:
    """Write CSV whose text a spreadsheet will not run as a formula."""
    import pandas as pd

    def as_text(text: str) -> str:
        return f"'{text}" if text.startswith(("\t", "\r")) or _FORMULA.match(text.lstrip()) else text

    texts = {name: tables.by_text(as_text, x, object) for name, x in columns.items() if x.dtype.kind not in "biuf"}
    # Excel needs a byte-order mark to read anything beyond ASCII.
    encoding = "utf-8" if all(map(str.isascii, itertools.chain(columns, *texts.values()))) else "utf-8-sig"
    options = {"index": False, "float_format": "%.8g", "lineterminator": "\r\n", "encoding": encoding}
    pd.DataFrame(columns | texts, copy=False).to_csv(file, sep=delimiter, header=list(map(as_text, columns)), **options)
