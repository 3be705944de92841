"""Updating a calibration from a few labels of the new site, with a prior centred on leaving it alone."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from calib_jax._core.numerics import at_label, weighted_mean
from calib_jax._core.solvers.lbfgs import lbfgs
from calib_jax._core.types import Array
from calib_jax._core.weights import evidence

_SHARPNESS_SPREAD, _BIAS_SPREAD = 0.3, 0.5  # standard deviations, of the first's logarithm


class _Rows(NamedTuple):
    log_probs: Array
    labels: Array
    weights: Array


def most_probable_update(log_probs: Array, labels: Array, weights: Array) -> tuple[Array, Array, Array]:
    """The sharpness, the bias, and whether their solver converged."""
    # A label of probability 0 is as unlikely after any update.
    rows = _Rows(log_probs, labels, jnp.where(at_label(log_probs, labels) > -100, weights, 1e-12))
    params, converged = lbfgs(_loss, jnp.zeros(log_probs.shape[-1] + 1, log_probs.dtype), rows)
    return *_update(params), converged


def _update(params: Array) -> tuple[Array, Array]:
    return jnp.exp(_SHARPNESS_SPREAD * params[0]), _BIAS_SPREAD * params[1:]


def _loss(params: Array, rows: _Rows) -> Array:
    sharpness, bias = _update(params)
    updated = jax.nn.log_softmax(sharpness * rows.log_probs + bias[None])
    return jnp.sum(params**2) / (2 * evidence(rows.weights)) - weighted_mean(
        at_label(updated, rows.labels), rows.weights
    )
