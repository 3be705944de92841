"""Rows that belong together, such as one patient's."""

import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import describe_row, is_concrete
from calib_jax._core.types import ArrayLike


def group_codes(groups: ArrayLike | None, num_rows: int) -> ArrayLike:
    """Groups of any kind as integers from 0. Without groups, each row is its own."""
    if groups is None:
        return np.arange(num_rows)
    if np.shape(groups) != (num_rows,):
        raise ValueError(f"groups must have shape [{num_rows}], one group a row, got {np.shape(groups)}.")
    if not is_concrete(groups):
        return jnp.unique(groups, size=num_rows, return_inverse=True)[1].reshape(num_rows)
    groups = np.asarray(groups)
    if groups.dtype.kind in "fO" and (missing := (groups != groups) | np.equal(groups, np.array(None))).any():
        raise ValueError(f"groups must name a group for every row, but {describe_row(missing)} has none.")
    return np.unique(groups.astype(str) if groups.dtype == object else groups, return_inverse=True)[1]


def assign_folds(codes: np.ndarray, num_folds: int, seed: int) -> np.ndarray:
    """A random fold for each row, with every group in one fold and the groups shared out evenly."""
    return (np.random.default_rng(seed).permutation(codes.max() + 1) % num_folds)[codes]
