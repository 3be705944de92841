"""A new site, from logits alone: has it shifted, and what should confidence be there?

`fit_reference` summarises calibrated validation predictions. Its `test` and `adapt` take the new site's.
"""

from calib_jax.shift._adaptation import Adaptation
from calib_jax.shift._reference import Reference, ShiftTest, fit_reference

__all__ = ["Adaptation", "Reference", "ShiftTest", "fit_reference"]
