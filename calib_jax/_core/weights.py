"""Weights that are not plain counts: those of a sample, and masks."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.backend import on_accelerator, summarised
from calib_jax._core.checks import as_float, as_weights, describe_row, is_concrete, warn
from calib_jax._core.types import Array, ArrayLike

_MANY_COPIES, _MANY_FRACTIONAL_COPIES = 3, 2  # the mean weight above which counts are in doubt
THINNING = "For a sample, give its weights to fit_pipeline or predictions.fit, which thin it to equal chances."


def effective_size(weights: Any) -> Any:
    """Kish's: how many rows of equal weight would give a mean as precise."""
    shares = weights / weights.sum()
    return 1 / (shares**2).sum()


def evidence(weights: Array) -> Array:
    """How many rows the weights count as: their sum, or their effective size if they were scaled down below it."""
    return jnp.maximum(weights.sum(), effective_size(weights))


def weights_as_evidence(weights: np.ndarray) -> np.ndarray:
    """A sample's weights for a fit: scaled to sum to their effective size, so that equal ones become 1."""
    shares = weights / weights.max()
    return (shares * (shares.sum() / (shares @ shares))).astype(np.float32)


def warn_unless_counts(weights: ArrayLike | None) -> None:
    if weights is None or not is_concrete(weights):
        return
    used, total, fractional = summarised(lambda x: ((x > 0).sum(), x.sum(), (x % 1).any()), _as_floats(weights))
    if total > used * (_MANY_FRACTIONAL_COPIES if fractional else _MANY_COPIES):
        warn(
            f"weights count as rows, so these {used:,} rows are taken as the evidence of {total:,.0f}. "
            "Unless each really stands for that many labelled cases, the fit will be too sure of itself: "
            "pass weights * weights.sum() / (weights**2).sum(), which sum to the effective sample size."
        )


def sampling_weights(weights: ArrayLike | None, rows: int) -> np.ndarray | None:
    """Checked weights [N] on the host, in float64."""
    if weights is None:
        return None
    values = np.asarray(as_weights(weights, (rows,)), float)
    if (bad := ~(np.isfinite(values) & (values >= 0))).any():
        raise ValueError(f"weights must be finite and non-negative, but {describe_row(bad)} is {values[bad][0]}.")
    if not values.any():
        raise ValueError("weights must leave at least one row, but all are 0.")
    return values


def is_mask(weights: Any) -> Any:
    """Whether every row that is used has the same weight."""
    return ((weights == 0) | (weights == weights.max())).all()


def check_mask(weights: ArrayLike | None, advice: str) -> None:
    """Negative weights and NaN are left for the guard to name."""
    if weights is not None and is_concrete(weights):
        values = _as_floats(weights)
        if values.size and summarised(lambda x: (x >= 0).all() & ~is_mask(x), values):
            raise ValueError(f"The guarantee counts each case once, so weights must be a mask of 0 and 1. {advice}")


def _as_floats(weights: Any) -> Any:
    if not on_accelerator(weights):
        return np.asarray(weights, float)
    with jax.ensure_compile_time_eval():
        return as_float(weights)
