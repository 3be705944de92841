"""Laplace's approximation on the last layer: a Gaussian round its trained weights."""

import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import as_float, as_numbers, as_scalar, check_count, check_shape, is_concrete
from calib_jax._core.features import as_fitted_rows, as_new_rows, check_finite, cleaned, gram, product, summed_in_blocks
from calib_jax._core.frozen import register, static
from calib_jax._core.guard import spoilt_unless
from calib_jax._core.numerics import log_odds, materialised, rounding
from calib_jax._core.sharding import with_automatic_axes
from calib_jax._core.solvers.scalar import differentiable_root, increasing_root
from calib_jax._core.types import Array, ArrayLike

Structure = Literal["kronecker", "full", "diagonal"]
_LONGEST_SIDE = 10_000  # of a matrix to decompose, which then takes 0.4 GB, and several times that on the way
_ENTRIES_AT_ONCE = 2**23
_LOG_PRIOR_BOUND = 30.0


@register("laplace")
class Laplace:
    """What `fit_laplace` returns. Calling it turns features [..., D] into log-probabilities [..., C].

    That uses the probit approximation, softmax(z / sqrt(1 + pi v / 8)), for logits z with variances v.

    Attributes:
        layer: the mean [D + 1, C], which is the kernel above the bias, or [D, C] without a bias.
        prior_precision: the one given, or the one with the most evidence.
        curvature: the eigenvalues of the rows' precision, in the shape of `layer`.
        bases: their eigenvectors. "kronecker" has one matrix for the features and one for the classes, "full" has one
            for all weights, and "diagonal" has none.
    """

    layer: Array
    prior_precision: Array
    curvature: Array
    bases: tuple[Array, ...]
    structure: Structure = static()
    has_bias: bool = static()

    def __call__(self, features: ArrayLike) -> Array:
        return with_automatic_axes(_predict, self, self._checked(features))

    def sample(self, key: Array, features: ArrayLike, num_samples: int) -> Array:
        """Draw last layers, and apply each to all rows. Layer k depends on `fold_in(key, k)` alone.

        Args:
            key: a JAX random key. Use the same one for the validation and the test rows, to get the same members.
            features: [..., D].
            num_samples: K.

        Returns:
            Logits [K, ..., C].
        """
        check_count("num_samples", num_samples)
        return with_automatic_axes(_sample, self, key, self._checked(features), np.arange(num_samples))

    def _checked(self, features: ArrayLike) -> Any:
        return as_new_rows(features, self.layer.shape[-2] - self.has_bias, self.layer.shape[:-2])

    def _is_sound(self) -> bool:
        return bool((np.asarray(self.prior_precision) > 0).all() and (np.asarray(self.curvature) >= 0).all())


def fit_laplace(
    features: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None,
    *,
    structure: Structure = "kronecker",
    prior_precision: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Laplace:
    """Fit a Gaussian over the last layer, whose logits are `features @ kernel + bias`. It needs no labels.

    Its precision is the sum over rows of (diag(p) - p p') x f f', plus `prior_precision` times the identity. Here p
    holds a row's probabilities, f its features with a 1 appended for the bias, and x is the Kronecker product.

    Args:
        features: [N, D] of the training rows, from `models.features`.
        kernel: [D, C].
        bias: [C], or None for a layer without one.
        structure: "kronecker" sums the two factors apart. "diagonal" keeps the exact precision's diagonal. "full"
            keeps all of it, for up to 10,000 weights.
        prior_precision: above 0. The default maximises the evidence, which is the marginal likelihood.
        weights: [N] counts of rows; 0 leaves a row out.

    Returns:
        A `Laplace`, which `save` can store.

    Examples:
        >>> features = jnp.array([[1.0], [-1.0]] * 50)
        >>> laplace = cj.posterior.fit_laplace(features, [[1.0, -1.0]], [0.0, 0.0], prior_precision=1.0)
        >>> print(np.exp(laplace([[1.0]])).round(2), laplace.sample(jax.random.key(0), features, 30).shape)
        [[0.84 0.16]] (30, 100, 2)

    References:
        Kristiadi, Hein and Hennig, Being Bayesian, even just a bit, fixes overconfidence in ReLU networks, 2020.
        Daxberger, Kristiadi, Immer, Eschenhagen, Bauer and Hennig, Laplace redux, 2021.
    """
    features, weights = as_fitted_rows(features, weights)
    kernel, width = as_numbers("kernel", kernel), features.shape[1]
    check_shape("kernel", kernel, (width, None), f"[{width}, C], one row a feature (transpose PyTorch's weight)")
    check_finite("kernel", kernel)
    if (classes := kernel.shape[1]) < 2:
        raise ValueError(
            f"kernel must have at least 2 classes, got shape {kernel.shape}. For one binary score, put a column of "
            "zeros before it, and a 0 before the bias."
        )
    if bias is not None:
        check_shape("bias", bias := as_numbers("bias", bias), (classes,), f"[{classes}], one number a class")
        check_finite("bias", bias[:, None])
    if prior_precision is not None:
        prior_precision = as_scalar("prior_precision", prior_precision, 0)
        if is_concrete(prior_precision) and prior_precision in (0, np.inf):
            raise ValueError(f"prior_precision must be finite and above 0, or None, got {prior_precision}.")
    _check_structure(structure, width + (bias is not None), classes)
    fit = functools.partial(_fit, structure=structure)
    return with_automatic_axes(fit, features, weights, kernel, bias, prior_precision)


def _check_structure(structure: str, inputs: int, classes: int) -> None:
    sides = {"full": inputs * classes, "kronecker": max(inputs, classes), "diagonal": 0}
    if structure not in sides:
        raise ValueError(f"structure must be one of {', '.join(sides)}, got {structure!r}.")
    if (side := sides[structure]) > _LONGEST_SIDE:
        smaller = next(name for name in sides if sides[name] <= _LONGEST_SIDE)
        raise ValueError(
            f"structure={structure!r} needs several matrices of {side:,} x {side:,}, at {4e-9 * side**2:,.1f} GB of "
            f"memory each, and the limit is {_LONGEST_SIDE:,} a side. Use structure={smaller!r}."
        )


@functools.partial(jax.jit, static_argnames="structure")
def _fit(
    features: Array, weights: Array, kernel: Array, bias: Array | None, prior: Array | None, *, structure: Structure
) -> Laplace:
    features, weights, valid = cleaned(features, weights)
    layer = (kernel if bias is None else jnp.concatenate([kernel, bias[None]])).astype(features.dtype)

    def sums(weights: Array, features: Array) -> Any:
        inputs = _inputs(features, bias is not None)
        logits = materialised(product(inputs, layer))
        if structure == "diagonal":
            odds = log_odds(logits)  # p (1 - p) from these survives a p that rounds to 1
            return product((weights[:, None] * inputs**2).T, jax.nn.sigmoid(odds) * jax.nn.sigmoid(-odds))
        probs = jax.nn.softmax(logits)
        if structure == "kronecker":
            return gram(weights, inputs), gram(weights, probs)
        return gram(weights, (inputs[:, :, None] * probs[:, None]).reshape(len(inputs), -1))

    curvature, bases = _decomposed(summed_in_blocks(sums, weights, features), weights.sum(), layer.shape, structure)
    prior = _best_prior(curvature, jnp.sum(layer**2)) if prior is None else jnp.asarray(prior, layer.dtype)
    valid &= jnp.isfinite(layer).all() & jnp.isfinite(curvature).all() & (prior > 0)
    return spoilt_unless(valid, Laplace(layer, prior, curvature, bases, structure, bias is not None))


def _inputs(features: Array, has_bias: bool) -> Array:
    return jnp.concatenate([features, jnp.ones_like(features[..., :1])], axis=-1) if has_bias else features


def _decomposed(sums: Any, count: Array, shape: tuple[int, ...], structure: Structure) -> tuple[Array, tuple]:
    if structure == "diagonal":
        return sums, ()
    if structure == "full":
        values, basis = _eigen(_softmax_curvature(sums, shape[1]), zeros=shape[0])
        return values.reshape(shape), (basis,)
    of_inputs, input_basis = _eigen(sums[0], zeros=0)
    of_classes, class_basis = _eigen(_softmax_curvature(sums[1], shape[1]) / count, zeros=1)
    return jnp.outer(of_inputs, of_classes), (input_basis, class_basis)


def _softmax_curvature(outer: Array, classes: int) -> Array:
    """From a sum of M x p p' to that of M x (diag(p) - p p').

    Each p (1 - p) is the sum of p's products with the other classes, which does not cancel where p is near 1.
    """
    same = jnp.eye(classes, dtype=bool)[None, :, None, :]
    between = jnp.where(same, 0, outer.reshape(len(outer) // classes, classes, -1, classes))
    return jnp.where(same, between.sum(axis=-1, keepdims=True), -between).reshape(outer.shape)


def _eigen(matrix: Array, *, zeros: int) -> tuple[Array, Array]:
    """Adding a number to all logits changes nothing, so some eigenvalues are known `zeros`. A dead feature gives more.

    Rounding would leave a value there that can outweigh the prior.
    """
    values, basis = jnp.linalg.eigh(matrix)
    is_zero = (jnp.arange(len(values)) < zeros) | (values < rounding(values.dtype) / 2 * values[-1])
    return jnp.where(is_zero, 0, values), basis


def _best_prior(curvature: Array, squared_norm: Array) -> Array:
    """The evidence peaks where prior * |layer|^2 = sum(curvature / (curvature + prior)), which has one root."""

    def excess(log_prior: Array) -> Array:
        determined = jnp.sum(curvature / (curvature + jnp.exp(log_prior)))
        return log_prior + jnp.log(squared_norm.clip(1e-30)) - jnp.log(determined.clip(1e-30))

    root, _ = increasing_root(jax.value_and_grad(excess), 0 * squared_norm, -_LOG_PRIOR_BOUND, _LOG_PRIOR_BOUND)
    return jnp.exp(differentiable_root(excess, root, jnp.abs(root) > _LOG_PRIOR_BOUND - 0.01))


@jax.jit
def _predict(fit: Laplace, features: Array) -> Array:
    inputs = _inputs(as_float(features), fit.has_bias)
    variances = _logit_variances(fit, inputs.reshape(-1, inputs.shape[-1])).reshape(*inputs.shape[:-1], -1)
    logits = materialised(product(inputs, fit.layer) / jnp.sqrt(1 + math.pi / 8 * variances))
    return spoilt_unless(jnp.isfinite(variances).all(axis=-1), jax.nn.log_softmax(logits))


def _logit_variances(fit: Laplace, inputs: Array) -> Array:
    variances = 1 / (fit.curvature + fit.prior_precision)  # along each eigenvector
    if fit.structure == "diagonal":
        return product(inputs**2, variances)
    if fit.structure == "kronecker":
        return product(product(product(inputs, fit.bases[0]) ** 2, variances), fit.bases[1].T ** 2)
    basis, classes = fit.bases[0].reshape(len(fit.layer), -1), fit.layer.shape[1]

    def of_row(row: Array) -> Array:
        return product(product(row, basis).reshape(classes, -1) ** 2, variances.ravel())

    return jax.lax.map(of_row, inputs, batch_size=max(_ENTRIES_AT_ONCE // basis.shape[1], 1))


@jax.jit
def _sample(fit: Laplace, key: Array, features: Array, numbers: Array) -> Array:
    inputs = _inputs(as_float(features), fit.has_bias)

    def logits(number: Array) -> Array:
        noise = jax.random.normal(jax.random.fold_in(key, number), fit.layer.shape, fit.layer.dtype)
        noise /= jnp.sqrt(fit.curvature + fit.prior_precision)
        if fit.structure == "kronecker":
            noise = product(product(fit.bases[0], noise), fit.bases[1].T)
        elif fit.structure == "full":
            noise = product(fit.bases[0], noise.ravel()).reshape(noise.shape)
        return spoilt_unless(jnp.isfinite(inputs).all(axis=-1), product(inputs, fit.layer + noise))

    return jax.vmap(logits)(numbers)
