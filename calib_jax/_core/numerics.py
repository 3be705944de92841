"""Array helpers that stay accurate in float32 and fast on every backend."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.backend import by_backend, by_compiler, sharing_traces
from calib_jax._core.sharding import repeat
from calib_jax._core.types import Array

HUGE = 1e30  # stands in for infinity wherever a product with 0 or a gradient must stay defined
_BLOCK = 256
_CACHED_ENTRIES = 2**18


def along_last(vector: Any, ndim: int) -> Array:
    """Line a vector up with the last of `ndim` axes, without implicit rank promotion."""
    return vector.reshape((1,) * (ndim - 1) + (-1,))


@jax.jit
def materialised(x: Array) -> Array:
    """`x`, computed once, so that every use of it sees the same bits.

    XLA otherwise repeats cheap arithmetic wherever it is used and fuses a product with the next sum, after
    which `x - x.max()` need not be 0 at the maximum. Its CPU backend fuses through a barrier, but not through
    a branch whose condition lies behind one.
    """

    def through_a_branch(x: Array) -> Array:
        return jax.lax.cond(jax.lax.optimization_barrier(True), lambda x: x, jnp.zeros_like, x)

    return by_compiler(x, cpu=through_a_branch, accelerator=jax.lax.optimization_barrier)


def sum_of_products(a: Array, b: Array, *, axis: int) -> Array:
    """For a sum that goes back into `a` or `b`, as in centring: fused, jaxlib 0.10.2 gets that wrong on a CPU."""
    return materialised(jnp.sum(a * b, axis=axis))


def hidden_nan() -> Array:
    """A NaN that the compiler cannot see, for results that a user's code goes on with.

    On a CPU, the exponential of a constant NaN counts as undefined, so `exp(where(valid, x, nan))` is garbage.
    """
    return materialised(np.float32(np.nan))


def nan_unless(valid: Array, x: Array) -> Array:
    return jnp.where(valid, x, hidden_nan().astype(x.dtype))


@jax.custom_jvp
def _blanked(sound: Array, x: Array, blank: Array) -> Array:
    return jnp.where(sound, x, blank)


_blanked.defjvp(lambda primals, tangents: (_blanked(*primals), tangents[1]))


@jax.custom_jvp
def _spoilt(sound: Array, x: Array) -> Array:
    return nan_unless(sound, x)


@_spoilt.defjvp
def _overflowing(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    sound, x = primals
    factor = jnp.where(sound, 1, jnp.finfo(x.dtype).max).astype(x.dtype)
    # The barrier keeps the factors apart: their product is infinite, and would turn a 0 into NaN.
    return _spoilt(sound, x), jax.lax.optimization_barrier(tangents[1] * factor) * factor


# Together these keep a bad row out of a gradient that does not use it, such as a padded one of weight 0. `jit` gives
# their derivative rules the one identity that `compiling` needs.
blanked = jax.jit(_blanked)
"""`(sound, x, blank)` gives `blank` where it is not `sound`, and passes every gradient on to `x`."""
nan_if_used = jax.jit(_spoilt)
"""`(sound, x)` gives NaN where it is not `sound`. There a gradient of 0 stays 0, and any other is not finite."""


def in_row_blocks(function: Callable[..., Any], *arrays: Array) -> Any:
    """`function(*arrays)`, for a function that treats each position on the first axis on its own.

    On a CPU, large arrays go block by block: XLA writes intermediates to memory, and ones that fit the cache
    are ten times faster.
    """
    if jax.export.is_symbolic_dim(count := arrays[0].shape[0]):
        return function(*arrays)
    size = max(_CACHED_ENTRIES * count // arrays[0].size, 1)
    if count <= 2 * size:
        return function(*arrays)
    at_once = sharing_traces(function)  # whose one trace also gives the shapes

    def block_by_block(*arrays: Array) -> Any:
        def fill(block: Array, results: Any) -> Any:
            start = block * size  # both calls clamp this, so the last block overlaps the one before
            part = function(*(jax.lax.dynamic_slice_in_dim(x, start, size) for x in arrays))
            return jax.tree.map(lambda whole, x: jax.lax.dynamic_update_slice_in_dim(whole, x, start, 0), results, part)

        empty = jax.tree.map(jnp.zeros_like, at_once.eval_shape(*arrays))
        return repeat(fill, empty, times=-(-count // size))

    return by_backend(*arrays, cpu=block_by_block, accelerator=at_once)


def class_index(logits: Array) -> Array:
    return jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)


def below_top(logits: Array) -> Array:
    return logits - jax.lax.stop_gradient(logits).max(axis=-1)[..., None]


def at_label(values: Array, labels: Array) -> Array:
    return jnp.take_along_axis(values, labels[..., None], axis=-1, mode="clip")[..., 0]


def is_label(logits: Array, labels: Array) -> Array:
    return class_index(logits) == labels[..., None]


def top_class(logits: Array) -> Array:
    """`argmax`; for many classes in plain float arithmetic, which XLA's CPU backend runs several times faster.

    `logits` must be materialised, as the guard's are. Any gap below the top outweighs every index.
    The gaps are spelled unlike `below_top`, because XLA
    writes an array that two reductions share to memory.
    """
    if logits.shape[-1] <= 16:
        return logits.argmax(axis=-1).astype(jnp.int32)
    logits = jax.lax.stop_gradient(logits)
    index = along_last(jnp.arange(logits.shape[-1], dtype=logits.dtype), logits.ndim)
    gaps = logits + (-logits.max(axis=-1))[..., None]
    return (index - gaps * 1e38).min(axis=-1).astype(jnp.int32)


def confidence(logits: Array) -> Array:
    total = jnp.exp(logits - logits.max(axis=-1)[..., None]).sum(axis=-1)
    # The select changes no value. It keeps the division out of XLA's CPU reduction, which it slows fourfold.
    return 1 / jnp.where(total > 0, total, jnp.nan)


def rounding(dtype: jnp.dtype) -> float:
    """How far a probability can move on its way through a logarithm and a softmax."""
    return 4 * float(jnp.finfo(dtype).eps)


def finite(x: Array) -> Array:
    return jnp.clip(x, -HUGE, HUGE)


def clipped(x: Any, low: float, high: float) -> Any:
    """Unlike `jnp.clip`, it keeps the whole gradient on a limit, and compiles nothing for values at hand."""
    xp: Any = jnp if isinstance(x, jax.core.Tracer) else np
    return xp.where(xp.asarray(x) < low, low, xp.where(xp.asarray(x) > high, high, x))


def as_shares(x: Any, axis: int | tuple[int, ...]) -> Any:
    """Non-negative `x` divided by its sum, unless that is 1 but for rounding."""
    xp: Any = jnp if isinstance(x, jax.core.Tracer) else np
    total = x.sum(axis=axis, keepdims=True)
    held = jax.lax.stop_gradient(total) if xp is jnp else total
    return x / xp.where(abs(total - 1) < 1e-5, 1 + (total - held), total)


def is_log_of_zero(x: Array) -> Array:
    """Whether `x` is a -inf that has been through `finite`."""
    return x < -HUGE / 10


def log_or_minus_infinity(p: Array) -> Array:
    """A logarithm whose gradient at 0 is not NaN."""
    return jnp.where(p == 0, -jnp.inf, jnp.log(jnp.where(p == 0, 1, p)))


def log_odds(logits: Array) -> Array:
    """log(p / (1 - p)) for every class. It still ranks rows where float32 probabilities have rounded to 1."""
    gaps, is_top = _gaps_and_top(logits)
    rest = jax.nn.logsumexp(jnp.where(is_top, -jnp.inf, gaps), axis=-1, keepdims=True)
    others = 1 + jnp.maximum(jnp.exp(rest) - jnp.exp(jnp.where(is_top, -jnp.inf, gaps)), 0)
    return jnp.where(is_top, gaps - rest, gaps - jnp.log(others))


def top_log_odds(logits: Array) -> Array:
    gaps, is_top = _gaps_and_top(logits)
    return -jax.nn.logsumexp(jnp.where(is_top, -jnp.inf, gaps), axis=-1)


def log_odds_of(logits: Array, classes: tuple[int, ...]) -> Array:
    """The log-odds that a row's class is one of these."""
    chosen, gaps = along_last(np.isin(np.arange(logits.shape[-1]), classes), logits.ndim), finite(below_top(logits))
    inside, outside = (jax.nn.logsumexp(jnp.where(side, gaps, -jnp.inf), axis=-1) for side in (chosen, ~chosen))
    return inside - outside


def _gaps_and_top(logits: Array) -> tuple[Array, Array]:
    """Unlike `below_top`, these gaps also have a gradient in the top logit."""
    top = top_class(logits)
    return finite(logits - at_label(logits, top)[..., None]), is_label(logits, top)


def tie_width(odds: Array) -> Array:
    """Log-odds closer than this differ only by rounding."""
    return 2 * rounding(odds.dtype) * jnp.maximum(jnp.abs(odds), 1)


def keep_top_class(log_probs: Array, logits: Array) -> Array:
    """Undo ties that a monotone map, or its rounding, has made between the top class and others."""
    was_top = below_top(logits) == 0
    top = jnp.where(was_top, log_probs, -jnp.inf).max(axis=-1, keepdims=True)
    return jnp.where(was_top, log_probs, jnp.minimum(log_probs, top - rounding(top.dtype) * jnp.maximum(-top, 1)))


def weighted_mean(values: Array, weights: Array) -> Array:
    return jnp.sum(weights * values) / jnp.sum(weights)


def sample_size(weights: Array) -> Array:
    """How many rows the weights stand for: their sum, unless they were scaled down below the row count."""
    return jnp.maximum(weights.sum(), (weights > 0).sum())


def as_counts(weights: Array) -> Array:
    """The weights, scaled to sum to `sample_size`."""
    return weights * (sample_size(weights) / weights.sum())


def bin_index(probabilities: Array, num_bins: int) -> Array:
    """Equal-width bins (lo, hi], with 0 in the first."""
    position = jnp.ceil((probabilities - rounding(probabilities.dtype)) * num_bins) - 1
    return position.astype(jnp.int32).clip(0, num_bins - 1)


def bin_sums(values: Array, bins: Array, num_bins: int) -> Array:
    """Sum [N] values into bins, block by block: one long float32 scatter-add drifts by over 1%."""
    count = len(bins)
    num_blocks = min(-(-count // _BLOCK), max(count // (8 * num_bins), 16))
    slots = jnp.arange(count) // -(-count // num_blocks) * num_bins + bins
    return jnp.zeros(num_blocks * num_bins, values.dtype).at[slots].add(values).reshape(num_blocks, -1).sum(axis=0)


def ratio(numerator: Array, denominator: Array, empty: float = jnp.nan) -> Array:
    """A quotient that is `empty`, with a clean gradient, where the denominator is 0."""
    return jnp.where(denominator == 0, empty, numerator / jnp.where(denominator == 0, 1, denominator))
