"""Ensemble temperature scaling (Zhang, Kailkhura and Han, 2020)."""

import jax
import jax.numpy as jnp

from calib_jax._core.numerics import below_top, finite, is_label, keep_top_class, ratio, weighted_mean
from calib_jax._core.types import Array, ArrayLike
from calib_jax._fitted import Fitted, fit_with, static, stored_as
from calib_jax.calibrators._temperature import search_temperature, tempered


@stored_as("ensemble_temperature")
class EnsembleTemperatureScaling(Fitted):
    temperature: Array
    mixture: Array
    at_bound: Array
    num_classes: int = static()

    def _apply(self, logits: Array) -> Array:
        self._check_single(self.temperature)
        uniform = jnp.full_like(logits, -jnp.log(self.num_classes))
        terms = (tempered(logits, self.temperature), jax.nn.log_softmax(logits), uniform)
        shares = jnp.where(self.mixture == 0, -1e30, jnp.log(jnp.where(self.mixture == 0, 1, self.mixture)))
        mixed = jax.nn.logsumexp(jnp.stack([finite(term) + w for term, w in zip(terms, shares, strict=True)]), axis=0)
        return keep_top_class(jnp.where(mixed < -1e29, -jnp.inf, mixed), logits)


def fit_ensemble_temperature(
    logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None
) -> EnsembleTemperatureScaling:
    """ETS: w0 softmax(z / T) + w1 softmax(z) + w2 / C. It keeps the predicted class.

    As in the authors' code, T is fitted first and then w on the simplex, both by squared error. The result
    has `.temperature`, `.mixture` (w) and `.at_bound`.

    Example:
        >>> calibrator = cj.calibrators.fit_ensemble_temperature([[4.0, 0.0]] * 4, [0, 0, 0, 1])
        >>> print(jnp.exp(calibrator([4.0, 0.0])).round(2))
        [0.75 0.25]
    """
    return fit_with(_fit, logits, labels, weights)


def _fit(logits: Array, labels: Array, weights: Array) -> EnsembleTemperatureScaling:
    targets, gaps = is_label(logits, labels), jnp.maximum(below_top(logits), -1e20)

    def probabilities(temperature: Array | float) -> Array:
        odds = jnp.exp(jnp.maximum(gaps * (1 / temperature), -100))
        return odds / odds.sum(axis=-1, keepdims=True)

    def inner(a: Array, b: Array) -> Array:
        return weighted_mean((a * b).sum(axis=-1), weights)

    def brier(temperature: Array) -> Array:
        error = probabilities(temperature) - targets
        return inner(error, error)

    scaling = search_temperature(brier, logits, weights)
    scaled = probabilities(scaling.temperature)
    # Steps away from the tempered term are far better conditioned than the three terms themselves.
    u, v, error = probabilities(1.0) - scaled, 1 / logits.shape[-1] - scaled, scaled - targets
    mixture = _least_on_simplex(inner(u, u), inner(u, v), inner(v, v), inner(u, error), inner(v, error))
    return EnsembleTemperatureScaling(scaling.temperature, mixture, scaling.at_bound, logits.shape[-1])


def _least_on_simplex(uu: Array, uv: Array, vv: Array, ue: Array, ve: Array) -> Array:
    """The (1 - a - b, a, b) that minimises |e + a u + b v|^2: the best of three edges and the interior."""
    zero, determinant = jnp.zeros_like(uu), uu * vv - uv * uv
    far_edge = ratio(vv - uv + ve - ue, uu - 2 * uv + vv, 0).clip(0, 1)
    a = jnp.stack([ratio(-ue, uu, 0).clip(0, 1), zero, far_edge, ratio(uv * ve - vv * ue, determinant, -1)])
    b = jnp.stack([zero, ratio(-ve, vv, 0).clip(0, 1), 1 - far_edge, ratio(uv * ue - uu * ve, determinant, -1)])
    change = a * a * uu + 2 * a * b * uv + b * b * vv + 2 * (a * ue + b * ve)
    best = jnp.where((a >= 0) & (b >= 0) & (b <= 1 - a), change, jnp.inf).argmin()
    return jnp.stack([1 - a[best] - b[best], a[best], b[best]]).clip(0)
