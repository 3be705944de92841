"""Two models on the same cases: the difference in each figure, with an interval from resampling the cases for both."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import ndtri

from calib_jax._core.words import any_of, in_columns, option, percent
from calib_jax.predictions._evaluate.curves import DECISION_THRESHOLDS
from calib_jax.predictions._evaluate.resampling import CONFIDENCE, Sample, ends, plain
from calib_jax.predictions._evaluate.risks import counter, exact_tally, odds_of
from calib_jax.predictions._evaluate.row_scores import RowScores
from calib_jax.predictions._evaluate.tally import Tally

LABELS = {"auroc": "AUROC", "nll": "NLL", "brier": "Brier", "accuracy": "Accuracy"}
LOWER_IS_BETTER = ("nll", "brier")
_NO_DIFFERENCE = 1e-7  # of rounding
_NO_CLEAR_DIFFERENCE = "These cases show no clear difference between the two models, which does not make them equal."


@dataclasses.dataclass(frozen=True, eq=False)
class Differences:
    """What `compare` returns. `summary` is plain JSON values. Print it, or give it to `report.write_html`."""

    summary: dict[str, Any]
    _notes: tuple[str, ...] = ()
    _net_benefits: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # at DECISION_THRESHOLDS

    def _table(self) -> list[list[str]]:
        def shown(value: float | None, style: str = ".4f") -> str:
            return "n/a" if value is None else format(value, style)

        table = [["Figure", "Old", "New", "New minus old", "95% interval", "Treat all", "The new model is"]]
        for row in self.summary["figures"]:
            interval = " to ".join(shown(end, "+.4f") for end in row["interval"])
            cells = shown(row["old"]), shown(row["new"]), shown(row["difference"], "+.4f"), interval
            table.append([row["label"], *cells, shown(row["treat_all"]) if "treat_all" in row else "", row["verdict"]])
        return table

    def _method(self) -> str:
        summary = self.summary
        units = f"{summary['units']:,} groups ({summary['group']})" if summary["group"] else "cases"
        text = (
            f"Both models were scored on the same {summary['rows']:,} cases. Intervals resample the {units} for both."
        )
        if summary["positive"]:
            text += f" AUROC, Brier and net benefit are about the risk of {any_of(summary['positive'])}."
        else:
            text += " Brier is summed over the classes."
            text += f" For AUROC and net benefit, name a class with {option('positive')}."
        text += " Lower is better for NLL and Brier."
        return f"{text} Each interval stands alone, and the headline allows for there being several."

    def __str__(self) -> str:
        lines = [self.summary["headline"], *self.summary["doubts"], "", in_columns(self._table()), "", self._method()]
        return "\n".join(lines)


def paired_figures(
    logits: dict[str, np.ndarray], labels: np.ndarray, sample: Sample, positive: tuple[int, ...], thresholds: np.ndarray
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """JSON values, and the decision curves. `logits` has the "old" and the "new" model's."""
    measures = {side: _measure(x, labels, positive, thresholds) for side, x in logits.items()}
    values = {side: measure(sample.weights) for side, measure in measures.items()}
    with np.errstate(invalid="ignore"):  # two infinite NLLs have no difference
        samples, _ = sample.resampled(lambda weights: measures["new"](weights) - measures["old"](weights))
        differences = values["new"] - values["old"]
    rows: list[dict[str, Any]] = [{"name": name, "label": LABELS[name]} for name in ("nll", "accuracy", "brier")]
    curves, is_positive = {}, np.isin(labels, positive)
    if positive:
        prevalence = np.average(is_positive, weights=sample.weights)
        rows.append({"name": "auroc", "label": LABELS["auroc"]})
        for level in thresholds.tolist():
            about = {"threshold": level, "treat_all": (prevalence - level) / (1 - level)}
            rows.append({"name": "net_benefit", "label": f"Net benefit at {percent(level)}"} | about)
        for side, x in logits.items():
            tally = exact_tally(odds_of(x, positive), is_positive, sample.weights)
            curves[side] = tally.net_benefit(DECISION_THRESHOLDS)[0]
        curves["treat all"] = (prevalence - DECISION_THRESHOLDS) / (1 - DECISION_THRESHOLDS)
    for i, row in enumerate(rows):
        row |= {side: plain(x[i]) for side, x in values.items()} | {"difference": plain(differences[i])}
        row["interval"] = ends(None if samples is None else samples[:, i])
        row["verdict"] = _verdict(row)
        # The headline picks from all the figures, so it needs a difference that chance seldom gives in any of them.
        reach = ndtri(1 - (1 - CONFIDENCE) / (2 * len(rows)))
        row["is_clear"] = row["verdict"] in ("better", "worse") and bool(
            abs(differences[i]) > reach * np.nanstd(samples[:, i])
        )
    rows.sort(key=lambda row: [*LABELS, "net_benefit"].index(row["name"]))
    return {"headline": _headline(rows), "figures": rows}, curves


def _measure(
    logits: np.ndarray, labels: np.ndarray, positive: tuple[int, ...], thresholds: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """From row weights to NLL, accuracy and Brier, and with a positive class AUROC and the net benefits."""
    scores = RowScores.of(logits, labels, 15, top_only=False)
    if positive:
        levels, level = np.unique(odds_of(logits, positive), return_inverse=True)
        count = counter(level, np.isin(labels, positive))

    def measure(weights: np.ndarray) -> np.ndarray:
        drawn = weights > 0
        means = [np.average(x[drawn], weights=weights[drawn]) for x in (scores.nll, scores.correct, scores.brier)]
        if not positive:
            return np.array(means)
        tally = Tally(levels, *(x[None] for x in count(weights)))
        return np.concatenate([means[:2], tally.brier(), tally.auroc(), tally.net_benefit(thresholds)[0]])

    return measure


def _verdict(row: dict[str, Any]) -> str:
    low, high = row["interval"]
    if low is None or high is None:
        return "not judged"
    if low <= _NO_DIFFERENCE and high >= -_NO_DIFFERENCE:
        return "not clearly different"
    return "better" if (high < 0) == (row["name"] in LOWER_IS_BETTER) else "worse"


def _worse_and_better(rows: list[dict[str, Any]]) -> str:
    """Word the differences, as in "worse in AUROC, and better in NLL, accuracy"."""
    labels: dict[str, list[str]] = {"worse": [], "better": []}
    for row in rows:
        if row["verdict"] in labels:
            is_plain_word = row["name"] in ("accuracy", "net_benefit")
            labels[row["verdict"]].append(row["label"].lower() if is_plain_word else row["label"])
    return ", and ".join(f"{verdict} in {', '.join(names)}" for verdict, names in labels.items() if names)


def _headline(rows: list[dict[str, Any]]) -> str:
    if all(row["verdict"] == "not judged" for row in rows):
        return "There are too few cases to compare the two models."

    clear = _worse_and_better([row for row in rows if row["is_clear"]])
    unclear = _worse_and_better([row for row in rows if not row["is_clear"]])
    text = f"The new model is {clear}." if clear else _NO_CLEAR_DIFFERENCE
    return f"{text} It looks {unclear}, but among {len(rows)} figures that could be chance." if unclear else text
