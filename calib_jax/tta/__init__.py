"""Test-time augmentation (Hekler, Brinker and Buettner, 2023)."""

from calib_jax.tta._views import view_logits

__all__ = ["view_logits"]
