"""Input checks: shapes and dtypes always, values on the host once a compiled check has failed."""

import numbers
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.backend import on_accelerator, summarised
from calib_jax._core.tensors import without_tensor
from calib_jax._core.types import Array, ArrayLike

SUM_TOLERANCE = 0.02  # of rounded or half-precision probabilities
_FEW_ROWS = 4
_TAKE_SOFT_LABELS = "nll, brier, ece, reliability, Totals, fit_temperature, fit_bayesian and the affine fits"


class CalibrationWarning(UserWarning):
    """The result is right, but you may have hoped for more, as from a fit on too few rows."""


def warn(message: str) -> None:
    """Warn from the first frame outside this package."""
    import inspect

    package, frame, level = str(Path(__file__).parents[1]), inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, CalibrationWarning, stacklevel=level)


def is_concrete(*values: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def at_hand(*arrays: Any) -> tuple[Any, ...]:
    """As NumPy's arrays unless one is traced, so that small steps on them compile nothing."""
    return tuple(map(np.asarray if is_concrete(arrays) else jnp.asarray, arrays))


def all_within(values: ArrayLike, low: float, high: float) -> bool:
    return bool(summarised(lambda x: ((x >= low) & (x <= high)).all(), values))


def check_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a Python integer (static under jit), got {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}.")


def check_range(name: str, value: Any, low: float, high: float = np.inf) -> None:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a Python number (static under jit), got {value!r}.")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must lie in [{low}, {high}], got {value}.")


def as_numbers(name: str, value: ArrayLike) -> Any:
    """A real array, left on the host if it is there: a compiled call moves it more cheaply."""
    value = without_tensor(value)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError(
            f"{name} is a masked array, and its mask would be lost. Pass {name}.filled(0), and give the masked rows "
            f"a weight of 0 or leave them out. To rule single classes out, pass logits.filled(-np.inf)."
        )
    if not isinstance(value, jax.Array):
        try:
            value = np.asarray(value) if is_concrete(value) else jnp.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from error
    if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise TypeError(f"{name} must hold real numbers, got dtype {value.dtype}.")
    return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))


def as_float(x: Any) -> Array:
    return jnp.asarray(x).astype(jnp.promote_types(jnp.result_type(x), jnp.float32))


def _as_host_float(x: Any) -> np.ndarray:
    """`as_float` without a compilation."""
    with np.errstate(over="ignore"):
        return np.asarray(x).astype(jnp.promote_types(jnp.result_type(x), jnp.float32), copy=False)


def check_shape(name: str, value: Any, shape: tuple, expected: str) -> None:
    try:
        chex.assert_shape(value, shape)
    except AssertionError:
        raise ValueError(f"{name} must have shape {expected}, got {tuple(value.shape)}.") from None


def as_scalar(name: str, value: ArrayLike, low: float, high: float = np.inf) -> Any:
    """A number that may be traced. Out of range it is an error, or NaN where its value is not known."""
    value = as_numbers(name, value)
    check_shape(name, value, (), "[], a single number")
    if is_concrete(value):
        check_range(name, float(value), low, high)
        return float(value)
    return jnp.where((value >= low) & (value <= high), value, jnp.nan)


def as_logits(logits: ArrayLike, layout: str = "..., C", name: str = "logits") -> Any:
    """`logits` as an array of the given layout, such as "N, C" or "K, ..., C"."""
    logits = as_numbers(name, logits)
    shape = tuple(... if axis == "..." else None for axis in layout.split(", "))
    hint = " (for one binary score a row, use from_binary_logits or from_binary_probs)"
    check_shape(name, logits, shape, f"[{layout.replace('..., N', 'N')}]{hint if logits.ndim == 1 else ''}")
    if 0 in logits.shape:
        raise ValueError(f"{name} must not be empty, got shape {tuple(logits.shape)}.")
    if logits.shape[-1] < 2:
        raise ValueError(
            f"{name} must have at least 2 classes on the last axis, got {logits.shape}. For one binary score a row, "
            "use from_binary_logits(scores[..., 0]) or from_binary_probs(scores[..., 0])."
        )
    return logits


def as_labels(labels: ArrayLike, rows: int | tuple[int, ...]) -> Any:
    labels, shape = as_numbers("labels", labels), rows if isinstance(rows, tuple) else (rows,)
    stacked = 0 < labels.ndim < len(shape) and labels.shape == shape[-labels.ndim :]
    hint = " (pool views and members first, or use jax.vmap over them)" if stacked else ""
    if labels.shape[:-1] == shape and labels.shape[-1:] > (1,):
        raise ValueError(
            f"labels must have shape {list(shape)}, one class index a row, got {tuple(labels.shape)}. This needs hard "
            "labels: for one-hot rows pass labels.argmax(-1), and for votes draw one at random for each row. Soft "
            f"labels, in the shape of the logits, suit {_TAKE_SOFT_LABELS}. For several findings a case, use "
            "calib_jax.multilabel."
        )
    check_shape("labels", labels, shape, f"{list(shape)}, one class index a row{hint}")
    if jnp.issubdtype(labels.dtype, jnp.floating):
        raise TypeError(f"labels must be integers, got dtype {labels.dtype}. {_advice_on_floats(labels)}")
    return labels


def _advice_on_floats(labels: Any) -> str:
    soft = (
        "Soft labels are probabilities in the shape of the logits, such as np.stack([1 - y, y], axis=-1) for two "
        f"classes. They suit {_TAKE_SOFT_LABELS}, but a guarantee needs hard labels."
    )
    if not is_concrete(labels):
        return f"Give class indices an integer dtype. {soft}"
    values = np.asarray(labels, float)
    if (missing := ~np.isfinite(values)).any():
        return f"But {describe_row(missing)} is {values[missing][0]}: leave out the rows that have no label."
    if (fractional := values % 1 != 0).any():
        return f"But {describe_row(fractional)} is {values[fractional][0]:g}, which rounding would destroy. {soft}"
    return "Convert with .astype(int)."


def as_soft_labels(labels: Any) -> Any:
    """As floats. One-hot rows that are at hand become class indices, which gives the hard result to the last bit."""
    if not is_concrete(labels) or not getattr(labels, "is_fully_addressable", True):
        return as_float(labels)
    shares = labels if on_accelerator(labels) else _as_host_float(labels)
    if summarised(lambda x: ((x == 0) | (x == 1)).all() & (x.sum(axis=-1) == 1).all(), shares):
        return shares.argmax(axis=-1).astype(np.int32)
    return as_float(shares) if on_accelerator(shares) else shares


def is_soft(labels: Any) -> bool:
    """Of labels that have been checked: class indices are integers, and soft labels are floats."""
    return jnp.issubdtype(labels.dtype, jnp.floating)


def as_positive_classes(positive: int | Sequence[int], classes: int) -> tuple[int, ...]:
    chosen = np.ravel(sorted(positive) if isinstance(positive, set | frozenset) else positive).tolist()
    for each in chosen:
        check_count("Each class in positive", each, least=0)
    if not 0 < len(set(chosen)) < classes or max(chosen) >= classes:
        raise ValueError(f"positive must name some of the classes 0..{classes - 1}, and not all, got {positive!r}.")
    return tuple(sorted(set(chosen)))


def as_weights(weights: ArrayLike | None, shape: tuple[int, ...]) -> Any:
    if weights is None:
        return None
    weights = as_numbers("weights", weights)
    check_shape("weights", weights, shape, f"{list(shape)}, one weight a row")
    return weights


def as_row_scores(name: str, scores: ArrayLike, shape: tuple[int, ...] | None = None) -> Any:
    """Numbers of the user's own, one for each row."""
    scores = as_numbers(name, scores)
    if shape is not None:
        check_shape(name, scores, shape, f"{list(shape)}, one number a row")
    if 0 in scores.shape:
        raise ValueError(f"{name} must not be empty.")
    if is_concrete(scores) and summarised(lambda x: (x != x).any(), scores):
        raise ValueError(f"{name} must be numbers, but {describe_row(np.asarray(scores != scores))} is NaN.")
    return scores


def check_fitted_on(logits: Any, classes: int, batch: tuple[int, ...]) -> None:
    """That a fit on so many classes, whose scalar fields have the shape `batch`, can take these logits."""
    if logits.shape[-1] != classes:
        raise ValueError(f"logits must have the {classes} classes that this was fitted on, got shape {logits.shape}.")
    if batch:
        raise ValueError(
            f"This holds a batch of {batch} fits. Apply them with jax.vmap(lambda fit: fit(logits))(fits)."
        )


def describe_row(bad: np.ndarray) -> str:
    """The first true position of a mask over leading axes, in words."""
    index = np.argwhere(np.atleast_1d(bad))[0].tolist()
    return f"row {index[-1]}" + (f" (at index {index})" if len(index) > 1 else "")


def raise_for_values(logits: Any, labels: Any = None, weights: Any = None) -> None:
    """Raise a ValueError that names the first bad row, if there is one."""
    logits = np.asarray(logits)
    used = np.array(True)
    if weights is not None:
        weights = _as_host_float(weights)
        if (bad := ~(np.isfinite(weights) & (weights >= 0))).any():
            raise ValueError(f"weights must be finite and non-negative, but {describe_row(bad)} is {weights[bad][0]}.")
        if not (used := weights > 0).any():
            raise ValueError("weights must leave at least one row, but all are 0.")
    top = _as_host_float(logits).max(axis=-1)
    if (bad := ~np.isfinite(top) & used).any():
        value = np.atleast_1d(top)[np.atleast_1d(bad)][0]
        problem = "is -inf for every class" if value < 0 else f"holds {value}"
        raise ValueError(
            f"logits must be finite or -inf (a zero probability), but {describe_row(bad)} {problem}. "
            "To leave a row out of a metric or a fit, give it weight 0."
        )
    if labels is not None and is_soft(np.asarray(labels)):
        _raise_for_soft_labels(np.asarray(labels), used)
    elif labels is not None:
        labels, classes = np.asarray(labels), logits.shape[-1]
        if (bad := ((labels < 0) | (labels >= classes)) & used).any():
            raise ValueError(f"labels must lie in 0..{classes - 1}, but {describe_row(bad)} is {labels[bad][0]}.")


def _raise_for_soft_labels(shares: np.ndarray, used: np.ndarray) -> None:
    opening = "labels in the shape of the logits are soft labels, whose rows must"
    if (bad := ~(shares >= 0).all(axis=-1) & used).any():
        raise ValueError(f"{opening} be non-negative, but {describe_row(bad)} holds {shares[bad][0].min():g}.")
    totals = shares.sum(axis=-1)
    if (bad := (np.abs(totals - 1) > SUM_TOLERANCE) & used).any():
        raise ValueError(
            f"{opening} sum to 1, but {describe_row(bad)} sums to {totals[bad][0]:g}. Divide counts of votes by their "
            "sum. For several findings a case, use calib_jax.multilabel."
        )


def raise_if_probabilities(logits: Any, weights: Any = None) -> None:
    rows = np.asarray(logits, np.float32)
    if weights is not None:
        rows = rows[..., np.asarray(weights) > 0, :]
    totals = rows.sum(axis=-1)
    tolerance = SUM_TOLERANCE if totals.size >= _FEW_ROWS else 1e-6  # a few rows of logits can come close by chance
    if (rows >= 0).all() and (np.abs(totals - 1) < tolerance).all():
        raise ValueError(
            "logits look like probabilities: every row is non-negative and sums to 1. Convert them with "
            "calib_jax.from_probs. If they really are logits, subtract 1 from all, which changes no probability."
        )
