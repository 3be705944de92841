"""Image classifiers in Flax Linen, with ImageNet weights from the Hugging Face hub, and any network's features."""

from calib_jax.models._catalogue import NAMES, create
from calib_jax.models._features import features
from calib_jax.models._pretrained import load_pretrained

__all__ = ["NAMES", "create", "features", "load_pretrained"]
