"""Strata, such as sites: from what a user calls them to positions among the names that a fit knows."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import check_count, describe_row, is_concrete, warn
from calib_jax._core.tensors import without_tensor
from calib_jax._core.types import ArrayLike
from calib_jax._core.words import isolated, numbered

_MOST_NAMED = 10


class Positions(NamedTuple):
    """Strata that have been looked up, with -1 for a new one. Unlike text, these can enter `jit`."""

    values: Any


def named_strata(strata: ArrayLike, shape: tuple[int, ...], count: int | None) -> tuple[tuple[str, ...], Any]:
    """For a fit: the names, and each row's position among them."""
    _check_shape(strata, shape)
    if count is None and not is_concrete(strata):
        raise TypeError("Under jit, strata must be integers from 0, and num_strata must say how many there can be.")
    if count is None:
        names, positions = _distinct(strata)
        return tuple(names), positions
    check_count("num_strata", count)
    positions = _looked_up(strata, numbered(count))
    if is_concrete(positions) and (bad := np.asarray(positions) < 0).any():
        raise ValueError(f"With num_strata, strata must lie in 0..{count - 1}, but {describe_row(bad)} does not.")
    return numbered(count), positions


def positions_in(names: Sequence[str], strata: Any, shape: tuple[int, ...] | None = None) -> Positions:
    """For later rows, whose leading `shape` may have been flattened."""
    if shape is not None:
        _check_shape(strata.values if isinstance(strata, Positions) else strata, shape)
    if isinstance(strata, Positions):
        return strata
    if is_concrete(strata) and (new := [name for name in _distinct(strata)[0] if name not in set(names)]):
        warn(f"The sets were fitted on no case of {strata_called(new)}, so they hold every class there.")
    return Positions(_looked_up(strata, names))


def strata_called(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    shown = ", ".join(isolated(name) or "(blank)" for name in names[:_MOST_NAMED])
    return f"{'stratum' if len(names) == 1 else 'strata'} {shown}{more}"


def _check_shape(strata: Any, shape: tuple[int, ...]) -> None:
    if np.shape(strata) != shape and np.shape(strata) != (math.prod(shape),):
        raise ValueError(
            f"strata must have shape {list(shape)}, one stratum a row, got {np.shape(strata)}. A pipeline splits its "
            "rows, so fit such sets yourself, on its output for other cases."
        )


def _distinct(strata: ArrayLike) -> tuple[list[str], np.ndarray]:
    """As text, in which 3.0 is 3, and each row's position."""
    values = np.asarray(without_tensor(strata)).ravel()
    if values.dtype.kind in "fO" and (missing := (values != values) | np.equal(values, np.array(None))).any():
        raise ValueError(f"strata must name a stratum for every row, but {describe_row(missing)} has none.")
    found, positions = np.unique(values.astype(str) if values.dtype.kind in "OS" else values, return_inverse=True)
    names = [str(int(x)) if not isinstance(x, str) and x % 1 == 0 else str(x) for x in found.tolist()]
    return names, positions.astype(np.int32)


def _looked_up(strata: Any, names: Sequence[str]) -> Any:
    if is_concrete(strata):
        found, positions = _distinct(strata)
        known = {name: position for position, name in enumerate(names)}
        return np.array([known.get(name, -1) for name in found], np.int32)[positions]
    if not all(re.fullmatch(r"-?\d{1,9}", name) for name in names):
        raise TypeError(f"Under jit, strata must be integers, but these sets were fitted on {strata_called(names)}.")
    matches = jnp.ravel(jnp.asarray(strata))[:, None] == np.array([list(map(int, names))], np.int32)
    return jnp.where(matches.any(axis=1), matches.argmax(axis=1), -1).astype(jnp.int32)
