"""Whether labelled cases bear out a promise. docs/audits.md has the method.

The interval for a rate is exact for cases that count alike, and conservative for patients and for weights. Misses and
hits are two weighted sums. Each gets the gamma bounds of Fay and Feuer (1997), whose upper end allows for one more
case of the largest weight, seen or not. The bounds of their ratio follow from a beta distribution. With equal weights
they are those of Clopper and Pearson.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from calib_jax._core.solvers.binomial import least_trials
from calib_jax._core.words import either, percent, rounded_up


class _Sum(NamedTuple):
    total: float
    variance: float

    def plus_one(self, weight: float) -> "_Sum":
        return _Sum(self.total + weight, self.variance + weight**2)


class Rate(NamedTuple):
    misses: _Sum
    hits: _Sum
    heaviest: float

    @classmethod
    def of(cls, missed: np.ndarray, weights: np.ndarray, heaviest: float = 0.0) -> "Rate":
        """From independent units, with the share of each that was `missed`, taken to be as noisy as all or nothing."""
        misses, hits = (_Sum(float(share @ weights), float(share @ weights**2)) for share in (missed, 1 - missed))
        return cls(misses, hits, max(heaviest, weights.max(initial=0)))

    @property
    def estimate(self) -> float:
        total = self.misses.total + self.hits.total
        return self.misses.total / total if total else np.nan

    def interval(self, confidence: float) -> tuple[float, float]:
        tail = (1 - confidence) / 2
        return (
            _lowest_share(self.misses, self.hits.plus_one(self.heaviest), tail),
            1 - _lowest_share(self.hits, self.misses.plus_one(self.heaviest), tail),
        )

    def repeated(self, times: float) -> "Rate":
        """As from so many times the cases, of the same kind."""
        misses, hits = (_Sum(times * part.total, times * part.variance) for part in (self.misses, self.hits))
        return Rate(misses, hits, self.heaviest)


def rate_among(counted: np.ndarray, missed: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> Rate:
    """The share of the `counted` rows that were `missed`, where the rows of one group need not be independent."""
    sizes, misses = (np.bincount(codes, weights * rows) for rows in (counted, counted * missed))
    return Rate.of(misses[sizes > 0] / sizes[sizes > 0], sizes[sizes > 0], weights.max(initial=0))


def _lowest_share(part: _Sum, rest: _Sum, tail: float) -> float:
    from scipy.special import betaincinv

    if part.total <= 0:
        return 0.0
    share = betaincinv(part.total**2 / part.variance, rest.total**2 / rest.variance, tail)
    scaled, scaled_rest = share * part.variance / part.total, (1 - share) * rest.variance / rest.total
    return float(scaled / (scaled + scaled_rest))


_BAD_LUCK = 0.01  # the share of fits that lie so low that an audit could call them broken


def conformal_slack(allowed: float, units: np.ndarray) -> list[float]:
    """For promises fitted on so many `units` each. The misses of one fit follow a beta distribution (Vovk, 2012)."""
    from scipy.special import betaincinv

    left_out = np.maximum(np.floor(allowed * (units + 1) + 1e-9), 1)
    worst = betaincinv(left_out, np.maximum(units + 1 - left_out, 1), 1 - _BAD_LUCK / len(units))
    return np.maximum(worst - allowed, 0).tolist()


VERDICTS = ("broken", "not shown", "met")  # the worst first
_OPENINGS = {"broken": "Broken", "not shown": "Not shown either way", "met": "Met"}
_OUT_OF_REACH = 1e7  # cases


class Promise(NamedTuple):
    """One thing that a `Decision` promises: that it misses no more than a share of the cases that it is about.

    Attributes:
        name: of the promised figure, such as "sensitivity".
        level: the promised figure, as a fraction.
        at_least: True if the figure is the share that is not missed, and False if it is the share that is.
        any_miss: a patient counts as missed if any of their cases is. Otherwise they count by the share that is.
        slack: how much more may be missed before the promise counts as broken, if it holds on average over fits only.

    Examples:
        >>> round(cj.Promise("sensitivity", 0.95).allowed, 2)
        0.05
    """

    name: str
    level: float
    at_least: bool = True
    any_miss: bool = False
    slack: float = 0.0

    @property
    def allowed(self) -> float:
        """The share that may be missed."""
        return 1 - self.level if self.at_least else self.level

    def __str__(self) -> str:
        return f"{self.name} of at {'least' if self.at_least else 'most'} {percent(self.level)}"


@dataclasses.dataclass(frozen=True)
class Audit:
    """What `Decision.audit` returns. Printing it gives a sentence for each promise.

    A decision can make several promises. The fields are then those of the one that fared worst.

    Attributes:
        verdict: "met" if the whole interval keeps the promise, "broken" if none of it does, and otherwise "not shown".
        estimate: the promised figure on these cases, such as the sensitivity. It is NaN if no case bears on it.
        interval: its lower and upper end.
        promised: the figure that was promised.
        name: of that figure.
        at_least: whether it was promised as a lower limit.
        counted: the cases or patients that the promise is about, without weights.
        missed: those among them with a miss.
        unit: "case" or "patient".
        counted_cases: `counted` in cases, whatever the unit. Likewise `missed_cases`.
        needed: with "not shown", about how many more such cases or patients would settle it if they fared like these.
            It is infinite if no number would, and 0 once settled.
        parts: an `Audit` for each promise.
    """

    verdict: str
    estimate: float
    interval: tuple[float, float]
    promised: float
    name: str
    counted: int
    missed: int
    unit: str
    needed: float
    at_least: bool = True
    counted_cases: int = 0
    missed_cases: int = 0
    parts: tuple["Audit", ...] = dataclasses.field(default=(), repr=False)
    _sentence: str = dataclasses.field(default="", repr=False)

    def __str__(self) -> str:
        return "\n".join(part._sentence for part in self.parts or [self])

    @property
    def _lacks_patients(self) -> bool:
        return not self.counted and math.isinf(self.needed) and bool(self.name)

    def _as_json(self) -> dict[str, Any]:
        values = {name: value for name, value in vars(self).items() if name not in ("parts", "_sentence")}
        finite = {name: None for name in ("estimate", "promised", "needed") if not math.isfinite(values[name])}
        return values | finite | {"interval": list(self.interval), "text": self._sentence}


class Units(NamedTuple):
    """Who the rows are."""

    codes: np.ndarray  # of their groups
    weights: np.ndarray
    per_patient: bool  # whether the promise is
    unnamed: bool = False  # whether it is, and nobody said who the patients are
    in_doubt: bool = False  # whether the cases could flatter it, so that they can break it but not meet it
    called: str = "patient"  # what a group is, such as "lesion"


def audit_promises(
    promises: Sequence[Promise], counted: np.ndarray, missed: np.ndarray, units: Units, confidence: float
) -> Audit:
    """`counted` and `missed` are [N, promises], and a case may be missed in part.

    The intervals hold together with probability `confidence`.
    """
    if units.unnamed:
        parts = [_without_patients(promise) for promise in promises]
        return dataclasses.replace(parts[0], parts=tuple(parts))
    each = 1 - (1 - confidence) / len(promises)
    used = counted & (units.weights > 0)[:, None]
    parts = [_audit(promise, used[:, i], missed[:, i], units, each) for i, promise in enumerate(promises)]
    order = sorted(range(len(parts)), key=lambda i: (VERDICTS.index(parts[i].verdict), -_excess(parts[i], promises[i])))
    return dataclasses.replace(parts[order[0]], parts=tuple(parts))


def without_a_promise(unit: str) -> Audit:
    sentence = "Not shown either way: this decision was not certified, so it refers every case and promises nothing."
    return Audit("not shown", math.nan, (0.0, 1.0), math.nan, "", 0, 0, unit, math.inf, _sentence=sentence)


def _without_patients(promise: Promise) -> Audit:
    """Rows in place of patients would flatter a promise that any of a patient's cases can break."""
    sentence = f"Not shown either way: the promised {promise}. {patients_are_needed()}"
    about = {"promised": promise.level, "name": promise.name, "at_least": promise.at_least, "_sentence": sentence}
    return dataclasses.replace(without_a_promise("patient"), **about)  # type: ignore[arg-type]


def patients_are_needed() -> str:
    how = either(command="the patients' column with --group", python="them with groups=, or their column with group=")
    return (
        f"It is a promise per patient, and cannot be checked unless the rows are grouped by patient. Name {how}. "
        "If each row is another patient, give each its own id."
    )


def _excess(audit: Audit, promise: Promise) -> float:
    return float(np.nan_to_num((audit.promised - audit.estimate) * (1 if promise.at_least else -1)))


def _audit(promise: Promise, counted: np.ndarray, missed: np.ndarray, units: Units, confidence: float) -> Audit:
    count, misses = cases, missed_cases = int(counted.sum()), int((counted & (missed > 0)).sum())
    if units.per_patient:
        count, misses = (len(np.unique(units.codes[rows])) for rows in (counted, counted & (missed > 0)))
    rate = rate_of(promise, counted, missed, units)
    low, high = rate.interval(confidence)
    verdict = _verdict(promise, low, high)
    needed = _needed(promise, rate, count, confidence) if verdict == "not shown" else 0
    if units.in_doubt and count and verdict != "broken":
        verdict, needed = "not shown", math.inf
    audit = Audit(
        verdict=verdict,
        estimate=1 - rate.estimate if promise.at_least else rate.estimate,
        interval=(1 - high, 1 - low) if promise.at_least else (low, high),
        promised=promise.level,
        name=promise.name,
        at_least=promise.at_least,
        counted_cases=cases,
        missed_cases=missed_cases,
        counted=count,
        missed=misses,
        unit="patient" if units.per_patient else "case",
        needed=needed,
    )
    return dataclasses.replace(audit, _sentence=_in_words(audit, promise, units, low > promise.allowed))


def rate_of(promise: Promise, counted: np.ndarray, missed: np.ndarray, units: Units) -> Rate:
    """The share that was missed, in the promise's own unit. A patient weighs as the heaviest row that counts."""
    if not units.per_patient:
        return rate_among(counted, missed, units.codes, units.weights)
    sizes, misses = (np.bincount(units.codes, units.weights * rows) for rows in (counted, counted * missed))
    weights = np.zeros(len(sizes))
    np.maximum.at(weights, units.codes[counted], units.weights[counted])
    present = sizes > 0
    shares = 1.0 * (misses[present] > 0) if promise.any_miss else misses[present] / sizes[present]
    return Rate.of(shares, weights[present], units.weights.max(initial=0))


def _verdict(promise: Promise, low: float, high: float) -> str:
    if low > promise.allowed + promise.slack:
        return "broken"
    return "met" if high <= promise.allowed else "not shown"


def _needed(promise: Promise, rate: Rate, count: int, confidence: float) -> float:
    if not count:
        return least_trials(promise.allowed, (1 - confidence) / 2)

    def settles(total: float) -> bool:
        return _verdict(promise, *rate.repeated(total / count).interval(confidence)) != "not shown"

    too_few, enough = count, int(max(_OUT_OF_REACH, 10 * count))
    if not settles(enough):
        return math.inf
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if settles(middle) else (middle, enough)
    return enough - count


def _in_words(audit: Audit, promise: Promise, rows: Units, clearly_short: bool) -> str:
    unit = rows.called if rows.per_patient else "case"
    opening, units = f"{_OPENINGS[audit.verdict]}: the promised {promise}.", f"{unit}s"
    if not audit.counted:
        return f"{opening} No {unit} here bears on it. It takes {audit.needed:,} that do, at the least."
    is_weighted = bool(np.ptp(rows.weights[rows.weights > 0]))
    low, high = audit.interval
    text = (
        f"{opening} Here it is {audit.estimate:.1%}{' with the weights' * is_weighted} (interval {low:.1%} to "
        f"{high:.1%}), and the rule failed {audit.missed:,} of the {audit.counted:,} {units} that it is about."
    )
    if audit.verdict != "not shown":
        return text
    if rows.in_doubt:
        return f"{text} These cases are in doubt, so they cannot bear it out."
    if clearly_short:
        text += " That falls short, but chance in the cases that it was fitted on could explain it."
    if math.isinf(audit.needed):
        return f"{text} It lies so near the promise that more {units} are unlikely to settle it."
    return f"{text} About {rounded_up(audit.needed):,} more such {units} would settle it."
