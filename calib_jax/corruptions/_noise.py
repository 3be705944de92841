"""Noise, independent for each pixel and channel."""

import jax
import jax.numpy as jnp

from calib_jax._core.types import Array


def gaussian_noise(key: Array, image: Array, std: float) -> Array:
    return image + std * jax.random.normal(key, image.shape, image.dtype)


def speckle_noise(key: Array, image: Array, std: float) -> Array:
    return image * (1 + std * jax.random.normal(key, image.shape, image.dtype))


def shot_noise(key: Array, image: Array, photons: float) -> Array:
    return jax.random.poisson(key, image * photons) / photons


def impulse_noise(key: Array, image: Array, amount: float) -> Array:
    draw = jax.random.uniform(key, image.shape, image.dtype)
    return jnp.where(draw < amount, draw < amount / 2, image)
