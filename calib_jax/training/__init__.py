"""Training and fine-tuning Flax networks, Linen or NNX, one or many at a time."""

from calib_jax.training._ensemble import train_ensemble
from calib_jax.training._recipe import Recipe
from calib_jax.training._simclr import nearest_distance, train_embedding

__all__ = ["Recipe", "nearest_distance", "train_embedding", "train_ensemble"]
