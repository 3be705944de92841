"""What a report says about the model itself."""

from typing import Any

from calib_jax.base import Decision
from calib_jax.predictions._cutoffs import raw_cutoffs
from calib_jax.predictions._job.calibrated import Calibrated
from calib_jax.predictions._model import Model


def about_the_model(model: Calibrated) -> dict[str, Any]:
    method = model.method or type(model.calibrator).__name__
    record = model.fitted_on
    doubts = (doubt for decision in model.decisions for doubt in getattr(decision, "doubts", ()))
    return {
        "method": method + ("" if model.adaptation is None else ", updated for a new site"),
        "model": {
            "fingerprint": model._fingerprint(),
            "fitted_on": None if record is None else record.as_json() | {"text": str(record)},
        },
        "doubts_when_fitted": list(dict.fromkeys(doubts)),
    }


def rules_in_words(model: Calibrated) -> tuple[str, ...]:
    """Each decision's rule and promise."""
    decisions = (decision for decision in model.decisions if isinstance(decision, Decision))
    on_the_raw_scale = raw_cutoffs(model) if isinstance(model, Model) else []
    return (*(decision.describe(model.class_names) for decision in decisions), *on_the_raw_scale)
