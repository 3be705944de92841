"""Did a model keep its promises in use? A log is replayed through a monitor, with the series that its page draws."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from calib_jax._core.audit import Rate, Units, patients_are_needed, rate_among, rate_of
from calib_jax._core.checks import check_range
from calib_jax._core.padding import padded
from calib_jax._core.progress import progress_bar
from calib_jax._core.words import option, percent
from calib_jax.monitoring.monitor import CALIBRATION, MOST_UNLABELLED, Monitor, meaning_of
from calib_jax.predictions._evaluate.result import (
    Evaluation,
    Origin,
    about_the_model,
    as_json,
    knows_the_patients,
    positive_of,
    rules_in_words,
)
from calib_jax.predictions._gate import sampling_of, strata_for
from calib_jax.predictions._job.calibrated import Calibrated
from calib_jax.predictions._job.cases import Cases
from calib_jax.predictions._job.gate import faults_of, labels_missing_by_score, rows_are_copies
from calib_jax.predictions._job.site import drift_of, pattern_test
from calib_jax.predictions._types import Predictions, check_read_for, dates_in, place, required_labels, with_floor_of

_POINTS, _PERIODS = 200, 24  # of the evidence, and of the rates
_FEWEST_A_PERIOD, _MOST_AT_ONCE = 100, 4096  # rows
_LEEWAY = 0.02  # by which labels must be missing more often than in the older half, for cases to count as waiting
_MOST_WAITING = 0.5  # of the log
_MOST_WAITING_UNSAID = 0.2  # without a stated delay, where labels are missing by score and may never come
_MOST_STRAY, _STRAY_GAP = 0.01, 10  # of the rows, and times the longest gap between the others' dates
_DAY = np.timedelta64(1, "D")


class _Log(NamedTuple):
    """`cases` are in the order of time, with the label -1 where there is none. Their `rows` index the arrays."""

    cases: Cases
    dates: np.ndarray
    calibrated: np.ndarray  # before any adaptation
    log_probs: np.ndarray

    @property
    def rows(self) -> np.ndarray:
        return np.asarray(self.cases.rows)

    def take(self, rows: np.ndarray) -> "_Log":
        return self._replace(cases=self.cases.take(rows))

    def day(self, position: int) -> str:
        """The date of a case, with the time of day if it has one."""
        moment = self.dates[self.rows[position]]
        is_midnight = moment == moment.astype("datetime64[D]")
        return str(np.datetime_as_string(moment, "D" if is_midnight else "s")).replace("T", " ")


class _Labels(NamedTuple):
    """What is known of a log's labels. The masks are [N]."""

    known: np.ndarray
    is_due: np.ndarray  # the case is old enough to have one
    unsampled: np.ndarray  # it was not chosen for one, and the weights of others stand for it
    typical: np.ndarray  # it has one, and nothing suggests that this is because of its outcome
    doubts: list[str]  # why the missing ones could hide a fault


@dataclasses.dataclass(frozen=True)
class Alarm:
    check: str
    meaning: str
    at: int  # cases or patients
    date: str


class _Replay(NamedTuple):
    monitor: Monitor  # after the last case
    alarms: list[Alarm]  # the earliest first
    evidence: dict[str, Any]  # "dates", and a series for each of the "checks"


def monitor(
    predictions: Predictions,
    model: Calibrated,
    *,
    date: str,
    group: str | None = None,
    weight_column: str | None = None,
    label_delay: float | None = None,
    confidence: float = 0.95,
    seed: int = 0,
) -> Evaluation:
    """Replay a log of cases through a `Monitor`, in the order of their dates.

    A case without a label counts with whichever label suits the model best. So an alarm holds whatever the missing
    labels are, and where they could hide a fault, the result says that it could not check.

    Args:
        predictions: from `read(..., model=model, allow_unlabelled=True)`.
        model: a `Model`, or a `Pipeline` without views.
        date: the column that says when each case was seen, as in 2026-01-31 or 2026-01-31 14:30.
        group: the column that names each row's patient, whose cases then count together, at their first date. The
            default is the one that the model was fitted with, or else an id that repeats.
        weight_column: the column that holds one over each case's chance of having been labelled, if only a sample is.
            The default is the one that the model was fitted with, if these rows have it.
        label_delay: the days within which labels arrive. Cases that close to the log's last date may lack theirs.
            By default that goes for the last stretch of the log in which labels are missing more often than before.
        confidence: the probability of never raising a false alarm.
        seed: fixes the order of cases with one date.

    Returns:
        An `Evaluation` to print, whose `.summary` is what `calib-jax monitor --json` prints. There, "alarm" says
        whether one was raised, and "checked" whether the log could have shown a fault.

    Examples:
        >>> old = cj.predictions.from_arrays([[0.5, -0.5]] * 40, [0, 0, 0, 1] * 10)
        >>> model, _ = cj.predictions.fit(old, method="none")
        >>> days = np.datetime64("2026-01-01") + np.arange(100)
        >>> log = cj.predictions.from_arrays([[0.5, -0.5]] * 100, [1] * 100, columns={"day": days})
        >>> cj.predictions.monitor(log, model, date="day").summary["alarm"]
        True
    """
    return replay_of(**locals())


def replay_of(
    predictions: Predictions,
    model: Calibrated,
    *,
    date: str,
    group: str | None = None,
    weight_column: str | None = None,
    label_delay: float | None = None,
    confidence: float = 0.95,
    seed: int = 0,
    calibration: bool = True,
    series: bool = True,
) -> Evaluation:
    """`monitor`, which can leave out the checks of `calibration` or the page's `series`, for one of many tables."""
    if label_delay is not None:
        check_range("label_delay", label_delay, 0, 1e5)
    check_read_for(model, predictions)
    predictions = with_floor_of(model, predictions)
    log = _log_of(predictions, model, date, group, weight_column, seed)
    cases, stray = log.cases, _stray_date(log, predictions, date, label_delay)
    labels, has_patients = _labels_of(log, label_delay), knows_the_patients(model, predictions, cases)
    doubts = _faults(log.take(labels.known), model, predictions) if labels.known.any() else []
    blind = labels.doubts + _unchecked_drift(model, log, labels)
    dropped = sum(predictions.left_out.values())
    if dropped > MOST_UNLABELLED * (dropped + len(cases.labels)):
        doubts.append(f"{dropped:,} rows were left out in reading, so a fault there goes unseen. Complete them.")
    if not has_patients and any(each._is_per_patient and each._is_certified for each in model._promising):
        doubts.append(f"A promise is not watched. {patients_are_needed()}")

    positive = predictions.positive or positive_of(model) or (1,) * (len(predictions.class_names) == 2)
    decisions = [each for each in model._promising if has_patients or not each._is_per_patient]
    start = Monitor._of(decisions, model.class_names, confidence, positive, CALIBRATION if calibration else {})
    replay = _replayed(start, log, ~labels.unsampled, _POINTS if series else 1)
    if not replay.alarms and (~labels.known & ~labels.unsampled).any():
        blind += map(_could_be_hidden, _replayed(start, log, labels.typical, 1).alarms[:1])
    doubts += [" ".join([*blind, _ways_on()])] if blind else []
    rates = _rates_over_time(start, log, labels.known if replay.alarms else labels.typical, positive) if series else []
    drift = _drift_over_time(model, log) if series else []

    origin = Origin.of(predictions, cases, doubts)
    origin = dataclasses.replace(origin, cautions=origin.cautions + stray)
    lines = [_headline(replay, log, origin), *(f"Also, from {x.date}: {x.meaning}." for x in replay.alarms[1:6])]
    lines += [*doubts, *origin.cautions, *_details(log, labels, origin, drift, confidence)]
    due = int(labels.is_due.sum())
    summary = as_json(origin) | about_the_model(model)
    summary |= {
        "alarm": bool(replay.alarms),
        "checked": bool(replay.alarms) or not doubts,
        "headline": lines[0],
        "alarms": as_json(replay.alarms),
        "evidence": replay.evidence,
        "watched": int(labels.known[:due].sum()),
        "never_labelled": int(np.sum(~labels.known[:due])),
        "waiting": origin.rows - due,
        "waiting_from": log.day(due) if due < origin.rows else None,
        "confidence": confidence,
        "rates": rates,
        "drift": drift,
    }
    return Evaluation(
        summary,
        {"after": log.log_probs},
        required_labels(predictions),
        replay.monitor,
        _verb="monitor",
        _text="\n".join(lines),
        _findings=lines,
        _notes=predictions.notes,
        _rules=rules_in_words(model),
    )


def _log_of(
    predictions: Predictions, model: Calibrated, date: str, group: str | None, weight_column: str | None, seed: int
) -> _Log:
    labels, dates = required_labels(predictions), dates_in(predictions, date)
    drawn = sampling_of(predictions, model, group, weight_column)
    weights = drawn.weights
    if weights is not None:  # a case that was not chosen often has the weight 0, and must still show who was
        weights = np.where((labels < 0) & (weights == 0), weights[weights > 0].min(), weights)
    cases = Cases.of(predictions.logits, np.maximum(labels, 0), drawn.groups, weights, strata_for(model, predictions))
    about = {"group_column": drawn.group_column, "weight_column": drawn.weight_column, "notes": drawn.notes}
    cases = dataclasses.replace(cases, labels=labels[cases.rows], looks=predictions._looks, **about)  # type: ignore[arg-type]
    calibrated, log_probs = model._outputs(predictions.logits)
    # Cases of one date go in a random order, which owes nothing to the file's: that may be sorted by outcome.
    order = np.lexsort([x[cases.rows] for x in (labels, log_probs[:, 0], log_probs[:, -1], dates)])
    order = order[np.lexsort((np.random.default_rng(seed).random(len(order)), dates[cases.rows][order]))]
    return _Log(cases.take(order), dates, calibrated, log_probs)


def _stray_date(log: _Log, predictions: Predictions, column: str, delay: float | None) -> list[str]:
    """Name a date that lies far beyond the others. It stops a `delay`, which is counted back from the last one."""
    gaps = np.diff(log.dates[log.rows]) / _DAY
    first = max(len(gaps) - math.ceil(_MOST_STRAY * len(gaps)), 1)
    beyond = np.flatnonzero(gaps[first:] > max(_STRAY_GAP * gaps[:first].max(initial=0), delay or 0, 31))
    if not len(beyond):
        return []
    position = first + int(beyond[0]) + 1
    text = (
        f"{place(predictions, column, int(log.rows[position]))} holds {log.day(position)}, which lies "
        f"{gaps[position - 1]:,.0f} days after the cases before it."
    )
    if delay is not None:
        raise ValueError(
            f"{text} Counted back from there, all other labels would be overdue. Correct the date, or if it is right, "
            f"leave out {option('label_delay')}."
        )
    return [f"{text} If that is a mistake, correct it."]


def _count_due(log: _Log, delay: float | None) -> int:
    """How many of the first cases are old enough to have their labels.

    Without a `delay` in days, the others are the last stretch in which labels are missing more often than before.
    """
    dates, missing = log.dates[log.rows], log.cases.labels < 0
    if delay is not None:
        return int(np.searchsorted(dates, dates[-1] - np.timedelta64(round(86400 * delay), "s"), "right"))
    oldest_half, oldest_tenth = missing[: math.ceil(len(missing) / 2)], missing[: math.ceil(len(missing) / 10)]
    usual = min(oldest_half.mean(), 2 * oldest_tenth.mean())
    tolerated = min(usual + (_LEEWAY + 0.5 * min(usual, 1 - usual)), 0.999)
    surplus_from_here_on = np.cumsum((missing - tolerated)[::-1])[::-1]
    if surplus_from_here_on.max() <= 0:
        return len(missing)
    return int(np.searchsorted(dates, dates[surplus_from_here_on.argmax()]))


def _faults(log: _Log, model: Calibrated, predictions: Predictions) -> list[str]:
    """Those of the labelled cases that can hide a fault. Copies, and dropped rows, can feign one, and so they stop."""
    labelled = dataclasses.replace(log.cases, unlabelled=predictions.unlabelled_logits)
    if copies := rows_are_copies(labelled):
        raise ValueError(copies)
    if labels_missing_by_score(labelled):
        raise ValueError(
            "The rows that were dropped for their label score differently from the others, which could raise a false "
            "alarm. Keep them: read the log with allow_unlabelled=True."
        )
    return faults_of(log.cases, model.fitted_on, log.calibrated[log.rows])


def _selection_among(cases: Cases, rows: np.ndarray) -> str | None:
    """The gate's doubt, if the labelled ones among these rows cannot stand for the others."""
    known, unknown = rows & (cases.labels >= 0), rows & (cases.labels < 0)
    if not known.any() or not unknown.any():
        return None
    return labels_missing_by_score(dataclasses.replace(cases.take(known), unlabelled=cases.logits[..., unknown, :]))


def _labels_of(log: _Log, delay: float | None) -> _Labels:
    cases = log.cases
    known, is_due = cases.labels >= 0, np.arange(len(cases.labels)) < _count_due(log, delay)
    selection = _selection_among(cases, is_due)
    unsampled = ~known & is_due & (cases.weight_column is not None and selection is None)
    # The labels that arrive first are seldom typical, so those of recent cases may not speak for the others.
    recent_are_typical = delay is None and _selection_among(cases, ~is_due) is None
    waiting, lacking = np.mean(~is_due), (~known & ~unsampled)[is_due | (delay is None)]
    most_waiting = _MOST_WAITING if recent_are_typical or delay is not None else _MOST_WAITING_UNSAID
    too_few = None
    if not known.any():
        too_few = "No case has a label yet, so nothing could be checked."
    elif delay is not None and waiting > most_waiting:
        too_few = (
            f"{waiting:.0%} of the log is too recent to have its labels, so a fault there could go unseen. "
            f"If labels do not take that long, give a shorter {option('label_delay')}."
        )
    elif lacking.mean() > MOST_UNLABELLED or waiting > most_waiting:
        too_few = f"{lacking.sum():,} of {len(lacking):,} cases lack a label, so a fault could go unseen."
    doubts = [doubt for doubt in (too_few, selection) if doubt]
    return _Labels(known, is_due, unsampled, known & (is_due | recent_are_typical), doubts)


def _could_be_hidden(alarm: Alarm) -> str:
    return (
        f"The labelled cases alone would raise an alarm on {alarm.date}: {alarm.meaning}. The missing labels could "
        f"explain that, or confirm it."
    )


def _ways_on() -> str:
    return (
        "Add the missing labels. If they are only late, give the days that they take with "
        f"{option('label_delay')}. If just a sample is labelled, pass {option('weight_column')} with a column that "
        "holds one over each case's chance of that."
    )


def _unchecked_drift(model: Calibrated, log: _Log, labels: _Labels) -> list[str]:
    """Recent cases may lack their labels only while their scores give no cause for concern."""
    recent = ~labels.is_due
    if not recent.any() or np.mean(~labels.known[recent]) <= MOST_UNLABELLED or log.cases.is_weighted:
        return []
    cases = log.cases.take(recent)
    drift = drift_of(model, log.calibrated[cases.rows], log.log_probs[cases.rows], cases.codes, looks=cases.looks)
    signs = ", and ".join(drift.signs)
    return [f"The recent cases have drifted, and too few have a label to check them: {signs}."] * drift.stops


def _replayed(monitor: Monitor, log: _Log, rows: np.ndarray, points: int) -> _Replay:
    """Show it these rows, each patient's at their first date, and note the evidence up to so many times."""
    _, first_row, patient = np.unique(log.cases.codes[rows], return_index=True, return_inverse=True)
    cases = log.cases.take(np.flatnonzero(rows)[np.argsort(first_row[patient], kind="stable")])
    starts, count, seen, evidence = np.flatnonzero(rows)[np.sort(first_row)], len(cases.labels), [], []
    size = min(2 ** math.ceil(math.log2(max(count / points, 1))), _MOST_AT_ONCE)  # few sizes, so few compilations
    shares = (cases.weights / log.cases.weights.max()).astype(np.float32)
    columns = log.log_probs[cases.rows], cases.labels, cases.codes, shares
    with progress_bar("Replaying", math.ceil(count / size)) as bar:
        for start in range(0, count, size):
            log_probs, labels, codes, weights = (padded(x[start : start + size], range(1), size) for x in columns)
            strata = None if cases.strata is None else np.resize(cases.strata[start : start + size], size)
            strata = strata if any(each._strata for each in monitor.decisions) else None
            monitor = monitor._after(log_probs, labels, codes, weights > 0, strata, labels >= 0, weights, {})
            monitor = monitor._closed() if start + size >= count else monitor
            seen.append(max(int(monitor.seen), 1))
            evidence.append(np.asarray(monitor.evidence))
            bar.update()
    times = np.asarray(monitor.state["raised_at"]).tolist()
    raised = sorted((pair for pair in zip(times, monitor.checks, strict=True) if pair[0]), key=lambda pair: pair[0])
    alarms = [Alarm(check, meaning_of(check), time, log.day(starts[time - 1])) for time, check in raised]
    by_check = np.array(evidence, float).reshape(len(seen), len(monitor.checks)).T.tolist()
    dates = [log.day(starts[n - 1]) for n in seen]
    return _Replay(monitor, alarms, {"dates": dates, "checks": dict(zip(monitor.checks, by_check, strict=True))})


def _rates_over_time(monitor: Monitor, log: _Log, rows: np.ndarray, positive: tuple[int, ...]) -> list[dict[str, Any]]:
    """For each period of these labelled rows: each promise's misses, and what happened beside what was predicted."""
    if not rows.any():
        return []
    log = log.take(rows)
    cases, log_probs = log.cases, log.log_probs[log.rows]
    probs, promises = np.exp(log_probs), []
    for each in monitor.decisions:
        counted, missed = map(
            np.asarray, each._checked_misses(log_probs, cases.labels, **each._with_strata(cases.strata))
        )
        promises += [(x, counted[:, i], missed[:, i], each) for i, x in enumerate(each.promises(each._named(())))]
    shares = {"right predictions": (probs.argmax(axis=1) == cases.labels, probs.max(axis=1))}
    if positive:
        shares = {"positive cases": (np.isin(cases.labels, positive), probs[:, list(positive)].sum(axis=1))} | shares
    found = []
    for rows in _periods(len(probs)):
        codes, weights = np.unique(cases.codes[rows], return_inverse=True)[1], cases.weights[rows]
        rates: dict[str, tuple[Rate, float]] = {}
        for name, (promise, counted, missed, decision) in zip(monitor.checks, promises, strict=False):
            rate = rate_of(promise, counted[rows], missed[rows], Units(codes, weights, decision._is_per_patient))
            rates[name] = rate, promise.allowed + promise.slack
        for name, (hit, predicted) in shares.items():
            rate = rate_among(np.ones(len(rows), bool), hit[rows], codes, weights)
            rates[name] = rate, float(np.average(predicted[rows], weights=weights))
        figures = {
            name: {"observed": rate.estimate, "interval": [*rate.interval(0.95)], "expected": expected}
            for name, (rate, expected) in rates.items()
            if not np.isnan(rate.estimate)
        }
        found.append({"date": log.day(rows[-1]), "rows": len(rows), "rates": figures})
    return found


def _drift_over_time(model: Calibrated, log: _Log) -> list[dict[str, Any]]:
    """The shift test on each period's predictions. A weighted sample is its labelled cases, and any other is all."""
    if log.cases.is_weighted and (log.cases.labels >= 0).any():
        log = log.take(log.cases.labels >= 0)
    cases, found = log.cases, []
    for rows in _periods(len(cases.labels)):
        units = len(np.unique(cases.codes[rows]))
        test = pattern_test(model, log.calibrated[log.rows[rows]], cases.weights[rows], units)
        if test is not None and np.isfinite(test.limit):
            found.append({"date": log.day(rows[-1]), "rows": len(rows)} | test._asdict())
    return found


def _periods(count: int) -> list[np.ndarray]:
    return np.array_split(np.arange(count), np.clip(count // _FEWEST_A_PERIOD, 1, _PERIODS))


def _headline(replay: _Replay, log: _Log, origin: Origin) -> str:
    unit = origin.unit if origin.group else "case"
    if replay.alarms:
        return f"Alarm on {replay.alarms[0].date}, after {replay.alarms[0].at:,} {unit}s: {replay.alarms[0].meaning}."
    if origin.doubts:
        return "Could not check: this log cannot show whether the model still holds."
    return (
        f"No alarm in {int(replay.monitor.seen):,} {unit}s, from {log.day(0)} to {log.day(-1)}. "
        "That is no proof that all is well."
    )


def _details(log: _Log, labels: _Labels, origin: Origin, drift: list[dict[str, Any]], confidence: float) -> list[str]:
    patients = f", of {origin.units:,} {origin.unit}s ({origin.group})" if origin.group else ""
    weighted = f", weighted by {origin.weight_column}" if origin.weight_column else ""
    lines = [f"The log has {origin.rows:,} cases{patients}{weighted}."]
    if (~labels.known & ~labels.is_due).any():
        lines.append(
            f"Labels are still arriving for the {np.sum(~labels.is_due):,} cases from {log.day(labels.is_due.sum())} "
            "on. Each missing one counts in the model's favour, so a fault there may show only later."
        )
    if overdue := np.sum(~labels.known & labels.is_due):
        fate = "The others' weights stand for them." if labels.unsampled.any() else "Each counts in the model's favour."
        lines.append(f"{overdue:,} older cases have no label. {fate}")
    shifted = [period for period in drift if period["shifted"]]
    if shifted:
        lines.append(
            f"Without labels: the pattern of the predictions differs from that of the cases that the model was "
            f"fitted on in {len(shifted)} of {len(drift)} periods, first in the one up to "
            f"{shifted[0]['date']}. Up to one in twenty does by chance, and that alone raises no alarm."
        )
    level = percent(round(1 - confidence, 12))
    return [*lines, f"However often this is run, the chance of ever raising a false alarm is at most {level}."]
