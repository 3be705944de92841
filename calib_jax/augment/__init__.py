"""Image augmentations. Each is `augment(key, image) -> image` for one [H, W, channels] image in [0, 1]."""

from calib_jax.augment._training import CropAndFlip, RahamanPolicy, RandomResizedCrop, SimCLRPolicy, mixup
from calib_jax.augment._views import (
    FixedView,
    HeklerPolicy,
    compose,
    flips,
    flips_and_shifts,
    shifts,
    sometimes,
    symmetries,
)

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
