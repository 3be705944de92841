"""Metrics of logits [N, C] against integer labels [N].

N may be any leading shape, such as the pixels of a batch.
All take optional row `weights`, return fractions rather than percent, and work under `jax.jit` and
`jax.vmap`. Where classes tie for the top, the first one is the prediction.

Labels in the shape of the logits are soft labels: each row holds the shares of the classes, such as of raters' votes. A
row then counts as its mean over a label that is drawn from those shares. Tests, rankings and the measures of a risk
need hard labels, and say so.
"""

from calib_jax.metrics._binned import (
    classwise_ece,
    debiased_ece,
    ece,
    equal_mass_ece,
    mce,
    reliability,
)
from calib_jax.metrics._ranking import aurc, auroc, failure_auroc, retention, risk_coverage
from calib_jax.metrics._risks import calibration_intercept, calibration_slope, net_benefit, observed_to_expected
from calib_jax.metrics._scoring import (
    accuracy,
    balanced_accuracy,
    brier,
    deviation_from_calibration,
    entropy,
    nll,
    signed_ece,
)
from calib_jax.metrics._significance import calibration_test
from calib_jax.metrics._smooth import calibration_penalty, smooth_ece, smooth_reliability
from calib_jax.metrics._streaming import Totals
from calib_jax.metrics._table import METRICS

__all__ = [
    "METRICS",
    "Totals",
    "accuracy",
    "aurc",
    "auroc",
    "balanced_accuracy",
    "brier",
    "calibration_intercept",
    "calibration_penalty",
    "calibration_slope",
    "calibration_test",
    "classwise_ece",
    "debiased_ece",
    "deviation_from_calibration",
    "ece",
    "entropy",
    "equal_mass_ece",
    "failure_auroc",
    "mce",
    "net_benefit",
    "nll",
    "observed_to_expected",
    "reliability",
    "retention",
    "risk_coverage",
    "signed_ece",
    "smooth_ece",
    "smooth_reliability",
]
