"""From a table or a NumPy file to a `Source`: finding its scores, and its labels there or in a file of their own."""

import dataclasses
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from calib_jax._core.formats import read_table
from calib_jax._core.npz import read_arrays
from calib_jax._core.tables import TEXT, Table, as_text, check_extent, find_name, find_names, finder, listed, name_key
from calib_jax._core.words import numbered, option
from calib_jax.predictions._read import names
from calib_jax.predictions._read.cells import (
    binary_names,
    check_scores,
    distinct_labels,
    indices_by_name,
    is_fractional,
    numbers,
    with_positive_last,
    without_labels,
)
from calib_jax.predictions._read.columns import ColumnFinder
from calib_jax.predictions._read.doubts import check_one_class_a_case, multi_label
from calib_jax.predictions._read.rows import Rows, joined_labels
from calib_jax.predictions._read.single import predicted_column, with_predicted_class
from calib_jax.predictions._read.source import Columns, Hints, Labels, Source


def is_numpy_file(path: Path) -> bool:
    return path.suffix.lower() in (".npz", ".npy")


def opened(path: Path, hints: Hints, holds: str) -> Table:
    """Open a file that `holds` "scores" or "labels". A NumPy file's arrays with a value for each row are columns."""
    if not is_numpy_file(path):
        own = hints.model.score_columns if hints.model else ()
        scores = (hints.score_columns or hints.classes or own) if holds == "scores" else ()
        marks = [hints.label_column or "label", *(name for name in scores if not name.isdecimal())]
        are_certain = scores is own and not hints.with_labels  # a column of floats takes a fifth of the memory
        others = {name_key(name) for name in (*hints.ignore, marks[0])}
        return read_table(path, marks, hints.sheet, [x for x in own if are_certain and name_key(x) not in others])
    arrays = read_arrays(path, holds)
    picked = _picked_columns(arrays, (*hints.score_columns * (holds == "scores"), hints.label_column or ""))
    arrays |= picked
    keys = score_arrays(path, arrays, hints) if holds == "scores" else []
    shape = arrays[keys[0]].shape if keys else max((x.shape[:1] for x in arrays.values()), default=())
    rows = shape[len(shape) == 3] if shape else 0
    stored = _class_names_in(arrays, rows, hints)
    cells = {name: x for name, x in arrays.items() if x.shape in ((rows,), (rows, 1)) and name not in keys}
    cells = {name: x for name, x in cells.items() if name.lower() not in ("logits", "probs")}
    check_extent(path, rows, len(cells))
    return Table(
        path,
        {name: _as_text(x.ravel()) for name, x in cells.items()},
        np.arange(rows),
        arrays={name: x for name, x in arrays.items() if name not in cells},
        class_names=() if picked.keys() & hints.score_columns else stored,
    )


def _class_names_in(arrays: Columns, rows: int, hints: Hints) -> tuple[str, ...]:
    """Take them out of `arrays`. An array "classes" or "names" may also be a column, and says less."""
    known = hints.model.class_names if hints.model else ()
    for name, x in sorted(arrays.items()):
        may_be = name.lower() in ("classes", "names") and x.ndim == 1 and len(x) != rows
        if name.lower() == "class_names" or (may_be and known != numbered(len(x))):
            return tuple(_as_text(arrays.pop(name)).ravel().tolist())
    return ()


def _picked_columns(arrays: Columns, wanted: Collection[str]) -> Columns:
    """A name such as "logits_3" stands for a column of an array [N, L], counted from 0."""
    picked = {}
    for name in wanted:
        stem, _, column = name.rpartition("_")
        is_column = stem in arrays and arrays[stem].ndim == 2 and column.isdecimal()
        if name not in arrays and is_column and int(column) < arrays[stem].shape[1]:
            picked[name] = arrays[stem][:, int(column)]
    return picked


def _as_text(array: np.ndarray) -> np.ndarray:
    if array.dtype == TEXT:
        return array
    return (np.strings.decode(array, errors="replace") if array.dtype.kind == "S" else array.astype(str)).astype(TEXT)


def _is_fractional(x: np.ndarray) -> bool:
    return x.dtype.kind == "f" and x.ndim > 0 and bool((np.nan_to_num(x[:1000], posinf=0, neginf=0) % 1 != 0).any())


def score_arrays(path: Path, arrays: Columns, hints: Hints) -> list[str]:
    known = list(arrays)
    if hints.score_columns and (path.suffix.lower() == ".npz" or len(known) > 1):
        positions = find_names(hints.score_columns, known)
        if len(positions) < len(hints.score_columns):
            raise ValueError(f"{path} lacks some of {listed(hints.score_columns)}. It has: {listed(known)}.")
        return [known[i] for i in positions]
    wanted = hints.scores or (hints.model.scores if hints.model else "logits")
    for kind in (wanted, "logits", "probs", "scores"):
        found = [name for name in known if name.lower() == kind]
        if found:
            return found[:1]
    found = [name for name in known if _is_fractional(arrays[name]) and find_name(name, hints.ignore) is None]
    named = [name for name in found if any(x.fullmatch(name_key(name)) for x in (names.ANY_SCORE, names.CONFIDENCE))]
    if len(named or found) != 1:
        raise ValueError(
            f"{path} has no array 'logits' or 'probs'. Name one of {listed(known)} with {option('score_column')}."
        )
    return named or found


def _as_scores(path: Path, parts: list[np.ndarray]) -> np.ndarray:
    """[K, N, C]. Several arrays are members."""
    for values in parts:
        if (
            values.dtype.kind not in "fiu"
            or not 1 <= values.ndim <= 3
            or values.size == 0
            or values.shape != parts[0].shape
        ):
            raise ValueError(
                f"{path} must hold numbers of one shape, [N], [N, C] or [K, N, C], got {values.dtype} {values.shape}."
            )
    shape = {1: (1, -1, 1), 2: (1, *parts[0].shape)}.get(parts[0].ndim, parts[0].shape)
    return np.concatenate([x.reshape(shape) for x in parts], dtype=float)


def source_of(path: Path, label_file: Table | None, hints: Hints) -> Source:
    """Read one file of scores with a class a case."""
    table = opened(path, hints, "scores")
    keys = score_arrays(path, table.arrays, hints) if table.arrays else []
    score_names = [*(hints.classes or table.class_names), f"{keys[0]}_0"] if keys else list(table.columns)
    is_required = hints.with_labels and label_file is None
    labels = _labels_in(table, hints, score_names, keys, required=is_required) if is_required or not keys else None
    taken, extra = [*hints.ignore, labels.name if labels else None], Columns()
    if label_file is not None:
        labels, extra = with_labels_of(label_file, *_labels_of_file(label_file, hints, score_names), table, hints)
    labels = labels and without_labels(labels, hints.drop_labels)
    if keys:
        source = _in_arrays(table, keys, labels, hints)
    else:
        found = distinct_labels(labels.cells, table.columns) if labels else []
        source = _in_columns(table, ColumnFinder(table, taken, found, hints), hints)
    if labels and label_file and sorted(label_file.class_names) == sorted(source.class_names):
        labels = _by_name(labels, label_file.class_names, source.class_names)
    columns = source.columns | {name: cells for name, cells in extra.items() if name not in table.columns}
    source = dataclasses.replace(source, labels=labels if hints.with_labels else None, columns=columns)
    return with_predicted_class(source, hints, source.array)


def with_labels_of(
    file: Table, labels: Labels, used: Collection[str], table: Table, hints: Hints
) -> tuple[Labels, Columns]:
    """Join `labels`, which come from the columns `used` of `file`, and its other columns to the rows of `table`."""
    others = {name: as_text(cells) for name, cells in file.columns.items() if name not in used}
    theirs, ours = Rows(file.path, others, len(labels.cells)), Rows(table.path, table.columns, len(table.lines))
    return joined_labels(labels, theirs, ours, hints)


def _by_name(labels: Labels, own: tuple[str, ...], class_names: tuple[str, ...]) -> Labels:
    """Labels that are positions among their file's `own` names, where the scores have those in another order."""
    if own == class_names or find_names(distinct_labels(labels.cells), own):
        return labels
    found = indices_by_name(labels.cells, numbered(len(own)))
    return dataclasses.replace(labels, cells=np.where(found < 0, labels.cells, np.array(own, TEXT)[found]))


def _in_columns(table: Table, finder: ColumnFinder, hints: Hints) -> Source:
    positions, class_names, are_members, side_is_assumed = finder.layout()
    scores = {finder.header[i]: finder.values(i) for i in positions}
    finder.values.cache_clear()
    padded = [name for name in scores if name in table.absent and len(scores) > 1 and not are_members]
    for name in padded:
        scores[name][table.absent[name]] = -np.inf
    source = source_from_columns(table, scores, hints)
    if are_members:
        by_class = source.locate
        values, locate = source.values.transpose(2, 1, 0), lambda member, row, _: by_class(0, row, member)
        source = dataclasses.replace(source, values=values, locate=locate, layout="members")
    return dataclasses.replace(source, class_names=class_names, side_is_assumed=side_is_assumed, padded=bool(padded))


def source_from_columns(table: Table, scores: Columns, hints: Hints) -> Source:
    """`scores` are columns of the table as numbers. Their classes and labels are left open."""
    for name, values in scores.items():
        check_scores(table, name, values, hints.drop_missing)
    path, lines, headers = table.path, table.lines, tuple(scores)
    sample = "".join(cell for name in headers for cell in as_text(table.columns[name][:50]).tolist())

    def locate(member: int, row: int, column: int | None) -> str:
        which = f"columns {headers[0]!r} to {headers[-1]!r}" if column is None else f"column {headers[column]!r}"
        return f"{path}, row {lines[row]}, {which}"

    return Source(
        path,
        np.stack(list(scores.values()), axis=-1)[None],
        (),
        headers,
        None,
        {name: as_text(cells) for name, cells in table.columns.items() if name not in scores},
        locate,
        origin=f"column{'s' * (len(headers) > 1)} {listed(headers)}" + f" of sheet {table.sheet!r}" * bool(table.sheet),
        declared="probs" if "%" in sample else "percent" if all(map(names.PERCENT.search, headers)) else None,
        decimal_commas="," in sample,
    )


def source_from_arrays(table: Table, keys: Sequence[str], hints: Hints) -> Source:
    """Name the columns of the arrays `keys`. Names that the file stores are put in the order of `hints.classes`."""
    path, values = table.path, _as_scores(table.path, [table.arrays[key] for key in keys])
    members, _, width = values.shape
    order = find_names(hints.classes or (), table.class_names)
    if not len(set(order)) == len(table.class_names) == width:
        order = list(range(width))

    def locate(member: int, row: int, column: int | None) -> str:
        place = (f"member {member}, " if members > 1 else "") + f"row {row}"
        return f"{path}, {place}" + ("" if column is None else f", column {order[column]}")

    stem = re.sub(r"_\d+$", "", keys[0].lower())
    return Source(
        path,
        values if order == sorted(order) else values[..., order],
        hints.classes or table.class_names,
        (),
        None,
        table.columns,
        locate,
        origin=f"array {listed(keys)}" if path.suffix.lower() == ".npz" else "the array",
        declared=stem if stem in ("logits", "probs") else None,
        array=keys[0],
    )


def _in_arrays(table: Table, keys: Sequence[str], labels: Labels | None, hints: Hints) -> Source:
    source = source_from_arrays(table, keys, hints)
    given, width = source.class_names, source.values.shape[-1]
    count, may_be_confidence = max(width, 2), width == 1 and predicted_column(table.columns, labels) is not None
    if given and not may_be_confidence and not len(set(given)) == len(given) == count:
        raise ValueError(f"{table.path} has scores for {count} classes, which does not fit the names {listed(given)}.")
    class_names = given or numbered(count)
    if not given and hints.model is not None and len(hints.model.class_names) == count:
        class_names = hints.model.class_names
    elif not given and width == 1 and labels is not None:
        found = distinct_labels(labels.cells)
        class_names = class_names if binary_names(found) else with_positive_last(found, hints.positive)
    return dataclasses.replace(
        source,
        class_names=class_names,
        score_columns=given if width > 1 else (),
        layout="single" if width == 1 else "",  # an array has no column's name to show that by
        side_is_assumed=width == 1 and not given and class_names != ("0", "1"),
    )


def _labels_in(
    table: Table, hints: Hints, score_names: Sequence[str], scores: Collection[str] = (), *, required: bool
) -> Labels | None:
    """The labels among a file's columns and arrays. `required` is False where they lie elsewhere or are not used."""
    table.find(hints.label_column or "label")  # which refuses two of them
    arrays = {name: x for name, x in table.arrays.items() if name not in scores}
    possible = table.columns | {
        name: _as_text(x.argmax(axis=1) if x.ndim == 2 else x)
        for name, x in arrays.items()
        if (x.ndim == 1 or (x.ndim == 2 and x.size and x.dtype.kind in "biuf")) and not _is_fractional(x)
    }
    name = _label_column(table.path, possible, hints, required)
    if name is None and len(table.columns) + len(arrays) == 1:  # np.savez(path, scores, labels)
        name = next((key for key, x in possible.items() if key.startswith("arr_") and not is_fractional(x)), None)
    return None if name is None else _labels_called(table, name, score_names)


def _labels_called(table: Table, name: str, score_names: Sequence[str]) -> Labels:
    path, lines = table.path, table.lines
    if not is_numpy_file(path):
        cells = as_text(table.columns[name])
        return Labels(cells, lambda row: f"{path}, row {lines[row]}, column {name!r}", f"column {name!r}", name)
    labels = (table.columns | table.arrays)[name]
    if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)
    if labels.ndim == 2 and np.isin(np.nan_to_num(labels), (-1, 0, 1)).all():
        score = next((name for name in score_names if name.endswith("_0")), "NAME")
        raise multi_label(path, f"{name!r} gives some cases several findings, or none", score, f"{name}_0")
    if labels.shape != lines.shape:
        raise ValueError(
            f"{path} has labels of shape {labels.shape} for {len(lines)} rows. Labels must be shaped [N], "
            "or [N, C] with a single 1 a row, and scores [N, C] or [K, N, C]."
        )
    return Labels(_as_text(labels), lambda row: f"{path}, {name}[{row}]", f"array {name!r}", name)


def _labels_of_file(file: Table, hints: Hints, score_names: Sequence[str]) -> tuple[Labels, Collection[str]]:
    """The labels in a file of their own, and the columns that they come from."""
    known, hints = [*file.columns, *file.arrays], dataclasses.replace(hints, score_columns=(), classes=None)
    labels = _labels_in(file, hints, score_names, required=len(known) > 1 or not is_numpy_file(file.path))
    if labels is None:
        marked = _one_hot(file.columns, score_names)
        if marked:
            return Labels(
                marked[0], lambda row: f"{file.path}, row {file.lines[row]}", f"{file.path}, one-hot"
            ), marked[1]
        check_one_class_a_case(file.path, [x for x in score_names if not names.ID.fullmatch(name_key(x))], file.columns)
        if len(known) != 1:
            raise ValueError(f"{file.path} has {listed(known)}. Name the labels with {option('label_column')}.")
        labels = _labels_called(file, known[0], score_names)
    return dataclasses.replace(labels, origin=f"{labels.origin} of {file.path}", name=None), [labels.name or ""]


def _label_column(path: Path, columns: Columns, hints: Hints, required: bool) -> str | None:
    keys = {name: name_key(name) for name in columns}
    if hints.label_column is not None:
        position = find_name(hints.label_column, list(columns))
        if position is not None:
            return list(columns)[position]
        if hints.label_column != "label":
            if required:
                raise ValueError(f"{path} has no column {hints.label_column!r}. It has: {listed(columns)}.")
            return None
    plain = next((name for wanted in ("label", "labels") for name in columns if keys[name] == wanted), None)
    if not required:
        return plain
    taken = {name_key(name) for name in (*hints.ignore, *hints.score_columns, *(hints.classes or ()))}

    def called(pattern: re.Pattern) -> list[str]:
        found = [name for name in columns if pattern.fullmatch(keys[name]) and keys[name] not in taken]
        return [name for name in found if not is_fractional(columns[name])]

    if plain is not None:
        known = set(distinct_labels(as_text(columns[plain])))
        rivals = [name for name in called(names.TRUTH) if known & set(distinct_labels(columns[name]))]
        found = [plain, *(name for name in rivals if not _same_labels(columns[name], columns[plain]))]
    else:
        found = called(names.TRUTH) or called(names.MAYBE_TRUTH)
    if len(found) > 1 and not all(_same_labels(columns[name], columns[found[0]]) for name in found):
        raise ValueError(
            f"{path}: any of {listed(found)} could hold the true labels, and they differ; 'label' is often a model's "
            f"prediction. Name the true ones with {option('label_column')}."
        )
    return next(iter(found), None)


def _same_labels(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether they divide the rows alike, as a class's number and its name do, and are not one another's reverse."""
    pairs = set(zip(a.tolist(), b.tolist(), strict=True))
    alike = len(pairs) == len({x for x, _ in pairs}) == len({y for _, y in pairs})
    shared = set(distinct_labels(as_text(a))) & set(distinct_labels(b))
    return alike and all(len(distinct_labels(np.array(pair))) <= 1 or not shared for pair in pairs)


def _one_hot(columns: Columns, score_names: Collection[str]) -> tuple[np.ndarray, list[str]] | None:
    """The name of each row's class, and the columns that it came from, if some have a single 1 in every row."""
    marks = {
        name: numbers(np.strings.replace(np.strings.replace(np.strings.lower(x), "true", "1"), "false", "0"))
        for name, x in columns.items()
        if x.dtype == TEXT
    }
    binary = [name for name, x in marks.items() if np.isin(x, (0, 1)).all()]
    find = finder({spelling for name in score_names for spelling in (name, names.split_name(name)[1])})
    for chosen in ([name for name in binary if find(name) is not None], binary):
        table = np.transpose([marks[name] for name in chosen])
        if len(chosen) > 1 and (table.sum(axis=1) == 1).all():
            stems = [re.sub(r"(?i)^(label|true|target|y|is|class)s?_", "", name) for name in chosen]
            classes = chosen if find(chosen[0]) is not None or len(set(stems)) < len(stems) else stems
            return np.array(classes, TEXT)[table.argmax(axis=1)], chosen
    return None
