"""Moving predictions to other class shares: stated ones, or ones estimated by EM (Saerens et al., 2002)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import as_numbers, check_shape, is_concrete
from calib_jax._core.numerics import sample_size, top_class
from calib_jax._core.sharding import repeat
from calib_jax._core.solvers.lbfgs import lbfgs
from calib_jax._core.types import Array, ArrayLike
from calib_jax.shift._mixture import centred_logits

SMALLEST_SHARE = 1e-9
_SUM_TOLERANCE = 0.02
_EM_ROUNDS, _SHARPNESS_ROUNDS = 300, 30
_MOST_SHARPENING = 2.0  # and its inverse is the least
_REACHED = 1e-4
_RIDGE = 1e-6  # keeps the bias finite where no bias reaches the shares


def as_stated_shares(shares: ArrayLike, classes: int) -> ArrayLike:
    shares = as_numbers("shares", shares)
    check_shape("shares", shares, (classes,), f"[{classes}], one share a class")
    if is_concrete(shares) and not are_shares(np.asarray(shares)):
        raise ValueError(f"shares must be fractions that sum to 1, such as [0.95, 0.05], got {shares.tolist()}.")
    return shares


def are_shares(shares: ArrayLike) -> ArrayLike:
    return (shares >= 0).all() & (abs(shares.sum() - 1) <= _SUM_TOLERANCE)


def mean_probs(logits: Array, weights: Array) -> Array:
    return jnp.maximum(jnp.sum(weights[:, None] * jax.nn.softmax(logits), axis=0) / weights.sum(), SMALLEST_SHARE)


def bayes_bias(old_shares: Array, new_shares: Array) -> Array:
    return jnp.log(jnp.maximum(new_shares, SMALLEST_SHARE) / old_shares)


class _Matching(NamedTuple):
    logits: Array
    weights: Array
    shares: Array
    units: Array


def bayes_rule_suffices(log_probs: Array, weights: Array, old_shares: Array, shares: Array) -> Array:
    """Whether Bayes' rule brings the mean prediction as near to `shares` as the batch's sampling noise allows.

    Matching that noise too would overturn right predictions, the more so the more accurate the model is.
    """
    probs, rows = jax.nn.softmax(log_probs + bayes_bias(old_shares, shares)[None]), sample_size(weights)
    mean = jnp.average(probs, axis=0, weights=weights)
    misses, of_labels = rows * (mean - shares) ** 2, jnp.maximum(shares * (1 - shares), SMALLEST_SHARE)
    within_an_error = (misses <= of_labels).all()
    # Predictions vary less than labels do. The ratio is pooled, because a small batch may lack a class.
    of_probs = jnp.average((probs - shares[None]) ** 2, axis=0, weights=weights)
    variances = of_labels * jnp.minimum(of_probs.sum() / of_labels.sum(), 1) + 1 / rows
    classes = jnp.sum(shares > 0).astype(mean.dtype)
    return within_an_error | (jnp.sum(misses / variances) <= classes + 3 * jnp.sqrt(2 * classes))


def stated_bias(log_probs: Array, weights: Array, old_shares: Array, shares: Array) -> tuple[Array, Array]:
    """The bias after which the mean prediction is `shares`, and whether its solver converged."""
    bayes, variances = bayes_bias(old_shares, shares), shares * (1 - shares)
    problem = _Matching(log_probs + bayes[None], weights, shares, jax.lax.rsqrt(jnp.maximum(variances, 1e-3)))
    change, converged = lbfgs(_dual, jnp.zeros_like(bayes), problem)
    # Where the loss is near 0 the solver cannot tell that it has stalled, so the result has the last word.
    miss = jnp.abs(mean_probs(problem.logits + (problem.units * change)[None], weights) - shares).max()
    return bayes + problem.units * change, converged | (miss < _REACHED)


def _dual(change: Array, problem: _Matching) -> Array:
    """Its slope in the bias is the mean prediction minus the shares."""
    bias = problem.units * change
    totals = jax.nn.logsumexp(problem.logits + bias[None], axis=-1) - jax.nn.logsumexp(problem.logits, axis=-1)
    gain = jnp.sum(problem.shares * bias) - jnp.average(totals, weights=problem.weights)
    return _RIDGE * jnp.sum(bias**2) - gain


def sharpness_after_bias(logits: Array, labels: Array, weights: Array, shares: Array) -> Array:
    """The factor at which mean confidence equals accuracy, once a bias has made the mean prediction the `shares`.

    A temperature that was fitted to a model that favours some classes is too high once the favour is gone.
    """
    logits, probs, rows = centred_logits(logits), jax.nn.softmax(logits), sample_size(weights)

    def mean(x: Array) -> Array:
        return jnp.average(x, axis=0, weights=weights)

    def improve(_: Array, old: tuple[Array, Array]) -> tuple[Array, Array]:
        sharpness, bias = old
        scores = logits + bias[None]
        moved = jax.nn.softmax(sharpness * scores)
        confidences = moved.max(axis=-1)
        # Half a mistake more keeps the factor finite where there is none.
        accuracy = (rows * mean((top_class(scores) == labels).astype(rows.dtype)) + 0.5) / (rows + 1)
        slope = mean(confidences * (scores.max(axis=-1) - jnp.sum(moved * scores, axis=-1))) + 1e-3
        bias += jnp.log(shares / jnp.maximum(mean(moved), SMALLEST_SHARE)) / sharpness
        sharpness += ((accuracy - mean(confidences)) / slope).clip(-0.1, 0.1)
        return sharpness.clip(1 / _MOST_SHARPENING, _MOST_SHARPENING), bias

    sharpness, _ = repeat(improve, (jnp.ones_like(rows), jnp.zeros_like(shares)), times=_SHARPNESS_ROUNDS)
    # The part of the favour that sampling explains does not count.
    favour = jnp.mean(rows * (mean(probs) - shares) ** 2 / (mean(probs * (1 - probs)) + 1 / rows))
    return sharpness ** (1 - 1 / jnp.maximum(favour, 1) ** 2)


def estimated_bias(log_probs: Array, weights: Array, old_shares: Array) -> Array:
    """Bayes' rule at the most likely shares. The old shares count as one row a class, which steadies small batches."""
    rows, classes = sample_size(weights), len(old_shares)

    def improve(_: Array, shares: Array) -> Array:
        expected = mean_probs(log_probs + bayes_bias(old_shares, shares)[None], weights)
        return (rows * expected + classes * old_shares) / (rows + classes)

    return bayes_bias(old_shares, repeat(improve, old_shares, times=_EM_ROUNDS))
