"""Comparing methods over random validation sets, on one data set or on several."""

from calib_jax.comparison._across import Ranking, compare_across
from calib_jax.comparison._compare import compare
from calib_jax.comparison._result import Comparison

__all__ = ["Comparison", "Ranking", "compare", "compare_across"]
