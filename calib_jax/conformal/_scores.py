"""How badly a class conforms to a row [N, C], and the quantiles of that.

Each score ranks as published, and keeps its digits near p = 1.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from calib_jax._core.backend import by_backend, map_items
from calib_jax._core.numerics import HUGE, at_label, materialised, rounding
from calib_jax._core.sharding import repeat
from calib_jax._core.types import Array

NAMES = ("lac", "aps", "raps")
_FEW_CLASSES = 32


class Score(NamedTuple):
    name: str
    penalty: float  # for each rank past `free_classes`
    free_classes: int
    impossible_depth: float

    def at_labels(self, logits: Array, labels: Array, draws: Array) -> Array:
        """`draws` [N] is how much of its own probability counts against a class."""
        depth = jnp.minimum(logits.max(axis=-1) - at_label(logits, labels), HUGE)
        if self.name == "lac":
            return depth + _log_normaliser(logits)
        # An impossible class ranks last, or it would tie with the least probable of the others.
        return jnp.where(depth < self.impossible_depth, self._at_depth(_Row.of(logits), depth, draws), HUGE)

    def within(self, logits: Array, thresholds: Array, draws: Array) -> Array:
        """Whether each class scores at most its threshold. `thresholds` is [C] or [1], or has those for each row."""
        limits = with_rounding(thresholds)
        if self.name == "lac":
            return _depths(logits) + _log_normaliser(logits)[:, None] <= _for_each_row(limits)
        row = _Row.of(logits)
        if thresholds.shape[-1] > 1 or logits.shape[-1] <= _FEW_CLASSES:
            scores = map_items(lambda depth: self._at_depth(row, depth, draws), row.depths.T, entries=logits.size).T
            return _for_each_row(limits) >= scores
        # Scores grow with depth, so it is enough to find the deepest class that passes.
        return by_backend(row, limits[..., 0], draws, cpu=self._bit_by_bit, accelerator=self._by_bisection)

    def without_impossible(self, members: Array, logits: Array, thresholds: Array) -> Array:
        """An impossible class stays in a set only if so many labels fell on such classes that coverage needs it."""
        if self.name == "lac":  # whose score sees to that
            return members
        return members & ((_depths(logits) < self.impossible_depth) | (_for_each_row(thresholds) >= HUGE))

    def _at_depth(self, row: "_Row", depth: Array, draws: Array) -> Array:
        """APS's score less 1, which is minus the probability that lies deeper, and RAPS's penalty."""
        weights = jnp.where(row.depths == depth[:, None], 1 - draws[:, None], row.depths > depth[:, None])
        score = -jnp.sum(weights * row.probs, axis=-1)
        if self.name == "aps":
            return score
        rank = jnp.sum(row.depths <= depth[:, None], axis=-1, dtype=score.dtype)
        return score + self.penalty * jnp.maximum(rank - self.free_classes, 0)

    def _by_bisection(self, row: "_Row", limit: Array, draws: Array) -> Array:
        """Search the sorted depths. A running sum would be quicker, but would round unlike the thresholds' scores."""
        ordered, classes = jnp.sort(row.depths, axis=-1), row.depths.shape[-1]
        passing = jnp.zeros_like(draws, jnp.int32)
        for bit in reversed(range(classes.bit_length())):
            more = jnp.minimum(passing + 2**bit, classes)
            passing = jnp.where(self._at_depth(row, at_label(ordered, more - 1), draws) <= limit, more, passing)
        return (row.depths <= at_label(ordered, passing - 1)[:, None]) & (passing > 0)[:, None]

    def _bit_by_bit(self, row: "_Row", limit: Array, draws: Array) -> Array:
        """Search the bits of the depth itself, because XLA's CPU sort takes far longer."""
        dtype, size = row.depths.dtype, jnp.finfo(row.depths.dtype).bits
        deepest = jnp.asarray(2 * HUGE, dtype).view(f"int{size}")

        def passes(bits: Array) -> Array:
            return self._at_depth(row, bits.view(dtype), draws) <= limit

        def set_bit(step: Array, bits: Array) -> Array:
            more = bits | (jnp.ones_like(bits) << (size - 2 - step).astype(bits.dtype))
            return jnp.where(passes(jnp.minimum(more, deepest)) & (more <= deepest), more, bits)

        top = jnp.zeros_like(draws, deepest.dtype)
        return (row.depths <= repeat(set_bit, top, times=size - 1).view(dtype)[:, None]) & passes(top)[:, None]


class _Row(NamedTuple):
    depths: Array
    probs: Array

    @classmethod
    def of(cls, logits: Array) -> "_Row":
        depths = materialised(_depths(logits))
        return cls(depths, materialised(jax.nn.softmax(-depths)))


def with_rounding(thresholds: Array) -> Array:
    return thresholds + 8 * rounding(thresholds.dtype) * jnp.abs(thresholds)


def _for_each_row(limits: Array) -> Array:
    return limits[None] if limits.ndim == 1 else limits


def _depths(logits: Array) -> Array:
    """How far each class lies below the top one."""
    return jnp.minimum(logits.max(axis=-1, keepdims=True) - logits, HUGE)


def _log_normaliser(logits: Array) -> Array:
    """-log of the top probability, accurate also where that probability rounds to 1."""
    gaps = logits - logits.max(axis=-1, keepdims=True)
    rest, tops = jnp.sum(jnp.where(gaps < 0, jnp.exp(gaps), 0), axis=-1), jnp.sum(gaps == 0, axis=-1, dtype=gaps.dtype)
    return jnp.log1p(rest + (tops - 1))


def _shares_of_group(strata: Array, codes: Array, dtype: jnp.dtype) -> tuple[Array, Array]:
    """Each row's share of its group's rows in its stratum, and whether it is the first of them."""
    *keys, order = jax.lax.sort((strata, codes, jnp.arange(len(codes))), num_keys=2)
    opens = jnp.append(True, (jnp.diff(keys[0]) != 0) | (jnp.diff(keys[1]) != 0))
    cell = jnp.cumsum(opens) - 1
    shares = 1 / jnp.bincount(cell, length=len(cell))[cell].astype(dtype)
    return jnp.zeros_like(shares).at[order].set(shares), jnp.zeros_like(opens).at[order].set(opens)


def quantiles(scores: Array, strata: Array, count: int, codes: Array | None, alpha: float) -> tuple[Array, Array]:
    """For each stratum: the lowest score with at most alpha of its units and a new, worst one above; its units."""
    if codes is None:
        shares, first = jnp.ones_like(scores), jnp.ones_like(scores, bool)
    else:
        shares, first = _shares_of_group(strata, codes, scores.dtype)
    units = jax.ops.segment_sum(first.astype(jnp.int32), strata, count)
    strata, negated, shares = jax.lax.sort((strata, -scores, shares), num_keys=2)
    # Each stratum's shares sum to its units, so the sum at its start is known without rounding.
    above = jnp.cumsum(shares) - shares - (jnp.cumsum(units) - units)[strata].astype(scores.dtype)
    allowed = alpha * (1 + rounding(scores.dtype)) * (units + 1).astype(scores.dtype) - 1
    return jax.ops.segment_min(jnp.where(above.clip(0) <= allowed[strata], -negated, jnp.inf), strata, count), units
