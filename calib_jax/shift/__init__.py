"""A new site: has it shifted, and what can be done there?

`fit_reference` works on calibrated predictions. Its `test` finds a shift, and its `adapt` corrects the risks from
stated class shares or a few labels. `fit_feature_reference` works inside a network with BatchNorm. Its `match` needs
no labels, and can also win back accuracy.
"""

from calib_jax.shift._adaptation import Adaptation
from calib_jax.shift._features.networks import Matched
from calib_jax.shift._features.reference import FeatureReference, fit_feature_reference
from calib_jax.shift._reference import Reference, ShiftTest, fit_reference

__all__ = [
    "Adaptation",
    "FeatureReference",
    "Matched",
    "Reference",
    "ShiftTest",
    "fit_feature_reference",
    "fit_reference",
]
