"""Ensemble temperature scaling (Zhang, Kailkhura and Han, 2020)."""

import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import all_within
from calib_jax._core.frozen import register, static
from calib_jax._core.guard import on_labelled
from calib_jax._core.labels import count_mistakes
from calib_jax._core.numerics import (
    as_shares,
    finite,
    is_label,
    is_log_of_zero,
    keep_top_class,
    log_or_minus_infinity,
    ratio,
    weighted_mean,
)
from calib_jax._core.status import Status
from calib_jax._core.types import Array, ArrayLike
from calib_jax.calibrators._temperature import Tempering, bounded_gaps, search_temperature, temperature_kernel, tempered


@register("ensemble_temperature")
class EnsembleTemperatureScaling(Tempering):
    """The `.mixture` of softmax(z / `.temperature`), softmax(z) and the uniform distribution. It has `.at_bound`."""

    mixture: Array
    num_classes: int = static()
    _ranges: ClassVar = {"mixture": (0, 1.001)}

    def apply(self, logits: Array) -> Array:
        uniform = jnp.full_like(logits, -jnp.log(self.num_classes))
        terms = (tempered(logits, self.temperature), jax.nn.log_softmax(logits), uniform)
        shares = finite(log_or_minus_infinity(self.mixture))
        mixed = jax.nn.logsumexp(jnp.stack([finite(term) + w for term, w in zip(terms, shares, strict=True)]), axis=0)
        return keep_top_class(jnp.where(is_log_of_zero(mixed), -jnp.inf, mixed), logits)

    def _within_limits(self) -> Self:
        return dataclasses.replace(self, mixture=as_shares(super()._within_limits().mixture, axis=-1))

    def _is_sound(self) -> bool:
        on_simplex = all_within(np.sum(self.mixture, axis=-1), 0.999, 1.001)
        return super()._is_sound() and on_simplex and np.shape(self.mixture) == (*np.shape(self.status), 3)


def fit_ensemble_temperature(
    logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None
) -> EnsembleTemperatureScaling:
    """ETS: w0 softmax(z / T) + w1 softmax(z) + w2 / C. It keeps the predicted class.

    As in the authors' code, T is fitted first and then w on the simplex, both by squared error. With too few
    mistakes that error has no best T, so the result is `fit_temperature`'s, with `at_bound` set.

    Args:
        logits: [N, C], where N may be any leading shape.
        labels: [N].
        weights: [N]. Weight 0 leaves a row out.

    Returns:
        An `EnsembleTemperatureScaling`, with the scalar `.temperature` and the `.mixture` [3]. Calling it on logits
        [..., C] gives log-probabilities [..., C].

    Examples:
        >>> calibrator = cj.calibrators.fit_ensemble_temperature([[4.0, 0.0]] * 4, [0, 0, 0, 1])
        >>> print(jnp.exp(calibrator([4.0, 0.0])).round(2))
        [0.75 0.25]

    References:
        Zhang, Kailkhura and Han, Mix-n-Match, 2020.
    """
    return on_labelled(_fit, logits, labels, weights)


def _fit(logits: Array, labels: Array, weights: Array) -> EnsembleTemperatureScaling:
    targets, gaps = is_label(logits, labels), bounded_gaps(logits)

    def probabilities(temperature: Array | float) -> Array:
        odds = jnp.exp(jnp.maximum(gaps * (1 / temperature), -100))
        return odds / odds.sum(axis=-1, keepdims=True)

    def inner(a: Array, b: Array) -> Array:
        return weighted_mean((a * b).sum(axis=-1), weights)

    def brier(temperature: Array) -> Array:
        error = probabilities(temperature) - targets
        return inner(error, error)

    temperature, status = search_temperature(brier, logits, weights)
    scaled = probabilities(temperature)
    # Steps away from the tempered term are far better conditioned than the three terms themselves.
    u, v, error = probabilities(1.0) - scaled, 1 / logits.shape[-1] - scaled, scaled - targets
    mixture = _least_on_simplex(inner(u, u), inner(u, v), inner(v, v), inner(u, error), inner(v, error))
    # With no confident mistake, squared error is least for a map that is sure of everything.
    cautious = temperature_kernel(logits, labels, weights).temperature
    reckless = ((status == Status.AT_BOUND.value) | (count_mistakes(logits, labels, weights) == 0)) & (
        temperature < cautious
    )
    return EnsembleTemperatureScaling(
        jnp.where(reckless, cautious, temperature),
        jnp.where(reckless, jnp.array([1, 0, 0], mixture.dtype), mixture),
        logits.shape[-1],
        status=jnp.where(reckless, jnp.int32(Status.AT_BOUND), status),
    )


def _least_on_simplex(uu: Array, uv: Array, vv: Array, ue: Array, ve: Array) -> Array:
    """The (1 - a - b, a, b) that minimises |e + a u + b v|^2: the best of three edges and the interior."""
    zero, determinant = jnp.zeros_like(uu), uu * vv - uv * uv
    far_edge = ratio(vv - uv + ve - ue, uu - 2 * uv + vv, 0).clip(0, 1)
    a = jnp.stack([ratio(-ue, uu, 0).clip(0, 1), zero, far_edge, ratio(uv * ve - vv * ue, determinant, -1)])
    b = jnp.stack([zero, ratio(-ve, vv, 0).clip(0, 1), 1 - far_edge, ratio(uv * ue - uu * ve, determinant, -1)])
    change = a * a * uu + 2 * a * b * uv + b * b * vv + 2 * (a * ue + b * ve)
    best = jnp.where((a >= 0) & (b >= 0) & (b <= 1 - a), change, jnp.inf).argmin()
    return jnp.stack([1 - a[best] - b[best], a[best], b[best]]).clip(0)
