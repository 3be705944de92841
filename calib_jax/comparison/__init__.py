"""Comparing calibrators over random validation sets."""

from calib_jax.comparison._compare import compare
from calib_jax.comparison._result import Comparison

__all__ = ["Comparison", "compare"]
