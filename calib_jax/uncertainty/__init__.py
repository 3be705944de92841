"""How unsure a prediction is and why, and how much of a metric is sampling noise."""

from calib_jax.uncertainty._distance import Distance, fit_distance
from calib_jax.uncertainty._sampling import bootstrap, ece_floor
from calib_jax.uncertainty._unfamiliar import decompose, detection, unfamiliarity

__all__ = ["Distance", "bootstrap", "decompose", "detection", "ece_floor", "fit_distance", "unfamiliarity"]
