"""Sets of findings, or masks, that miss a bounded share of the true ones: conformal risk control."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.audit import Audit, Promise, Units, conformal_slack
from calib_jax._core.backend import summarised
from calib_jax._core.checks import at_hand, check_range, is_concrete
from calib_jax._core.frozen import register, static
from calib_jax._core.guard import spoilt_unless
from calib_jax._core.numerics import HUGE, finite, ratio, rounding, tie_width
from calib_jax._core.own_labels import labels_are_predictions
from calib_jax._core.sharding import repeat
from calib_jax._core.types import Array, ArrayLike
from calib_jax._core.weights import check_mask, group_codes, is_mask
from calib_jax._core.words import SAME_SITE, percent
from calib_jax.base import Decision
from calib_jax.multilabel._guard import Entries, as_odds, checked_entries, on_entries, on_odds, refuse_probabilities

_MOST_CHECKED = 2**20  # entries


@register("multilabel_sets")
class RecallSets(Decision):
    """What `fit_sets` returns. Printing it states its promise.

    `sets(logits)` gives booleans in the shape of the log-odds: whether each finding, or pixel, is flagged.

    Attributes:
        threshold: the log-odds at or above which it flags.
        units: the number of cases with a true finding that it was fitted on, or of groups with such a case.
    """

    threshold: Array
    units: Array
    max_missed: float = static()
    grouped: bool = static()

    def __call__(self, logits: ArrayLike) -> Array:
        if np.ndim(self.units):
            raise ValueError("This holds a batch of fits. Apply them with jax.vmap(lambda fit: fit(logits))(fits).")
        return on_odds(_flagged, as_odds(logits, 1), self)

    def decide(self, logits: ArrayLike) -> Array:
        """The same as calling it.

        Returns:
            Booleans in the shape of the log-odds.
        """
        return self(logits)

    def promises(self, class_names: Sequence[str] = ()) -> list[Promise]:
        """State the promise, which holds on average over fits.

        Returns:
            A list of one `Promise`. Its slack is that of cases which are missed wholly or not at all.
        """
        (slack,) = conformal_slack(self.max_missed, np.array([float(self.units)]))
        return [Promise("missed share of a case's true findings", self.max_missed, at_least=False, slack=slack)]

    def misses(self, logits: ArrayLike, labels: ArrayLike) -> tuple[Any, Any]:
        """Say how much the sets miss, for log-odds and labels [N, ...].

        Returns:
            Two arrays [N, 1]: whether a case has a true finding, and the share of those that is missed.
        """
        flagged, labels = (x.reshape(len(x), -1) for x in at_hand(self(logits), labels))
        true, missed = (x.sum(axis=1, keepdims=True) for x in (labels == 1, (labels == 1) & ~flagged))
        return true > 0, missed / true.clip(1)

    def audit(
        self,
        logits: ArrayLike,
        labels: ArrayLike,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        confidence: float = 0.95,
        **options: Any,
    ) -> Audit:
        """As `Decision.audit`, for logits and labels [N, ...].

        `weights` may also have their shape, to leave out missing labels. A case then weighs as its heaviest entry.

        Returns:
            An `Audit`, whose `.verdict` is "met", "not shown" or "broken".
        """
        check_range("confidence", confidence, 0.5, 1 - 1e-9)
        odds, labels, weights = map(np.asarray, checked_entries(logits, labels, weights, masks=True))
        counted, missed = self.misses(*(np.where(weights > 0, x, 0) for x in (odds, labels)), **options)
        codes, unnamed = group_codes(groups, len(odds)), self.grouped and groups is None
        units = Units(codes, weights.max(axis=1).astype(float), self.grouped, unnamed=unnamed)
        return self._audited(counted, missed, units, confidence)

    def _checked_misses(self, logits: Any, labels: Any, **options: Any) -> tuple[Any, Any]:
        raise TypeError("Monitors and pipelines take one class a case. Check multi-label sets with their own audit.")

    def _is_sound(self) -> bool:
        return np.shape(self.threshold) == np.shape(self.units) and 0 < self.max_missed < 1

    def _is_one_at_hand(self) -> bool:
        return is_concrete(self) and not np.ndim(self.units)

    def _in_words(self, names: Sequence[str]) -> str:
        if self.units < 0:
            return "No multi-label sets: the input held a bad value."
        drawn = "a new patient (group) at random, and one of their cases" if self.grouped else "a new case at random"
        return (
            f"Multi-label sets from {int(self.units):,} {self._unit}: flag log-odds of {self.threshold:.6g} or more. "
            f"Take {drawn} among those with a true finding or pixel. On average over cases and fits, at most "
            f"{percent(self.max_missed)} of its true ones are missed. A given finding, above all a rare one, may be "
            f"missed far more often. {SAME_SITE}"
        )

    def _warning(self, names: Sequence[str]) -> str | None:
        if self.threshold != -np.inf:
            return None
        return (
            f"Missing at most {percent(self.max_missed)} takes {math.ceil(1 / self.max_missed - 1 - 1e-9):,} "
            f"{self._unit} with a true finding and there are {int(self.units):,}, so everything is flagged."
        )

    @property
    def _unit(self) -> str:
        return "groups" if self.grouped else "cases"


def fit_sets(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    max_missed: float,
    groups: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> RecallSets:
    """One threshold that misses, on average, at most `max_missed` of a case's true findings or of a mask's pixels.

    It is the highest threshold at which the n cases' missed shares sum to at most (n + 1) `max_missed` - 1. Only cases
    with a true finding count, so healthy ones do not dilute the promise. The cases must not have been used to train the
    model or to fit its calibrator. With too few, everything is flagged, and outside `jit` there is a warning.

    Args:
        logits: log-odds [N, ...] for N cases, such as [N, findings] or [N, height, width].
        labels: 0 or 1, in the same shape.
        max_missed: as a fraction, such as 0.1.
        groups: [N] patient ids. The promise is then for a random case of a new patient.
        weights: 0 or 1, for each case [N] or for each label, to leave those out.

    Returns:
        `RecallSets`, a `Decision` to call on new log-odds and to `audit`.

    Examples:
        >>> logits, labels = [[2.0, -1.0, -3.0]] * 20, [[1, 0, 0]] * 12 + [[1, 1, 0]] * 7 + [[1, 0, 1]]
        >>> cj.multilabel.fit_sets(logits, labels, max_missed=0.1)(logits[0]).tolist()
        [True, True, False]

    References:
        Angelopoulos, Bates, Fisch, Lei and Schuster, Conformal risk control, 2024.
    """
    check_range("max_missed", max_missed, 1e-9, 1 - 1e-9)
    entries = checked_entries(logits, labels, weights, masks=True)
    refuse_probabilities(entries.odds, entries.weights)
    check_mask(entries.weights, "Label a random sample of the cases.")
    codes = None if groups is None else group_codes(groups, len(entries.odds))
    if is_concrete(entries, codes):
        _check_true_labels(entries, codes, by_finding=np.ndim(logits) == 2)
    sets = on_entries(_fit, entries, codes, max_missed=float(max_missed))
    sets._warn()
    return sets


def _check_true_labels(entries: Entries, codes: Any, *, by_finding: bool) -> None:
    """The first cases suffice, with one of each group. A mask's pixels are judged together."""
    count = max(_MOST_CHECKED // entries.odds.shape[1], 1)
    rows = slice(None) if codes is None else np.unique(np.asarray(codes)[:count], return_index=True)[1]
    odds, labels, weights = np.broadcast_arrays(*(summarised(lambda x: x[:count], x)[rows] for x in entries))
    columns = range(odds.shape[1]) if by_finding else [slice(None)]
    for column in columns:
        used = weights[:, column] > 0
        own = odds[:, column][used].astype(float).clip(-HUGE, HUGE)
        if doubt := labels_are_predictions(np.stack([0 * own, own], axis=1), labels[:, column][used], len(columns)):
            where = f"Finding {column}: " * by_finding
            raise ValueError(f"{where}{doubt} So nothing can be promised. Pass the true outcomes as labels.")


def _flagged(odds: Array, sets: RecallSets) -> Array:
    return finite(odds) >= sets.threshold


def _fit(entries: Entries, codes: Array | None, *, max_missed: float) -> RecallSets:
    odds, labels, weights = jax.lax.stop_gradient(entries)
    true = (labels == 1).sum(axis=1).astype(odds.dtype)
    shares, units = ratio(jnp.ones_like(true), true, 0), (true > 0).sum(dtype=jnp.int32)
    if codes is not None:  # a patient's cases share one unit
        cases = jax.ops.segment_sum((true > 0).astype(odds.dtype), codes, len(codes))
        shares, units = ratio(shares, cases[codes], 0), (cases > 0).sum(dtype=jnp.int32)
    allowed = max_missed * (1 + rounding(odds.dtype)) * (units + 1).astype(odds.dtype) - 1
    cut = _highest_cut(jnp.where(labels == 1, finite(odds), jnp.inf), shares, allowed)
    threshold = jnp.where(allowed >= 0, cut - tie_width(cut), -jnp.inf)
    is_hard = ((labels == 0) | (labels == 1)).all()
    return spoilt_unless(is_mask(weights) & is_hard, RecallSets(threshold, units, max_missed, codes is not None))


def _highest_cut(scores: Array, shares: Array, allowed: Array) -> Array:
    """The highest float below which lie scores [N, L] of at most `allowed` in all, each counting its row's share.

    It is found bit by bit, because XLA's CPU sort of a batch of masks takes far longer than 32 passes.
    """
    size = jnp.finfo(scores.dtype).bits
    sign = np.array(1 << (size - 1), f"uint{size}")

    def as_float(rank: Array) -> Array:
        """Unsigned integers in the order of the floats that they stand for."""
        return jnp.where(rank >= sign, rank ^ sign, ~rank).view(scores.dtype)

    def set_bit(step: Array, rank: Array) -> Array:
        higher = rank | (sign >> jnp.asarray(step, sign.dtype))
        cut = as_float(higher)
        missed = jnp.sum(shares * jnp.sum(scores < cut, axis=1, dtype=scores.dtype))
        return jnp.where((missed <= allowed) & ~((higher >= sign) & jnp.isnan(cut)), higher, rank)

    return finite(as_float(repeat(set_bit, jnp.zeros_like(allowed, sign.dtype), times=size)))
