"""The result of an evaluation, and how it reads in a table and in words."""

import dataclasses
from typing import Any, Literal, NotRequired, TypedDict

import numpy as np

from calib_jax._core.audit import VERDICTS
from calib_jax._core.groups import FEWEST_UNITS
from calib_jax._core.words import any_of, in_columns, isolated
from calib_jax.metrics import METRICS
from calib_jax.predictions._evaluate import risk_words
from calib_jax.predictions._evaluate.decision_words import decisions_in_words
from calib_jax.predictions._evaluate.sites import MEASURES

Side = Literal["before", "after", "change"]
SIDES: tuple[Side, ...] = ("before", "after", "change")
LABELS = {name: metric.label for name, metric in METRICS.items()}
LABELS |= {"confidence_nll": "NLL of the confidence", "confidence_brier": "Brier of the confidence"}
_FEW_UNITS, _MOST_AUDITS = 30, 12


class Referral(TypedDict):
    certified: bool
    threshold: float | None
    max_risk: float
    coverage: float
    risk: float | None
    per: str
    accepted: int
    errors: int


class Summary(TypedDict):
    """What `calib-jax evaluate --json` prints. docs/command-line.md describes the keys."""

    files: list[str]
    rows: int
    units: int
    members: int
    scores: str
    group: str | None
    weight_column: str | None
    effective_rows: float
    left_out: dict[str, int]
    num_bins: int
    verdict: dict[str, Any] | None
    doubts: list[str]
    cautions: list[str]
    before: dict[str, float]
    after: NotRequired[dict[str, float]]
    change: NotRequired[dict[str, float]]
    intervals: dict[str, dict[str, Any]]
    resamples: int
    resamples_without_a_class: int
    method: NotRequired[str]
    model: NotRequired[dict[str, Any]]
    doubts_when_fitted: NotRequired[list[str]]
    drift: NotRequired[list[str]]
    audit: NotRequired[dict[str, Any]]
    sites: NotRequired[dict[str, Any]]
    referral: NotRequired[Referral]
    triage: NotRequired[dict[str, Any]]
    sets: NotRequired[dict[str, Any]]
    by_class: list[dict[str, Any]]
    subgroup: NotRequired[str]
    by_subgroup: NotRequired[list[dict[str, Any]]]
    subgroups: NotRequired[dict[str, list[dict[str, Any]]]]
    positive: NotRequired[dict[str, Any]]


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """What `evaluate` returns. Printing it gives what `calib-jax evaluate` prints.

    Attributes:
        summary: every figure, as plain JSON values. It is what `calib-jax evaluate --json` prints.
        logits: the log-probabilities [N, C] under "before", and with a model also under "after".
        labels: [N].
    """

    summary: Summary
    logits: dict[str, np.ndarray]
    labels: np.ndarray
    _notes: tuple[str, ...] = ()
    _curves: dict[Any, dict[str, Any]] = dataclasses.field(default_factory=dict)  # by (column, subgroup), and side
    _weights: np.ndarray | None = None
    _rules: tuple[str, ...] = ()  # the decisions, in words

    def table(self) -> list[list[str]]:
        """Lay out the metrics with their intervals.

        Returns:
            Rows of text cells: a header, a row for each metric, and the ECE that perfect calibration would give.
        """
        summary = self.summary
        sides = [side for side in SIDES if side in summary]

        def cell(side: Side, metric: str) -> str:
            style, (low, high) = "+.4f" if side == "change" else ".4f", summary["intervals"][side][metric]
            return f"{summary[side][metric]:{style}}" + ("" if low is None else f" [{low:{style}}, {high:{style}}]")

        return [
            ["Metric", *(side.capitalize() for side in sides)],
            *([LABELS[metric], *(cell(side, metric) for side in sides)] for metric in summary["intervals"]["before"]),
            [
                "ECE if perfectly calibrated",
                *(f"{summary[side]['ece_floor']:.4f}" if side != "change" else "" for side in sides),
            ],
        ]

    def _risk_table(self) -> list[list[str]]:
        risks = self.summary["positive"]
        styles = dict.fromkeys(risk_words.LABELS, ".2f") | {"brier": ".3f"}
        return [
            [f"Risk of {any_of(risks['classes'])}", *(side.capitalize() for side in self.logits)],
            *(
                [label, *(risk_words.with_interval(risks[side], name, styles[name]) for side in self.logits)]
                for name, label in risk_words.LABELS.items()
            ),
            ["Brier score of one risk for all", *(f"{risks[side]['brier_of_prevalence']:.3f}" for side in self.logits)],
        ]

    def _site_table(self) -> list[list[str]]:
        sites, measures = self.summary["sites"], list(self.summary["sites"]["pooled"])
        audits = [x for x in self.summary.get("audit", {}).get("subgroups", ()) if x["column"] == sites["column"]]

        def promise(site: str) -> list[str]:
            verdicts = [audit["verdict"] for audit in audits if audit["subgroup"] == site]
            return [min(verdicts, key=VERDICTS.index)] if verdicts else []

        def pooled(name: str, key: str) -> str:
            mean, ends = sites["pooled"][name]["mean"], sites["pooled"][name][key]
            if mean is None:
                return "n/a"
            low, high = (
                "unbounded" if end is None else f"{end:.2f}" if abs(end) < 1e3 else f"{end:.0e}" for end in ends
            )
            return f"{mean:.2f} [{low}, {high}]" if key == "interval" else f"{low} to {high}"

        blank = [""] * bool(audits)
        return [
            [
                isolated(sites["column"]),
                "Cases",
                *(MEASURES[name].label for name in measures),
                *["Promise"] * bool(audits),
            ],
            *(
                [
                    isolated(row["name"]) or "(blank)",
                    f"{row['rows']:,}",
                    *(risk_words.with_interval(row, name) for name in measures),
                    *promise(row["name"]),
                ]
                for row in sites["sites"]
            ),
            ["Average site", "", *(pooled(name, "interval") for name in measures), *blank],
            ["Range at a new site", "", *(pooled(name, "new_site") for name in measures), *blank],
        ]

    def _cautions(self) -> list[str]:
        drift = [
            f"The predictions differ from those that the model was fitted on: {x}."
            for x in self.summary.get("drift", ())
        ]
        return self.summary["cautions"] + drift

    def findings(self) -> list[str]:
        """Say whether calibration helped, and what each decision did with the cases.

        Returns:
            Lines of text. The last says how the figures were measured.
        """
        summary = self.summary
        lines = [_verdict(summary)] if "change" in summary else []
        lines += decisions_in_words(summary)
        pooled = ' "Before" is the mean of the members.' if summary["members"] > 1 else ""
        summed = " Brier is summed over the classes here." if "positive" in summary else ""
        return [*lines, f"{_about_intervals(summary)} ECE has {summary['num_bins']} bins.{summed}{pooled}"]

    def __str__(self) -> str:
        summary = self.summary
        findings = summary["verdict"]["findings"] if summary["verdict"] else []
        promises = summary.get("audit", {}).get("promises", [])
        # With a promise for each of many classes, the verdict and the JSON name those that matter.
        audits = [audit["text"] for audit in promises] if len(promises) <= _MOST_AUDITS else []
        blocks = [[finding["text"] for finding in findings], self._cautions(), audits]
        if "positive" in summary:
            blocks.append([" ".join(risk_words.direction(summary)), " ".join(risk_words.consequences(summary))])
            blocks.append([in_columns(self._risk_table())])
        if "sites" in summary:
            blocks.append([in_columns(self._site_table()), summary["sites"]["note"]])
        blocks.append([in_columns(self.table()), *self.findings()])
        return "\n\n".join("\n".join(block) for block in blocks if block)


def _verdict(summary: Summary) -> str:
    nll = "nll" if "nll" in summary["change"] else "confidence_nll"
    low, high = summary["intervals"]["change"][nll]
    if low is None:
        verdict = "cannot be judged on so little"
    else:
        verdict = "helped" if high < -1e-6 else "made things worse" if low > 1e-6 else "made no clear difference"
    return (
        f"Calibration ({summary['method']}) {verdict}: "
        f"{LABELS[nll]} went from {summary['before'][nll]:.4f} to {summary['after'][nll]:.4f}."
    )


def _about_intervals(summary: Summary) -> str:
    unit, count = f"groups ({isolated(summary['group'])})" if summary["group"] else "rows", summary["units"]
    if count < FEWEST_UNITS:
        return f"There are no intervals: they take at least {FEWEST_UNITS} {unit}, and this has {count}."
    text = f"Brackets are 95% bootstrap intervals over {unit}."
    if summary["weight_column"]:
        text += (
            f" Rows are weighted by {isolated(summary['weight_column'])}, which makes them worth about "
            f"{summary['effective_rows']:,.0f} unweighted ones."
        )
        count = min(count, round(summary["effective_rows"]))
    if count < _FEW_UNITS:
        text += f" With only {count} of them, they are too narrow."
    lost = summary["resamples_without_a_class"]
    if lost:
        text += (
            f" {lost:,} of the {summary['resamples']:,} resamples left out a rare class, whose recall was then taken "
            "as observed, so balanced accuracy is less certain than it looks."
        )
    return text
