"""Estimating a new site's accuracy without labels, from how its predictions pile up on a few classes."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from calib_jax._core.frozen import register
from calib_jax._core.numerics import at_label, bin_index, bin_sums, confidence, ratio, sample_size, top_class
from calib_jax._core.sharding import repeat
from calib_jax._core.solvers.scalar import differentiable_root, increasing_root
from calib_jax._core.types import Array
from calib_jax.shift._mixture import centred_logits
from calib_jax.shift._shares import mean_probs

_ROUNDS = 30
_SOFTEST = math.log(0.01)
_NOISE = 1.5  # a pile-up counts from this many times what sampling gives
_SHRINKAGE = 1.8  # logits count as shrunk from this factor on
_BINS, _USELESS, _USEFUL = 10, 0.2, 0.5  # the last two are shares of the expected ECE


@register("typical_predictions")
class Typical:
    """What the validation set's predictions look like."""

    shares: Array  # each class's mean probability
    variances: Array  # and its variance
    spread: Array
    rows: Array

    @classmethod
    def of(cls, logits: Array, weights: Array) -> "Typical":
        shares = mean_probs(logits, weights)
        variances = jnp.sum(weights[:, None] * (jax.nn.softmax(logits) - shares[None]) ** 2, axis=0) / weights.sum()
        return cls(shares, variances + 1e-8, spread_of(logits, weights), sample_size(weights))


class Matched(NamedTuple):
    sharpness: Array
    accuracy: Array  # as estimated
    shrinkage: Array  # the validation set's spread of logits over the batch's


def match_shares(log_probs: Array, weights: Array, typical: Typical) -> Matched:
    """The factor on the logits at which mean confidence equals the estimated accuracy.

    It is at most 1: without labels there is no ground for more confidence. Where only some rows have shifted, one
    factor would harm the rest as much as it helps those, so it fades to 1 unless it removes much of the expected ECE.
    """
    shrinkage = typical.spread / spread_of(log_probs, weights)
    chances, before = _chances_of_being_right(log_probs, weights, typical, shrinkage), confidence(log_probs)
    accuracy = jnp.average(chances, weights=weights)
    sharpness = jnp.minimum(_sharpness_for(accuracy, log_probs, weights), 1)

    def expected_ece(confidences: Array) -> Array:
        return jnp.abs(bin_sums(weights * (confidences - chances), bin_index(before, _BINS), _BINS)).sum()

    removed = 1 - ratio(expected_ece(_confidence_at(sharpness, log_probs)), expected_ece(before), 1)
    return Matched(sharpness ** ((removed - _USELESS) / (_USEFUL - _USELESS)).clip(0, 1), accuracy, shrinkage)


def spread_of(logits: Array, weights: Array) -> Array:
    """How much the logits differ from row to row."""
    logits, shares = centred_logits(logits), (weights / weights.sum())[:, None]
    deviations = logits - jnp.sum(shares * logits, axis=0, keepdims=True)
    return jnp.sqrt(jnp.sum(shares * deviations**2) / logits.shape[-1] + 1e-12)


def _chances_of_being_right(log_probs: Array, weights: Array, typical: Typical, shrinkage: Array) -> Array:
    """The probability that each row's predicted class keeps once a bias has undone the pile-up."""
    # Logits that a shift has shrunk badly, as low contrast does, know more than they show.
    logits = log_probs * jnp.sqrt(jnp.maximum(shrinkage / _SHRINKAGE, 1))
    # Undoing mere sampling noise would cost an accurate model several points.
    observed, noise = mean_probs(logits, weights), typical.variances * (1 / typical.rows + 1 / sample_size(weights))
    pile_up = jnp.mean((observed - typical.shares) ** 2 / noise)
    shares = observed + (1 - (_NOISE / jnp.maximum(pile_up, _NOISE)) ** 2) * (typical.shares - observed)

    def closer(_: Array, bias: Array) -> Array:
        return bias + jnp.log(shares) - jnp.log(mean_probs(logits + bias[None], weights))

    matched = jax.nn.softmax(logits + repeat(closer, jnp.zeros_like(shares), times=_ROUNDS)[None])
    return at_label(matched, top_class(log_probs))


def _confidence_at(sharpness: Array, log_probs: Array) -> Array:
    return jnp.exp(sharpness * log_probs.max(axis=-1) - jax.nn.logsumexp(sharpness * log_probs, axis=-1))


def _sharpness_for(accuracy: Array, log_probs: Array, weights: Array) -> Array:
    def excess(x: Array) -> Array:
        return jnp.average(_confidence_at(jnp.exp(x), log_probs), weights=weights) - accuracy

    root, _ = increasing_root(
        lambda x: jax.jvp(excess, (x,), (jnp.ones_like(x),)), jnp.zeros_like(accuracy), _SOFTEST, 0.1
    )
    return jnp.exp(differentiable_root(excess, root, (root < _SOFTEST + 1e-3) | (root > 0)))
