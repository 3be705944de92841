"""Vector and matrix scaling (Guo et al., 2017) and Dirichlet calibration (Kull et al., 2019)."""

import jax
import jax.numpy as jnp

from calib_jax._core.checks import check_range
from calib_jax._core.numerics import along_last, at_label, sample_size, weighted_mean
from calib_jax._core.solvers.smooth import lbfgs
from calib_jax._core.types import Array, ArrayLike
from calib_jax._fitted import Fitted, fit_with, static, stored_as
from calib_jax.calibrators._temperature import temperature_kernel

_FLOOR = 30.0  # a zero probability counts as this many temperatures below the top
# The spreads of the Gaussian priors that `regularisation=1` stands for.
_SCALE_SPREAD, _BIAS_SPREAD, _MIXING_SPREAD = 0.05, 0.3, 0.1


@stored_as("affine")
class AffineScaling(Fitted):
    """softmax(x @ scale + bias), where a vector `scale` stands for a diagonal matrix."""

    scale: Array
    bias: Array
    floor: Array
    converged: Array
    on_log_probs: bool = static()
    num_classes: int = static()

    def _apply(self, logits: Array) -> Array:
        self._check_single(self.floor)
        return jax.nn.log_softmax(_affine(_features(logits, self.floor, self.on_log_probs), self.scale, self.bias))


def fit_vector(
    logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None, regularisation: float = 1.0
) -> AffineScaling:
    """Vector scaling: softmax(z * scale + bias), by NLL with L-BFGS.

    `regularisation` pulls the fit towards temperature scaling, with a pull that fades as rows are added;
    0 gives the plain maximum-likelihood fit. The result has `.scale`, `.bias` and `.converged`. Like matrix
    scaling it reads raw logits, so apply it to logits of the same kind, not to their log-softmax.
    """
    return _checked_fit(logits, labels, weights, regularisation, full=False, on_log_probs=False)


def fit_matrix(
    logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None, regularisation: float = 1.0
) -> AffineScaling:
    """Matrix scaling: softmax(z @ scale + bias), otherwise as `fit_vector`.

    Off-diagonal entries and biases are penalised (ODIR, Kull et al., 2019). The off-diagonal penalty grows
    with the number of classes, which keeps the default safe with a hundred of them.
    """
    return _checked_fit(logits, labels, weights, regularisation, full=True, on_log_probs=False)


def fit_dirichlet(
    logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None, regularisation: float = 1.0
) -> AffineScaling:
    """Dirichlet calibration: `fit_matrix` on log-probabilities, so a row's offset does not matter."""
    return _checked_fit(logits, labels, weights, regularisation, full=True, on_log_probs=True)


def _checked_fit(
    logits: ArrayLike, labels: ArrayLike, weights: ArrayLike, regularisation: float, **kind: bool
) -> AffineScaling:
    check_range("regularisation", regularisation, 0)
    return fit_with(_fit, logits, labels, weights, regularisation=regularisation, **kind)


def _features(logits: Array, floor: Array, on_log_probs: bool) -> Array:
    x = jax.nn.log_softmax(logits) if on_log_probs else logits
    top = x.max(axis=-1, keepdims=True)
    return jnp.where(x < top - 1e3 * floor, top - floor, x)


def _affine(x: Array, scale: Array, bias: Array) -> Array:
    mixed = x * along_last(scale, x.ndim) if scale.ndim == 1 else jnp.matmul(x, scale, precision="highest")
    return mixed + along_last(bias, x.ndim)


def _fit(
    logits: Array, labels: Array, weights: Array, *, regularisation: float, full: bool, on_log_probs: bool
) -> AffineScaling:
    logits, weights = jax.lax.stop_gradient((logits, weights))
    classes = logits.shape[-1]
    scaling = temperature_kernel(logits, labels, weights)
    temperature = jnp.where(scaling.at_bound, jnp.minimum(scaling.temperature, 1), scaling.temperature)
    x = _features(logits, _FLOOR * temperature, on_log_probs) / temperature
    # Changes act on centred features, or a change of scale would also be a large change of bias.
    centre = jax.vmap(weighted_mean, (1, None))(x, weights)
    centred = x - centre[None]

    # Parameters are in units of their prior spread, which also conditions the problem.
    def change(params: dict[str, Array]) -> tuple[Array, Array]:
        diagonal, bias = _SCALE_SPREAD * params["diagonal"], _BIAS_SPREAD * params["bias"]
        if not full:
            return diagonal, bias
        mixing = _MIXING_SPREAD / classes * params["mixing"]
        return jnp.where(jnp.eye(classes, dtype=bool), jnp.diag(diagonal), mixing), bias

    def loss(params: dict[str, Array]) -> Array:
        log_probs = jax.nn.log_softmax(x + _affine(centred, *change(params)))
        penalty = sum(jnp.sum(p**2) for p in params.values()) / 2
        return regularisation * penalty / sample_size(weights) - weighted_mean(at_label(log_probs, labels), weights)

    shapes = {"diagonal": (classes,), "bias": (classes,)} | ({"mixing": (classes, classes)} if full else {})
    params, converged = lbfgs(loss, {name: jnp.zeros(shape, x.dtype) for name, shape in shapes.items()})
    scale, bias = change(params)
    identity = jnp.eye(classes, dtype=x.dtype) if full else 1
    return AffineScaling(
        (identity + scale) / temperature,
        _affine(-centre, scale, bias),
        _FLOOR * temperature,
        converged,
        on_log_probs,
        classes,
    )
