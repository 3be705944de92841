"""Calibrating findings that share their evidence, by Laplace's method. docs/labels.md has the model.

Finding l gets the log-odds (1 + a_l) z + b_l. The pair (a_l, b_l) is normal around a shared pair, which is normal
around 0. Only that pair links the findings, so a Newton step takes one 2 x 2 system for each finding, and one more.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import all_within, is_concrete, warn
from calib_jax._core.frozen import frozen, register, static
from calib_jax._core.guard import spoilt_unless
from calib_jax._core.numerics import HUGE, along_last, finite, log_or_minus_infinity
from calib_jax._core.sharding import iterate, varying_like
from calib_jax._core.status import Status, status_if, unsound_part, warn_about
from calib_jax._core.types import Array, ArrayLike
from calib_jax._core.weights import evidence, warn_unless_counts
from calib_jax._core.words import isolated, numbered
from calib_jax.base import Calibrator
from calib_jax.multilabel._guard import Entries, as_odds, checked_entries, on_entries, on_odds, refuse_probabilities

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


# How far a finding's slope and intercept lie from the shared ones: from nearly one line for all, to one for each.
_SPREADS = np.array([[0.03, 0.05], [0.1, 0.3], [0.1, 1.0], [0.3, 2.0]])
_LEAST_REACH, _CERTAIN = 20.0, 1e4  # log-odds; from the second on they stand for a probability of 0 or 1
_MOST_NAMED = 10


@register("multilabel_scaling")
class SharedScaling:
    """What `fit` returns. Call it on log-odds [..., L] to get calibrated log-odds, whose sigmoid is the risk.

    That risk is the weighted mean of sigmoid(slope z + intercept) over five members. The first changes nothing, and the
    others let the findings differ more and more.

    Attributes:
        weights: [5], each member's share of the evidence.
        slopes: [5, L].
        intercepts: [5, L].
        reach: log-odds are clipped to this, so that no risk is 0 or 1. It is 20, or the largest that the fit saw.
        positives: [L], the weight of each finding's positive labels. Likewise `negatives`.
        status: how the fit ended, as a `Status`.
    """

    weights: Array
    slopes: Array
    intercepts: Array
    reach: Array
    positives: Array
    negatives: Array
    status: Array
    num_findings: int = static()

    def __call__(self, logits: ArrayLike) -> Array:
        logits = as_odds(logits, 1)
        if logits.shape[-1] != self.num_findings:
            raise ValueError(
                f"logits must have the {self.num_findings} findings that this was fitted on, got shape {logits.shape}."
            )
        if np.ndim(self.status):
            raise ValueError("This holds a batch of fits. Apply them with jax.vmap(lambda fit: fit(logits))(fits).")
        if is_concrete(self) and int(self.status) != Status.INVALID and unsound_part(self):
            raise ValueError("This SharedScaling holds impossible values, which no fit gives. Fit it again.")
        return on_odds(_apply, logits, self)

    def _is_sound(self) -> bool:
        shape = (*np.shape(self.weights), self.num_findings)
        return (
            all(np.shape(x) == shape and all_within(x, -HUGE, HUGE) for x in (self.slopes, self.intercepts))
            and all_within(self.weights, 0, 1.001)
            and all_within(np.sum(np.asarray(self.weights), axis=-1), 0.999, 1.001)
            and all_within(self.reach, _LEAST_REACH, _CERTAIN)
        )


@frozen
class OneFinding(Calibrator):
    """One finding's part of a shared fit, as a calibrator of the two classes absent and present."""

    scaling: SharedScaling

    @classmethod
    def of(cls, shared: SharedScaling, finding: int) -> "OneFinding":
        by_finding = ("slopes", "intercepts", "positives", "negatives")
        own: dict[str, Any] = {name: np.asarray(vars(shared)[name])[..., finding, None] for name in by_finding}
        return cls(dataclasses.replace(shared, num_findings=1, **own))

    def apply(self, logits: Array) -> Array:
        odds = _apply(jnp.diff(logits), self.scaling)
        return jax.nn.log_sigmoid(jnp.concatenate([-odds, odds], axis=-1))


def fit(logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> SharedScaling:
    """A calibrator for several findings a case, in which the findings share their evidence.

    Finding l gets the log-odds (1 + a_l) z + b_l, where (a_l, b_l) lies near a pair that all findings share. How near
    is left to the labels: fits with four spreads, and no change at all, are averaged by their evidence. So a rare
    finding borrows from the others, and many labels give each finding its own line. There is nothing to tune.

    A finding whose labels are all alike gets a map near the shared one, and outside `jit` a warning.

    Args:
        logits: log-odds [N, L], one for each of L findings. N may be any leading shape. Infinite ones are allowed.
        labels: [N, L] of 0 and 1. A fraction, such as the share of raters who saw the finding, counts as one case.
        weights: [N] or [N, L]. They count as rows. Give a missing label the weight 0: its value is then never read.

    Returns:
        A `SharedScaling`, which turns log-odds [..., L] into calibrated log-odds.

    Examples:
        >>> logits = np.array([[2.0, -1.0], [-2.0, 1.0]] * 100)
        >>> labels = [[1, 0], [0, 1], [1, 0], [0, 0], [0, 0], [0, 1], [0, 0], [0, 0]] * 25
        >>> risks = jax.nn.sigmoid(cj.multilabel.fit(logits, labels)(logits))
        >>> print(f"{risks[0, 0]:.1f}")  # the raw risk is 0.88, but half of such cases have the finding
        0.5

    References:
        Gelman and Hill, Data analysis using regression and multilevel/hierarchical models, 2007. MacKay, Bayesian
        interpolation, 1992.
    """
    entries = checked_entries(logits, labels, weights, masks=False)
    refuse_probabilities(entries.odds, entries.weights)
    return fit_named(entries, ())


def fit_named(entries: Entries, names: Sequence[str]) -> SharedScaling:
    fitted = on_entries(_fit, entries)
    warn_unless_counts(entries.weights)
    warn_about(fitted)
    if is_concrete(fitted):
        _warn_of_one_sided_findings(jax.device_get(fitted), names or numbered(fitted.num_findings))
    return fitted


def findings_called(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return f"finding{'s' * (len(names) > 1)} {', '.join(map(isolated, names[:_MOST_NAMED]))}{more}"


def _warn_of_one_sided_findings(fitted: SharedScaling, names: Sequence[str]) -> None:
    for side, counts in (("positive", fitted.positives), ("negative", fitted.negatives)):
        lacking = [names[finding] for finding in np.flatnonzero(counts == 0).tolist()]
        if lacking:
            warn(
                f"There is no {side} case of {findings_called(lacking)}. Such a finding's map leans on the others, and "
                "these cases cannot check it. Label more cases."
            )


def _fit(entries: Entries) -> SharedScaling:
    odds, labels, weights = entries
    sizes = jnp.abs(odds).ravel()
    sizes = jnp.where(sizes < _CERTAIN, sizes, 0)
    reach = jnp.maximum(sizes[sizes.argmax()], _LEAST_REACH)
    counted = Entries(odds.clip(-reach, reach), labels, weights * (evidence(weights) / weights.sum()))
    spreads = varying_like(jnp.asarray(_SPREADS, odds.dtype), entries)
    found = jax.lax.map(functools.partial(posterior, counted), spreads)
    changes = jnp.pad(found.changes, ((1, 0), (0, 0), (0, 0)))  # the first member changes nothing
    return SharedScaling(
        weights=jax.nn.softmax(jnp.pad(found.log_evidence, (1, 0))),
        slopes=1 + changes[:, 0],
        intercepts=changes[:, 1],
        reach=reach,
        positives=jnp.sum(weights * labels, axis=0),
        negatives=jnp.sum(weights * (1 - labels), axis=0),
        status=status_if(~found.converged.all() | jnp.isnan(found.log_evidence).any(), Status.NOT_CONVERGED),
        num_findings=odds.shape[1],
    )


def _apply(odds: Array, fitted: SharedScaling) -> Array:
    z, log_weights = odds.clip(-fitted.reach, fitted.reach), finite(log_or_minus_infinity(fitted.weights))
    lines = zip(fitted.slopes, fitted.intercepts, strict=True)
    members = [along_last(slope, z.ndim) * z + along_last(intercept, z.ndim) for slope, intercept in lines]

    def log_mean(sign: int) -> Array:
        terms = (weight + jax.nn.log_sigmoid(sign * x) for weight, x in zip(log_weights, members, strict=True))
        return functools.reduce(jnp.logaddexp, terms)

    return spoilt_unless(fitted.status != Status.INVALID.value, (log_mean(1) - log_mean(-1)).astype(odds.dtype))
