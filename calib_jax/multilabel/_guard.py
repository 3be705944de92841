"""Checking log-odds with a label for each, and running a kernel on them.

`_core.guard` could take each entry as two classes, but a batch of masks would then need over twice the memory.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.backend import on_accelerator, summarised
from calib_jax._core.checks import as_float, as_numbers, check_shape, is_concrete
from calib_jax._core.compiling import compiled
from calib_jax._core.guard import spoilt_unless
from calib_jax._core.numerics import materialised
from calib_jax._core.padding import can_pad, padded, padded_count, row_by_row
from calib_jax._core.sharding import varying_like, with_automatic_axes
from calib_jax._core.types import Array, ArrayLike

Result = TypeVar("Result")
_FEWEST_TO_DOUBT = 30  # log-odds between 0 and 1, which fewer can be by chance


class Entries(NamedTuple):
    """[N, L] each. Weights may be [N, 1]."""

    odds: Any
    labels: Any
    weights: Any


def as_odds(logits: ArrayLike, least_axes: int) -> Any:
    logits = as_numbers("logits", logits)
    if logits.ndim < least_axes or 0 in logits.shape:
        raise ValueError(f"logits must be log-odds [N, L] for L findings, and not empty, got shape {logits.shape}.")
    return logits


def checked_entries(logits: ArrayLike, labels: ArrayLike, weights: ArrayLike | None, *, masks: bool) -> Entries:
    """A row is a position on the first axis if there may be `masks`, and otherwise on all axes but the last."""
    logits, labels = as_odds(logits, 2), as_numbers("labels", labels)
    rows = logits.shape[:1] if masks else logits.shape[:-1]
    check_shape("labels", labels, logits.shape, f"{list(logits.shape)}, a 0 or a 1 for each logit")
    weights = np.ones(rows, np.float32) if weights is None else as_numbers("weights", weights)
    if weights.shape != logits.shape:
        check_shape("weights", weights, rows, f"{list(rows)} or {list(logits.shape)}")
    count = math.prod(rows)
    entries = Entries(*(x.reshape(count, -1) for x in (logits, labels, weights)))
    if is_concrete(entries):
        _raise_for_values(*(x if on_accelerator(x) else np.asarray(x) for x in entries), allow_shares=not masks)
    return entries


def _raise_for_values(odds: Any, labels: Any, weights: Any, *, allow_shares: bool) -> None:
    """The arrays may be NumPy's or an accelerator's, of which only a few flags are read unless a value is bad."""

    def refuse(bad: Any, values: Any, rule: str, advice: str = "") -> None:
        if bad.any():
            row, column = np.unravel_index(int(bad.argmax()), bad.shape)
            place = f"row {row}, column {column}" if bad.shape[1] > 1 else f"row {row}"
            raise ValueError(f"{rule}, but {place} is {values[row, column]}. {advice}".strip())

    refuse(~((weights >= 0) & (weights < np.inf)), weights, "weights must be finite and non-negative")
    used, advice = weights > 0, "To leave it out, give it weight 0 in weights [N, L]."
    if not used.any():
        raise ValueError("weights must leave at least one row, but all are 0.")
    refuse((odds != odds) & used, odds, "logits must be numbers", advice)
    refuse(~((labels >= 0) & (labels <= 1)) & used, labels, "labels must be 0 or 1", advice)
    if not allow_shares:
        refuse((labels != 0) & (labels != 1) & used, labels, "A guarantee needs hard labels, 0 or 1")


def refuse_probabilities(odds: Any, weights: Any = np.True_) -> None:
    """For arrays from a user. The reader of files settles the kind of its scores itself."""
    if not is_concrete(odds, weights):
        return

    def look_like_them(odds: Any) -> Any:
        used = (weights if on_accelerator(weights) else np.asarray(weights)) > 0
        inside = (((odds >= 0) & (odds <= 1)) | ~used).all()
        return inside and ((odds != 0) & used).sum() >= _FEWEST_TO_DOUBT

    if summarised(look_like_them, odds):
        raise ValueError("logits look like probabilities: all lie between 0 and 1. Pass scipy.special.logit(p).")


def on_entries(kernel: Callable[..., Result], entries: Entries, *arrays: Any, **options: Any) -> Result:
    """`kernel(entries, *arrays, **options)` on floats [N, L], with the entries of weight 0 blanked out."""
    if not jax.tree.leaves(arrays) and can_pad(*entries):
        count = padded_count(len(entries.odds), entries.odds.size)
        odds, labels, weights = (padded(x, range(1), count) for x in entries)
        entries = Entries(odds, labels.astype(np.float32), weights.astype(np.result_type(weights, np.float32)))
    return compiled(_checked, entries, arrays, kernel=kernel, options=tuple(options.items()))


def _checked(entries: Entries, arrays: tuple, *, kernel: Callable, options: tuple) -> Any:
    def run(entries: Entries, arrays: tuple) -> Any:
        odds = materialised(as_float(entries.odds))
        weights = jnp.broadcast_to(entries.weights.astype(odds.dtype), odds.shape)
        odds, labels = (jnp.where(weights == 0, 0, x.astype(odds.dtype)) for x in (odds, entries.labels))
        legal = ~jnp.isnan(odds) & (labels >= 0) & (labels <= 1) & jnp.isfinite(weights) & (weights >= 0)
        cleaned = varying_like(Entries(odds, labels, weights), (entries, arrays))
        return spoilt_unless(legal.all() & (weights > 0).any(), kernel(cleaned, *arrays, **dict(options)))

    return with_automatic_axes(run, entries, arrays)


def on_odds(kernel: Callable[[Array, Any], Array], odds: Any, fitted: Any) -> Array:
    """`kernel(odds, fitted)`, which treats each entry on its own. Under `jit`, a NaN spoils its own entry."""
    if is_concrete(odds) and summarised(lambda x: (x != x).any(), odds):
        raise ValueError(f"logits must be numbers, but the entry {np.argwhere(np.isnan(odds))[0].tolist()} is NaN.")
    refuse_probabilities(odds)

    def run(odds: Any) -> tuple[Array, None]:
        return compiled(_each_entry, odds, fitted, kernel=kernel), None

    return (row_by_row(run, odds, range(odds.ndim - 1)) if can_pad(odds, fitted) else run(odds))[0]


def _each_entry(odds: Array, fitted: Any, *, kernel: Callable) -> Array:
    return spoilt_unless(~jnp.isnan(odds), kernel(as_float(odds), fitted))
