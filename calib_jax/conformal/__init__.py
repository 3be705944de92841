"""Sets of classes that hold the true one with a guaranteed probability."""

from calib_jax.conformal._measures import coverage, set_size
from calib_jax.conformal._sets import Sets, fit

__all__ = ["Sets", "coverage", "fit", "set_size"]
