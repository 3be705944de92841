"""Is a batch a mixture of the validation set's classes?

If only the class shares have changed, the mean of any features is a mixture of the classes' mean features. The
statistic is the squared distance to the nearest such mixture, over what sampling would give.
"""

import functools

import jax
import jax.numpy as jnp

from calib_jax._core.frozen import register
from calib_jax._core.numerics import at_label, ratio
from calib_jax._core.solvers.simplex import nearest_mixture
from calib_jax._core.types import Array

_LOWEST_LOG_PROB = -40.0
_SUMMARIES = 4  # features besides the logits: about the statistic's degrees of freedom
_ROWS_OF_A_GUESS = 0.25  # how much the guessed mean of a class without rows is trusted
_SPLITS, _BATCHES_A_SPLIT = 8, 32
_MOST_SKEW = 10.0
_LOWEST_LIMIT, _QUANTILE = 3.0, 0.98
_product = functools.partial(jnp.matmul, precision="highest")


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


@register("class_means")
class ClassMeans:
    means: Array  # [C, features], whitened
    counts: Array
    whitening: Array  # by the covariance within classes

    @classmethod
    def of(cls, features: Array, labels: Array, counts: Array) -> "ClassMeans":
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
        covariance = _product((counts[:, None] * within).T, within) / jnp.maximum(total - (class_counts > 0).sum(), 1)
        # The floor serves features that do not vary within a class, as when every prediction is 0 or 1.
        floor = 1e-3 * jnp.sum(counts[:, None] * (features - overall[None]) ** 2, axis=0) / total + 1e-6
        factor = jnp.linalg.cholesky(0.9 * covariance + jnp.diag(0.1 * jnp.diag(covariance) + floor))
        whitening = jax.scipy.linalg.solve_triangular(factor, jnp.eye(len(factor), dtype=factor.dtype), lower=True).T
        return cls(_product(means, whitening), jnp.where(class_counts > 0, class_counts, _ROWS_OF_A_GUESS), whitening)

    def statistic(self, mean_features: Array, rows: Array) -> Array:
        """About 1 for a batch of `rows` that is such a mixture."""
        target = _product(mean_features, self.whitening)
        shares = nearest_mixture(self.means, target)
        distance = jnp.sum((target - _product(shares, self.means)) ** 2)
        return distance / (1 / rows + jnp.sum(shares**2 / self.counts)) / _SUMMARIES


def resampled_limit(key: Array, features: Array, labels: Array, counts: Array, groups: Array) -> Array:
    """What the statistic seldom exceeds when one half of the validation set meets skewed batches of the other."""
    classes = features.shape[-1] - _SUMMARIES

    def one_split(key: Array) -> Array:
        half_key, skew_key, keep_key = jax.random.split(key, 3)
        known = jax.random.bernoulli(half_key, 0.5, labels.shape)[groups]
        reference, others = ClassMeans.of(features, labels, counts * known), counts * ~known
        skews = _MOST_SKEW ** jax.random.uniform(skew_key, (_BATCHES_A_SPLIT, classes), jnp.float32)
        # From all of the other half down to a sixteenth of it.
        sizes = jnp.geomspace(1, 1 / 16, _BATCHES_A_SPLIT, dtype=jnp.float32)[:, None]
        kept = jax.random.uniform(keep_key, (_BATCHES_A_SPLIT, len(labels)), jnp.float32) < sizes
        emphasis = (kept * skews[:, labels]).astype(features.dtype)
        total, squares = (_product(x, others) for x in (emphasis, emphasis**2))
        means = ratio(_product(emphasis * others[None], features), total[:, None], 0)
        statistics = jax.vmap(reference.statistic)(means, ratio(total**2, squares, 1))
        return jnp.where((total > 0) & (counts * known).any(), statistics, jnp.nan)

    limit = jnp.nanquantile(jax.lax.map(one_split, jax.random.split(key, _SPLITS)), _QUANTILE)
    return jnp.where(jnp.isnan(limit), jnp.inf, jnp.maximum(limit, _LOWEST_LIMIT))
