"""What any fit says of itself: its methods, formulas, thresholds and promises, as JSON and as a screenful of text."""

import itertools
import math
import re
import textwrap
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import expit

from calib_jax import calibrators, ensembles
from calib_jax._core.decision import Limits
from calib_jax._core.frozen import KINDS
from calib_jax._core.status import Status, status_of
from calib_jax._core.words import class_called, isolated, numbered, threshold
from calib_jax.base import Calibrator, Decision, within_limits
from calib_jax.ensembles._pools import NamedPool
from calib_jax.multilabel import SharedScaling
from calib_jax.pipeline._pipeline import Pipeline, _name
from calib_jax.predictions import Model
from calib_jax.predictions._cutoffs import (
    AmbiguousCutoffError,
    RawScale,
    base_of_logarithm,
    cutoffs,
    cutoffs_in_words,
    has_claims,
    has_single_score,
    kind_of_score,
)
from calib_jax.predictions._findings import FindingsModel, promise_in_words, rule_in_words
from calib_jax.predictions._job.calibrated import Calibrated, TopLabel
from calib_jax.referral import Triage
from calib_jax.shift import Adaptation

NO_PROMISE = "None. It makes no decision, so it guarantees nothing."
_KINDS = {"logits": "log-odds", "probs": "probability", "percent": "percentage"}
Whole = Calibrated | FindingsModel  # what has a fingerprint, and a record of its cases


def decisions_of(fitted: Any) -> list[Any]:
    if isinstance(fitted, Calibrated):
        return fitted.decisions
    return [fitted] if isinstance(fitted, Decision) else []


def own_class_names(fitted: Any) -> tuple[str, ...]:
    return fitted.class_names if isinstance(fitted, Whole | Decision) else ()


def num_classes_of(fitted: Any) -> int | None:
    """None for what takes any number, as a pool does."""
    if isinstance(fitted, Model | FindingsModel):
        return len(fitted.class_names)
    if isinstance(fitted, SharedScaling):
        return fitted.num_findings
    if isinstance(fitted, Decision):
        return fitted._classes or None
    return getattr(fitted, "num_classes", None)  # which a user's class need not have


def class_names_of(fitted: Any) -> tuple[str, ...]:
    """Their positions, where the classes have no names."""
    return own_class_names(fitted) or numbered(num_classes_of(fitted) or 0)


def promises_of(fitted: Any, class_names: Sequence[str]) -> list[str]:
    if isinstance(fitted, FindingsModel):
        return promise_in_words(fitted)
    return [_promise(decision, class_names) for decision in decisions_of(fitted)]


def rules_of_findings(model: FindingsModel) -> list[str]:
    openings = [
        f"For {isolated(x)}, on the raw {_KINDS[kind]}" for x, kind in zip(model.names, model.kinds, strict=True)
    ]
    return [f"{openings[finding]}: {rule_in_words(model, finding)}." for finding in range(len(model.triages))]


def _promise(decision: Any, names: Sequence[str]) -> str:
    if not isinstance(decision, Decision):
        return f"{type(decision).__name__} is no calib_jax.Decision, so it states no promise."
    return decision._explained(names)


def promise_of(fitted: Any, class_names: Sequence[str]) -> str:
    return "\n".join(promises_of(fitted, class_names)) or NO_PROMISE


def takes_members(calibrator: Any) -> bool:
    return isinstance(calibrator, Calibrator) and calibrator._takes_members


def view_names(pipeline: Pipeline) -> list[str]:
    return ["original", *(_name(view, number) for number, view in enumerate(pipeline.views, 1))]


def unused_name(name: str, taken: Container[str]) -> str:
    """For a second decision of one kind."""
    return next(x for x in itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2))) if x not in taken)


def risk_class(model: Model) -> int:
    """Of two classes, the one whose probability is called the risk."""
    return next(iter(model.positive), 1)


def meaning_of_scores(model: Model | FindingsModel) -> str:
    whose = "each member's" if model.num_members > 1 else "the"
    if isinstance(model, FindingsModel):
        kinds = ", ".join(_KINDS[kind] for kind in model.kinds[: None if len(set(model.kinds)) > 1 else 1])
        return f"{whose} {kinds} of each finding, in their order"
    base = base_of_logarithm(model)
    if base:
        whose += f" logarithm to the base {base:.6g} of the"
    if model.layout == "confidence":
        return f"{whose} confidence, as a fraction, in the predicted class"
    if has_single_score(model):
        return f"{whose} {kind_of_score(model)} of {class_called(model.class_names[1])}"
    kinds = "logits" if model.scores == "logits" else "percentages" if model.percent else "probabilities"
    return f"{whose} {kinds} of the classes, in their order"


class Step(NamedTuple):
    """`formula` takes the logits z, whose softmax is p, to calibrated probabilities.

    `binary` does so for the second of two classes, with its coefficients written in. There p is that class's
    probability, x its log-odds, and z0 and z1 the logits.
    """

    method: str
    formula: str | None = None
    coefficients: dict[str, Any] | None = None
    binary: str | None = None


def steps_of(fitted: Any) -> list[Step]:
    if isinstance(fitted, SharedScaling):
        return [Step("Platt scaling (Platt, 1999) of each finding, with a prior that the findings share")]
    if type(fitted) in DESCRIBERS:
        return DESCRIBERS[type(fitted)](fitted)
    return [Step(f"a method of the user's own ({getattr(fitted, '__name__', type(fitted).__name__)})")]


def _sum(*terms: tuple[Any, str]) -> str:
    parts = [f"{float(factor):.7g}{f' * {term}' if term else ''}" for factor, term in terms if factor]
    return " + ".join(parts).replace("+ -", "- ") or "0"


def _logistic(*terms: tuple[Any, str]) -> str:
    return f"1 / (1 + exp(-({_sum(*terms)})))"


def _tempered(temperature: Any) -> str:
    return f"1 / (1 + exp(-x / {float(temperature):.7g}))"


def _temperature(fitted: Any) -> list[Step]:
    method, temperature = "temperature scaling (Guo et al., 2017)", fitted.temperature
    return [Step(method, "softmax(z / T)", {"T": temperature}, _tempered(temperature))]


def _ensemble_temperature(fitted: calibrators.EnsembleTemperatureScaling) -> list[Step]:
    w, method = fitted.mixture, "ensemble temperature scaling (Zhang, Kailkhura and Han, 2020)"
    binary = _sum((w[0], _tempered(fitted.temperature)), (w[1], "p"), (w[2] / 2, ""))
    formula = f"w[0] * softmax(z / T) + w[1] * p + w[2] / {fitted.num_classes}"
    return [Step(method, formula, {"T": fitted.temperature, "w": w}, binary)]


def _sigmoid(fitted: calibrators.SigmoidScaling) -> list[Step]:
    a, b, c = fitted.a, fitted.b, fitted.c
    # Two classes pose the same problem twice, so that normalising changes nothing.
    mirrored = len(a) == 2 and np.allclose([a[0], b[0], c[0]], [b[1], a[1], -c[1]], rtol=1e-3, atol=1e-4)
    if np.array_equal(a, b):
        binary = _logistic((a[1], "x"), (c[1], "")) if mirrored else None
        formula = "normalised(sigmoid(a * ln(p / (1 - p)) + c))"
        return [Step("Platt scaling (Platt, 1999)", formula, {"a": a, "c": c}, binary)]
    binary = _logistic((a[1], "ln(p)"), (-b[1], "ln(1 - p)"), (c[1], "")) if mirrored else None
    formula = "normalised(sigmoid(a * ln(p) - b * ln(1 - p) + c))"
    return [Step("beta calibration (Kull, Silva Filho and Flach, 2017)", formula, {"a": a, "b": b, "c": c}, binary)]


def _linear(fitted: Any, features: tuple[str, str]) -> str:
    matrix = np.diag(fitted.scale) if np.ndim(fitted.scale) == 1 else fitted.scale
    slopes = matrix[:2, 1] - matrix[:2, 0]
    return _logistic((slopes[1], features[1]), (slopes[0], features[0]), (fitted.bias[1] - fitted.bias[0], ""))


def _affine(fitted: calibrators.AffineScaling) -> list[Step]:
    coefficients = {"W": fitted.scale, "b": fitted.bias}
    if fitted.on_log_probs:
        binary = _linear(fitted, ("ln(1 - p)", "ln(p)"))
        return [Step("Dirichlet calibration (Kull et al., 2019)", "softmax(ln(p) @ W + b)", coefficients, binary)]
    name, times = ("vector", "*") if np.ndim(fitted.scale) == 1 else ("matrix", "@")
    method = f"{name} scaling (Guo et al., 2017)"
    return [Step(method, f"softmax(z {times} W + b)", coefficients, _linear(fitted, ("z0", "z1")))]


def _structured_matrix(fitted: calibrators.StructuredMatrixScaling) -> list[Step]:
    method = "structured matrix scaling (Berta, Holzmüller, Jordan and Bach, 2026)"
    formula = f"softmax(ln((1 - s) * softmax(z / T) + s / {fitted.num_classes}) @ W + b)"
    return [
        Step(method, formula, {"T": fitted.temperature, "s": fitted.smoothing, "W": fitted.scale, "b": fitted.bias})
    ]


def _isotonic(fitted: calibrators.IsotonicRegression) -> list[Step]:
    if fitted.shared:
        return [Step("isotonic regression with one map for all classes (Zhang, Kailkhura and Han, 2020)")]
    return [Step("isotonic regression (Zadrozny and Elkan, 2002)")]


def _histogram(fitted: calibrators.HistogramBinning) -> list[Step]:
    return [Step(f"histogram binning with {fitted.frequency.shape[1]} bins (Zadrozny and Elkan, 2001)")]


def _bayesian(fitted: calibrators.BayesianAverage) -> list[Step]:
    count = np.count_nonzero(fitted.weights.sum(axis=1))
    return [Step(f"Bayesian model averaging (Hoeting et al., 1999) of parametric maps, {count} of which got weight")]


def _adaptation(fitted: Adaptation) -> list[Step]:
    if fitted._changes_nothing:
        return []
    basis = fitted.method if fitted.method in ("labels", "share matching") else f"the {fitted.method} of the classes"
    binary = _logistic((fitted.sharpness, "x"), (fitted.bias[1] - fitted.bias[0], ""))
    coefficients = {"s": fitted.sharpness, "b": fitted.bias}
    return [Step(f"an update for a new site, based on {basis}", "softmax(s * z + b)", coefficients, binary)]


def _pool(pool: NamedPool) -> list[Step]:
    how = {"logit": "mean logit", "trimmed": f"mean probability without the {pool.trim} highest and lowest"}
    return [Step(f"pooling the members by their {how.get(pool.name, f'{pool.name} probability')}")]


def _calibrate_then_pool(fitted: ensembles.CalibrateThenPool) -> list[Step]:
    members = [steps_of(jax.tree.map(lambda x, k=k: x[k], fitted.calibrators)) for k in range(fitted.num_members)]
    each = [
        Step(
            f"{same[0].method} for each member",
            same[0].formula,
            {name: np.stack([(x.coefficients or {})[name] for x in same]) for name in same[0].coefficients or {}},
        )
        for same in zip(*members, strict=True)
    ]
    return each + steps_of(fitted.pool)


def _joint(fitted: ensembles.JointScaling) -> list[Step]:
    method = "scaling all members by one temperature (Rahaman and Thiery, 2021)"
    return [_temperature(fitted)[0]._replace(method=method), *steps_of(fitted.pool)]


def _top_label(fitted: TopLabel) -> list[Step]:
    return [step._replace(method=f"{step.method} of the confidence") for step in steps_of(fitted.calibrator)]


DESCRIBERS: dict[type, Callable[[Any], list[Step]]] = {
    calibrators.TemperatureScaling: _temperature,
    calibrators.EnsembleTemperatureScaling: _ensemble_temperature,
    calibrators.AffineScaling: _affine,
    calibrators.StructuredMatrixScaling: _structured_matrix,
    calibrators.SigmoidScaling: _sigmoid,
    calibrators.HistogramBinning: _histogram,
    calibrators.IsotonicRegression: _isotonic,
    calibrators.VennAbers: lambda _: [Step("a Venn-Abers predictor (Vovk, Petej and Fedorova, 2015)")],
    calibrators.BayesianAverage: _bayesian,
    calibrators.Chain: lambda chain: [step for part in chain.steps for step in steps_of(part)],
    Adaptation: _adaptation,
    TopLabel: _top_label,
    ensembles.CalibrateThenPool: _calibrate_then_pool,
    ensembles.JointScaling: _joint,
    ensembles.PoolThenCalibrate: lambda fitted: steps_of(fitted.pool) + steps_of(fitted.calibrator),
    NamedPool: _pool,
}


_WIDTH, _MOST_LISTED = 100, 12
_NO_THRESHOLD = "There is no certified threshold, so every case is referred."
_EXAMPLES = (0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99)


def describe(fitted: Any) -> dict[str, Any]:
    """Plain data for JSON. Every key is there for every kind, and is None or empty where it does not apply."""
    fitted, names = jax.device_get(within_limits(fitted)), class_names_of(fitted)
    is_whole, decisions = isinstance(fitted, Whole), decisions_of(fitted)
    calibrator = fitted.calibrator if is_whole else fitted if isinstance(fitted, Calibrator) else None
    steps = _steps(fitted) if isinstance(fitted, Calibrated) else [] if calibrator is None else steps_of(calibrator)
    record = fitted.fitted_on if is_whole else None
    thresholds = [_thresholds(decision, fitted, names) for decision in filter(has_claims, decisions)]
    if isinstance(fitted, FindingsModel):
        thresholds = _thresholds_of_findings(fitted)
    has_own_words = not (is_whole or decisions) and type(fitted).__str__ is not object.__str__
    return {
        "kind": next(kind for kind, cls in KINDS.items() if cls is type(fitted)),
        "summary": str(fitted) if has_own_words else None,
        "fingerprint": fitted._fingerprint() if is_whole else None,
        "classes": list(names),
        "scores": _scores(fitted) if isinstance(fitted, Model | FindingsModel) else None,
        "fitted_on": None if record is None else {"in_words": str(record)} | record.as_json(),
        "method": None if calibrator is None else _sentence(steps),
        "status": None if calibrator is None else Status(int(np.max(status_of(calibrator)))).name.lower(),
        "formulas": _formulas(steps, fitted, names),
        "examples": _examples(fitted),
        "thresholds": thresholds,
        "promises": promises_of(fitted, names),
    }


def _scores(model: Model | FindingsModel) -> str:
    columns = ", ".join(map(repr, _shortened(model.score_columns)))
    source = f", from the column{'s' * (len(model.score_columns) > 1)} {columns}" if columns else ""
    members = f" There are {model.num_members} members." if model.num_members > 1 else ""
    return f"It takes {meaning_of_scores(model)}{source}.{members}"


def _steps(fitted: Calibrated) -> list[Step]:
    steps = []
    if isinstance(fitted, Pipeline) and fitted.num_passes > 1:
        views = zip(view_names(fitted), fitted.view_weights, strict=True)
        weights = ", ".join(f"{name} {weight:.2f}" for name, weight in views if weight)
        steps.append(Step(f"a weighted mean of the logits of {fitted.num_passes} views ({weights})"))
    if isinstance(fitted, Pipeline) and fitted.num_members > 1 and not takes_members(fitted.calibrator):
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
    top_only = isinstance(fitted, Model) and fitted.top_only
    source = "before calibration" if is_first else "after the step before"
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
    scale = RawScale.of(fitted) if is_first else None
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


def _examples(fitted: Any) -> list[dict[str, float]]:
    scale = RawScale.of(fitted)
    if scale is None:
        return []
    scores = np.arange(-4.0, 5) if fitted.scores == "logits" else (scale.certainty * np.array(_EXAMPLES)).round(2)
    probs = scale.through(lambda log_probs: np.exp(log_probs[:, 1]), scores)
    return [{"score": x, "calibrated": p} for x, p in zip(scores.tolist(), probs.tolist(), strict=True)]


def _thresholds(decision: Any, fitted: Any, names: Sequence[str]) -> dict[str, Any]:
    limits, words = decision._limits(names) if decision._is_certified else ({}, _NO_THRESHOLD)
    found: dict[str, Any] = {"decision": type(decision).__name__.lower(), "calibrated": limits, "raw": {}}
    lines = [words]
    scale = RawScale.of(fitted)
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


def _thresholds_of_findings(model: FindingsModel) -> list[dict[str, Any]]:
    """Their triages take the raw scores, so they have no calibrated limits."""
    findings = zip(model.names, model.kinds, model.triages, rules_of_findings(model), strict=False)
    return [
        {"decision": "triage", "finding": name, "calibrated": {}, "raw": _raw_limits(triage, kind), "in_words": [rule]}
        for name, kind, triage, rule in findings
    ]


def _raw_limits(triage: Triage, kind: str) -> Limits:
    cuts = {("rule out", "below"): float(triage.low), ("rule in", "above"): float(triage.high)}
    whole = 100 if kind == "percent" else 1
    return {
        claim: {side: float(threshold(odds if kind == "logits" else whole * expit(odds), up=side == "above"))}
        for (claim, side), odds in cuts.items()
        if math.isfinite(odds)
    }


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
        "Promise": description["promises"] or [is_fit and NO_PROMISE],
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
