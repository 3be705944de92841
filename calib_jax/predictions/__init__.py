"""From a file of scores to a calibrated model and an evaluation: what the command line does, as functions."""

from calib_jax.predictions._evaluate import evaluate
from calib_jax.predictions._evaluation import Evaluation
from calib_jax.predictions._fit import fit
from calib_jax.predictions._model import Model
from calib_jax.predictions._read import read
from calib_jax.predictions._site import update
from calib_jax.predictions._types import Predictions
from calib_jax.predictions._write import write_calibrated

__all__ = ["Evaluation", "Model", "Predictions", "evaluate", "fit", "read", "update", "write_calibrated"]
