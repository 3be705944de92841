"""Checks and sums for fits on features [N, D], which are what a network's last layer sees."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.backend import summarised
from calib_jax._core.checks import as_float, as_numbers, as_weights, check_shape, describe_row, is_concrete
from calib_jax._core.sharding import repeat
from calib_jax._core.types import Array, ArrayLike
from calib_jax._core.weights import sampling_weights

_BLOCK = 2048


def as_fitted_rows(features: ArrayLike, weights: ArrayLike | None) -> tuple[Any, Any]:
    """Features [N, D] and weights [N]. Their values are checked where they are known, but not in rows of weight 0."""
    features = as_numbers("features", features)
    check_shape("features", features, (None, None), "[N, D], as models.features gives them")
    if 0 in features.shape:
        raise ValueError(f"features must not be empty, got shape {features.shape}.")
    weights = np.ones(len(features), np.float32) if weights is None else as_weights(weights, features.shape[:1])
    if is_concrete(weights):
        check_finite("features", features, np.asarray(sampling_weights(weights, len(features))) > 0)
    return features, weights


def as_new_rows(features: ArrayLike, width: int, batch: tuple[int, ...]) -> Any:
    """Features [..., D] for a fit on `width` of them, whose arrays have the leading axes `batch`."""
    if batch:
        raise ValueError(
            f"This holds a batch of {batch} fits. Apply them with jax.vmap(lambda fit: fit(features))(fits)."
        )
    features = as_numbers("features", features)
    check_shape("features", features, (..., width), f"[N, {width}], the width that this was fitted on")
    if 0 in features.shape:
        raise ValueError(f"features must not be empty, got shape {features.shape}.")
    check_finite("features", features)
    return features


def check_finite(name: str, rows: Any, used: Any = True) -> None:
    if is_concrete(rows):
        bad = ~np.asarray(summarised(lambda x: (abs(x) < np.inf).all(axis=-1), rows)) & used
        if bad.any():
            raise ValueError(f"{name} must be finite, but {describe_row(bad)} is not.")


def cleaned(features: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Floats with zeros in the rows of weight 0, and whether all values are legal."""
    features = as_float(features)
    weights = weights.astype(features.dtype)
    usable = jnp.isfinite(features).all(axis=1) & jnp.isfinite(weights) & (weights > 0)
    valid = (usable | (weights == 0)).all() & usable.any()
    return jnp.where(usable[:, None], features, 0), jnp.where(usable, weights, 0), valid


def summed_in_blocks(function: Callable[..., Any], weights: Array, *rows: Array) -> Any:
    """`function(weights, *rows)`, for a weighted sum over rows. Blocks bound its memory and its rounding error."""
    count = len(weights)
    if count <= _BLOCK:
        return function(weights, *rows)

    def of_block(block: Any) -> Any:
        start = jnp.minimum(block * _BLOCK, count - _BLOCK)  # the last block overlaps the one before
        own, *parts = (jax.lax.dynamic_slice_in_dim(x, start, _BLOCK) for x in (weights, *rows))
        return function(own * (start + jnp.arange(_BLOCK) >= block * _BLOCK), *parts)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_block, 0))
    return repeat(lambda block, total: jax.tree.map(jnp.add, total, of_block(block)), zeros, times=-(-count // _BLOCK))


def product(a: Array, b: Array) -> Array:
    """`a @ b` in full precision, which is not an accelerator's default."""
    return jnp.matmul(a, b, precision="highest")


def gram(weights: Array, rows: Array) -> Array:
    """The weighted sum of the rows' outer products."""
    return product((weights[:, None] * rows).T, rows)
