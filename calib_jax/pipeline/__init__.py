"""The main job as one object: from a model and its inputs to calibrated probabilities and a decision."""

from calib_jax.pipeline._fit import fit_pipeline
from calib_jax.pipeline._pipeline import Pipeline

__all__ = ["Pipeline", "fit_pipeline"]
