"""Telling a multi-label file, where a case can have several findings or none, from one of classes."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from calib_jax._core.tables import listed, name_key
from calib_jax._core.words import setting
from calib_jax.predictions._read import names
from calib_jax.predictions._read.cells import binary_names, distinct_labels, how_to_take_all_findings, indices_by_name
from calib_jax.predictions._read.doubts import CLEAR, ranking
from calib_jax.predictions._read.source import Hints, Source

_MOST_FINDINGS = 1000  # more columns add time, but no evidence


def multi_label(path: Path, evidence: str, score: str, label: str, otherwise: str = "") -> ValueError:
    example: dict[str, object] = {"score_column": score, "label_column": label}
    if names.split_name(score)[1] == "0" and names.finding_of(label) != "0":
        example["classes"] = ["0", "1"]  # or else it is taken for the score of class 0
    return ValueError(
        f"{path} looks multi-label: {evidence}. If every finding has its own labels, {how_to_take_all_findings()}. "
        "Or read one finding at a time, with its own score and its own labels. "
        f"For example, pass {setting(**example)}.{otherwise}"
    )


def check_one_class_a_case(path: Path, score_names: Iterable[str], columns: Mapping[str, np.ndarray]) -> None:
    """Stops if scores have columns of labels of their own, such as "edema" for "p_edema", that are not one-hot."""
    scores = {names.finding_of(name): name for name in score_names}
    marks = {}
    for name in (name for name in columns if names.finding_of(name) in scores.keys() - {""}):
        # -1 is CheXpert's mark of doubt.
        sides = binary_names([label for label in distinct_labels(columns[name]) if label != "-1"])
        if sides and "pred" not in name_key(name):
            marks[name] = indices_by_name(columns[name], sides) == 1
    counts = np.sum(list(marks.values()), axis=0)
    if len(marks) > 1 and ((counts > 1).any() or (counts == 0).mean() > 0.1):
        label = next(iter(marks))
        evidence = f"the columns {listed(marks)} give some cases several findings, or none"
        raise multi_label(path, evidence, scores[names.finding_of(label)], label)


def check_not_findings(source: Source, kind: str, hints: Hints) -> None:
    """Stop if several columns of scores that do not sum to 1 look like findings, not classes."""
    labels = [] if source.labels is None else distinct_labels(source.labels.cells)
    sides = binary_names(labels)
    if sides is None or sides == ("1", "2") or binary_names(source.class_names) or hints.classes or hints.model:
        return
    own = {} if source.labels is None else {source.labels.name or hints.label_column or "": source.labels.cells}
    check_one_class_a_case(source.path, source.score_columns, own | source.columns)

    could_be_positions = len(labels) == 2 and source.values.shape[-1] > 2 and hints.labels_from is None
    if kind == "probs" and rise_together(source.values[0]):
        return  # they are several models' scores, which gets a message of its own
    if kind != "probs" and not could_be_positions:
        return
    side = np.zeros(source.values.shape[1]) if source.labels is None else indices_by_name(source.labels.cells, sides)
    scores, hits = source.values[0, side >= 0].clip(-1e4, 1e4), side[side >= 0] == 1
    rankings = [ranking(column, hits) for column in scores.T[:_MOST_FINDINGS]]
    best = rankings.index(max(rankings))
    score = source.score_columns[best] if source.array is None else f"{source.array}_{best}"
    label = next(iter(own), "") or "label"
    if kind == "probs":
        says_probs = source.declared or name_key(score).startswith(("p_", "prob"))
        otherwise = "" if says_probs else f" If they are the logits of classes, pass {setting(scores='logits')}."
        raise multi_label(source.path, "its probabilities do not sum to 1", score, label, otherwise)

    # As classes, the labels would mean the first two columns, and the second's lead would rank them best.
    others_win = len(scores) >= 20 and (scores.argmax(axis=1) > 1).mean() > 0.25
    (area, clarity), (lead_area, _) = rankings[best], ranking(scores[:, 1] - scores[:, 0], hits)
    if others_win or (best != 1 and clarity > CLEAR and area > lead_area):
        evidence = f"it has {scores.shape[1]} columns of scores, but the labels are only {listed(labels)}"
        otherwise = f" If they are positions of classes, pass {setting(labels_from=0)}."
        raise multi_label(source.path, evidence, score, label, otherwise)


def rise_together(columns: np.ndarray) -> bool:
    """Whether all columns correlate as closely as several models' scores do. Findings correlate too, but loosely."""
    columns = columns[:, :_MOST_FINDINGS]
    centred = columns - columns.mean(axis=0)
    lengths = np.linalg.norm(centred, axis=0)
    return bool((centred.T @ centred > 0.5 * np.outer(lengths, lengths)).all())
