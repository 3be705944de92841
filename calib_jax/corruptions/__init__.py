"""The 19 image corruptions of Hendrycks and Dietterich (2019), as pure keyed functions."""

from calib_jax.corruptions._corrupt import NAMES, corrupt

__all__ = ["NAMES", "corrupt"]
