"""A model away from its validation set: noticing the drift, and updating for a new site."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from calib_jax._core.checks import warn
from calib_jax._core.groups import assign_folds, group_codes
from calib_jax._io.tables import listed
from calib_jax.predictions._model import Model
from calib_jax.predictions._top_label import wrong_and_right
from calib_jax.predictions._types import Predictions, find_name, groups_of
from calib_jax.shift import Reference, fit_reference

_MOST_CLASSES = 1024  # a reference grows with their square
_MOST_SCORES = 5_000_000
_MOST_TESTED = 2**21  # scores; by then the noise is all in the reference
_FALSE_ALARMS = 0.01
_WORTH_SAYING = 0.2  # a change in the log-odds of a class's share
_FEW_LABELS = 30


def with_baseline(model: Model, logits: np.ndarray, labels: np.ndarray, codes: np.ndarray, seed: int) -> Model:
    """The model, with a summary of its site's predictions. For a confidence alone, `labels` say which are right."""
    calibrated = _watched(model, model.calibrator(logits))
    output = calibrated if model.adaptation is None else np.asarray(model.adaptation(calibrated))
    reference = _reference(calibrated, labels, codes, seed)
    mean = np.exp(output).mean(axis=0, dtype=float).astype(np.float32)
    model = dataclasses.replace(model, mean_probs=mean, baseline_units=int(codes.max()) + 1)
    if model.adaptation is None:
        return dataclasses.replace(model, reference=reference)
    return dataclasses.replace(model, site_reference=reference)


def _watched(model: Model, log_probs: Any) -> np.ndarray:
    return np.asarray(wrong_and_right(log_probs) if model.top_only else log_probs)


def _reference(log_probs: np.ndarray, labels: np.ndarray, codes: np.ndarray, seed: int) -> Reference | None:
    if log_probs.shape[1] > _MOST_CLASSES:
        return None
    rows = assign_folds(codes, -(-log_probs.size // _MOST_SCORES), seed) == 0
    return fit_reference(log_probs[rows], labels[rows], groups=codes[rows], seed=seed)


def warn_of_drift(model: Model, calibrated: np.ndarray, output: np.ndarray) -> None:
    """`calibrated` is the calibrator's output, and `output` the whole model's."""
    if model.mean_probs is None:
        return
    signs = list(filter(None, [_changed_share(model, np.exp(_watched(model, output)))]))
    if (parts := -(-calibrated.size // _MOST_TESTED)) > 1:
        calibrated = calibrated[np.random.default_rng(0).permutation(len(calibrated))[::parts]]
    reference = model.site_reference or model.reference
    if reference is not None and (test := reference.test(_watched(model, calibrated))).shifted:
        signs.append(
            "their pattern differs by more than a change of prevalence explains "
            f"(statistic {test.statistic:.1f}, limit {test.limit:.1f})"
        )
    if signs:
        origin = "the validation set" if model.adaptation is None else "the site that the model was updated for"
        promise = ", and the decisions' guarantee may not hold" if model.decisions else ""
        remedy = "label some cases and fit again" if model.top_only else "run calib-jax update"
        warn(
            f"These predictions have drifted from {origin}: {', and '.join(signs)}. The probabilities may be "
            f"miscalibrated{promise}. For a new site, {remedy}."
        )


def _changed_share(model: Model, probs: np.ndarray) -> str | None:
    """By Chernoff's bound, which holds for rare classes and for a single row too."""
    old, new = (np.clip(x, 1e-9, 1 - 1e-9) for x in (np.asarray(model.mean_probs, float), probs.mean(0, dtype=float)))
    rows, units = len(probs), model.baseline_units or 1e12  # stated shares have no noise
    common = (rows * new + units * old) / (rows + units)

    def divergence(p: np.ndarray) -> np.ndarray:
        return p * np.log(p / common) + (1 - p) * np.log((1 - p) / (1 - common))

    evidence = rows * divergence(new) + units * divergence(old)
    evidence[np.abs(np.log(new / (1 - new) * (1 - old) / old)) < _WORTH_SAYING] = 0
    if evidence.max() < np.log(len(old) / _FALSE_ALARMS):
        return None
    c = int(evidence.argmax()) if len(old) > 2 else next(iter(() if model.top_only else model.positive), 1)
    name = "confidence" if model.top_only else f"probability of {model.class_names[c]}"
    return f"the mean {name} is {new[c]:.1%} and was {old[c]:.1%}"


def update(
    model: Model,
    predictions: Predictions | None = None,
    *,
    prevalence: float | Mapping[str, float] | None = None,
    group: str | None = None,
    seed: int = 0,
) -> Model:
    """The model for a new site, by `shift.Reference.adapt`. Its `.adaptation` says what was done.

    It has no decisions, because their guarantee was for the old site. An earlier update is replaced, not added to.

    Args:
        model: from `fit`.
        predictions: the site's, from `read(..., model=model)`. With labels, of which 50 suffice, those are used.
            Without, confidence is lowered if the site has shifted.
        prevalence: the share of the positive class at the site, or shares by class name. The classes left out divide
            the rest as they did before. It is used in place of any labels, and needs no predictions.
        group: the column that names each row's patient, who then counts once.
        seed: fixes the resamples of the site's own test for drift.
    """
    if model.top_only:
        raise ValueError(
            "This model knows the top class's confidence only. Label 50 of the site's cases, and fit again."
        )
    if predictions is None and prevalence is None:
        raise ValueError("An update needs the new site's predictions, or its --prevalence.")
    if predictions is not None and predictions.class_names != model.class_names:
        raise ValueError("Read the site's predictions with model=model, so that their classes are in its order.")
    labels = None if predictions is None or prevalence is not None else predictions.labels
    if model.reference is None and labels is None:
        raise ValueError(
            "This model holds no summary of its validation set, because release 0.1 fitted it or it has over "
            f"{_MOST_CLASSES:,} classes. Run calib-jax fit again, or update it from labelled cases."
        )
    shares = None if prevalence is None else _shares(model, prevalence, predictions)
    bare = dataclasses.replace(model, certificate=None, triage=None, sets=None, site_reference=None)
    if predictions is None:
        adaptation = model.reference.adapt(None, shares=shares)  # type: ignore[union-attr]
        return dataclasses.replace(bare, adaptation=adaptation, mean_probs=shares, baseline_units=0)
    calibrated = np.asarray(model.calibrator(predictions.logits))
    codes = group_codes(groups_of(predictions, group), len(calibrated))
    if labels is not None and (codes.max() + 1 < _FEW_LABELS or labels.min() == labels.max()):
        warn(f"Under {_FEW_LABELS} labelled cases, or those of one class alone, say little. Label 50 random ones.")
    reference = model.reference or fit_reference(calibrated, labels)  # an update from labels uses none of it
    weights = np.float32(1 / np.bincount(codes)[codes])
    bare = dataclasses.replace(
        bare, adaptation=reference.adapt(calibrated, shares=shares, labels=labels, weights=weights)
    )
    return with_baseline(bare, predictions.logits, calibrated.argmax(axis=1) if labels is None else labels, codes, seed)


def _shares(model: Model, prevalence: float | Mapping[str, float], predictions: Predictions | None) -> np.ndarray:
    names, old = model.class_names, np.asarray(model.reference.typical.shares, float)  # type: ignore[union-attr]
    stated: dict[tuple[int, ...], float]
    if isinstance(prevalence, Mapping):
        stated = {(c,): share for name, share in prevalence.items() if (c := find_name(str(name), names)) is not None}
        if len(stated) < len(prevalence):
            raise ValueError(f"--prevalence names {listed(prevalence)}, but the classes are {listed(names)}.")
    elif positive := (predictions.positive if predictions else ()) or model.positive or _scored_class(model):
        stated = {positive: prevalence}
    else:
        raise ValueError(f"Say whose prevalence that is, as in --prevalence {names[-1]}={prevalence}.")
    shares, rest = np.zeros(len(names)), 1 - sum(stated.values())
    for classes, share in stated.items():
        shares[list(classes)] = share * old[list(classes)] / old[list(classes)].sum()
    unstated = shares == 0
    if not all(0 < share < 1 for share in stated.values()) or not (rest > 0 if unstated.any() else abs(rest) < 0.02):
        raise ValueError(
            f"--prevalence takes fractions above 0, such as 0.05, that sum to 1 over all classes. Got {prevalence}."
        )
    shares[unstated] = rest * old[unstated] / old[unstated].sum()
    return (shares / shares.sum()).astype(np.float32)


def _scored_class(model: Model) -> tuple[int, ...]:
    """The class that a single score stands for."""
    return (1,) if len(model.score_columns) == 1 and not model.layout else ()
