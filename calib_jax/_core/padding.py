"""Rounding row counts up to a few sizes, so that nearby counts share one compilation.

On a CPU, NumPy adds and removes the rows, which compiles nothing. An accelerator's arrays stay where they are, and a
new count compiles only the small programs that pad and cut them.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.backend import on_accelerator
from calib_jax._core.checks import is_concrete
from calib_jax._core.sharding import is_on_one_device

Result = TypeVar("Result")

_FEWEST_ROWS = 64
_FEWEST_ENTRIES = 2**12  # one pass over so few is quick, so they share a size
_SMALL = 2**15  # entries up to which even twice the work is not felt
_MOST_ENTRIES = 2**22  # beyond these, the copy and the extra rows soon cost more than a compilation


def can_pad(scores: Any, *others: Any) -> bool:
    """Whether the values are at hand, on one device at most, and few enough to copy."""
    arrays = [x for x in jax.tree.leaves((scores, others)) if isinstance(x, jax.Array)]
    return (
        is_concrete(arrays)
        and scores.size <= _MOST_ENTRIES
        and jax.sharding.get_abstract_mesh().empty
        and all(map(is_on_one_device, arrays))
    )


def padded_count(rows: int, entries: int, *, costly: bool = False) -> int:
    """The next power of two, or for many or `costly` entries the next of four sizes between two of those."""
    power = max(1 << (rows - 1).bit_length(), _FEWEST_ROWS)
    step = max(1 << (rows - 1).bit_length() >> 3, 1) if entries > _SMALL or (costly and rows > _FEWEST_ROWS) else power
    return -(-rows // step) * step


def padded(x: Any, row_axes: range, count: int, *, copies: bool = False) -> Any:
    """`x` with `row_axes` merged into one of `count` rows. The new rows are zeros, or `copies` of the first."""
    if on_accelerator(x):
        is_ready = x.shape[row_axes.start : row_axes.stop] == (count,)
        return x if is_ready else _padded_on_device(x, row_axes, count, copies)
    values, axis = np.asarray(x), row_axes.start
    values = values.reshape(*values.shape[:axis], -1, *values.shape[row_axes.stop :])
    whole = np.zeros((*values.shape[:axis], count, *values.shape[axis + 1 :]), values.dtype)
    by_row, rows = whole.swapaxes(0, axis), values.shape[axis]
    by_row[:rows] = values.swapaxes(0, axis)
    if copies:
        by_row[rows:] = by_row[:1]
    return jax.device_put(whole, x.sharding) if isinstance(x, jax.Array) and x.committed else whole


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _padded_on_device(x: jax.Array, row_axes: range, count: int, copies: bool) -> jax.Array:
    axis = row_axes.start
    values = x.reshape(*x.shape[:axis], -1, *x.shape[row_axes.stop :])
    first = jax.lax.slice_in_dim(values, 0, 1, axis=axis)
    added = jnp.repeat(first if copies else jnp.zeros_like(first), count - values.shape[axis], axis)
    return jnp.concatenate([values, added], axis)


def row_by_row(function: Callable[[Any], tuple[Result, Any]], scores: Any, row_axes: range) -> tuple[Result, Any]:
    """`function(scores)`, padded. It returns arrays that start with the row axes, and anything else beside them."""
    shape = scores.shape[row_axes.start : row_axes.stop]
    rows = math.prod(shape)
    least = _FEWEST_ENTRIES * rows // scores.size if rows > _FEWEST_ROWS else 0  # a single case stays quick
    count = padded_count(max(rows, least), scores.size)
    result, rest = function(padded(scores, row_axes, count, copies=True))

    def cut(x: Any) -> Any:
        if not is_concrete(x) or on_accelerator(x):  # a constant inside a user's transformation gives a tracer
            return x if shape == (count,) else _first_rows(x, shape)
        # On the host, because slicing a JAX array compiles for each shape too.
        return jax.device_put(np.asarray(x)[:rows].reshape(shape + x.shape[1:]), x.sharding if x.committed else None)

    return jax.tree.map(cut, result), rest


@functools.partial(jax.jit, static_argnums=1)
def _first_rows(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return x[: math.prod(shape)].reshape(shape + x.shape[1:])
