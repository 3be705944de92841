"""Converting other kinds of score to logits."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.backend import summarised
from calib_jax._core.checks import SUM_TOLERANCE, as_float, as_logits, as_numbers, describe_row, is_concrete
from calib_jax._core.numerics import blanked, log_or_minus_infinity, nan_if_used
from calib_jax._core.padding import can_pad, row_by_row
from calib_jax._core.types import Array, ArrayLike

_ENOUGH_TO_TELL = 30  # so many log-odds never all fall between 0 and 1 by chance


def from_probs(probs: ArrayLike) -> Array:
    """Log-probabilities from probabilities [..., C]. Zeros become -inf.

    Rows must be non-negative and sum to 1 within 0.02. NaN passes through, so that a padded row can be
    left out later by its weight.

    Returns:
        Log-probabilities [..., C].

    Examples:
        >>> cj.from_probs([1.0, 0.0]).tolist()
        [0.0, -inf]
    """
    probs = as_logits(probs, name="probs")
    logits, bad = _by_row(_from_probs, probs, probs.ndim - 1)
    if is_concrete(bad) and summarised(lambda x: x.any(), bad):
        raise ValueError(
            f"probs must be non-negative and sum to 1, but {describe_row(np.asarray(bad))} does not. "
            "Logits need no conversion; divide other scores by their sum."
        )
    if is_concrete(bad) and isinstance(probs, np.ndarray) and probs.dtype == np.float64:
        # Take logarithms before narrowing, which would round the smallest probabilities to 0.
        with np.errstate(divide="ignore"):
            return jax.device_put(np.log(probs / probs.sum(axis=-1, keepdims=True)))
    return logits


def from_binary_logits(z: ArrayLike) -> Array:
    """Log-probabilities [..., 2] from the log-odds [...] of class 1. NaN passes through.

    Every entry becomes a row of its own, so a fit on the result is one map for all of them. That suits the pixels of a
    mask. For log-odds [N, L] of L different findings, use `multilabel.fit`, which gives each finding its own map.

    Returns:
        Log-probabilities [..., 2].

    Examples:
        >>> jnp.exp(cj.from_binary_logits([0.0])).tolist()
        [[0.5, 0.5]]
    """
    z = _binary("z", z)
    if (
        z.size >= _ENOUGH_TO_TELL
        and is_concrete(z)
        and summarised(lambda x: ~((x < 0) | (x > 1)).any() & (x > 0).any(), z)
    ):
        raise ValueError(
            "z looks like probabilities: all lie between 0 and 1. Convert them with from_binary_probs. "
            "If they really are log-odds, use np.stack([0 * z, z], axis=-1) as the logits."
        )
    return _by_row(_from_binary_logits, z, z.ndim)


def from_binary_probs(p: ArrayLike) -> Array:
    """Log-probabilities [..., 2] from the probability [...] of class 1. NaN passes through.

    As with `from_binary_logits`, every entry becomes a row. For several findings a case, see `multilabel.fit`.

    Returns:
        Log-probabilities [..., 2].

    Examples:
        >>> jnp.exp(cj.from_binary_probs([1.0])).tolist()
        [[0.0, 1.0]]
    """
    p = _binary("p", p)
    if is_concrete(p) and summarised(lambda x: ((x < 0) | (x > 1)).any(), p):
        bad = (np.asarray(p) < 0) | (np.asarray(p) > 1)
        raise ValueError(
            f"p must lie in [0, 1], but {describe_row(bad)} does not. For log-odds use from_binary_logits."
        )
    if isinstance(p, np.ndarray) and p.dtype == np.float64:
        # Take logarithms before narrowing, which would round probabilities near 1 to 1.
        with np.errstate(divide="ignore"):
            return jax.device_put(np.stack([np.log1p(-p), np.log(p)], axis=-1))
    return _by_row(_from_binary_probs, p, p.ndim)


def _binary(name: str, scores: ArrayLike) -> Array:
    scores = as_numbers(name, scores)
    if 0 in scores.shape:
        raise ValueError(f"{name} must not be empty, got shape {scores.shape}.")
    return scores


def _by_row(convert: Callable[[Array], Any], scores: Any, row_axes: int) -> Any:
    return row_by_row(lambda x: (convert(x), None), scores, range(row_axes))[0] if can_pad(scores) else convert(scores)


@jax.jit
def _from_probs(probs: Array) -> tuple[Array, Array]:
    probs = as_float(probs)
    total = probs.sum(axis=-1, keepdims=True)
    bad = (probs < 0).any(axis=-1, keepdims=True) | (jnp.abs(total - 1) > SUM_TOLERANCE)
    sound = ~bad & ~jnp.isnan(total)
    probs = blanked(sound, probs, 1.0)
    return nan_if_used(sound, log_or_minus_infinity(probs / probs.sum(axis=-1, keepdims=True))), bad[..., 0]


@jax.jit
def _from_binary_logits(z: Array) -> Array:
    z = as_float(z)[..., None]
    sound = ~jnp.isnan(z)
    z = blanked(sound, z, 0.0)
    return nan_if_used(sound, jax.nn.log_sigmoid(jnp.concatenate([-z, z], axis=-1)))


@jax.jit
def _from_binary_probs(p: Array) -> Array:
    p = as_float(p)[..., None]
    sound = (p >= 0) & (p <= 1)
    p = blanked(sound, p, 0.5)
    return nan_if_used(sound, log_or_minus_infinity(jnp.concatenate([1 - p, p], axis=-1)))
