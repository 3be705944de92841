"""From the logits of views and members to one prediction a case, and how much each view should count."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from calib_jax._core.checks import CalibrationWarning
from calib_jax._core.guard import on_logits
from calib_jax._core.types import Array, ArrayLike
from calib_jax._core.weights import standard_error, weights_as_evidence
from calib_jax.base import Pool
from calib_jax.calibrators import fit_temperature
from calib_jax.ensembles import _pools
from calib_jax.predictions._job.cases import Cases

_STRENGTHS = (1, 2 / 3, 1 / 3)  # of an equal weight. A free weight for each view would overfit.
_WORTHWHILE = 1e-3  # of the NLL


def blended(logits: ArrayLike, view_weights: Sequence[float]) -> Array:
    """[V, K, N, C] to [K, N, C]: each member's weighted mean of logits over the views."""
    return on_logits(_pools.weighted_logit_mean, logits, np.array(view_weights, np.float32), members=True)


def pooled(members: Any, pool: Pool) -> Array:
    """[K, N, C] to [N, C]."""
    return _pools.pooled(pool, members) if len(members) > 1 else first(members)


def first(stack: Any) -> Any:
    return stack[0] if isinstance(stack, np.ndarray) else _first(stack)


_first = jax.jit(lambda stack: stack[0])  # eager indexing would send its index to the device


def choose_view_weights(cases: Cases, pool: Pool) -> np.ndarray:
    """Views that do harm get 0. The others share a weight that is chosen by the NLL after temperature scaling.

    A more flexible calibrator would be a noisier judge, because its NLL on its own rows jumps as it adapts to them.
    """
    logits, labels, weights = cases.logits, cases.labels, weights_as_evidence(cases.weights)
    one_view = np.eye(len(logits))

    def losses(view_weights: np.ndarray) -> np.ndarray:
        log_probs = pooled(blended(logits, view_weights.tolist()), pool)
        with warnings.catch_warnings(action="ignore", category=CalibrationWarning):
            calibrated = np.asarray(fit_temperature(log_probs, labels, weights=weights)(log_probs))
        return np.minimum(-calibrated[np.arange(len(labels)), labels], 100)

    def mean(values: np.ndarray) -> float:
        return float(np.average(values, weights=weights))

    def standard_errors(harm: np.ndarray) -> float:
        return mean(harm) / (standard_error(harm, cases.codes, weights) + 1e-9)

    if len(logits) == 1:
        return one_view[0]
    plain = losses(one_view[0])
    # A view does harm if it makes the original worse, or if alone it is far worse, as a mirrored digit is.
    kept = [
        view
        for view in one_view[1:]
        if standard_errors(losses((one_view[0] + view) / 2) - plain) < 0.5 and mean(losses(view)) < 1.5 * mean(plain)
    ]
    if not kept:
        return one_view[0]
    shares = np.array(_STRENGTHS) / (len(kept) + 1)
    choices = [(1 - share * len(kept)) * one_view[0] + share * np.sum(kept, axis=0) for share in shares]
    results = [losses(choice) for choice in choices]
    best = min(results, key=mean)
    # Sound views deserve an equal weight, so a smaller one must be better by a standard error.
    for choice, result in zip(choices, results, strict=True):
        if mean(result) < (1 - _WORTHWHILE) * mean(plain) and standard_errors(result - best) < 1:
            return choice
    return one_view[0]
