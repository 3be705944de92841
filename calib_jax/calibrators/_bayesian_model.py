"""One small calibrator of the Bayesian average: its features, its likelihood and its Fisher information.

Arrays have their rows last, [C, N], which is several times faster than [N, C] when there are few classes.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from calib_jax._core.checks import is_soft
from calib_jax._core.numerics import HUGE, materialised
from calib_jax._core.sharding import varying_like
from calib_jax._core.types import Array

KNOTS = (0, 0.5, 1, 2, 4, 8, 16, 32)  # of the surprise, -log p
NUM_SLOPES = len(KNOTS)  # one between each two knots, and the tail's
_TAIL = 4.0  # how much more surprising than anything seen a probability of 0 is, before its slope is learnt
_BLOCK_ENTRIES = {"cpu": 2**15}  # fits the cache

product = functools.partial(jnp.einsum, precision="highest")


class Coefficients(NamedTuple):
    """The new logits are class_terms @ covariates - slopes @ pieces."""

    slopes: Array  # [NUM_SLOPES]
    class_terms: Array  # [C, D]


class Rows(NamedTuple):
    surprise: Array  # [C, N]
    covariates: Array  # [D, N]
    labels: Array  # [1, N], or soft labels [C, N]
    counts: Array  # [1, N]


class Expansion(NamedTuple):
    """The negative log-likelihood, and its gradient and Fisher information in the flattened coefficients."""

    loss: Array
    gradient: Array
    fisher: Array


def surprise_of(logits: Array, scale: Array) -> Array:
    """-log softmax(logits / scale) for logits [C, N], finite also where a logit is -inf."""
    gaps = jnp.maximum(logits - jax.lax.stop_gradient(logits).max(axis=0)[None], -(HUGE**0.5))
    return -jax.nn.log_softmax(gaps / scale, axis=0)


def deepest_surprise(surprise: Array, counts: Array) -> Array:
    """The largest that was seen, short of those that stand for a probability of 0."""
    ordinary = jnp.where((surprise < KNOTS[-1]) & (counts[None] > 0), surprise, 0).ravel()
    return ordinary[ordinary.argmax()]


def pieces(surprise: Array, deepest: Array) -> list[Array]:
    """Increasing functions of the surprise. Up to `deepest` they sum to it, and beyond it the last levels off."""
    seen, beyond = jnp.minimum(surprise, deepest), jnp.maximum(surprise - deepest, 0)
    ramps = [(seen - low).clip(0, high - low) for low, high in itertools.pairwise(KNOTS)]
    return [*ramps, _TAIL - _TAIL**2 / (_TAIL + beyond)]


def new_logits(coefficients: Coefficients, surprise: Array, deepest: Array, covariates: Array) -> Array:
    curve = sum(coefficients.slopes[j] * piece for j, piece in enumerate(pieces(surprise, deepest)))
    return product("cd,dn->cn", coefficients.class_terms, covariates) - curve


def loss(coefficients: Coefficients, rows: Rows, deepest: Array) -> Array:
    return _summed_in_blocks(lambda block: _fitted(coefficients, block, deepest)[0], rows)


def expansion(coefficients: Coefficients, rows: Rows, deepest: Array) -> Expansion:
    def of_block(block: Rows) -> Expansion:
        value, probs, hits = _fitted(coefficients, block, deepest)
        mass, x = block.counts * probs, block.covariates
        # Piece by piece, which is twice as fast as one sum over their stack.
        each = pieces(block.surprise, deepest)
        means = materialised(jnp.stack([jnp.sum(probs * piece, axis=0) for piece in each]))
        centred = jnp.stack([mean[None] - piece for mean, piece in zip(means, each, strict=True)])
        errors, weighted = mass - block.counts * hits, mass[None] * centred
        if is_soft(block.labels):
            observed = jnp.stack([jnp.sum(hits * piece, axis=0) for piece in each])
        else:
            observed = jnp.stack(pieces(jnp.take_along_axis(block.surprise, block.labels, 0, mode="clip")[0], deepest))
        gradient = [product("jn,n->j", observed - means, block.counts[0]), product("cn,dn->cd", errors, x).ravel()]
        slopes = product("jcn,kcn->jk", weighted, centred)
        if not len(x):
            return Expansion(value, gradient[0], slopes)
        mixed = product("jcn,dn->jcd", weighted, x).reshape(NUM_SLOPES, -1)
        return Expansion(
            value, jnp.concatenate(gradient), jnp.block([[slopes, mixed], [mixed.T, _class_fisher(probs, block)]])
        )

    return _summed_in_blocks(of_block, rows)


def _fitted(coefficients: Coefficients, rows: Rows, deepest: Array) -> tuple[Array, Array, Array]:
    log_probs = jax.nn.log_softmax(new_logits(coefficients, rows.surprise, deepest, rows.covariates), axis=0)
    if is_soft(rows.labels):
        return -jnp.sum(rows.labels * rows.counts * log_probs), jnp.exp(log_probs), rows.labels
    hits = jnp.arange(len(log_probs))[:, None] == rows.labels
    return -jnp.sum(jnp.where(hits, rows.counts * log_probs, 0)), jnp.exp(log_probs), hits


def _class_fisher(probs: Array, rows: Rows) -> Array:
    """The sum over rows of (diag p - p p^T) (x) x x^T.

    A class's own block is minus the sum of the others, which avoids the rounding of p - p^2 near p = 1.
    """
    (classes, _), width = probs.shape, len(rows.covariates)
    spread = (probs[:, None] * rows.covariates[None]).reshape(classes * width, -1)
    own = jnp.eye(classes, dtype=bool)[:, None, :, None]
    others = jnp.where(own, 0, product("an,bn->ab", rows.counts * spread, spread).reshape((classes, width) * 2))
    return jnp.where(own, others.sum(axis=2, keepdims=True), -others).reshape(classes * width, -1)


def _summed_in_blocks(function: Callable[[Rows], Any], rows: Rows) -> Any:
    """Intermediates are ten times the size of the logits, so they are made for a block of rows at a time."""
    classes, count = rows.surprise.shape
    blocks = -(-count // max(_BLOCK_ENTRIES.get(jax.default_backend(), 2**24) // classes, 256))
    if blocks == 1:
        return function(rows)
    size = -(-count // blocks)

    def add_block(total: Any, index: Array) -> tuple[Any, None]:
        start = jnp.minimum(index * size, count - size)  # the last block overlaps the one before
        block = Rows(*(jax.lax.dynamic_slice_in_dim(x, start, size, axis=1) for x in rows))
        counts = jnp.where((start + jnp.arange(size) >= index * size)[None], block.counts, 0)
        return jax.tree.map(jnp.add, total, function(block._replace(counts=counts))), None

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, rows))
    return jax.lax.scan(add_block, varying_like(zeros, rows), jnp.arange(blocks))[0]
