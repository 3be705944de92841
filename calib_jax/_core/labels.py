"""What a kernel asks of its labels, whether they are class indices [N] or soft labels [N, C].

For soft labels each answer is the mean of the hard answer, over a class that is drawn from the row's shares.
"""

import jax.numpy as jnp

from calib_jax._core.checks import is_soft
from calib_jax._core.numerics import as_counts, at_label, bin_sums, is_label, top_class
from calib_jax._core.types import Array


def label_mean(values: Array, labels: Array) -> Array:
    """[N]: the label's entry of `values` [N, C]. An infinite value adds nothing where its share is 0."""
    if not is_soft(labels):
        return at_label(values, labels)
    return jnp.sum(labels * jnp.where(jnp.isinf(values) & (labels == 0), 0, values), axis=-1)


def label_shares(logits: Array, labels: Array) -> Array:
    """[N, C]: whether each class is the label."""
    return labels if is_soft(labels) else is_label(logits, labels)


def top_is_right(logits: Array, labels: Array) -> Array:
    return at_label(labels, top_class(logits)) if is_soft(labels) else top_class(logits) == labels


def top_is_wrong(logits: Array, labels: Array) -> Array:
    return 1 - top_is_right(logits, labels) if is_soft(labels) else top_class(logits) != labels


def count_mistakes(logits: Array, labels: Array, weights: Array) -> Array:
    return jnp.sum(as_counts(weights) * top_is_wrong(logits, labels))


def class_counts(weights: Array, labels: Array, classes: int) -> Array:
    """[C]: the weight of each class's rows."""
    return jnp.sum(weights[:, None] * labels, axis=0) if is_soft(labels) else bin_sums(weights, labels, classes)


def class_hits(weights: Array, correct: Array, logits: Array, labels: Array) -> Array:
    """[C]: the weight of the rows of each class that have it on top, given `top_is_right` as `correct`."""
    return bin_sums(weights * correct, top_class(logits) if is_soft(labels) else labels, logits.shape[-1])
