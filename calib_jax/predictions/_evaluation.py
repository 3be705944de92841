"""The result of an evaluation, and how it reads in a table and in words."""

import dataclasses
from typing import Any, Literal, NotRequired, TypedDict

import numpy as np

from calib_jax._core.resamples import FEWEST_UNITS
from calib_jax._core.words import any_of
from calib_jax.metrics import METRICS
from calib_jax.predictions._decisions import decisions_in_words
from calib_jax.predictions._risks import words

Side = Literal["before", "after", "change"]
SIDES: tuple[Side, ...] = ("before", "after", "change")
LABELS = {name: metric.label for name, metric in METRICS.items()}
LABELS |= {"confidence_nll": "NLL of the confidence", "confidence_brier": "Brier of the confidence"}
_FEW_UNITS = 30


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

    rows: int
    units: int
    members: int
    scores: str
    group: str | None
    num_bins: int
    before: dict[str, float]
    after: NotRequired[dict[str, float]]
    change: NotRequired[dict[str, float]]
    intervals: dict[str, dict[str, Any]]
    resamples: int
    resamples_without_a_class: int
    method: NotRequired[str]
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
    """`summary` is plain JSON values. `logits` holds the log-probabilities "before" and "after"."""

    summary: Summary
    logits: dict[str, np.ndarray]
    labels: np.ndarray
    _notes: tuple[str, ...] = ()
    _curves: dict[Any, dict[str, Any]] = dataclasses.field(default_factory=dict)  # by (column, subgroup), and side

    def table(self) -> list[list[str]]:
        """The metrics with their intervals, as text with a header row."""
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
        return [
            [f"Risk of {any_of(risks['classes'])}", *(side.capitalize() for side in self.logits)],
            *(
                [label, *(words.with_interval(risks[side], name) for side in self.logits)]
                for name, label in words.LABELS.items()
            ),
        ]

    def findings(self) -> list[str]:
        """The answer in words. The last line says how it was measured."""
        summary = self.summary
        lines = [_verdict(summary)] if "change" in summary else []
        lines += decisions_in_words(summary)
        pooled = ' "Before" is the mean of the members.' if summary["members"] > 1 else ""
        return [*lines, f"{_about_intervals(summary)} ECE has {summary['num_bins']} bins.{pooled}"]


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
    unit, count = f"groups ({summary['group']})" if summary["group"] else "rows", summary["units"]
    if count < FEWEST_UNITS:
        return f"There are no intervals: they take at least {FEWEST_UNITS} {unit}, and this has {count}."
    text = f"Brackets are 95% bootstrap intervals over {unit}."
    if count < _FEW_UNITS:
        text += f" With only {count} of them, they are too narrow."
    if lost := summary["resamples_without_a_class"]:
        text += (
            f" {lost:,} of the {summary['resamples']:,} resamples left out a rare class, whose recall was then taken "
            "as observed, so balanced accuracy is less certain than it looks."
        )
    return text
