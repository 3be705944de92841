"""How a batch's logits cluster by class, judged without labels.

The model is that a shift multiplies the classes' mean logits by one factor, adds one offset, and leaves normal noise
of one variance, in units of the validation set's noise. EM fits the three.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from calib_jax._core.sharding import repeat
from calib_jax._core.types import Array
from calib_jax.shift._mixture import ClassMeans, centred_logits, product

_ROUNDS = 25
_START, _LEAST_FACTOR, _LEAST_VARIANCE = 0.8, 0.05, 1e-4


class Clusters(NamedTuple):
    factor: Array
    variance: Array
    shares: Array
    members: Array  # the share of the rows that each cluster holds
    log_likelihood: Array  # of a row, on average


def clusters_of(logits: Array, weights: Array, classes: ClassMeans, shares: Array, refit_shares: Array) -> Clusters:
    """The most likely clusters with these class shares, or with any if `refit_shares`."""
    count, weights = logits.shape[-1], weights / weights.sum()
    # The whitening is triangular, so its first block serves the logits alone.
    points, means = product(centred_logits(logits), classes.whitening[:count, :count]), classes.means[:, :count]
    points = points - product(weights, points)[None]
    dimensions = count - 1
    # At the validation set's scale, one start and one floor suit every batch.
    scatter = dimensions + product(classes.shares, jnp.sum((means - product(classes.shares, means)[None]) ** 2, axis=1))
    scale = jnp.sqrt(scatter / (product(weights, jnp.sum(points**2, axis=-1)) + 1e-9))
    overlaps = scale * product(points, means.T)

    def around(members: Array) -> tuple[Array, Array]:
        """The overlaps with the class means, and their squared norms, once those are centred as the points are."""
        norms = jnp.sum((means - product(members, means)[None]) ** 2, axis=-1)
        return overlaps - product(overlaps, members)[:, None], norms

    def improve(_: Array, old: Clusters) -> Clusters:
        overlap, norms = around(old.members)
        scores = old.factor / old.variance * (overlap - old.factor * norms[None] / 2)
        scores += jnp.log(old.shares + 1e-9)[None]
        log_likelihood = product(weights, jax.nn.logsumexp(scores, axis=-1))
        log_likelihood -= (scatter / old.variance + dimensions * jnp.log(old.variance)) / 2
        memberships = weights[:, None] * jax.nn.softmax(scores)
        members = memberships.sum(axis=0)
        overlap, norms = around(members)
        covariance = jnp.sum(memberships * overlap)
        factor = jnp.maximum(covariance / (product(members, norms) + 1e-6), _LEAST_FACTOR)
        variance = jnp.maximum((scatter - factor * covariance) / dimensions, _LEAST_VARIANCE)
        return Clusters(factor, variance, jnp.where(refit_shares, members, shares), members, log_likelihood)

    start, shares = jnp.asarray(_START, overlaps.dtype), shares.astype(overlaps.dtype)
    return repeat(improve, Clusters(start, start, shares, shares, start), times=_ROUNDS)
