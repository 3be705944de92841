"""What a stored file is, as JSON and as a screenful of text."""

import math
import re
import textwrap
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from calib_jax._core.frozen import KINDS
from calib_jax._core.status import Status, status_of
from calib_jax._core.words import class_called
from calib_jax._export import facts
from calib_jax._export.methods import Step, steps_of
from calib_jax.base import Calibrator
from calib_jax.pipeline import Pipeline
from calib_jax.predictions import Model
from calib_jax.predictions._cutoffs import (
    AmbiguousCutoffError,
    RawScale,
    cutoffs,
    cutoffs_in_words,
    has_claims,
    has_single_score,
)

_WIDTH, _MOST_LISTED = 100, 12
_NO_THRESHOLD = "There is no certified threshold, so every case is referred."
_EXAMPLES = (0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99)


def describe(fitted: Any) -> dict[str, Any]:
    """Plain data for JSON. Every key is there for every kind, and is None or empty where it does not apply."""
    fitted, names = jax.device_get(fitted), facts.class_names_of(fitted)
    is_whole, decisions = isinstance(fitted, Model | Pipeline), facts.decisions_of(fitted)
    calibrator = fitted.calibrator if is_whole else fitted if isinstance(fitted, Calibrator) else None
    steps = _steps(fitted) if is_whole else [] if calibrator is None else steps_of(calibrator)
    record = getattr(fitted, "fitted_on", None)
    has_own_words = not (is_whole or decisions) and type(fitted).__str__ is not object.__str__
    return {
        "kind": next(kind for kind, cls in KINDS.items() if cls is type(fitted)),
        "summary": str(fitted) if has_own_words else None,
        "fingerprint": fitted._fingerprint() if is_whole else None,
        "classes": list(names),
        "scores": _scores(fitted) if isinstance(fitted, Model) else None,
        "fitted_on": None if record is None else {"in_words": str(record)} | record.as_json(),
        "method": None if calibrator is None else _sentence(steps),
        "status": None if calibrator is None else Status(int(np.max(status_of(calibrator)))).name.lower(),
        "formulas": _formulas(steps, fitted, names),
        "examples": _examples(fitted) if isinstance(fitted, Model) else [],
        "thresholds": [_thresholds(decision, fitted, names) for decision in filter(has_claims, decisions)],
        "promises": facts.promises_of(fitted, names),
    }


def _scores(model: Model) -> str:
    columns = ", ".join(map(repr, _shortened(model.score_columns)))
    source = f", from the column{'s' * (len(model.score_columns) > 1)} {columns}" if columns else ""
    members = f" There are {model.num_members} members." if model.num_members > 1 else ""
    return f"It takes {facts.meaning_of_scores(model)}{source}.{members}"


def _steps(fitted: Model | Pipeline) -> list[Step]:
    steps = []
    if isinstance(fitted, Pipeline) and fitted.num_passes > 1:
        views = zip(facts.view_names(fitted), fitted.view_weights, strict=True)
        weights = ", ".join(f"{name} {weight:.2f}" for name, weight in views if weight)
        steps.append(Step(f"a weighted mean of the logits of {fitted.num_passes} views ({weights})"))
    if isinstance(fitted, Pipeline) and fitted.num_members > 1 and not getattr(fitted.calibrator, "_takes_members", 0):
        steps += steps_of(fitted.pool)
    return steps + steps_of(fitted.calibrator) + ([] if fitted.adaptation is None else steps_of(fitted.adaptation))


def _sentence(steps: list[Step]) -> str:
    if not steps:
        return "The predicted probabilities were used as they were, without recalibration."
    return f"Predictions were calibrated with calib_jax, by {', followed by '.join(step.method for step in steps)}."


def _formulas(steps: list[Step], fitted: Any, names: Sequence[str]) -> list[dict[str, Any]]:
    """Each says which step it is, because other steps may have no formula."""
    return [
        {"step": number, "steps": len(steps), "method": step.method}
        | _formula(step, fitted, names, is_first=number == 1, is_last=number == len(steps))
        for number, step in enumerate(steps, 1)
        if step.formula
    ]


def _formula(step: Step, fitted: Any, names: Sequence[str], *, is_first: bool, is_last: bool) -> dict[str, Any]:
    is_model = isinstance(fitted, Model)
    top_only, source = is_model and fitted.top_only, "before calibration" if is_first else "after the step before"
    takes_raw_logits = is_first and _hands_on_raw_logits(fitted)
    if step.binary is None or not (len(names) == 2 or top_only):
        terms = f"p holds the probabilities {source}, and z = ln(p)"
        return {
            "formula": f"probabilities = {step.formula}",
            "where": "z holds the logits, and p is their softmax" if takes_raw_logits else terms,
            "coefficients": {name: np.asarray(x, float).tolist() for name, x in (step.coefficients or {}).items()},
        }
    formula = step.binary if takes_raw_logits else step.binary.replace("z0", "ln(1 - p)").replace("z1", "ln(p)")
    whose = "confidence" if top_only else f"probability of {class_called(names[1])}"
    given = f"p is the {whose} {source}, x = ln(p / (1 - p))"
    scale = RawScale.of(fitted) if is_first and is_model else None
    if re.search("z[01]", formula):
        given = "z0 and z1 are the two logits"
    elif scale:
        raw = f"x is {scale.name}" if fitted.scores == "logits" else f"p is {scale.name}{' / 100' * fitted.percent}"
        given = f"{raw}, x = ln(p / (1 - p))"
    terms = f"{given}, and q is the {f'calibrated {whose}' if is_last else f'{whose} after this step'}"
    return {"formula": f"q = {formula}", "where": terms, "coefficients": None}


def _hands_on_raw_logits(fitted: Any) -> bool:
    """Whether the calibrator gets raw logits and not log-probabilities, which matters to vector and matrix scaling."""
    if isinstance(fitted, Model):
        return fitted.scores == "logits" and not has_single_score(fitted)
    return not (isinstance(fitted, Pipeline) and fitted.normalises)


def _examples(model: Model) -> list[dict[str, float]]:
    scale = RawScale.of(model)
    if scale is None:
        return []
    scores = np.arange(-4.0, 5) if model.scores == "logits" else (scale.certainty * np.array(_EXAMPLES)).round(2)
    probs = scale.through(lambda log_probs: np.exp(log_probs[:, 1]), scores)
    return [{"score": x, "calibrated": p} for x, p in zip(scores.tolist(), probs.tolist(), strict=True)]


def _thresholds(decision: Any, fitted: Any, names: Sequence[str]) -> dict[str, Any]:
    limits, words = decision._limits(names) if decision._is_certified else ({}, _NO_THRESHOLD)
    found: dict[str, Any] = {"decision": type(decision).__name__.lower(), "calibrated": limits, "raw": {}}
    lines = [words]
    scale = RawScale.of(fitted) if isinstance(fitted, Model) else None
    if scale:
        try:
            raw = cutoffs(scale, decision)
        except AmbiguousCutoffError as error:
            lines.append(str(error))
        else:
            lines.append(cutoffs_in_words(scale, decision, raw))
            found["raw"] = {
                claim: {"below" if x.below else "at_or_above": x.stated if math.isfinite(x.stated) else None}
                for claim, x in zip(decision._claim_names(fitted.class_names), raw, strict=True)
                if x is not None and x.stated is not None
            }
    return found | {"in_words": list(filter(None, lines))}


def in_words(description: dict[str, Any]) -> str:
    """The description under headings. A matrix, or a long list, is left to the JSON."""
    classes, record, is_fit = description["classes"], description["fitted_on"], description["method"] is not None
    about = f" for {len(classes)} classes: {', '.join(_shortened(classes))}" if classes else ""
    fingerprint = f" Its fingerprint is {description['fingerprint']}." if description["fingerprint"] else ""
    examples = ", ".join(f"{x['score']:g} -> {x['calibrated']:.3g}" for x in description["examples"])
    status = description["status"]
    sections: dict[str, list[Any]] = {
        "Holds": [f"{description['kind']}{about}.{fingerprint}", description["scores"], description["summary"]],
        "Fitted on": [record["in_words"] if record else is_fit and "The file does not record it."],
        "Method": [description["method"], is_fit and status != "converged" and f"The fit ended as: {status}."],
        "Formula": [line for formula in description["formulas"] for line in _formula_lines(formula)],
        "Examples": [examples and f"Raw -> calibrated probability of {class_called(classes[1])}: {examples}."],
        "Thresholds": [line for thresholds in description["thresholds"] for line in thresholds["in_words"]],
        "Promise": description["promises"] or [is_fit and facts.NO_PROMISE],
    }
    lines = []
    for heading, texts in sections.items():
        paragraphs = [paragraph for text in filter(None, texts) for paragraph in text.splitlines()]
        wrapped = [line for x in paragraphs for line in textwrap.wrap(x, _WIDTH - 12, break_on_hyphens=False)]
        lines += [f"{heading * (number == 0):<12}{line}" for number, line in enumerate(wrapped)]
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", "\n".join(lines))  # names must not steer a terminal


def _formula_lines(formula: dict[str, Any]) -> list[str]:
    step = f"Step {formula['step']} of {formula['steps']}: " * (formula["steps"] > 1)
    lines = [f"{step}{formula['formula']}", f"where {formula['where']}."]
    for name, value in (formula["coefficients"] or {}).items():
        if np.ndim(value) > 1 or np.size(value) > _MOST_LISTED:
            lines.append(f"{name} has {np.size(value):,} numbers, which the JSON lists.")
        else:
            lines.append(f"{name} = {', '.join(f'{x:.7g}' for x in np.ravel(value))}")
    return lines


def _shortened(names: Sequence[str]) -> list[str]:
    return [*names[:_MOST_LISTED], *["..."] * (len(names) > _MOST_LISTED)]
