"""Rows in order of a score, with equal scores as one step, so that row order never matters."""

import jax
import jax.numpy as jnp

from calib_jax._core.numerics import bin_sums, tie_width
from calib_jax._core.types import Array


def sum_by_level(odds: Array, weights: Array, *values: Array) -> tuple[Array, ...]:
    """From the highest log-odds down: each level's log-odds, weight, and weighted sum of each of `values`.

    All have length N. Levels past the last one have weight 0.
    """
    count = len(odds)
    negated, order = jax.lax.sort(
        (jnp.where(weights > 0, -odds, jnp.inf), jnp.arange(count)), num_keys=1, is_stable=False
    )
    # Neighbours within rounding are tied, unless they are so dense that they chain into a run far wider than that.
    steps, width = jnp.diff(negated), tie_width(negated[:-1])
    apart, edge = steps > width, jnp.ones(1, bool)
    run_start = jax.lax.cummax(jnp.where(jnp.concatenate([edge, apart]), negated, -jnp.inf))
    run_end = jax.lax.cummin(jnp.where(jnp.concatenate([apart, edge]), negated, jnp.inf), reverse=True)
    opens = apart | ((steps > 0) & ((run_end - run_start)[:-1] > 4 * width))
    level = jnp.concatenate([jnp.zeros(1, jnp.int32), jnp.cumsum(opens, dtype=jnp.int32)])
    lowest = jnp.full(count, jnp.inf, odds.dtype).at[level].min(-negated)
    sums = (bin_sums(x[order], level, count) for x in (weights, *(weights * value for value in values)))
    return (jax.lax.cummin(lowest), *sums)
