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

_STRENGTHS = (1 / 3, 2 / 3, 1)  # of an equal weight. A free weight for each view would overfit.
_WORTHWHILE = 1e-3  # of the NLL


def pooled(logits: ArrayLike, view_weights: Sequence[float], pool: Pool) -> Array:
    """[V, K, N, C] to [N, C]: each member's weighted mean of logits over the views, then the members' pool."""
    members = on_logits(weighted_logit_mean, logits, np.array(view_weights, np.float32), members=True)
    return _only_member(members) if len(members) == 1 else pool(members)


_only_member = jax.jit(lambda members: jnp.squeeze(members, 0))


def choose_view_weights(logits: ArrayLike, labels: np.ndarray, codes: np.ndarray, pool: Pool, fit: Fit) -> np.ndarray:
    """Views that do harm get 0. The others share the weight that gives `fit` the lowest validation NLL."""
    one_view = np.eye(len(logits))

    def losses(view_weights: np.ndarray, fit: Fit = fit_temperature) -> np.ndarray:
        log_probs = pooled(logits, view_weights.tolist(), pool)
        with warnings.catch_warnings(action="ignore", category=CalibrationWarning):
            calibrated = np.asarray(fit(log_probs, labels)(log_probs))
        return np.minimum(-calibrated[np.arange(len(labels)), labels], 100)

    def standard_errors_worse(view_weights: np.ndarray, than: np.ndarray) -> float:
        harm = losses(view_weights) - than
        return harm.sum() / (np.sqrt(np.sum(np.bincount(codes, harm - harm.mean()) ** 2)) + 1e-6)

    if len(logits) == 1:
        return one_view[0]
    plain = losses(one_view[0])
    # A view does harm if it makes the original worse, or if alone it is far worse, as a mirrored digit is.
    kept = [
        view
        for view in one_view[1:]
        if standard_errors_worse((one_view[0] + view) / 2, plain) < 0.5 and standard_errors_worse(view, 1.5 * plain) < 0
    ]
    best, lowest = one_view[0], (1 - _WORTHWHILE) * losses(one_view[0], fit).mean()
    for strength in _STRENGTHS if kept else ():
        each = strength / (len(kept) + 1)
        view_weights = (1 - each * len(kept)) * one_view[0] + each * np.sum(kept, axis=0)
        if (loss := losses(view_weights, fit).mean()) < lowest:
            best, lowest = view_weights, loss
    return best
