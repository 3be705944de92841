"""Platt scaling (Platt, 1999) and beta calibration (Kull et al., 2017), each class against the rest."""

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.backend import map_items
from calib_jax._core.checks import all_within
from calib_jax._core.frozen import register, static
from calib_jax._core.guard import on_labelled
from calib_jax._core.numerics import HUGE, along_last, as_counts, is_label, log_odds
from calib_jax._core.solvers.logistic import Regression, logistic_regression
from calib_jax._core.status import Status, has_converged, status_if, worst
from calib_jax._core.types import Array, ArrayLike
from calib_jax.base import Calibrator
from calib_jax.calibrators._per_class import certain_from, few_rows_status, with_certainties

_ODDS_OF_CERTAINTY = 20.0  # stands in for the infinite log-odds of probability 0 or 1
_COPIES = 8  # about how many numbers a regression holds for each row


@register("sigmoid")
class SigmoidScaling(Calibrator):
    """sigmoid(a log p - b log(1 - p) + c) for each class. Platt scaling is the case a = b.

    It has `.a`, `.b` and `.c`, one value a class, and `.converged`.
    """

    a: Array
    b: Array
    c: Array
    num_classes: int = static()
    certain: Array | None = None  # the log-odds from which a class counts as impossible or certain

    def apply(self, logits: Array) -> Array:
        a, b, c = (along_last(x, logits.ndim) for x in (self.a, self.b, self.c))
        odds = with_certainties(log_odds(logits), self.certain, _ODDS_OF_CERTAINTY)
        return jax.nn.log_softmax(jax.nn.log_sigmoid(a * jax.nn.log_sigmoid(odds) - b * jax.nn.log_sigmoid(-odds) + c))

    @property
    def converged(self) -> Array:
        return has_converged(self.status)

    def _is_sound(self) -> bool:
        shape = (*np.shape(self.status), self.num_classes)
        return all(np.shape(x) == shape and all_within(x, -HUGE, HUGE) for x in (self.a, self.b, self.c))


def fit_platt(logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> SigmoidScaling:
    """Platt scaling: sigmoid(a log-odds + c) for each class against the rest, normalised.

    Platt's targets, (n + 1) / (n + 2) for n positives and 1 / (m + 2) for m negatives, keep the fit finite.

    Args:
        logits: [N, C], where N may be any leading shape.
        labels: [N].
        weights: [N]. Weight 0 leaves a row out.

    Returns:
        A `SigmoidScaling`, with `.a`, `.b` and `.c` of shape [C], where `.b` equals `.a`. Calling it on logits [..., C]
        gives log-probabilities [..., C].

    Examples:
        >>> logits = cj.from_binary_logits([-2.0, 2.0] * 20)
        >>> print(np.array(cj.calibrators.fit_platt(logits, [0, 1, 0, 1, 1, 0, 0, 1] * 5).a).round(2))
        [0.49 0.49]

    References:
        Platt, Probabilistic outputs for support vector machines, 1999.
    """
    return on_labelled(_fit, logits, labels, weights, beta=False)


def fit_beta(logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> SigmoidScaling:
    """Beta calibration: sigmoid(a log p - b log(1 - p) + c) with a, b >= 0, otherwise as `fit_platt`.

    Returns:
        A `SigmoidScaling`, with `.a`, `.b` and `.c` of shape [C]. Calling it on logits [..., C] gives log-probabilities
        [..., C].

    Examples:
        >>> logits = cj.from_binary_logits([-2.0, 2.0] * 20)
        >>> print(np.exp(cj.calibrators.fit_beta(logits, [0, 1, 0, 1, 1, 0, 0, 1] * 5)(logits[1])).round(2))
        [0.27 0.73]

    References:
        Kull, Silva Filho and Flach, Beta calibration, 2017.
    """
    return on_labelled(_fit, logits, labels, weights, beta=True)


def _fit(logits: Array, labels: Array, weights: Array, *, beta: bool) -> SigmoidScaling:
    counts, classes = as_counts(weights), logits.shape[-1]

    def one_class(column: tuple[Array, Array]) -> Regression:
        odds, hits = column
        positives, negatives = jnp.sum(counts * hits), jnp.sum(counts * ~hits)
        targets = jnp.where(hits, (positives + 1) / (positives + 2), 1 / (negatives + 2))
        return _fit_beta(odds, targets, counts) if beta else logistic_regression(odds[None], targets, counts)

    odds = log_odds(logits)
    certain = certain_from(odds, weights)
    columns = with_certainties(odds, certain, _ODDS_OF_CERTAINTY).T, is_label(logits, labels).T
    fits = map_items(one_class, columns, entries=_COPIES * (4 if beta else 1) * len(labels))
    status = worst(
        status_if(~fits.converged.all(), Status.NOT_CONVERGED),
        status_if(fits.too_flat.all(), Status.TOO_FLAT),
        few_rows_status(labels, weights, classes),
    )
    return SigmoidScaling(fits.slopes[:, 0], fits.slopes[:, -1], fits.intercept, classes, certain, status=status)


def _fit_beta(odds: Array, targets: Array, weights: Array) -> Regression:
    """The best of the fits, with each of a and b free or held at 0, that keeps both non-negative."""
    features = jnp.stack([jax.nn.log_sigmoid(odds), -jax.nn.log_sigmoid(-odds)])
    free = jnp.array([[1, 1], [1, 0], [0, 1], [0, 0]], odds.dtype)

    def fit_with(is_free: Array) -> Regression:
        return logistic_regression(is_free[:, None] * features, targets, weights)

    fits = map_items(fit_with, free, entries=_COPIES * len(odds))
    best = jnp.where((fits.slopes >= 0).all(axis=1), fits.loss, jnp.inf).argmin()
    return jax.tree.map(lambda x: x[best], fits)._replace(too_flat=fits.too_flat[0])
