"""Moving predictions to other class shares: stated ones, or ones estimated by EM (Saerens et al., 2002)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from calib_jax._core.loops import repeat
from calib_jax._core.numerics import sample_size
from calib_jax._core.solvers.lbfgs import lbfgs
from calib_jax._core.types import Array

SMALLEST_SHARE = 1e-9
_EM_ROUNDS = 300
_RIDGE = 1e-6  # keeps the bias finite where no bias reaches the shares


def mean_probs(logits: Array, weights: Array) -> Array:
    return jnp.maximum(jnp.sum(weights[:, None] * jax.nn.softmax(logits), axis=0) / weights.sum(), SMALLEST_SHARE)


def bayes_bias(old_shares: Array, new_shares: Array) -> Array:
    return jnp.log(jnp.maximum(new_shares, SMALLEST_SHARE) / old_shares)


class _Matching(NamedTuple):
    logits: Array
    weights: Array
    shares: Array
    units: Array


def stated_bias(log_probs: Array, weights: Array, old_shares: Array, shares: Array) -> tuple[Array, Array]:
    """The bias after which the mean prediction is `shares`, and whether its solver converged.

    Where Bayes' rule gets there to within a standard error it stands, because the rest is the batch's noise.
    """
    bayes = bayes_bias(old_shares, shares)
    variances = jnp.maximum(shares * (1 - shares), SMALLEST_SHARE)
    problem = _Matching(log_probs + bayes[None], weights, shares, jax.lax.rsqrt(jnp.maximum(variances, 1e-3)))
    suffices = ((mean_probs(problem.logits, weights) - shares) ** 2 <= variances / sample_size(weights)).all()
    change, converged = lbfgs(_dual, jnp.zeros_like(bayes), problem)
    return bayes + jnp.where(suffices, 0, problem.units * change), suffices | converged


def _dual(change: Array, problem: _Matching) -> Array:
    """Its slope in the bias is the mean prediction minus the shares."""
    bias = problem.units * change
    totals = jax.nn.logsumexp(problem.logits + bias[None], axis=-1) - jax.nn.logsumexp(problem.logits, axis=-1)
    gain = jnp.sum(problem.shares * bias) - jnp.average(totals, weights=problem.weights)
    return _RIDGE * jnp.sum(bias**2) - gain


def estimated_bias(log_probs: Array, weights: Array, old_shares: Array) -> Array:
    """Bayes' rule at the most likely shares. The old shares count as one row a class, which steadies small batches."""
    rows, classes = sample_size(weights), len(old_shares)

    def improve(_: Array, shares: Array) -> Array:
        expected = mean_probs(log_probs + bayes_bias(old_shares, shares)[None], weights)
        return (rows * expected + classes * old_shares) / (rows + classes)

    return bayes_bias(old_shares, repeat(improve, old_shares, times=_EM_ROUNDS))
