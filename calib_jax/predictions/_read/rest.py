"""A single score beside more than two diagnoses: the positive class against the rest."""

import dataclasses
import difflib
import re
from collections.abc import Sequence

import numpy as np

from calib_jax._core.tables import TEXT, find_name, find_names, listed, name_key
from calib_jax._core.words import option, setting
from calib_jax.predictions._read import names
from calib_jax.predictions._read.cells import advice_to_drop, binary_names, distinct_labels, indices_by_name
from calib_jax.predictions._read.source import Hints, Source


def any_of(classes: Sequence[str]) -> str:
    return " or ".join(sorted(classes))


def _rest_of(name: str) -> str:
    """Name the class that holds every other label. A model keeps only this name, and reads later files by it."""
    return f"not ({name})" if " or " in name else f"not {name}"


def with_two_classes(source: Source, score_name: str, hints: Hints) -> Source:
    """Name the two classes of a single score. Where one of them means "the rest", merge the other labels into it."""
    labels = [] if source.labels is None else distinct_labels(source.labels.cells)
    shares = [label for label in labels if re.fullmatch(r"0?[.,]\d+", label)]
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
    rest = next((i for i in (0, 1) if name_key(classes[i]) == name_key(_rest_of(classes[1 - i]))), None)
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
    return _rest_of(any_of(named)), any_of(named)


def _pooled(source: Source, labels: list[str], rest: int, is_stated: bool) -> Source:
    """Rename every label that is not positive to the class at position `rest`."""
    classes = source.class_names
    strays = [label for label in labels if find_name(label, classes) is None]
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
                f"pass {setting(classes=[_rest_of(positive), positive])}."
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
