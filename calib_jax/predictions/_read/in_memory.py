"""Moved to `entry`."""

from calib_jax.predictions._read.entry import from_arrays

__all__ = ["from_arrays"]
