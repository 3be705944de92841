"""Writing a table whose text stays text in a spreadsheet."""

import io
import itertools
import re
from typing import BinaryIO

import numpy as np

from calib_jax._core.tables import TEXT

_ROWS_AT_ONCE = 2000
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_WORTH_A_LOOK = re.compile(r'["\r\n\t,]|\0[\s=+\-@]')  # in cells that each follow a \0
_PLAIN_NUMBER = re.compile(r"\s*[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?\s*")


def _as_cells(texts: list[str], delimiter: str) -> list[str]:
    """Texts that a spreadsheet will neither run as formulas nor split."""
    needs_quotes = re.compile(f'["\r\n{delimiter}]').search

    def cell(text: str) -> str:
        if _FORMULA.match(text) and not _PLAIN_NUMBER.fullmatch(text):
            text = f"'{text}"
        return '"' + text.replace('"', '""') + '"' if needs_quotes(text) else text

    if not _WORTH_A_LOOK.search("\0".join(["", *texts])):
        return texts
    cells = {text: cell(text) for text in set(texts)}
    return [cells[text] for text in texts]


def write_table(file: BinaryIO, columns: dict[str, np.ndarray], delimiter: str) -> None:
    texts = itertools.chain(columns, *(cells for cells in columns.values() if cells.dtype == TEXT))
    # Excel needs a byte-order mark to read anything beyond ASCII.
    encoding = "utf-8" if all(map(str.isascii, texts)) else "utf-8-sig"
    stream = io.TextIOWrapper(file, encoding, newline="")
    stream.write(delimiter.join(_as_cells(list(columns), delimiter)) + "\r\n")
    # One format for a whole row is twice as fast as the csv module on formatted numbers.
    columns = {name: _blank_where_unknown(cells) for name, cells in columns.items()}
    row = delimiter.join("%.8g" if cells.dtype.kind == "f" else "%s" for cells in columns.values()) + "\r\n"
    for start in range(0, max(map(len, columns.values())), _ROWS_AT_ONCE):
        chunk = (cells[start : start + _ROWS_AT_ONCE] for cells in columns.values())
        parts = [part.tolist() if part.dtype.kind in "biuf" else _as_cells(part.tolist(), delimiter) for part in chunk]
        stream.write("".join(map(row.__mod__, zip(*parts, strict=True))))
    stream.detach()


def _blank_where_unknown(cells: np.ndarray) -> np.ndarray:
    if cells.dtype.kind != "f" or not np.isnan(cells).any():
        return cells
    return np.where(np.isnan(cells), "", np.strings.mod("%.8g", cells))
