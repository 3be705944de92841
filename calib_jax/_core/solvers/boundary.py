"""How few errors a run of trials must show, at any length, to rule out an error rate. It runs on the host."""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

_STEPS_A_HALVING = 8
_NEGLIGIBLE = 1e-20


class Boundaries(NamedTuple):
    """A run that shows at most `errors[j]` in `trials[i, j]` trials or more passes boundary i.

    At the rate to rule out, a run of up to `horizons[i]` trials does so anywhere with at most the given probability.
    """

    errors: np.ndarray
    trials: np.ndarray
    horizons: np.ndarray
    levels: np.ndarray  # the binomial tail along each boundary


def least_trials(rate: float, probability: float) -> int:
    """The fewest trials that can rule out `rate`, were none of them an error."""
    return math.ceil(math.log(probability) / math.log1p(-rate) - 1e-9)


@functools.lru_cache(64)
def boundaries(rate: float, probability: float, most_trials: int) -> Boundaries:
    """Ever stricter boundaries of constant binomial tail (Pocock, 1977), until one lasts for `most_trials`."""
    counts = [0]
    while counts[-1] < rate * most_trials:
        counts.append(counts[-1] + max(1, math.isqrt(counts[-1]) // 8, counts[-1] // 200))
    errors, found = np.array(counts), []
    for step in itertools.count():
        level = probability * 2 ** (-step / _STEPS_A_HALVING)
        trials = _fewest_trials(errors, rate, level, most_trials + 1)
        found.append((trials, _horizon(errors, trials, rate, probability, most_trials), level))
        if found[-1][1] >= most_trials:
            break
    return Boundaries(errors, *map(np.array, zip(*found, strict=True)))


def _fewest_trials(errors: np.ndarray, rate: float, level: float, cap: int) -> np.ndarray:
    from scipy.special import bdtr

    too_few, enough = np.minimum(errors, cap - 1), np.full(len(errors), cap)
    while (enough - too_few > 1).any():
        middle = (too_few + enough + 1) // 2
        passes = bdtr(errors, middle, rate) <= level * (1 + 1e-9)
        too_few, enough = np.where(passes, too_few, middle), np.where(passes, middle, enough)
    return enough


def _horizon(errors: np.ndarray, trials: np.ndarray, rate: float, probability: float, most_trials: int) -> int:
    """Follow the error counts of the runs that have not passed, until too many have."""
    chances, fewest, passed, done = np.ones(1), 0, 0.0, 0
    for allowed, length in zip(errors, trials[trials <= most_trials], strict=False):
        start, step = _binomial(length - done, rate)
        chances, fewest, done = np.convolve(chances, step), fewest + start, length
        cut = max(allowed + 1 - fewest, 0)
        if (passed := passed + chances[:cut].sum()) > probability * (1 + 1e-9):
            return length - 1
        chances, fewest = chances[cut : np.flatnonzero(chances > _NEGLIGIBLE)[-1] + 1], fewest + cut
    return most_trials


def _binomial(trials: int, rate: float) -> tuple[int, np.ndarray]:
    """The first count that matters, and the probabilities from there on."""
    from scipy.special import gammaln

    mean, reach = trials * rate, 10 * math.sqrt(trials * rate * (1 - rate)) + 20
    k = np.arange(max(int(mean - reach), 0), min(int(mean + reach), trials) + 1)
    logs = k * math.log(rate / (1 - rate)) - gammaln(k + 1) - gammaln(trials - k + 1)
    chances = np.exp(logs - logs.max())
    return k[0], chances / chances.sum()
