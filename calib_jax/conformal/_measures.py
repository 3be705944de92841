"""How good sets are."""

from typing import Any

import jax.numpy as jnp

from calib_jax._core.checks import as_logits
from calib_jax._core.guard import ROWS, on_labelled, on_unlabelled
from calib_jax._core.numerics import at_label, bin_sums, ratio, weighted_mean
from calib_jax._core.types import Array, ArrayLike


def coverage(sets: ArrayLike, labels: ArrayLike, *, by_class: bool = False, weights: ArrayLike | None = None) -> Array:
    """The share of `sets`, booleans [N, C], that hold their label.

    Returns:
        A scalar from 0 to 1. With `by_class` it is [C], with NaN for a class that has no row.

    Examples:
        >>> float(cj.conformal.coverage([[True, True], [True, False]], [1, 1]))
        0.5
    """
    return on_labelled(_coverage, _as_logits(sets), labels, weights, by_class=bool(by_class))


def set_size(sets: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """The mean number of classes in `sets`, booleans [N, C].

    Returns:
        A scalar from 0 to C.

    Examples:
        >>> float(cj.conformal.set_size([[True, True], [True, False]]))
        1.5
    """
    return on_unlabelled(_size, _as_logits(sets), weights)


def _as_logits(sets: ArrayLike) -> Any:
    """0 for a member and -1 for the rest, which the guard takes."""
    if (sets := as_logits(sets, ROWS, "sets")).dtype != bool:
        raise TypeError(f"sets must be booleans, as fit(...)(logits) gives, got dtype {sets.dtype}.")
    return sets.astype(jnp.int8) - 1


def _coverage(members: Array, labels: Array, weights: Array, *, by_class: bool) -> Array:
    hits = at_label(members, labels) + 1
    if by_class:
        held, total = (bin_sums(x, labels, members.shape[-1]) for x in (weights * hits, weights))
        return ratio(held, total)
    return weighted_mean(hits, weights)


def _size(members: Array, weights: Array) -> Array:
    return weighted_mean((members + 1).sum(axis=-1), weights)
