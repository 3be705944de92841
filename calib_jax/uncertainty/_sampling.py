"""How much of a metric is sampling noise."""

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
from calib_jax._core.groups import FEWEST_UNITS, group_codes, percentile_ends, resampled_weights
from calib_jax._core.guard import ROWS, on_logits
from calib_jax._core.numerics import bin_index, confidence
from calib_jax._core.progress import progress_bar
from calib_jax._core.types import ArrayLike
from calib_jax.metrics import METRICS, auroc, balanced_accuracy, smooth_ece

_SCORES_AT_ONCE = 8_000_000


class Interval(NamedTuple):
    estimate: Any
    low: Any
    high: Any


def bootstrap(
    statistic: Callable[..., Any],
    *arrays: ArrayLike,
    groups: ArrayLike | None = None,
    num_resamples: int = 1000,
    confidence: float = 0.95,
    seed: int = 0,
) -> Interval:
    """`.estimate`, `.low` and `.high` of `statistic(*arrays, weights=...)`, by the percentile bootstrap.

    A resample is a vector of row weights, so a statistic that compares two models on the same rows gets a
    paired interval. It may return a pytree. Not for use under `jit`.

    Under five rows or groups, the ends are NaN. Resamples in which the statistic is NaN are left out, with a
    warning. Noise inflates ECE and its kin, so their interval lies too high; `predictions.evaluate` corrects that.

    Args:
        statistic: a metric, or a function of metrics that passes `weights` on.
        arrays: its arguments. The last, usually the labels, gives the number of rows. With labels
            [N, H, W], an image is a row: a metric of ours spreads its weight over the pixels.
        groups: [N] patient ids, to resample whole patients.
        num_resamples: how many resamples.
        confidence: the interval's level.
        seed: fixes the resamples.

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
    function, labels = getattr(statistic, "func", statistic), _labels_among(arrays)
    if labels is not None and labels.ndim > 1 and not is_builtin(function):
        labels = None  # a statistic of the user's gets one weight an image
    shape = (len(arrays[-1]),) if labels is None else labels.shape
    codes = np.repeat(group_codes(groups, shape[0]), math.prod(shape[1:]))
    estimate = jax.tree.map(np.asarray, statistic(*arrays, weights=np.ones(shape, np.float32)))
    if (units := codes.max() + 1) < FEWEST_UNITS:
        warn(f"An interval takes at least {FEWEST_UNITS} rows or groups, got {units}. Its ends are NaN.")
        unknown = jax.tree.map(lambda x: np.full(x.shape, np.nan), estimate)
        return Interval(estimate, unknown, unknown)
    if function is smooth_ece or any(metric.binned and metric.function is function for metric in METRICS.values()):
        warn("Noise inflates this metric, so its interval lies too high and can miss the truth. See ece_floor.")
    if labels is not None and (rare := _rare_class(function, labels.ravel(), codes)) is not None:
        warn(
            f"Class {rare} has under {FEWEST_UNITS} rows or groups. Resamples cannot show how much so few vary, "
            "so the interval is too narrow for any statistic that rests on that class."
        )
    resamples = (weights.reshape(shape) for weights, _ in resampled_weights(codes, labels, seed))
    samples = _resampled(statistic, arrays, resamples, num_resamples)
    undefined = max(np.isnan(x).sum(axis=0).max() for x in jax.tree.leaves(samples))
    if undefined:
        warn(f"The statistic was NaN in {undefined:,} of {num_resamples:,} resamples, which were left out.")
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # NumPy's word for the same
        low, high = (jax.tree.map(lambda x, end=end: percentile_ends(x, confidence)[end], samples) for end in (0, 1))
    return Interval(estimate, low, high)


def _rare_class(function: Callable[..., Any], labels: np.ndarray, codes: np.ndarray) -> int | None:
    """Among many classes a rare one matters only to a statistic that gives each the same weight."""
    classes, units = np.unique(np.unique(np.stack([labels, codes]), axis=1)[0], return_counts=True)
    matters = len(classes) == 2 or function in (auroc, balanced_accuracy)
    return int(classes[units.argmin()]) if matters and units.min() < FEWEST_UNITS else None


def _labels_among(arrays: tuple) -> np.ndarray | None:
    """The last array, if it is whole numbers with one for each row of some logits."""
    last = np.asarray(arrays[-1])
    has_logits = any(np.shape(x)[-1 - last.ndim : -1] == last.shape for x in jax.tree.leaves(arrays[:-1]))
    return last if last.dtype.kind in "biu" and has_logits else None


def _resampled(statistic: Callable[..., Any], arrays: tuple, resamples: Iterator[np.ndarray], count: int) -> Any:
    def of_each(arrays: tuple, weights: jax.Array) -> Any:
        return jax.vmap(lambda row_weights: statistic(*arrays, weights=row_weights))(weights)

    at_once = int(np.clip(_SCORES_AT_ONCE // sum(map(np.size, jax.tree.leaves(arrays))), 1, count))
    arrays = jax.device_put(arrays)

    def results(bar: Any) -> Iterator[Any]:
        run = None
        for _ in range(0, count, at_once):
            weights = np.array(list(itertools.islice(resamples, at_once)), np.float32)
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
