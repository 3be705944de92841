"""Rule out, refer or rule in, with a certified sensitivity and specificity."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.audit import rate_among
from calib_jax._core.checks import (
    as_logits,
    as_positive_classes,
    at_hand,
    check_fitted_on,
    check_range,
    is_concrete,
)
from calib_jax._core.decision import PER_GROUP, Figures, Judged, Limits
from calib_jax._core.frozen import register, static
from calib_jax._core.guard import ROWS, PerRow, on_labelled, on_logits, spoilt_unless
from calib_jax._core.numerics import log_odds_of, tie_width
from calib_jax._core.own_labels import check_true_labels
from calib_jax._core.sharding import repeat
from calib_jax._core.solvers.binomial import least_trials, log_tail
from calib_jax._core.types import Array, ArrayLike
from calib_jax._core.weights import THINNING, check_mask, group_codes, is_mask
from calib_jax._core.words import SAME_SITE, any_of, percent, threshold
from calib_jax.base import Decision, Promise

OUTCOMES = ("rule out", "refer", "rule in")


@register("triage")
class Triage(Decision):
    """The outcome of `certify_triage`. Printing it explains it in words.

    Attributes:
        certified: whether there were enough cases for all that was asked. If not, every case is referred.
        rule_out_below: a probability of the positive classes. Prefer `decide`, which compares log-odds.
        rule_in_above: likewise; 1 without `min_specificity`.
        ruled_out: the share of the negative validation rows that it rules out.
        ruled_in: the share of the positive validation rows that it rules in.
        positives: the number of positive rows, or of groups with one. `negatives` is the same for the others.
        needed_positives: the fewest with which the sensitivity can be certified. Likewise `needed_negatives`.
    """

    certified: Array
    low: Array  # log-odds
    high: Array
    ruled_out: Array
    ruled_in: Array
    positives: Array
    negatives: Array
    positive: tuple[int, ...] = static()
    num_classes: int = static()
    min_sensitivity: float = static()
    min_specificity: float | None = static()
    confidence: float = static()
    grouped: bool = static()
    _needs_order_alone: ClassVar[bool] = True

    @property
    def rule_out_below(self) -> Array:
        return jax.nn.sigmoid(self.low)

    @property
    def rule_in_above(self) -> Array:
        return jax.nn.sigmoid(self.high)

    @property
    def needed_positives(self) -> int:
        return self._needed(self.min_sensitivity)

    @property
    def needed_negatives(self) -> int:
        return 0 if self.min_specificity is None else self._needed(self.min_specificity)

    def decide(self, logits: ArrayLike) -> Array:
        """Decide each case, given logits [..., C] from the same model and calibrator.

        Returns:
            Integers [...]: 0 to rule out, 1 to refer and 2 to rule in.
        """
        logits = as_logits(logits)
        check_fitted_on(logits, self.num_classes, np.shape(self.certified))
        return on_logits(_decide, logits, self.low, self.high, positive=self.positive)

    def promises(self, class_names: Sequence[str] = ()) -> list[Promise]:
        target = any_of([self._named(class_names)[c] for c in self.positive])
        goals = {f"sensitivity for {target}": self.min_sensitivity, "specificity": self.min_specificity}
        return [Promise(name, level, any_miss=True) for name, level in goals.items() if level is not None]

    def misses(self, logits: Array, labels: Array) -> tuple[Any, Any]:
        decided, labels = at_hand(self.decide(logits), labels)
        sides = 1 if self.min_specificity is None else 2
        is_positive = (labels[:, None] == np.array([self.positive])).any(axis=1, keepdims=True)
        return is_positive == np.array([[True, False][:sides]]), decided[:, None] == np.array([[0, 2][:sides]])

    def columns(self, logits: ArrayLike, class_names: Sequence[str] = ()) -> dict[str, np.ndarray]:
        return {"decision": np.array(OUTCOMES)[np.asarray(self.decide(logits))]}

    def _needed(self, target: float) -> int:
        return least_trials(1 - target, _failure(self.confidence, self.min_specificity))

    def _is_sound(self) -> bool:
        low, high = np.asarray(self.low), np.asarray(self.high)
        refers_all = (low == -np.inf) & (high == np.inf)
        known = 0 < len(self.positive) < self.num_classes and set(self.positive) <= set(range(self.num_classes))
        return known and bool(((low <= high) & (refers_all != self.certified)).all())

    def _is_one_at_hand(self) -> bool:
        return is_concrete(self) and not np.ndim(self.certified)

    @property
    def _kind(self) -> str:
        return "triage"

    @property
    def _positive(self) -> tuple[int, ...]:
        return self.positive

    @property
    def _holds_at_any_prevalence(self) -> bool:
        return True

    def _may_sacrifice(self, positive: Sequence[int]) -> bool:
        return not set(positive) <= set(self.positive)

    def _in_words(self, names: Sequence[str]) -> str:
        if self.positives < 0:
            return "Not certified: the input held a bad value."
        target = any_of([names[c] for c in self.positive])
        unit, both = "groups" if self.grouped else "rows", self.min_specificity is not None
        goal = f"a sensitivity of at least {percent(self.min_sensitivity)} for {target}"
        goal += f" and a specificity of at least {percent(self.min_specificity or 0)}" if both else ""
        goal += f", with {percent(self.confidence)} confidence"
        counts = (
            ("positive", int(self.positives), self.needed_positives),
            ("negative", int(self.negatives), self.needed_negatives),
        )
        if not self.certified:
            lacking = (f"{need:,} {side} {unit} and there are {have:,}" for side, have, need in counts if have < need)
            return f"Not certified: showing {goal}, takes {', and '.join(lacking)}. Every case is referred."
        rule = f"Rule out below a risk of {_risk(self.low, up=False)}"
        effect = f"Among the cases that it was fitted on, that rules out {self.ruled_out:.1%} of the negative ones"
        if both:
            rule += f", rule in above {_risk(self.high, up=True)},"
            effect += f", and rules in {self.ruled_in:.1%} of the positive ones"
        if self.grouped:
            per = f"{PER_GROUP} A group counts as missed if any of its positive cases is ruled out"
            per += ", and as a false alarm if any negative one is ruled in." if both else "."
        else:
            per = "The promise is per case, and takes cases as independent."
        counted = " and ".join(f"{have:,} {side}" for side, have, _ in counts)
        return (
            f"Certified on {counted} {unit}: {goal}. {rule} and refer the rest to a person. {effect}. {per} {SAME_SITE}"
        )

    def _claim_names(self, names: Sequence[str]) -> list[str]:
        return ["rule out", "rule in"]

    def _claims(self, log_probs: np.ndarray) -> np.ndarray:
        return self._outcomes(log_probs)[:, None] == [0, 2]

    def _columns_of_claims(self, first: np.ndarray, second: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
        return {"decision": np.select([first, second], ["rule out", "rule in"], "refer")}

    def _limits(self, names: Sequence[str]) -> tuple[Limits, str]:
        limits = {"rule out": {"below": float(_risk(self.low, up=False))}}
        if self.min_specificity is not None:
            limits["rule in"] = {"above": float(_risk(self.high, up=True))}
        rules = " and ".join(f"{claim} {side} {x!r}" for claim, limit in limits.items() for side, x in limit.items())
        return limits, f"On the calibrated probability of {any_of([names[c] for c in self.positive])}, {rules}."

    def _outcomes(self, log_probs: np.ndarray, **options: Any) -> np.ndarray:
        return np.asarray(self.decide(log_probs))

    def _settings(self, names: Sequence[str]) -> Figures:
        return {
            "per": "patient" if self.grouped else "case",
            "certified": bool(self.certified),
            "positive": [names[c] for c in self.positive],
            "min_sensitivity": self.min_sensitivity,
            "min_specificity": self.min_specificity,
            "rule_out_below": float(self.rule_out_below),
            "rule_in_above": float(self.rule_in_above),
        }

    def _figures(self, cases: Judged, confidence: float) -> Figures:
        positive, ruled_out, ruled_in = cases.counted[:, 0], cases.outcomes == 0, cases.outcomes == 2
        shares = {
            "sensitivity": (positive, ~ruled_out),
            "specificity": (~positive, ~ruled_in),
            "ruled_out": (np.ones_like(positive), ruled_out),
            "negatives_ruled_out": (~positive, ruled_out),
            "npv": (ruled_out, ~positive),
            "ppv": (ruled_in, positive),
        }
        figures: Figures = dict.fromkeys(shares)
        intervals: Figures = {name: [None, None] for name in shares}
        for name, (among, hit) in shares.items():
            rate = rate_among(among, hit, cases.codes, cases.weights)
            if not math.isnan(rate.estimate):
                figures[name], intervals[name] = rate.estimate, list(rate.interval(confidence))
        for name, side in {"positives": positive, "negatives": ~positive}.items():
            figures[name] = dict(zip(OUTCOMES, np.bincount(cases.outcomes[side], minlength=3).tolist(), strict=True))
        return figures | {"intervals": intervals}

    def _figures_in_words(self, overall: Figures, by_class: Mapping[str, Figures]) -> list[str]:
        if not self.certified:
            return ["The model's triage is not certified, so every case is referred."]

        def counted(side: str, outcome: str) -> str:
            cases = "negative cases" if side == "negatives" else f"cases of {any_of(overall['positive'])}"
            return f"{overall[side][outcome]:,} of {sum(overall[side].values()):,} {cases}"

        missed = ", which it therefore misses," if overall["positives"]["rule out"] else ""
        text = (
            f"The triage rules out {counted('positives', 'rule out')}{missed} and {counted('negatives', 'rule out')}."
        )
        if self.min_specificity is not None:
            text += f" It rules in {counted('positives', 'rule in')} and {counted('negatives', 'rule in')}."
        return [f"{text} It refers the others to a person."]


def certify_triage(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    positive: int | Sequence[int],
    min_sensitivity: float,
    min_specificity: float | None = None,
    confidence: float = 0.95,
    groups: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Triage:
    """Thresholds on the probability of the positive classes: rule out below one, rule in above the other.

    With probability `confidence` over the validation set, at most 1 - `min_sensitivity` of positive cases are ruled
    out and at most 1 - `min_specificity` of negative ones are ruled in. A referred case counts as neither. It holds
    at any prevalence, as long as each side's cases are like those of the validation set. The rows must not have been
    used to train the model or to fit its calibrator. docs/decisions.md has the argument.

    Args:
        logits: [N, C], where N may be any leading shape.
        labels: [N].
        positive: the class that must not be missed, or several. Several are protected together, not one by one.
        min_sensitivity: as a fraction.
        min_specificity: without it, no case is ruled in.
        confidence: the probability with which both promises hold together.
        groups: [N] patient ids. The promise is then about patients: one is missed if any positive case of theirs is
            ruled out, and is a false alarm if any negative one is ruled in.
        weights: [N] of 0 and 1, to leave rows out. Unequal weights are refused, because the bound counts cases.

    Returns:
        A `Triage`. Its `.certified` says whether there were enough cases, and `.decide(logits)` gives 0 (rule out), 1
        (refer) or 2 (rule in) for each row. If there were too few, it refers every row.

    Raises:
        ValueError: outside `jit`, if the labels look like the model's own predictions.

    Examples:
        >>> logits, labels = cj.from_binary_probs([0.1] * 60 + [0.7] * 60), [0] * 60 + [1] * 60
        >>> triage = cj.referral.certify_triage(logits, labels, positive=1, min_sensitivity=0.95)
        >>> triage.decide(cj.from_binary_probs([0.1, 0.9])).tolist()
        [0, 1]

    References:
        Tong, Feng and Li, Neyman-Pearson classification algorithms and NP receiver operating characteristics, 2018.
    """
    check_range("min_sensitivity", min_sensitivity, 1e-3, 1 - 1e-6)
    if min_specificity is not None:
        check_range("min_specificity", min_specificity, 1e-3, 1 - 1e-6)
    check_range("confidence", confidence, 0.5, 1 - 1e-9)
    logits = as_logits(logits, ROWS)
    check_mask(weights, THINNING)
    codes = None if groups is None else group_codes(groups, np.shape(labels))
    triage = on_labelled(
        _certify,
        logits,
        labels,
        weights,
        PerRow(codes),
        positive=as_positive_classes(positive, logits.shape[-1]),
        min_sensitivity=float(min_sensitivity),
        min_specificity=None if min_specificity is None else float(min_specificity),
        confidence=float(confidence),
    )
    check_true_labels(logits, labels, weights, codes)
    return triage


def _failure(confidence: float, min_specificity: float | None) -> float:
    """What each promise gets of the probability of failing."""
    return (1 - confidence) / (1 if min_specificity is None else 2)


def _risk(log_odds: Array, *, up: bool) -> str:
    return threshold(math.exp(-np.logaddexp(0, -float(log_odds))), up=up)


def _decide(logits: Array, low: Array, high: Array, *, positive: tuple[int, ...]) -> Array:
    odds = log_odds_of(logits, positive)
    return jnp.where(jnp.isnan(low), -1, 1 - (odds < low) + (odds > high)).astype(jnp.int32)


def _safe_cut(scores: Array, counted: Array, codes: Array | None, rate: float, failure: float) -> tuple[Array, Array]:
    """A cut that at most `rate` of such units fall below, from their order statistics, and the number of units."""
    rows, lowest = len(scores), jnp.where(counted, scores, jnp.inf)
    lowest = lowest if codes is None else jax.ops.segment_min(lowest, codes, rows)
    units = (lowest < jnp.inf).sum(dtype=jnp.int32)

    def halve(step: Array, misses: Array) -> Array:
        more = misses + (1 << (rows.bit_length() - 1 - step))
        tail = log_tail(more.astype(scores.dtype), units.astype(scores.dtype), jnp.asarray(rate, scores.dtype), rows)
        return jnp.where(tail <= math.log(failure), more, misses).astype(jnp.int32)

    cut = jnp.sort(lowest)[repeat(halve, 0 * units, times=rows.bit_length())]
    return jnp.where(units >= least_trials(rate, failure), cut - tie_width(cut), -jnp.inf), units


def _certify(
    logits: Array,
    labels: Array,
    weights: Array,
    codes: Array | None,
    *,
    positive: tuple[int, ...],
    min_sensitivity: float,
    min_specificity: float | None,
    confidence: float,
) -> Triage:
    odds, is_positive = log_odds_of(jax.lax.stop_gradient(logits), positive), jnp.isin(labels, np.array(positive))
    is_positive, is_negative = is_positive & (weights > 0), ~is_positive & (weights > 0)
    failure = _failure(confidence, min_specificity)
    low, positives = _safe_cut(odds, is_positive, codes, 1 - min_sensitivity, failure)
    mirrored, negatives = _safe_cut(-odds, is_negative, codes, 1 - (min_specificity or 0.5), failure)
    certified = (low > -jnp.inf) & ((mirrored > -jnp.inf) | (min_specificity is None))
    low, high = jnp.where(certified, low, -jnp.inf), jnp.where(certified & bool(min_specificity), -mirrored, jnp.inf)
    # Where the classes lie far apart the cuts cross, and any point between them keeps both promises.
    low, high = (jnp.where(low > high, (low + high) / 2, cut) for cut in (low, high))

    def share(decided: Array, among: Array) -> Array:
        return ((decided & among).sum() / jnp.maximum(among.sum(), 1)).astype(odds.dtype)

    triage = Triage(
        certified=certified,
        low=low,
        high=high,
        ruled_out=share(odds < low, is_negative),
        ruled_in=share(odds > high, is_positive),
        positives=positives,
        negatives=negatives,
        positive=positive,
        num_classes=logits.shape[-1],
        min_sensitivity=min_sensitivity,
        min_specificity=min_specificity,
        confidence=confidence,
        grouped=codes is not None,
    )
    return spoilt_unless(is_mask(weights), triage)
