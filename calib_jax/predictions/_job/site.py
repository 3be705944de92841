"""A fit away from the cases that it was fitted on: noticing the drift, and adapting to a new site."""

import dataclasses
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy.special import chdtri

from calib_jax._core.checks import warn
from calib_jax._core.types import ArrayLike
from calib_jax._core.weights import assign_folds, effective_size, weights_as_evidence
from calib_jax._core.words import either
from calib_jax.predictions._job.calibrated import Calibrated, in_blocks
from calib_jax.predictions._job.cases import Cases
from calib_jax.predictions._job.gate import check_classes_vary, labels_are_the_scores, labels_missing_by_score
from calib_jax.shift import Reference, ShiftTest, fit_reference
from calib_jax.shift._reference import from_labels, from_labels_at
from calib_jax.shift._shares import as_stated_shares

Fitted = TypeVar("Fitted", bound=Calibrated)

_MOST_CLASSES = 4096  # a reference grows with their square
_MOST_SCORES = 5_000_000
_MOST_TESTED = 2**21  # scores; by then the noise is all in the reference
_FALSE_ALARMS = 0.01
# The reference's test is made for a level of 4.5%, too high for stopping work. Its statistic is about chi-square.
_PATTERN_LEVEL, _FREEDOM = 0.045, 4
_WORTH_SAYING = 0.2  # a change in the log-odds of a class's share
_FEW_LABELS = 30


def with_baseline(fitted: Fitted, calibrated: Cases, seed: int) -> Fitted:
    """With a summary of its site, from the calibrator's output there."""
    watched = fitted._watched(calibrated.logits)
    output = watched if fitted.adaptation is None else in_blocks(fitted.adaptation, watched)
    if watched.shape != calibrated.logits.shape:  # a confidence alone, whose outcome is being right
        calibrated = dataclasses.replace(calibrated, labels=1 * (calibrated.logits.argmax(axis=1) == calibrated.labels))
    summary = {
        "reference" if fitted.adaptation is None else "site_reference": _reference(watched, calibrated, seed),
        "mean_probs": _mean_probs(output, calibrated.weights).astype(np.float32),
        "baseline_units": _effective_units(calibrated.codes, calibrated.weights),
    }
    return dataclasses.replace(fitted, **summary)  # type: ignore[type-var]


def _reference(log_probs: np.ndarray, cases: Cases, seed: int) -> Reference | None:
    if log_probs.shape[1] > _MOST_CLASSES:
        return None
    rows = assign_folds(cases.codes, -(-log_probs.size // _MOST_SCORES), seed) == 0
    weights = weights_as_evidence(cases.weights[rows])
    return fit_reference(log_probs[rows], cases.labels[rows], weights=weights, groups=cases.codes[rows])


def _mean_probs(log_probs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.einsum("n,nc->c", weights / weights.sum(), np.exp(log_probs))


def _effective_units(codes: np.ndarray, weights: np.ndarray) -> int:
    """The groups, or fewer as their weights are unequal."""
    return max(round((codes.max() + 1) * effective_size(weights) / len(weights)), 1)


class Drift(NamedTuple):
    """How new predictions differ from those that a fit was made for."""

    signs: list[str]  # in words
    stops: bool  # whether they are clear enough to stop work, and more than a prevalence that its promises survive


def drift_of(
    fitted: Calibrated,
    calibrated: np.ndarray,
    output: np.ndarray,
    codes: np.ndarray | None = None,
    weights: np.ndarray | None = None,
    looks: int = 1,
) -> Drift:
    """`calibrated` is the calibrator's output, and `output` the whole. `codes` are the rows' groups."""
    if fitted.mean_probs is None:
        return Drift([], False)
    weights = np.ones(len(output)) if weights is None else weights
    units = _effective_units(np.arange(len(output)) if codes is None else codes, weights)
    if codes is None and fitted.fitted_on and fitted.fitted_on.groups:  # as many rows a patient as it was fitted on
        units = max(round(units * fitted.fitted_on.groups / fitted.fitted_on.rows), 1)
    share = _changed_share(fitted, _mean_probs(fitted._watched(output), weights), units, _FALSE_ALARMS / looks)
    test = pattern_test(fitted, calibrated, weights, units)
    margin = chdtri(_FREEDOM, _FALSE_ALARMS / looks) / chdtri(_FREEDOM, _PATTERN_LEVEL)
    pattern = test is not None and bool(test.statistic > margin * test.limit)
    signs = [share, pattern and "their pattern has changed by more than chance and another prevalence could explain"]
    needs_its_prevalence = any(each._is_certified and not each._holds_at_any_prevalence for each in fitted._promising)
    return Drift([sign for sign in signs if sign], pattern or (share is not None and needs_its_prevalence))


def signs_of_drift(fitted: Calibrated, calibrated: np.ndarray, output: np.ndarray, cases: Cases) -> list[str]:
    return drift_of(fitted, calibrated, output, cases.codes, cases.weights, cases.looks).signs


def pattern_test(fitted: Calibrated, calibrated: np.ndarray, weights: np.ndarray, units: int) -> ShiftTest | None:
    """The reference's test, for rows that are worth `units` independent ones."""
    if (reference := fitted.site_reference or fitted.reference) is None:
        return None
    parts = -(-calibrated.size // _MOST_TESTED)
    rows = np.random.default_rng(0).permutation(len(calibrated))[::parts] if parts > 1 else slice(None)
    test = reference.test(fitted._watched(calibrated[rows]), weights=weights_as_evidence(weights[rows]))
    statistic = float(test.statistic) * min(units / len(weights[rows]), 1)
    return ShiftTest(statistic, statistic > float(test.limit), float(test.limit))  # type: ignore[arg-type]


def drift_in_words(fitted: Calibrated, signs: list[str]) -> str:
    is_at_home = fitted.adaptation is None or fitted.adaptation._changes_nothing
    origin = "the validation set that it was fitted on" if is_at_home else "its updated site"
    return f"The model's predictions have drifted from {origin}: {', and '.join(signs)}."


def warn_of_drift(fitted: Calibrated, signs: list[str], remedy: str) -> None:
    if signs:
        warn(f"{drift_in_words(fitted, signs)} The probabilities may be miscalibrated. For a new site, {remedy}.")


def _changed_share(fitted: Calibrated, mean: np.ndarray, rows: int, level: float) -> str | None:
    """By Chernoff's bound, which holds for rare classes and for a single row too."""
    old, new = (np.clip(x, 1e-9, 1 - 1e-9) for x in (np.asarray(fitted.mean_probs, float), mean))
    units = fitted.baseline_units or 1e12  # stated shares have no noise
    common = (rows * new + units * old) / (rows + units)

    def divergence(p: np.ndarray) -> np.ndarray:
        return p * np.log(p / common) + (1 - p) * np.log((1 - p) / (1 - common))

    evidence = rows * divergence(new) + units * divergence(old)
    evidence[np.abs(np.log(new / (1 - new) * (1 - old) / old)) < _WORTH_SAYING] = 0
    if evidence.max() < np.log(len(old) / level):
        return None
    c = int(evidence.argmax()) if len(old) > 2 else next(iter(fitted.positive), 1)
    return f"the mean {fitted._share_called(c)} is {new[c]:.1%} and was {old[c]:.1%}"


def reference_of(fitted: Calibrated) -> Reference:
    if fitted.reference is None:
        raise ValueError(
            "This holds no summary of the cases that it was fitted on, because an early release fitted it or it has "
            f"over {_MOST_CLASSES:,} classes. Adapt it from labelled cases alone, or fit again."
        )
    return fitted.reference


def without_a_site(fitted: Fitted) -> Fitted:
    """Without its decisions, whose promises were for the old site, and without what an earlier adaptation left."""
    bare = fitted._with_decisions([])._recording("updated", None)
    return dataclasses.replace(bare, site_reference=None, mean_probs=None)  # type: ignore[type-var]


def adapted_to_shares(fitted: Fitted, shares: ArrayLike) -> Fitted:
    """For a new site of which nothing else is known."""
    adaptation = reference_of(fitted).adapt(None, shares=shares)
    return dataclasses.replace(without_a_site(fitted), adaptation=adaptation, mean_probs=shares, baseline_units=0)  # type: ignore[type-var]


def adapted(fitted: Fitted, site: Cases, *, is_labelled: bool, shares: Any, seed: int) -> Fitted:
    """For a new site, from the calibrator's output there. Without true labels, `site` has the predicted ones."""
    bare = without_a_site(fitted)._recording("updated", site if is_labelled else None)
    reference: Any = reference_of(fitted) if not is_labelled or shares is not None else None
    if is_labelled and shares is not None:
        site = _weighted_to(as_stated_shares(shares, reference.num_classes), site, fitted)
    if is_labelled:
        _check_labels(site, fitted)
    # Each patient counts once.
    counts = weights_as_evidence(site.weights) / np.bincount(site.codes)[site.codes].astype(np.float32)
    if not is_labelled and (shares is None or isinstance(shares, str)):
        # The test of shift takes rows as independent whatever their weights, so it gets one of each patient's.
        order = np.random.default_rng(seed).permutation(len(counts))
        chosen = np.isin(np.arange(len(counts)), order[np.unique(site.codes[order], return_index=True)[1]])
        adaptation = reference.adapt(site.logits, shares=shares, weights=weights_as_evidence(site.weights * chosen))
    elif not is_labelled:
        adaptation = reference.adapt(site.logits, shares=shares, weights=counts)
    elif shares is None:
        adaptation = from_labels(site.logits, site.labels, counts)
    else:
        adaptation = from_labels_at(
            as_stated_shares(shares, reference.num_classes), site.logits, site.labels, counts, reference
        )
    if adaptation._changes_nothing:  # so the site must not become the baseline, or its drift would go unseen
        kept = adaptation if fitted.adaptation is None or fitted.adaptation._changes_nothing else fitted.adaptation
        return dataclasses.replace(fitted._with_decisions([]), adaptation=kept)  # type: ignore[type-var]
    return with_baseline(dataclasses.replace(bare, adaptation=adaptation), site, seed)  # type: ignore[type-var]


def _check_labels(site: Cases, fitted: Calibrated) -> None:
    alone = either(command="--prevalence alone", python="prevalence= alone (for a pipeline, shares=)")
    way_on = f"Label a random sample that holds other classes too, or give {alone}, without these cases."
    check_classes_vary(site, fitted._names(site.logits.shape[1]), way_on)
    if fault := labels_missing_by_score(site) or labels_are_the_scores(site):
        raise ValueError(f"The model cannot be updated from these labels. {fault}")
    if site.units < _FEW_LABELS:
        warn(f"Under {_FEW_LABELS} labelled cases say little, so the update stays close to the model. Label 50.")


def _weighted_to(shares: np.ndarray, site: Cases, fitted: Calibrated) -> Cases:
    """So that the labelled cases have the stated shares, however they were picked."""
    shares = np.asarray(shares, float)
    totals = np.bincount(site.labels, site.weights / np.bincount(site.codes)[site.codes], len(shares))
    if (lacking := (totals == 0) & (shares > 0)).any():
        raise ValueError(
            f"No case is labelled {fitted._names(len(shares))[lacking.argmax()]!r}, so the labels cannot be weighted "
            "to the stated shares. Label some, or state the shares alone, without these cases."
        )
    weights = site.weights * shares[site.labels] / totals[site.labels]
    return dataclasses.replace(site, weights=weights).take(weights > 0)
