"""Calibrated confidence for classifiers, in JAX. Functions take logits and return log-probabilities."""

import importlib
from typing import TYPE_CHECKING, Any

from calib_jax import (
    augment,
    calibrators,
    conformal,
    corruptions,
    ensembles,
    metrics,
    parallel,
    predictions,
    referral,
    selection,
    shift,
    storage,
    tta,
    uncertainty,
)
from calib_jax._core.checks import CalibrationWarning
from calib_jax._core.scores import from_binary_logits, from_binary_probs, from_probs
from calib_jax._io.saved import load, save
from calib_jax.base import Augment, Calibrator, Fit, Pool, Status, guarded, register, static
from calib_jax.comparison import Comparison, compare
from calib_jax.pipeline import Pipeline, fit_pipeline

if TYPE_CHECKING:
    from calib_jax import data, models, plots, report, training

__all__ = [
    "Augment",
    "CalibrationWarning",
    "Calibrator",
    "Comparison",
    "Fit",
    "Pipeline",
    "Pool",
    "Status",
    "augment",
    "calibrators",
    "compare",
    "conformal",
    "corruptions",
    "data",
    "ensembles",
    "fit_pipeline",
    "from_binary_logits",
    "from_binary_probs",
    "from_probs",
    "guarded",
    "load",
    "metrics",
    "models",
    "parallel",
    "plots",
    "predictions",
    "referral",
    "register",
    "report",
    "save",
    "selection",
    "shift",
    "static",
    "storage",
    "training",
    "tta",
    "uncertainty",
]


def __getattr__(name: str) -> Any:
    # These pull in Flax, Pillow or matplotlib, so they load on first use.
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
