"""Several findings a case, or the pixels of a mask: each score is the log-odds of a yes-or-no question of its own."""

from calib_jax.multilabel._scaling import SharedScaling, fit
from calib_jax.multilabel._sets import RecallSets, fit_sets

__all__ = ["RecallSets", "SharedScaling", "fit", "fit_sets"]
