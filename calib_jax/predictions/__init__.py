"""From a file or array of scores to a calibrated model and an evaluation: what the command line does, as functions."""

from calib_jax.predictions import _findings  # noqa: F401 (it registers the kind that the command saves)
from calib_jax.predictions._apply import write_calibrated
from calib_jax.predictions._compare import compare
from calib_jax.predictions._evaluate.entry import evaluate
from calib_jax.predictions._evaluate.result import Evaluation
from calib_jax.predictions._fit import fit
from calib_jax.predictions._model import Model
from calib_jax.predictions._monitor import monitor
from calib_jax.predictions._read.entry import from_arrays, read
from calib_jax.predictions._types import Predictions
from calib_jax.predictions._update import update

__all__ = [
    "Evaluation",
    "Model",
    "Predictions",
    "compare",
    "evaluate",
    "fit",
    "from_arrays",
    "monitor",
    "read",
    "update",
    "write_calibrated",
]
