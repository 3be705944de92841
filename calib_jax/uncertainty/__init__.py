"""How unsure a prediction is and why, and how much of a metric is sampling noise."""

from calib_jax.uncertainty._sampling import bootstrap, ece_floor
from calib_jax.uncertainty._unfamiliar import decompose, detection, unfamiliarity

__all__ = ["bootstrap", "decompose", "detection", "ece_floor", "unfamiliarity"]
