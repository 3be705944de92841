"""A confidence threshold below which cases go to a person, with a guarantee on the errors above it."""

from calib_jax.referral._certificate import Certificate, certify

__all__ = ["Certificate", "certify"]
