"""Isotonic regression of 0/1 outcomes, for several maps at once."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from calib_jax._core.backend import map_items
from calib_jax._core.numerics import at_label, finite, ratio, tie_width
from calib_jax._core.sharding import iterate, repeat
from calib_jax._core.types import Array

_ENTRIES_OF_A_PART = 4096  # at least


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
    return _binary_search(edges, x, first, stop, reach=jnp.diff(offsets).max() - 1)


def _binary_search(edges: Array, x: Array, first: Array, stop: Array, *, reach: Array) -> Array:
    """The last position before `stop` whose edge is not above x. It must lie at most `reach` past `first`."""
    num_steps = 32 - jax.lax.clz(jnp.maximum(reach, 0).astype(jnp.int32))

    def halve(step: Array, position: Array) -> Array:
        ahead = jnp.minimum(position + (1 << (num_steps - 1 - step)), stop - 1)
        return jnp.where(
            edges.at[ahead].get(mode="promise_in_bounds", wrap_negative_indices=False) <= x, ahead, position
        )

    return repeat(halve, first, times=num_steps)


def _slot_finder(edges: Array, maps: Array, offsets: Array) -> Callable[[Array], Array]:
    """`last_at_or_below` for scores [N, C], in a few steps however many edges there are.

    Each map's range is cut into as many equal buckets as it has edges. A search then covers only the score's bucket.
    """
    edges, first, stop = jax.lax.stop_gradient(edges), offsets[:-1], offsets[1:]
    low, high = finite(edges[jnp.minimum(first + 1, stop - 1)]), finite(edges[stop - 1])
    last_bucket = (stop - first - 1).astype(edges.dtype)
    density = last_bucket / jnp.maximum(high - low, 1e-6)

    def bucket(x: Array, of_map: Array) -> Array:
        position = ((finite(x) - low[of_map]) * density[of_map]).clip(0, last_bucket[of_map])
        return jnp.minimum(first[of_map] + position.astype(jnp.int32), stop[of_map] - 1)

    sizes = jnp.zeros_like(maps).at[bucket(edges, maps)].add((maps < len(first)).astype(maps.dtype))
    last_edge_before = jnp.cumsum(sizes, dtype=sizes.dtype) - sizes - 1

    def find(x: Array) -> Array:
        start = jnp.maximum(last_edge_before[bucket(x, jnp.arange(len(first))[None])], first[None])
        return _binary_search(edges, x, start, stop[None], reach=sizes.max())

    return find


def fit_blocks(scores: Array, labels: Array, weights: Array, shared: bool) -> Blocks:
    """Fit a map to each column of `scores` [N, C], or one `shared` map to all. A row's label is its one hit.

    A fit can step up only at a hit, so only the N hits are sorted. Each opens a slot, every entry falls
    into the slot below it, and neighbouring slots are then pooled.
    """
    num_maps = 1 if shared else scores.shape[1]
    # Each map has a first slot from -inf. A row of weight 0 goes to a map past the last, which nothing searches.
    map_of_hit = jnp.where(weights > 0, 0 if shared else labels, num_maps).astype(jnp.int32)
    maps = jnp.concatenate([jnp.arange(num_maps, dtype=jnp.int32), map_of_hit])
    edges = jnp.concatenate([jnp.full(num_maps, -jnp.inf, scores.dtype), at_label(scores, labels)])
    maps, edges = jax.lax.sort((maps, edges), num_keys=2, is_stable=False)
    find = _slot_finder(edges, maps, _offsets(maps, num_maps))
    hits, mass, ends = _fill_slots(scores, labels, weights, find, len(edges))
    return _blocks(hits, mass, maps, edges, ends, num_maps)


def _fill_slots(scores: Array, labels: Array, weights: Array, find: Callable, count: int) -> tuple[Array, ...]:
    """For each of `count` slots: the weight of its hits, the weight of all its entries, and its highest score.

    The rows go in parts. That keeps a CPU's work in its cache, and keeps each float32 sum short.
    """
    rows, classes = scores.shape
    parts = min(-(-scores.size // _ENTRIES_OF_A_PART), max(classes // 8, 16))
    size = -(-rows // parts)

    def fill(first: Array) -> tuple[Array, Array, Array]:
        # The last part is moved back to fit, so the rows that it repeats must not count again.
        start = jnp.minimum(first, rows - size)
        values, truth, counts = (jax.lax.dynamic_slice_in_dim(x, start, size) for x in (scores, labels, weights))
        counts = jnp.where(start + jnp.arange(size) >= first, counts, 0)
        slots, empty = find(values + tie_width(values)), jnp.zeros(count, scores.dtype)
        return (
            empty.at[at_label(slots, truth)].add(counts),
            empty.at[slots].add(counts[:, None]),
            (empty - jnp.inf).at[slots].max(jnp.where(counts[:, None] > 0, values, -jnp.inf)),
        )

    hits, mass, ends = map_items(fill, jnp.arange(0, rows, size), entries=4 * size * classes)
    return hits.sum(axis=0), mass.sum(axis=0), ends.max(axis=0)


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
