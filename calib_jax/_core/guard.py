"""Running a kernel compiled, with its value checks fused into the same computation.

A kernel sees clean input: float logits, and rows of weight 0 blanked out. If a value is bad, its result is
spoilt (NaN with a NaN gradient, False or -1); outside a transformation the host then finds the row and raises.

Our own kernels get extra rows (see `padding`), unless they ask for `exact_rows`: those whose result grows with the
rows. Those with `costly_rows` get fewer. A further array with a value for each row must be marked as `PerRow`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from calib_jax._core.checks import (
    SUM_TOLERANCE,
    as_float,
    as_labels,
    as_logits,
    as_numbers,
    as_soft_labels,
    as_weights,
    is_concrete,
    is_soft,
    raise_for_values,
    raise_if_probabilities,
)
from calib_jax._core.compiling import compiled, is_all_ours
from calib_jax._core.frozen import is_builtin
from calib_jax._core.numerics import (
    blanked,
    confidence,
    hidden_nan,
    log_or_minus_infinity,
    materialised,
    nan_if_used,
)
from calib_jax._core.padding import can_pad, padded, padded_count, row_by_row
from calib_jax._core.sharding import WHOLE, varying_like, with_automatic_axes
from calib_jax._core.status import warn_about
from calib_jax._core.types import Array, ArrayLike
from calib_jax._core.waiting import when_known

Result = TypeVar("Result")
ROWS, MEMBERS_AND_ROWS = "..., N, C", "K, ..., N, C"


class _Rows(NamedTuple):
    logits: Any
    labels: Any
    weights: Any


class PerRow(NamedTuple):
    """Marks a kernel's further argument that has one value for each row, flat or shaped like the rows, or is None.

    The kernel gets the bare values. If the rows are padded, these are flattened and padded too, with zeros.
    """

    values: Any


def on_labelled(
    kernel: Callable[..., Result],
    logits: ArrayLike,
    labels: ArrayLike,
    weights: ArrayLike | None,
    /,
    *arrays: Any,
    members: bool = False,
    allow_no_rows: bool = False,
    exact_rows: bool = False,
    costly_rows: bool = False,
    soft: bool = False,
    **options: Any,
) -> Result:
    """`kernel(logits, labels, weights, *arrays, **options)`, where `options` are static.

    All leading axes become one, so the kernel's logits are [N, C], or with `members` [K, N, C]. A kernel that
    allows `soft` labels may get floats [N, C] whose rows sum to 1, in place of class indices [N].
    """
    logits = as_logits(logits, MEMBERS_AND_ROWS if members else ROWS)
    if logits.ndim > 2 + members and logits.shape[members:-1] == (*np.shape(labels), 1):
        logits = logits[..., 0, :]  # as from_binary_logits makes of a sigmoid's one column
    shape = logits.shape[members:-1]
    labels = as_numbers("labels", labels)
    labels = as_soft_labels(labels) if soft and labels.shape == logits.shape else as_labels(labels, shape)
    rows = _Rows(logits, labels, as_weights(weights, shape))
    return _run(
        kernel,
        rows,
        arrays,
        options,
        members=members,
        allow_no_rows=allow_no_rows,
        exact_rows=exact_rows,
        costly_rows=costly_rows,
    )


def on_unlabelled(
    kernel: Callable[..., Result], logits: ArrayLike, weights: ArrayLike | None, /, *arrays: Any, **options: Any
) -> Result:
    """`kernel(logits, weights, *arrays, **options)`, otherwise as `on_labelled`."""
    logits = as_logits(logits, ROWS)
    rows = _Rows(logits, None, as_weights(weights, logits.shape[:-1]))
    return _run(kernel, rows, arrays, options)


def on_logits(
    kernel: Callable[..., Result],
    logits: ArrayLike,
    /,
    *arrays: Any,
    members: bool = False,
    exact_rows: bool = False,
    **options: Any,
) -> Result:
    """`kernel(logits, *arrays, **options)`, for kernels that treat each row on its own and keep the leading axes.

    With `members`, the kernel removes the first axis.
    """
    logits = as_logits(logits, "K, ..., C" if members else "..., C")
    is_plain = is_concrete(logits, arrays) and is_all_ours((kernel, arrays, options))  # so nothing differentiates it

    def run(logits: Any, count: int | None = None) -> tuple[Result, Array]:
        bare = _unmarked(arrays, count)
        return compiled(
            _each_row, logits, bare, kernel=kernel, options=tuple(options.items()), members=members, blanks=not is_plain
        )

    exact_rows |= members and logits.ndim > 3  # padding merges axes, which would hide views among the members
    if not exact_rows and is_plain and can_pad(logits, arrays):
        result, flags = row_by_row(lambda x: run(x, x.shape[-2]), logits, range(members, logits.ndim - 1))
    else:
        result, flags = run(_settled(logits))
    _report(flags, _Rows(logits, None, None))
    return result


def logits_from(function: Callable[[Array], Any], logits: Array, *, members: bool = False) -> Array:
    """What a pool or a calibrator makes of logits, as logits, even if a user's returns probabilities.

    Made-up rows show which it returns, so that a row's result never depends on the others. With `members`, the
    function removes the first axis.
    """
    result, expected = function(logits), logits.shape[members:]
    if not isinstance(result, jax.Array | np.ndarray) or result.shape != expected:
        name = getattr(function, "__qualname__", type(function).__name__)
        found = result.shape if isinstance(result, jax.Array | np.ndarray) else type(result).__name__
        raise ValueError(f"{name} must return shape {expected} for logits of shape {logits.shape}, got {found}.")
    if is_builtin(function) or is_builtin(type(function).__call__):  # the call of a Calibrator comes here itself
        return result  # type: ignore[return-value]
    shape = (*logits.shape[:members], *[1] * (len(expected) - 1), logits.shape[-1])
    probe = np.cos(np.arange(math.prod(shape))).reshape(shape) - 2
    near, far = (jax.lax.stop_gradient(function(jnp.asarray(scale * probe, logits.dtype))) for scale in (1, 1e6))
    most = (len(logits) if members else 1) + SUM_TOLERANCE
    are_probabilities = (near > 0).any() & ~((near < 0) | (near > most) | (far < 0) | (far > most)).any()
    result = jnp.asarray(result, logits.dtype)
    return jnp.where(are_probabilities, log_or_minus_infinity(jnp.where(are_probabilities, result, 1)), result)


def spoilt_unless(valid: ArrayLike, tree: Result, *, by_row: bool = False) -> Result:
    """`tree` with NaN, False or -1 wherever `valid`, which lines up with the leading axes, is false.

    The gradient there is NaN too. A select would make it 0, which an optimiser takes for a sound step.
    A result that is spoilt `by_row` spoils only a gradient that uses those rows.
    """
    nan = hidden_nan()

    def spoil(x: ArrayLike) -> Array:
        x = jnp.asarray(x)
        mask = jnp.reshape(valid, jnp.shape(valid) + (1,) * (x.ndim - jnp.ndim(valid)))
        if jnp.issubdtype(x.dtype, jnp.inexact):
            return nan_if_used(mask, x) if by_row else x * jnp.where(mask, 1, nan.astype(x.dtype))
        return x & mask if x.dtype == bool else jnp.where(mask, x, np.array(-1).astype(x.dtype))

    return jax.tree.map(spoil, tree)


def _run(
    kernel: Callable[..., Result],
    rows: _Rows,
    arrays: tuple,
    options: dict[str, Any],
    *,
    members: bool = False,
    allow_no_rows: bool = False,
    exact_rows: bool = False,
    costly_rows: bool = False,
) -> Result:
    ready = _Rows(_settled(rows.logits), _narrowed(rows.labels), rows.weights)
    count = None
    if not exact_rows and can_pad(*ready, arrays) and is_all_ours((kernel, arrays, options)):
        ready = _with_weightless_rows(ready, members, costly_rows)
        count = len(ready.weights)
    result, flags = compiled(
        _all_rows,
        ready,
        _unmarked(arrays, count),
        kernel=kernel,
        options=tuple(options.items()),
        members=members,
        allow_no_rows=allow_no_rows,
    )
    _report(flags, rows)
    warn_about(result)
    return result


def _with_weightless_rows(rows: _Rows, members: bool, costly: bool) -> _Rows:
    logits, labels, weights = rows
    shape = logits.shape[members:-1]
    count, row_axes = padded_count(math.prod(shape), logits.size, costly=costly), range(len(shape))
    weights = padded(np.ones(shape, np.float32) if weights is None else weights, row_axes, count)
    return _Rows(
        padded(logits, range(members, logits.ndim - 1), count),
        None
        if labels is None
        else padded(labels, row_axes, count).astype(labels.dtype if is_soft(labels) else np.int32),
        weights.astype(np.float32) if weights.dtype == bool else weights,  # one dtype, so one compilation
    )


def _unmarked(arrays: tuple, count: int | None) -> tuple:
    """The kernel's further arguments, with those marked `PerRow` padded to any `count`."""

    def bare(values: Any) -> Any:
        return values if values is None or count is None else padded(values, range(values.ndim), count)

    return tuple(bare(x.values) if isinstance(x, PerRow) else x for x in arrays)


def _settled(logits: Any) -> Any:
    """Traced logits may be the end of a user's arithmetic, which must not be fused with ours."""
    return logits if is_concrete(logits) else materialised(logits)


def _narrowed(labels: Any) -> Any:
    """JAX would wrap 64-bit labels round into range."""
    is_wide = isinstance(labels, np.ndarray) and labels.itemsize == 8 and not is_soft(labels)
    if is_wide and (labels.min() < 0 or labels.max() >= 2**31):
        return labels.clip(None, 2**31 - 1).astype(np.int64).clip(-1)
    return labels


def _report(flags: Array, rows: _Rows) -> None:
    if is_concrete(flags):
        when_known(flags, functools.partial(_explain, rows), entries=rows.logits.size)


def _explain(rows: _Rows, flags: np.ndarray) -> None:
    valid, within_unit_range = flags
    if valid and not within_unit_range:
        return
    if not is_concrete(rows):  # under an eager grad, the values are still there
        rows = jax.lax.stop_gradient(rows)
    if not is_concrete(rows):
        return
    if not valid:
        raise_for_values(*rows)
    raise_if_probabilities(rows.logits, rows.weights)


def _legal_and_within_unit_range(logits: Array) -> tuple[Array, Array]:
    logits = jax.lax.stop_gradient(logits)
    top = logits.max(axis=-1)
    # NaN, +inf and a row of -inf all make the confidence NaN, and many kernels compute it anyway. The
    # maximum alone would not do: XLA's vectorised CPU max can drop a NaN.
    return ~jnp.isnan(confidence(logits)), ((top > 0) & (top <= 1)).all()


def _all_rows(
    rows: _Rows, arrays: tuple, *, kernel: Callable, options: tuple, members: bool, allow_no_rows: bool
) -> tuple[Any, Array]:
    def checked(rows: _Rows, arrays: tuple) -> tuple[Any, Array]:
        rows, valid = _cleaned(rows, members, allow_no_rows)
        logits, labels, weights = varying_like(rows, (rows, arrays))
        legal, within_unit_range = _legal_and_within_unit_range(logits)
        inputs = (logits, weights) if labels is None else (logits, labels, weights)
        result, valid = kernel(*inputs, *arrays, **dict(options)), valid & legal.all()
        return spoilt_unless(valid, result), jnp.stack([valid, within_unit_range & (weights > 0).any()])

    return with_automatic_axes(checked, rows, arrays)


def _cleaned(rows: _Rows, members: bool, allow_no_rows: bool) -> tuple[_Rows, Array]:
    """Flat rows, those of weight 0 blanked out, and whether their labels and weights are legal."""
    classes, valid = rows.logits.shape[-1], jnp.array(True)
    logits = as_float(rows.logits).reshape(*rows.logits.shape[:members], -1, classes)
    soft = rows.labels is not None and is_soft(rows.labels)
    labels = None if rows.labels is None or soft else rows.labels.ravel()
    if rows.weights is None:
        weights = jnp.ones(logits.shape[-2], logits.dtype)
    else:
        weights = rows.weights.ravel().astype(logits.dtype)
        valid = (jnp.isfinite(weights) & (weights >= 0)).all() & ((weights > 0).any() | allow_no_rows)
        used = (weights > 0) | ~valid  # blanking would stop the NaN gradient of bad weights
        blank = jnp.eye(1, classes, dtype=logits.dtype).reshape((1,) * (logits.ndim - 1) + (-1,))
        logits = jnp.where(used.reshape((1,) * members + (-1, 1)), logits, blank)
        labels = None if labels is None else jnp.where(used, labels, 0)
    if labels is not None:
        labels = labels.astype(jnp.promote_types(labels.dtype, jnp.int32))
        valid &= ((labels >= 0) & (labels < classes)).all()
        labels = labels.astype(jnp.int32)
    if soft:
        labels, are_shares = _cleaned_shares(rows.labels.reshape(-1, classes).astype(logits.dtype), weights)
        valid &= are_shares
    return _Rows(logits, labels, weights), valid


def _cleaned_shares(shares: Array, weights: Array) -> tuple[Array, Array]:
    shares = jnp.where(weights[:, None] == 0, jnp.eye(1, shares.shape[-1], dtype=shares.dtype), shares)
    totals = shares.sum(axis=-1, keepdims=True)
    return shares / totals, (shares >= 0).all() & (jnp.abs(totals - 1) <= SUM_TOLERANCE).all()


def _each_row(
    logits: Array, arrays: tuple, *, kernel: Callable, options: tuple, members: bool, blanks: bool
) -> tuple[Any, Array]:
    def checked(logits: Array, arrays: tuple) -> tuple[Any, Array]:
        logits = as_float(logits)
        legal, within_unit_range = _legal_and_within_unit_range(logits)
        if blanks:  # a bad row's NaN would otherwise reach the gradient of the kernel's parameters
            blank = np.eye(1, logits.shape[-1], dtype=logits.dtype).reshape((1,) * legal.ndim + (-1,))
            logits = blanked(legal[..., None], logits, blank)
        result = kernel(logits, *arrays, **dict(options))
        result = spoilt_unless(legal.all(axis=0) if members else legal, result, by_row=True)
        return result, jnp.stack([legal.all(), within_unit_range])

    rows_spec = PartitionSpec(*tuple(jax.typeof(logits).sharding.spec)[members : logits.ndim - 1])
    return with_automatic_axes(checked, logits, arrays, result=(rows_spec, WHOLE))
