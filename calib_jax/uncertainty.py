"""How much of a metric is sampling noise."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from calib_jax._core.checks import as_logits, check_count, check_range
from calib_jax._core.groups import group_codes
from calib_jax._core.guard import on_logits
from calib_jax._core.numerics import bin_index, confidence
from calib_jax._core.types import ArrayLike
from calib_jax._runtime.progress import progress_bar

__all__ = ["bootstrap", "ece_floor"]

_WEIGHTS_AT_ONCE = 4_000_000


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

    Args:
        statistic: a metric, or a function of metrics that passes `weights` on.
        arrays: its arguments. The last, usually the labels, gives the number of rows.
        groups: [N] patient ids, to resample whole patients.
        num_resamples: how many resamples.
        confidence: the interval's level.
        seed: fixes the resamples.

    Example:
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
    codes = group_codes(groups, len(arrays[-1]))
    estimate = jax.tree.map(np.asarray, statistic(*arrays, weights=np.ones(len(codes), np.float32)))
    rng, units = np.random.default_rng(seed), codes.max() + 1
    size = max(np.size(leaf) // np.shape(leaf)[-1] for leaf in jax.tree.leaves(arrays) if np.ndim(leaf))
    at_once = int(np.clip(_WEIGHTS_AT_ONCE // max(size, len(codes)), 1, num_resamples))
    arrays, parts = jax.device_put(arrays), []
    with progress_bar("Resampling", num_resamples) as bar:
        for _ in range(0, num_resamples, at_once):
            counts = [np.bincount(rng.integers(units, size=units), minlength=units)[codes] for _ in range(at_once)]
            parts.append(jax.device_get(_resampled(statistic, arrays, np.array(counts, np.float32))))
            bar.update(at_once)
    samples = jax.tree.map(lambda *x: np.concatenate(x)[:num_resamples], *parts)
    ends = (((1 - confidence) / 2, "lower"), ((1 + confidence) / 2, "higher"))
    return Interval(
        estimate, *(jax.tree.map(functools.partial(np.nanquantile, q=q, axis=0, method=m), samples) for q, m in ends)
    )


@functools.partial(jax.jit, static_argnums=0)
def _resampled(statistic: Callable[..., Any], arrays: tuple, weights: jax.Array) -> Any:
    return jax.vmap(lambda row_weights: statistic(*arrays, weights=row_weights))(weights)


def ece_floor(logits: ArrayLike, *, num_bins: int = 15, num_draws: int = 200, seed: int = 0) -> float:
    """The ECE that a perfectly calibrated model with these confidences shows, on average, on this many rows.

    Outcomes are drawn from the confidences themselves. A measured ECE near this floor is no sign of
    miscalibration. Not for use under `jit`.
    """
    check_count("num_bins", num_bins)
    check_count("num_draws", num_draws)
    levels = on_logits(confidence, as_logits(logits, "N, C"))
    bins, chances, rng = np.asarray(bin_index(levels, num_bins)), np.asarray(levels, float), np.random.default_rng(seed)
    gaps = (np.bincount(bins, chances - (rng.random(len(bins)) < chances)) for _ in range(num_draws))
    return float(np.mean([np.abs(gap).sum() for gap in gaps]) / len(bins))
