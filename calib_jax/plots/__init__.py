"""Plots that draw on a matplotlib axis. Further keywords, such as `label` and `color`, go to matplotlib."""

from calib_jax.plots._curves import confidence_histogram, reliability, risk_coverage, smooth_reliability
from calib_jax.plots._sets import set_sizes

__all__ = ["confidence_histogram", "reliability", "risk_coverage", "set_sizes", "smooth_reliability"]
