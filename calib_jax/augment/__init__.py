"""Image augmentations. Each is `augment(key, image) -> image` for one [H, W, channels] image in [0, 1]."""

from calib_jax.augment._compose import compose, sometimes
from calib_jax.augment._fixed import FixedView, flips, flips_and_shifts, shifts, symmetries
from calib_jax.augment._hekler import HeklerPolicy
from calib_jax.augment._training import CropAndFlip, RahamanPolicy, RandomResizedCrop, SimCLRPolicy, mixup

__all__ = [
    "CropAndFlip",
    "FixedView",
    "HeklerPolicy",
    "RahamanPolicy",
    "RandomResizedCrop",
    "SimCLRPolicy",
    "compose",
    "flips",
    "flips_and_shifts",
    "mixup",
    "shifts",
    "sometimes",
    "symmetries",
]
