"""Calibrating findings that share their evidence. docs/labels.md has the model."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import all_within, is_concrete, warn
from calib_jax._core.frozen import register, static
from calib_jax._core.guard import spoilt_unless
from calib_jax._core.numerics import HUGE, along_last, finite, log_or_minus_infinity
from calib_jax._core.sharding import varying_like
from calib_jax._core.status import Status, status_if, unsound_part, warn_about
from calib_jax._core.types import Array, ArrayLike
from calib_jax._core.weights import evidence, warn_unless_counts
from calib_jax._core.words import isolated, numbered
from calib_jax.multilabel._guard import Entries, as_odds, checked_entries, on_entries, on_odds
from calib_jax.multilabel._posterior import posterior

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
    return fit_named(logits, labels, weights, ())


def fit_named(logits: ArrayLike, labels: ArrayLike, weights: ArrayLike | None, names: Sequence[str]) -> SharedScaling:
    entries = checked_entries(logits, labels, weights, masks=False)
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
