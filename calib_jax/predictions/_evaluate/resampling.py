"""The one loop over bootstrap resamples."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from calib_jax._core.groups import FEWEST_UNITS, percentile_ends, resampled_weights
from calib_jax._core.progress import progress_bar

CONFIDENCE = 0.95
_MANY_ROWS = 100_000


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


def ends(samples: np.ndarray | None) -> list[Any]:
    """The interval as JSON has it."""
    if samples is None or np.isnan(samples).all():
        return [None, None]
    return [plain(end) for end in percentile_ends(samples, CONFIDENCE)]


def plain(value: Any) -> float | None:
    return float(value) if np.isfinite(value) else None
