"""Image classifiers in Flax Linen, by name, with ImageNet weights from the Hugging Face hub."""

from calib_jax.models._catalogue import NAMES, create
from calib_jax.models._pretrained import load_pretrained

__all__ = ["NAMES", "create", "load_pretrained"]
