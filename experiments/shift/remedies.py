"""Ways to keep confidence honest at a site without labels, each as a map from one set's logits [1 + T, 1, N, C]."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import brentq
from scipy.special import softmax

import calib_jax as cj
from experiments.shift.stages import NetworkLogits

_LOG_TEMPERATURES = (-3.0, 5.0)
_PERTURBED_LEVELS = 10


def remedies(network: NetworkLogits) -> dict[str, Callable[[np.ndarray], Any]]:
    views, labels, groups = network.validation.logits[0, :, :1], network.validation.labels, network.validation.groups
    scaling = cj.calibrators.fit_temperature(views[0, 0], labels)
    calibrated = scaling(views[0, 0])
    pipeline = cj.fit_pipeline(None, views, labels, groups=groups)
    on_noise = fit_on_perturbed(network.perturbed.logits[:, 0, 0], network.perturbed.labels)

    return {
        "TS": lambda logits: scaling(logits[0, 0]),
        "TS + TTA": lambda logits: scaling(cj.ensembles.logit_pool(logits[:, 0])),
        "TS on perturbed images": lambda logits: on_noise(logits[0, 0]),
        "TS + ATC": lambda logits: matched_to_atc(scaling(logits[0, 0]), calibrated, labels),
        "pipeline": lambda logits: pipeline(None, logits),
    }


def fit_on_perturbed(logits: np.ndarray, labels: np.ndarray) -> Any:
    """Tomani et al. (2021), from logits [levels, N, C]: TS on levels of noise that lower accuracy evenly to chance."""
    accuracy = (logits.argmax(axis=-1) == labels).mean(axis=1)
    wanted = np.linspace(accuracy[0], 1 / logits.shape[-1], _PERTURBED_LEVELS)
    chosen = np.abs(accuracy - wanted[:, None]).argmin(axis=1)
    return cj.calibrators.fit_temperature(np.concatenate(logits[chosen]), np.tile(labels, len(chosen)))


def matched_to_atc(logits: Any, validation: Any, labels: np.ndarray) -> np.ndarray:
    """Scale `logits` until their mean confidence is the accuracy that ATC estimates (Garg et al., 2022).

    That is the share of confidences above a threshold, below which lie as many validation rows as are wrong.
    """
    logits, validation = np.asarray(logits, float), np.asarray(validation, float)
    threshold = np.quantile(_confidence(validation), (validation.argmax(axis=1) != labels).mean())
    estimate = (_confidence(logits) >= threshold).mean()

    def excess(log_temperature: float) -> float:
        return _confidence(logits / np.exp(log_temperature)).mean() - estimate

    low, high = _LOG_TEMPERATURES
    best = low if excess(low) <= 0 else high if excess(high) >= 0 else brentq(excess, low, high)
    return (logits / np.exp(best)).astype(np.float32)


def _confidence(logits: np.ndarray) -> np.ndarray:
    return softmax(logits, axis=1).max(axis=1)
