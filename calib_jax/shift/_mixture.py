"""Is a batch a mixture of the validation set's classes?

If only the class shares have changed, the mean of any features is a mixture of the classes' mean features. The
statistic is the squared distance to the nearest such mixture, over what sampling would give.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.frozen import register
from calib_jax._core.numerics import ratio, sample_size
from calib_jax._core.solvers.simplex import nearest_mixture
from calib_jax._core.types import Array, ArrayLike

FEWEST_CASES = 5  # or patients, behind any average that is stored: a mean of fewer would give them away
_LOWEST_LOG_PROB = -40.0
_SUMMARIES = 4  # features besides the logits
_ROWS_OF_A_GUESS = 0.25  # how much the guessed mean of a rare class is trusted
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


@register("class_means")
class ClassMeans:
    means: Array  # [C, features], whitened
    counts: Array
    whitening: Array  # by the covariance within classes
    group_sizes: Array | None = None  # [C]: the rows in the group of a class's average row; format 2 has none

    @classmethod
    def of(cls, features: Array, labels: Array, counts: Array, groups: Array) -> "tuple[ClassMeans, Array]":
        """Also returns the features that it describes, in which rows that too few others would hide are replaced."""
        classes = features.shape[-1] - _SUMMARIES
        sums, class_counts = (jax.ops.segment_sum(x, labels, classes) for x in (counts[:, None] * features, counts))
        is_common = _hides_its_cases(labels, classes, counts, groups)
        rare_together = _hides_its_cases(1 * is_common[labels], 2, counts, groups)[0]
        means = _with_guesses(ratio(sums, class_counts[:, None], 0), class_counts, is_common, rare_together)
        expected, is_broad = _expected_means(features, counts)
        is_expected = is_broad & ~is_common & ~rare_together & (is_common.sum() == 1)  # no other class shows a lift
        means = jnp.where(is_expected[:, None], expected, means)
        features = jnp.where((is_common[labels] | rare_together)[:, None], features, means[labels])

        total, within = jnp.maximum(counts.sum(), 1e-6), features - means[labels]
        covariance = product((counts[:, None] * within).T, within) / jnp.maximum(total - is_common.sum(), 1)
        # The floor serves features that do not vary within a class, as when every prediction is 0 or 1.
        floor = 1e-3 * product(counts, (features - product(counts, features)[None] / total) ** 2) / total + 1e-6
        factor = jnp.linalg.cholesky(0.9 * covariance + jnp.diag(0.1 * jnp.diag(covariance) + floor))
        whitening = jax.scipy.linalg.solve_triangular(factor, jnp.eye(len(factor), dtype=factor.dtype), lower=True).T
        sizes = jax.ops.segment_sum((counts > 0).astype(counts.dtype), groups, len(groups))[groups]
        group_sizes = ratio(jax.ops.segment_sum(counts * sizes, labels, classes), class_counts, 1)
        means = product(means, whitening)
        # Where the rare classes' own rows made the guess, its error is part of the variance within classes.
        trust = jnp.where(is_expected, _ROWS_OF_A_GUESS, _trust_in_guesses(means, class_counts, is_common))
        trust = jnp.where(rare_together & (class_counts > 0), 1, trust)
        class_counts = jnp.where(class_counts > 0, class_counts, _ROWS_OF_A_GUESS)
        group_sizes = jnp.where(is_common, group_sizes, class_counts / trust)
        return cls(means, class_counts, whitening, group_sizes), features

    def without_rare_classes(self) -> "ClassMeans":
        """For stored means that were taken however few cases a class had. On the host."""
        counts, whitening = np.asarray(self.counts), np.asarray(self.whitening)
        group_sizes = np.ones_like(counts) if self.group_sizes is None else np.asarray(self.group_sizes)
        is_common = counts / group_sizes >= FEWEST_CASES
        rare_counts = np.where(~is_common & (counts > _ROWS_OF_A_GUESS), counts, 0)
        if not rare_counts.any():
            return self
        stored = np.linalg.solve(whitening.T.astype(float), np.asarray(self.means, float).T).T.astype(counts.dtype)
        rare_together = np.sum(rare_counts / group_sizes) >= FEWEST_CASES
        # The floor under the variances was a thousandth of those of all rows, which these digits do not show.
        coarse = jnp.asarray(whitening.astype(np.float16).astype(whitening.dtype))
        means = product(
            _with_guesses(stored, np.where(is_common, counts, rare_counts), is_common, rare_together), coarse
        )
        trust = _trust_in_guesses(means, self.counts, is_common)
        return ClassMeans(means, self.counts, coarse, jnp.where(is_common, group_sizes, counts / trust))

    @property
    def shares(self) -> Array:
        return self.counts / self.counts.sum()

    def variance_between(self, shares: Array) -> Array:
        """What the differences between classes add to the variance of an average logit, at these shares."""
        count = len(shares)
        logits = jax.scipy.linalg.solve_triangular(self.whitening[:count, :count], self.means[:, :count].T, trans=1)
        return product((logits - product(logits, shares)[:, None]) ** 2, shares).mean()

    def departure(self, logits: Array, weights: Array, limit: Array) -> Array:
        """A statistic that exceeds `limit` for under 5% of batches that are such a mixture, given normal means."""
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

        # The limits in files of format 2 are for this cruder statistic, so the test fires only if both exceed theirs.
        pooled = distance / (1 / rows + jnp.sum(shares**2 / self.counts)) / _SUMMARIES
        return jnp.minimum(pooled, excess * jnp.where(jnp.isfinite(limit), limit, LIMIT))

    def _noise_of_means(self, logits: Array, weights: Array, shares: Array, squares: Array, least: Array) -> Array:
        """The variance of the mixture's own mean. A class that was rare at home and is common here decides it."""
        log_odds = jnp.log(jnp.maximum(shares, 1e-9) / self.shares)
        memberships = weights[:, None] * jax.nn.softmax(centred_logits(logits) + log_odds[None])
        variances = product(squares, memberships) / (memberships.sum(axis=0) + 1e-12)
        # At worst a group's rows are copies of each other.
        units = self.counts if self.group_sizes is None else self.counts / self.group_sizes
        return jnp.sum(shares**2 / units * jnp.maximum(variances, least))


def _hides_its_cases(parts: Array, count: int, counts: Array, groups: Array) -> Array:
    """For each of `count` parts of the rows, whether it has enough groups and no row has most of its weight."""
    none_left, last = jnp.iinfo(groups.dtype).max, jnp.full(count, -1, groups.dtype)
    for _ in range(FEWEST_CASES):
        last = jax.ops.segment_min(jnp.where((counts > 0) & (groups > last[parts]), groups, none_left), parts, count)
    heaviest, total = jax.ops.segment_max(counts, parts, count), jax.ops.segment_sum(counts, parts, count)
    return (last < none_left) & (heaviest < 0.9 * total)


def _expected_means(features: Array, counts: Array) -> tuple[Array, Array]:
    """Each class's mean if the probabilities are right, which takes no label, and whether enough rows share in it."""
    chances = counts[:, None] * jax.nn.softmax(features[:, :-_SUMMARIES])
    shares = chances / chances.sum(axis=0, keepdims=True)
    return product(shares.T, features), jnp.sum(shares**2, axis=0) < 1 / FEWEST_CASES


def _with_guesses(means: ArrayLike, counts: ArrayLike, is_common: ArrayLike, rare_together: ArrayLike) -> Array:
    """A rare class is taken to look like the others, with its own logit lifted as theirs are.

    The others are the rare ones if they have enough cases together, and otherwise the common ones.
    """
    classes, shares = len(counts), jnp.where(is_common != rare_together, counts, 0)
    shares /= jnp.maximum(shares.sum(), 1e-6)
    overall, own, variety = product(shares, means), product(shares, jnp.diagonal(means)), 1 - jnp.sum(shares**2)
    measured = (own - product(shares, overall[:classes])) / jnp.maximum(variety, 1e-6)
    lift = jnp.where(jnp.sum(shares > 0) > 1, measured, own * classes / (classes - 1))  # one class alone is mirrored
    lifts = lift * (jnp.eye(classes, dtype=shares.dtype) - shares[None])
    return jnp.where(is_common[:, None], means, overall[None] + jnp.pad(lifts, ((0, 0), (0, _SUMMARIES))))


def _trust_in_guesses(means: Array, counts: Array, is_common: ArrayLike) -> Array:
    """In rows. The mirror image of one class is a poor guess, and the more so the farther off it lies."""
    distances = jnp.sum((means - product(counts, means)[None] / counts.sum()) ** 2, axis=1)
    return 1 / jnp.maximum(jnp.where(is_common.sum() == 1, distances / 2, 0), 1 / _ROWS_OF_A_GUESS)


def _chi_square_quantile(freedom: Array) -> Array:
    """By Wilson and Hilferty's approximation."""
    variance = 2 / (9 * freedom)
    return freedom * (1 - variance + _NORMAL_QUANTILE * jnp.sqrt(variance)) ** 3
