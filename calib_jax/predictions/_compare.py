"""Is the new model better than the old one?"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from calib_jax._core.tables import find_name, find_names, listed, name_key
from calib_jax._core.words import option
from calib_jax.predictions._evaluate.entry import about_the_cases, checked_thresholds, doubts_about, pooled_logits
from calib_jax.predictions._evaluate.paired import Differences, paired_figures
from calib_jax.predictions._evaluate.resampling import Sample
from calib_jax.predictions._job.cases import Cases
from calib_jax.predictions._read import names
from calib_jax.predictions._types import (
    Predictions,
    classes_named,
    column_text,
    groups_of,
    place,
    repeated_patients,
    required_labels,
    weights_in,
)


def compare(
    old: Predictions,
    new: Predictions,
    *,
    id_column: str | None = None,
    group: str | None = None,
    weight_column: str | None = None,
    positive: str | Sequence[str] | None = None,
    thresholds: Sequence[float] | None = None,
    seed: int = 0,
) -> Differences:
    """The new model's AUROC, NLL, Brier, accuracy and net benefit minus the old one's, with paired 95% intervals.

    Args:
        old: one model's predictions, from `read` or `from_arrays`.
        new: another's for the same cases, in any order. One of the two must have labels.
        id_column: names each case in both. The default is a column named like an id. Two sets of arrays that have
            none are taken to be in one order.
        group: the column that names each row's patient, to resample whole patients.
        weight_column: the column that holds one over each case's chance of having been labelled.
        positive: the class whose risk AUROC, Brier and net benefit are about. Of two classes, it is the second.
        thresholds: the risks at or above which a case would be treated. The default is 5%, 10%, 20% and 50%.
        seed: fixes the resamples.

    Returns:
        An object to print, whose `.summary` is what `calib-jax compare --json` prints. `report.write_html` takes it.

    Examples:
        >>> old, new = (cj.predictions.from_arrays([[z, 0.0]] * 400, [0, 0, 0, 1] * 100) for z in (4.0, 1.0))
        >>> cj.predictions.compare(old, new).summary["headline"]
        'The new model is better in NLL, Brier, ...'
    """
    if old.top_only or new.top_only:
        raise ValueError("A comparison needs every class's score, and a file has the predicted class's only.")
    rows, classes = _row_order(old, new, id_column), _class_order(old, new)
    both = _with_labels_and_columns(old, new, rows, classes)
    weights = weights_in(both, weight_column)
    cases = Cases.of(pooled_logits(old), required_labels(both), groups_of(both, group), weights)
    kept = slice(None) if weights is None else weights > 0
    logits = {"old": cases.logits, "new": pooled_logits(new)[rows][:, classes][kept]}
    protected = classes_named(old, positive) or old.positive or (1,) * (len(classes) == 2)
    sample, cutoffs = Sample.of(cases.codes, cases.weights, seed), checked_thresholds(thresholds, protected)
    figures, curves = paired_figures(logits, cases.labels, sample, protected, cutoffs)
    doubts = [*doubts_about(both, logits["old"], cases.labels, weight_column), not group and repeated_patients(both)]
    summary = about_the_cases(both, cases, group, weight_column) | figures
    summary |= {"files": [str(old._origin), str(new._origin)] if old.paths and new.paths else []}
    summary |= {"positive": [old.class_names[c] for c in protected], "doubts": list(filter(None, doubts))}
    return Differences(
        summary, (*(f"Old: {note}" for note in old.notes), *(f"New: {note}" for note in new.notes)), curves
    )


def _with_labels_and_columns(old: Predictions, new: Predictions, rows: np.ndarray, classes: list[int]) -> Predictions:
    """Add to the old predictions any labels and columns that only the new ones have."""
    labels = None if new.labels is None else np.argsort(classes)[new.labels[rows]]
    if labels is not None and old.labels is not None and (labels != old.labels).any():
        row = int(np.argmax(labels != old.labels))
        raise ValueError(
            f"{place(new, 'label', int(rows[row]))} says {old.class_names[labels[row]]!r}, but the same case is "
            f"{old.class_names[old.labels[row]]!r} in {old._origin}. Correct the labels, or the ids."
        )
    columns = {name: cells[rows] for name, cells in new.columns.items() if find_name(name, list(old.columns)) is None}
    return dataclasses.replace(old, labels=old.labels if labels is None else labels, columns=old.columns | columns)


def _class_order(old: Predictions, new: Predictions) -> list[int]:
    order = find_names(old.class_names, new.class_names)
    if not len(set(order)) == len(old.class_names) == len(new.class_names):
        raise ValueError(
            f"{old._origin} has the classes {listed(old.class_names)}, but {new._origin} has "
            f"{listed(new.class_names)}. Name them with {option('classes')}."
        )
    return order


def _row_order(old: Predictions, new: Predictions, id_column: str | None) -> np.ndarray:
    """For each of the old model's rows, its position among the new one's."""
    counts = [each.logits.shape[-2] for each in (old, new)]
    name = id_column or _shared_id(old, new)
    if name is None:
        is_table = any(each.paths and each.score_columns for each in (old, new))
        if is_table or counts[0] != counts[1]:
            raise ValueError(
                f"{old._origin} has {counts[0]:,} rows and {new._origin} has {counts[1]:,}, and no column that names "
                f"each case in both. Add one, and name it with {option('id_column')}."
            )
        return np.arange(counts[0])
    old_rows, new_rows = _rows_by_id(old, name), _rows_by_id(new, name)
    for predictions, own_rows, rival, rival_rows in ((old, old_rows, new, new_rows), (new, new_rows, old, old_rows)):
        for id_, row in own_rows.items():
            if id_ not in rival_rows:
                raise ValueError(
                    f"{place(predictions, name, row)} holds {id_!r}, but {rival._origin} has no such case with a "
                    "score and a label. Both models must be scored on the same cases."
                )
    return np.array([new_rows[id_] for id_ in old_rows])


def _rows_by_id(predictions: Predictions, column: str) -> dict[str, int]:
    ids = column_text(predictions, column).tolist()
    rows = {id_: row for row, id_ in enumerate(ids)}
    for row, id_ in enumerate(ids):
        if not id_ or rows[id_] != row:
            raise ValueError(
                f"{place(predictions, column, row)} holds {id_!r}, which does not name one case alone. "
                f"Name a column that does with {option('id_column')}."
            )
    return rows


def _shared_id(old: Predictions, new: Predictions) -> str | None:
    shared = [name for name in old.columns if find_name(name, list(new.columns)) is not None]
    ids = [name for name in shared if names.ID.fullmatch(name_key(name).removesuffix("s"))]
    return max(ids, key=lambda name: len(set(old.columns[name].tolist())), default=None)
