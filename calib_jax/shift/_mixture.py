"""Is a batch a mixture of the validation set's classes?

If only the class shares have changed, the mean of any features is a mixture of the classes' mean features. The
statistic is the squared distance to the nearest such mixture, over what sampling would give.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from calib_jax._core.frozen import register
from calib_jax._core.numerics import at_label, ratio, sample_size
from calib_jax._core.solvers.simplex import nearest_mixture
from calib_jax._core.types import Array

_LOWEST_LOG_PROB = -40.0
_SUMMARIES = 4  # features besides the logits
_ROWS_OF_A_GUESS = 0.25  # how much the guessed mean of a class without rows is trusted
LIMIT = 3.0
_NORMAL_QUANTILE = 1.7  # 95.5%
product = functools.partial(jnp.matmul, precision="highest")


def centred_logits(logits: Array) -> Array:
    log_probs = jnp.maximum(jax.nn.log_softmax(logits), _LOWEST_LOG_PROB)
    return log_probs - log_probs.mean(axis=-1, keepdims=True)


def features_of(logits: Array) -> Array:
    """[N, C + 4]: the centred logits, their log norm, their maximum, the gap between the top two, and the entropy."""
    centred = centred_logits(logits)
    top, log_probs = centred.max(axis=-1), jax.nn.log_softmax(centred)
    second = jnp.where(jax.nn.one_hot(centred.argmax(axis=-1), logits.shape[-1], dtype=bool), -jnp.inf, centred)
    norm, entropy = jnp.log(jnp.sum(centred**2, axis=-1) + 0.01) / 2, -jnp.sum(jnp.exp(log_probs) * log_probs, axis=-1)
    return jnp.concatenate([centred, jnp.stack([norm, top, top - second.max(axis=-1), entropy], axis=-1)], axis=-1)


class Departure(NamedTuple):
    """How far a batch lies from the nearest mixture of the classes."""

    statistic: Array
    size: Array  # the distance beyond what sampling explains, in standard deviations within a class
    shares: Array  # of that mixture


@register("class_means")
class ClassMeans:
    means: Array  # [C, features], whitened
    counts: Array
    whitening: Array  # by the covariance within classes
    group_sizes: Array | None = None  # [C]: the rows in the group of a class's average row; release 0.2 has none

    @classmethod
    def of(cls, features: Array, labels: Array, counts: Array, groups: Array) -> "ClassMeans":
        classes = features.shape[-1] - _SUMMARIES
        sums, class_counts = (jax.ops.segment_sum(x, labels, classes) for x in (counts[:, None] * features, counts))
        total = jnp.maximum(counts.sum(), 1e-6)
        overall = sums.sum(axis=0) / total
        # A class without rows is taken to look like the others, with its own logit on top.
        own = jnp.sum(counts * at_label(features, labels)) / total
        logits = own * (classes * jnp.eye(classes, dtype=features.dtype) - 1) / (classes - 1)
        guesses = jnp.concatenate([logits, jnp.broadcast_to(overall[classes:], (classes, _SUMMARIES))], axis=1)
        means = jnp.where(class_counts[:, None] > 0, ratio(sums, class_counts[:, None], 0), guesses)
        within = features - means[labels]
        covariance = product((counts[:, None] * within).T, within) / jnp.maximum(total - (class_counts > 0).sum(), 1)
        # The floor serves features that do not vary within a class, as when every prediction is 0 or 1.
        floor = 1e-3 * jnp.sum(counts[:, None] * (features - overall[None]) ** 2, axis=0) / total + 1e-6
        factor = jnp.linalg.cholesky(0.9 * covariance + jnp.diag(0.1 * jnp.diag(covariance) + floor))
        whitening = jax.scipy.linalg.solve_triangular(factor, jnp.eye(len(factor), dtype=factor.dtype), lower=True).T
        sizes = jax.ops.segment_sum((counts > 0).astype(counts.dtype), groups, len(groups))[groups]
        group_sizes = ratio(jax.ops.segment_sum(counts * sizes, labels, classes), class_counts, 1)
        class_counts = jnp.where(class_counts > 0, class_counts, _ROWS_OF_A_GUESS)
        return cls(product(means, whitening), class_counts, whitening, group_sizes)

    @property
    def shares(self) -> Array:
        return self.counts / self.counts.sum()

    def variance_between(self, shares: Array) -> Array:
        """What the differences between classes add to the variance of an average logit, at these shares."""
        count = len(shares)
        logits = jax.scipy.linalg.solve_triangular(self.whitening[:count, :count], self.means[:, :count].T, trans=1)
        return product((logits - product(logits, shares)[:, None]) ** 2, shares).mean()

    def departure(self, logits: Array, weights: Array, limit: Array) -> Departure:
        """The statistic exceeds `limit` for under 5% of batches that are such a mixture, if their means are normal."""
        features, rows, weights = features_of(logits), sample_size(weights), weights / weights.sum()
        mean = product(weights, features)
        target = product(mean, self.whitening)
        shares = nearest_mixture(self.means, target)
        residual = target - product(shares, self.means)
        distance = jnp.sum(residual**2)

        # Classes differ in noise, so it is measured in the batch, along the residual, and never taken for less than
        # the validation set's. The distance counts as noise too, or a few odd rows would fire the test.
        squares = product(features - mean[None], product(self.whitening, residual)) ** 2 / (distance + 1e-12)
        variance = jnp.maximum(product(weights, squares), 1)
        noise = (variance + distance) / rows + self._noise_of_means(logits, weights, shares, squares, variance)
        # Each class that the mixture leaves out is one more direction in which noise stays in the residual.
        freedom = _SUMMARIES + jnp.sum(shares == 0).astype(distance.dtype)
        excess = distance / noise / _chi_square_quantile(freedom)

        # Release 0.2 resampled its limits for this cruder statistic, so the test fires only if both exceed theirs.
        pooled = distance / (1 / rows + jnp.sum(shares**2 / self.counts)) / _SUMMARIES
        statistic = jnp.minimum(pooled, excess * jnp.where(jnp.isfinite(limit), limit, LIMIT))
        return Departure(statistic, jnp.sqrt(jnp.maximum(distance - freedom * noise, 1e-12)), shares)

    def _noise_of_means(self, logits: Array, weights: Array, shares: Array, squares: Array, least: Array) -> Array:
        """The variance of the mixture's own mean. A class that was rare at home and is common here decides it."""
        log_odds = jnp.log(jnp.maximum(shares, 1e-9) / self.shares)
        memberships = weights[:, None] * jax.nn.softmax(centred_logits(logits) + log_odds[None])
        variances = product(squares, memberships) / (memberships.sum(axis=0) + 1e-12)
        # At worst a group's rows are copies of each other.
        units = self.counts if self.group_sizes is None else self.counts / self.group_sizes
        return jnp.sum(shares**2 / units * jnp.maximum(variances, least))


def _chi_square_quantile(freedom: Array) -> Array:
    """By Wilson and Hilferty's approximation."""
    variance = 2 / (9 * freedom)
    return freedom * (1 - variance + _NORMAL_QUANTILE * jnp.sqrt(variance)) ** 3
