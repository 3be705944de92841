"""How far to step along a direction."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from calib_jax._core.loops import iterate
from calib_jax._core.types import Array

_SHORTEST = 0.5**30


class Trial(NamedTuple):
    length: Array
    loss: Array


def halve_until_lower(loss_at: Callable[[Array], Array], ceiling: Array) -> Trial:
    """The first of the lengths 1, 1/2, 1/4, ... whose loss is at most `ceiling`, or else a tiny one."""
    return iterate(
        lambda trial: Trial(trial.length / 2, loss_at(trial.length / 2)),
        Trial(jnp.full_like(ceiling, 2), jnp.full_like(ceiling, jnp.inf)),
        until=lambda trial: (trial.loss <= ceiling) | (trial.length <= _SHORTEST),
    )
