"""A fit away from the cases that it was fitted on: noticing the drift, and adapting to a new site."""

import dataclasses
from typing import Any, TypeVar

import numpy as np

from calib_jax._core.checks import is_concrete, warn
from calib_jax._core.groups import assign_folds
from calib_jax._core.types import ArrayLike
from calib_jax._core.weights import effective_size, weights_as_evidence
from calib_jax.predictions._job.calibrated import Calibrated, in_blocks
from calib_jax.predictions._job.cases import Cases
from calib_jax.shift import Reference, ShiftTest, fit_reference
from calib_jax.shift._reference import from_labels, from_labels_at
from calib_jax.shift._shares import as_stated_shares

Fitted = TypeVar("Fitted", bound=Calibrated)

_MOST_CLASSES = 4096  # a reference grows with their square
_MOST_SCORES = 5_000_000
_MOST_TESTED = 2**21  # scores; by then the noise is all in the reference
_FALSE_ALARMS = 0.01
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
    return fit_reference(log_probs[rows], cases.labels[rows], weights=weights, groups=cases.codes[rows], seed=seed)


def _mean_probs(log_probs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.einsum("n,nc->c", weights / weights.sum(), np.exp(log_probs))


def _effective_units(codes: np.ndarray, weights: np.ndarray) -> int:
    """The groups, or fewer as their weights are unequal."""
    return max(round((codes.max() + 1) * effective_size(weights) / len(weights)), 1)


def signs_of_drift(
    fitted: Calibrated, calibrated: np.ndarray, output: np.ndarray, cases: Cases | None = None
) -> list[str]:
    """`calibrated` is the calibrator's output, and `output` the whole. `cases` has any groups and weights."""
    if fitted.mean_probs is None:
        return []
    weights = np.ones(len(output)) if cases is None else cases.weights
    units = len(output) if cases is None else _effective_units(cases.codes, weights)
    signs = list(filter(None, [_changed_share(fitted, _mean_probs(fitted._watched(output), weights), units)]))
    test = pattern_test(fitted, calibrated, weights, units)
    if test is not None and test.shifted:
        signs.append("their pattern has changed by more than chance and another prevalence could explain")
    return signs


def pattern_test(fitted: Calibrated, calibrated: np.ndarray, weights: np.ndarray, units: int) -> ShiftTest | None:
    """The reference's test, for rows that are worth `units` independent ones."""
    if (reference := fitted.site_reference or fitted.reference) is None:
        return None
    parts = -(-calibrated.size // _MOST_TESTED)
    rows = np.random.default_rng(0).permutation(len(calibrated))[::parts] if parts > 1 else slice(None)
    test = reference.test(fitted._watched(calibrated[rows]), weights=weights_as_evidence(weights[rows]))
    statistic = float(test.statistic) * min(units / len(weights[rows]), 1)
    return ShiftTest(statistic, statistic > float(test.limit), float(test.limit))  # type: ignore[arg-type]


def warn_of_drift(fitted: Calibrated, signs: list[str], remedy: str) -> None:
    if signs:
        origin = "the validation set that it was fitted on" if fitted.adaptation is None else "its updated site"
        promise = ", and the decisions' guarantee may not hold" if fitted.decisions else ""
        warn(
            f"The model's predictions have drifted from {origin}: {', and '.join(signs)}. The probabilities may be "
            f"miscalibrated{promise}. For a new site, {remedy}."
        )


def _changed_share(fitted: Calibrated, mean: np.ndarray, rows: int) -> str | None:
    """By Chernoff's bound, which holds for rare classes and for a single row too."""
    old, new = (np.clip(x, 1e-9, 1 - 1e-9) for x in (np.asarray(fitted.mean_probs, float), mean))
    units = fitted.baseline_units or 1e12  # stated shares have no noise
    common = (rows * new + units * old) / (rows + units)

    def divergence(p: np.ndarray) -> np.ndarray:
        return p * np.log(p / common) + (1 - p) * np.log((1 - p) / (1 - common))

    evidence = rows * divergence(new) + units * divergence(old)
    evidence[np.abs(np.log(new / (1 - new) * (1 - old) / old)) < _WORTH_SAYING] = 0
    if evidence.max() < np.log(len(old) / _FALSE_ALARMS):
        return None
    c = int(evidence.argmax()) if len(old) > 2 else next(iter(fitted.positive), 1)
    return f"the mean {fitted._share_called(c)} is {new[c]:.1%} and was {old[c]:.1%}"


def reference_of(fitted: Calibrated) -> Reference:
    if fitted.reference is None:
        raise ValueError(
            "This holds no summary of the cases that it was fitted on, because release 0.1 fitted it or it has over "
            f"{_MOST_CLASSES:,} classes. Adapt it from labelled cases alone, or fit again."
        )
    return fitted.reference


def adapted(
    fitted: Fitted,
    calibrated: Any,
    *,
    shares: Any,
    labels: ArrayLike | None,
    groups: ArrayLike | None,
    weights: ArrayLike | None,
    seed: int,
) -> Fitted:
    """For a new site, from the calibrator's output there. It has no decisions, and replaces an earlier adaptation."""
    bare = dataclasses.replace(fitted._with_decisions([])._recording("updated", None), site_reference=None)  # type: ignore[type-var]
    reference: Any = reference_of(fitted) if labels is None or shares is not None else None
    if calibrated is None:
        adaptation = reference.adapt(None, shares=shares)
        return dataclasses.replace(bare, adaptation=adaptation, mean_probs=shares, baseline_units=0)  # type: ignore[type-var]
    if not is_concrete(fitted, calibrated, shares, labels, weights):  # under jit there is no site to remember
        if groups is not None:
            raise ValueError("Under jit, give weights of one over each patient's number of rows in place of groups.")
        adaptation = reference_of(fitted).adapt(calibrated, shares=shares, labels=labels, weights=weights)
        return dataclasses.replace(bare, adaptation=adaptation, mean_probs=None)  # type: ignore[type-var]
    calibrated = np.asarray(calibrated)
    site = Cases.of(calibrated, calibrated.argmax(axis=1) if labels is None else labels, groups, weights)
    bare = bare._recording("updated", None if labels is None else site)
    if labels is not None and (site.units < _FEW_LABELS or np.ptp(site.labels) == 0):
        warn(f"Under {_FEW_LABELS} labelled cases, or those of one class alone, say little. Label 50 random ones.")
    if labels is not None and shares is not None:
        site = _weighted_to(as_stated_shares(shares, reference.num_classes), site, fitted)
    # Each patient counts once.
    counts = weights_as_evidence(site.weights) / np.bincount(site.codes)[site.codes].astype(np.float32)
    if labels is None and (shares is None or isinstance(shares, str)):
        # The test of shift takes rows as independent whatever their weights, so it gets one of each patient's.
        order = np.random.default_rng(seed).permutation(len(counts))
        chosen = np.isin(np.arange(len(counts)), order[np.unique(site.codes[order], return_index=True)[1]])
        adaptation = reference.adapt(site.logits, shares=shares, weights=weights_as_evidence(site.weights * chosen))
    elif labels is None:
        adaptation = reference.adapt(site.logits, shares=shares, weights=counts)
    elif shares is None:
        adaptation = from_labels(site.logits, site.labels, counts)
    else:
        adaptation = from_labels_at(
            as_stated_shares(shares, reference.num_classes), site.logits, site.labels, counts, reference
        )
    return with_baseline(dataclasses.replace(bare, adaptation=adaptation), site, seed)  # type: ignore[type-var]


def _weighted_to(shares: np.ndarray, site: Cases, fitted: Calibrated) -> Cases:
    """So that the labelled cases have the stated shares, however they were picked."""
    shares = np.asarray(shares, float)
    totals = np.bincount(site.labels, site.weights / np.bincount(site.codes)[site.codes], len(shares))
    if (lacking := (totals == 0) & (shares > 0)).any():
        raise ValueError(
            f"No case is labelled {fitted._names(len(shares))[lacking.argmax()]!r}, so the labels cannot be weighted "
            "to the stated shares. Label some, or leave the labels out (--no-labels)."
        )
    weights = site.weights * shares[site.labels] / totals[site.labels]
    return dataclasses.replace(site, weights=weights).take(weights > 0)
