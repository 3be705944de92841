"""Checking a reading against the data. Each check stops with the option that settles its doubt."""

import math

import numpy as np

from calib_jax._core.checks import warn
from calib_jax._core.tables import listed, name_key
from calib_jax._core.words import either, option, setting
from calib_jax.predictions._job.doubts import luck_of_a_step
from calib_jax.predictions._read import names
from calib_jax.predictions._read.cells import LabelReading, distinct_labels, indices_by_name
from calib_jax.predictions._read.source import Hints, Source

_MOST_SCORES = 2_000_000
CLEAR = 3  # standard errors
_CLOSE_CALL = 0.4  # in logits: 60 to 40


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
            raise ValueError(
                f"{source.path} looks like the output of {_writer()}, which would be calibrated twice. Give the "
                "original scores, or evaluate it without a model. "
                f"If it is not calibrated, pass {setting(uncalibrated=True)}."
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
        elif reading.by_position:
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
    warn(f"{problem} Check that the columns' names and the labels are right.")


def _check_order(source: Source, logits: np.ndarray, labels: np.ndarray) -> None:
    """Stop if another numbering of the classes fits the scores far better."""
    from scipy.optimize import linear_sum_assignment

    gaps = np.maximum(logits - logits.max(axis=1, keepdims=True), -30)
    # fit[label, column] says by how many standard errors the column is raised in the rows with that label.
    totals = np.zeros((logits.shape[1],) * 2)
    np.add.at(totals, labels, (gaps - gaps.mean(axis=0)) / (gaps.std(axis=0) + 1e-9))
    fit = totals / np.sqrt(np.maximum(np.bincount(labels, minlength=len(totals)), 1))[:, None]
    _, best = linear_sum_assignment(fit, maximize=True)
    better, own = fit[np.arange(len(fit)), best], np.diag(fit)
    misplaced = (better - own > 5 + np.sqrt(np.log(len(fit)))) & (own < better / 3)
    mostly_right = np.mean(best[labels] == logits.argmax(axis=1)) > 0.9 > 2 * np.mean(labels == logits.argmax(axis=1))
    if misplaced.sum() >= 2 or (mostly_right and len(labels) >= 3 * len(fit)):
        order = setting(classes=[source.class_names[c] for c in best] if len(best) <= 30 else ["A", "B", "..."])
        raise ValueError(
            f"{source.path}: the labels are numbers, and in the columns' order they do not fit the scores. Name the "
            f"classes in the order of their numbers. This fits best: {order}"
        )


def _check_not_predictions(source: Source, logits: np.ndarray, labels: np.ndarray) -> None:
    assert source.labels is not None
    subject = f"{source.path}: the labels ({source.labels.origin})"
    if (logits.argmax(axis=1) == labels).all():
        gaps = np.sort(logits - logits.max(axis=1, keepdims=True), axis=1)[:, :-1]
        problem = f"{subject} equal the predicted class in every row"
        if (gaps[:, -1] > -_CLOSE_CALL).sum() >= 5:
            raise own_predictions(source, f"{problem}, even where the scores are near a tie", rival_labels(source))
        expected_errors = np.sum(1 - 1 / (1 + np.exp(gaps).sum(axis=1)))
        is_doubtful, is_unlikely = expected_errors > 4, expected_errors > 8
    elif logits.shape[1] == 2:
        odds = logits[:, 1] - logits[:, 0]
        luck = min(luck_of_a_step(odds, labels == 1), luck_of_a_step(-odds, labels == 1))
        problem = f"{subject} are a step function of the score: one cut-off gives them all"
        is_doubtful, is_unlikely = luck < 0.05, luck < 1e-4
    else:
        return
    rival = rival_labels(source) if is_doubtful else None
    if rival:
        raise own_predictions(source, problem, rival)
    if is_unlikely:
        warn(f"{problem}. Check that they are the true labels, and not the model's own predictions.")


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
