"""Calibrated confidence for classifiers, in JAX. Functions take logits and return log-probabilities."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from calib_jax import (
        augment,
        calibrators,
        conformal,
        corruptions,
        data,
        ensembles,
        metrics,
        models,
        multilabel,
        parallel,
        plots,
        predictions,
        referral,
        report,
        selection,
        shift,
        sklearn,
        storage,
        training,
        tta,
        uncertainty,
    )
    from calib_jax._core.checks import CalibrationWarning
    from calib_jax._core.scores import from_binary_logits, from_binary_probs, from_probs
    from calib_jax._io.saved import load, save
    from calib_jax._monitoring.monitor import Monitor
    from calib_jax._shipping.export import export_onnx
    from calib_jax.base import (
        Audit,
        Augment,
        Calibrator,
        Decision,
        Fit,
        Pool,
        Promise,
        Status,
        guarded,
        register,
        static,
    )
    from calib_jax.comparison import Comparison, compare
    from calib_jax.pipeline import Pipeline, fit_pipeline

__version__ = "0.3.0"

__all__ = [
    "Audit",
    "Augment",
    "CalibrationWarning",
    "Calibrator",
    "Comparison",
    "Decision",
    "Fit",
    "Monitor",
    "Pipeline",
    "Pool",
    "Promise",
    "Status",
    "augment",
    "calibrators",
    "compare",
    "conformal",
    "corruptions",
    "data",
    "ensembles",
    "export_onnx",
    "fit_pipeline",
    "from_binary_logits",
    "from_binary_probs",
    "from_probs",
    "guarded",
    "load",
    "metrics",
    "models",
    "multilabel",
    "parallel",
    "plots",
    "predictions",
    "referral",
    "register",
    "report",
    "save",
    "selection",
    "shift",
    "sklearn",
    "static",
    "storage",
    "training",
    "tta",
    "uncertainty",
]

# Everything loads on first use, so that `calib-jax --help` need not wait for JAX, nor a metric for Flax.
_DEFINED_IN = {
    "_core.checks": ("CalibrationWarning",),
    "_core.scores": ("from_binary_logits", "from_binary_probs", "from_probs"),
    "_io.saved": ("load", "save"),
    "_shipping.export": ("export_onnx",),
    "_monitoring.monitor": ("Monitor",),
    "base": (
        *("Audit", "Augment", "Calibrator", "Decision", "Fit", "Pool", "Promise", "Status"),
        *("guarded", "register", "static"),
    ),
    "comparison": ("Comparison", "compare"),
    "pipeline": ("Pipeline", "fit_pipeline"),
}


def __getattr__(name: str) -> Any:
    for module, names in _DEFINED_IN.items():
        if name in names:
            return globals().setdefault(name, getattr(importlib.import_module(f"{__name__}.{module}"), name))
    if name in __all__ or name in _DEFINED_IN:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
