"""One member of the Bayesian average: its new logits, its likelihood and its Fisher information.

A member turns the surprise of each class, s = -log p, into a new logit:

    new logit = class_terms @ covariates - sum over j of slopes[j] * piece_j(s)

Each piece is a ramp, clip(s, start, end) - start, and starts where the one before it ends. So the sum is an increasing
curve that is linear between the knots.

Arrays have their rows last, [C, N], which is several times faster than [N, C] when there are few classes.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.backend import by_backend, items_at_once, map_items, sharing_traces
from calib_jax._core.checks import is_soft
from calib_jax._core.numerics import HUGE, materialised, sum_of_products
from calib_jax._core.sharding import varying_like
from calib_jax._core.types import Array

Sums = TypeVar("Sums")

KNOTS = (0, 0.5, 1, 2, 4, 8, 16, 32)  # of the surprise
NUM_SLOPES = len(KNOTS)  # one between each two knots, and the tail's
_TAIL = 4.0  # how much more surprising than anything seen a probability of 0 is, before its slope is learnt
_CACHED_SCORES, _FEWEST_BLOCK_ROWS = 2**15, 256  # of a block of rows on a CPU
ARRAYS_A_PASS = 3  # about how many arrays of the logits' size one pass over them holds

product = functools.partial(jnp.einsum, precision="highest")


class Coefficients(NamedTuple):
    slopes: Array  # [NUM_SLOPES]
    class_terms: Array  # [C, D]


class Rows(NamedTuple):
    surprise: Array  # [C, N], from `levelled`
    covariates: Array  # [D, N]
    labels: Array  # [1, N], or soft labels [C, N]
    counts: Array  # [1, N]


class Expansion(NamedTuple):
    """The negative log-likelihood, and its gradient and Fisher information in the flattened coefficients."""

    loss: Array
    gradient: Array
    fisher: Array


class _Sums(NamedTuple):
    """The parts of an `Expansion` that are sums over rows."""

    loss: Array
    slope_gradient: Array  # [NUM_SLOPES]
    class_gradient: Array  # [C, D]
    slope_fisher: Array  # [NUM_SLOPES, NUM_SLOPES]
    mixed_fisher: Array  # [NUM_SLOPES, C * D]
    class_products: Array  # [C * D, C * D]


def surprise_of(logits: Array, scale: Array) -> Array:
    """-log softmax(logits / scale) for logits [C, N], finite also where a logit is -inf."""
    gaps = jnp.maximum(logits - jax.lax.stop_gradient(logits).max(axis=0)[None], -(HUGE**0.5))
    return -jax.nn.log_softmax(gaps / scale, axis=0)


def deepest_surprise(surprise: Array, counts: Array) -> Array:
    """The largest surprise in the rows that count, short of those that stand for a probability of 0."""
    is_ordinary = (surprise < KNOTS[-1]) & (counts[None] > 0)
    # The derivative of a maximum finds its entry by equality, so both must see the same bits.
    return materialised(jnp.where(is_ordinary, surprise, 0)).max()


def levelled(surprise: Array, deepest: Array) -> Array:
    """The surprise itself up to `deepest`. Beyond that it levels off, and never exceeds `deepest + _TAIL`."""
    beyond = jnp.maximum(surprise - deepest, 0)
    return jnp.minimum(surprise, deepest) + (_TAIL - _TAIL**2 / (_TAIL + beyond))


def new_logits(coefficients: Coefficients, surprise: Array, deepest: Array, covariates: Array) -> Array:
    """[C, N], for a `levelled` surprise [C, N] and covariates [D, N]."""
    starts, ends = _piece_bounds(deepest)
    curve = sum(coefficients.slopes[j] * (surprise.clip(starts[j], ends[j]) - starts[j]) for j in range(NUM_SLOPES))
    # Left to fuse this with a softmax, XLA's CPU backend writes each piece to memory and takes twice as long.
    return materialised(product("cd,dn->cn", coefficients.class_terms, covariates) - curve)


def loss(coefficients: Coefficients, rows: Rows, deepest: Array) -> Array:
    """The negative log-likelihood, summed over the rows."""
    return _summed_in_blocks(lambda block: _loss_and_probs(coefficients, block, deepest)[0], rows)


def expansion(coefficients: Coefficients, rows: Rows, deepest: Array) -> Expansion:
    """The loss and its first two derivatives, in the slopes and then the class terms."""
    sums = _summed_in_blocks(lambda block: _sums(coefficients, block, deepest), rows)
    class_fisher = _class_fisher(sums.class_products, *coefficients.class_terms.shape)
    return Expansion(
        loss=sums.loss,
        gradient=jnp.concatenate([sums.slope_gradient, sums.class_gradient.ravel()]),
        fisher=jnp.block([[sums.slope_fisher, sums.mixed_fisher], [sums.mixed_fisher.T, class_fisher]]),
    )


def _piece_bounds(deepest: Array) -> tuple[Array, Array]:
    """Where each piece starts and ends. The last is the tail, and any other that lies beyond `deepest` is empty."""
    starts = jnp.minimum(jnp.asarray(KNOTS, deepest.dtype), deepest)
    return starts, jnp.append(starts[1:], deepest + _TAIL)


def _at_labels(values: Array, labels: Array) -> Array:
    """[N]: each row's entry of `values` [C, N] for its label, or their mean under a soft label."""
    if is_soft(labels):
        return jnp.sum(labels * values, axis=0)
    return jnp.take_along_axis(values, labels, axis=0, mode="clip")[0]


def _loss_and_probs(coefficients: Coefficients, rows: Rows, deepest: Array) -> tuple[Array, Array]:
    logits = new_logits(coefficients, rows.surprise, deepest, rows.covariates)
    log_probs = jax.nn.log_softmax(logits, axis=0)
    return -jnp.sum(rows.counts[0] * _at_labels(log_probs, rows.labels)), jnp.exp(log_probs)


def _sums(coefficients: Coefficients, rows: Rows, deepest: Array) -> _Sums:
    """The new logits are linear in the coefficients, so both derivatives are moments of what those multiply.

    A row's gradient compares the mean under its probabilities with the value at its label. Its Fisher information is
    the covariance under its probabilities.
    """
    total_loss, probs = _loss_and_probs(coefficients, rows, deepest)
    counted_covariates = rows.counts * rows.covariates
    starts, ends = _piece_bounds(deepest)
    # Each piece is measured from its value at the row's mean surprise, so that a confident row's variance is not
    # lost in the rounding of E[x^2] - E[x]^2.
    mean_surprise = jax.lax.stop_gradient(sum_of_products(probs, rows.surprise, axis=0))
    origins = mean_surprise[None].clip(starts[:, None], ends[:, None])

    def moments(piece: tuple[Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        start, end, origin = piece
        values = rows.surprise.clip(start, end) - origin[None]
        weighted = probs * values
        by_class = product("cn,dn->cd", weighted, counted_covariates).ravel()
        return weighted.sum(axis=0), (weighted * values).sum(axis=0), _at_labels(values, rows.labels), by_class

    means, squares, observed, by_class = map_items(moments, (starts, ends, origins), entries=ARRAYS_A_PASS * probs.size)

    # Wherever a later piece has begun, an earlier one is full. So their covariance is what the earlier one lacks on
    # average, times the mean of the later one, and takes no pass over the classes.
    lacking = (ends[:, None] - origins) - means
    reached = (origins - starts[:, None]) + means
    covariances = jnp.triu(product("jn,kn->jk", rows.counts * lacking, reached), k=1)
    variances = jnp.sum(rows.counts * (squares - means**2), axis=1)

    hits = rows.labels if is_soft(rows.labels) else jnp.arange(len(probs))[:, None] == rows.labels
    class_means = (probs[:, None] * rows.covariates[None]).reshape(-1, probs.shape[1])  # [C * D, N]
    return _Sums(
        loss=total_loss,
        slope_gradient=jnp.sum(rows.counts * (observed - means), axis=1),
        class_gradient=product("cn,dn->cd", probs - hits, counted_covariates),
        slope_fisher=covariances + covariances.T + jnp.diag(variances),
        mixed_fisher=product("jn,an->ja", rows.counts * means, class_means) - by_class,
        class_products=product("an,bn->ab", rows.counts * class_means, class_means),
    )


def _class_fisher(class_products: Array, classes: int, width: int) -> Array:
    """The sum over rows of kron(diag(p) - p p^T, x x^T), from that of kron(p p^T, x x^T), where x is the covariates.

    A class's own block is minus the sum of the others, which avoids the rounding of p - p^2 near p = 1.
    """
    is_own = jnp.eye(classes, dtype=bool)[:, None, :, None]
    others = jnp.where(is_own, 0, class_products.reshape(classes, width, classes, width))
    return jnp.where(is_own, others.sum(axis=2, keepdims=True), -others).reshape(class_products.shape)


def _summed_in_blocks(function: Callable[[Rows], Sums], rows: Rows) -> Sums:
    """`function(rows)`, which sums over rows, on blocks that fit a CPU's cache or an accelerator's budget."""
    classes, count = rows.surprise.shape
    on_cpu = max(_CACHED_SCORES // classes, _FEWEST_BLOCK_ROWS)
    if count <= on_cpu:
        return function(rows)
    on_accelerator = items_at_once(count, (ARRAYS_A_PASS * NUM_SLOPES + len(rows.covariates)) * classes)
    function = sharing_traces(function)  # so that each shape is traced once
    return by_backend(
        rows,
        cpu=functools.partial(_sum_of_blocks, function, on_cpu),
        accelerator=functools.partial(_sum_of_blocks, function, on_accelerator),
    )


def _sum_of_blocks(function: Callable[[Rows], Sums], most_rows: int, rows: Rows) -> Sums:
    count = rows.surprise.shape[1]
    if count <= most_rows:
        return function(rows)
    num_blocks = -(-count // most_rows)
    size = -(-count // num_blocks)

    def block(index: Array | int) -> Rows:
        # The last block overlaps the one before, and the rows that they share count in the earlier one alone.
        start = jnp.minimum(index * size, count - size)
        is_new = start + jnp.arange(size) >= index * size
        part = Rows(*(jax.lax.dynamic_slice_in_dim(x, start, size, axis=1) for x in rows))
        return part._replace(counts=jnp.where(is_new[None], part.counts, 0))

    def add_block(total: Sums, index: Array) -> tuple[Sums, None]:
        return jax.tree.map(jnp.add, total, function(block(index))), None

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, block(0)))
    total, _ = jax.lax.scan(add_block, varying_like(zeros, rows), jnp.arange(num_blocks))
    return total


PIVOT = 3  # the piece of the curve whose slope is the overall level
_TAIL_SPREAD = 0.7
# The Fisher matrix has C^4 entries for a matrix and C^2 for biases, which limits the classes of each.
_MOST_MIXED, _MOST_BIASED = 10, 1024


class Prior(NamedTuple):
    """A member's prior weight, and its Gaussian priors. The fields from `level` on are standard deviations."""

    weight: float
    rescaled: bool  # whether it disregards the scale that the logits came in
    mean: float  # of every log-slope
    level: float  # of a change to all log-slopes alike
    tilt: float = 0.1  # of a change that grows with the distance from the pivot
    walk: float = 0.15  # of the step from one piece's log-slope to the next
    bias: float = 0.0  # of each class's bias
    own: float = 0.0  # of the matrix's diagonal
    mixing: float = 0.0  # of the whole matrix, times the square root of the number of classes

    def width(self, classes: int) -> int:
        """How many covariates its class terms multiply: 0 for a curve alone, 1 with biases, C + 1 with a matrix."""
        if self.mixing:
            return classes + 1
        return 1 if self.bias else 0

    def slope_spreads(self) -> np.ndarray:
        """[NUM_SLOPES, P]: what each of P standard normal parameters adds to each log-slope."""
        is_tail = np.arange(NUM_SLOPES) == NUM_SLOPES - 1
        # The tail starts wherever the validation rows end, so it follows the level, as the pivot does.
        from_pivot = np.where(is_tail, 0, np.arange(NUM_SLOPES) - PIVOT)
        # A step of the random walk moves one piece, and all that lie further out on its side of the pivot.
        moved_by_step = [from_pivot <= step if step < 0 else from_pivot >= step for step in from_pivot if step]
        level = np.full(NUM_SLOPES, self.level)
        walk = self.walk * np.stack(moved_by_step, axis=1)
        return np.column_stack([level, self.tilt * from_pivot, walk, _TAIL_SPREAD * is_tail])

    def class_spreads(self, classes: int, width: int) -> np.ndarray:
        """[C, width]: the standard deviation of each class term. It is 0 for the terms that this member lacks."""
        spreads = np.full((classes, width), self.bias)
        if width > 1:
            spreads[:, 1:] = np.sqrt(self.mixing**2 / classes + self.own**2 * np.eye(classes))
        return spreads


PILOT = Prior(weight=1.0, rescaled=True, mean=0.0, level=2.0)

_MILD = Prior(weight=1.0, rescaled=False, mean=-0.25, level=0.4)
_WILD = Prior(weight=0.2, rescaled=True, mean=-0.25, level=1.0, tilt=0.25, walk=0.35)
# These are in the order of their width, which the fit relies on.
_MEMBERS = {
    "calibrated": Prior(weight=2.0, rescaled=False, mean=0.0, level=0.12, tilt=0.0, walk=0.0),
    "typical": _MILD,
    "wild": _WILD,
    "biased": Prior(weight=0.5, rescaled=False, mean=-0.3, level=0.6, bias=0.6),
    "shifted": _WILD._replace(bias=2.0),
    "matrix": _MILD._replace(weight=0.5, bias=0.3, own=0.1, mixing=0.1),
    "wild matrix": _WILD._replace(weight=0.1, bias=1.0, own=0.25, mixing=0.5),
}


def members_for(classes: int, *, curves_only: bool) -> dict[str, Prior]:
    """The members that take part at this number of classes, by name, from the narrowest to the widest."""
    if curves_only or classes > _MOST_BIASED:
        widest = 0
    elif classes > _MOST_MIXED:
        widest = 1
    else:
        widest = classes + 1
    return {name: prior for name, prior in _MEMBERS.items() if prior.width(classes) <= widest}
