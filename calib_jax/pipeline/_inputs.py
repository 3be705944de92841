"""Logits as [views, members, N, C], from a model or from a cache."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from calib_jax._core.checks import as_logits
from calib_jax._core.types import ArrayLike
from calib_jax.tta._views import ViewRunner


def cached_logits(logits: ArrayLike) -> Any:
    logits = as_logits(logits, "..., N, C", "With predict=None, the cached logits")
    if logits.ndim > 4:
        raise ValueError(
            f"Cached logits must have shape [N, C], [views, N, C] or [views, K, N, C], got {logits.shape}."
        )
    return logits[None, None] if logits.ndim == 2 else logits[:, None] if logits.ndim == 3 else logits


def views_of_each_image(runner: ViewRunner, batch: Any, rows: Any) -> list[Any]:
    """Each view's logits [K, B, C]. All images draw as image 0, so a row does not depend on its place in a set."""
    logits = runner(batch, 0 * rows)
    if logits[0].ndim > 3:
        raise ValueError(f"predict must return logits [B, C] or, for K members, [K, B, C], got {logits[0].shape}.")
    return [x[None] if x.ndim == 2 else x for x in logits]


def fit_decision(
    decision: Callable[..., Any], log_probs: jax.Array, labels: ArrayLike, groups: ArrayLike | None
) -> Any:
    if groups is None:
        return decision(log_probs, labels)
    parameters = inspect.signature(decision).parameters.values()
    if not any(parameter.name == "groups" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        raise TypeError("With groups, decision must take them too, as decision(log_probs, labels, groups=...).")
    return decision(log_probs, labels, groups=np.asarray(groups))
