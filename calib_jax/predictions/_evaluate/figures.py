"""From log-probabilities and labels to the figures of an evaluation, for all cases and for parts of them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from calib_jax._core.audit import VERDICTS, Audit, Units
from calib_jax._core.decision import Decision, Judged
from calib_jax._core.progress import progress_bar
from calib_jax._core.weights import FEWEST_UNITS, standard_error
from calib_jax.predictions._evaluate.resampling import CONFIDENCE, Estimate, Sample
from calib_jax.predictions._evaluate.result import as_json
from calib_jax.predictions._evaluate.risks import Risks, measure_risks, odds_of
from calib_jax.predictions._evaluate.sites import Range, Site, across_sites, standard_error_of
from calib_jax.predictions._evaluate.top_class import RowScores, TopClass, measure_top_class
from calib_jax.predictions._job.cases import Cases


class Division(NamedTuple):
    names: Sequence[str]
    codes: np.ndarray

    def parts(self) -> list[tuple[str, np.ndarray]]:
        """The name and the rows of each that has any."""
        rows = np.split(np.argsort(self.codes, kind="stable"), np.cumsum(np.bincount(self.codes))[:-1])
        return [(name, part) for name, part in zip(self.names, rows, strict=False) if len(part)]


class Question(NamedTuple):
    class_names: Sequence[str]
    positive: tuple[int, ...]  # the classes whose risk to judge, if any
    thresholds: np.ndarray
    decisions: Sequence[Decision]  # which take the log-probabilities "after"
    divisions: dict[str, Division]
    site: str | None  # one of the divisions
    num_bins: int
    top_only: bool
    top_class: bool  # whether to give its intervals, and the figures of each class
    confidence: float  # with which the verdicts hold together
    seed: int
    patients: str | None = "patient"  # what a group is, or None if a promise per patient cannot be counted
    in_doubt: bool = False  # whether the cases could flatter the model


@dataclasses.dataclass(frozen=True)
class Part:
    """All cases, those of a true class, or a subgroup. A side is "before" or "after"."""

    name: str
    rows: int
    units: int
    metrics: dict[str, dict[str, float]]  # by side
    decided: dict[str, dict[str, Any]]  # the figures of the first decision of each kind
    risks: dict[str, Risks]  # by side
    audits: list[tuple[str, Audit]]  # of each promise, after its decision's kind


@dataclasses.dataclass(frozen=True)
class Figures:
    question: Question
    whole: Part
    top_class: TopClass | None
    by_class: list[Part]
    subgroups: dict[str, list[Part]]  # by column
    sites: list[Site]
    ranges: dict[str, Range]  # over the sites, by measure
    weights: np.ndarray  # of the rows

    @property
    def side(self) -> str:
        """That of the probabilities that would be used, which are the model's if there is one."""
        return list(self.whole.metrics)[-1]

    @property
    def positive(self) -> list[str]:
        return [self.question.class_names[c] for c in self.question.positive]

    @property
    def named_subgroups(self) -> list[tuple[str, Part]]:
        """Each after its column."""
        return [(column, part) for column, parts in self.subgroups.items() for part in parts]

    @property
    def audit_verdict(self) -> str | None:
        # Nothing was promised for a subgroup, so one that is too small to judge takes nothing away.
        if any(audit.verdict == "broken" for _, part in self.named_subgroups for _, audit in part.audits):
            return "broken"
        return min((audit.verdict for _, audit in self.whole.audits), key=VERDICTS.index, default=None)


def figures_of(logits: dict[str, np.ndarray], cases: Cases, question: Question) -> Figures:
    """`logits` has the cases' logits [N, C] for each side."""
    sample, labels, names = Sample.of(cases.codes, cases.weights, question.seed), cases.labels, question.class_names
    scores = {side: RowScores.of(x, labels, question.num_bins, question.top_only) for side, x in logits.items()}
    odds = {side: odds_of(x, question.positive) for side, x in logits.items() if question.positive}
    judged = [(each, _judged(each, logits["after"], cases)) for each in question.decisions]
    subgroups = {column: division.parts() for column, division in question.divisions.items()}
    count = sum(map(len, subgroups.values()))

    def part(name: str, rows: np.ndarray, looks: int) -> Part:
        """Its audits hold together over so many `looks`. Without any, it has neither audits nor risks."""
        drawn, decided, audits, risks = sample.take(rows), {}, [], {}
        for decision, columns in judged:
            outcomes, counted, missed = (x[rows] for x in columns)
            figures = decision._figures(Judged(outcomes, counted, missed, drawn.codes, drawn.weights), CONFIDENCE)
            if figures and decision._kind not in decided:
                decided[decision._kind] = figures
            if looks:
                units = Units(drawn.codes, drawn.weights, decision._is_per_patient, in_doubt=question.in_doubt)
                if units.per_patient:
                    units = units._replace(unnamed=question.patients is None, called=question.patients or "")
                confidence = 1 - (1 - question.confidence) / (looks * len(judged))
                audit = decision._audited(counted, missed, units, confidence, names)
                audits += [(decision._kind, each) for each in audit.parts or [audit]]
        for side in odds if looks else ():
            is_positive = np.isin(labels[rows], question.positive)
            risks[side] = measure_risks(odds[side][rows], is_positive, drawn, question.thresholds)
            bar.update()
        metrics = {side: x.take(rows).measure(sample.weights[rows])[0] for side, x in scores.items()}
        return Part(name, len(rows), drawn.units, metrics, decided, risks, audits)

    with progress_bar("Judging the risks", (1 + count) * len(odds)) as bar:
        whole = part("", np.arange(len(labels)), 1)
        parts = {column: [part(*each, count) for each in named] for column, named in subgroups.items()}
    sites, side = [], list(logits)[-1]
    if question.site is not None:
        pairs = zip(parts[question.site], subgroups[question.site], strict=True)
        sites = [_site(x, side, scores[side].take(rows), sample.take(rows)) for x, (_, rows) in pairs if x.name]
    return Figures(
        question=question,
        whole=whole,
        top_class=measure_top_class(scores, sample, question.num_bins) if question.top_class else None,
        by_class=[part(*each, 0) for each in Division(names, labels).parts() if question.top_class],
        subgroups=parts,
        sites=sites,
        ranges={measure: across_sites(measure, sites) for site in sites[:1] for measure in site.estimates},
        weights=sample.weights,
    )


def _judged(decision: Decision, log_probs: np.ndarray, cases: Cases) -> tuple[np.ndarray, ...]:
    options = decision._with_strata(cases.strata)
    counted, missed = map(np.asarray, decision._checked_misses(log_probs, cases.labels, **options))
    return decision._outcomes(log_probs, **options), counted, missed


def _site(part: Part, side: str, scores: RowScores, sample: Sample) -> Site:
    """It is judged on the risks of the positive class if there is one, and otherwise on accuracy and NLL."""
    if part.risks:
        risks = part.risks[side]
        estimates = {"observed_to_expected": risks.observed_to_expected, "slope": risks.slope, "auroc": risks.auroc}
        return Site(part.name, part.rows, risks.positives, estimates)
    right, mean = sample.share(scores.correct > 0), float(np.average(scores.nll, weights=sample.weights))
    accuracy, nll = Estimate(right.estimate, *right.interval(CONFIDENCE)), Estimate(mean)
    if sample.units >= FEWEST_UNITS and 0 < mean < np.inf:
        factor = np.exp(ndtri((1 + CONFIDENCE) / 2) * standard_error(scores.nll, sample.codes, sample.weights) / mean)
        nll = Estimate(mean, mean / factor, mean * factor)
    return Site(part.name, part.rows, None, {"accuracy": accuracy, "nll": nll})


def figures_as_json(figures: Figures) -> dict[str, Any]:
    """docs/evaluating.md describes the keys."""
    whole, top_class, question = figures.whole, figures.top_class, figures.question
    lacking = {"nll": None, "brier": None} if question.top_only else {}
    found: dict[str, Any] = {side: lacking | metrics for side, metrics in whole.metrics.items()}
    if top_class is not None:
        sides = as_json(top_class.metrics)
        found["intervals"] = {side: metrics.pop("intervals") for side, metrics in sides.items()}
        found |= sides | {side: found[side] | {"ece_floor": x} for side, x in top_class.ece_floor.items()}
        found |= {"num_bins": top_class.num_bins, "resamples": top_class.resamples}
        found["resamples_without_a_class"] = top_class.resamples_without_a_class
        found["by_class"] = [_part_as_json(part) for part in figures.by_class]
    for decision in reversed(question.decisions):
        if decision._kind in whole.decided:
            found[decision._kind] = decision._settings(question.class_names) | whole.decided[decision._kind]
    if whole.audits:
        within = [
            {"column": column, "subgroup": part.name} | audit
            for column, part in figures.named_subgroups
            for audit in _audits_as_json(part)
        ]
        found["audit"] = {"verdict": figures.audit_verdict, "promises": _audits_as_json(whole), "subgroups": within}
    if whole.risks:
        found["positive"] = whole.risks | {"classes": figures.positive}
    if figures.subgroups:
        found["subgroups"] = {column: list(map(_part_as_json, parts)) for column, parts in figures.subgroups.items()}
    if figures.sites:
        pooled = {
            measure: x._asdict() | {"mean": x.mean.value, "interval": x.mean[1:]}
            for measure, x in figures.ranges.items()
        }
        found["sites"] = {"column": question.site, "sites": list(map(_site_as_json, figures.sites)), "pooled": pooled}
    return as_json(found)


def _part_as_json(part: Part) -> dict[str, Any]:
    found: dict[str, Any] = {"name": part.name, "rows": part.rows, "units": part.units, **part.metrics, **part.decided}
    referral = found.pop("referral", {})  # whose figures stand beside the metrics
    return found | referral | ({"positive": part.risks} if part.risks else {})


def _audits_as_json(part: Part) -> list[dict[str, Any]]:
    return [{"decision": kind} | audit._as_json() for kind, audit in part.audits]


def _site_as_json(site: Site) -> dict[str, Any]:
    errors = {measure: standard_error_of(measure, x) for measure, x in site.estimates.items()}
    return {
        "name": site.name,
        "rows": site.rows,
        "positives": site.positives,
        **site.estimates,
        "standard_errors": errors,
    }
