"""A file on its way to `Predictions`, and what the caller has said about it."""

import dataclasses
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from calib_jax._core.tables import find_name, listed
from calib_jax._core.words import option

KINDS = ("logits", "probs", "percent", "confidence")
Columns = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Hints:
    """The keywords of `read`."""

    label_column: str | None = None
    score_columns: tuple[str, ...] = ()
    classes: tuple[str, ...] | None = None
    positive: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    id_column: str | None = None
    scores: str | None = None
    sheet: str | None = None
    labels_from: int | None = None
    drop_labels: tuple[str, ...] = ()
    model: Any = None  # which knows how its own file was read
    labels: Path | None = None
    with_labels: bool = True
    case: str | None = None
    member_column: str | None = None
    drop_missing: bool = False
    uncalibrated: bool = False
    allow_unlabelled: bool = False

    @classmethod
    def of(cls, **keywords: Any) -> "Hints":
        """Check the keywords. Where several names may be given, a single one will do."""
        lists = {name: _as_tuple(keywords.pop(name, ())) for name in ("score_column", "drop_label", "ignore")}
        classes, positive, labels = (keywords.pop(name, None) for name in ("classes", "positive", "labels"))
        hints = cls(**keywords)
        if hints.scores not in (None, *KINDS):
            raise ValueError(f"scores must be one of {listed(KINDS)} or None, got {hints.scores!r}.")
        if hints.labels_from not in (None, 0, 1):
            raise ValueError(f"labels_from must be 0, 1 or None, got {hints.labels_from!r}.")
        if (hints.case is None) != (hints.member_column is None):
            raise ValueError(
                f"{option('case')} and {option('member_column')} go together: "
                "one names each row's case, and one its member."
            )
        return dataclasses.replace(
            hints,
            score_columns=lists["score_column"],
            drop_labels=lists["drop_label"],
            ignore=(*lists["ignore"], *filter(None, [hints.id_column, hints.case, hints.member_column])),
            classes=_as_tuple(classes) or None,
            positive=_as_tuple(positive),
            labels=None if labels is None else Path(labels),
            with_labels=hints.with_labels or labels is not None,
        )


def _as_tuple(names: Any) -> tuple[str, ...]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        return () if names is None else (str(names),)
    return tuple(map(str, names))


@dataclasses.dataclass(frozen=True)
class Labels:
    """The labels of a file, with a way to name a row's cell."""

    cells: np.ndarray  # [N] as text, or for several findings [N, L] as 0, 1 and -1 for none
    locate: Callable[[int], str]
    origin: str  # for the notes
    name: str | None = None  # of their column, if it lies beside the scores
    dropped: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # the rows of each label to drop
    unmatched: int | None = None  # the first row of scores that a file of labels lacks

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
    columns: Columns
    locate: Callable[[int, int, int | None], str]  # (member, row, class) in words
    origin: str  # of the scores, for the notes
    declared: str | None = None  # "logits", "probs" or "percent", where the file says so
    layout: str = ""  # "members" if each score column is one, or "confidence" if the score is the predicted class's
    side_is_assumed: bool = False  # nothing but convention says which class a single score stands for
    array: str | None = None  # the name of the scores' array, in a NumPy file
    padded: bool = False  # -inf stands for an option that a row does not have, whatever the kind of score
    decimal_commas: bool = False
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


def text_of(path: Path, columns: Columns, name: str) -> np.ndarray:
    names = list(columns)
    position = find_name(name, names)
    if position is None:
        raise ValueError(f"{path} has no column {name!r}. Besides the scores it has: {listed(names)}.")
    return np.strings.strip(columns[names[position]])
