"""An interval for a rate: exact for cases that count alike, and conservative for patients and for weights.

Misses and hits are two weighted sums. Each gets the gamma bounds of Fay and Feuer (1997), whose upper end allows for
one more case of the largest weight, seen or not. The bounds of their ratio follow from a beta distribution. With equal
weights they are those of Clopper and Pearson.
"""

from typing import NamedTuple

import numpy as np


class _Sum(NamedTuple):
    total: float
    variance: float

    def plus_one(self, weight: float) -> "_Sum":
        return _Sum(self.total + weight, self.variance + weight**2)


class Rate(NamedTuple):
    misses: _Sum
    hits: _Sum
    heaviest: float

    @classmethod
    def of(cls, missed: np.ndarray, weights: np.ndarray, heaviest: float = 0.0) -> "Rate":
        """From independent units, with the share of each that was `missed`, taken to be as noisy as all or nothing."""
        misses, hits = (_Sum(float(share @ weights), float(share @ weights**2)) for share in (missed, 1 - missed))
        return cls(misses, hits, max(heaviest, weights.max(initial=0)))

    @property
    def estimate(self) -> float:
        total = self.misses.total + self.hits.total
        return self.misses.total / total if total else np.nan

    def interval(self, confidence: float) -> tuple[float, float]:
        tail = (1 - confidence) / 2
        return (
            _lowest_share(self.misses, self.hits.plus_one(self.heaviest), tail),
            1 - _lowest_share(self.hits, self.misses.plus_one(self.heaviest), tail),
        )

    def repeated(self, times: float) -> "Rate":
        """As from so many times the cases, of the same kind."""
        misses, hits = (_Sum(times * part.total, times * part.variance) for part in (self.misses, self.hits))
        return Rate(misses, hits, self.heaviest)


def rate_among(counted: np.ndarray, missed: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> Rate:
    """The share of the `counted` rows that were `missed`, where the rows of one group need not be independent."""
    sizes, misses = (np.bincount(codes, weights * rows) for rows in (counted, counted * missed))
    return Rate.of(misses[sizes > 0] / sizes[sizes > 0], sizes[sizes > 0], weights.max(initial=0))


def _lowest_share(part: _Sum, rest: _Sum, tail: float) -> float:
    from scipy.special import betaincinv

    if part.total <= 0:
        return 0.0
    share = betaincinv(part.total**2 / part.variance, rest.total**2 / rest.variance, tail)
    scaled, scaled_rest = share * part.variance / part.total, (1 - share) * rest.variance / rest.total
    return float(scaled / (scaled + scaled_rest))
