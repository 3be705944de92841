"""A certified limit on the errors among accepted cases, and which classes pay for it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.backend import on_accelerator
from calib_jax._core.checks import (
    all_within,
    as_logits,
    as_numbers,
    as_row_scores,
    as_weights,
    at_hand,
    check_range,
    check_shape,
    is_concrete,
)
from calib_jax._core.decision import PER_GROUP, Figures, Judged, Limits
from calib_jax._core.frozen import register, static
from calib_jax._core.guard import ROWS, PerRow, on_labelled, on_logits, spoilt_unless
from calib_jax._core.numerics import HUGE, finite, rounding, top_log_odds
from calib_jax._core.own_labels import check_true_labels
from calib_jax._core.solvers.binomial import least_trials
from calib_jax._core.types import Array, ArrayLike
from calib_jax._core.weights import THINNING, check_mask, group_codes, is_mask
from calib_jax._core.words import SAME_SITE, class_called, either, percent, threshold
from calib_jax.base import Decision, Promise
from calib_jax.metrics._scoring import row_correct
from calib_jax.referral._search import Goal, search

_MOST_NAMED = 5


def errors_by_class(accepted: ArrayLike, errors: ArrayLike, names: Sequence[str]) -> str:
    """The classes with the most errors for their accepted cases, in words."""
    accepted, errors = np.asarray(accepted), np.asarray(errors)
    shown = np.argsort(-errors / np.maximum(accepted, 1), kind="stable")[: 2 * _MOST_NAMED]
    listed = ", ".join(f"{class_called(names[c])} ({errors[c]:,} of {accepted[c]:,})" for c in shown)
    return f"Errors among accepted cases, by true class{' (the worst)' if len(shown) < len(names) else ''}: {listed}."


def sacrifice_warning(accepted: ArrayLike, errors: ArrayLike, names: Sequence[str], max_risk: float) -> str | None:
    """About the classes whose accepted cases are clearly wrong more than twice as often as the limit."""
    from scipy.special import bdtrc

    accepted, errors = np.asarray(accepted, int), np.asarray(errors, int)
    chance = bdtrc(errors - 1, accepted, min(2 * max_risk, (1 + max_risk) / 2))
    worst = [c for c in np.argsort(chance, kind="stable") if errors[c] and chance[c] < 0.05 / math.sqrt(len(names))]
    if not worst:
        return None
    listed = "; ".join(
        f"{errors[c]:,} of {accepted[c]:,} accepted cases of {class_called(names[c])}" for c in worst[:_MOST_NAMED]
    )
    more = f", as are many of {len(worst) - _MOST_NAMED} more classes" if len(worst) > _MOST_NAMED else ""
    return (
        f"The limit on errors is for all classes together, and some pay for it: {listed} are wrong{more}. "
        f"To protect a class, use {either(command='--positive with --min-sensitivity', python='certify_triage')}."
    )


@register("certificate")
class Certificate(Decision):
    """The outcome of `certify`. Printing it explains it in words.

    Attributes:
        certified: whether a threshold was found.
        threshold: accept cases with confidence above this; infinite if not certified. Prefer `accepts`,
            which compares log-odds and so still works where float32 confidence has rounded to 1. With an
            `uncertainty` of your own, accept cases below it; -inf if not certified.
        coverage: the share of validation rows accepted.
        risk_bound: the upper bound on the error among accepted cases that the threshold was tested by. If not
            certified, the lowest found. The promise itself is about `max_risk`.
        class_accepted: [C], the accepted validation rows of each true class. None in files of format 1.
        exact_threshold: `threshold` with all its digits, for an `uncertainty` that float32 could not rank.
        class_errors: [C], those among them that were wrong.
        units: the number of rows, or of groups.
        least_units: the fewest that could be certified at all, were none of them wrong.
        needed_units: roughly how many it would take at the error rates seen; infinite if more would not help.
    """

    certified: Array
    threshold: Array
    coverage: Array
    risk_bound: Array
    units: Array
    needed_units: Array
    log_odds: Array  # or minus the uncertainty
    least_units: int = static()
    max_risk: float = static()
    confidence: float = static()
    grouped: bool = static()
    class_accepted: Array | None = None
    class_errors: Array | None = None
    by_uncertainty: bool = static(default=False)
    exact_threshold: float | None = static(default=None)

    def accepts(self, logits: ArrayLike, *, uncertainty: ArrayLike | None = None) -> Array:
        """For logits [..., C] from the same model and calibrator, whether each case is accepted.

        Give each row's `uncertainty` if, and only if, `certify` had one.

        Returns:
            Booleans [...], which are False for the cases that go to a person.
        """
        if self.by_uncertainty != (uncertainty is not None):
            raise ValueError(
                f"This was certified with{'' if self.by_uncertainty else 'out'} uncertainty=: do likewise."
            )
        logits = as_logits(logits)
        if uncertainty is not None:
            uncertainty = as_row_scores("uncertainty", uncertainty, logits.shape[:-1])
        if self.exact_threshold is not None and _is_wide(uncertainty):
            uncertainty = np.where(np.asarray(uncertainty) < self.exact_threshold, -np.inf, np.inf)
        return on_logits(_accepts, logits, PerRow(uncertainty), self.log_odds)

    def decide(self, logits: ArrayLike, *, uncertainty: ArrayLike | None = None) -> Array:
        return self.accepts(logits, uncertainty=uncertainty)

    def promises(self, class_names: Sequence[str] = ()) -> list[Promise]:
        return [Promise("error rate among accepted cases", self.max_risk, at_least=False)]

    def misses(self, logits: Array, labels: Array, *, uncertainty: ArrayLike | None = None) -> tuple[Any, Any]:
        uncertainty = None if uncertainty is None else as_row_scores("uncertainty", uncertainty).ravel()
        accepted, wrong = at_hand(self.accepts(logits, uncertainty=uncertainty), logits.argmax(axis=-1) != labels)
        return accepted[:, None], wrong[:, None]

    def columns(self, logits: ArrayLike, class_names: Sequence[str] = ()) -> dict[str, np.ndarray]:
        return {"decision": np.where(self.accepts(logits), "accept", "refer")}

    def _is_sound(self) -> bool:
        refers_all = np.asarray(self.log_odds) == np.inf
        return (
            bool((refers_all != np.asarray(self.certified)).all())
            and all_within((self.coverage, self.risk_bound), 0, 1.001)
            and np.asarray(self.class_accepted).shape == np.asarray(self.class_errors).shape
        )

    def _is_one_at_hand(self) -> bool:
        return is_concrete(self) and not np.ndim(self.certified)

    @property
    def _kind(self) -> str:
        return "referral"

    @property
    def _classes(self) -> int:
        return 0 if self.class_errors is None else len(self.class_errors)

    def _may_sacrifice(self, positive: Sequence[int]) -> bool:
        return True

    def _in_words(self, names: Sequence[str]) -> str:
        if self.units < 0:
            return "Not certified: the input held a bad value."
        counted = f"{int(self.units):,} {(unit := 'groups' if self.grouped else 'rows')}"
        goal = f"at most {percent(self.max_risk)} errors with {percent(self.confidence)} confidence"
        if self.certified:
            measure = "uncertainty below" if self.by_uncertainty else "confidence above"
            level = self._stated_threshold()
            rule = f"cases with {measure} {level}" if self.log_odds > -np.inf else "every case"
            per = (
                f"{PER_GROUP} Each group with an accepted case counts once, by its error rate."
                if self.grouped
                else "The promise is per case, and takes cases as independent."
            )
            text = (
                f"Certified on {counted}: accept {rule}, for {goal} (coverage {self.coverage:.1%}, risk bound "
                f"{self.risk_bound:.2%}). {per} {SAME_SITE}"
            )
            if self.class_errors is None:
                return text
            return f"{text}\n{errors_by_class(self.class_accepted, self.class_errors, names)}"
        if self.units < self.least_units:
            advice = f"{self.least_units:,} is the least that could do, and only if none of them were wrong."
        elif math.isinf(self.needed_units):
            advice = "Even the most confident cases were wrong too often, so more data is unlikely to help."
        else:
            advice = f"At the error rates seen it would take about {self.needed_units:,.0f} {unit}."
        return f"Not certified: {counted} cannot show {goal}. {advice}"

    def _stated_threshold(self) -> str:
        if self.exact_threshold is not None:
            return repr(self.exact_threshold)
        return threshold(float(self.threshold), up=not self.by_uncertainty)

    def _warning(self, names: Sequence[str]) -> str | None:
        if self.class_errors is None or self.units < 0:
            return None
        return sacrifice_warning(self.class_accepted, self.class_errors, names, self.max_risk)

    def _claim_names(self, names: Sequence[str]) -> list[str]:
        return [f"accept as {class_called(name)}" for name in names]

    def _claims(self, log_probs: np.ndarray) -> np.ndarray:
        is_top = log_probs.argmax(axis=1)[:, None] == np.arange(log_probs.shape[1])
        return np.asarray(self.accepts(log_probs))[:, None] & is_top

    def _columns_of_claims(self, first: np.ndarray, second: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
        accepted_as = np.select([first, second], list(names), "")
        return {"decision": np.where(first | second, "accept", "refer"), "accepted_as": accepted_as}

    def _limits(self, names: Sequence[str]) -> tuple[Limits, str]:
        if self.log_odds == -np.inf:
            return {}, "Every case is accepted."
        limit = float(self._stated_threshold())
        measure, side = ("uncertainty", "below") if self.by_uncertainty else ("calibrated confidence", "above")
        return {"accept": {side: limit}}, f"On the {measure}, accept {side} {limit!r}."

    def _settings(self, names: Sequence[str]) -> Figures:
        return {
            "per": "patient" if self.grouped else "case",
            "certified": bool(self.certified),
            "threshold": float(self.threshold) if self.certified else None,
            "max_risk": self.max_risk,
        }

    def _figures(self, cases: Judged, confidence: float) -> Figures:
        accepted = cases.counted[:, 0]
        wrong = accepted & cases.missed[:, 0]
        counts = {"accepted": int(accepted.sum()), "errors": int(wrong.sum())}
        return {"coverage": cases.mean(accepted), "risk": cases.mean(wrong, accepted)} | counts

    def _figures_in_words(self, overall: Figures, by_class: Mapping[str, Figures]) -> list[str]:
        if not self.certified:
            return ["The model has no certified threshold, so every case is referred."]
        errors = "" if overall["risk"] is None else f", with {overall['risk']:.2%} errors among them"
        accepted, wrong = ([part[key] for part in by_class.values()] for key in ("accepted", "errors"))
        sacrificed = sacrifice_warning(accepted, wrong, list(by_class), self.max_risk)
        return [
            f"The referral threshold accepts {overall['coverage']:.1%} of these cases{errors}.",
            errors_by_class(accepted, wrong, list(by_class)),
            *filter(None, [sacrificed]),
        ]


def certify(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    max_risk: float,
    confidence: float = 0.95,
    groups: ArrayLike | None = None,
    uncertainty: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Certificate:
    """The threshold with the most coverage for which the error among accepted cases is provably low.

    With probability `confidence` over the validation set, either nothing is certified or the true error
    rate among accepted cases is at most `max_risk`. That is for all classes together, so a rare class can
    be missed almost entirely. Outside `jit` that gives a warning, and `certify_triage` prevents it.

    The guarantee covers data drawn like the validation set, not a shifted site. The rows must not have
    been used to train the model or to fit its calibrator. docs/decisions.md has the argument.

    Args:
        logits: [N, C], where N may be any leading shape. Pixels of one image are not independent: group them.
        labels: [N].
        max_risk: the highest acceptable error rate, as a fraction.
        confidence: the probability with which the guarantee holds.
        groups: [N] patient ids, of any type, when rows are not independent. The risk is then the mean,
            over patients with an accepted case, of the error rate among their accepted cases.
        uncertainty: [N], a score of your own to use in place of confidence, such as
            `uncertainty.decompose(members).epistemic`. Cases with a high one are referred. NumPy's float64 is ranked
            with all its digits.
        weights: [N] of 0 and 1, to leave rows out. Unequal weights are refused, because the bound counts cases.

    Returns:
        A `Certificate`. Its `.certified` says whether a threshold was found, and `.accepts(logits)` gives a boolean for
        each row. If none was found, it accepts no row.

    Raises:
        ValueError: outside `jit`, if the labels look like the model's own predictions.

    Examples:
        >>> print(cj.referral.certify([[3.0, 0.0]] * 40, [0] * 40, max_risk=0.05))
        Not certified: 40 rows cannot show at most 5% errors with 95% confidence. 59 is the least ...
    """
    check_range("max_risk", max_risk, 1e-6, 0.999)
    check_range("confidence", confidence, 0.5, 1 - 1e-9)
    logits = as_logits(logits, ROWS)
    codes = None if groups is None else group_codes(groups, np.shape(labels))
    check_mask(weights, THINNING)
    uncertainty = None if uncertainty is None else _where_used(uncertainty, weights, np.shape(labels))
    # Inside jit even constants give a traced result, which cannot be put back on the scale.
    levels = _levels_lost_in_float32(uncertainty) if is_concrete(jax.device_put(0.0), logits, labels, weights) else None
    ranked = uncertainty if levels is None else np.searchsorted(levels, np.asarray(uncertainty)).astype(np.float32)
    found = on_labelled(
        _certify,
        logits,
        labels,
        weights,
        PerRow(codes),
        PerRow(ranked),
        max_risk=float(max_risk),
        confidence=float(confidence),
        most_groups=_rounded_group_count(codes),
    )
    check_true_labels(logits, labels, weights, codes)
    found._warn()
    return found if levels is None else _from_ranks(found, levels)


def _is_wide(scores: Any) -> bool:
    return isinstance(scores, np.ndarray) and scores.itemsize == 8


def _levels_lost_in_float32(uncertainty: Any) -> np.ndarray | None:
    """The distinct values in order, if float32 would take some of them for ties."""
    if not _is_wide(uncertainty):
        return None
    levels = np.unique(uncertainty).astype(float)
    sizes = np.abs(levels[np.isfinite(levels)])
    is_tied = np.diff(levels) < 4 * rounding(np.dtype(np.float32)) * np.abs(levels[1:]).clip(1 / HUGE, HUGE)
    return levels if is_tied.any() or sizes.max(initial=0) > HUGE else None


def _from_ranks(found: Certificate, levels: np.ndarray) -> Certificate:
    """A certificate on the positions among `levels`, put back on their scale."""
    if np.isinf(rank := float(found.threshold)):
        return found
    exact = float(levels[max(math.ceil(rank), 0)])
    below = np.nextafter(np.float32(np.clip(exact, -HUGE, HUGE)), -np.float32(np.inf))  # the safe side
    return dataclasses.replace(found, threshold=jnp.asarray(below), log_odds=jnp.asarray(-below), exact_threshold=exact)


def _where_used(uncertainty: ArrayLike, weights: ArrayLike | None, shape: tuple[int, ...]) -> Any:
    """The checked uncertainty. A row that is left out may hold NaN."""
    if weights is not None and is_concrete(uncertainty, weights):
        uncertainty, weights = as_numbers("uncertainty", uncertainty), as_weights(weights, shape)
        check_shape("uncertainty", uncertainty, shape, f"{list(shape)}, one number a row")
        in_place = jnp if on_accelerator(uncertainty) else np  # NumPy compiles nothing
        uncertainty = in_place.where(in_place.asarray(weights) > 0, uncertainty, 0)
    return as_row_scores("uncertainty", uncertainty, shape)


def _rounded_group_count(codes: ArrayLike | None) -> int | None:
    """An upper bound, where one is known. It is a power of two, so that other groups need no other compilation."""
    return max(4096, 1 << int(codes.max(initial=0)).bit_length()) if isinstance(codes, np.ndarray) else None


def _trust(logits: Array, uncertainty: Array | None) -> Array:
    if uncertainty is None:
        return top_log_odds(logits)
    return finite(-uncertainty.astype(logits.dtype)).reshape(logits.shape[:-1])


def _accepts(logits: Array, uncertainty: Array | None, cut: Array) -> Array:
    return _trust(logits, uncertainty) > cut


def _certify(
    logits: Array,
    labels: Array,
    weights: Array,
    codes: Array | None,
    uncertainty: Array | None,
    *,
    max_risk: float,
    confidence: float,
    most_groups: int | None,
) -> Certificate:
    trust, wrong = jax.lax.stop_gradient((_trust(logits, uncertainty), 1 - row_correct(logits, labels)))
    trust = jnp.where(weights > 0, trust, -jnp.inf)
    wrong = jnp.where(weights > 0, wrong, 0)
    most_units = len(trust) if most_groups is None else min(most_groups, len(trust))
    found = search(trust, wrong, codes, Goal(max_risk, 1 - confidence, most_units, least_scale=uncertainty is None))
    accepted, certified = trust > found.cut, found.cut < jnp.inf
    level = jnp.where(found.cut == -jnp.inf, 0, jnp.minimum(jax.nn.sigmoid(found.cut) + rounding(trust.dtype), 1))
    by_class = jnp.zeros(logits.shape[-1], jnp.int32).at[labels]
    certificate = Certificate(
        certified=certified,
        threshold=jnp.where(certified, level, jnp.inf) if uncertainty is None else -found.cut,
        coverage=(accepted.sum() / (weights > 0).sum()).astype(trust.dtype),
        risk_bound=found.risk_bound,
        units=found.units,
        needed_units=found.needed_units,
        log_odds=found.cut,
        least_units=least_trials(max_risk, 1 - confidence),
        max_risk=max_risk,
        confidence=confidence,
        grouped=codes is not None,
        class_accepted=by_class.add(accepted.astype(jnp.int32)),
        class_errors=by_class.add((accepted & (wrong > 0)).astype(jnp.int32)),
        by_uncertainty=uncertainty is not None,
    )
    return spoilt_unless(~jnp.isnan(trust).any() & is_mask(weights), certificate)
