"""Predictions, or their labels, in an NPZ or NPY file."""

from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np

from calib_jax._core.formats import check_size
from calib_jax._core.npz import array_bytes, read_npy, read_npz, with_text_unpacked
from calib_jax._core.tables import TEXT, find_name, find_names, listed, name_key
from calib_jax._core.words import option
from calib_jax.predictions._read import names
from calib_jax.predictions._read.cells import binary_names, distinct_labels, with_positive_last, without_labels
from calib_jax.predictions._read.findings import multi_label
from calib_jax.predictions._read.labels import LabelFile, label_column
from calib_jax.predictions._read.predicted import predicted_column, with_predicted_class
from calib_jax.predictions._read.source import Hints, Labels, Source

Arrays = dict[str, np.ndarray]


def is_numpy_file(path: Path) -> bool:
    return path.suffix.lower() in (".npz", ".npy")


def read_scores_arrays(
    path: Path, hints: Hints, label_file: Callable[[Collection[str]], LabelFile] | None, *, with_labels: bool
) -> Source:
    arrays = load_arrays(path, "scores")
    picked = _picked_columns(arrays, (*hints.score_columns, hints.label_column or ""))
    stored = next((_as_text(arrays.pop(name)).ravel().tolist() for name in arrays if name.lower() == "class_names"), ())
    stored = () if picked.keys() & hints.score_columns else stored
    arrays |= picked
    keys = score_arrays(path, arrays, hints)
    values = _as_scores(path, [arrays.pop(key) for key in keys])
    members, rows, width = values.shape
    given = tuple(hints.classes or stored)
    columns = columns_among({name: x for name, x in arrays.items() if name.lower() not in ("logits", "probs")}, rows)
    labels = None
    if label_file is not None:
        labels, extra = label_file([*given, f"{keys[0]}_0"]).joined(path, columns, rows, hints)
        columns = extra | columns
    elif with_labels:
        labels = _labels_among(path, arrays, hints, f"{keys[0]}_0")
        if labels and len(labels.cells) != rows:
            raise ValueError(
                f"{path} has {len(labels.cells)} labels for {rows} rows. Scores must be shaped [N, C] or [K, N, C]."
            )
    labels = labels and without_labels(labels, hints.drop_labels)
    may_be_confidence = width == 1 and predicted_column(columns, labels) is not None
    if given and not may_be_confidence and (len(given) != max(width, 2) or len(set(given)) < len(given)):
        raise ValueError(
            f"{path} has scores for {max(width, 2)} classes, which does not fit the names {listed(given)}."
        )
    class_names = given or tuple(map(str, range(max(width, 2))))
    if not given and hints.model is not None and len(hints.model.class_names) == len(class_names):
        class_names = hints.model.class_names
    elif not given and width == 1 and labels is not None:
        found = distinct_labels(labels.cells)
        class_names = class_names if binary_names(found) else with_positive_last(found, hints.positive)

    def locate(member: int, row: int, column: int | None) -> str:
        place = (f"member {member}, " if members > 1 else "") + f"row {row}"
        return f"{path}, {place}" + ("" if column is None else f", column {column}")

    stem = keys[0].lower().partition("_")[0] if keys[0] in picked else keys[0].lower()
    source = Source(
        path,
        values,
        class_names,
        given if width > 1 else (),
        labels if with_labels else None,
        columns,
        locate,
        origin=f"array {listed(keys)}" if path.suffix.lower() == ".npz" else "the array",
        declared=stem if stem in ("logits", "probs") else None,
        layout="single" if width == 1 else "",  # an array has no column's name to show that by
        side_is_assumed=width == 1 and not given and class_names != ("0", "1"),
        array=keys[0],
    )
    return with_predicted_class(source, hints, keys[0])


def read_labels_arrays(path: Path, hints: Hints, score_names: Collection[str]) -> LabelFile:
    arrays = load_arrays(path, "labels")
    arrays |= _picked_columns(arrays, [hints.label_column or ""])
    first_score = next((name for name in score_names if name.endswith("_0")), "NAME")
    if len(arrays) == 1:
        labels: Labels | None = _labels(path, *next(iter(arrays.items())), first_score)
    else:
        labels = _labels_among(path, arrays, hints, first_score)
    if labels is None:
        raise ValueError(f"{path} has the arrays {listed(arrays)}. Name the labels with {option('label_column')}.")
    others = columns_among({name: x for name, x in arrays.items() if name != labels.name}, len(labels.cells))
    return LabelFile(path, Labels(labels.cells, labels.locate, str(path)), others)


def load_arrays(path: Path, unnamed: str) -> Arrays:
    packed = path.suffix.lower() == ".npz"
    check_size(path, sum(array_bytes(path).values()) if packed else path.stat().st_size)
    return with_text_unpacked(read_npz(path)) if packed else {unnamed: read_npy(path)}


def _picked_columns(arrays: Arrays, wanted: Collection[str]) -> Arrays:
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


def columns_among(arrays: Arrays, rows: int) -> Arrays:
    return {name: _as_text(x) for name, x in arrays.items() if x.shape == (rows,)}


def _is_fractional(x: np.ndarray) -> bool:
    return x.dtype.kind == "f" and x.ndim > 0 and bool((np.nan_to_num(x[:1000], posinf=0, neginf=0) % 1 != 0).any())


def score_arrays(path: Path, arrays: Arrays, hints: Hints) -> list[str]:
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


def _labels_among(path: Path, arrays: Arrays, hints: Hints, first_score: str) -> Labels | None:
    possible = {name: x for name, x in arrays.items() if x.ndim in (1, 2) and not _is_fractional(x)}
    cells = {
        name: _as_text(x.argmax(axis=1) if x.ndim == 2 and x.shape[1] > 1 else x.ravel())
        for name, x in possible.items()
        if x.dtype.kind in "biuf" or x.size == len(x)
    }
    name = label_column(path, cells, hints, required=True)
    if name is None and len(arrays) == 1 and all(key.startswith("arr_") for key in cells):
        name = next(iter(cells), None)  # np.savez(path, scores, labels)
    return None if name is None else _labels(path, name, arrays[name], first_score)


def _labels(path: Path, name: str, labels: np.ndarray, first_score: str) -> Labels:
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)
    if labels.ndim == 2 and np.isin(np.nan_to_num(labels), (-1, 0, 1)).all():
        raise multi_label(path, f"{name!r} gives some cases several findings, or none", first_score, f"{name}_0")
    if labels.ndim != 1:
        raise ValueError(f"{path}: labels must be shaped [N], or [N, C] with a single 1 a row, got {labels.shape}.")
    return Labels(_as_text(labels), lambda row: f"{path}, {name}[{row}]", f"array {name!r}", name)
