"""Whether to believe share matching, which takes every pile-up of predictions for lost accuracy.

A site with other class shares piles predictions up too. Each check here looks for a sign of that.
"""

import jax
import jax.numpy as jnp

from calib_jax._core.numerics import confidence
from calib_jax._core.types import Array
from calib_jax.shift._adaptation import Refusal
from calib_jax.shift._clusters import Clusters, clusters_of
from calib_jax.shift._mixture import ClassMeans, Departure
from calib_jax.shift._share_matching import Matched

_LEAST_SKILL_LEFT = 0.3  # of the accuracy above chance that the confidences claim
_LEAST_SEPARATION = 0.45  # of the clusters, where the validation set has about 1
_MOST_CLUSTERING, _LEAST_CLUSTERING = 0.2, 0.015  # in log-likelihood a row
_MOST_DOUBT = 0.12
_UNCHANGED, _MILD = 0.995, 0.9  # sharpnesses


def refusal_of(matched: Matched, log_probs: Array, weights: Array, classes: ClassMeans, departure: Departure) -> Array:
    """The first `Refusal` that applies."""
    chance = 1 / log_probs.shape[-1]
    claimed = jnp.average(confidence(log_probs), weights=weights)
    near_chance = matched.accuracy - chance < _LEAST_SKILL_LEFT * (claimed - chance)
    old, own = _with_old_and_own_shares(log_probs, weights, classes, departure)
    one_cluster = old.factor < _LEAST_SEPARATION * jnp.sqrt(old.variance)
    # Logits that have shrunk badly fit no clusters well, so there a gain says less.
    clustering = (own.log_likelihood - old.log_likelihood) / jnp.maximum(matched.shrinkage, 1)
    # Weaker clustering counts too, where much softening rests on a small shift, as after a false alarm.
    doubt = (jnp.maximum(clustering, 0) + _LEAST_CLUSTERING) * -jnp.log(matched.sharpness) / departure.size
    checks = {
        Refusal.NONE: matched.sharpness > _UNCHANGED,
        Refusal.NEAR_CHANCE: near_chance & one_cluster,
        Refusal.OTHER_SHARES: (clustering > _MOST_CLUSTERING) & (matched.sharpness < _MILD),
        Refusal.SHIFT_TOO_SMALL: doubt > _MOST_DOUBT,
    }
    return jnp.select(list(checks.values()), [jnp.int32(refusal) for refusal in checks], jnp.int32(Refusal.NONE))


def _with_old_and_own_shares(
    log_probs: Array, weights: Array, classes: ClassMeans, departure: Departure
) -> tuple[Clusters, Clusters]:
    """The rows' clusters at the validation set's class shares, and at those that fit the rows best."""
    starts = jnp.stack([classes.shares, 0.9 * departure.shares + 0.1 * classes.shares])
    fit = jax.vmap(lambda shares, refit: clusters_of(log_probs, weights, classes, shares, refit))
    both = fit(starts, jnp.array([False, True]))
    return Clusters(*(x[0] for x in both)), Clusters(*(x[1] for x in both))
