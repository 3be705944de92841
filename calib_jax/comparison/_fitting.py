"""Running any kind of fit on many validation sets: JAX's at once, NumPy's and scikit-learn's in turn."""

import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from calib_jax._core.checks import CalibrationWarning, raise_for_values, warn
from calib_jax._core.programs import snapshot
from calib_jax._core.status import Status, status_of

_SCORES_AT_ONCE = 4_000_000


def predictions(name: str, fit: Any, logits: np.ndarray, labels: np.ndarray, draws: np.ndarray) -> Iterator[np.ndarray]:
    """For each row of `draws`, the log-probabilities [N, C] that a fit on those rows gives all rows."""
    unconverged, gave_probabilities = 0, False
    for number, fitted in enumerate(_fits(fit, logits, labels, draws)):
        output = _output(fitted, logits)
        if output.shape != logits.shape[-2:]:
            raise ValueError(f"{name!r} must give log-probabilities {list(logits.shape[-2:])}, got {output.shape}.")
        if (output >= 0).all() and np.allclose(output.sum(axis=1), 1, atol=1e-3):
            output, gave_probabilities = _log(output), True
        try:
            raise_for_values(output)
        except ValueError as error:
            raise ValueError(f"In the output of {name!r}, draw {number} of {draws.shape[1]} rows: {error}") from error
        unconverged += bool(np.any(status_of(fitted) == Status.NOT_CONVERGED.value))
        yield output
    if gave_probabilities:
        warn(f"{name!r} gave probabilities where log-probabilities were expected, so their logarithm was scored.")
    if unconverged:
        warn(f"{name!r} did not converge on {unconverged} of {len(draws)} draws of {draws.shape[1]} rows.")


def _fits(fit: Any, logits: np.ndarray, labels: np.ndarray, draws: np.ndarray) -> Iterator[Any]:
    if hasattr(fit, "fit"):
        from sklearn.base import clone

        return (clone(fit, safe=False).fit(logits[rows], labels[rows]) for rows in draws)
    together = _vmapped(fit, logits, labels, draws)
    return (_quietly(fit, logits[..., rows, :], labels[rows]) for rows in draws) if together is None else together


def _vmapped(fit: Any, logits: np.ndarray, labels: np.ndarray, draws: np.ndarray) -> Iterator[Any] | None:
    if draws.size * logits[..., 0, :].size > _SCORES_AT_ONCE:
        return None
    inputs = np.moveaxis(logits[..., draws, :], -3, 0), labels[draws]
    try:
        fits = jax.device_get(snapshot(jax.vmap(fit), *inputs)(*inputs))
    except Exception:  # code that cannot be traced fails in many ways, and a real fault shows again in turn
        return None
    return (jax.tree.map(lambda x, draw=draw: x[draw], fits) for draw in range(len(draws)))


def _quietly(fit: Any, logits: np.ndarray, labels: np.ndarray) -> Any:
    with warnings.catch_warnings(action="ignore", category=CalibrationWarning):
        return fit(logits, labels)


def _output(fitted: Any, logits: np.ndarray) -> np.ndarray:
    if not hasattr(fitted, "predict_proba"):
        return np.asarray(fitted(logits))
    probs = np.zeros(logits.shape[-2:])  # a class that the draw lacks has no column
    probs[:, getattr(fitted, "classes_", slice(None))] = fitted.predict_proba(logits)
    return _log(probs)


def _log(probs: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(probs)
