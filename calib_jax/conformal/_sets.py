"""Split conformal prediction, and how good its sets are."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.audit import conformal_slack
from calib_jax._core.checks import as_logits, at_hand, check_count, check_fitted_on, check_range, is_concrete
from calib_jax._core.decision import PER_GROUP, Figures, Judged, Limits
from calib_jax._core.frozen import register, static
from calib_jax._core.guard import ROWS, PerRow, on_labelled, on_logits, on_unlabelled, spoilt_unless
from calib_jax._core.numerics import (
    HUGE,
    at_label,
    below_top,
    bin_sums,
    finite,
    in_row_blocks,
    ratio,
    top_class,
    weighted_mean,
)
from calib_jax._core.own_labels import check_true_labels
from calib_jax._core.types import Array, ArrayLike
from calib_jax._core.weights import THINNING, check_mask, group_codes, is_mask
from calib_jax._core.words import SAME_SITE, class_called, either, percent, setting, threshold
from calib_jax.base import Decision, Promise
from calib_jax.conformal._scores import NAMES, Score, quantiles, with_rounding
from calib_jax.conformal._strata import named_strata, positions_in, strata_called

_MOST_NAMED, _MOST_LISTED, _ENOUGH_TO_TELL = 10, 12, 30
_MASKED = 900.0  # the probability this far below the top is 0 even in float64, so such a logit is a mask
_FOR_FULL_SETS = "Smaller sets take a lower coverage, more labelled cases or a better model"
_WORTH_SAYING, _NEARLY_ALL = 0.005, 0.99  # shares of sets that are empty or full


@register("conformal_sets")
class Sets(Decision):
    """What `fit` returns. Printing it states its promise.

    `sets(logits)` gives booleans [..., C]: whether each class is in each row's set. If the fit had a `key`, call it as
    `sets(logits, key=key)` with a fresh one. Without one, it then gives the largest set that any key could. If it had
    `strata`, so must every call and audit: `sets(logits, strata=ids)`.

    Attributes:
        units: the number of rows, or of groups.
        least_units: the fewest, of each class if `by_class`, with which a class can ever be left out.
        strata: their names as text, if it was fitted with any.
        empty_share: of its sets for the rows that it was fitted on. Likewise `full_share`, with every class.
    """

    thresholds: Array  # [C] by class, or else [1]; with strata, a row of those for each
    units: Array
    alpha: float = static()
    score: str = static()
    penalty: float = static()
    free_classes: int = static()
    keep_top_class: bool = static()
    randomised: bool = static()
    num_classes: int = static()
    grouped: bool = static()
    class_units: Array | None = None  # shaped like the thresholds; None in files of format 2
    strata: tuple[str, ...] = static(default=())
    empty_share: Array | None = None
    full_share: Array | None = None
    impossible_depth: float = static(default=HUGE)  # how far below the top logit a class counts as impossible

    @property
    def by_class(self) -> bool:
        return np.shape(self.thresholds)[-1] > 1

    @property
    def least_units(self) -> int:
        return math.ceil(1 / self.alpha - 1 - 1e-9)

    def __call__(self, logits: ArrayLike, *, key: Array | None = None, strata: ArrayLike | None = None) -> Array:
        """Make a set for each row of logits [..., C].

        Returns:
            Booleans [..., C], which say whether each class is in each row's set.
        """
        logits = as_logits(logits)
        check_fitted_on(logits, self.num_classes, np.shape(self.units))
        key, positions = key if self.randomised else None, self._positions(strata, logits.shape[:-1])
        return on_logits(_members, logits, self, key, PerRow(positions), exact_rows=_draws_depend_on_count(key))

    def decide(self, logits: ArrayLike, *, key: Array | None = None, strata: ArrayLike | None = None) -> Array:
        return self(logits, key=key, strata=strata)

    def promises(self, class_names: Sequence[str] = ()) -> list[Promise]:
        """One for each threshold. Coverage is promised on average over fits, so each has some slack."""
        names = [f"coverage of {class_called(name)}" for name in self._named(class_names)]
        names = names if self.by_class else ["coverage"]
        names = [f"{name} in {strata_called([stratum])}" for stratum in self.strata for name in names] or names
        evenly = np.full(len(names), int(self.units) / len(names))
        slacks = conformal_slack(self.alpha, evenly if self.class_units is None else np.ravel(self.class_units) + 0.0)
        return [Promise(name, round(1 - self.alpha, 12), slack=x) for name, x in zip(names, slacks, strict=True)]

    def misses(
        self, logits: Array, labels: Array, *, key: Array | None = None, strata: ArrayLike | None = None
    ) -> tuple[Any, Any]:
        options = self._with_strata(strata)
        members, labels = at_hand(self(logits, key=key, **(options or {"strata": strata})), labels)
        is_label = labels[:, None] == np.arange(self.num_classes)[None]
        if self.strata:
            promise = (
                options["strata"].values * self.num_classes + labels if self.by_class else options["strata"].values
            )
            counted = promise[:, None] == np.arange(self.thresholds.size)[None]
            return counted, counted & (is_label & ~members).any(axis=1, keepdims=True)
        if self.by_class:
            return is_label, ~members
        missed = (is_label & ~members).any(axis=1, keepdims=True)
        return missed | True, missed

    def columns(
        self, logits: ArrayLike, class_names: Sequence[str] = (), *, strata: ArrayLike | None = None
    ) -> dict[str, np.ndarray]:
        members, names = np.asarray(self(logits, strata=strata)), np.array(self._named(class_names), object)
        packed = np.packbits(members, axis=1)
        _, first, kind = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_index=True, return_inverse=True)
        texts = np.array([" | ".join(names[members[row]]) for row in first], np.dtypes.StringDType())
        return {"set": texts[kind], "set_size": members.sum(axis=1)}

    def _with_strata(self, strata: Any) -> dict[str, Any]:
        return {"strata": positions_in(self.strata, strata)} if self.strata and strata is not None else {}

    def _positions(self, strata: Any, shape: tuple[int, ...]) -> Any:
        if self.strata and strata is None:
            remedy = either(
                command="Fit the model with --coverage-by.",
                python="Pass strata=, or for files fit the model with coverage_by=.",
            )
            raise ValueError(
                f"These sets have a threshold for each stratum ({strata_called(self.strata)}), so they need each "
                f"row's. {remedy}"
            )
        if strata is not None and not self.strata:
            raise ValueError(
                "These sets were fitted without strata, so they promise nothing for one. Fit with strata=."
            )
        return positions_in(self.strata, strata, shape).values if self.strata else None

    def _is_sound(self) -> bool:
        strata = [len(self.strata)] * bool(self.strata)
        shapes = [(*np.shape(self.units), *strata, count) for count in (1, self.num_classes)]
        return np.shape(self.thresholds) in shapes and self.score in NAMES and 0 < self.alpha < 1

    def _is_one_at_hand(self) -> bool:
        return is_concrete(self) and not np.ndim(self.units)

    @property
    def _kind(self) -> str:
        return "sets"

    @property
    def _strata(self) -> tuple[str, ...]:
        return self.strata

    @property
    def _holds_at_any_prevalence(self) -> bool:
        return self.by_class

    def _may_sacrifice(self, positive: Sequence[int]) -> bool:
        return not self.by_class

    def _in_words(self, names: Sequence[str]) -> str:
        if self.units < 0:
            return "No conformal sets: the input held a bad value."
        level = percent(1 - self.alpha)
        if self.grouped:
            drawn = "that has a given class, and one of its cases of it" if self.by_class else "and one of its cases"
            promise = (
                f"take a new group at random {drawn}. That case's set holds the true class with a chance of at least "
                f"{level}. {PER_GROUP} So it may hold for far fewer than {level} of all cases if the hard ones come "
                "from a few groups."
            )
        else:
            promise = (
                f"they hold the true class in at least {level} of cases "
                f"{'of each class' if self.by_class else 'overall, though not of each class'}. The promise is per "
                "case, and takes cases as independent."
            )
        within = f" It holds within each stratum, here {strata_called(self.strata)}." if self.strata else ""
        extremes = empty_and_full_in_words(float(self.empty_share or 0), float(self.full_share or 0))
        extremes = f" Among the cases that they were fitted on: {extremes}" if extremes else ""
        return (
            f"Conformal sets ({self.score.upper()}) from {int(self.units):,} {'groups' if self.grouped else 'rows'}: "
            f"{promise}{within} That is on average over cases and fits, not for a given case. {SAME_SITE}{extremes}"
        )

    def _warning(self, names: Sequence[str]) -> str | None:
        is_lacking = np.asarray(self.thresholds) == np.inf
        if not is_lacking.any():
            return self._warning_of_full_sets()
        need = (
            f"Coverage of {percent(1 - self.alpha)} takes {self.least_units:,} {'groups' if self.grouped else 'rows'}"
        )
        if self.strata:
            small = strata_called([self.strata[s] for s in np.flatnonzero(is_lacking.any(axis=1))])
            if self.by_class:
                return f"{need} of each class in each stratum, so in {small} every set holds the classes with fewer."
            return f"{need} in each stratum, so in {small} every set holds every class. Merge strata, or label more."
        lacking = np.flatnonzero(is_lacking)
        if not self.by_class:
            return f"{need} and there are {int(self.units):,}, so every set holds every class."
        more = f" and {len(lacking) - _MOST_NAMED} more" if len(lacking) > _MOST_NAMED else ""
        named = ", ".join(class_called(names[c]) for c in lacking[:_MOST_NAMED])
        return f"{need} of each class, so every set holds {named}{more}."

    def _warning_of_full_sets(self) -> str | None:
        if self.full_share is None or not self.full_share >= _NEARLY_ALL or self.units < _ENOUGH_TO_TELL:
            return None
        remedy = "Pass a key, or use score='lac'" if self.score != "lac" and not self.randomised else _FOR_FULL_SETS
        return f"{self.full_share:.0%} of these sets hold every class, which says nothing. {remedy}."

    def _warning_on(self, log_probs: np.ndarray, labels: np.ndarray, names: Sequence[str], strata: Any) -> str | None:
        if self.by_class or (self.strata and strata is None):
            return None
        missed = self._checked_misses(log_probs, labels, **self._with_strata(strata))[1].any(axis=1)
        counts, misses = np.bincount(labels), np.bincount(labels, missed)
        present = np.flatnonzero(counts).tolist()
        return self._uncovered({names[c]: (1 - misses[c] / counts[c], counts[c]) for c in present})

    def _uncovered(self, classes: Mapping[str, tuple[float, int]]) -> str | None:
        """About the class that they clearly fail most, given each one's coverage and rows."""
        failed = [(x, name) for name, (x, rows) in classes.items() if x < 1 - self.alpha - 0.1 - 1.5 / rows**0.5]
        if self.by_class or not failed:
            return None
        share, name = min(failed)
        return (
            f"Only {share:.1%} of the cases of {class_called(name)} are in their set. "
            "To protect each class, use --coverage-by-class (in Python, by_class=True)."
        )

    def _claim_names(self, names: Sequence[str]) -> list[str]:
        return [] if self.strata else [f"leave {class_called(name)} out of the set" for name in names]

    def _claims(self, log_probs: np.ndarray) -> np.ndarray:
        return ~np.asarray(self(log_probs))

    def _columns_of_claims(self, first: np.ndarray, second: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
        return {"set": np.select([first & second, first, second], ["", *names[::-1]], " | ".join(names))}

    def _limits(self, names: Sequence[str]) -> tuple[Limits, str]:
        if self.score != "lac":
            return (
                {},
                f"A set of {self.score.upper()} depends on the whole row, not on a threshold for one probability.",
            )
        beyond_any_tie = [math.exp(-x * (1 + 1e-5)) for x in self.thresholds.tolist()]
        claims = self._claim_names(names) if self.by_class else ["leave a class out of the set"]
        limits = {x: {"below": float(threshold(p, up=False))} for x, p in zip(claims, beyond_any_tie, strict=True)}
        rules = [f"{claim} below {limit['below']!r}" for claim, limit in limits.items()]
        listed = ", ".join(rules[:_MOST_LISTED]) + ", ..." * (len(rules) > _MOST_LISTED)
        return (
            limits,
            f"On each class's calibrated probability, {listed}.{' The top class stays.' * self.keep_top_class}",
        )

    def _undecided(self, names: Sequence[str]) -> dict[str, Any]:
        return {"set": " | ".join(self._named(names)), "set_size": self.num_classes}

    def _outcomes(self, log_probs: np.ndarray, **options: Any) -> np.ndarray:
        return np.asarray(self(log_probs, **options)).sum(axis=1)

    def _settings(self, names: Sequence[str]) -> Figures:
        return {
            "per": "patient" if self.grouped else "case",
            "min_coverage": round(1 - self.alpha, 12),
            "by_class": self.by_class,
            "strata": list(self.strata),
        }

    def _figures(self, cases: Judged, confidence: float) -> Figures:
        sizes, covered = cases.outcomes, ~(cases.counted & cases.missed).any(axis=1)
        extremes = {"empty": cases.mean(sizes == 0), "full": cases.mean(sizes == self.num_classes)}
        return {"coverage": cases.mean(covered), "mean_size": cases.mean(sizes)} | extremes

    def _figures_in_words(self, overall: Figures, by_class: Mapping[str, Figures]) -> list[str]:
        covered = {name: (part["coverage"], part["rows"]) for name, part in by_class.items()}
        worst = min(covered, key=lambda name: covered[name][0])
        sentence = (
            f"The conformal sets hold the true class in {overall['coverage']:.1%} of these cases, and least often for "
            f"{class_called(worst)} ({covered[worst][0]:.1%}). They have {overall['mean_size']:.2f} classes on "
            f"average. The promise is {percent(1 - self.alpha)} per {'group' if self._is_per_patient else 'case'}, "
            f"{'for each class' if self.by_class else 'over all classes together'}"
            f"{', within each stratum' * bool(self.strata)}."
        )
        extremes = empty_and_full_in_words(overall["empty"], overall["full"])
        return list(filter(None, [sentence, extremes, self._uncovered(covered)]))


def empty_and_full_in_words(empty: float, full: float) -> str:
    """What to say of these shares of empty and of full sets. It is blank if there are hardly any."""
    sentences = []
    if empty >= _WORTH_SAYING:
        sentences.append(f"{empty:.1%} of the sets are empty, and each of those is a miss.")
        sentences.append(f"{setting(keep_top_class=True)} prevents that.")
    if full >= _WORTH_SAYING:
        sentences.append(f"{full:.1%} of the sets hold every class, and so rule nothing out.")
    if full > 0.5:
        sentences.append(f"{_FOR_FULL_SETS}.")
    return " ".join(sentences)


def fit(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    alpha: float,
    score: str = "lac",
    by_class: bool = False,
    groups: ArrayLike | None = None,
    key: Array | None = None,
    keep_top_class: bool = False,
    penalty: float = 0.01,
    free_classes: int = 1,
    weights: ArrayLike | None = None,
    strata: ArrayLike | None = None,
    num_strata: int | None = None,
) -> Sets:
    """Sets that hold the true class with probability at least 1 - `alpha`, for data like these rows.

    A set has the classes whose score is at most the ceil((N + 1)(1 - alpha))-th smallest of the true classes' scores
    here. The rows must not have been used to train the model or to fit its calibrator. With too few, every set has
    every class, and outside `jit` there is a warning. A class whose logit is -inf, or a mask such as -1e9, is left out,
    unless so many labels fell on such classes that the coverage needs them. docs/decisions.md has the argument.

    Args:
        logits: [N, C], where N may be any leading shape.
        labels: [N].
        alpha: the share of sets that may miss, such as 0.1.
        score: "lac" is 1 - p, which gives the smallest sets. "aps" is the total probability of the classes at least
            as probable, which covers hard cases better. "raps" adds `penalty` for each of those past `free_classes`.
        by_class: keep the promise for each true class, with a threshold for each.
        groups: [N] patient ids. The promise is then for a random case of a new patient.
        key: makes APS and RAPS count a random part of a class's own probability, as published. Without it they count
            all, so that the most confident rows get an empty set: give them a key, or `keep_top_class`.
        keep_top_class: put the top class in every set, so that none is empty. Coverage can only rise.
        penalty: for "raps".
        free_classes: for "raps".
        weights: [N] of 0 and 1, to leave rows out. Unequal weights are refused, because the bound counts cases.
        strata: [N] numbers or names, such as each row's site, sex or number of options. The promise then holds within
            each stratum. One that is too small, or that is new when the sets are used, gets every class and a warning.
        num_strata: needed only where `strata` are traced, as under `jit`. They must then lie in 0..num_strata - 1.

    Returns:
        A `Sets`. Calling it on logits [..., C] gives booleans [..., C], which say whether each class is in each row's
        set.

    Raises:
        ValueError: outside `jit`, if the labels look like the model's own predictions.

    Examples:
        >>> logits = cj.from_probs([[0.6, 0.3, 0.1]] * 20)
        >>> cj.conformal.fit(logits, [0] * 13 + [1] * 6 + [2], alpha=0.1)(logits[0]).tolist()
        [True, True, False]

    References:
        Sadinle, Lei and Wasserman, Least ambiguous set-valued classifiers with bounded error levels, 2019. Romano,
        Sesia and Candès, Classification with valid and adaptive coverage, 2020. Angelopoulos, Bates, Malik and Jordan,
        Uncertainty sets for image classifiers using conformal prediction, 2021. Lee, Barber and Willett,
        Distribution-free inference with hierarchical data, 2023.
    """
    check_range("alpha", alpha, 1e-9, 1 - 1e-9)
    check_range("penalty", penalty, 0, 1e6)
    check_count("free_classes", free_classes, least=0)
    if score not in NAMES:
        raise ValueError(f"score must be one of {', '.join(NAMES)}, got {score!r}.")
    logits = as_logits(logits, ROWS)
    codes = None if groups is None else group_codes(groups, np.shape(labels))
    check_mask(weights, THINNING)
    names, positions = ((), None) if strata is None else named_strata(strata, np.shape(labels), num_strata)
    key = None if score == "lac" else key
    sets = on_labelled(
        _fit,
        logits,
        labels,
        weights,
        PerRow(codes),
        key,
        PerRow(positions),
        exact_rows=_draws_depend_on_count(key),
        names=names,
        alpha=float(alpha),
        score=Score(score, float(penalty), int(free_classes), _MASKED),
        by_class=bool(by_class),
        keep_top_class=bool(keep_top_class),
    )
    check_true_labels(logits, labels, weights, codes)
    sets._warn()
    return sets


def _draws_depend_on_count(key: Array | None) -> bool:
    """Whether extra rows would change the other rows' draws. With JAX's default generator they do not."""
    if key is None:
        return False
    return not jax.threefry_partitionable.value or jax.random.key_impl(key) != "threefry2x32"


def _members(logits: Array, sets: Sets, key: Array | None, strata: Array | None) -> Array:
    rows = jax.lax.stop_gradient(logits).reshape(-1, sets.num_classes)
    if key is None:
        draws = jnp.full_like(rows[:, 0], not sets.randomised)
    else:
        draws = jax.random.uniform(jax.random.fold_in(key, 1), rows.shape[:1], rows.dtype)
    score = Score(sets.score, sets.penalty, sets.free_classes, sets.impossible_depth)
    thresholds = sets.thresholds.astype(rows.dtype)

    def of_block(rows: Array, draws: Array, *strata: Array) -> Array:
        # The last row, which position -1 picks, is for a new stratum. It is NaN if the fit was spoilt.
        limits = jnp.concatenate([thresholds, jnp.abs(thresholds[:1]) + jnp.inf])[strata] if strata else thresholds
        members = score.within(rows, limits, draws)
        if sets.class_units is not None:  # sets of format 2 do not rank impossible classes last
            members = score.without_impossible(members, rows, limits)
        return members | ((below_top(rows) == 0) & (sets.units > 0)) if sets.keep_top_class else members

    return in_row_blocks(of_block, rows, draws, *([] if strata is None else [strata])).reshape(logits.shape)


def _fit(
    logits: Array,
    labels: Array,
    weights: Array,
    codes: Array | None,
    key: Array | None,
    strata: Array | None,
    *,
    names: tuple[str, ...],
    alpha: float,
    score: Score,
    by_class: bool,
    keep_top_class: bool,
) -> Sets:
    logits, classes = jax.lax.stop_gradient(logits), logits.shape[-1]
    draws = jnp.ones_like(logits[:, 0])
    if key is not None:
        draws = jax.random.uniform(jax.random.fold_in(key, 0), labels.shape, logits.dtype)
    scores = in_row_blocks(score.at_labels, logits, labels, draws)
    width = classes if by_class else 1
    used, shape = weights > 0, (len(names), width) if names else (width,)
    count, cells = math.prod(shape), labels * by_class + (0 if strata is None else strata * width)
    # Rows that are left out form a last stratum, which is then dropped.
    thresholds, class_units = quantiles(scores, jnp.where(used, cells, count), count + 1, codes, alpha)
    units = used if codes is None else jax.ops.segment_max(used.astype(jnp.int32), codes, len(codes)) > 0
    sets = Sets(
        thresholds[:-1].reshape(shape),
        units.sum(dtype=jnp.int32),
        alpha,
        score.name,
        score.penalty,
        score.free_classes,
        impossible_depth=score.impossible_depth,
        keep_top_class=keep_top_class,
        randomised=key is not None,
        num_classes=classes,
        grouped=codes is not None,
        class_units=class_units[:-1].reshape(shape),
        strata=names,
    )
    ends = _members(logits, sets, key, strata) if by_class else _ends_of_sets(logits, sets, score, draws, strata)
    empty, full = (weighted_mean(x, jax.lax.stop_gradient(weights)) for x in (~ends.any(axis=1), ends.all(axis=1)))
    sets = dataclasses.replace(sets, empty_share=empty, full_share=full)
    return spoilt_unless(is_mask(weights) & ((cells >= 0) | ~used).all(), sets)


def _ends_of_sets(logits: Array, sets: Sets, score: Score, draws: Array, strata: Array | None) -> Array:
    """[N, 2]: whether each set has its most and its least probable class. With one threshold, the rest lie between."""
    limits = with_rounding(sets.thresholds[0] if strata is None else sets.thresholds[strata, 0])

    def scores_at_ends(rows: Array, draws: Array) -> list[Array]:
        return [score.at_labels(rows, top_class(x), draws) for x in (rows, -finite(rows))]

    has_top, has_bottom = (scores <= limits for scores in in_row_blocks(scores_at_ends, logits, draws))
    return jnp.stack([has_top | sets.keep_top_class, has_bottom], axis=1)


def coverage(sets: ArrayLike, labels: ArrayLike, *, by_class: bool = False, weights: ArrayLike | None = None) -> Array:
    """The share of `sets`, booleans [N, C], that hold their label.

    Returns:
        A scalar from 0 to 1. With `by_class` it is [C], with NaN for a class that has no row.

    Examples:
        >>> float(cj.conformal.coverage([[True, True], [True, False]], [1, 1]))
        0.5
    """
    return on_labelled(_coverage, _as_logits(sets), labels, weights, by_class=bool(by_class))


def set_size(sets: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """The mean number of classes in `sets`, booleans [N, C].

    Returns:
        A scalar from 0 to C.

    Examples:
        >>> float(cj.conformal.set_size([[True, True], [True, False]]))
        1.5
    """
    return on_unlabelled(_size, _as_logits(sets), weights)


def _as_logits(sets: ArrayLike) -> Any:
    """0 for a member and -1 for the rest, which the guard takes."""
    if (sets := as_logits(sets, ROWS, "sets")).dtype != bool:
        raise TypeError(f"sets must be booleans, as fit(...)(logits) gives, got dtype {sets.dtype}.")
    return sets.astype(jnp.int8) - 1


def _coverage(members: Array, labels: Array, weights: Array, *, by_class: bool) -> Array:
    hits = at_label(members, labels) + 1
    if by_class:
        held, total = (bin_sums(x, labels, members.shape[-1]) for x in (weights * hits, weights))
        return ratio(held, total)
    return weighted_mean(hits, weights)


def _size(members: Array, weights: Array) -> Array:
    return weighted_mean((members + 1).sum(axis=-1), weights)
