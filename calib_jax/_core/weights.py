"""How rows count: weights that are not plain counts, and groups, such as patients, which folds keep whole."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.backend import on_accelerator, summarised
from calib_jax._core.checks import as_float, as_weights, describe_row, is_concrete, warn
from calib_jax._core.sharding import with_automatic_axes
from calib_jax._core.tensors import without_tensor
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


def group_codes(groups: ArrayLike | None, rows: int | tuple[int, ...]) -> ArrayLike:
    """Groups of any kind, shaped like the rows, as flat integers from 0. Without groups, each row is its own."""
    shape = rows if isinstance(rows, tuple) else (int(rows),)
    if groups is None:
        return np.arange(math.prod(shape))
    if np.shape(groups) != shape:
        raise ValueError(f"groups must have shape {list(shape)}, one group a row, got {np.shape(groups)}.")
    if not is_concrete(groups):
        return with_automatic_axes(_traced_codes, jnp.asarray(groups))
    groups = np.asarray(without_tensor(groups))
    if groups.dtype.kind in "fO" and (missing := (groups != groups) | np.equal(groups, np.array(None))).any():
        raise ValueError(f"groups must name a group for every row, but {describe_row(missing)} has none.")
    return np.unique(groups.astype(str) if groups.dtype == object else groups, return_inverse=True)[1].ravel()


@jax.jit
def _traced_codes(groups: Array) -> Array:
    ordered, order = jax.lax.sort_key_val(groups.ravel(), jnp.arange(groups.size))
    opens = jnp.concatenate([jnp.zeros(1, bool), ordered[1:] != ordered[:-1]])
    return jnp.zeros_like(order).at[order].set(jnp.cumsum(opens))


def standard_error(values: np.ndarray, codes: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Of the mean of `values` [N], with the groups as the independent units."""
    shares = np.full(len(values), 1 / len(values)) if weights is None else weights / weights.sum()
    totals = np.bincount(np.unique(codes, return_inverse=True)[1], shares * (values - shares @ values))
    return math.sqrt(totals @ totals * len(totals) / max(len(totals) - 1, 1))


def assign_folds(codes: np.ndarray, num_folds: int, seed: int) -> np.ndarray:
    """A random fold for each row, with every group in one fold and the groups shared out evenly."""
    return (np.random.default_rng(seed).permutation(codes.max() + 1) % num_folds)[codes]


def rows_for_a_decision(codes: np.ndarray, labels: np.ndarray, seed: int) -> np.ndarray:
    """The rows kept from the calibrator, which gets a random fifth of the groups.

    That is raised to hold 200 rows, and about 100 of the rarest class, but never to more than half.
    """
    count, rarest = codes.max() + 1, np.unique_counts(labels).counts.min()
    kept = max(int(np.clip(max(200 / len(codes), 100 / rarest), 0.2, 0.5) * count), 1)
    return (np.random.default_rng(seed).permutation(count) >= kept)[codes]


# Resamples of n units cover the truth in at most 1 - 2^(1 - n) of cases, which is 88% for four.
FEWEST_UNITS = 5
_TRACE = 1e-12


def resampled_weights(codes: np.ndarray, labels: np.ndarray | None, seed: int) -> Iterator[tuple[np.ndarray, bool]]:
    """Endless resamples of the groups `codes`, each with whether it drew no row of some class.

    Such a class keeps a trace of weight. No mean over rows notices that, and a mean over classes stays one over
    the same classes.
    """
    rng, units = np.random.default_rng(seed), codes.max() + 1
    classes = None if labels is None else np.unique(labels, return_inverse=True)[1].ravel()
    while True:
        weights = np.bincount(rng.integers(units, size=units), minlength=units)[codes].astype(float)
        if classes is None or (drawn := np.bincount(classes, weights) > 0).all():
            yield weights, False
        else:
            yield np.where(drawn[classes], weights, _TRACE), True


def percentile_ends(samples: np.ndarray, confidence: float) -> tuple[np.ndarray, np.ndarray]:
    """The central interval along the first axis, rounded outwards and without the samples that are NaN."""
    return (
        np.nanquantile(samples, (1 - confidence) / 2, axis=0, method="lower"),
        np.nanquantile(samples, (1 + confidence) / 2, axis=0, method="higher"),
    )
