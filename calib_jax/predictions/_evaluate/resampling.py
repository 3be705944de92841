"""A figure with its interval, and the one loop over bootstrap resamples."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from calib_jax._core.audit import Rate, rate_among
from calib_jax._core.groups import FEWEST_UNITS, percentile_ends, resampled_weights
from calib_jax._core.progress import progress_bar

CONFIDENCE = 0.95
_MANY_ROWS = 100_000


class Estimate(NamedTuple):
    """A figure and its 95% interval, with None for what the cases cannot give. It formats as "1.04 [0.85, 1.36]"."""

    value: float | None
    low: float | None = None
    high: float | None = None

    @classmethod
    def of(cls, value: Any, samples: np.ndarray | None) -> "Estimate":
        """With the central interval of its resamples."""
        if samples is None or np.isnan(samples).all():
            return cls(plain(value))
        return cls(plain(value), *map(plain, percentile_ends(samples, CONFIDENCE)))

    def side_of(self, ideal: float) -> int:
        """1 or -1 if the whole interval lies above or below `ideal`, and otherwise 0."""
        return (self.low is not None and self.low > ideal) - (self.high is not None and self.high < ideal)

    def __format__(self, style: str) -> str:
        if self.value is None:
            return "n/a"
        low, high = ("unbounded" if end is None else format(end, style) for end in self[1:])
        return format(self.value, style) + ("" if self[1:] == (None, None) else f" [{low}, {high}]")


class Sample(NamedTuple):
    """How the rows were drawn, and so how they are drawn again."""

    codes: np.ndarray  # of their groups, from 0
    weights: np.ndarray  # with a mean of 1
    resamples: int
    seed: int

    @classmethod
    def of(cls, codes: np.ndarray, weights: np.ndarray, seed: int) -> "Sample":
        return cls(codes, weights / weights.mean(), 1000 if len(codes) <= _MANY_ROWS else 200, seed)

    @property
    def units(self) -> int:
        return int(self.codes.max()) + 1

    @property
    def is_weighted(self) -> bool:
        return bool(np.ptp(self.weights) > 0)

    def take(self, rows: np.ndarray) -> "Sample":
        codes, weights = np.unique(self.codes[rows], return_inverse=True)[1], self.weights[rows]
        return self._replace(codes=codes, weights=weights / weights.mean())

    def share(self, hit: np.ndarray, among: np.ndarray | None = None) -> Rate:
        """The share of the cases, or of those `among` them, as an audit would give it."""
        return rate_among(np.ones_like(hit) if among is None else among, hit, self.codes, self.weights)

    def resampled(self, measure: Callable[[np.ndarray], Any], labels: np.ndarray | None = None) -> tuple[Any, int]:
        """`measure(weights)` for each resample, stacked, or None with too few units; and how many lost a class.

        With `labels`, a class that a resample leaves out keeps a trace of weight.
        """
        if self.units < FEWEST_UNITS:
            return None, 0
        results, without_a_class = [], 0
        with progress_bar("Resampling", self.resamples) as bar:
            for copies, lost in itertools.islice(resampled_weights(self.codes, labels, self.seed), self.resamples):
                results.append(measure(copies * self.weights))
                without_a_class += lost
                bar.update()
        return jax.tree.map(lambda *each: np.array(each), *results), without_a_class


def plain(value: Any) -> float | None:
    return float(value) if np.isfinite(value) else None
