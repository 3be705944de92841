"""Sets of classes that hold the true one with a guaranteed probability."""

from calib_jax.conformal._sets import Sets, coverage, fit, set_size

__all__ = ["Sets", "coverage", "fit", "set_size"]
