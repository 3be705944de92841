"""What the methods that fit each class on its own share: a check for too few rows, certainties, and smoothing."""

import jax
import jax.numpy as jnp

from calib_jax._core.labels import class_counts
from calib_jax._core.numerics import as_counts, ratio, sample_size
from calib_jax._core.status import Status, status_if
from calib_jax._core.types import Array

_FEWEST_ON_AVERAGE, _FEWEST_OF_ANY = 10, 5
CERTAIN = 1e8  # log-odds that no model means as a score
_ORDINARY = 500.0  # log-odds up to which a model may always mean one


def few_rows_status(labels: Array, weights: Array, num_classes: int) -> Array:
    counts = class_counts(as_counts(jax.lax.stop_gradient(weights)), labels, num_classes).round(2)
    return status_if((counts.mean() < _FEWEST_ON_AVERAGE) | (counts.min() < _FEWEST_OF_ANY), Status.FEW_ROWS)


def certain_from(odds: Array, weights: Array) -> Array:
    """The size from which log-odds [N, C] stand for certainty, as when a class is masked with -10,000.

    Such stand-ins lie far beyond all the other scores. A model whose scores are merely large leaves no such void.
    """
    sizes, used = jnp.abs(jax.lax.stop_gradient(odds)), weights[:, None] > 0
    ordinary = used & (sizes < _ORDINARY)
    nearest = jnp.where(used & ~ordinary, sizes, jnp.inf).min()
    is_void = (nearest > 5 * jnp.where(ordinary, sizes, 0).max()) & (ordinary.any(axis=1).sum() > 0.2 * used.sum())
    return jnp.where(is_void, jnp.minimum(0.5 * nearest, CERTAIN), CERTAIN)


def with_certainties(odds: Array, certain: Array | None, stand_in: float) -> Array:
    return jnp.where(jnp.abs(odds) > (CERTAIN if certain is None else certain), jnp.sign(odds) * stand_in, odds)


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
