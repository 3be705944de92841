"""Structured matrix scaling (Berta, Holzmüller, Jordan and Bach, 2026)."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import all_within, as_scalar
from calib_jax._core.frozen import register, static
from calib_jax._core.guard import on_labelled, spoilt_unless
from calib_jax._core.labels import label_mean
from calib_jax._core.numerics import HUGE, sample_size, weighted_mean
from calib_jax._core.solvers.lbfgs import lbfgs
from calib_jax._core.status import Status, has_converged, status_if, worst
from calib_jax._core.types import Array, ArrayLike
from calib_jax.base import Calibrator
from calib_jax.calibrators._affine import affine
from calib_jax.calibrators._per_class import few_rows_status, uniform_share
from calib_jax.calibrators._temperature import temperature_kernel, tempered


@register("structured_matrix")
class StructuredMatrixScaling(Calibrator):
    """softmax(log q @ `.scale` + `.bias`), where q is softmax(z / `.temperature`) with `.smoothing` of uniform."""

    temperature: Array
    smoothing: Array
    scale: Array
    bias: Array
    num_classes: int = static()
    _ranges: ClassVar = {"smoothing": (1e-7, 1)}

    def apply(self, logits: Array) -> Array:
        return jax.nn.log_softmax(affine(_features(logits, self.temperature, self.smoothing), self.scale, self.bias))

    @property
    def converged(self) -> Array:
        return has_converged(self.status)

    def _is_sound(self) -> bool:
        vector = (*np.shape(self.status), self.num_classes)
        return (
            (np.shape(self.bias), np.shape(self.scale)) == (vector, (*vector, self.num_classes))
            and np.shape(self.temperature) == np.shape(self.smoothing) == np.shape(self.status)
            and all_within(self.temperature, 1e-38, HUGE)
            and all(all_within(x, -HUGE, HUGE) for x in (self.scale, self.bias))
        )


def fit_structured_matrix(
    logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None, regularisation: ArrayLike = 1.0
) -> StructuredMatrixScaling:
    """SMS: softmax(x + x @ D + b), where x is the log of TS's probabilities, mixed with 1 / (N + 1) of uniform.

    It minimises the summed NLL plus C |b|^2 + C |diagonal of D|^2 + C (C - 1) |the rest of D|^2, which are the
    defaults of the authors' package, probmetrics.

    Args:
        logits: [N, C], where N may be any leading shape.
        labels: [N], or soft labels [N, C], whose rows sum to 1 and count once each.
        weights: [N]. Weight 0 leaves a row out.
        regularisation: multiplies the penalty. It may be traced.

    Returns:
        A `StructuredMatrixScaling`. Calling it on logits [..., C] gives log-probabilities [..., C].

    Examples:
        >>> logits, labels = [[1.0, -1.0], [-1.0, 1.0]] * 20, [0, 1, 0, 1, 1, 0, 0, 1] * 5
        >>> print(f"{jnp.exp(cj.calibrators.fit_structured_matrix(logits, labels)([1.0, -1.0]))[0]:.2f}")
        0.75

    References:
        Berta, Holzmüller, Jordan and Bach, Structured matrix scaling for multi-class calibration, 2026.
    """
    return on_labelled(_fit, logits, labels, weights, as_scalar("regularisation", regularisation, 0, HUGE), soft=True)


def _features(logits: Array, temperature: Array, smoothing: Array) -> Array:
    return jnp.log((1 - smoothing) * jnp.exp(tempered(logits, temperature)) + smoothing / logits.shape[-1])


class _Problem(NamedTuple):
    x: Array
    labels: Array
    weights: Array
    regularisation: Array


def _scale_and_bias(params: Array, classes: int) -> tuple[Array, Array]:
    """Parameters are in the units that give each the same penalty."""
    change, bias = params[classes:].reshape(classes, classes) / classes**0.5, params[:classes] / classes**0.5
    return jnp.where(jnp.eye(classes, dtype=bool), 1 + change, change / (classes - 1) ** 0.5), bias


def _loss(params: Array, problem: _Problem) -> Array:
    log_probs = jax.nn.log_softmax(affine(problem.x, *_scale_and_bias(params, problem.x.shape[-1])))
    penalty = problem.regularisation * jnp.sum(params**2) / sample_size(problem.weights)
    return penalty - weighted_mean(label_mean(log_probs, problem.labels), problem.weights)


def _fit(logits: Array, labels: Array, weights: Array, regularisation: Array) -> StructuredMatrixScaling:
    classes = logits.shape[-1]
    temperature, smoothing = temperature_kernel(logits, labels, weights).temperature, uniform_share(weights)
    x = _features(logits, temperature, smoothing)
    problem = _Problem(x, labels, weights, jnp.asarray(regularisation, x.dtype))
    params, converged = lbfgs(_loss, jnp.zeros(classes * (classes + 1), x.dtype), problem)
    status = worst(status_if(~converged, Status.NOT_CONVERGED), few_rows_status(labels, weights, classes))
    fitted = StructuredMatrixScaling(temperature, smoothing, *_scale_and_bias(params, classes), classes, status=status)
    return spoilt_unless(~jnp.isnan(regularisation), fitted)
