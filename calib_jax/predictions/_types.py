"""A file of predictions, once understood."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from calib_jax._io.tables import find_name, listed
from calib_jax.predictions._model import Model


@dataclasses.dataclass(frozen=True, eq=False)
class Predictions:
    """What `read` returns.

    Attributes:
        logits: [N, C], or [K, N, C] for several members, whatever kind of score the files held.
        labels: [N] indices into `class_names`, or None. With `allow_unlabelled`, -1 marks a row without a label.
        scores: "logits" or "probs": what the files held.
        columns: the other columns, as text.
        notes: what was decided while reading, in words.
        positive: the positions of the classes that must not be missed, if any were named.
        top_only: whether the file had just the predicted one of several classes, and its confidence. The other
            classes' logits are then equal, and mean nothing.
        left_out: how many rows were dropped, by reason, such as {"without a label": 12}.
        unlabelled_logits: the logits of the rows that were dropped for their label, or None if there are none.
        unscored_rows: where the rows that were dropped for lack of a score stood among the file's data rows,
            counted from 0, or None if there are none.
        unscored: the other columns of those rows, as text.
    """

    logits: np.ndarray
    labels: np.ndarray | None
    class_names: tuple[str, ...]
    scores: str
    columns: dict[str, np.ndarray]
    score_columns: tuple[str, ...]
    paths: tuple[Path, ...]
    notes: tuple[str, ...]
    finest_gaps: tuple[float, ...] = ()
    positive: tuple[int, ...] = ()
    layout: str = ""
    percent: bool = False
    left_out: dict[str, int] = dataclasses.field(default_factory=dict)
    unlabelled_logits: np.ndarray | None = None
    unscored_rows: np.ndarray | None = None
    unscored: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def top_only(self) -> bool:
        return self.layout == "confidence" and len(self.class_names) > 2

    @property
    def num_members(self) -> int:
        return len(self.logits) if self.logits.ndim == 3 else 1


def required_labels(predictions: Predictions) -> np.ndarray:
    if predictions.labels is None:
        raise ValueError(
            f"{predictions.paths[0]} has no labels. Add a column 'label' (in .npz, an array 'labels'), "
            "name another with --label-column, or give a file of them with --labels."
        )
    return predictions.labels


def classes_named(predictions: Predictions | Model, names: str | Sequence[str] | None) -> tuple[int, ...]:
    """The positions of the positive classes."""
    known, found = predictions.class_names, set()
    if predictions.top_only and np.size(() if names is None else names):
        raise ValueError(
            "--positive needs that class's score in every row, and this file has the predicted class's only."
        )
    for name in map(str, [] if names is None else np.ravel(names)):
        if (position := find_name(name, known)) is None:
            raise ValueError(f"--positive names {name!r}, but the classes are {listed(known)}.")
        found.add(position)
    if len(found) == len(known):
        raise ValueError("--positive names every class. Leave out at least one.")
    return tuple(sorted(found))


def column_text(predictions: Predictions, name: str) -> np.ndarray:
    names = list(predictions.columns)
    if (position := find_name(name, names)) is None:
        raise ValueError(f"{predictions.paths[0]} has no column {name!r}. Besides the scores it has: {listed(names)}.")
    return np.strings.strip(predictions.columns[names[position]])


def groups_of(predictions: Predictions, name: str | None) -> np.ndarray | None:
    if name is None:
        return None
    groups = column_text(predictions, name)
    if (missing := (groups == "") | (groups == "NA") | (groups == "nan")).any():
        raise ValueError(
            f"{predictions.paths[0]}, data row {missing.argmax() + 1}, column {name!r} names no group. Fill it in."
        )
    return groups
