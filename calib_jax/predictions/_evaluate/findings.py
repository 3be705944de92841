"""Each finding's risks and triage, judged as those of a single score are."""

import dataclasses
from typing import Any

import numpy as np

from calib_jax._core.progress import progress_bar
from calib_jax._core.weights import effective_size
from calib_jax._core.words import in_columns, isolated, option
from calib_jax.multilabel._scaling import findings_called
from calib_jax.predictions._evaluate.figures import Figures, Question, figures_as_json, figures_of
from calib_jax.predictions._evaluate.risks import Curves
from calib_jax.predictions._evaluate.verdict import ANSWERS, is_clearly_wrong, on_risks, verdict_of
from calib_jax.predictions._evaluate.words import with_interval
from calib_jax.predictions._findings_job import cases_of, doubts_about, doubts_about_labels
from calib_jax.predictions._findings_model import FindingsModel, as_two_classes, promise_in_words, rule_in_words
from calib_jax.predictions._job.cases import Cases
from calib_jax.predictions._job.doubts import rows_were_fitted_on
from calib_jax.predictions._read.multi_label import Findings

_RISKS = {"yes": "sound", "nearly": "nearly sound", "no": "wrong", "suspect": "look wrong", "unknown": "not shown"}
_MOST_NAMED = 8


@dataclasses.dataclass(frozen=True, eq=False)
class FindingsEvaluation:
    summary: dict[str, Any]  # plain JSON values
    _curves: list[dict[str, Curves]]  # for each finding, by side
    _notes: tuple[str, ...]
    _rules: list[str]

    @property
    def side(self) -> str:
        return "after" if "model" in self.summary else "before"

    def table(self) -> list[list[str]]:
        """A header, and a row for each finding."""
        nll = "NLL before, after" if self.side == "after" else "NLL"
        rows = [["Finding", "Positives", "AUROC", "Observed / expected", "Slope", nll, "Risks"]]
        for finding in self.summary["findings"]:
            cells = ["n/a"] * 4
            figures = finding.get(self.side)
            if figures:
                cells = [with_interval(figures, name) for name in ("auroc", "observed_to_expected", "slope")]
                cells.append(
                    ", ".join(f"{finding[side]['nll']:.4f}" for side in ("before", "after") if side in finding)
                )
            counts = f"{finding['positives']:,} of {finding['rows']:,}"
            rows.append([isolated(finding["name"]), counts, *cells, _RISKS[finding["risks"]]])
        return rows

    def triage_table(self) -> list[list[str]]:
        """A header, and a row for each finding's triage. It is empty if there is no triage."""
        rows = []
        for finding in (each for each in self.summary["findings"] if "triage" in each):
            triage, audits = finding["triage"], finding["audit"]["promises"]
            promised = [
                f"{x['estimate']:.1%} [{x['interval'][0]:.1%}, {x['interval'][1]:.1%}]"
                if x["estimate"] is not None
                else "n/a"
                for x in audits
            ]
            promised += ["n/a"] * (1 + (triage["min_specificity"] is not None) - len(promised))
            verdict = finding["audit"]["verdict"] if triage["certified"] else "no promise"
            rows.append([isolated(finding["name"]), finding["rule"], f"{triage['ruled_out']:.1%}", *promised, verdict])
        measures = ["Sensitivity", "Specificity"][: len(rows[0]) - 4] if rows else []
        return rows and [["Finding", "Rule, on the raw score", "Ruled out", *measures, "Promise"], *rows]

    def method(self) -> list[str]:
        unit = f"groups ({isolated(self.summary['group'])})" if self.summary["group"] else "cases"
        risks = (
            f"Observed / expected and the slope are ideally 1. Their brackets are 95% bootstrap intervals over {unit}, "
            "for each finding on its own."
        )
        audits = "The intervals of the triages hold for all findings together, with 95% confidence."
        return [risks, *[audits] * bool(self._rules)]

    def __str__(self) -> str:
        triages = ["", in_columns(self.triage_table(), text_columns=2), *self._rules] if self.triage_table() else []
        verdict = [finding["text"] for finding in self.summary["verdict"]["findings"]]
        return "\n".join([*verdict, *self.summary["cautions"], "", in_columns(self.table()), *triages, *self.method()])


def evaluate_findings(
    findings: Findings,
    model: FindingsModel | None,
    *,
    group: str | None,
    weight_column: str | None,
    thresholds: np.ndarray,
    seed: int,
) -> FindingsEvaluation:
    cases = cases_of(findings, group, weight_column)
    odds = {"before": findings.odds} | ({} if model is None else {"after": np.asarray(model(findings.odds))})
    seen = None if model is None else rows_were_fitted_on(model.fitted_on, cases, odds["after"])
    parts, curves, faults = [], [], []
    with progress_bar("Judging the findings", len(findings.names)) as bar:
        for i, name in enumerate(findings.names):
            rows = np.flatnonzero((findings.labels[:, i] >= 0) & (cases.weights > 0))
            labels = findings.labels[rows, i].astype(int)
            part = {"name": name, "rows": len(rows), "positives": int(labels.sum()), "risks": "unknown", "doubts": []}
            curves.append(dict[str, Curves]())
            if len(rows):
                codes = np.unique(cases.codes[rows], return_inverse=True)[1]
                table = Cases(as_two_classes(findings.exact_odds[rows, i]), labels, codes, cases.weights[rows], None)
                question = Question((f"not {name}", name), (1,), thresholds, (), {}, None, 15, False, False, 0.95, seed)
                figures = figures_of({side: as_two_classes(x[rows, i]) for side, x in odds.items()}, table, question)
                for side, risks in figures.whole.risks.items():
                    part[side] = figures_as_json(figures)["positive"][side] | {
                        "nll": figures.whole.metrics[side]["nll"]
                    }
                    curves[-1][side] = risks._curves
                part["doubts"] = doubts_about_labels(findings, i, is_weighted=weight_column is not None)
                part["risks"] = _answer_on_risks(figures, len(findings.names), is_in_doubt=bool(seen or part["doubts"]))
                faults += on_risks(figures) * (part["risks"] == "no")
            if len(rows) and model is not None and model.triages:
                looks = sum(bool(each.certified) for each in model.triages) or 1
                question = question._replace(positive=(), decisions=[model.triages[i]], confidence=1 - 0.05 / looks)
                figures = figures_of({"after": table.logits}, table, question)
                part |= {key: figures_as_json(figures)[key] for key in ("triage", "audit")}
                part["rule"] = rule_in_words(model, model.triages[i])
                if figures.audit_verdict == "broken":
                    faults.insert(0, ("no", f"{isolated(name)}: {verdict_of(figures, (), ())[0].text}"))
            parts.append(part)
            bar.update()
    summary: dict[str, Any] = {
        "files": [findings.path.name],
        "rows": len(findings.odds),
        "units": cases.units,
        "scores": findings.scores,
        "group": group,
        "weight_column": weight_column,
        "effective_rows": round(float(effective_size(cases.weights)), 6),
        "left_out": findings.left_out,
        "doubts": [seen] if seen else [],
        "cautions": doubts_about(findings, group),
        "findings": parts,
    }
    if model is not None:
        fitted_on = model.fitted_on.as_json() | {"text": str(model.fitted_on)}
        summary |= {"method": "shared scaling", "model": {"fingerprint": model._fingerprint(), "fitted_on": fitted_on}}
    if model is not None and model.triages:
        summary["triage_confidence"] = {"level": model.triages[0].confidence, "holds_for": "each finding"}
        if model.triages[0].grouped and group is None:
            summary["cautions"].append(
                f"The promise is per patient, but no {option('group')} was named, so each row counts as one."
            )
    summary["verdict"] = _verdict(summary, faults, model.doubts if model else ())
    return FindingsEvaluation(summary, curves, findings.notes, promise_in_words(model) if model else [])


def _answer_on_risks(judged: Figures, findings: int, *, is_in_doubt: bool) -> str:
    """A fault that chance would often put in one of so many findings is only suspect."""
    answer, figures = on_risks(judged)[0].answer, judged.whole.risks[judged.side]
    if answer == "no" and not (figures.curve_departs or is_clearly_wrong(figures, findings)):
        return "suspect"
    return "unknown" if is_in_doubt and answer != "no" else answer


def _verdict(summary: dict[str, Any], found: list[Any], doubts_when_fitted: tuple[str, ...]) -> dict[str, Any]:
    """The worst first. Broken promises and wrong risks get a sentence each, and the rest one for each kind."""
    parts = summary["findings"]
    if len(found) > _MOST_NAMED:
        found[_MOST_NAMED:] = [("no", f"The tables show {len(found) - _MOST_NAMED} more such faults.")]
    found += [("unknown", doubt) for doubt in summary["doubts"]]
    doubts_by_finding = [f"{isolated(part['name'])}: {doubt}" for part in parts for doubt in part["doubts"]]
    found += [("unknown", doubt) for doubt in doubts_by_finding[:_MOST_NAMED]]
    found += [("nearly", f"When the rule was fitted: {doubt}") for doubt in doubts_when_fitted]
    kinds = {
        "suspect": ("unknown", "The risks look wrong for {}. About one finding in ten does by chance."),
        "uncertified": ("unknown", "The triage was not certified, and refers every case, for {}."),
        "not shown": ("unknown", "These cases do not show whether the triage keeps its promise for {}."),
        "unknown": ("unknown", "These cases do not show whether the risks can be trusted for {}."),
        "nearly": ("nearly", "The risks are close, though not exact, for {}."),
        "met": ("yes", "The triage kept its promise for {}."),
        "yes": ("yes", "On cases like these, the risks can be trusted for {}."),
    }
    for kind, (answer, sentence) in kinds.items():
        names = [part["name"] for part in parts if kind in (part["risks"], _on_triage(part, summary["doubts"]))]
        if names:
            found.append((answer, sentence.format(findings_called(names))))
    found.sort(key=lambda finding: ANSWERS.index(finding[0]))
    listed = [{"answer": answer, "text": text} for answer, text in found]
    return {"answer": found[0][0], "headline": found[0][1], "findings": listed}


def _on_triage(part: dict[str, Any], doubts: list[str]) -> str | None:
    if "triage" not in part:
        return None
    if not part["triage"]["certified"]:
        return "uncertified"
    verdict = part["audit"]["verdict"]
    return "not shown" if verdict == "met" and (doubts or part["doubts"]) else verdict
