"""What a single score stands for: one of two classes, one against the rest, or whichever class is predicted."""

import dataclasses
import difflib
from collections.abc import Sequence

import numpy as np

from calib_jax._core.tables import TEXT, check_extent, find_name, find_names, finder, listed, name_key
from calib_jax._core.words import option, setting
from calib_jax.predictions._read import names
from calib_jax.predictions._read.cells import (
    advice_to_drop,
    binary_names,
    distinct_labels,
    indices_by_name,
    is_fractional,
    is_share,
)
from calib_jax.predictions._read.doubts import own_predictions, ranking, rival_labels
from calib_jax.predictions._read.kinds import SLACK, with_logarithm_undone
from calib_jax.predictions._read.source import Columns, Hints, Labels, Source

_ROUNDING = 0.006


def predicted_column(columns: Columns, labels: Labels | None) -> str | None:
    others = {name: name_key(name) for name in columns if labels is None or name != labels.name}
    found = [name for name, key in others.items() if names.PREDICTED_CLASS.fullmatch(key)]
    # Where another column holds the truth, "label" is the model's.
    found += [name for name, key in others.items() if key == "label" and labels is not None and labels.name]
    return next((name for name in found if not is_fractional(columns[name]) and distinct_labels(columns[name])), None)


def with_predicted_class(source: Source, hints: Hints, score_name: str | None = None) -> Source:
    """Settle what a single score stands for: one of two classes, or the predicted class. Several scores are kept."""
    source = with_logarithm_undone(source, [score_name] if score_name else source.score_columns, hints)
    stated = hints.scores == "confidence" or (hints.model is not None and hints.model.layout == "confidence")
    column = predicted_column(source.columns, source.labels)
    if source.values.shape[-1] > 1 or (len(source.values) > 1 and len(source.class_names) == 2):
        if hints.scores == "confidence":
            raise ValueError(
                f"{source.path} has several score columns. Name the confidence with {option('score_column')}."
            )
        return source if source.values.shape[-1] > 1 else _with_two_classes(source, "", hints)
    name = score_name or source.score_columns[0]
    if column is None and hints.label_column is None and hints.scores not in ("logits", "probs"):
        _check_label_is_not_predicted(source, name)
    if column is None and stated and source.labels is None:
        column = next((other for other in source.columns if name_key(other) == "label"), None)
    called_so = bool(names.CONFIDENCE.fullmatch(name_key(names.without_percent(name))))
    if column is None and (stated or (called_so and hints.scores is None and not hints.score_columns)):
        raise ValueError(
            f"{source.path} needs a column 'prediction' with the class that {name!r} is the confidence of. If it is "
            f"the probability of one class, pass {setting(score_column=name, scores='probs')}."
        )
    if column is None or len(source.values) > 1:
        return _with_two_classes(source, name, hints)
    if stated or (hints.scores is None and _is_confidence(source, column, name, called_so)):
        return _spread(source, column, hints)
    return _with_two_classes(source, name, hints)


def _check_label_is_not_predicted(source: Source, name: str) -> None:
    """PyCaret and Hugging Face write the predicted class as "label", and the confidence in it as "score"."""
    if source.labels is None or name_key(source.labels.name or "") != "label":
        return
    classes = distinct_labels(source.labels.cells)
    known = np.isfinite(source.values[0, :, 0]) & (source.labels.cells != "")
    scores = source.values[0, known, 0] / (100 if source.declared == "percent" else 1)
    scores = scores / 100 if scores.max(initial=0) > 50 else scores
    if len(classes) < 2 or len(np.unique(scores)) < 10 or scores.max() > 1 + SLACK:
        return
    if scores.min() < 1 / len(classes) - _ROUNDING or find_name(names.split_name(name)[1], classes) is not None:
        return
    rival = rival_labels(source)
    # Cases that were chosen for a high risk have such scores too, but there the score ranks the labels.
    sides = binary_names(classes)
    is_backwards = sides is not None and ranking(scores, indices_by_name(source.labels.cells[known], sides) == 1)[1] < 0
    if rival or (is_backwards and len(scores) >= 30 and scores.min() < 0.55):
        problem = (
            f"{source.path}: {name!r} is never below 1/{len(classes)}, as if it were the confidence in the labels "
            f"({source.labels.origin})"
        )
        raise own_predictions(source, problem, rival)


def _classes(source: Source, column: str) -> list[str]:
    predicted = distinct_labels(source.columns[column])
    labels = [] if source.labels is None else distinct_labels(source.labels.cells)
    found = {name_key(name): name for name in (*predicted, *labels)}
    return sorted(found.values(), key=lambda name: (len(name) * name.isdecimal(), name))


def _is_confidence(source: Source, column: str, name: str, called_so: bool) -> bool:
    """Whether the score `name` is the confidence in the class of `column`. `called_so` is what its name suggests."""
    scores, predicted = source.values[0, :, 0], distinct_labels(source.columns[column])
    known = np.isfinite(scores)
    whole = 100 if source.declared == "percent" else 1
    labels = [] if source.labels is None else distinct_labels(source.labels.cells)
    alike = not labels or bool(find_names(labels, predicted))
    if not (alike and known.any() and scores[known].min() >= 0 and scores[known].max() <= whole * (1 + SLACK)):
        return called_so
    if len(labels or predicted) > 2 or called_so:
        return called_so or find_name(names.split_name(name)[1], labels or predicted) is None
    if scores[known].min() < (0.5 - _ROUNDING) * whole or len(predicted) > 2:
        return False
    sides = [scores[known & (indices_by_name(source.columns[column], predicted) == c)] for c in range(len(predicted))]
    if len(sides) == 2 and all(map(len, sides)) and sides[0].max() > sides[1].min() and sides[1].max() > sides[0].min():
        return True  # no threshold on one class's probability gives these predictions
    if len(source.class_names) == 2 and len(predicted) == 1 and find_name(predicted[0], source.class_names) == 1:
        return False  # both readings agree
    if len(source.class_names) == 2 and find_name(names.split_name(name)[1], source.class_names) is not None:
        return False
    raise ValueError(
        f"{source.path}: {name!r} is never below a half, so it could be the confidence in the class of {column!r}, or "
        f"the probability of one class. Say which with {setting(scores='confidence')} or {setting(scores='probs')}."
    )


def _spread(source: Source, column: str, hints: Hints) -> Source:
    """The predicted class gets its confidence, and the others share the rest."""
    found = _classes(source, column)
    base = hints.classes or (hints.model.class_names if hints.model else binary_names(found) or ())
    in_base = finder(base)
    classes = (*base, *(name for name in found if in_base(name) is None))
    check_extent(source.path, source.values.shape[1], len(classes))  # each class gets a column
    predicted = indices_by_name(source.columns[column], classes)
    confidence = source.values[0, :, 0] / (100 if source.declared == "percent" else 1)
    confidence = np.where(predicted < 0, np.nan, confidence)
    if source.labels is not None:
        labels = distinct_labels(source.labels.cells)
        if len(labels) > 1 and not find_names(distinct_labels(source.columns[column]), labels):
            raise ValueError(
                f"{source.path}: column {column!r} and the labels name no class alike. Spell them one way."
            )
    bad = (confidence > 1 + SLACK) | (confidence < 1 / len(classes) - _ROUNDING) | (len(classes) < 2)
    if bad.any():
        raise ValueError(
            f"{source.locate(0, int(bad.argmax()), 0)} holds {source.values[0, bad.argmax(), 0]:g}, but the confidence "
            f"in the top one of {len(classes)} classes lies between {1 / len(classes):.3g} and 1. If there are more "
            f"classes, name them all with {option('classes')}. If it is one class's score, pass "
            f"{setting(scores='probs')} or {setting(scores='logits')}."
        )
    confidence = confidence.clip(1 / len(classes) + 1e-6, 1)[:, None]
    probs = np.where(np.arange(len(classes)) == predicted[:, None], confidence, (1 - confidence) / (len(classes) - 1))
    return dataclasses.replace(
        source,
        values=probs[None],
        class_names=classes,
        locate=lambda member, row, _: source.locate(member, row, 0),
        declared="probs",
        layout="confidence",
        side_is_assumed=False,
    ).noting(f"The score is the confidence in the class of {column!r}.")


def any_of(classes: Sequence[str]) -> str:
    return " or ".join(sorted(classes))


def rest_of(name: str) -> str:
    """Name the class that holds every other label. A model keeps only this name, and reads later files by it."""
    return f"not ({name})" if " or " in name else f"not {name}"


def _with_two_classes(source: Source, score_name: str, hints: Hints) -> Source:
    """Name the two classes of a single score. Where one of them means "the rest", merge the other labels into it."""
    labels = [] if source.labels is None else distinct_labels(source.labels.cells)
    shares = [label for label in labels if is_share(label) and label[0] in "0.,"]
    if source.labels is not None and shares and find_name(shares[0], source.class_names) is None:
        row = int((indices_by_name(source.labels.cells, shares) >= 0).argmax())
        raise ValueError(
            f"{source.labels.locate(row)} holds {source.labels.cells[row]!r}, but a label must be one class, not a "
            f"share. Name a column of classes with {option('label_column')}."
        )
    if not source.class_names and len(labels) > 2:
        source = dataclasses.replace(source, class_names=_sides(source, labels, score_name, hints))
    classes = source.class_names
    if len(classes) != 2:
        raise ValueError(
            f"{source.path} has one score column, {score_name!r}, and the labels {listed(labels)}. A single score "
            f"needs two classes; say which it stands for with {setting(classes=['NEGATIVE', 'POSITIVE'])}."
        )
    rest = next((i for i in (0, 1) if name_key(classes[i]) == name_key(rest_of(classes[1 - i]))), None)
    is_rest_named = rest is not None and find_name(classes[rest], labels) is None
    if not is_rest_named and find_name(any_of(hints.positive), classes) != 1:
        return source
    are_positions = binary_names(labels) and not (is_rest_named and any(map(str.isdecimal, classes)))
    return source if are_positions else _pooled(source, labels, rest or 0, is_rest_named and bool(hints.classes))


def _sides(source: Source, labels: list[str], score_name: str, hints: Hints) -> tuple[str, str]:
    own = find_name(names.split_name(score_name)[1], labels)
    named = [labels[i] for i in find_names(hints.positive, labels)]
    problem = f"{source.path} has one score column, {score_name!r}, and the labels {listed(labels)}."
    if not hints.positive:
        unknown = [label for label in labels if names.UNKNOWN.fullmatch(name_key(label))]
        example = setting(positive="CLASS" if own is None else labels[own])
        raise ValueError(f"{problem}{advice_to_drop(unknown)} To judge one class against the rest, pass {example}.")
    if len(named) < len(hints.positive) or len(set(named)) == len(labels):
        raise ValueError(
            f"{problem} {option('positive')} must name some of those, but it names {listed(hints.positive)}."
        )
    if own is not None and named != [labels[own]] and not labels[own].isdecimal():
        raise ValueError(
            f"{problem} The score seems to be that of {labels[own]!r} alone, so pass {setting(positive=labels[own])}."
        )
    return rest_of(any_of(named)), any_of(named)


def _pooled(source: Source, labels: list[str], rest: int, is_stated: bool) -> Source:
    """Rename every label that is not positive to the class at position `rest`."""
    classes = source.class_names
    strays = {label for label in labels if find_name(label, classes) is None}
    if source.labels is None or not strays:
        return source
    positive = classes[1 - rest]
    positive_keys = {name_key(name) for name in (positive, *positive.split(" or "))}
    is_positive = [name_key(label.removeprefix("'")) in positive_keys for label in labels]
    others = [label for label, is_so in zip(labels, is_positive, strict=True) if not is_so and label in strays]
    if not is_stated:
        doubtful = [label for label in others if _may_be_no_diagnosis(label, labels, classes, positive)]
        if doubtful or not any(is_positive):
            row = int((indices_by_name(source.labels.cells, doubtful or others) >= 0).argmax())
            raise ValueError(
                f"{source.labels.locate(row)} holds {source.labels.cells[row][:40]!r}, which is not a class. Correct "
                f"it if it is misspelt.{advice_to_drop(doubtful)} If every label but {positive!r} is a negative case, "
                f"pass {setting(classes=[rest_of(positive), positive])}."
            )
    found = indices_by_name(source.labels.cells, labels)
    renamed = np.array([positive if is_so else classes[rest] for is_so in is_positive], TEXT)
    cells = np.where(found < 0, source.labels.cells, renamed[found])
    source = dataclasses.replace(source, labels=dataclasses.replace(source.labels, cells=cells))
    return source.noting(f"The labels {listed(others, 30)} count as {classes[rest]!r}.") if others else source


def _may_be_no_diagnosis(label: str, labels: list[str], classes: Sequence[str], positive: str) -> bool:
    """Whether a label may be no diagnosis at all, such as "pending", a misspelt class, or a 9 among 0 and 1."""
    key, keys = name_key(label), [name_key(name) for name in (*classes, *positive.split(" or "))]
    keys = [other for other in keys if not other.startswith("not_") and "_or_" not in other]
    is_misspelt = not key.isdecimal() and any(
        (other in key and len(other) > 2)
        or key.startswith(other)
        or other.startswith(key)
        or difflib.SequenceMatcher(None, key, other).ratio() > 0.85
        for other in keys
    )
    pair = binary_names([positive])
    is_third = pair is not None and pair != ("1", "2") and key not in pair and set(pair) <= set(map(name_key, labels))
    return bool(names.UNKNOWN.fullmatch(key)) or is_misspelt or is_third
