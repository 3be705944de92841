"""Isotonic regression of 0/1 outcomes, for several maps at once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from calib_jax._core.loops import iterate, repeat
from calib_jax._core.numerics import at_label, bin_sums, ratio, tie_width
from calib_jax._core.types import Array


class Blocks(NamedTuple):
    """Map m is flat at `value` from `start` to `end` for each of its blocks, offsets[m] to offsets[m + 1]."""

    start: Array
    end: Array
    value: Array
    offsets: Array


class _Pooling(NamedTuple):
    hits: Array
    mass: Array
    first_slot: Array
    opens: Array  # whether a block stays apart from the one before
    done: Array


def last_at_or_below(edges: Array, offsets: Array, x: Array) -> Array:
    """For x [..., M], the last position in each map's stretch of `edges` not above x, else the first."""
    first, stop = (jnp.broadcast_to(bound, x.shape) for bound in (offsets[:-1], offsets[1:]))
    num_steps = 32 - jax.lax.clz(jnp.maximum(jnp.diff(offsets).max() - 1, 0).astype(jnp.int32))

    def halve(step: Array, position: Array) -> Array:
        ahead = jnp.minimum(position + (1 << (num_steps - 1 - step)), stop - 1)
        return jnp.where(
            edges.at[ahead].get(mode="promise_in_bounds", wrap_negative_indices=False) <= x, ahead, position
        )

    return repeat(halve, first, times=num_steps)


def fit_blocks(scores: Array, labels: Array, weights: Array, shared: bool) -> Blocks:
    """Fit a map to each column of `scores` [N, C], or one `shared` map to all. A row's label is its one hit.

    A fit can step up only at a hit, so only the N hits are sorted. Each opens a slot, every entry falls
    into the slot below it, and neighbouring slots are then pooled.
    """
    num_maps = 1 if shared else scores.shape[1]
    maps = jnp.concatenate([jnp.arange(num_maps, dtype=jnp.int32), jnp.zeros_like(labels) if shared else labels])
    edges = jnp.concatenate([jnp.full(num_maps, -jnp.inf, scores.dtype), at_label(scores, labels)])
    maps, edges = jax.lax.sort((maps, edges), num_keys=2, is_stable=False)
    slots = last_at_or_below(edges, _offsets(maps, num_maps), scores + tie_width(scores))
    entry_weights = jnp.broadcast_to(weights[:, None], scores.shape)
    mass = bin_sums(entry_weights.ravel(), slots.ravel(), len(edges))
    hits = bin_sums(weights, at_label(slots, labels), len(edges))
    ends = jnp.full_like(edges, -jnp.inf).at[slots].max(jnp.where(entry_weights > 0, scores, -jnp.inf))
    return _blocks(hits, mass, maps, edges, ends, num_maps)


def _offsets(sorted_maps: Array, num_maps: int) -> Array:
    counts = jnp.zeros(num_maps + 1, jnp.int32).at[sorted_maps + 1].add(1, mode="drop")
    return jnp.cumsum(counts, dtype=jnp.int32)


def block_starts(hits: Array, mass: Array) -> Array:
    """The slot at which each block of one map starts, padded with the number of slots."""
    return _pool_adjacent_violators(hits, mass, jnp.zeros(len(mass), jnp.int32)).first_slot


def _pool_adjacent_violators(hits: Array, mass: Array, maps: Array) -> _Pooling:
    """PAVA that pools every violating neighbour in each round, so that rounds are few and run in parallel."""
    size = len(mass)

    def pool(state: _Pooling) -> _Pooling:
        # Empty slots and the unused tail drop out.
        block = jnp.where(state.mass > 0, jnp.cumsum(state.opens, dtype=jnp.int32) - 1, size)
        hits, mass = (jnp.zeros_like(x).at[block].add(x, mode="drop") for x in (state.hits, state.mass))
        first = jnp.full_like(state.first_slot, size).at[block].min(state.first_slot, mode="drop")
        mean, owner = ratio(hits, mass, 0), maps.at[first].get(mode="clip")
        opens = ((mean > jnp.roll(mean, 1)) | (owner != jnp.roll(owner, 1))).at[0].set(True) & (mass > 0)
        return _Pooling(hits, mass, first, opens, (opens == (mass > 0)).all())

    slots = _Pooling(hits, mass, jnp.arange(size, dtype=jnp.int32), mass > 0, jnp.array(False))
    return iterate(pool, slots, until=lambda state: state.done)


def _blocks(hits: Array, mass: Array, maps: Array, starts: Array, ends: Array, num_maps: int) -> Blocks:
    pooled = _pool_adjacent_violators(hits, mass, maps)
    first, size = pooled.first_slot, len(mass)
    block = (jnp.cumsum(jnp.zeros(size, jnp.int32).at[first].set(1, mode="drop")) - 1).clip(0)

    def with_gradient(total: Array, by_slot: Array) -> Array:
        """The loop's sum, which is the more accurate, with the derivative of a plain one."""
        return total.at[block].add(by_slot - jax.lax.stop_gradient(by_slot))

    return Blocks(
        start=starts.at[first].get(mode="fill", fill_value=jnp.inf),
        end=jnp.full_like(ends, -jnp.inf).at[block].max(ends),
        value=ratio(with_gradient(pooled.hits, hits), with_gradient(pooled.mass, mass), 0),
        offsets=_offsets(maps.at[first].get(mode="fill", fill_value=num_maps), num_maps),
    )
