"""Building an augmentation from others."""

import dataclasses

import jax
import jax.numpy as jnp

from calib_jax._core.checks import check_range
from calib_jax.base import Augment


# Frozen dataclasses compare by value, so equal augmentations share one compilation.
@dataclasses.dataclass(frozen=True)
class _Composition:
    steps: tuple[Augment, ...]

    def __call__(self, key: jax.Array, image: jax.Array) -> jax.Array:
        for index, step in enumerate(self.steps):
            image = step(jax.random.fold_in(key, index), image)
        return image


@dataclasses.dataclass(frozen=True)
class _Sometimes:
    augment: Augment
    probability: float

    def __call__(self, key: jax.Array, image: jax.Array) -> jax.Array:
        coin, key = jax.random.split(key)
        return jnp.where(jax.random.bernoulli(coin, self.probability), self.augment(key, image), image)


def compose(*augments: Augment) -> Augment:
    """Apply `augments` in order, each with its own key. With none, images pass unchanged.

    Example:
        >>> invert = lambda key, image: 1 - image
        >>> augment = cj.augment.compose(cj.augment.HeklerPolicy(), cj.augment.sometimes(invert, 0.2))
        >>> augment(jax.random.key(0), jnp.ones((8, 8, 3))).shape
        (8, 8, 3)
    """
    if not all(map(callable, augments)):
        raise TypeError("compose takes functions augment(key, image) as separate arguments.")
    return _Composition(augments)


def sometimes(augment: Augment, probability: float) -> Augment:
    """Apply `augment` to each image with the given probability."""
    check_range("probability", probability, 0, 1)
    return _Sometimes(augment, probability)
