"""Predictions in an NPZ or NPY file."""

from pathlib import Path

import numpy as np

from calib_jax._io.npz import array_bytes, read_npy, read_npz
from calib_jax._io.tables import MAX_BYTES, TEXT, listed, read_table
from calib_jax.predictions._cells import label_indices
from calib_jax.predictions._types import Hints, Source


def is_numpy_file(path: Path) -> bool:
    return path.suffix.lower() in (".npz", ".npy")


def as_text(array: np.ndarray) -> np.ndarray:
    return (np.strings.decode(array, errors="replace") if array.dtype.kind == "S" else array.astype(str)).astype(TEXT)


def read_arrays(path: Path, hints: Hints, with_labels: bool) -> Source:
    arrays = _load(path)
    keys = {name.lower(): name for name in arrays}
    wanted = hints.scores or (hints.model.scores if hints.model else "logits")
    kind = next((kind for kind in (wanted, "logits", "probs", "scores") if kind in keys), None)
    if kind is None:
        raise ValueError(f"{path} must hold an array 'logits' or 'probs', but has: {listed(arrays)}.")
    values = arrays.pop(keys[kind])
    if values.dtype.kind not in "fiu" or not 1 <= values.ndim <= 3 or values.size == 0:
        raise ValueError(
            f"{path} must hold numbers shaped [N], [N, C] or [K, N, C], got {values.dtype} {values.shape}."
        )
    values = np.asarray(values, float).reshape({1: (1, -1, 1), 2: (1, *values.shape)}.get(values.ndim, values.shape))
    members, rows, width = values.shape
    stored_names = as_text(arrays.pop(keys["class_names"])).ravel().tolist() if "class_names" in keys else None
    names = tuple(hints.classes or stored_names or ())
    if names and (len(names) != max(width, 2) or len(set(names)) < len(names)):
        raise ValueError(
            f"{path} has scores for {max(width, 2)} classes, which does not fit the names {listed(names)}."
        )
    class_names = names or tuple(map(str, range(max(width, 2))))
    if not names and hints.model is not None and len(hints.model.class_names) == len(class_names):
        class_names = hints.model.class_names
    labels = None
    label_key = next((keys[name] for name in (hints.label_column.lower(), "labels") if name in keys), None)
    if label_key is not None and with_labels:
        cells = _label_cells(arrays[label_key], path)
        if len(cells) != rows:
            raise ValueError(
                f"{path} has {len(cells)} labels for {rows} rows. Scores must be shaped [N, C] or [K, N, C]."
            )
        labels = label_indices(cells, class_names, lambda row: f"{path}, {label_key}[{row}]")
    columns = {
        name: as_text(x) for name, x in arrays.items() if x.shape == (rows,) and name.lower() not in ("logits", "probs")
    }

    def locate(member: int, row: int, column: int | None) -> str:
        return (
            f"{path}, "
            + (f"member {member}, " if members > 1 else "")
            + f"row {row}"
            + ("" if column is None else f", column {column}")
        )

    return Source(
        path,
        values,
        class_names,
        names if width > 1 else (),
        labels,
        columns,
        locate,
        None if kind == "scores" else kind,
    )


def read_labels(path: Path, label_column: str) -> np.ndarray:
    """The text of labels that are kept in a file of their own."""
    if not is_numpy_file(path):
        return read_table(path, [label_column]).text(label_column)
    arrays = _load(path)
    if len(arrays) > 1 and "labels" not in arrays:
        raise ValueError(f"{path} must hold an array 'labels', but has: {listed(arrays)}.")
    return _label_cells(arrays["labels"] if len(arrays) > 1 else arrays.popitem()[1], path)


def _load(path: Path) -> dict[str, np.ndarray]:
    packed = path.suffix.lower() == ".npz"
    if (sum(array_bytes(path).values()) if packed else path.stat().st_size) > MAX_BYTES:
        raise ValueError(f"{path} unpacks to more than the limit of {MAX_BYTES >> 30} GiB. Split it into parts.")
    return read_npz(path) if packed else {"scores": read_npy(path)}


def _label_cells(labels: np.ndarray, path: Path) -> np.ndarray:
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.ndim != 1:
        raise ValueError(
            f"{path}: labels must be shaped [N], got {labels.shape}. For one-hot labels, save their argmax."
        )
    return as_text(labels)
