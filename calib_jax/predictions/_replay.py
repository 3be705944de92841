"""Replaying a log through a monitor, with the series that its page draws."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from calib_jax._core.audit import rate_among
from calib_jax._core.padding import padded
from calib_jax._core.progress import progress_bar
from calib_jax._core.words import percent
from calib_jax.monitoring.monitor import Monitor, meaning_of
from calib_jax.predictions._job.calibrated import Calibrated
from calib_jax.predictions._job.site import pattern_test

_POINTS, _WINDOWS = 200, 24
_FEWEST_A_WINDOW = 100
_LEEWAY = 0.02  # by which labels must be missing more often than in the older half, for cases to count as waiting


class Log(NamedTuple):
    dates: np.ndarray
    calibrated: np.ndarray  # before any adaptation
    log_probs: np.ndarray
    labels: np.ndarray  # -1 where there is none
    codes: np.ndarray  # of the patients
    strata: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Log":
        return jax.tree.map(lambda column: column[rows], self)


@dataclasses.dataclass(frozen=True, eq=False)
class Replay:
    summary: dict[str, Any]

    def _details(self) -> list[str]:
        summary = self.summary
        patients = f", of {summary['units']:,} patients ({summary['group']})" if summary["group"] else ""
        lines = [f"The log has {summary['rows']:,} cases. It watched {summary['watched']:,} labelled ones{patients}."]
        if summary["waiting"]:
            lines.append(
                f"The {summary['waiting']:,} cases from {summary['waiting_from']} on are not watched yet, because "
                "their labels are still arriving, and the first to arrive are seldom typical."
            )
        if summary["never_labelled"]:
            lines.append(f"{summary['never_labelled']:,} older cases have no label, and were left out.")
        shifted = [window for window in summary["drift"] if window["shifted"]]
        if shifted:
            lines.append(
                f"Without labels: the pattern of the predictions differs from that of the cases that the model was "
                f"fitted on in {len(shifted)} of {len(summary['drift'])} periods, first in the one up to "
                f"{shifted[0]['date']}. Up to one in twenty does by chance, and that alone raises no alarm."
            )
        level = percent(round(1 - summary["confidence"], 12))
        return [*lines, f"However often this is run, the chance of ever raising a false alarm is at most {level}."]

    def __str__(self) -> str:
        summary = self.summary
        later = [f"Also, from {alarm['date']}: {alarm['meaning']}." for alarm in summary["alarms"][1:6]]
        return "\n".join([summary["headline"], *later, *summary["doubts"], *summary["cautions"], *self._details()])


def in_time_order(log: Log, seed: int) -> Log:
    """Cases of one date go in a random order, which owes nothing to the file's: that may be sorted by outcome."""
    log = log.take(np.lexsort((log.labels, log.log_probs[:, 0], log.log_probs[:, -1], log.dates)))
    return log.take(np.lexsort((np.random.default_rng(seed).random(len(log.dates)), log.dates)))


def count_complete(log: Log, delay: float | None) -> int:
    """How many of the first cases are old enough to have their labels.

    Without a `delay` in days, the others are the last stretch in which labels are missing more often than before.
    """
    if delay is not None:
        return int(np.searchsorted(log.dates, log.dates[-1] - np.timedelta64(round(86400 * delay), "s"), "right"))
    missing = log.labels < 0
    oldest_half, oldest_tenth = missing[: math.ceil(len(missing) / 2)], missing[: math.ceil(len(missing) / 10)]
    usual = min(oldest_half.mean(), 2 * oldest_tenth.mean())
    tolerated = min(usual + (_LEEWAY + 0.5 * min(usual, 1 - usual)), 0.999)
    surplus_from_here_on = np.cumsum((missing - tolerated)[::-1])[::-1]
    if surplus_from_here_on.max() <= 0:
        return len(missing)
    return int(np.searchsorted(log.dates, log.dates[surplus_from_here_on.argmax()]))


def replayed(monitor: Monitor, watched: Log, grouped: bool) -> tuple[Monitor, dict[str, Any]]:
    """The monitor after these labelled cases, and its alarms, evidence and rates as JSON values."""
    _, first_row, patient = np.unique(watched.codes, return_index=True, return_inverse=True)
    starts = watched.dates[np.sort(first_row)]
    watched = watched.take(np.argsort(first_row[patient], kind="stable"))  # each patient at their first date
    rows, seen, evidence = len(watched.labels), [], []
    size = max(math.ceil(rows / _POINTS), 1)
    with progress_bar("Replaying", math.ceil(rows / size)) as bar:
        for start in range(0, rows, size):
            monitor = _after_batch(monitor, watched.take(np.arange(start, min(start + size, rows))), size)
            if start + size >= rows:
                monitor = monitor._closed()
            seen.append(max(int(monitor.seen), 1))
            evidence.append(np.asarray(monitor.evidence))
            bar.update()
    times, unit = np.asarray(monitor.state["raised_at"]), "patient" if grouped else "case"
    alarms = [
        {"check": monitor.checks[i], "meaning": meaning_of(monitor.checks[i]), "at": int(times[i])}
        | {"date": day(starts[times[i] - 1])}
        for i in np.argsort(times, kind="stable")
        if times[i]
    ]
    by_check = np.array(evidence, float).reshape(len(seen), len(monitor.checks)).T.tolist()
    return monitor, {
        "alarm": bool(alarms),
        "headline": _headline(alarms, len(starts), unit, watched),
        "alarms": alarms,
        "units": len(starts),
        "evidence": {
            "dates": [day(starts[n - 1]) for n in seen],
            "checks": dict(zip(monitor.checks, by_check, strict=False)),
        },
    }


def _after_batch(monitor: Monitor, batch: Log, size: int) -> Monitor:
    """Every batch is padded to `size` rows, so that they share a compilation."""
    columns = batch.log_probs, batch.labels, batch.codes, np.ones(len(batch.labels), np.float32)
    log_probs, labels, codes, used = (padded(column, range(1), size) for column in columns)
    strata = None if batch.strata is None else np.resize(batch.strata, size)
    return monitor.update(log_probs, labels, groups=codes, weights=used, strata=strata)


def _headline(alarms: list[dict[str, Any]], units: int, unit: str, watched: Log) -> str:
    if alarms:
        return f"Alarm on {alarms[0]['date']}, after {alarms[0]['at']:,} labelled {unit}s: {alarms[0]['meaning']}."
    if not units:
        return "No case is labelled and complete yet, so nothing could be checked."
    return (
        f"No alarm in {units:,} labelled {unit}s, from {day(watched.dates.min())} to {day(watched.dates.max())}. "
        "That is no proof that all is well."
    )


def rates_over_time(monitor: Monitor, watched: Log, positive: tuple[int, ...]) -> list[dict[str, Any]]:
    """For each period, shares of its cases: each promise's misses, and what happened beside what was predicted."""
    if not len(watched.labels):
        return []
    probs, everyone = np.exp(watched.log_probs), np.ones(len(watched.labels), bool)
    misses = [
        decision._checked_misses(watched.log_probs, watched.labels, **decision._with_strata(watched.strata))
        for decision in monitor.decisions
    ]
    columns = [
        pair for counted, missed in misses for pair in zip(np.asarray(counted).T, np.asarray(missed).T, strict=True)
    ]
    named = {
        name: (*pair, np.full(len(probs), allowed))
        for name, pair, allowed in zip(monitor.checks, columns, np.asarray(monitor.rules["allowed"]), strict=False)
    }
    if positive:
        named["positive cases"] = everyone, np.isin(watched.labels, positive), probs[:, list(positive)].sum(axis=1)
    named["right predictions"] = everyone, probs.argmax(axis=1) == watched.labels, probs.max(axis=1)
    found = []
    for rows in _periods(len(probs)):
        period: dict[str, Any] = {"date": day(watched.dates[rows[-1]]), "rows": len(rows), "rates": {}}
        for name, (counted, hit, expected) in named.items():
            if counted[rows].any():
                rate = rate_among(counted[rows], hit[rows], watched.codes[rows], np.ones(len(rows)))
                figures = {"observed": rate.estimate, "interval": [*rate.interval(0.95)]}
                period["rates"][name] = figures | {"expected": float(expected[rows].mean())}
        found.append(period)
    return found


def drift_over_time(model: Calibrated, log: Log) -> list[dict[str, Any]]:
    """The shift test on each period's predictions, labelled or not."""
    found = []
    for rows in _periods(len(log.dates)):
        test = pattern_test(model, log.calibrated[rows], np.ones(len(rows)), len(np.unique(log.codes[rows])))
        if test is not None and np.isfinite(test.limit):
            found.append({"date": day(log.dates[rows[-1]]), "rows": len(rows)} | test._asdict())
    return found


def _periods(count: int) -> list[np.ndarray]:
    return np.array_split(np.arange(count), np.clip(count // _FEWEST_A_WINDOW, 1, _WINDOWS))


def day(moment: np.datetime64) -> str:
    """Write a date, with the time of day if it has one."""
    is_midnight = moment == moment.astype("datetime64[D]")
    return str(np.datetime_as_string(moment, "D" if is_midnight else "s")).replace("T", " ")
