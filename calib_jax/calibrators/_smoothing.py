"""Turning per-class frequencies into a distribution without zeros."""

import jax
import jax.numpy as jnp

from calib_jax._core.numerics import ratio, sample_size
from calib_jax._core.types import Array


def uniform_share(weights: Array) -> Array:
    """The share of one extra row among the validation rows, but never so small that float32 loses it."""
    return jnp.maximum(1 / (sample_size(weights) + 1), 1e-6)


def smoothed(frequencies: Array, share: Array, logits: Array) -> Array:
    """Log of the normalised `frequencies`, mixed with `share` of the uniform distribution.

    A row whose frequencies are all 0 falls back on the model's own probabilities.
    """
    total = frequencies.sum(axis=-1, keepdims=True)
    normalised = jnp.where(total == 0, jax.nn.softmax(logits), ratio(frequencies, total, 0))
    return jnp.log((1 - share) * normalised + share / logits.shape[-1])
