"""From labelled logits to a calibrator and decisions. docs/decisions.md says why the rows are split."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from scipy.special import log_softmax

from calib_jax._core.checks import CalibrationWarning, warn
from calib_jax._core.numerics import rounding
from calib_jax._core.weights import rows_for_a_decision
from calib_jax._core.words import any_of, numbered
from calib_jax.base import Decision
from calib_jax.predictions._job.calibrated import Calibrated
from calib_jax.predictions._job.cases import Cases, FittedOn
from calib_jax.predictions._job.gate import (
    check_classes_vary,
    check_for_a_promise,
    labels_are_the_scores,
    labels_missing_by_score,
)
from calib_jax.predictions._job.site import with_baseline

Fitted = TypeVar("Fitted", bound=Calibrated)
Decide = Callable[..., Any]  # decide(log_probs, labels), with groups= where there are any


def as_deciders(decision: Decide | Sequence[Decide] | None) -> list[Decide]:
    deciders = [] if decision is None else list(decision) if isinstance(decision, Sequence) else [decision]
    if any(isinstance(each, Decision) or not callable(each) for each in deciders):
        raise TypeError(
            "decision must be a function that fits one, such as partial(referral.certify, max_risk=0.05), or a list "
            f"of such functions, got {decision!r}."
        )
    return deciders


def fit_job(
    calibrate: Callable[[Cases], Fitted], cases: Cases, deciders: Sequence[Decide], seed: int, **origin: Any
) -> Fitted:
    """`calibrate` gives a model or pipeline that has a calibrator alone. `origin` is for the record."""
    deciding = np.ones(len(cases.labels), bool)
    if deciders and cases.units < 2:
        raise ValueError("A decision is fitted on other cases than the calibrator, so one case or group is too few.")
    if deciders:
        check_for_a_promise(cases)
    elif doubt := labels_are_the_scores(cases):
        warn(doubt)
    held_out = rows_for_a_decision(cases.codes, cases.labels, seed) if deciders else ~deciding
    usable = with_equal_chances(cases, seed) if deciders else deciding
    fitted = None
    if not deciders or _need_order_alone(deciders, cases, held_out & usable):
        fitted = calibrate(cases)
        log_probs = fitted._outputs(cases.logits)[0]
    if fitted is None or (deciders and not _keeps_order(cases.logits, log_probs)):
        fitted, deciding = calibrate(cases.take(~held_out)), held_out
        log_probs = fitted._outputs(cases.logits)[0]
    calibrated = dataclasses.replace(cases, logits=log_probs)
    if fitted.method != "none":
        check_classes_vary(cases, fitted._names(log_probs.shape[1]), "Label a random sample that holds other classes.")
    decisions = decided(deciders, calibrated, deciding & usable, fitted.class_names, fitted.positive)
    _warn_of_impossible_options(decisions, cases, log_probs)
    record = FittedOn.of(cases, fitted.class_names, **origin)
    fitted = dataclasses.replace(fitted, fitted_on=record, decision_share=float(np.mean(deciding & usable)))  # type: ignore[type-var]
    if labels_missing_by_score(cases):
        calibrated = _with_unlabelled(fitted, calibrated, seed)
    return with_baseline(fitted._with_decisions(decisions), calibrated, seed)


def _with_unlabelled(fitted: Calibrated, calibrated: Cases, seed: int) -> Cases:
    """The whole site, with the missing labels drawn from the calibrated probabilities.

    Choosing cases by their score leaves the risk at each score as it is, so it spares the calibrator. But later files
    must be compared with all cases, or each would seem to have drifted.
    """
    assert calibrated.unlabelled is not None
    others = fitted._outputs(calibrated.unlabelled)[0]
    drawn = (others + np.random.default_rng([seed, 2]).gumbel(size=others.shape)).argmax(axis=1)
    groups = np.append(calibrated.codes, calibrated.units + np.arange(len(others)))
    return Cases.of(np.concatenate([calibrated.logits, others]), np.append(calibrated.labels, drawn), groups, None)


def with_new_decisions(fitted: Fitted, deciders: Sequence[Decide], cases: Cases, seed: int) -> Fitted:
    """With decisions that are fitted on all of these cases, in place of its own."""
    calibrated, output = fitted._outputs(cases.logits)
    fitted = fitted._recording("certified", None)  # the old decisions go, so their rows may serve again
    if not deciders:
        return fitted._with_decisions([])
    if (record := fitted.fitted_on) and cases.groups is None and (record.groups or record.rows) < record.rows:
        raise ValueError(
            "This was fitted on patients with several cases each, so a promise needs the new cases' patients too. "
            "Pass groups=, or groups=np.arange(N) if each of the N cases is another patient's."
        )
    check_for_a_promise(cases, fitted.fitted_on, calibrated)
    fitted = fitted._recording("certified", dataclasses.replace(cases, logits=calibrated))
    cases, rows = dataclasses.replace(cases, logits=output), with_equal_chances(cases, seed)
    return fitted._with_decisions(decided(deciders, cases, rows, fitted.class_names, fitted.positive))


def with_equal_chances(cases: Cases, seed: int) -> np.ndarray:
    """Rows kept with a chance in proportion to their weight, which makes a plain random sample of all cases."""
    chances = cases.weights / cases.weights.max()
    by_group = np.zeros(cases.units)
    by_group[cases.codes] = chances
    if (differs := by_group[cases.codes] != chances).any():
        assert cases.groups is not None
        raise ValueError(
            "A guarantee per patient needs one weight for each patient, but the rows of "
            f"{str(cases.groups[differs][0])!r} differ. Label all of a sampled patient's cases and give them that "
            "patient's weight, or fit without a decision."
        )
    return (np.random.default_rng([seed, 1]).random(cases.units) < by_group)[cases.codes]


def decided(
    deciders: Sequence[Decide],
    calibrated: Cases,
    rows: np.ndarray,
    class_names: tuple[str, ...],
    positive: tuple[int, ...] = (),
) -> list[Any]:
    """Each decision, fitted on these `rows` of cases that have passed the gate."""
    if not deciders:
        return []
    if not rows.any():
        raise ValueError("The weights are so unequal that no case is left for a decision. Label more of the rare kind.")
    cases, names = calibrated.take(rows), class_names or numbered(calibrated.logits.shape[1])
    made = [_quietly(decide, cases) for decide in deciders]
    _check_protected([decision for decision, _ in made if isinstance(decision, Decision)], positive, names)
    decisions = []
    for decision, warned in made:
        if isinstance(decision, Decision):
            # Its own warning is given again, with the classes' names.
            warned = [x for x in warned if str(x.message) != jax.device_get(decision)._warning(decision._named(()))]
            decision = dataclasses.replace(decision, class_names=class_names)
            decision._warn()
            if message := decision._warning_on(cases.logits, cases.labels, names, cases.strata):
                warn(message)
        for warning in warned:
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
        decisions.append(decision)
    return decisions


def _check_protected(decisions: Sequence[Decision], positive: tuple[int, ...], names: Sequence[str]) -> None:
    has_a_triage = any(set(positive) <= set(each._positive) for each in decisions)
    if positive and not has_a_triage and any(each._may_sacrifice(positive) for each in decisions):
        raise ValueError(
            f"This decision could keep its promise and miss nearly every case of {any_of([names[c] for c in positive])}"
            f", which must not be missed. Use referral.certify_triage with positive={list(positive)}, or conformal.fit "
            "with by_class=True."
        )


def _quietly(decide: Decide, cases: Cases) -> tuple[Any, list[warnings.WarningMessage]]:
    options = {} if cases.groups is None else {"groups": cases.groups}
    parameters = inspect.signature(decide).parameters.values() if options else ()
    if options and not any(each.name == "groups" or each.kind is each.VAR_KEYWORD for each in parameters):
        raise TypeError("With groups, decision must take them too, as decision(log_probs, labels, groups=...).")
    if cases.strata is not None and "strata" in inspect.signature(decide).parameters:
        options["strata"] = cases.strata
    with warnings.catch_warnings(record=True, action="always", category=CalibrationWarning) as warned:
        decision = decide(cases.logits, cases.labels, **options)
    return decision, warned or []


def _warn_of_impossible_options(decisions: Sequence[Any], cases: Cases, log_probs: np.ndarray) -> None:
    """Most calibrators give a logit of -inf a small probability, after which sets take it for a real option."""
    for sets in (
        each for each in decisions if isinstance(each, Decision) and each._kind == "sets" and not each._strata
    ):
        impossible = np.isneginf(cases.logits.reshape(-1, *log_probs.shape).max(axis=0))
        revived = impossible & np.isfinite(log_probs)
        if not revived.any() or impossible[np.arange(len(log_probs)), cases.labels].any():
            return
        if count := int((np.asarray(sets.decide(log_probs)) & revived).any(axis=1).sum()):
            warn(
                f"{count:,} of these {len(log_probs):,} sets hold an option whose logit is -inf, because the "
                "calibrator gives it a small probability. Temperature scaling (fit_temperature) keeps it impossible."
            )


def _need_order_alone(deciders: Sequence[Decide], cases: Cases, held_out: np.ndarray) -> bool:
    """Whether there is one binary score, and the decisions are thresholds on it. Only a fitted one can tell."""
    if len(deciders) > 1 or cases.logits.size != 2 * len(cases.labels) or not held_out.any():
        return False
    raw = dataclasses.replace(cases, logits=log_softmax(cases.logits.reshape(-1, 2), axis=1).astype(np.float32))
    decision = _quietly(deciders[0], raw.take(held_out))[0]
    return isinstance(decision, Decision) and decision._needs_order_alone


def _keeps_order(logits: np.ndarray, log_probs: np.ndarray) -> bool:
    """Whether a threshold on the output is a threshold on the binary score, which owes nothing to the fit."""
    odds = np.diff(log_probs[np.argsort(np.diff(logits.reshape(-1, 2)).ravel())].clip(-1e30)).ravel()
    return bool((np.maximum.accumulate(odds) - odds <= 8 * rounding(odds.dtype) * np.maximum(abs(odds), 1)).all())
