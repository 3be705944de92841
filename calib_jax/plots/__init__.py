"""Plots that draw on a matplotlib axis. Further keywords, such as `label` and `color`, go to matplotlib."""

from calib_jax.plots._curves import confidence_histogram, reliability, risk_coverage, set_sizes, smooth_reliability

__all__ = ["confidence_histogram", "reliability", "risk_coverage", "set_sizes", "smooth_reliability"]
