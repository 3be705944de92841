"""Upper confidence bounds on an error rate, accurate in float32 for any number of trials."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.special import xlog1py

from calib_jax._core.loops import repeat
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
