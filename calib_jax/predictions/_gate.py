"""The gate's door for tables: from columns to cases, with the patients and weights that the columns show."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, softmax

from calib_jax._core.checks import warn
from calib_jax._core.tables import as_names, find_name
from calib_jax._core.weights import group_codes, standard_error
from calib_jax._core.words import either, option, setting
from calib_jax.predictions._job.calibrated import Calibrated
from calib_jax.predictions._job.cases import Cases
from calib_jax.predictions._job.gate import LEVEL
from calib_jax.predictions._read.names import ANY_WEIGHT, SAMPLING_WEIGHT, id_key
from calib_jax.predictions._types import (
    Predictions,
    column_text,
    groups_of,
    names_in,
    numbers_in,
    repeats_in,
    required_labels,
    weights_in,
)

# A plain "weight" is a design's if it has few values that follow the label or the score closely, as people's do not.
_MOST_DESIGN_WEIGHTS, _ROWS_A_WEIGHT, _CLOSELY = 12, 10, 0.65


class Sampling(NamedTuple):
    """How a table's rows were drawn. The arrays are [N], for every row."""

    group_column: str | None
    groups: np.ndarray | None
    weight_column: str | None
    weights: np.ndarray | None
    notes: tuple[str, ...]  # what was settled without being asked


def cases_of(
    predictions: Predictions,
    model: Calibrated | None = None,
    *,
    group: str | None = None,
    weight_column: str | None = None,
    coverage_by: str | None = None,
) -> Cases:
    """The rows that have a label and a weight above 0. Their `.rows` are their positions in `predictions`."""
    labels, sampling = required_labels(predictions), sampling_of(predictions, model, group, weight_column)
    logits = predictions.logits if predictions._views is None else predictions._views
    weights = np.where(labels < 0, 0, 1 if sampling.weights is None else sampling.weights)
    if not weights.any():
        raise ValueError(f"{predictions._origin} has no row with a label and a weight above 0.")
    strata = strata_for(model, predictions) if coverage_by is None else strata_in(predictions, coverage_by, {})
    others = predictions.logits[..., labels < 0, :], predictions.unlabelled_logits
    unlabelled = np.concatenate([x for x in others if x is not None], axis=-2)
    return dataclasses.replace(
        Cases.of(logits, np.maximum(labels, 0), sampling.groups, weights, strata),
        unlabelled=unlabelled if unlabelled.size else None,
        group_column=sampling.group_column,
        weight_column=sampling.weight_column,
        notes=sampling.notes,
        looks=predictions._looks,
    )


def sampling_of(
    predictions: Predictions, model: Calibrated | None, group: str | None, weight_column: str | None
) -> Sampling:
    """The columns that are named, or else those that the model was fitted with, or else those that the table shows."""
    carried = _carried_over(model, predictions)
    group, weight_column = group or carried[0], weight_column or carried[1]
    groups, notes = groups_of(predictions, group), []
    if group is None and (repeats := repeats_in(predictions)):
        group, groups = repeats[0], _groups_with_blanks(predictions, repeats[0])
        notes.append(f"{_grouped_by(*repeats, len(groups))} To group by another column, pass {option('group')}.")
    if weight_column is None:
        _check_no_weights_are_ignored(predictions, groups)
    return Sampling(group, groups, weight_column, _weights(predictions, weight_column), tuple(notes))


def _grouped_by(column: str, count: int, rows: int) -> str:
    return (
        f"The {rows:,} rows have only {count:,} value{'s' * (count > 1)} of {column!r}, so they are grouped by it: "
        "rows that share a value count as one piece of evidence."
    )


def warn_of_grouping(model: Calibrated, predictions: Predictions) -> None:
    """For rows that are only to be decided, where a column of few ids would blunt the check of drift unseen."""
    if _carried_over(model, predictions)[0] is None and (repeats := repeats_in(predictions)):
        warn(
            f"{_grouped_by(*repeats, predictions.logits.shape[-2])} With few groups, a change in the scores since the "
            "fit goes unseen. If the rows are unrelated, rename that column."
        )


def codes_for_drift(model: Calibrated, predictions: Predictions) -> np.ndarray | None:
    """The patients of rows that are only to be decided. A row without an id must not stop that."""
    group = _carried_over(model, predictions)[0]
    if group is None and (repeats := repeats_in(predictions)):
        group = repeats[0]
    return None if group is None else np.unique(_groups_with_blanks(predictions, group), return_inverse=True)[1]


def _carried_over(model: Calibrated | None, predictions: Predictions) -> list[str | None]:
    """The columns of groups and of weights that the model was fitted with, where this table has them too."""
    record = None if model is None else model.fitted_on
    columns = (None, None) if record is None else (record.group_column, record.weight_column)
    return [x if x and find_name(x, list(predictions.columns)) is not None else None for x in columns]


def carried_weight_column(model: Calibrated, predictions: Predictions) -> str | None:
    return _carried_over(model, predictions)[1]


def _groups_with_blanks(predictions: Predictions, column: str) -> np.ndarray:
    """A row without an id is a group of its own."""
    names = as_names(column_text(predictions, column))
    blank = np.flatnonzero(names == "")
    names = names.astype(object)
    names[blank] = [f" row {row + 1}" for row in blank]  # no id starts with a space
    return names.astype(str)


def _weights(predictions: Predictions, column: str | None) -> np.ndarray | None:
    """A row without a label needs no weight, and gets 1 if it has none."""
    if column is None or predictions.labels is None or (predictions.labels >= 0).all():
        return weights_in(predictions, column)
    cells = column_text(predictions, column)
    cells = np.where((predictions.labels < 0) & (as_names(cells) == ""), "1", cells)
    return weights_in(dataclasses.replace(predictions, columns={column: cells}), column)


def _check_no_weights_are_ignored(predictions: Predictions, groups: np.ndarray | None) -> None:
    """Stop at a column of sampling weights that would move the classes' shares or the scores."""
    for column in predictions.columns:
        is_named_so = bool(SAMPLING_WEIGHT.fullmatch(id_key(column)))
        if not is_named_so and not ANY_WEIGHT.fullmatch(id_key(column)):
            continue
        try:
            weights = numbers_in(predictions, column)
        except ValueError:  # such as "70 kg"
            continue
        rows = np.isfinite(weights) & (weights >= 0) & (True if predictions.labels is None else predictions.labels >= 0)
        values = len(np.unique(weights[rows]))
        is_a_design = values <= min(_MOST_DESIGN_WEIGHTS, rows.sum() / _ROWS_A_WEIGHT)
        if values < 2 or not (is_named_so or is_a_design):
            continue
        if _correlation(predictions, groups, weights, rows) > (0 if is_named_so else _CLOSELY):
            raise ValueError(
                f"{predictions._origin}, column {column!r} looks like sampling weights, and the cases with high ones "
                "differ from the others, so every figure would be wrong without them. "
                f"Pass {setting(weight_column=column)}{either(command='', python=' (to a pipeline, weights=)')}. "
                "If the column holds something else, rename it."
            )


def _correlation(predictions: Predictions, groups: np.ndarray | None, weights: np.ndarray, rows: np.ndarray) -> float:
    """The strongest of the weights' correlations with a class, a score or the confidence, or 0 if none is clear."""
    probs = softmax(predictions.logits.reshape(-1, *predictions.logits.shape[-2:])[0, rows].astype(float), axis=1)
    features = [probs.max(axis=1), probs[:, -1]]
    if predictions.labels is not None:
        labels = predictions.labels[rows]
        means = np.bincount(labels, weights[rows]) / np.maximum(np.bincount(labels), 1)
        features.append(labels == np.argmax(np.abs(means - weights[rows].mean()) * np.sqrt(np.bincount(labels))))
    codes, excess = np.asarray(group_codes(groups, len(rows)))[rows], weights[rows] - weights[rows].mean()
    clear = -ndtri(LEVEL / (2 * (2 + probs.shape[1]) * predictions._looks))

    def correlation(feature: np.ndarray) -> float:
        products, scale = excess * (feature - feature.mean()), excess.std() * feature.std()
        by_chance = max(standard_error(products, codes), scale / np.sqrt(len(excess)))
        return abs(products.mean()) / scale if abs(products.mean()) > clear * by_chance + 1e-12 * excess.std() else 0.0

    return max(map(correlation, features))


def strata_for(model: Calibrated | None, predictions: Predictions) -> np.ndarray | None:
    """Each row's stratum as the model's sets spell it, if it was fitted with `coverage_by`."""
    if model is None or not model.coverage_by:
        return None
    known = {name.casefold(): name for each in model._promising for name in each._strata}
    if not known:
        return None
    if find_name(model.coverage_by, list(predictions.columns)) is None:
        raise ValueError(
            f"The model's sets keep their promise within each value of {model.coverage_by!r}, but "
            f"{predictions._origin} has no such column. Add it."
        )
    return strata_in(predictions, model.coverage_by, known)


def strata_in(predictions: Predictions, column: str, known: Mapping[str, str]) -> np.ndarray:
    """`known` maps names in lower case to the spellings that are to be used."""
    names, name = np.unique(names_in(predictions, column), return_inverse=True)
    return np.array([known.get(each.casefold(), each) for each in names.tolist()])[name]
