"""Metrics that are means over rows."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import as_logits, is_soft
from calib_jax._core.guard import on_labelled
from calib_jax._core.labels import class_counts, class_hits, label_mean, top_is_right
from calib_jax._core.numerics import at_label, confidence, finite, is_label, ratio, weighted_mean
from calib_jax._core.types import Array, ArrayLike


def accuracy(logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """The share of rows whose top class is the label.

    Returns:
        A scalar from 0 to 1.

    Examples:
        >>> float(cj.metrics.accuracy([[2.0, 0.0], [3.0, 0.0]], [0, 1]))
        0.5
    """
    return on_labelled(_mean, logits, labels, weights, of=row_correct, soft=True)


def balanced_accuracy(logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """The mean of each class's recall, over the classes that occur in `labels`.

    Returns:
        A scalar from 0 to 1.

    Examples:
        >>> logits, labels = cj.from_binary_probs([0.9, 0.9, 0.7, 0.7]), [1, 1, 1, 0]
        >>> print(f"{cj.metrics.balanced_accuracy(logits, labels):.3f}")
        0.500
    """
    return on_labelled(_balanced_accuracy, logits, labels, weights, soft=True)


def nll(logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """Negative log-likelihood: the mean of -log p[label], in nats. It is infinite if any such p is 0.

    For soft labels y [N, C] it is the cross-entropy, -sum(y log p).

    Returns:
        A scalar of 0 or more, where lower is better.

    Examples:
        >>> logits, labels = cj.from_binary_probs([0.9, 0.9, 0.7, 0.7]), [1, 1, 1, 0]
        >>> print(f"{cj.metrics.nll(logits, labels):.3f}")
        0.443
    """
    return on_labelled(_mean, logits, labels, weights, of=row_nll, soft=True)


def brier(logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """The mean of |p - onehot(label)|^2, summed over all classes, also when there are two.

    For soft labels y [N, C] it is the mean over a label drawn from y, which is |p - y|^2 + 1 - |y|^2.

    Returns:
        A scalar from 0 to 2, where lower is better.

    Examples:
        >>> logits, labels = cj.from_binary_probs([0.9, 0.9, 0.7, 0.7]), [1, 1, 1, 0]
        >>> print(f"{cj.metrics.brier(logits, labels):.3f}")
        0.300
    """
    return on_labelled(_mean, logits, labels, weights, of=row_brier, soft=True)


def signed_ece(logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """Mean confidence minus accuracy: positive when over-confident (Rahaman and Thiery, eq. 5).

    Returns:
        A scalar from -1 to 1, which is ideally 0.

    Examples:
        >>> logits, labels = cj.from_binary_probs([0.9, 0.9, 0.7, 0.7]), [1, 1, 1, 0]
        >>> print(f"{cj.metrics.signed_ece(logits, labels):.3f}")
        0.050
    """
    return on_labelled(_mean, logits, labels, weights, of=_row_overconfidence, soft=True)


def entropy(logits: ArrayLike, labels: ArrayLike | None = None, *, weights: ArrayLike | None = None) -> Array:
    """The mean of -sum(p log p), in nats. `labels` plays no part; it lets this stand in a list of metrics.

    Returns:
        A scalar from 0 to log C.

    Examples:
        >>> logits, labels = cj.from_binary_probs([0.9, 0.9, 0.7, 0.7]), [1, 1, 1, 0]
        >>> print(f"{cj.metrics.entropy(logits, labels):.3f}")
        0.468
    """
    logits = as_logits(logits)
    labels = np.zeros(logits.shape[:-1], np.int32) if labels is None else labels
    return on_labelled(_mean, logits, labels, weights, of=_row_entropy, soft=True)


def deviation_from_calibration(logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """The mean of (y - p)^2 - p (1 - p): 0 if calibrated, negative if under-confident (Rahaman and Thiery, eq. 7).

    The paper defines it for two classes. This is half the sum over all classes, which is the same there.

    Returns:
        A scalar, which is ideally 0.

    Examples:
        >>> logits, labels = cj.from_binary_probs([0.9, 0.9, 0.7, 0.7]), [1, 1, 1, 0]
        >>> print(f"{abs(cj.metrics.deviation_from_calibration(logits, labels)):.3f}")
        0.000
    """
    return on_labelled(_mean, logits, labels, weights, of=_row_deviation, soft=True)


def _mean(logits: Array, labels: Array, weights: Array, *, of: Callable[[Array, Array], Array]) -> Array:
    return weighted_mean(of(logits, labels), weights)


def row_correct(logits: Array, labels: Array) -> Array:
    return top_is_right(logits, labels).astype(logits.dtype)


def row_nll(logits: Array, labels: Array) -> Array:
    if is_soft(labels):
        return label_mean(logits.max(axis=-1, keepdims=True) - logits, labels) - jnp.log(confidence(logits))
    return logits.max(axis=-1) - at_label(logits, labels) - jnp.log(confidence(logits))


def row_brier(logits: Array, labels: Array) -> Array:
    if is_soft(labels):
        return jnp.sum((jax.nn.softmax(logits) - labels) ** 2 + labels * (1 - labels), axis=-1)
    return jnp.sum((jax.nn.softmax(logits) - is_label(logits, labels)) ** 2, axis=-1)


def _row_overconfidence(logits: Array, labels: Array) -> Array:
    return confidence(logits) - row_correct(logits, labels)


def _row_entropy(logits: Array, _: Array) -> Array:
    log_probs = finite(jax.nn.log_softmax(logits))
    return -jnp.sum(jnp.exp(log_probs) * log_probs, axis=-1)


def _row_deviation(logits: Array, labels: Array) -> Array:
    probs = jax.nn.softmax(logits)
    return jnp.sum(probs**2, axis=-1) - label_mean(probs, labels)


def mean_recall(correct: Array, count: Array) -> Array:
    return ratio(correct, count, 0).sum() / (count > 0).sum()


def _balanced_accuracy(logits: Array, labels: Array, weights: Array) -> Array:
    hits = class_hits(weights, row_correct(logits, labels), logits, labels)
    return mean_recall(hits, class_counts(weights, labels, logits.shape[-1]))
