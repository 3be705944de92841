"""The gap below the top logit that a softmax expects, as a function of its sharpness 1 / T, summed over batches.

The function is smooth in log sharpness, so it is kept on a fixed grid and interpolated. The grid spans all of float32.
Each batch is evaluated only on the stretch where its own part varies. So the scale of the logits need not be known
beforehand, and the order of the batches does not matter.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.backend import BUDGET, map_items
from calib_jax._core.compiling import compiled
from calib_jax._core.numerics import HUGE
from calib_jax._core.types import Array

LEAST_GAP = 2.0**-119  # anything smaller must be given as 0, so that every sharpness fits in float32

# An octave is a factor of 2.
_OCTAVES = 160  # of the grid, on each side of a sharpness of 1
_FLAT_OCTAVES = 16  # this far below 1 / the widest gap, the softmax is uniform
_SHARP_OCTAVES = 7  # this far above 1 / the narrowest gap, the other classes' odds underflow
_SPAN_STEP = 8  # the octaves that a batch's gaps span are rounded up to a multiple, so that few shapes are compiled
_FEW_CLASSES = 512  # with more, it is quicker to count each row's gaps in bins first
_BIN_BITS, _MANTISSA_BITS = 7, 23  # an octave has 2**7 bins, so that a gap's bin is the leading bits of its float32


class GapCurve:
    """The weighted sum of the rows' expected gaps, in float64 on the host."""

    def __init__(self, classes: int) -> None:
        self._binned = classes > _FEW_CLASSES
        self._classes = classes
        self._steps = 8 if self._binned else 4  # for each octave: the curve bends more sharply with more classes
        self._log_sharpness = np.arange(-_OCTAVES * self._steps, _OCTAVES * self._steps) * math.log(2) / self._steps
        self._sums = np.zeros(len(self._log_sharpness))

    def rows_at_once(self, *, on_cpu: bool) -> int:
        """How many rows `add` should be given at most. It is a power of two."""
        entries = (2**22 if self._binned else 2**17) if on_cpu else BUDGET // 4
        width = max(self._classes, 32 << _BIN_BITS) if self._binned else self._classes
        return 1 << (max(entries // width, 1).bit_length() - 1)

    def add(self, gaps: Array, shares: Array, *, weight: float, narrowest: float, widest: float) -> None:
        """Add rows with float32 `gaps` [N, C], whose `shares` [N] of the `weight` sum to 1.

        A gap is 0, or `HUGE` for an impossible class, or lies between `narrowest` and `widest`.
        """
        low = math.floor(math.log2(narrowest))
        high = low + _SPAN_STEP * ((math.floor(math.log2(widest)) - low) // _SPAN_STEP + 1)
        first, stop = (self._steps * (_OCTAVES + octave) for octave in (-high - _FLAT_OCTAVES, _SHARP_OCTAVES - low))
        sharpness = np.exp(self._log_sharpness[first:stop]).astype(np.float32)
        if self._binned:
            means = compiled(_means_by_bins, gaps, shares, sharpness, _bin_edges(low, high))
        else:
            means = compiled(_means, gaps, shares, sharpness)
        sums = weight * np.asarray(means, float)
        self._sums[:first] += sums[0]
        self._sums[first:stop] += sums

    def log_sharpness_at(self, total: float) -> float:
        """Where the curve falls to a positive `total`, or -inf if it starts below that."""
        below = int(np.argmax(self._sums < total))
        if below == 0:
            return -math.inf
        near = np.arange(below - 3, below + 3)
        near = near[self._sums[near] > 0]
        log_curve = np.polynomial.Polynomial.fit(self._log_sharpness[near], np.log(self._sums[near]), len(near) - 1)
        between = np.linspace(self._log_sharpness[below], self._log_sharpness[below - 1], 257)
        return float(np.interp(math.log(total), log_curve(between), between))


def _means(gaps: Array, shares: Array, sharpness: Array) -> Array:
    """The mean expected gap at each `sharpness` [K]."""
    by_class = gaps.T  # sums over a few classes are quicker along the first axis

    def mean_at(sharpness: Array) -> Array:
        odds = jnp.where(by_class < HUGE, jnp.exp(-sharpness * by_class), 0)
        return jnp.sum(shares * (odds * by_class).sum(axis=0) / odds.sum(axis=0))

    return map_items(mean_at, sharpness, entries=gaps.size)


def _bin_edges(low: int, high: int) -> np.ndarray:
    """0, and then equal steps within each octave from 2**low to 2**high."""
    first, last = np.array([2.0**low, 2.0**high], np.float32).view(np.int32)
    bits = np.arange(first, last + 1, 1 << (_MANTISSA_BITS - _BIN_BITS), dtype=np.int32)
    return np.append(np.float32(0), bits.view(np.float32))


def _means_by_bins(gaps: Array, shares: Array, sharpness: Array, edges: Array) -> Array:
    """As `_means`, with one exponential for each edge and sharpness, which all rows share."""
    counts, odds = _counts_at_edges(gaps, edges), jnp.exp(-edges[:, None] * sharpness[None])
    totals, gap_sums = (jnp.matmul(counts, x, precision="highest") for x in (odds, edges[:, None] * odds))
    return jnp.sum(shares[:, None] * gap_sums / totals, axis=0)


def _counts_at_edges(gaps: Array, edges: Array) -> Array:
    """[N, edges]: each row's classes, with each one shared between the two edges around its gap so as to keep the mean.

    The sums are in integers, because a long float32 scatter-add drifts.
    """
    within_bin = _MANTISSA_BITS - _BIN_BITS
    digits = min(within_bin, 31 - gaps.shape[1].bit_length())  # of a share, so that a whole row's cannot overflow
    bits = gaps.view(jnp.int32) - edges[1].view(jnp.int32) + (1 << within_bin)
    bits = jnp.where(gaps == 0, 0, jnp.where(gaps < HUGE, bits, len(edges) << within_bin))
    bins, upper_shares = bits >> within_bin, (bits & ((1 << within_bin) - 1)) >> (within_bin - digits)

    def sums(values: Array) -> Array:
        empty = jnp.zeros((len(gaps), len(edges)), jnp.int32)
        return jax.vmap(lambda row, at, x: row.at[at].add(x, mode="drop"))(empty, bins, values).astype(gaps.dtype)

    moved_up = sums(upper_shares) / (1 << digits)
    return sums(jnp.ones_like(bins)) - moved_up + jnp.roll(moved_up, 1, axis=1)
