"""Running a kernel compiled, with its value checks fused into the same computation.

A kernel sees clean input: float logits, and rows of weight 0 blanked out. If a value is bad, its result
turns NaN; outside a transformation the host then finds the row and raises.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import (
    as_float,
    as_labels,
    as_logits,
    as_weights,
    is_concrete,
    raise_for_values,
    warn_if_probabilities,
)
from calib_jax._core.numerics import confidence
from calib_jax._core.types import Array, ArrayLike

Result = TypeVar("Result")


def on_labelled(
    kernel: Callable[..., Result],
    logits: ArrayLike,
    labels: ArrayLike,
    weights: ArrayLike | None,
    *arrays: Any,
    layout: str = "N, C",
    allow_no_rows: bool = False,
    **options: Any,
) -> Result:
    """`kernel(logits, labels, weights, *arrays, **options)`, where `options` are static."""
    logits = as_logits(logits, layout)
    labels, weights = as_labels(labels, logits.shape[-2]), as_weights(weights, logits.shape[-2])
    # JAX would wrap 64-bit labels round into range.
    narrow = labels.clip(None, 2**31 - 1).astype(np.int64).clip(-1) if _is_wide(labels) else labels
    static = tuple(options.items())
    result, flags = _labelled(kernel, static, allow_no_rows, logits, narrow, weights, arrays)
    _report(flags, logits, labels, weights)
    return result


def on_logits(
    kernel: Callable[..., Array], logits: ArrayLike, *arrays: Any, layout: str = "..., C", **options: Any
) -> Array:
    """`kernel(logits, *arrays, **options)`, for kernels that treat each row on its own."""
    logits = as_logits(logits, layout)
    result, flags = _rowwise(kernel, tuple(options.items()), layout.startswith("K"), logits, arrays)
    _report(flags, logits)
    return result


def _is_wide(labels: Any) -> bool:
    return isinstance(labels, np.ndarray) and labels.itemsize == 8 and (labels.min() < 0 or labels.max() >= 2**31)


def _report(flags: Array, logits: Any, labels: Any = None, weights: Any = None) -> None:
    if not is_concrete(flags):
        return
    valid, within_unit_range = np.asarray(flags)
    if valid and not within_unit_range:
        return
    if not is_concrete(logits, weights):  # under an eager grad, the values are still there
        logits, weights = jax.lax.stop_gradient((logits, weights))
    if not is_concrete(logits, weights):
        return
    if not valid:
        raise_for_values(logits, labels, weights)
    warn_if_probabilities(logits, weights)


def _top_and_validity(logits: Array) -> tuple[Array, Array]:
    """Each row's largest logit, and whether the row is legal."""
    logits = jax.lax.stop_gradient(logits)
    # NaN, +inf and a row of -inf all make the confidence NaN, and many kernels compute it anyway. The
    # maximum alone would not do: XLA's vectorised CPU max can drop a NaN.
    return logits.max(axis=-1), ~jnp.isnan(confidence(logits))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _labelled(
    kernel: Callable,
    options: tuple,
    allow_no_rows: bool,
    logits: Array,
    labels: Array,
    weights: Array | None,
    arrays: tuple,
) -> tuple[Any, Array]:
    logits, labels = as_float(logits), labels.astype(jnp.int32)
    if weights is None:
        weights, valid = jnp.ones(labels.shape, logits.dtype), jnp.array(True)
    else:
        weights = weights.astype(logits.dtype)
        valid = (jnp.isfinite(weights) & (weights >= 0)).all() & ((weights > 0).any() | allow_no_rows)
        used = weights > 0
        blank = jnp.eye(1, logits.shape[-1], dtype=logits.dtype).reshape((1,) * (logits.ndim - 1) + (-1,))
        logits = jnp.where(used.reshape((1,) * (logits.ndim - 2) + (-1, 1)), logits, blank)
        labels = jnp.where(used, labels, 0)
    top, legal = _top_and_validity(logits)
    valid &= legal.all() & ((labels >= 0) & (labels < logits.shape[-1])).all()
    result = kernel(logits, labels, weights, *arrays, **dict(options))
    within_unit_range = ((top > 0) & (top <= 1)).all() & (weights > 0).any()
    return nan_unless(valid, result), jnp.stack([valid, within_unit_range])


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _rowwise(kernel: Callable, options: tuple, pooled: bool, logits: Array, arrays: tuple) -> tuple[Array, Array]:
    logits = as_float(logits)
    top, legal = _top_and_validity(logits)
    valid = legal.all(axis=0) if pooled else legal
    result = kernel(logits, *arrays, **dict(options))
    result = nan_unless(valid.reshape(valid.shape + (1,) * (result.ndim - valid.ndim)), result)
    return result, jnp.stack([valid.all(), ((top > 0) & (top <= 1)).all()])


def nan_unless(valid: Array, tree: Result) -> Result:
    def spoil(x: Array) -> Array:
        if jnp.issubdtype(x.dtype, jnp.floating):
            return jnp.where(valid, x, jnp.nan)
        return x & valid if x.dtype == jnp.bool_ else x

    return jax.tree.map(spoil, tree)
