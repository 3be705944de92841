"""How much of a metric is sampling noise."""

import functools
import inspect
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from calib_jax._core.batches import one_behind
from calib_jax._core.checks import as_logits, check_count, check_range, warn
from calib_jax._core.compiling import snapshot
from calib_jax._core.frozen import is_builtin
from calib_jax._core.guard import ROWS, on_logits
from calib_jax._core.numerics import bin_index, confidence
from calib_jax._core.progress import progress_bar
from calib_jax._core.types import ArrayLike
from calib_jax._core.weights import (
    FEWEST_UNITS,
    effective_size,
    group_codes,
    percentile_ends,
    resampled_weights,
    sampling_weights,
)
from calib_jax.metrics import (
    accuracy,
    auroc,
    balanced_accuracy,
    brier,
    classwise_ece,
    debiased_ece,
    ece,
    equal_mass_ece,
    mce,
    nll,
    smooth_ece,
)

_SCORES_AT_ONCE = 8_000_000
_MANY_UNITS, _FEWEST_WEIGHTED_UNITS, _FEWEST_OF_A_CLASS = 300, 20, 30
# A resample doubles the noise's variance, so it shows sqrt(2) - 1 of the inflation: a factor of 2.4 on average, and
# more in the very samples whose noise is largest. A bias under this share of the resamples' spread is left alone.
_BIAS_FACTOR, _LEAST_BIAS = 4, 0.15
_SHARES = (accuracy, balanced_accuracy, auroc)
_NOT_NEGATIVE = (nll, brier, ece, equal_mass_ece, classwise_ece, debiased_ece)
_WITHOUT_INTERVAL = (mce, smooth_ece)


class Interval(NamedTuple):
    estimate: Any
    low: Any
    high: Any


def bootstrap(
    statistic: Callable[..., Any],
    *arrays: ArrayLike,
    groups: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    num_resamples: int = 1000,
    confidence: float = 0.95,
    seed: int = 0,
) -> Interval:
    """An interval for `statistic(*arrays, weights=...)`, by the percentile bootstrap. Not for use under `jit`.

    A resample is a vector of row weights, so a statistic that compares two models on the same rows gets a
    paired interval. Plain percentiles are too narrow in two cases, and are then widened:

    - A few rows carry the figure, as with weights, under 300 rows or groups, or the AUROC of a rare class. Each end
      then allows for one more row of the most telling kind.
    - Noise inflates the figure, as it does ECE. The resamples then lie above the estimate, and the lower end moves
      down by four times that bias.

    Args:
        statistic: a metric, or a function of metrics that passes `weights` on. It may return a pytree.
        arrays: its arguments. The last, usually the labels, gives the number of rows. With labels
            [N, H, W], an image is a row: a metric of ours spreads its weight over the pixels.
        groups: [N] patient ids, to resample whole patients.
        weights: [N] sampling weights. Pass them here: the interval cannot allow for any that hide in `statistic`.
        num_resamples: how many resamples.
        confidence: the interval's level.
        seed: fixes the resamples.

    Returns:
        `.estimate`, `.low` and `.high`, each shaped like the statistic. Where no interval would hold its level, the
        ends are NaN, and a warning says why.

    Examples:
        >>> logits, labels = [[1.0, -1.0]] * 100, [0] * 80 + [1] * 20
        >>> interval = cj.uncertainty.bootstrap(cj.metrics.accuracy, logits, labels)
        >>> bool(interval.low < 0.8 < interval.high)
        True
    """
    check_count("num_resamples", num_resamples, least=2)
    check_range("confidence", confidence, 0, 1)
    if not arrays:
        raise TypeError("bootstrap needs the statistic's arguments, as in bootstrap(metrics.nll, logits, labels).")
    arrays = tuple(np.asarray(x) if isinstance(x, list) else x for x in arrays)
    function, labels = _unwrapped(statistic), _labels_among(arrays)
    if labels is not None and labels.ndim > 1 and not is_builtin(function):
        labels = None  # a statistic of the user's gets one weight an image
    rows = _Rows.of((len(arrays[-1]),) if labels is None else labels.shape, labels, groups, weights)

    def measured(copies: Any) -> Any:
        return jax.tree.map(np.asarray, statistic(*arrays, weights=rows.spread(copies).astype(np.float32)))

    estimate = measured(1)
    if reason := _why_no_interval(function, rows, measured):
        warn(f"{reason} So there is no interval, and its ends are NaN.")
        unknown = jax.tree.map(lambda x: np.full(x.shape, np.nan), estimate)
        return Interval(estimate, unknown, unknown)
    resamples = (rows.spread(copies) for copies, _ in resampled_weights(rows.codes, rows.labels, seed))
    samples = _resampled(statistic, arrays, resamples, num_resamples, num_resamples)
    if undefined := max(np.isnan(x).sum(axis=0).max() for x in jax.tree.leaves(samples)):
        warn(f"The statistic was NaN in {undefined:,} of {num_resamples:,} resamples, which were left out.")
    if function in _SHARES:
        with_one_more = _with_a_hit_or_a_miss(function, estimate, rows)
    elif rows.are_few:
        heaviest = np.argsort(-rows.unit_weights, kind="stable")[:num_resamples]
        doubled = (rows.spread(1 + (rows.codes == unit)) for unit in heaviest)
        with_one_more = _resampled(statistic, arrays, doubled, len(heaviest), num_resamples)
    else:
        with_one_more = jax.tree.map(lambda x: x[None], estimate)
    ends = functools.partial(_ends, level=_as_students(confidence, rows), seed=seed)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # NumPy's word for a NaN
        both = jax.tree.map(ends, estimate, samples, with_one_more)
    if function in (*_SHARES, *_NOT_NEGATIVE):
        both = both.clip(0, np.inf if function is nll else 2 if function is brier else 1)
    return Interval(estimate, *(jax.tree.map(lambda x, end=end: x[end], both) for end in (0, 1)))


class _Rows(NamedTuple):
    """The rows, or pixels, of weight above 0, flat. A unit is a row or a group, and is resampled whole."""

    used: np.ndarray  # in the shape of the statistic's weights
    codes: np.ndarray  # of their units, from 0
    weights: np.ndarray
    labels: np.ndarray | None

    @classmethod
    def of(cls, shape: tuple[int, ...], labels: Any, groups: ArrayLike | None, weights: ArrayLike | None) -> "_Rows":
        given: Any = np.ones(shape[0]) if weights is None else sampling_weights(weights, shape[0])
        codes, each = (np.repeat(x, math.prod(shape[1:])) for x in (group_codes(groups, shape[0]), given))
        used = each > 0
        codes = np.unique(codes[used], return_inverse=True)[1]
        return cls(used.reshape(shape), codes, each[used], None if labels is None else labels.ravel()[used])

    def spread(self, copies: Any) -> np.ndarray:
        """The statistic's weights, for so many copies of each row."""
        weights = np.zeros(self.used.shape)
        weights[self.used] = copies * self.weights
        return weights

    @property
    def unit_weights(self) -> np.ndarray:
        return np.bincount(self.codes, self.weights)

    @property
    def is_weighted(self) -> bool:
        return bool(np.ptp(self.weights) > 0)

    @property
    def are_few(self) -> bool:
        return self.is_weighted or effective_size(self.unit_weights) < _MANY_UNITS

    def by_class(self) -> dict[int, np.ndarray]:
        """For each class, the weights of the units that have it."""
        labels = np.zeros_like(self.codes) if self.labels is None else self.labels
        totals = {int(c): np.bincount(self.codes[labels == c], self.weights[labels == c]) for c in np.unique(labels)}
        return {label: x[x > 0] for label, x in totals.items()}


def _unwrapped(statistic: Callable[..., Any]) -> Callable[..., Any]:
    """The function within any `partial` and `jax.jit`."""
    statistic = inspect.unwrap(statistic, stop=inspect.isfunction)
    if not isinstance(statistic, functools.partial):
        return statistic
    if statistic.keywords.get("weights") is not None:
        raise TypeError("The resamples would replace the statistic's own weights. Pass them as bootstrap(weights=...).")
    return _unwrapped(statistic.func)


def _why_no_interval(function: Callable[..., Any], rows: _Rows, measured: Callable[[Any], Any]) -> str | None:
    if (units := len(rows.unit_weights)) < FEWEST_UNITS:
        return f"An interval takes at least {FEWEST_UNITS} rows or groups, got {units}."
    if rows.is_weighted and (effective := effective_size(rows.unit_weights)) < _FEWEST_WEIGHTED_UNITS:
        return f"With their weights, the rows count as {effective:.1f}, and it takes {_FEWEST_WEIGHTED_UNITS}."
    if function in _WITHOUT_INTERVAL:
        return "Noise inflates this metric by more than resamples show. Use ece, or predictions.evaluate."
    # Among many classes, a rare one matters only to a statistic that gives each the same weight.
    has_two_classes = rows.labels is not None and len(np.unique(rows.labels)) == 2
    if function in (auroc, balanced_accuracy) or (has_two_classes and function is not accuracy):
        rarest, count = min(((label, len(x)) for label, x in rows.by_class().items()), key=lambda pair: pair[1])
        if count < FEWEST_UNITS:
            return f"Class {rarest} has under {FEWEST_UNITS} rows or groups, and resamples cannot show how so few vary."
        if count < _FEWEST_OF_A_CLASS and not is_builtin(function) and _ignores_its_share(rarest, rows, measured):
            return (
                f"The statistic rests on the {count} rows or groups of class {rarest}, too few for plain resamples. "
                "Pass metrics.auroc or metrics.balanced_accuracy itself, whose interval allows for that."
            )
    return None


def _ignores_its_share(label: int, rows: _Rows, measured: Callable[[Any], Any]) -> bool:
    """As AUROC and sensitivity do, for which a rare class then counts as much as a common one."""
    doubled = measured(1 + (rows.labels == label))
    return jax.tree.all(jax.tree.map(functools.partial(np.allclose, rtol=1e-5, atol=1e-6), measured(1), doubled))


def _with_a_hit_or_a_miss(function: Callable[..., Any], estimate: np.ndarray, rows: _Rows) -> np.ndarray:
    """A share with one more unit that scores 0 or 1, which the sample may lack. It is as heavy as the heaviest."""
    parts = [rows.unit_weights] if function is accuracy else list(rows.by_class().values())
    pull = max(x.max() / (x.sum() + x.max()) for x in parts)
    if function is balanced_accuracy or len(parts) > 2:  # a mean over the classes
        return estimate + pull / len(parts) * np.array([-1, 1])
    return estimate + pull * (np.array([0, 1]) - estimate)


def _as_students(confidence: float, rows: _Rows) -> float:
    """The level at which the percentiles of few units reach as far as Student's interval does."""
    from scipy.special import ndtr, stdtrit

    if not rows.are_few:
        return confidence
    count = max(effective_size(rows.unit_weights), 2)
    return 2 * ndtr(stdtrit(count - 1, (1 + confidence) / 2) * math.sqrt(count / (count - 1))) - 1


def _ends(estimate: Any, samples: np.ndarray, with_one_more: np.ndarray, *, level: float, seed: int) -> np.ndarray:
    """[2, ...]. The further unit has the exponential weight that makes a share's interval Clopper and Pearson's."""
    from scipy.special import ndtri

    estimate, samples = np.asarray(estimate, float), np.asarray(samples, float)
    moves = np.nan_to_num(with_one_more - estimate, posinf=0, neginf=0)
    copies = np.random.default_rng(seed).exponential(size=(len(samples),) + (1,) * estimate.ndim)
    low = percentile_ends(samples + copies * moves.min(axis=0, initial=0), level)[0]
    high = percentile_ends(samples + copies * moves.max(axis=0, initial=0), level)[1]
    bias, spread = np.nanmean(samples, axis=0) - estimate, np.nanstd(samples, axis=0)
    is_biased = (np.abs(bias) > max(_LEAST_BIAS, 3 / math.sqrt(len(samples))) * spread) & (spread > 0)
    far_end = estimate - _BIAS_FACTOR * bias - np.sign(bias) * ndtri((1 + min(level, 1 - 1e-9)) / 2) * spread
    far_end = np.where(is_biased, far_end, np.nan)
    return np.stack([np.fmin(low, far_end), np.fmax(high, far_end)])


def _labels_among(arrays: tuple) -> np.ndarray | None:
    """The last array, if it is whole numbers with one for each row of some logits."""
    last = np.asarray(arrays[-1])
    has_logits = any(np.shape(x)[-1 - last.ndim : -1] == last.shape for x in jax.tree.leaves(arrays[:-1]))
    return last if last.dtype.kind in "biu" and has_logits else None


def _resampled(
    statistic: Callable[..., Any], arrays: tuple, resamples: Iterator[np.ndarray], count: int, most: int
) -> Any:
    """The statistic for `count` vectors of weights. Calls with the same `most` at a time share a compilation."""

    def of_each(arrays: tuple, weights: jax.Array) -> Any:
        return jax.vmap(lambda row_weights: statistic(*arrays, weights=row_weights))(weights)

    at_once = int(np.clip(_SCORES_AT_ONCE // sum(map(np.size, jax.tree.leaves(arrays))), 1, most))
    arrays = jax.device_put(arrays)

    def results(bar: Any) -> Iterator[Any]:
        run = None
        for _ in range(0, count, at_once):
            weights = np.array(list(itertools.islice(resamples, at_once)), np.float32)
            weights = np.resize(weights, (at_once, *weights.shape[1:]))
            run = run or snapshot(of_each, arrays, weights)
            yield run(arrays, weights)
            bar.update(at_once)

    with progress_bar("Resampling", count) as bar:
        parts = list(map(jax.device_get, one_behind(results(bar))))
    return jax.tree.map(lambda *x: np.concatenate(x)[:count], *parts)


def ece_floor(logits: ArrayLike, *, num_bins: int = 15, num_draws: int = 200, seed: int = 0) -> float:
    """The ECE that a perfectly calibrated model with these confidences shows, on average, on this many rows.

    Outcomes are drawn from the confidences themselves. A measured ECE near this floor is no sign of
    miscalibration. Not for use under `jit`.

    Returns:
        One number.

    Examples:
        >>> round(cj.uncertainty.ece_floor(cj.from_binary_probs([0.8] * 100)), 2)
        0.03
    """
    check_count("num_bins", num_bins)
    check_count("num_draws", num_draws)
    levels = on_logits(confidence, as_logits(logits, ROWS)).ravel()
    bins, chances, rng = np.asarray(bin_index(levels, num_bins)), np.asarray(levels, float), np.random.default_rng(seed)
    gaps = (np.bincount(bins, chances - (rng.random(len(bins)) < chances)) for _ in range(num_draws))
    return float(np.mean([np.abs(gap).sum() for gap in gaps]) / len(bins))
