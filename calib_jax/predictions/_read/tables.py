"""Predictions, or their labels, in a table."""

import dataclasses
from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np

from calib_jax._core.formats import read_table
from calib_jax._core.tables import Table, as_text, listed, name_key
from calib_jax._core.words import option
from calib_jax.predictions._read import names
from calib_jax.predictions._read.cells import check_scores, distinct_labels, without_labels
from calib_jax.predictions._read.columns import ColumnFinder
from calib_jax.predictions._read.findings import check_one_class_a_case
from calib_jax.predictions._read.labels import LabelFile, label_column, one_hot
from calib_jax.predictions._read.predicted import with_predicted_class
from calib_jax.predictions._read.source import Hints, Labels, Source

LabelReader = Callable[[Collection[str]], LabelFile]  # takes the names in the file of scores


def read_scores_table(
    path: Path, hints: Hints, label_file: LabelReader | None, *, with_labels: bool, allow_missing: bool
) -> Source:
    known = hints.score_columns or hints.classes or (hints.model.score_columns if hints.model else ())
    header_marks = [hints.label_column or "label", *(x for x in known if not x.isdecimal())]
    table = read_table(path, header_marks, hints.sheet, () if with_labels else _certain_scores(hints))
    by_name = columns_by_name(table, hints)
    label = label_column(path, by_name, hints, required=with_labels and label_file is None)
    labels, extra = None if label is None else _labels_in(table, by_name, label), dict[str, np.ndarray]()
    if label_file is not None:
        labels, extra = label_file(table.header).joined(path, by_name, len(table.lines), hints)
    labels = labels and without_labels(labels, hints.drop_labels)
    taken = {table.find(name) for name in hints.ignore} | {None if label is None else list(by_name).index(label)}
    finder = ColumnFinder(table, taken, [] if labels is None else distinct_labels(labels.cells, table.header), hints)
    positions, class_names, are_members, side_is_assumed = finder.layout()
    for position in positions:
        if position in table.absent and len(positions) > 1 and not are_members:
            finder.values(position)[table.absent[position]] = -np.inf
        if table.header.count(table.header[position]) > 1:
            raise ValueError(f"{path} has more than one column named {table.header[position]!r}. Rename or remove one.")
        check_scores(table, position, finder.values(position), allow_missing)
    columns = {
        name: as_text(cells) for position, (name, cells) in enumerate(by_name.items()) if position not in positions
    }
    lines, headers = table.lines, tuple(table.header[i] for i in positions)

    def locate(member: int, row: int, column: int | None) -> str:
        column = member if are_members else column
        return f"{path}, row {lines[row]}, " + (
            f"columns {headers[0]!r} to {headers[-1]!r}" if column is None else f"column {headers[column]!r}"
        )

    values = np.stack([finder.values(i) for i in positions], axis=-1)
    finder.values.cache_clear()
    has_signs = any((np.strings.find(as_text(table.columns[i][:50]), "%") >= 0).any() for i in positions)
    source = Source(
        path,
        values.T[..., None] if are_members else values[None],
        class_names,
        headers,
        labels if with_labels else None,
        columns | {name: cells for name, cells in extra.items() if name not in by_name},
        locate,
        origin=f"column{'s' * (len(headers) > 1)} {listed(headers)}"
        + (f" of sheet {table.sheet!r}" if table.sheet else ""),
        declared="probs" if has_signs else "percent" if all(map(names.PERCENT.search, headers)) else None,
        layout="members" if are_members else "",
        side_is_assumed=side_is_assumed,
        padded=len(positions) > 1 and not are_members and any(i in table.absent for i in positions),
    )
    return with_predicted_class(source, hints)


def _certain_scores(hints: Hints) -> set[str]:
    """A model's own score columns, unless the caller has other plans."""
    if hints.model is None or hints.score_columns or hints.classes:
        return set()
    others = {name_key(name) for name in (*hints.ignore, hints.label_column or "label")}
    return {name for name in hints.model.score_columns if name_key(name) not in others}


def read_labels_table(path: Path, hints: Hints, score_names: Collection[str]) -> LabelFile:
    table = read_table(path, [hints.label_column or "label"], hints.sheet)
    columns = columns_by_name(table, hints)
    hints = dataclasses.replace(hints, score_columns=(), classes=None)
    name = label_column(path, columns, hints, required=True)
    if name is None:
        marked = one_hot(columns, score_names)
        if marked:
            labels = Labels(marked[0], lambda row: f"{path}, row {table.lines[row]}", f"{path}, one-hot")
            return LabelFile(path, labels, {name: cells for name, cells in columns.items() if name not in marked[1]})
        check_one_class_a_case(path, [x for x in score_names if not names.ID.fullmatch(name_key(x))], columns)
        if len(columns) > 1:
            raise ValueError(
                f"{path} has the columns {listed(columns)}. Name the labels with {option('label_column')}."
            )
        name = next(iter(columns))
    labels = dataclasses.replace(_labels_in(table, columns, name), origin=f"column {name!r} of {path}", name=None)
    return LabelFile(path, labels, {other: cells for other, cells in columns.items() if other != name})


def columns_by_name(table: Table, hints: Hints) -> dict[str, np.ndarray]:
    table.find(hints.label_column or "label")  # which refuses two of them
    columns: dict[str, np.ndarray] = {}
    for position, (name, cells) in enumerate(zip(table.header, table.columns, strict=True)):
        name = name or "index"
        while name in columns:
            name = f"{name}_{position + 1}"
        columns[name] = cells
    return columns


def _labels_in(table: Table, columns: dict[str, np.ndarray], name: str) -> Labels:
    path, lines = table.path, table.lines
    return Labels(columns[name], lambda row: f"{path}, row {lines[row]}, column {name!r}", f"column {name!r}", name)
