"""The monitor, which turns promises and calibration into the checks that `betting` tests."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.audit import patients_are_needed
from calib_jax._core.checks import (
    as_logits,
    as_numbers,
    as_positive_classes,
    check_range,
    check_shape,
    is_concrete,
    warn,
)
from calib_jax._core.compiling import compiled
from calib_jax._core.frozen import register, static
from calib_jax._core.guard import ROWS, PerRow, on_labelled, spoilt_unless
from calib_jax._core.numerics import confidence, log_odds_of
from calib_jax._core.tensors import without_tensor
from calib_jax._core.types import Array, ArrayLike
from calib_jax._core.weights import check_mask, group_codes, is_mask
from calib_jax._core.words import percent
from calib_jax.base import Decision
from calib_jax.metrics._scoring import row_correct
from calib_jax.monitoring import betting

_FACTOR, _POINTS = 1.25, 0.05  # what is tolerated, because no real model is calibrated exactly
# Each check's allowed mean, and the most by which a case can fall below that.
CALIBRATION = {
    "risks too low": (0.0, _FACTOR),
    "risks too high": (0.0, 1.0),
    "over-confident": (_POINTS, 1 + _POINTS),
    "under-confident": (_POINTS, 1 + _POINTS),
}
_MEANINGS = {
    "risks too low": "the risks are too low: there are over a quarter more positive cases than they predict",
    "risks too high": "the risks are too high: they predict over a quarter more positive cases than there are",
    "over-confident": "the model is over-confident: its confidence exceeds its accuracy by over 5 percentage points",
    "under-confident": "the model is under-confident: its accuracy exceeds its confidence by over 5 percentage points",
    "bad input": "a bad value reached the monitor under jit, so its evidence is lost",
}
MOST_UNLABELLED = 0.15  # of the cases; each one slows an alarm down
_MOST_TRIED = 32  # classes, for a missing label. With more, it is taken to keep every promise.


@runtime_checkable
class _Model(Protocol):
    class_names: tuple[str, ...]
    positive: tuple[int, ...]
    decisions: Sequence[Any]


@register("monitor")
class Monitor:
    """Watches promises and calibration as labels arrive: a small pytree to update, look at, save and load.

    However long it runs and however often you look, the chance that it ever raises a false alarm is at most
    1 - `confidence`. That takes cases, or patients, to be independent. Show it those that lack a label too, with
    `labelled=`, unless the labelled ones are a random sample. No alarm is no proof that all is well: `Decision.audit`
    can show that.

    Besides each promise it checks whether the risks of the positive class are too low or too high by over a quarter,
    and whether confidence is off by over 5 percentage points.

    Attributes:
        alarm: whether any check has ever raised one, as a boolean array. It stays raised.
        check: the name of the first that did, or None.
        raised_at: how many cases or patients it had seen then, or None.
        checks: the names of all checks.
        evidence: [checks], each one's evidence as a share of what raises the alarm.
        seen: the cases or patients so far.
        checked: whether there are any, and at most 15% of their rows lacked a label. Otherwise no alarm says little.

    Examples:
        >>> monitor = cj.Monitor.start()
        >>> monitor = monitor.update(cj.from_binary_probs([0.1] * 200), [0, 1] * 100)
        >>> bool(monitor.alarm), monitor.check
        (True, 'over-confident')
    """

    decisions: tuple[Decision, ...]
    rules: dict[str, Array]  # the fields of betting.Checks
    state: dict[str, Array]  # and of betting.State
    checks: tuple[str, ...] = static()
    positive: tuple[int, ...] = static()
    confidence: float = static()

    def __post_init__(self) -> None:
        """Bring up to date a stored monitor that knew neither weights nor missing labels."""
        if isinstance(self.state, dict) and "open_rows" in self.state and "open_weight" not in self.state:
            rows, seen = (np.asarray(self.state[name], np.float32) for name in ("open_rows", "seen"))
            added = {"open_weight": rows, "largest": 0 * seen, "total_weight": seen, "unlabelled": 0 * seen}
            promises = [each._is_per_patient for each in self.decisions for _ in each.promises(each._named(()))]
            per_patient = np.array(promises + [False] * len(CALIBRATION))
            vars(self).update(state=self.state | added, rules=self.rules | {"per_patient": per_patient})

    @classmethod
    def start(
        cls, decision: Any = None, *, confidence: float = 0.95, positive: int | Sequence[int] | None = None
    ) -> "Monitor":
        """Make a monitor that has seen no case.

        Args:
            decision: a `Decision`, a list of them, or a model or pipeline, whose decisions it then watches.
            confidence: the probability of never raising a false alarm. The promises share half of the rest.
            positive: the class whose risks to watch, or several. The default is a triage's or a model's, and
                otherwise class 1 of two. With more classes and none named, only the confidence is watched.

        Returns:
            A `Monitor`, to `update` as labels arrive.
        """
        names: Sequence[str] = ()
        if isinstance(decision, _Model):
            positive = (decision.positive or None) if positive is None else positive
            decision, names = decision.decisions, decision.class_names
        decisions = decision if isinstance(decision, Sequence) else [] if decision is None else [decision]
        return cls._of(decisions, names, confidence, positive, CALIBRATION)

    @classmethod
    def _of(
        cls,
        decisions: Sequence[Any],
        names: Sequence[str],
        confidence: float,
        positive: int | Sequence[int] | None,
        calibration: dict[str, tuple[float, float]],  # CALIBRATION, or nothing
    ) -> "Monitor":
        check_range("confidence", confidence, 0.5, 1 - 1e-9)
        decisions = _watchable(decisions)
        if positive is None:
            positive = next(filter(None, (each._positive for each in decisions)), ())
        promises = [(x, each._is_per_patient) for each in decisions for x in each.promises(each._named(names))]
        # The chance of a false alarm is halved between the promises and calibration, and then shared within each.
        limit = (2 if promises and calibration else 1) / (1 - confidence)
        rows = [
            (x.allowed + x.slack, max(x.allowed + x.slack, 1e-6), x.any_miss, limit * len(promises), per_patient)
            for x, per_patient in promises
        ] + [(allowed, scale, False, limit * len(calibration), False) for allowed, scale in calibration.values()]
        allowed, scale, any_miss, limits, per_patient = np.array(rows, np.float32).reshape(-1, 5).T
        rules = betting.Checks(*jax.device_put((allowed, scale, any_miss > 0, limits, per_patient > 0)))._asdict()
        checks = (*(str(promise) for promise, _ in promises), *calibration)
        watched = as_positive_classes(positive, 2**31) if np.size(positive) else ()
        state = betting.State.empty(len(checks))._asdict()
        return cls(decisions, rules, state, checks, watched, float(confidence))

    def update(
        self,
        log_probs: ArrayLike,
        labels: ArrayLike,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        strata: ArrayLike | None = None,
        labelled: ArrayLike | None = None,
        **options: Any,
    ) -> "Monitor":
        """Show it more cases, in the order in which they were seen. How they are batched changes nothing.

        Args:
            log_probs: [N, C], the calibrated output that the decisions take.
            labels: [N].
            groups: [N] patient ids, which a promise per patient needs. Give a patient's rows in one batch, or at the
                end of one and the start of the next. The latest patient counts once another begins, or at the next
                update without groups. Under `jit`, ids must be integers.
            weights: [N] of 0 and 1, to leave rows out. A batch may be all padding.
            strata: [N], for conformal sets that were fitted with strata.
            labelled: [N] booleans, False where a case has no label. Each check then takes the label that suits it
                best, so no alarm is false on that account, whatever the reason why labels are missing.
            options: what the decision needs to decide, such as `uncertainty`.

        Returns:
            A new `Monitor` that has seen these cases too. This one is unchanged.
        """
        check_mask(weights, "Label a random sample of the cases, or use predictions.monitor with weight_column=.")
        return self._after(log_probs, labels, groups, weights, strata, labelled, None, options)

    def _after(
        self,
        log_probs: ArrayLike,
        labels: ArrayLike,
        groups: ArrayLike | None,
        mask: ArrayLike | None,
        strata: ArrayLike | None,
        labelled: ArrayLike | None,
        weights: np.ndarray | None,  # of a sample, as shares of the largest that it can have
        options: dict[str, Any],
    ) -> "Monitor":
        log_probs = as_logits(log_probs, ROWS, "log_probs")
        classes = log_probs.shape[-1]
        positive = as_positive_classes(self.positive, classes) if self.positive else (1,) * (classes == 2)
        if groups is None and any(each._is_per_patient for each in self.decisions):
            raise ValueError(f"This monitor watches a promise. {patients_are_needed()}")
        if labelled is not None:
            labelled, labels = as_numbers("labelled", labelled) != 0, as_numbers("labels", labels)
            check_shape("labelled", labelled, labels.shape, f"{list(labels.shape)}, as the labels have")
            labels = (np if is_concrete(labelled, labels) else jnp).where(labelled, labels, 0)
        patients = None if groups is None else (group_codes(groups, np.shape(labels)), _ids(groups))
        own_options = [options | each._with_strata(strata) for each in self.decisions]
        if strata is not None and not any("strata" in each for each in own_options):
            raise ValueError(
                "No decision here was fitted with strata. To watch each stratum, start a monitor for each."
            )
        state = on_labelled(
            _update,
            *(log_probs, labels, mask, self, patients, own_options, PerRow(labelled), PerRow(weights)),
            allow_no_rows=True,
            exact_rows=groups is not None or any(own_options),
            positive=positive,
        )
        return dataclasses.replace(self, state=state)

    @property
    def alarm(self) -> Array:
        return (self.state["raised_at"] != 0).any(axis=-1)

    @property
    def check(self) -> str | None:
        times = np.asarray(self.state["raised_at"])
        if (times < 0).any():
            return "bad input"
        return self.checks[int(np.where(times > 0, times, np.inf).argmin())] if times.any() else None

    @property
    def raised_at(self) -> int | None:
        times = np.asarray(self.state["raised_at"])
        return int(times[times > 0].min()) if (times > 0).any() else None

    @property
    def seen(self) -> Array:
        return self.state["seen"]

    @property
    def checked(self) -> Array:
        return (self.seen > 0) & (self.state["unlabelled"] <= MOST_UNLABELLED * self.state["total_weight"])

    @property
    def evidence(self) -> Array:
        return betting.evidence(self.state["wealth"], self.seen[..., None]) / self.rules["limit"]

    def __str__(self) -> str:
        if not is_concrete(self) or np.ndim(self.seen):
            return repr(self)
        level = f"The chance of ever raising a false alarm is at most {percent(round(1 - self.confidence, 12))}."
        if self.check is None and not self.checked:
            return f"Could not check: {self._unseen}."
        if self.check is None:
            return f"No alarm after {int(self.seen):,} cases or patients, which is no proof that all is well. {level}"
        when = "" if self.raised_at is None else f" after {self.raised_at:,} of {int(self.seen):,} cases or patients"
        return f"Alarm{when}: {meaning_of(self.check)}. {level}"

    @property
    def _unseen(self) -> str:
        share = float(self.state["unlabelled"] / jnp.maximum(self.state["total_weight"], 1e-30))
        return f"{min(share, 1):.0%} of the cases have no label" if self.seen else "it has counted no case yet"

    def _closed(self) -> "Monitor":
        """Count the latest patient, whose rows could otherwise go on in the next batch."""
        state = compiled(betting.closed, betting.State(**self.state), betting.Checks(**self.rules), np.True_)
        return dataclasses.replace(self, state=state._asdict())

    def _is_sound(self) -> bool:
        by_check = [*self.rules.values(), self.state["raised_at"], self.state["wealth"][..., 0]]
        return (
            (set(self.rules), set(self.state)) == (set(betting.Checks._fields), set(betting.State._fields))
            and all(np.shape(x)[-1:] == (len(self.checks),) for x in by_check)
            and all((np.asarray(x) >= 0).all() for x in (*by_check, self.state["wealth"], self.seen))
        )


def meaning_of(check: str) -> str:
    return _MEANINGS.get(check, f"the promised {check} is broken")


def _watchable(decisions: Sequence[Any]) -> tuple[Decision, ...]:
    odd = [each for each in decisions if not isinstance(each, Decision)]
    if odd:
        raise TypeError(f"decision must be a calib_jax.Decision, such as what certify gives, got {odd[0]!r}.")
    if not all(each._is_certified for each in decisions):
        warn("A decision was not certified, so it refers every case and has no promise to watch.")
    return tuple(each for each in decisions if each._is_certified)


def _ids(groups: ArrayLike) -> Any:
    """A number for each group, which is the same in every batch."""
    if not is_concrete(groups):
        return jnp.ravel(groups).astype(jnp.uint32)
    groups = np.asarray(without_tensor(groups)).ravel()
    if groups.dtype.kind in "biu":
        return groups.astype(np.uint32)
    names, inverse = np.unique(groups.astype(str), return_inverse=True)
    return np.array([zlib.crc32(name.encode()) for name in names.tolist()], np.uint32)[inverse]


def _update(
    logits: Array,
    labels: Array,
    mask: Array,
    monitor: Monitor,
    patients: tuple[Array, Array] | None,
    options: list[dict[str, Any]],  # for each decision
    labelled: Array | None,
    weights: Array | None,
    *,
    positive: tuple[int, ...],
) -> dict[str, Array]:
    logits, known = jax.lax.stop_gradient(logits), None if labelled is None else labelled.reshape(-1, 1)
    weights = jnp.where(mask > 0, 1 if weights is None else weights, 0).astype(jnp.float32)
    parts = [_misses(each, logits, labels, known, own) for each, own in zip(monitor.decisions, options, strict=True)]
    parts.append(_calibration(logits, labels, known, positive))
    counted, values = (jnp.concatenate(x, axis=1)[:, : len(monitor.checks)] for x in zip(*parts, strict=True))
    shares = counted * weights[:, None]
    rows = betting.Rows(jnp.where(shares > 0, shares * values, 0).astype(jnp.float32), shares, weights)
    state, checks = betting.State(**monitor.state), betting.Checks(**monitor.rules)
    if patients is None:
        state = betting.after_cases(state, checks, rows)
    else:
        state = betting.after_patients(state, checks, rows, *patients)
    if known is not None:
        state = state._replace(unlabelled=state.unlabelled + weights @ ~known[:, 0])
    return spoilt_unless(is_mask(mask), state._asdict())


def _misses(
    decision: Decision, logits: Array, labels: Array, known: Array | None, options: dict[str, Any]
) -> tuple[Array, Array]:
    """Without a `known` label, a case keeps each promise if any label would, and breaks it only if all would."""
    counted, missed = decision._checked_misses(logits, labels, **options)
    if known is None:
        return counted, missed
    if logits.shape[1] > _MOST_TRIED:
        return counted | ~known, missed & known
    every_label = jnp.arange(logits.shape[1], dtype=labels.dtype)[:, None].repeat(len(labels), axis=1)
    would_count, would_miss = jax.lax.map(lambda x: decision._checked_misses(logits, x, **options), every_label)
    can_keep, must_break = (would_count & ~would_miss).any(axis=0), (would_count & would_miss).all(axis=0)
    return jnp.where(known, counted, can_keep | must_break), jnp.where(known, missed, must_break)


def _calibration(logits: Array, labels: Array, known: Array | None, positive: tuple[int, ...]) -> tuple[Array, Array]:
    """Which rows count and their values, in the order of CALIBRATION. Without a `known` label those are the lowest."""
    level, risk = confidence(logits), jax.nn.sigmoid(log_odds_of(logits, positive or (0,)))
    right, outcome = row_correct(logits, labels), jnp.isin(labels, np.array(positive or (0,))).astype(risk.dtype)
    values = jnp.stack([outcome - _FACTOR * risk, risk / _FACTOR - outcome, level - right, right - level], axis=1)
    if known is not None:
        values = jnp.where(known, values, jnp.stack([-_FACTOR * risk, risk / _FACTOR - 1, level - 1, -level], axis=1))
    return jnp.broadcast_to(np.array([[bool(positive)] * 2 + [True] * 2]), values.shape), values
