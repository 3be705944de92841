"""Training and fine-tuning Flax networks, Linen or NNX, one or many at a time."""

from calib_jax.training._entry import nearest_distance, train_embedding, train_ensemble
from calib_jax.training._recipe import Recipe, quick_recipe

__all__ = ["Recipe", "nearest_distance", "quick_recipe", "train_embedding", "train_ensemble"]
