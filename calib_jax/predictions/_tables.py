"""Predictions in a CSV or TSV file."""

from pathlib import Path

import numpy as np

from calib_jax._io.tables import read_table
from calib_jax.predictions._cells import check_scores, distinct_labels, label_indices
from calib_jax.predictions._columns import ColumnFinder
from calib_jax.predictions._types import Hints, Source


def read_delimited(path: Path, hints: Hints, with_labels: bool, labels_elsewhere: np.ndarray | None) -> Source:
    known = hints.classes or (hints.model.score_columns if hints.model else ())
    table = read_table(path, [hints.label_column, *(name for name in known if not name.isdecimal())])
    label = table.find(hints.label_column, *(["labels"] if hints.label_column == "label" else []))
    if label is None and hints.label_column != "label":
        table.require(hints.label_column)
    taken = {position for name in hints.ignore if (position := table.find(name)) is not None}
    cells = labels_elsewhere if label is None else table.columns[label]
    finder = ColumnFinder(
        table, taken | ({label} if label is not None else set()), [] if cells is None else distinct_labels(cells), hints
    )
    positions, class_names = finder.layout()
    for position in positions:
        if table.header.count(table.header[position]) > 1:
            raise ValueError(f"{path} has more than one column named {table.header[position]!r}. Rename or remove one.")
        check_scores(table, position, finder.values(position))
    labels = None
    if label is not None and with_labels:
        labels = label_indices(table.columns[label], class_names, lambda row: table.where(row, label))
    columns: dict[str, np.ndarray] = {}
    for position, name in enumerate(table.header):
        if position not in positions:
            name = name or "index"
            columns[f"{name}_{position + 1}" if name in columns else name] = table.columns[position]
    lines, headers = table.lines, tuple(table.header[i] for i in positions)

    def locate(_: int, row: int, column: int | None) -> str:
        return f"{path}, row {lines[row]}, " + (
            f"columns {headers[0]!r} to {headers[-1]!r}" if column is None else f"column {headers[column]!r}"
        )

    values = np.stack([finder.values(i) for i in positions], axis=-1)[None]
    finder.values.cache_clear()
    return Source(path, values, class_names, headers, labels, columns, locate)
