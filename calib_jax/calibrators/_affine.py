"""Vector and matrix scaling (Guo et al., 2017) and Dirichlet calibration (Kull et al., 2019)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import all_within, as_scalar
from calib_jax._core.frozen import register, static
from calib_jax._core.guard import on_labelled, spoilt_unless
from calib_jax._core.labels import count_mistakes, label_mean
from calib_jax._core.numerics import (
    HUGE,
    along_last,
    sample_size,
    sum_of_products,
    weighted_mean,
)
from calib_jax._core.solvers.lbfgs import lbfgs
from calib_jax._core.status import Status, has_converged, status_if, worst
from calib_jax._core.types import Array, ArrayLike
from calib_jax.base import Calibrator
from calib_jax.calibrators._per_class import few_rows_status
from calib_jax.calibrators._temperature import temperature_kernel

_FLOOR = 30.0  # a zero probability counts as this many temperatures below the top
IMPOSSIBLE = 5.0  # from so many floors below the top, a logit stands for a zero, as a mask of -10,000 does
# The spreads of the priors that `regularisation=1` stands for.
_SCALE_SPREAD, _BIAS_SPREAD, _MIXING_SPREAD, _OVERALL_SPREAD = 0.05, 0.3, 0.1, 0.5


@register("affine")
class AffineScaling(Calibrator):
    """softmax(x @ `.scale` + `.bias`), where a vector stands for a diagonal matrix. It also has `.converged`."""

    scale: Array
    bias: Array
    floor: Array
    on_log_probs: bool = static()
    num_classes: int = static()

    def apply(self, logits: Array) -> Array:
        return jax.nn.log_softmax(affine(_features(logits, self.floor, self.on_log_probs), self.scale, self.bias))

    @property
    def converged(self) -> Array:
        return has_converged(self.status)

    def _is_sound(self) -> bool:
        vector = (*np.shape(self.status), self.num_classes)
        fits = np.shape(self.bias) == vector and np.shape(self.scale) in (vector, (*vector, self.num_classes))
        return (
            fits
            and all_within(self.floor, 1e-38, HUGE)
            and all(all_within(x, -HUGE, HUGE) for x in (self.scale, self.bias))
        )


def fit_vector(
    logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None, regularisation: ArrayLike = 1.0
) -> AffineScaling:
    """Vector scaling: softmax(z * scale + bias), by NLL with L-BFGS.

    Like matrix scaling it reads raw logits, so apply it to logits of the same kind, not to their log-softmax.

    Args:
        logits: [N, C], where N may be any leading shape.
        labels: [N], or soft labels [N, C], whose rows sum to 1 and count once each.
        weights: [N]. Weight 0 leaves a row out.
        regularisation: pulls the fit towards temperature scaling, with a pull that fades as rows are added.
            Its hold on the biases and the overall scale is weak where the labels clearly ask for a large change.
            0 gives the plain maximum-likelihood fit. It may be traced, to `vmap` or `grad` over it.

    Returns:
        An `AffineScaling`, with `.scale` [C] and `.bias` [C]. Calling it on logits [..., C] gives log-probabilities
        [..., C].

    Examples:
        >>> calibrator = cj.calibrators.fit_vector([[1.0, -1.0], [-1.0, 1.0]] * 20, [0, 1, 0, 1, 1, 0, 0, 1] * 5)
        >>> print(calibrator.scale.shape, calibrator.converged)
        (2,) True

    References:
        Guo, Pleiss, Sun and Weinberger, On calibration of modern neural networks, 2017.
    """
    return _checked_fit(logits, labels, weights, regularisation, full=False, on_log_probs=False)


def fit_matrix(
    logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None, regularisation: ArrayLike = 1.0
) -> AffineScaling:
    """Matrix scaling: softmax(z @ scale + bias), otherwise as `fit_vector`.

    Off-diagonal entries and biases are penalised (ODIR, Kull et al., 2019). The off-diagonal penalty grows
    with the number of classes, which keeps the default safe with a hundred of them.

    Returns:
        An `AffineScaling`, with `.scale` [C, C] and `.bias` [C]. Calling it on logits [..., C] gives log-probabilities
        [..., C].

    Examples:
        >>> cj.calibrators.fit_matrix([[1.0, -1.0], [-1.0, 1.0]] * 20, [0, 1, 0, 1, 1, 0, 0, 1] * 5).scale.shape
        (2, 2)
    """
    return _checked_fit(logits, labels, weights, regularisation, full=True, on_log_probs=False)


def fit_dirichlet(
    logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None, regularisation: ArrayLike = 1.0
) -> AffineScaling:
    """Dirichlet calibration: softmax(log p @ scale + bias), which is `fit_matrix` on log-probabilities.

    Returns:
        An `AffineScaling`, with `.scale` [C, C] and `.bias` [C]. Calling it on logits [..., C] gives log-probabilities
        [..., C].

    Examples:
        >>> calibrator = cj.calibrators.fit_dirichlet([[1.0, -1.0], [-1.0, 1.0]] * 20, [0, 1, 0, 1, 1, 0, 0, 1] * 5)
        >>> bool(jnp.allclose(calibrator([2.0, 0.0]), calibrator([7.0, 5.0])))  # a row's offset does not matter
        True

    References:
        Kull et al., Beyond temperature scaling, 2019.
    """
    return _checked_fit(logits, labels, weights, regularisation, full=True, on_log_probs=True)


def _checked_fit(
    logits: ArrayLike, labels: ArrayLike, weights: ArrayLike, regularisation: ArrayLike, full: bool, on_log_probs: bool
) -> AffineScaling:
    strength = as_scalar("regularisation", regularisation, 0, HUGE)
    return on_labelled(_fit, logits, labels, weights, strength, full=full, on_log_probs=on_log_probs, soft=True)


def _features(logits: Array, floor: Array, on_log_probs: bool) -> Array:
    x = jax.nn.log_softmax(logits) if on_log_probs else logits
    top = x.max(axis=-1, keepdims=True)
    return jnp.where(x < top - IMPOSSIBLE * floor, top - floor, x)


def affine(x: Array, scale: Array, bias: Array) -> Array:
    mixed = x * along_last(scale, x.ndim) if scale.ndim == 1 else jnp.matmul(x, scale, precision="highest")
    return mixed + along_last(bias, x.ndim)


class _Problem(NamedTuple):
    x: Array  # the features after temperature scaling
    centred: Array  # changes act on these, or a change of scale would also be a large change of bias
    labels: Array
    weights: Array
    regularisation: Array
    overall_spread: Array


def _parts(params: Array, classes: int) -> list[Array]:
    return jnp.split(params, [1, 1 + classes, 1 + 2 * classes])


def _heavy_tailed(params: Array) -> Array:
    """|params|^2 / 2 at the sizes that a Gaussian prior expects, and only linear beyond, so clear evidence wins."""
    square = jnp.sum(params**2)
    return square / (1 + jnp.sqrt(1 + square / len(params)))


def _change(params: Array, problem: _Problem) -> tuple[Array, Array]:
    """The scale and bias to add. Parameters are in units of their prior spread, which conditions the problem."""
    classes = problem.x.shape[-1]
    overall, bias, diagonal, mixing = _parts(params, classes)
    # A bias distorts the temperature that was fitted without it, so all scales may also move together.
    diagonal, bias = _SCALE_SPREAD * diagonal + problem.overall_spread * overall, _BIAS_SPREAD * bias
    if mixing.size == 0:
        return diagonal, bias
    mixing = _MIXING_SPREAD / classes * mixing.reshape(classes, classes)
    return jnp.where(jnp.eye(classes, dtype=bool), diagonal[None], mixing), bias


def _loss(params: Array, problem: _Problem) -> Array:
    log_probs = jax.nn.log_softmax(problem.x + affine(problem.centred, *_change(params, problem)))
    overall, bias, *gaussian = _parts(params, problem.x.shape[-1])
    prior = _heavy_tailed(overall) + _heavy_tailed(bias) + sum(jnp.sum(x**2) for x in gaussian) / 2
    penalty = problem.regularisation * prior / sample_size(problem.weights)
    return penalty - weighted_mean(label_mean(log_probs, problem.labels), problem.weights)


def _fit(
    logits: Array, labels: Array, weights: Array, regularisation: Array, *, full: bool, on_log_probs: bool
) -> AffineScaling:
    classes = logits.shape[-1]
    scaling = temperature_kernel(logits, labels, weights)
    temperature = jnp.where(scaling.at_bound, jnp.minimum(scaling.temperature, 1), scaling.temperature)
    x = _features(logits, _FLOOR * temperature, on_log_probs) / temperature
    centre = sum_of_products(weights[:, None], x, axis=0) / weights.sum()
    # With no mistakes, sharper is always better, so the scale stays where TS put it.
    overall_spread = jnp.where(count_mistakes(logits, labels, weights) > 0, _OVERALL_SPREAD, 0).astype(x.dtype)
    problem = _Problem(x, x - centre[None], labels, weights, jnp.asarray(regularisation, x.dtype), overall_spread)
    params, converged = lbfgs(_loss, jnp.zeros(1 + classes * (2 + full * classes), x.dtype), problem)
    scale, bias = _change(params, problem)
    fitted = AffineScaling(
        scale=((jnp.eye(classes, dtype=x.dtype) if full else 1) + scale) / temperature,
        bias=affine(-centre, scale, bias),
        floor=_FLOOR * temperature,
        on_log_probs=on_log_probs,
        num_classes=classes,
        status=worst(status_if(~converged, Status.NOT_CONVERGED), few_rows_status(labels, weights, classes)),
    )
    return spoilt_unless(~jnp.isnan(regularisation), fitted)
