"""A figure with its interval, and the one loop over bootstrap resamples."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import ndtri, stdtrit

from calib_jax._core.audit import Rate, rate_among
from calib_jax._core.progress import progress_bar
from calib_jax._core.weights import FEWEST_UNITS, effective_size, percentile_ends, resampled_weights

CONFIDENCE = 0.95
_MANY_ROWS = 100_000
MANY_UNITS = 50  # from which the percentiles of resamples cover as they should


class Estimate(NamedTuple):
    """A figure and its 95% interval, with None for what the cases cannot give. It formats as "1.04 [0.85, 1.36]"."""

    value: float | None
    low: float | None = None
    high: float | None = None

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

    @property
    def heaviest(self) -> np.ndarray:
        """For each row, what one more case or patient like it would weigh."""
        return self.weights * len(self.codes) / self.units

    def fewest(self, kinds: np.ndarray) -> int:
        """The units that have a row of the rarest of these `kinds` [N], which are booleans or classes that occur."""
        pairs = np.unique(kinds.astype(np.int64) * self.units + self.codes)
        counts = np.bincount(pairs // self.units, minlength=2 * (kinds.dtype == bool))
        return int(counts.min() if kinds.dtype == bool else counts[counts > 0].min())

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

    def stretch(self) -> float:
        """By what Student's interval is wider than the resamples', where the units are few."""
        count = max(effective_size(np.bincount(self.codes, self.weights)), 2)
        upper = (1 + CONFIDENCE) / 2
        return 1.0 if count >= MANY_UNITS else stdtrit(count - 1, upper) / ndtri(upper) * (count / (count - 1)) ** 0.5

    def estimate(
        self, value: Any, samples: np.ndarray | None, moves: Any = None, within: tuple[float, float] = (-np.inf, np.inf)
    ) -> Estimate:
        """A figure with the central interval of its resamples, which lies `within` what the figure can be.

        No resample holds a case that the sample lacks, so percentiles are too narrow where a few cases carry a figure.
        `moves` are what one more case of each kind would add to it. Each end then allows for the worst of those, with
        the exponential weight that makes the interval of a share Clopper and Pearson's.
        """
        if samples is None or np.isnan(samples).all():
            return Estimate(plain(value))
        lows = highs = samples
        if moves is not None and np.isfinite(value):
            moves, stretched = np.asarray(moves)[np.isfinite(moves)], value + self.stretch() * (samples - value)
            copies = np.random.default_rng(self.seed).exponential(size=len(samples))
            lows, highs = (stretched + copies * move for move in (moves.min(initial=0), moves.max(initial=0)))
        ends = percentile_ends(lows, CONFIDENCE)[0], percentile_ends(highs, CONFIDENCE)[1]
        return Estimate(plain(value), *map(plain, np.clip(ends, *within)))


def plain(value: Any) -> float | None:
    return float(value) if np.isfinite(value) else None
