"""From the logits of views and members to one prediction an image, and how much each view should count."""

import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import CalibrationWarning
from calib_jax._core.guard import on_logits
from calib_jax._core.types import Array, ArrayLike
from calib_jax.base import Fit, Pool
from calib_jax.calibrators import fit_temperature
from calib_jax.ensembles._pools import weighted_logit_mean

_STRENGTHS = (1, 2 / 3, 1 / 3)  # of an equal weight. A free weight for each view would overfit.
_WORTHWHILE = 1e-3  # of the NLL


def pooled(logits: ArrayLike, view_weights: Sequence[float], pool: Pool) -> Array:
    """[V, K, N, C] to [N, C]: each member's weighted mean of logits over the views, then the members' pool."""
    members = on_logits(weighted_logit_mean, logits, np.array(view_weights, np.float32), members=True)
    return _only_member(members) if len(members) == 1 else pool(members)


_only_member = jax.jit(lambda members: jnp.squeeze(members, 0))


def choose_view_weights(logits: ArrayLike, labels: np.ndarray, codes: np.ndarray, pool: Pool, fit: Fit) -> np.ndarray:
    """Views that do harm get 0. The others share a weight that is chosen by the validation NLL of `fit`."""
    one_view = np.eye(len(logits))

    def losses(view_weights: np.ndarray, fit: Fit = fit_temperature) -> np.ndarray:
        log_probs = pooled(logits, view_weights.tolist(), pool)
        with warnings.catch_warnings(action="ignore", category=CalibrationWarning):
            calibrated = np.asarray(fit(log_probs, labels, weights=np.ones(len(labels), np.float32))(log_probs))
        return np.minimum(-calibrated[np.arange(len(labels)), labels], 100)

    def standard_errors(harm: np.ndarray) -> float:
        return harm.sum() / (np.sqrt(np.sum(np.bincount(codes, harm - harm.mean()) ** 2)) + 1e-6)

    if len(logits) == 1:
        return one_view[0]
    plain = losses(one_view[0])
    # A view does harm if it makes the original worse, or if alone it is far worse, as a mirrored digit is.
    kept = [
        view
        for view in one_view[1:]
        if standard_errors(losses((one_view[0] + view) / 2) - plain) < 0.5 and losses(view).mean() < 1.5 * plain.mean()
    ]
    if not kept:
        return one_view[0]
    shares = np.array(_STRENGTHS) / (len(kept) + 1)
    choices = [(1 - share * len(kept)) * one_view[0] + share * np.sum(kept, axis=0) for share in shares]
    results, without = [losses(choice, fit) for choice in choices], losses(one_view[0], fit).mean()
    best = min(results, key=np.mean)
    # Sound views deserve an equal weight, so a smaller one must be better by a standard error.
    for choice, result in zip(choices, results, strict=True):
        if result.mean() < (1 - _WORTHWHILE) * without and standard_errors(result - best) < 1:
            return choice
    return one_view[0]
