"""`_core.numerics` for graphs. Ties, floors and underflow are those of float32, as in the library."""

from collections.abc import Callable
from typing import Any

import numpy as np

from calib_jax._core.numerics import HUGE, rounding
from calib_jax._export.onnx.graph import Tensor, where

ROUNDING = rounding(np.dtype(np.float32))
_HUGE, _TINY = float(np.float32(HUGE)), float(np.finfo(np.float32).tiny)


def finite(x: Tensor) -> Tensor:
    return x.at_least(-_HUGE).at_most(_HUGE)


def is_log_of_zero(x: Tensor) -> Tensor:
    return x < -HUGE / 10


def flushed(x: Tensor) -> Tensor:
    """XLA has no subnormal numbers."""
    return where(abs(x) < _TINY, 0, x)


def ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    return where(denominator.equals(0), 0, numerator / denominator)


def below_top(logits: Tensor) -> Tensor:
    return (logits - logits.max()).rounded()


def logsumexp(x: Tensor, axis: int = -1) -> Tensor:
    top = x.max(axis)
    return top + (x - top).exp().sum(axis).log()


def log_softmax(logits: Tensor) -> Tensor:
    gaps = below_top(logits)
    return (gaps - gaps.exp().sum().log()).rounded()


def softmax(logits: Tensor) -> Tensor:
    odds = below_top(logits).exp()
    return odds / odds.sum()


def tempered(logits: Tensor, temperature: Any) -> Tensor:
    return log_softmax((below_top(logits) / temperature).rounded())


def log1p(x: Tensor) -> Tensor:
    return where(x < 1e-8, x, (1 + x).log())


def log_sigmoid(x: Tensor) -> Tensor:
    return (x.at_most(0) - log1p((-abs(x)).exp())).rounded()


def arcsinh(x: Tensor) -> Tensor:
    return x.op("Sign") * (abs(x) + (x * x + 1).op("Sqrt")).log()


def class_index(logits: Tensor) -> Tensor:
    return logits.graph.node("Range", 0, logits.size(-1).squeeze(0), 1, dtype=np.int64)


def is_top_class(logits: Tensor) -> Tensor:
    """The first of several tied ones."""
    return class_index(logits).equals(logits.op("ArgMax", axis=-1, dtype=np.int64))


def top_log_odds(logits: Tensor) -> Tensor:
    return -logsumexp(where(is_top_class(logits), -np.inf, finite(below_top(logits)))).rounded()


def log_odds(logits: Tensor) -> Tensor:
    gaps, is_top, top = finite(below_top(logits)), is_top_class(logits), top_log_odds(logits)
    others = 1 + ((-top).exp() - gaps.exp()).at_least(0)
    return where(is_top, top, gaps - others.log()).rounded()


def log_odds_of(logits: Tensor, chosen: np.ndarray) -> Tensor:
    """`chosen` has a boolean for each class."""
    gaps = finite(below_top(logits))
    inside, outside = (logsumexp(gaps.take(np.flatnonzero(side), -1)).rounded() for side in (chosen, ~chosen))
    return (inside - outside).rounded()


def tie_width(odds: Tensor) -> Tensor:
    return 2 * ROUNDING * abs(odds).at_least(1)


def keep_top_class(log_probs: Tensor, logits: Tensor) -> Tensor:
    was_top = below_top(logits).equals(0)
    top = where(was_top, log_probs, -np.inf).max().rounded()
    return where(was_top, log_probs, log_probs.at_most(top - ROUNDING * (-top).at_least(1)))


def last_that_passes(passes: Callable[[Tensor], Tensor], first: Tensor, last: Any, longest: int) -> Tensor:
    """A binary search among at most `longest` positions from `first` to `last`. It gives `first` if none passes."""
    position = first
    for step in reversed(range(max((longest - 1).bit_length(), 1))):
        ahead = (position + 2**step).at_most(last)
        position = where(passes(ahead), ahead, position)
    return position


def last_at_or_below(edges: Any, offsets: Any, x: Tensor) -> Tensor:
    """For each column of `x`, a position in its stretch of `edges`, as `solvers.isotonic.last_at_or_below` gives."""
    table, offsets = x.graph.constant(np.ravel(edges)), np.asarray(offsets)
    first, longest = x.graph.constant(offsets[:-1]), int(np.diff(offsets).max())
    return last_that_passes(lambda ahead: table.take(ahead) <= x, first, offsets[1:] - 1, longest)
