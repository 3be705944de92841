"""Lines for all findings, drawn around a shared one: their mode, and their evidence by Laplace's method.

Finding l gets the log-odds (1 + a_l) z + b_l. The pair (a_l, b_l) is normal around a shared pair, which is normal
around 0. Only that pair links the findings, so a Newton step takes one 2 x 2 system for each finding, and one more.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.loops import iterate
from calib_jax._core.sharding import varying_like
from calib_jax._core.types import Array
from calib_jax.multilabel._guard import Entries

_SHARED_SPREAD = np.array([0.5, 2.0])  # of the shared pair
_MAX_STEPS = 300  # halvings included


class Posterior(NamedTuple):
    changes: Array  # [2, L]: a and b
    log_evidence: Array  # relative to that of leaving the log-odds as they are
    converged: Array


class _Point(NamedTuple):
    changes: Array  # [2, L]
    shared: Array  # [2, 1]


class _Local(NamedTuple):
    """The negative log-posterior near a point."""

    losses: Array  # [L], which sum to it. Their differences keep more digits than those of the sum.
    newton_step: _Point
    gain: Array  # the fall in the loss that the step predicts
    log_volume: Array  # of the posterior, relative to the prior's


class _Search(NamedTuple):
    point: _Point
    local: _Local
    length: Array
    steps: Array


class _Symmetric(NamedTuple):
    """Matrices [[aa, ab], [ab, bb]], one for each column of the vectors [2, L] that they act on."""

    aa: Array
    ab: Array
    bb: Array

    def determinant_with(self, diagonal: Array) -> Array:
        """The determinant of this matrix plus a diagonal one. Its own is never negative, except by rounding."""
        own = jnp.maximum(self.aa * self.bb - self.ab**2, 0)
        return own + diagonal[0] * self.bb + diagonal[1] * self.aa + diagonal[0] * diagonal[1]

    def solve_with(self, diagonal: Array, x: Array) -> Array:
        first, second = (self.bb + diagonal[1]) * x[0] - self.ab * x[1], (self.aa + diagonal[0]) * x[1] - self.ab * x[0]
        return jnp.stack([first, second]) / self.determinant_with(diagonal)[None]

    def in_series_with(self, diagonal: Array) -> "_Symmetric":
        """(self^-1 + diagonal^-1)^-1: what a finding's labels say about the shared pair."""
        own, both = jnp.maximum(self.aa * self.bb - self.ab**2, 0), diagonal[0] * diagonal[1]
        parts = diagonal[0] * own + both * self.aa, both * self.ab, diagonal[1] * own + both * self.bb
        return _Symmetric(*(part / self.determinant_with(diagonal) for part in parts))


def posterior(entries: Entries, spread: Array) -> Posterior:
    """`spread` [2] has the standard deviations of a and b around the shared pair. The weights count as rows."""
    precision = spread[:, None] ** -2
    last = _search(*jax.lax.stop_gradient((entries, precision)))
    converged = last.steps < _MAX_STEPS
    # One more Newton step from the mode hardly moves it, but gives it its derivative in the data.
    mode = _moved(last.point, _local(last.point, entries, precision).newton_step, converged.astype(spread.dtype))
    local = _local(mode, entries, precision)
    gains = _label_losses(entries.odds, entries) - local.losses
    return Posterior(mode.changes, gains.sum() + local.log_volume, converged)


def _moved(point: _Point, step: _Point, length: Array) -> _Point:
    return _Point(point.changes + length * step.changes, point.shared + length * step.shared)


def _label_losses(odds: Array, entries: Entries) -> Array:
    losses = entries.labels * jax.nn.softplus(-odds) + (1 - entries.labels) * jax.nn.softplus(odds)
    return jnp.sum(entries.weights * losses, axis=0)


def _local(point: _Point, entries: Entries, precision: Array) -> _Local:
    """Take the loss, its slope and its curvature at `point`, and from those the Newton step."""
    z, labels, weights = entries
    shared_precision = jnp.asarray(_SHARED_SPREAD[:, None] ** -2, z.dtype)
    odds = (1 + point.changes[:1]) * z + point.changes[1:]
    yes, no = jax.nn.sigmoid(odds), jax.nn.sigmoid(-odds)
    errors, variances = weights * ((1 - labels) * yes - labels * no), weights * yes * no
    fisher = _Symmetric(*(jnp.sum(variances * x, axis=0) for x in (z * z, z, 1)))

    offsets = point.changes - point.shared
    of_labels = jnp.stack([jnp.sum(errors * z, axis=0), errors.sum(axis=0)])
    slope = of_labels + precision * offsets
    shared_slope = shared_precision * point.shared - jnp.sum(precision * offsets, axis=1, keepdims=True)

    # The findings are eliminated, which leaves a system for the shared pair: its Schur complement.
    pooled = _Symmetric(*(x.sum(keepdims=True) for x in fisher.in_series_with(precision)))
    passed_on = jnp.sum(precision * fisher.solve_with(precision, slope), axis=1, keepdims=True)
    shared_step = -pooled.solve_with(shared_precision, shared_slope + passed_on)
    step = fisher.solve_with(precision, precision * shared_step - slope)

    priors = jnp.sum(precision * offsets**2, axis=0) + jnp.sum(shared_precision * point.shared**2) / z.shape[1]
    narrowing = jnp.log(fisher.determinant_with(precision) / precision.prod()).sum()
    narrowing += jnp.log(pooled.determinant_with(shared_precision) / shared_precision.prod()).sum()
    return _Local(
        losses=_label_losses(odds, entries) + priors / 2,
        newton_step=_Point(step, shared_step),
        gain=-(jnp.sum(step * slope) + jnp.sum(shared_step * shared_slope)) / 2,
        log_volume=-narrowing / 2,
    )


def _search(entries: Entries, precision: Array) -> _Search:
    """Find the mode by Newton steps, each halved until it gains a quarter of what it predicts."""
    dtype, findings = entries.odds.dtype, entries.odds.shape[1]
    eps = jnp.finfo(dtype).eps

    def step(state: _Search) -> _Search:
        point = _moved(state.point, state.local.newton_step, state.length)
        local = _local(point, entries, precision)
        accepted = _Search(point, local, jnp.minimum(4 * state.length, 1), state.steps + 1)
        halved = state._replace(length=state.length / 2, steps=state.steps + 1)
        fall = jnp.sum(state.local.losses * (1 + 16 * eps) - local.losses)
        is_lower = fall >= state.length * state.local.gain / 4
        return jax.tree.map(lambda new, old: jnp.where(is_lower, new, old), accepted, halved)

    def is_done(state: _Search) -> Array:
        enough = eps**0.8 + eps * state.local.losses.sum()
        return (state.steps >= _MAX_STEPS) | ((state.steps > 0) & ~(state.local.gain > enough))

    zeros, zero = _Point(jnp.zeros((2, findings), dtype), jnp.zeros((2, 1), dtype)), jnp.zeros((), dtype)
    # Large log-odds start scaled down, because a saturated sigmoid has no curvature to steer by.
    size = jnp.sum(entries.weights * jnp.abs(entries.odds)) / entries.weights.sum()
    shrunk = jnp.stack([jnp.minimum(4 / size, 1) - 1, zero])[:, None]
    start = _Point(zeros.changes + shrunk, shrunk)
    first = _Search(start, _Local(jnp.full(findings, jnp.inf, dtype), zeros, zero, zero), zero + 1, jnp.array(0))
    return iterate(step, varying_like(first, entries), until=is_done)
