"""A file of predictions, once understood, and how a model reads it.

A probability of 0 is raised to a floor, just below the smallest probability of the file. A model keeps the floor of its
validation file and reads every later file by it, so that a row's result does not depend on the other rows.
"""

import dataclasses
import functools
import math
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from calib_jax._core.tables import as_names, find_name, finder, listed
from calib_jax._core.words import either, option
from calib_jax.predictions._read.cells import amounts, dates_of, weights_of
from calib_jax.predictions._read.kinds import finest_gaps, zero_floor
from calib_jax.predictions._read.rows import Rows, repeated_cases, same_cases
from calib_jax.predictions._read.single import any_of
from calib_jax.predictions._read.source import text_of

if TYPE_CHECKING:
    from calib_jax.predictions._job.calibrated import Calibrated
    from calib_jax.predictions._model import Model

_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2014", "''\"\"---")


@dataclasses.dataclass(frozen=True, eq=False)
class Predictions:
    """What `read` and `from_arrays` return.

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
        rows: where each row stood among the file's data rows, counted from 0, or None if none was left out.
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
    rows: np.ndarray | None = None
    _decimal_commas: bool = False  # in its scores, so that 1.250 in another column may be 1250
    _views: np.ndarray | None = None  # what a pipeline takes in place of the logits
    _looks: int = 1  # the tables that are judged together, and share the level of each test

    @property
    def top_only(self) -> bool:
        return self.layout == "confidence" and len(self.class_names) > 2

    @property
    def num_members(self) -> int:
        return len(self.logits) if self.logits.ndim == 3 else 1

    @property
    def _origin(self) -> Path:
        return self.paths[0] if self.paths else Path("The input")


def required_labels(predictions: Predictions) -> np.ndarray:
    if predictions.labels is None:
        advice = (
            "Add a column 'label' (in .npz, an array 'labels'), "
            f"name another with {option('label_column')}, or give a file of them with {option('labels')}."
        )
        raise ValueError(f"{predictions._origin} has no labels. {advice if predictions.paths else 'Pass labels=.'}")
    return predictions.labels


def classes_named(predictions: "Predictions | Model", names: str | Sequence[str] | None) -> tuple[int, ...]:
    """The positions of the positive classes."""
    known, found = predictions.class_names, set()
    if predictions.top_only and np.size(() if names is None else names):
        raise ValueError(
            f"{option('positive')} needs that class's score in every row, and this file has the predicted class's only."
        )
    wanted = list(map(str, [] if names is None else np.ravel(names)))
    were_merged = len(wanted) > 1 and find_name(any_of(wanted), known) is not None  # as a single score does
    for name in [any_of(wanted)] if were_merged else wanted:
        position = find_name(name, known)
        if position is None:
            raise ValueError(f"{option('positive')} names {name!r}, but the classes are {listed(known)}.")
        found.add(position)
    if len(found) == len(known):
        raise ValueError(f"{option('positive')} names every class. Leave out at least one.")
    return tuple(sorted(found))


def column_text(predictions: Predictions, name: str) -> np.ndarray:
    return text_of(predictions._origin, predictions.columns, name)


def names_in(predictions: Predictions, name: str) -> np.ndarray:
    """A column of sites or subgroups, with one spelling for each, and "" where a row has none."""
    cells = column_text(predictions, name)
    names = np.where(cells == "none", cells, as_names(cells))  # no patient's name, but a subgroup's, as of treatments
    texts, text, counts = np.unique(names, return_inverse=True, return_counts=True)
    keys = [
        " ".join(unicodedata.normalize("NFKC", x).translate(_TYPOGRAPHY).casefold().split()) for x in texts.tolist()
    ]
    commonest = {keys[i]: i for i in np.argsort(counts, kind="stable")}
    return texts[[commonest[key] for key in keys]][text]


def numbers_in(predictions: Predictions, name: str) -> np.ndarray:
    """A column of amounts as float64, with NaN where one is missing."""
    locate = functools.partial(place, predictions, name)
    return amounts(column_text(predictions, name), locate, predictions._decimal_commas)


def dates_in(predictions: Predictions, name: str) -> np.ndarray:
    """A column of dates as datetime64[us], in UTC where the cells have time zones."""
    return dates_of(column_text(predictions, name), functools.partial(place, predictions, name))


def repeats_in(predictions: Predictions) -> tuple[str, int] | None:
    """The column that looks most like an id of patients or cases and repeats, and how many it names."""
    return repeated_cases(predictions.columns)


def groups_of(predictions: Predictions, name: str | None) -> np.ndarray | None:
    if name is None:
        return None
    groups = as_names(column_text(predictions, name))
    missing = groups == ""
    if missing.any():
        raise ValueError(f"{place(predictions, name, int(missing.argmax()))} names no group. Fill it in.")
    return groups


def weights_in(predictions: Predictions, name: str | None) -> np.ndarray | None:
    if name is None:
        return None
    locate = functools.partial(place, predictions, name)
    return weights_of(column_text(predictions, name), locate, predictions._decimal_commas)


def place(predictions: Predictions, column: str, row: int) -> str:
    in_file = row if predictions.rows is None else predictions.rows[row]
    return f"{predictions._origin}, data row {in_file + 1}, column {column!r}"


def matching_rows(first: Predictions, other: Predictions, id_column: str | None) -> np.ndarray | None:
    """For each row of `first`, its position in `other`, which must hold the same cases; or None if there are no ids."""
    ours, theirs = (Rows(each._origin, each.columns, each.logits.shape[-2], each.rows) for each in (first, other))
    return same_cases(ours, theirs, id_column)


def check_read_for(model: "Calibrated", predictions: Predictions) -> None:
    """Refuse predictions whose class names show that their classes are in another order than the model's."""
    positions = map(finder(model.class_names), predictions.class_names)
    if not predictions.top_only and any(position not in (None, own) for own, position in enumerate(positions)):
        how = "Read them with model=model" if predictions.paths else "Pass classes=model.class_names"
        raise ValueError(
            f"The predictions have the classes {listed(predictions.class_names)}, but the model has "
            f"{listed(model.class_names)}. {how}, so that their classes are in its order."
        )


def remedy_for_drift(predictions: Predictions) -> str:
    if predictions.top_only or predictions._looks > 1:
        return "label some cases and fit again"
    return either(
        command="run calib-jax update with 50 labelled cases, or with --prevalence",
        python="use predictions.update, or a pipeline's adapt, with 50 labelled cases or the classes' shares",
    )


if TYPE_CHECKING:
    from calib_jax.predictions._job.calibrated import Calibrated


def finest_gaps_of(model: "Calibrated", classes: int = 2) -> tuple[float, ...]:
    """The gaps that set the model's floor. One that stores none gets the default, for `classes` if it names none."""
    return model.finest_gaps or finest_gaps(np.zeros((1, 1, len(model.class_names) or classes)))


def with_floor_of(model: "Calibrated", predictions: Predictions) -> Predictions:
    """Move the zeros from the floor at which they were read to the model's."""
    classes, fitted_classes = len(predictions.class_names), len(model.class_names)
    finest = finest_gaps_of(model, classes)
    if predictions.top_only and fitted_classes > 1:
        # The other classes share what a confidence of 1 leaves, and their number depends on the file's rows.
        finest = (finest[0] + math.log((1 - 1 / fitted_classes) / (1 - 1 / classes)),)
    elif fitted_classes not in (0, classes):
        return predictions  # which the model will refuse
    if predictions.finest_gaps in ((), finest):
        return predictions

    def is_zero(logits: np.ndarray) -> np.ndarray:
        return logits == zero_floor(logits, predictions.finest_gaps)

    def moved(logits: np.ndarray) -> np.ndarray:
        return np.where(is_zero(logits), zero_floor(logits, finest), logits)

    logits, unlabelled, notes = predictions.logits, predictions.unlabelled_logits, predictions.notes
    if is_zero(logits).any():
        logits = moved(logits)
        finer = np.sum(np.isfinite(logits) & (logits < zero_floor(logits, finest)))
        if finer:
            notes += (f"{finer:,} probabilities are smaller than the number that the model takes a zero for.",)
    return dataclasses.replace(
        predictions,
        logits=logits,
        unlabelled_logits=None if unlabelled is None else moved(unlabelled),
        finest_gaps=finest,
        notes=notes,
    )
