"""Splitting the lines of a CSV file, or its kin, into cells."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from calib_jax._core.tables import SAMPLE_ROWS, Rows

_DELIMITERS = "\t;|,"  # on a tie the comma loses, because it may be a decimal mark
_BLANK = " \t\xa0\x1a"
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,?\d+([eE][-+]?\d+)?")


def split_lines(path: Path, lines: Iterator[str]) -> Rows:
    start = list(itertools.islice(lines, SAMPLE_ROWS))
    start[:1] = [line.removeprefix("# ") for line in start[:1]]  # as np.savetxt writes a header
    return _rows(path, itertools.chain(start, lines), _delimiter(start))


def _is_spaced(lines: list[str]) -> bool:
    """Whether spaces split every line alike, as R's write.table and np.savetxt do, into cells with no delimiter."""
    try:
        header, *body = csv.reader(filter(None, map(str.strip, lines)), delimiter=" ", skipinitialspace=True)
    except (csv.Error, ValueError):
        return False
    widths = {len(row) for row in body}
    alike = len(widths) == 1 and min(widths) > 1 and min(widths) - len(header) in (0, 1)
    return alike and not set("".join(header)) & set(_DELIMITERS) and not any("%" in row for row in body)


def _delimiter(lines: list[str]) -> str:
    def agreeing_rows(delimiter: str) -> int:
        try:
            widths = [len(row) for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]
        except csv.Error:
            return 0
        return sum(width > 1 for width in widths) + max(Counter(w for w in widths if w > 1).values(), default=0)

    if _is_spaced(lines):
        return " "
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


def _rows(path: Path, lines: Iterator[str], delimiter: str) -> Rows:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            if row and (row[0].strip(_BLANK) or "".join(row).strip(_BLANK)):
                if reader.line_num > line and _swallows_rows(row, delimiter):
                    raise csv.Error("a quoted cell swallows the rows below it")
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, row {line}: {error}. Look for a quotation mark that is not closed.") from error
