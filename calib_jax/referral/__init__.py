"""Thresholds at which cases go to a person, with a guarantee on the errors among the rest."""

from calib_jax.referral._certificate import Certificate, certify
from calib_jax.referral._triage import Triage, certify_triage

__all__ = ["Certificate", "Triage", "certify", "certify_triage"]
