"""Bounds on an error rate: for a fixed number of trials, in float32, and for a run of any length, on the host."""

import functools
import itertools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlog1py

from calib_jax._core.sharding import repeat
from calib_jax._core.types import Array


class _Bracket(NamedTuple):
    low: Array
    high: Array


def divergence(observed: Array, rate: Array | float) -> Array:
    """The Kullback-Leibler divergence of two error rates, written to stay accurate when they are close."""
    return xlog1py(observed, (observed - rate) / rate) + xlog1py(1 - observed, (rate - observed) / (1 - rate))


def log_tail(errors: Array, trials: Array, rate: Array, most_trials: int) -> Array:
    """log P(Binomial(trials, rate) <= errors), or 0 unless `errors` is below the mean.

    The last term comes from Stirling's series, because the incomplete beta function loses every digit in
    float32 at a million trials. Earlier terms follow by their ratios, and a geometric series bounds the rest.
    """

    def stirling(x: Array) -> Array:
        return 0.5 * jnp.log(2 * jnp.pi * x) + 1 / (12 * x + 0.4 / x / (1 + 0.19 / x**2))

    correction = jnp.where(errors > 0, stirling(trials) - stirling(errors) - stirling(trials - errors), 0)
    steps = jnp.arange(3 * math.isqrt(most_trials) + 8, dtype=rate.dtype)
    ratios = jnp.maximum(errors - steps, 0) * (1 - rate) / ((trials - errors + steps + 1) * rate)
    terms = jnp.cumprod(ratios)
    total = 1 + terms.sum() + terms[-1] * ratios[-1] / (1 - ratios[-1])
    return jnp.where(
        errors < rate * trials, correction - trials * divergence(errors / trials, rate) + jnp.log(total), 0
    )


def upper_bound(loss: Array, trials: Array, log_level: Array, fractional: Array, most_trials: int) -> Array:
    """The largest mean that a total `loss` over `trials` fails to rule out.

    For 0/1 losses this is Clopper and Pearson's bound. For `fractional` ones in [0, 1] it is the
    Hoeffding-Bentkus bound (Bates et al., 2021).
    """

    def halve(_: Array, bracket: _Bracket) -> _Bracket:
        low, high = bracket
        rate = (low + high) / 2
        tail = log_tail(jnp.ceil(loss - 1e-4).clip(0), trials, rate, most_trials)
        log_p = jnp.where(fractional, jnp.minimum(tail + 1, -trials * divergence(loss / trials, rate)), tail)
        return _Bracket(jnp.where(log_p <= log_level, low, rate), jnp.where(log_p <= log_level, rate, high))

    return repeat(halve, _Bracket(loss / jnp.maximum(trials, 1), jnp.ones_like(loss)), times=32).high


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
