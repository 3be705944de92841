"""What a model's decisions made of labelled cases: their figures and audits, for all rows or for some."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from calib_jax._core.audit import Units, rate_among
from calib_jax.base import Decision
from calib_jax.conformal import Sets
from calib_jax.predictions._evaluate.resampling import CONFIDENCE, Sample, plain
from calib_jax.referral import Certificate, Triage
from calib_jax.referral._triage import OUTCOMES


class _Judged(NamedTuple):
    decision: Any
    name: str
    counted: np.ndarray  # [N, promises]
    missed: np.ndarray
    outcome: np.ndarray  # [N]: a triage's decision, or a set's size


class Outcomes:
    def __init__(
        self,
        decisions: Sequence[Any],
        names: Sequence[str],
        log_probs: np.ndarray,
        labels: np.ndarray,
        sample: Sample,
        strata: np.ndarray | None = None,
    ) -> None:
        self.names, self.labels, self.sample, self.judged = names, labels, sample, []
        for decision in (each for each in decisions if isinstance(each, Decision)):
            options = decision._with_strata(strata)
            counted, missed = map(np.asarray, decision._checked_misses(log_probs, labels, **options))
            if isinstance(decision, Triage):
                outcome = np.asarray(decision.decide(log_probs))
            elif isinstance(decision, Sets):
                outcome = np.asarray(decision(log_probs, **options)).sum(axis=1)
            else:
                outcome = labels  # which only keeps its place
            self.judged.append(_Judged(decision, decision_called(decision), counted, missed, outcome))

    def audits(self, rows: Any = slice(None), looks: int = 1) -> list[dict[str, Any]]:
        """Audit each promise on `rows`. The intervals hold together, and over `looks` such calls on other rows."""
        sample, found = self.sample.take(rows), []
        confidence = 1 - (1 - CONFIDENCE) / (looks * max(len(self.judged), 1))
        for decision, name, counted, missed, _ in self.judged:
            units = Units(sample.codes, sample.weights, decision._is_per_patient)
            audit = decision._audited(counted[rows], missed[rows], units, confidence, self.names)
            found += [{"decision": name} | part._as_json() for part in audit.parts or [audit]]
        return found

    def summary(self) -> dict[str, Any]:
        """Give the settings and figures of the first triage, certificate and conformal sets, each under its name."""
        found: dict[str, Any] = {}
        for each in reversed(self.judged):
            decision = each.decision
            settings: dict[str, Any] = {"per": "patient" if decision._is_per_patient else "case"}
            if isinstance(decision, Certificate):
                threshold = float(decision.threshold) if decision.certified else None
                settings |= {"certified": bool(decision.certified), "threshold": threshold}
                settings |= {"max_risk": decision.max_risk}
            elif isinstance(decision, Triage):
                settings |= {
                    "certified": bool(decision.certified),
                    "positive": [self.names[c] for c in decision.positive],
                    "min_sensitivity": decision.min_sensitivity,
                    "min_specificity": decision.min_specificity,
                    "rule_out_below": float(decision.rule_out_below),
                    "rule_in_above": float(decision.rule_in_above),
                }
            elif isinstance(decision, Sets):
                settings |= {"min_coverage": round(1 - decision.alpha, 12), "by_class": decision.by_class}
                settings |= {"strata": list(decision.strata)}
            else:
                continue
            found[each.name] = settings | self._figures(each, slice(None))
        return found

    def among(self, rows: np.ndarray) -> dict[str, Any]:
        found = {each.name: self._figures(each, rows) for each in reversed(self.judged)}
        return found.get("referral", {}) | {name: found[name] for name in ("triage", "sets") if name in found}

    def _figures(self, each: _Judged, rows: Any) -> dict[str, Any]:
        """Shares are of cases, with any weights. Counts are of rows."""
        sample, outcome = self.sample.take(rows), each.outcome[rows]
        counted, missed = each.counted[rows], each.counted[rows] & each.missed[rows]

        def mean(values: np.ndarray, among: Any = slice(None)) -> float | None:
            return float(np.average(values[among], weights=sample.weights[among])) if len(values[among]) else None

        if isinstance(each.decision, Certificate):
            accepted, wrong = counted[:, 0], missed[:, 0]
            counts = {"accepted": int(accepted.sum()), "errors": int(wrong.sum())}
            return {"coverage": mean(accepted), "risk": mean(wrong, accepted)} | counts
        if isinstance(each.decision, Sets):
            extremes = {"empty": mean(outcome == 0), "full": mean(outcome == each.decision.num_classes)}
            return {"coverage": mean(~missed.any(axis=1)), "mean_size": mean(outcome)} | extremes
        return _triage_figures(outcome, counted[:, 0], sample) if isinstance(each.decision, Triage) else {}


def decision_called(decision: Decision) -> str:
    return {Triage: "triage", Certificate: "referral", Sets: "sets"}.get(type(decision), type(decision).__name__)


def _triage_figures(decided: np.ndarray, positive: np.ndarray, sample: Sample) -> dict[str, Any]:
    ruled_out, ruled_in, everyone = decided == 0, decided == 2, np.ones_like(positive)
    shares = {
        "sensitivity": (positive, ~ruled_out),
        "specificity": (~positive, ~ruled_in),
        "ruled_out": (everyone, ruled_out),
        "negatives_ruled_out": (~positive, ruled_out),
        "npv": (ruled_out, ~positive),
        "ppv": (ruled_in, positive),
    }
    rates = {name: rate_among(among, hit, sample.codes, sample.weights) for name, (among, hit) in shares.items()}
    figures: dict[str, Any] = {name: plain(rate.estimate) for name, rate in rates.items()}
    intervals = {
        name: [*x.interval(CONFIDENCE)] if figures[name] is not None else [None] * 2 for name, x in rates.items()
    }
    for name, side in {"positives": positive, "negatives": ~positive}.items():
        figures[name] = dict(zip(OUTCOMES, np.bincount(decided[side], minlength=3).tolist(), strict=True))
    return figures | {"intervals": intervals}
