"""From log-probabilities and labels to the figures of an evaluation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from calib_jax._core.audit import VERDICTS, rate_among
from calib_jax._core.groups import FEWEST_UNITS, standard_error
from calib_jax._core.progress import progress_bar
from calib_jax.predictions._evaluate.decisions import Outcomes
from calib_jax.predictions._evaluate.intervals import metric_intervals
from calib_jax.predictions._evaluate.resampling import CONFIDENCE, Sample
from calib_jax.predictions._evaluate.risks import measure_risks, odds_of
from calib_jax.predictions._evaluate.row_scores import RowScores
from calib_jax.predictions._evaluate.sites import across_sites

_FLOOR_DRAWS = 200


class Division(NamedTuple):
    names: Sequence[str]
    codes: np.ndarray

    def parts(self) -> list[tuple[str, np.ndarray]]:
        """The name and the rows of each that has any."""
        rows = np.split(np.argsort(self.codes, kind="stable"), np.cumsum(np.bincount(self.codes))[:-1])
        return [(name, part) for name, part in zip(self.names, rows, strict=False) if len(part)]


class Question(NamedTuple):
    class_names: Sequence[str]
    positive: tuple[int, ...]
    thresholds: np.ndarray
    decisions: Sequence[Any]  # which take the log-probabilities "after"
    divisions: dict[str, Division]
    site: str | None  # one of the divisions
    num_bins: int
    top_only: bool
    strata: np.ndarray | None = None  # for the decisions that need them


def figures_of(
    logits: dict[str, np.ndarray], labels: np.ndarray, sample: Sample, question: Question
) -> tuple[dict[str, Any], dict[Any, dict[str, Any]]]:
    """JSON values, and the curves of the risks by (column, subgroup) and side. The sides are "before" and "after"."""
    sides = {side: RowScores.of(x, labels, question.num_bins, question.top_only) for side, x in logits.items()}
    summary: dict[str, Any] = {}
    for side, rows in sides.items():
        summary[side] = {"nll": None, "brier": None} if question.top_only else {}
        summary[side] |= rows.measure(sample.weights)[0] | {"ece_floor": _ece_floor(rows, sample)}
    if "after" in sides:
        summary["change"] = {name: summary["after"][name] - summary["before"][name] for name in sides["after"].names}
    outcomes = Outcomes(
        question.decisions, question.class_names, logits[list(logits)[-1]], labels, sample, question.strata
    )
    summary |= outcomes.summary() | metric_intervals(sides, sample, question.num_bins)
    summary["by_class"] = _breakdown(sides, outcomes, sample, Division(question.class_names, labels))
    if question.divisions:
        summary["subgroups"] = {name: _breakdown(sides, outcomes, sample, x) for name, x in question.divisions.items()}
    if outcomes.judged:
        summary["audit"] = _audit(outcomes, question.divisions)
    curves = _add_risks(summary, logits, np.isin(labels, question.positive), sample, question)
    if question.site is not None:
        summary["sites"] = _sites(summary, sides, sample, question.site, question.divisions[question.site])
    return summary, curves


def _ece_floor(rows: RowScores, sample: Sample) -> float:
    """As `uncertainty.ece_floor`, with the weights."""
    chances, rng = rows.overconfidence + rows.correct, np.random.default_rng(sample.seed)
    gaps = (sample.weights * (chances - (rng.random(len(chances)) < chances)) for _ in range(_FLOOR_DRAWS))
    return float(np.mean([np.abs(np.bincount(rows.bin, gap)).sum() for gap in gaps]) / len(chances))


def _breakdown(
    sides: dict[str, RowScores], outcomes: Outcomes, sample: Sample, division: Division
) -> list[dict[str, Any]]:
    parts = []
    for name, rows in division.parts():
        part = {"name": name, "rows": len(rows), "units": len(np.unique(sample.codes[rows]))}
        part |= {side: scores.take(rows).measure(sample.weights[rows])[0] for side, scores in sides.items()}
        parts.append(part | outcomes.among(rows))
    return parts


def _audit(outcomes: Outcomes, divisions: dict[str, Division]) -> dict[str, Any]:
    subgroups = [(column, *part) for column, division in divisions.items() for part in division.parts()]
    overall = outcomes.audits()
    within = [
        {"column": column, "subgroup": name} | audit
        for column, name, rows in subgroups
        for audit in outcomes.audits(rows, looks=len(subgroups))
    ]
    # Nothing was promised for a subgroup, so one that is too small to judge takes nothing away.
    verdicts = [audit["verdict"] for audit in overall] + [x["verdict"] for x in within if x["verdict"] == "broken"]
    return {"verdict": min(verdicts, key=VERDICTS.index), "promises": overall, "subgroups": within}


def _add_risks(
    summary: dict[str, Any], logits: dict[str, np.ndarray], positive: np.ndarray, sample: Sample, question: Question
) -> dict[Any, dict[str, Any]]:
    """Give the summary and each subgroup a key "positive", and return their curves."""
    if not question.positive:
        return {}
    odds = {side: odds_of(x, question.positive) for side, x in logits.items()}
    parts: dict[Any, tuple[dict[str, Any], Any]] = {None: (summary, slice(None))}
    for column, division in question.divisions.items():
        for part, (name, rows) in zip(summary["subgroups"][column], division.parts(), strict=True):
            parts[column, name] = part, rows
    curves: dict[Any, dict[str, Any]] = {key: {} for key in parts}
    with progress_bar("Judging the risks", len(parts) * len(odds)) as bar:
        for key, (part, rows) in parts.items():
            for side, values in odds.items():
                measured = measure_risks(values[rows], positive[rows], sample.take(rows), question.thresholds)
                part.setdefault("positive", {})[side], curves[key][side] = measured
                bar.update()
    summary["positive"]["classes"] = [question.class_names[c] for c in question.positive]
    return curves


def _sites(
    summary: dict[str, Any], sides: dict[str, RowScores], sample: Sample, column: str, division: Division
) -> dict[str, Any]:
    """On the risks of the positive class if there is one, and otherwise on accuracy and NLL."""
    side, found = list(sides)[-1], []
    for part, (name, rows) in zip(summary["subgroups"][column], division.parts(), strict=True):
        if "positive" in part:
            figures, measures = part["positive"][side], ["observed_to_expected", "slope", "auroc"]
        else:
            figures, measures = _of_the_top_class(sides[side].take(rows), sample.take(rows)), ["accuracy", "nll"]
        row = {"name": name, "rows": len(rows), "positives": figures.get("positives")}
        row |= {measure: figures[measure] for measure in measures}
        found.append(row | {"intervals": {measure: figures["intervals"][measure] for measure in measures}})
    return across_sites(column, found)


def _of_the_top_class(scores: RowScores, sample: Sample) -> dict[str, Any]:
    right = rate_among(np.ones(len(sample.codes), bool), scores.correct > 0, sample.codes, sample.weights)
    nll, intervals = float(np.average(scores.nll, weights=sample.weights)), {"nll": [None, None]}
    if sample.units >= FEWEST_UNITS and 0 < nll < np.inf:
        factor = np.exp(ndtri((1 + CONFIDENCE) / 2) * standard_error(scores.nll, sample.codes, sample.weights) / nll)
        intervals = {"nll": [nll / factor, nll * factor]}
    return {
        "accuracy": right.estimate,
        "nll": nll,
        "intervals": intervals | {"accuracy": [*right.interval(CONFIDENCE)]},
    }
