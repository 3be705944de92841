"""A file on its way to `Predictions`, and what the caller has said about it."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from calib_jax._core.tables import find_name, listed


@dataclasses.dataclass(frozen=True)
class Hints:
    label_column: str | None
    score_columns: tuple[str, ...]
    classes: tuple[str, ...] | None
    positive: tuple[str, ...]
    ignore: tuple[str, ...]
    id_column: str | None
    scores: str | None
    sheet: str | None
    labels_from: int | None
    drop_labels: tuple[str, ...]
    model: Any  # a `predictions.Model`, which knows how its own file was read, or None


@dataclasses.dataclass(frozen=True)
class Labels:
    """As text, with a way to name a row's cell."""

    cells: np.ndarray
    locate: Callable[[int], str]
    origin: str  # for the notes
    name: str | None = None  # of their column, if it lies beside the scores
    dropped: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # the rows of each label to drop

    def take(self, rows: np.ndarray) -> "Labels":
        return dataclasses.replace(
            self,
            cells=self.cells[rows],
            locate=lambda row: self.locate(int(rows[row])),
            dropped={value: marks[rows] for value, marks in self.dropped.items()},
        )


@dataclasses.dataclass(frozen=True)
class Source:
    """One file, with its scores as numbers but their meaning still open."""

    path: Path
    values: np.ndarray  # [K, N, C], or [K, N, 1] for a single score; NaN where one is missing
    class_names: tuple[str, ...]
    score_columns: tuple[str, ...]
    labels: Labels | None
    columns: dict[str, np.ndarray]
    locate: Callable[[int, int, int | None], str]  # (member, row, class) in words
    origin: str  # of the scores, for the notes
    declared: str | None = None  # "logits", "probs" or "percent", where the file says so
    layout: str = ""  # "members" if each score column is one, or "confidence" if the score is the predicted class's
    side_is_assumed: bool = False  # nothing but convention says which class a single score stands for
    array: str | None = None  # the name of the scores' array, in a NumPy file
    padded: bool = False  # -inf stands for an option that a row does not have, whatever the kind of score
    notes: tuple[str, ...] = ()

    def take(self, rows: np.ndarray) -> "Source":
        return dataclasses.replace(
            self,
            values=self.values[:, rows],
            labels=self.labels and self.labels.take(rows),
            columns={name: cells[rows] for name, cells in self.columns.items()},
            locate=lambda member, row, column: self.locate(member, int(rows[row]), column),
        )

    def noting(self, *notes: str) -> "Source":
        return dataclasses.replace(self, notes=(*self.notes, *notes))


def text_of(path: Path, columns: dict[str, np.ndarray], name: str) -> np.ndarray:
    names = list(columns)
    position = find_name(name, names)
    if position is None:
        raise ValueError(f"{path} has no column {name!r}. Besides the scores it has: {listed(names)}.")
    return np.strings.strip(columns[names[position]])
