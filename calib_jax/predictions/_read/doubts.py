"""Checking a reading against the data. Each check stops with the option that settles its doubt."""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from calib_jax._core.own_labels import labels_are_predictions, luck_of_a_step
from calib_jax._core.tables import as_text, listed, name_key
from calib_jax._core.words import either, option, setting
from calib_jax.predictions._read import names
from calib_jax.predictions._read.cells import (
    LabelReading,
    binary_names,
    distinct_labels,
    how_to_take_all_findings,
    indices_by_name,
)
from calib_jax.predictions._read.source import Columns, Hints, Source

_MOST_SCORES, _MOST_COLUMNS = 2_000_000, 2000  # more add time, but no evidence
CLEAR = 3  # standard errors


def ranking(scores: np.ndarray, hits: np.ndarray) -> tuple[float, float]:
    """AUROC, and how many standard errors it lies above a half."""
    positives, negatives = scores[hits], np.sort(scores[~hits])
    if not len(positives) or not len(negatives):
        return 0.5, 0.0
    below = sum(np.searchsorted(negatives, np.sort(positives), side).mean() for side in ("left", "right"))
    area = float(below) / (2 * len(negatives))
    return area, (area - 0.5) * (12 * len(positives) * len(negatives) / (len(scores) + 1)) ** 0.5


def note_if_calibrated(source: Source) -> Source:
    """Note that a file looks calibrated already. That is no error without a model, because it may be evaluated."""
    as_written = source.score_columns in (tuple(f"p_{name}" for name in source.class_names), source.class_names)
    if not (as_written and {"prediction", "confidence"} <= source.columns.keys()):
        return source
    return source.noting(
        f"These are the columns that {_writer()} writes. If it did, fit on the original scores instead."
    )


def _writer() -> str:
    return either(command="apply", python="write_calibrated")


def check_not_calibrated(source: Source, hints: Hints) -> None:
    """Refuse a model's own output, known by the columns "prediction" and "confidence" that it adds or renames."""
    if hints.model is None:
        return
    keys = {name_key(name) for name in (*source.columns, *source.score_columns)}
    known = {name_key(name) for name in (*hints.model.other_columns, *hints.model.score_columns)}
    added = {"prediction", "confidence"}
    if added <= keys and (not added <= known or "input_prediction" in keys - known):
        as_written = [f"p_{name}" for name in hints.model.class_names]
        if (
            source.layout == "confidence"
            or source.declared == "probs"
            or set(as_written) <= {*source.columns, *source.score_columns}
        ):
            raise calibrated_twice(source.path)


def calibrated_twice(path: Path) -> ValueError:
    return ValueError(
        f"{path} looks like the output of {_writer()}, so it is calibrated already and would be calibrated twice. Give "
        f"the original scores, or evaluate it without a model. If it is not, pass {setting(uncalibrated=True)}."
    )


def check_reading(source: Source, logits: np.ndarray, reading: LabelReading, hints: Hints) -> None:
    """Check what was inferred against the labels. `logits` [N, C] are the first member's, in the source's order."""
    step = -(-logits.size // _MOST_SCORES)
    logits, labels = logits[::step].clip(-1e4, 1e4).astype(float), reading.indices[::step]
    if reading.by_position and hints.labels_from is None:
        _check_first_number(source, logits, labels, reading)
    if hints.label_column is None:
        _check_not_predictions(source, logits, labels)
    if hints.classes is None:
        if logits.shape[1] == 2:
            _check_two_models(source, logits, labels, reading, hints)
            _check_sides(source, logits[:, 1] - logits[:, 0], labels, reading, hints)
        elif reading.by_position and logits.shape[1] <= _MOST_COLUMNS:
            _check_order(source, logits, labels)


def _check_first_number(source: Source, logits: np.ndarray, labels: np.ndarray, reading: LabelReading) -> None:
    predicted = logits.argmax(axis=1)
    could_shift = reading.first_number == 0 and labels.min() > 0 and source.values.shape[-1] > 1
    if could_shift and (predicted == labels - 1).sum() > (predicted == labels).sum():
        raise ValueError(
            f"{source.path}: no label is 0, and they fit the scores better when 1 means {source.class_names[0]!r}. "
            f"Say where they count from, with {setting(labels_from=1)} or {setting(labels_from=0)}."
        )


def _check_two_models(
    source: Source, logits: np.ndarray, labels: np.ndarray, reading: LabelReading, hints: Hints
) -> None:
    unnamed = reading.by_position and source.values.shape[-1] == 2 and source.score_columns and not source.layout
    if unnamed and hints.model is None and not hints.score_columns and not set(source.class_names) <= {"0", "1", "2"}:
        # If the columns were classes, the first would fall with the label, and their difference would rank best.
        first_area, first_clarity = ranking(logits[:, 0], labels == 1)
        second_area, _ = ranking(logits[:, 1], labels == 1)
        difference_area, _ = ranking(logits[:, 1] - logits[:, 0], labels == 1)
        are_correlated = np.mean(np.prod(logits - logits.mean(axis=0), axis=1)) > 0.5 * np.prod(logits.std(axis=0))
        each_ranks_better = min(first_area, second_area) >= max(difference_area, 0.6)
        if second_area > 0.5 and (first_clarity > CLEAR or (are_correlated and each_ranks_better)):
            raise two_models(source, "both rise with the label")


def two_models(source: Source, evidence: str) -> ValueError:
    first, *_ = columns = source.score_columns
    return ValueError(
        f"{source.path}: {listed(columns)} {evidence}, so they look like the scores of models, not of classes. Read "
        f"one with {setting(score_column=first)}, or all as members with {setting(score_column=columns)}. If the "
        f"file is multi-label, read one finding with {option('score_column')} and {option('label_column')}. "
        f"If they are classes, pass {setting(classes=columns)}."
    )


def _check_sides(source: Source, odds: np.ndarray, labels: np.ndarray, reading: LabelReading, hints: Hints) -> None:
    area, clarity = ranking(odds, labels == 1)
    assumed = source.side_is_assumed or (reading.by_position and not set(source.class_names) <= {"0", "1"})
    if area >= 0.5 or (clarity > -CLEAR and not (assumed and hints.model is None)):
        return
    first, second = source.class_names
    swapped, as_read = setting(classes=[second, first]), setting(classes=[first, second])
    problem = f"{source.path}: as read, the scores are worse than chance (AUROC {area:.2f})."
    if reading.by_position:
        raise ValueError(
            f"{problem} The labels' numbers do not say which is {first!r} and which {second!r}. Name the classes in "
            f"the order of their numbers: {swapped} or {as_read}."
        )
    if source.values.shape[-1] == 1 and (assumed or reading.is_conventional):
        raise ValueError(
            f"{problem} Say which class the score stands for, naming it last: {swapped} if it is "
            f"that of {first!r}, or {as_read}."
        )
    if hints.model is None:  # with one, a network that fails is for the evaluation to show
        raise ValueError(
            f"{problem} The columns' names or the labels may be swapped: correct them. "
            f"If they are right, pass {as_read}."
        )


def _check_order(source: Source, logits: np.ndarray, labels: np.ndarray) -> None:
    """Stop if another numbering of the classes fits the scores far better."""
    from scipy.optimize import linear_sum_assignment

    gaps = np.maximum(logits - logits.max(axis=1, keepdims=True), -30)
    # fit[label, column] says by how many standard errors the column is raised in the rows with that label.
    totals = np.zeros((logits.shape[1],) * 2)
    np.add.at(totals, labels, (gaps - gaps.mean(axis=0)) / (gaps.std(axis=0) + 1e-9))
    counts = np.bincount(labels, minlength=len(totals))
    fit = totals / np.sqrt(np.maximum(counts, 1))[:, None]
    _, best = linear_sum_assignment(fit, maximize=True)
    better, own = fit[np.arange(len(fit)), best], np.diag(fit)
    misplaced = (better - own > 5 + np.sqrt(np.log(len(fit)))) & (own < better / 3)
    mostly_right = np.mean(best[labels] == logits.argmax(axis=1)) > 0.9 > 2 * np.mean(labels == logits.argmax(axis=1))
    # Among many classes, a few with one or two rows fit another column by chance.
    are_many = misplaced.sum() >= max(np.count_nonzero(counts) / 2, 2)
    if are_many or (misplaced & (counts >= 5)).sum() >= 2 or (mostly_right and len(labels) >= 3 * len(fit)):
        order = setting(classes=[source.class_names[c] for c in best] if len(best) <= 30 else ["A", "B", "..."])
        raise ValueError(
            f"{source.path}: the labels are numbers, and in the columns' order they do not fit the scores. Name the "
            f"classes in the order of their numbers. This fits best: {order}"
        )


def _check_not_predictions(source: Source, logits: np.ndarray, labels: np.ndarray) -> None:
    """Beside another column that could hold the truth, weaker evidence is enough."""
    assert source.labels is not None
    if (logits.argmax(axis=1) == labels).all():
        problem = "equal the predicted class in every row"
        expected_errors = np.sum(1 - 1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1))
        is_doubtful = expected_errors > 4
    else:
        problem, odds = "are a step function of the score: one cut-off gives them all", logits[:, 1] - logits[:, 0]
        is_doubtful = logits.shape[1] == 2 and min(luck_of_a_step(x, labels == 1) for x in (odds, -odds)) < 0.05
    is_clear = labels_are_predictions(logits, labels) is not None
    rival = rival_labels(source) if is_doubtful or is_clear else None
    if rival or is_clear:
        raise own_predictions(source, f"{source.path}: the labels ({source.labels.origin}) {problem}", rival)


def rival_labels(source: Source) -> str | None:
    """The other column that is most like true labels, if the labels are really predictions."""
    assert source.labels is not None
    classes = list({name_key(label): label for label in distinct_labels(source.labels.cells)}.values())
    ours, found = indices_by_name(source.labels.cells, classes), []
    for name, cells in source.columns.items():
        key, count = name_key(name), len(set(cells[:1000].tolist()))
        if name == source.labels.name or names.PREDICTED_CLASS.fullmatch(key) or not 1 < count <= 2 * len(classes) + 2:
            continue
        is_named_so = bool(names.TRUTH.fullmatch(key) or names.MAYBE_TRUTH.fullmatch(key))
        theirs = indices_by_name(cells, classes)
        known = (ours >= 0) & (theirs >= 0)
        if known.mean() > 0.5:
            agreement, evidence = _agreement(ours[known], theirs[known])
            is_rival = is_named_so or evidence > 2
        else:  # it spells the classes differently, so only its name and its link to the labels are evidence
            agreement, evidence = max(_agreement(1 * (ours == 0), 1 * (cells == text)) for text in set(cells[:1000]))
            is_rival = is_named_so and evidence > CLEAR
        if is_rival and agreement < 1:
            found.append((is_named_so and evidence > 0, evidence, name))
    return max(found)[2] if found else None


def _agreement(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float]:
    """The share of rows that agree, and how many standard errors it lies above chance."""
    shares = [np.bincount(x, minlength=max(ours.max(), theirs.max()) + 1) / len(x) for x in (ours, theirs)]
    agreement, by_chance = float(np.mean(ours == theirs)), float(shares[0] @ shares[1])
    return agreement, (agreement - by_chance) / math.sqrt((by_chance * (1 - by_chance) + 1e-9) / len(ours))


def own_predictions(source: Source, problem: str, rival: str | None) -> ValueError:
    assert source.labels is not None
    advice = f"Name the true labels with {option('label_column')}."
    if rival is not None:
        advice = f"Column {rival!r} differs from them: if it holds the truth, pass {setting(label_column=rival)}."
    return ValueError(
        f"{problem}, so they look like the model's own predictions. {advice} If these labels are the true ones, pass "
        f"{setting(label_column=source.labels.name or 'NAME')}."
    )


def multi_label(path: Path, evidence: str, score: str, label: str, otherwise: str = "") -> ValueError:
    example: dict[str, object] = {"score_column": score, "label_column": label}
    if names.split_name(score)[1] == "0" and names.finding_of(label) != "0":
        example["classes"] = ["0", "1"]  # or else it is taken for the score of class 0
    return ValueError(
        f"{path} looks multi-label: {evidence}. If every finding has its own labels, {how_to_take_all_findings()}. "
        "Or read one finding at a time, with its own score and its own labels. "
        f"For example, pass {setting(**example)}.{otherwise}"
    )


def check_one_class_a_case(path: Path, score_names: Iterable[str], columns: Columns) -> None:
    """Stops if scores have columns of labels of their own, such as "edema" for "p_edema", that are not one-hot."""
    scores = {names.finding_of(name): name for name in score_names}
    marks = {}
    scores.pop("", None)
    for name in (name for name in columns if names.finding_of(name) in scores):
        # -1 is CheXpert's mark of doubt.
        sides = binary_names([label for label in distinct_labels(as_text(columns[name])) if label != "-1"])
        if sides and "pred" not in name_key(name):
            marks[name] = indices_by_name(as_text(columns[name]), sides) == 1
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
    rankings = [ranking(column, hits) for column in scores.T[:_MOST_COLUMNS]]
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
    columns = columns[:, :_MOST_COLUMNS]
    centred = columns - columns.mean(axis=0)
    lengths = np.linalg.norm(centred, axis=0)
    return bool((centred.T @ centred > 0.5 * np.outer(lengths, lengths)).all())
