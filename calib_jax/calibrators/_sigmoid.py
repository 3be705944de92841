"""Platt scaling (Platt, 1999) and beta calibration (Kull et al., 2017), each class against the rest."""

import jax
import jax.numpy as jnp

from calib_jax._core.numerics import along_last, is_label, log_odds, sample_size
from calib_jax._core.solvers.smooth import logistic_regression
from calib_jax._core.types import Array, ArrayLike
from calib_jax._fitted import Fitted, fit_with, static, stored_as

_ODDS_OF_CERTAINTY = 20.0  # stands in for the infinite log-odds of probability 0 or 1


@stored_as("sigmoid")
class SigmoidScaling(Fitted):
    """sigmoid(a log p - b log(1 - p) + c) for each class. Platt scaling is the case a = b."""

    a: Array
    b: Array
    c: Array
    converged: Array
    num_classes: int = static()

    def _apply(self, logits: Array) -> Array:
        self._check_single(self.converged)
        a, b, c = (along_last(x, logits.ndim) for x in (self.a, self.b, self.c))
        odds = _bounded_odds(logits)
        return jax.nn.log_softmax(jax.nn.log_sigmoid(a * jax.nn.log_sigmoid(odds) - b * jax.nn.log_sigmoid(-odds) + c))


def fit_platt(logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> SigmoidScaling:
    """Platt scaling: sigmoid(a log-odds + c) for each class against the rest, normalised.

    Platt's targets, (n + 1) / (n + 2) for n positives and 1 / (m + 2) for m negatives, keep the fit finite.
    The result has `.a` and `.c`, one value a class, and `.converged`.
    """
    return fit_with(_fit, logits, labels, weights, beta=False)


def fit_beta(logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> SigmoidScaling:
    """Beta calibration: sigmoid(a log p - b log(1 - p) + c) with a, b >= 0, otherwise as `fit_platt`."""
    return fit_with(_fit, logits, labels, weights, beta=True)


def _bounded_odds(logits: Array) -> Array:
    odds = log_odds(logits)
    return jnp.where(jnp.abs(odds) > 1e8, jnp.sign(odds) * _ODDS_OF_CERTAINTY, odds)


def _fit(logits: Array, labels: Array, weights: Array, *, beta: bool) -> SigmoidScaling:
    logits, weights = jax.lax.stop_gradient((logits, weights * sample_size(weights) / weights.sum()))

    def one_class(column: tuple[Array, Array]) -> tuple[Array, Array]:
        odds, hits = column
        positives, negatives = jnp.sum(weights * hits), jnp.sum(weights * ~hits)
        targets = jnp.where(hits, (positives + 1) / (positives + 2), 1 / (negatives + 2))
        if beta:
            return _fit_beta(odds, targets, weights)
        coefficients, _, converged = logistic_regression(jnp.stack([odds, jnp.ones_like(odds)]), targets, weights)
        return coefficients[jnp.array([0, 0, 1])], converged

    coefficients, converged = jax.lax.map(one_class, (_bounded_odds(logits).T, is_label(logits, labels).T))
    a, b, c = coefficients.T
    return SigmoidScaling(a, b, c, converged.all(), logits.shape[-1])


def _fit_beta(odds: Array, targets: Array, weights: Array) -> tuple[Array, Array]:
    """The best of the fits, with each of a and b free or held at 0, that keeps both non-negative."""
    features = jnp.stack([jax.nn.log_sigmoid(odds), -jax.nn.log_sigmoid(-odds), jnp.ones_like(odds)])
    free = jnp.array([[1, 1, 1], [1, 0, 1], [0, 1, 1], [0, 0, 1]], odds.dtype)
    fits, losses, converged = jax.lax.map(
        lambda on: logistic_regression(on[:, None] * features, targets, weights), free
    )
    best = jnp.where((fits[:, :2] >= 0).all(axis=1), losses, jnp.inf).argmin()
    return fits[best], converged[best]
