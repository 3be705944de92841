"""Is the new model better than the old one? Each difference has an interval from resampling the cases for both."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy.special import log_softmax, ndtri

from calib_jax._core.tables import find_name, find_names, listed
from calib_jax._core.weights import FEWEST_UNITS
from calib_jax._core.words import any_of, in_columns, option, percent
from calib_jax.predictions._evaluate.entry import checked_thresholds, pooled_logits
from calib_jax.predictions._evaluate.resampling import CONFIDENCE, MANY_UNITS, Estimate, Sample, plain
from calib_jax.predictions._evaluate.result import Evaluation, Origin, as_json
from calib_jax.predictions._evaluate.risks import (
    DECISION_THRESHOLDS,
    Tally,
    counter,
    exact_tally,
    net_benefit_of_all,
    odds_of,
)
from calib_jax.predictions._evaluate.top_class import RowScores
from calib_jax.predictions._gate import cases_of
from calib_jax.predictions._job.gate import check_for_figures, faults_of
from calib_jax.predictions._types import (
    Predictions,
    classes_named,
    matching_rows,
    place,
)

LABELS = {"auroc": "AUROC", "nll": "NLL", "brier": "Brier", "accuracy": "Accuracy"}
LOWER_IS_BETTER = ("nll", "brier")
_MOST_COPIED = 10  # of the cases, at either end
_NO_DIFFERENCE = 1e-7  # of rounding
_NO_CLEAR_DIFFERENCE = "These cases show no clear difference between the two models, which does not make them equal."


@dataclasses.dataclass(frozen=True)
class Difference:
    name: str
    label: str
    old: float | None
    new: float | None
    difference: float | None
    interval: tuple[float | None, ...]
    verdict: str
    is_clear: bool  # even among all the figures
    threshold: float | None  # these two are for a net benefit
    treat_all: float | None


def compare(
    old: Predictions,
    new: Predictions,
    *,
    id_column: str | None = None,
    group: str | None = None,
    weight_column: str | None = None,
    positive: str | Sequence[str] | None = None,
    thresholds: Sequence[float] | None = None,
    seed: int = 0,
) -> Evaluation:
    """The new model's AUROC, NLL, Brier, accuracy and net benefit minus the old one's, with paired 95% intervals.

    Args:
        old: one model's predictions, from `read` or `from_arrays`.
        new: another's for the same cases, in any order. One of the two must have labels.
        id_column: names each case in both. The default is a column named like an id. Two sets of arrays that have
            none are taken to be in one order.
        group: the column that names each row's patient, to resample whole patients. The default is an id that
            repeats.
        weight_column: the column that holds one over each case's chance of having been labelled.
        positive: the class whose risk AUROC, Brier and net benefit are about. Of two classes, it is the second.
        thresholds: the risks at or above which a case would be treated. The default is 5%, 10%, 20% and 50%.
        seed: fixes the resamples.

    Returns:
        An `Evaluation` to print, whose `.summary` is what `calib-jax compare --json` prints.

    Examples:
        >>> old, new = (cj.predictions.from_arrays([[z, -z]] * 400, [0, 0, 0, 1] * 100) for z in (2.0, 0.5))
        >>> cj.predictions.compare(old, new).summary["headline"]
        'The new model is better in NLL, Brier, ...'
    """
    if old.top_only or new.top_only:
        raise ValueError("A comparison needs every class's score, and a file has the predicted class's only.")
    rows, classes = _row_order(old, new, id_column), _class_order(old, new)
    both = _with_labels_and_columns(old, new, rows, classes)
    cases = cases_of(both, group=group, weight_column=weight_column)
    check_for_figures(cases)
    logits = {"old": pooled_logits(old)[cases.rows], "new": pooled_logits(new)[rows][:, classes][cases.rows]}
    faults = faults_of(cases) or faults_of(dataclasses.replace(cases, logits=logits["new"], unlabelled=None))
    origin = Origin.of(both, cases, faults)
    protected = classes_named(old, positive) or old.positive or (1,) * (len(classes) == 2)
    sample, cutoffs = Sample.of(cases.codes, cases.weights, seed), checked_thresholds(thresholds, protected)
    differences = _differences(logits, cases.labels, sample, protected, cutoffs)
    if faults:
        differences = [dataclasses.replace(each, verdict="not judged", is_clear=False) for each in differences]
    named = [old.class_names[c] for c in protected]
    headline, table, method = _headline(differences, origin), _table(differences), _method(origin, named)
    summary = as_json(origin) | {"headline": headline, "figures": as_json(differences), "positive": named}
    return Evaluation(
        summary | {"files": [str(old._origin), str(new._origin)] if old.paths and new.paths else []},
        logits,
        cases.labels,
        _verb="compare",
        _text="\n".join([headline, *origin.doubts, *origin.cautions, "", in_columns(table), "", method]),
        _table=table,
        _findings=[headline, method],
        _notes=(*(f"Old: {note}" for note in old.notes), *(f"New: {note}" for note in new.notes)),
        _curves=_decision_curves(logits, cases.labels, sample, protected) if protected else {},
    )


def _with_labels_and_columns(old: Predictions, new: Predictions, rows: np.ndarray, classes: list[int]) -> Predictions:
    """Add to the old predictions any labels and columns that only the new ones have."""
    labels = old.labels if new.labels is None else np.append(np.argsort(classes), -1)[new.labels[rows]]  # -1 stays
    if labels is not None and old.labels is not None:
        labels = np.where(labels < 0, old.labels, labels)
    if labels is not None and old.labels is not None and (differ := (labels != old.labels) & (old.labels >= 0)).any():
        row = int(differ.argmax())
        raise ValueError(
            f"{place(new, 'label', int(rows[row]))} says {old.class_names[labels[row]]!r}, but the same case is "
            f"{old.class_names[old.labels[row]]!r} in {old._origin}. Correct the labels, or the ids."
        )
    columns = {name: cells[rows] for name, cells in new.columns.items() if find_name(name, list(old.columns)) is None}
    return dataclasses.replace(old, labels=labels, columns=old.columns | columns)


def _class_order(old: Predictions, new: Predictions) -> list[int]:
    order = find_names(old.class_names, new.class_names)
    if not len(set(order)) == len(old.class_names) == len(new.class_names):
        raise ValueError(
            f"{old._origin} has the classes {listed(old.class_names)}, but {new._origin} has "
            f"{listed(new.class_names)}. Name them with {option('classes')}."
        )
    return order


def _row_order(old: Predictions, new: Predictions, id_column: str | None) -> np.ndarray:
    """For each of the old model's rows, its position among the new one's."""
    rows, counts = matching_rows(old, new, id_column), [each.logits.shape[-2] for each in (old, new)]
    if rows is not None:
        return rows
    if counts[0] != counts[1] or any(each.paths and each.score_columns for each in (old, new)):
        raise ValueError(
            f"{old._origin} has {counts[0]:,} rows and {new._origin} has {counts[1]:,}, and no column that names "
            f"each case in both. Add one, and name it with {option('id_column')}."
        )
    return np.arange(counts[0])


def _differences(
    logits: dict[str, np.ndarray], labels: np.ndarray, sample: Sample, positive: tuple[int, ...], thresholds: np.ndarray
) -> list[Difference]:
    measure_old, measure_new = (_measure(x, labels, positive, thresholds) for x in logits.values())
    old, new = measure_old(sample.weights), measure_new(sample.weights)
    with np.errstate(invalid="ignore"):  # two infinite NLLs have no difference
        samples, _ = sample.resampled(lambda weights: measure_new(weights) - measure_old(weights))
        changes = new - old
        fewest, moves = sample.fewest(np.isin(labels, positive) if positive else labels), [None] * len(old)
        if sample.is_weighted or fewest < MANY_UNITS:
            moves = list(
                np.transpose(
                    [measure_new(x) - measure_old(x) - changes for x in _with_one_more(logits, labels, sample)]
                )
            )
    figures = [(name, None) for name in LABELS if positive or name != "auroc"]
    figures += [("net_benefit", level) for level in thresholds.tolist() if positive]
    prevalence, found = sample.share(np.isin(labels, positive)).estimate, []
    # The headline picks from all the figures, so it needs a difference that chance seldom gives in any of them.
    reach = ndtri((1 - CONFIDENCE) / (2 * len(figures))) / ndtri((1 - CONFIDENCE) / 2)
    for i, (name, level) in enumerate(figures):
        lacks_cases = name == "auroc" and fewest < FEWEST_UNITS
        change = sample.estimate(changes[i], None if samples is None or lacks_cases else samples[:, i], moves[i])
        verdict = _verdict(name, change)
        nearest = min(abs(end or 0) for end in change[1:])
        is_clear = verdict in ("better", "worse") and bool(abs(changes[i]) > reach * (abs(changes[i]) - nearest))
        label = LABELS[name] if level is None else f"Net benefit at {percent(level)}"
        of_all = None if level is None else net_benefit_of_all(prevalence, level)
        values = plain(old[i]), plain(new[i]), change.value, change[1:]
        found.append(Difference(name, label, *values, verdict, is_clear, level, of_all))
    return found


def _with_one_more(logits: dict[str, np.ndarray], labels: np.ndarray, sample: Sample) -> Iterator[np.ndarray]:
    """Weights with one more copy of a case, for those on which the two models differ most."""
    old, new = (np.exp(log_softmax(x, axis=1)[np.arange(len(labels)), labels]) for x in logits.values())
    order = np.argsort((new - old) * sample.weights / np.bincount(labels, sample.weights)[labels])
    for row in np.unique([order[:_MOST_COPIED], order[-_MOST_COPIED:]]):
        yield sample.weights + sample.heaviest[row] * (np.arange(len(labels)) == row)


def _measure(
    logits: np.ndarray, labels: np.ndarray, positive: tuple[int, ...], thresholds: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """From row weights to the figures of LABELS and the net benefits. AUROC and those take a positive class."""
    scores = RowScores.of(logits, labels, 15, top_only=False)
    if positive:
        levels, level = np.unique(odds_of(logits, positive), return_inverse=True)
        count = counter(level, np.isin(labels, positive))

    def measure(weights: np.ndarray) -> np.ndarray:
        drawn = weights > 0
        nll, brier, accuracy = [
            np.average(x[drawn], weights=weights[drawn]) for x in (scores.nll, scores.brier, scores.correct)
        ]
        if not positive:
            return np.array([nll, brier, accuracy])
        tally = Tally(levels, *(x[None] for x in count(weights)))
        return np.concatenate([tally.auroc(), [nll], tally.brier(), [accuracy], tally.net_benefit(thresholds)[0]])

    return measure


def _decision_curves(
    logits: dict[str, np.ndarray], labels: np.ndarray, sample: Sample, positive: tuple[int, ...]
) -> dict[str, np.ndarray]:
    is_positive = np.isin(labels, positive)
    tallies = {side: exact_tally(odds_of(x, positive), is_positive, sample.weights) for side, x in logits.items()}
    curves = {side: tally.net_benefit(DECISION_THRESHOLDS)[0] for side, tally in tallies.items()}
    return curves | {"treat all": net_benefit_of_all(sample.share(is_positive).estimate, DECISION_THRESHOLDS)}


def _verdict(name: str, change: Estimate) -> str:
    _, low, high = change
    if low is None or high is None:
        return "not judged"
    if low <= _NO_DIFFERENCE and high >= -_NO_DIFFERENCE:
        return "not clearly different"
    return "better" if (high < 0) == (name in LOWER_IS_BETTER) else "worse"


def _worse_and_better(rows: list[Difference]) -> str:
    """Word the differences, as in "worse in AUROC, and better in NLL, accuracy"."""
    labels: dict[str, list[str]] = {"worse": [], "better": []}
    for row in rows:
        if row.verdict in labels:
            is_plain_word = row.name in ("accuracy", "net_benefit")
            labels[row.verdict].append(row.label.lower() if is_plain_word else row.label)
    return ", and ".join(f"{verdict} in {', '.join(names)}" for verdict, names in labels.items() if names)


def _headline(rows: list[Difference], origin: Origin) -> str:
    if origin.doubts:
        return "These cases cannot show which model is better."
    if all(row.verdict == "not judged" for row in rows):
        return "There are too few cases to compare the two models."
    clear = _worse_and_better([row for row in rows if row.is_clear])
    unclear = _worse_and_better([row for row in rows if not row.is_clear])
    text = f"The new model is {clear}." if clear else _NO_CLEAR_DIFFERENCE
    return f"{text} It looks {unclear}, but among {len(rows)} figures that could be chance." if unclear else text


def _table(rows: list[Difference]) -> list[list[str]]:
    table = [["Figure", "Old", "New", "New minus old", "95% interval", "Treat all", "The new model is"]]
    for row in rows:
        old, new, of_all = (f"{Estimate(x):.4f}" for x in (row.old, row.new, row.treat_all))
        change, low, high = (f"{Estimate(x):+.4f}" for x in (row.difference, *row.interval))
        table.append([row.label, old, new, change, f"{low} to {high}", of_all * (row.name not in LABELS), row.verdict])
    return table


def _method(origin: Origin, positive: list[str]) -> str:
    units = f"{origin.units:,} {origin.unit}s ({origin.group})" if origin.group else "cases"
    text = f"Both models were scored on the same {origin.rows:,} cases. Intervals resample the {units} for both."
    if positive:
        text += f" AUROC, Brier and net benefit are about the risk of {any_of(positive)}."
    else:
        text += f" Brier is summed over the classes. For AUROC and net benefit, name a class with {option('positive')}."
    text += " Lower is better for NLL and Brier."
    return f"{text} Each interval stands alone, and the headline allows for there being several."
