"""The mixture of some points that lies nearest to another, by accelerated projected gradients (FISTA)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from calib_jax._core.sharding import iterate
from calib_jax._core.types import Array

_MAX_STEPS = 1000


class _State(NamedTuple):
    shares: Array
    ahead: Array
    run: Array  # steps since the momentum was last reset
    done: Array
    steps: Array


class _Cut(NamedTuple):
    level: Array
    done: Array


def nearest_mixture(points: Array, target: Array) -> Array:
    """The shares [K] on the simplex for which `shares @ points` [K, D] is nearest to `target` [D]."""
    centre = points.mean(axis=0)
    centred = points - centre[None]
    gram, pull = (jnp.matmul(centred, x, precision="highest") for x in (centred.T, target - centre))
    rate = 1 / (jnp.abs(gram).sum(axis=1).max() + 1e-12)  # Gershgorin's bound on the curvature
    tolerance = 4 * jnp.finfo(points.dtype).eps

    def step(state: _State) -> _State:
        shares = _onto_simplex(state.ahead - rate * (jnp.matmul(gram, state.ahead, precision="highest") - pull))
        move = shares - state.shares
        run = jnp.where(jnp.sum((state.ahead - shares) * move) > 0, 0, state.run + 1)
        done = ~(jnp.abs(shares - state.ahead).max() > tolerance * shares.max())
        return _State(shares, shares + run / (run + 3) * move, run, done, state.steps + 1)

    even = jnp.full_like(pull, 1 / len(pull))
    first = _State(even, even, jnp.zeros((), pull.dtype), jnp.array(False), jnp.array(0))
    return iterate(step, first, until=lambda state: state.done | (state.steps >= _MAX_STEPS)).shares


def _onto_simplex(x: Array) -> Array:
    """Michelot's projection, which needs no sort."""
    x = x - jax.lax.stop_gradient(x).max()

    def raise_level(cut: _Cut) -> _Cut:
        above = x > cut.level
        level = (jnp.sum(jnp.where(above, x, 0)) - 1) / above.sum().astype(x.dtype)
        return _Cut(level, ~(level > cut.level))

    lowest = _Cut(jnp.asarray(-1, x.dtype), jnp.array(False))
    return jnp.maximum(x - iterate(raise_level, lowest, until=lambda cut: cut.done).level, 0)
