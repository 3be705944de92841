"""The monitor, which turns promises and calibration into the checks that `betting` tests."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import as_logits, as_positive_classes, check_range, is_concrete, warn
from calib_jax._core.compiling import compiled
from calib_jax._core.frozen import register, static
from calib_jax._core.groups import group_codes
from calib_jax._core.guard import ROWS, on_labelled, spoilt_unless
from calib_jax._core.numerics import confidence, log_odds_of
from calib_jax._core.tensors import without_tensor
from calib_jax._core.types import Array, ArrayLike
from calib_jax._core.weights import check_mask, is_mask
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


@register("monitor")
class Monitor:
    """Watches promises and calibration as labels arrive: a small pytree to update, look at, save and load.

    However long it runs and however often you look, the chance that it ever raises a false alarm is at most
    1 - `confidence`. That takes cases, or patients, to be independent, and labelled regardless of their outcome.
    No alarm is no proof that all is well: `Decision.audit` can show that.

    Besides each promise it checks whether the risks of the positive class are too low or too high by over a quarter,
    and whether confidence is off by over 5 percentage points.

    Attributes:
        alarm: whether any check has ever raised one, as a boolean array. It stays raised.
        check: the name of the first that did, or None.
        raised_at: how many cases or patients it had seen then, or None.
        checks: the names of all checks.
        evidence: [checks], each one's evidence as a share of what raises the alarm.
        seen: the cases or patients so far.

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
        check_range("confidence", confidence, 0.5, 1 - 1e-9)
        decisions, names = _watchable(decision), getattr(decision, "class_names", ())
        if positive is None:
            positive = next(filter(None, (getattr(each, "positive", ()) for each in (decision, *decisions))), ())
        promises = [promise for each in decisions for promise in each.promises(each._named(names))]
        allowed = [promise.allowed + promise.slack for promise in promises]
        tolerated, scales = zip(*CALIBRATION.values(), strict=True)
        # The chance of a false alarm is halved between the promises and calibration, and then shared within each.
        sharers = [len(promises)] * len(promises) + [len(CALIBRATION)] * len(CALIBRATION)
        rules = {
            "allowed": np.array([*allowed, *tolerated], np.float32),
            "scale": np.array([*allowed, *scales], np.float32).clip(1e-6),
            "any_miss": np.array([promise.any_miss for promise in promises] + [False] * len(CALIBRATION)),
            "limit": np.float32(np.array(sharers) * (2 if promises else 1) / (1 - confidence)),
        }
        checks = (*map(str, promises), *CALIBRATION)
        watched = as_positive_classes(positive, 2**31) if np.size(positive) else ()
        state = betting.State.empty(len(checks))._asdict()
        return cls(decisions, jax.device_put(rules), state, checks, watched, float(confidence))

    def update(
        self,
        log_probs: ArrayLike,
        labels: ArrayLike,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        strata: ArrayLike | None = None,
        **options: Any,
    ) -> "Monitor":
        """Show it more cases, in the order in which they were seen. How they are batched changes nothing.

        Args:
            log_probs: [N, C], the calibrated output that the decisions take.
            labels: [N].
            groups: [N] patient ids, so that each patient counts once. Give a patient's rows in one batch, or at the end
                of one and the start of the next. The latest patient counts once another begins, or at the next update
                without groups. Under `jit`, ids must be integers.
            weights: [N] of 0 and 1, to leave rows out. A batch may be all padding.
            strata: [N], for conformal sets that were fitted with strata.
            options: what the decision needs to decide, such as `uncertainty`.

        Returns:
            A new `Monitor` that has seen these cases too. This one is unchanged.
        """
        log_probs = as_logits(log_probs, ROWS, "log_probs")
        classes = log_probs.shape[-1]
        positive = as_positive_classes(self.positive, classes) if self.positive else (1,) * (classes == 2)
        check_mask(weights, "Label a random sample of the cases.")
        if groups is None and any(each._is_per_patient for each in self.decisions):
            warn("This promise is per patient, and without groups each row is taken to be another patient.")
        patients = None if groups is None else (group_codes(groups, np.shape(labels)), _ids(groups))
        own_options = [options | each._with_strata(strata) for each in self.decisions]
        if strata is not None and not any("strata" in each for each in own_options):
            raise ValueError(
                "No decision here was fitted with strata. To watch each stratum, start a monitor for each."
            )
        state = on_labelled(
            _update,
            *(log_probs, labels, weights, self, patients, own_options),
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
    def evidence(self) -> Array:
        return betting.evidence(self.state["wealth"], self.seen[..., None]) / self.rules["limit"]

    def __str__(self) -> str:
        if not is_concrete(self) or np.ndim(self.seen):
            return repr(self)
        level = f"The chance of ever raising a false alarm is at most {percent(round(1 - self.confidence, 12))}."
        if self.check is None:
            return f"No alarm after {int(self.seen):,} cases or patients, which is no proof that all is well. {level}"
        when = "" if self.raised_at is None else f" after {self.raised_at:,} of {int(self.seen):,} cases or patients"
        return f"Alarm{when}: {meaning_of(self.check)}. {level}"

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


def _watchable(source: Any) -> tuple[Decision, ...]:
    decisions = getattr(source, "decisions", [] if source is None else source)
    decisions = list(decisions) if isinstance(decisions, Sequence) else [decisions]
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
    weights: Array,
    monitor: Monitor,
    patients: tuple[Array, Array] | None,
    options: list[dict[str, Any]],  # for each decision
    *,
    positive: tuple[int, ...],
) -> dict[str, Array]:
    logits, used = jax.lax.stop_gradient(logits), weights > 0
    parts = [each._checked_misses(logits, labels, **own) for each, own in zip(monitor.decisions, options, strict=True)]
    counted, values = zip(*parts, _calibration(logits, labels, positive), strict=True)
    in_play = jnp.concatenate(counted, axis=1) & used[:, None]
    rows = betting.Rows(jnp.where(in_play, jnp.concatenate(values, axis=1), 0).astype(jnp.float32), in_play, used)
    state, checks = betting.State(**monitor.state), betting.Checks(**monitor.rules)
    if patients is None:
        state = betting.after_cases(state, checks, rows)
    else:
        state = betting.after_patients(state, checks, rows, *patients)
    return spoilt_unless(is_mask(weights), state._asdict())


def _calibration(logits: Array, labels: Array, positive: tuple[int, ...]) -> tuple[Array, Array]:
    """Which rows count and their values, in the order of CALIBRATION."""
    excess = confidence(logits) - row_correct(logits, labels)
    risk = jax.nn.sigmoid(log_odds_of(logits, positive or (0,)))
    outcome = jnp.isin(labels, np.array(positive or (0,))).astype(risk.dtype)
    values = jnp.stack([outcome - _FACTOR * risk, risk / _FACTOR - outcome, excess, -excess], axis=1)
    return jnp.broadcast_to(np.array([[bool(positive)] * 2 + [True] * 2]), values.shape), values
