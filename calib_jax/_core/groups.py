"""Rows that belong together, such as one patient's, and folds and resamples that keep them together."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import describe_row, is_concrete
from calib_jax._core.sharding import with_automatic_axes
from calib_jax._core.tensors import without_tensor
from calib_jax._core.types import Array, ArrayLike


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
