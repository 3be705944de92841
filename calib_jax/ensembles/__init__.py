"""Pooling ensemble members or TTA views, and the orders of pooling and calibration.

Members are the leading axis: a pool turns logits [K, ..., C] into log-probabilities [..., C]. Pooling alone
is method A of Rahaman and Thiery (2021); the three fits are their methods B, C and D.
"""

from calib_jax.ensembles._orders import (
    CalibrateThenPool,
    JointScaling,
    PoolThenCalibrate,
    fit_calibrate_then_pool,
    fit_joint,
    fit_pool_then_calibrate,
)
from calib_jax.ensembles._pools import logit_pool, mean_pool, median_pool, trimmed_pool

__all__ = [
    "CalibrateThenPool",
    "JointScaling",
    "PoolThenCalibrate",
    "fit_calibrate_then_pool",
    "fit_joint",
    "fit_pool_then_calibrate",
    "logit_pool",
    "mean_pool",
    "median_pool",
    "trimmed_pool",
]
