"""Updating a model for a new site."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from calib_jax._core.checks import warn
from calib_jax._core.tables import find_name, listed
from calib_jax._core.words import either, option, setting
from calib_jax.predictions._gate import cases_of, sampling_of
from calib_jax.predictions._job.cases import Cases
from calib_jax.predictions._job.site import adapted, adapted_to_shares, reference_of
from calib_jax.predictions._model import Model
from calib_jax.predictions._types import Predictions, check_read_for, with_floor_of


def update(
    model: Model,
    predictions: Predictions | None = None,
    *,
    prevalence: float | Mapping[str, float] | None = None,
    group: str | None = None,
    seed: int = 0,
    weight_column: str | None = None,
) -> Model:
    """Move a model to a new site, by `shift.Reference.adapt`. An earlier update is replaced, not added to.

    Args:
        model: from `fit`.
        predictions: the site's, from `read(..., model=model)`. With labels, of which 50 suffice, those are used.
            With neither labels nor a prevalence, nothing changes.
        prevalence: the share of the positive class at the site, or shares by class name. The classes left out divide
            the rest as they did before. It needs no predictions. If they are labelled, the labels
            are weighted to it, so they may have been picked by outcome.
        group: the column that names each row's patient, who then counts once. The default is the model's.
        seed: fixes which of each patient's rows the test of shift sees.
        weight_column: the column that holds one over each case's chance of being among the predictions. The default
            is the model's.

    Returns:
        A new `Model`, whose `.adaptation` says what was done. It has no decisions, because their guarantee was for
        the old site.
    """
    if model.top_only:
        raise ValueError(
            "This model knows the top class's confidence only. Label 50 of the site's cases, and fit again."
        )
    if predictions is None and prevalence is None:
        raise ValueError(f"An update needs the new site's predictions, or its {option('prevalence')}.")
    shares = None if prevalence is None else _shares(model, prevalence, predictions)
    if predictions is None:
        return adapted_to_shares(model, shares)
    check_read_for(model, predictions)
    predictions = with_floor_of(model, predictions)
    site = _site(model, predictions, group, weight_column)
    for note in site.notes:
        warn(note)
    return adapted(model, site, is_labelled=predictions.labels is not None, shares=shares, seed=seed)


def _site(model: Model, predictions: Predictions, group: str | None, weight_column: str | None) -> Cases:
    """The cases with the calibrator's output as their logits."""
    if predictions.labels is None:
        calibrated, sampling = (
            model._outputs(predictions.logits)[0],
            sampling_of(predictions, model, group, weight_column),
        )
        site = Cases.of(calibrated, calibrated.argmax(axis=1), sampling.groups, sampling.weights)
        return dataclasses.replace(site, notes=sampling.notes)
    site = cases_of(predictions, model, group=group, weight_column=weight_column)
    others = None if site.unlabelled is None else model._outputs(site.unlabelled)[0]
    return dataclasses.replace(site, logits=model._outputs(site.logits)[0], unlabelled=others)


def _shares(model: Model, prevalence: float | Mapping[str, float], predictions: Predictions | None) -> np.ndarray:
    """Turn a prevalence into shares [C]. Classes that were not named one by one keep their old proportions."""
    positive = (predictions.positive if predictions else ()) or model.positive or _scored_class(model)
    names, old = model.class_names, np.asarray(reference_of(model).typical.shares, float)
    stated: dict[tuple[int, ...], float]
    if isinstance(prevalence, Mapping):
        by_position = {find_name(str(name), names): share for name, share in prevalence.items()}
        stated = {(c,): share for c, share in by_position.items() if c is not None}
        if len(stated) < len(prevalence):
            raise ValueError(f"{option('prevalence')} names {listed(prevalence)}, but the classes are {listed(names)}.")
    elif positive:
        stated = {positive: prevalence}
    else:
        example = either(
            command=setting(prevalence=f"{names[-1]}={prevalence}"), python=setting(prevalence={names[-1]: prevalence})
        )
        raise ValueError(f"Say whose prevalence that is, as in {example}.")
    shares, rest = np.zeros(len(names)), 1 - sum(stated.values())
    for classes, share in stated.items():
        shares[list(classes)] = share * old[list(classes)] / old[list(classes)].sum()
    unstated = shares == 0
    if not all(0 < share < 1 for share in stated.values()) or not (rest > 0 if unstated.any() else abs(rest) < 0.02):
        raise ValueError(
            f"{option('prevalence')} takes fractions above 0, such as 0.05, that sum to 1 over all classes. "
            f"Got {prevalence}."
        )
    shares[unstated] = rest * old[unstated] / old[unstated].sum()
    return (shares / shares.sum()).astype(np.float32)


def _scored_class(model: Model) -> tuple[int, ...]:
    """The class that a single score stands for."""
    return (1,) if len(model.score_columns) == 1 and not model.layout else ()
