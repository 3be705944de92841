"""Building an augmentation from others."""

import dataclasses

import jax
import jax.numpy as jnp

from calib_jax._core.checks import check_range
from calib_jax._core.frozen import settings
from calib_jax._core.images import Points
from calib_jax.base import Augment


# Frozen dataclasses compare by value, so equal augmentations share one compilation.
@settings("composition")
@dataclasses.dataclass(frozen=True)
class _Composition:
    steps: tuple[Augment, ...]

    def __call__(self, key: jax.Array, image: jax.Array) -> jax.Array:
        for index, step in enumerate(self.steps):
            image = step(jax.random.fold_in(key, index), image)
        return image

    def _carry(self, key: jax.Array, points: Points, size: tuple[int, ...]) -> Points:
        for index, step in enumerate(self.steps):
            points = carry(step, jax.random.fold_in(key, index), points, size)
            # What a step cuts off stays lost, even if a later one moves its place back into the picture.
            inside = points.inside()
            points = Points(*(jnp.where(inside, share, jnp.nan) for share in points))
            size = jax.eval_shape(step, key, jax.ShapeDtypeStruct((*size, 1), jnp.float32)).shape[:2]
        return points


@settings("sometimes")
@dataclasses.dataclass(frozen=True)
class _Sometimes:
    augment: Augment
    probability: float

    def __call__(self, key: jax.Array, image: jax.Array) -> jax.Array:
        coin, key = jax.random.split(key)
        return jnp.where(jax.random.bernoulli(coin, self.probability), self.augment(key, image), image)

    def _carry(self, key: jax.Array, points: Points, size: tuple[int, ...]) -> Points:
        coin, key = jax.random.split(key)
        chosen, moved = jax.random.bernoulli(coin, self.probability), carry(self.augment, key, points, size)
        return jax.tree.map(lambda new, old: jnp.where(chosen, new, old), moved, points)


def carry(augment: Augment, key: jax.Array, points: Points, size: tuple[int, ...]) -> Points:
    """Where an augmentation takes `points` of an image whose height and width are `size`."""
    if not hasattr(augment, "_carry"):
        raise TypeError(
            f"dense=True must know where each pixel went, and cannot for {augment!r}. "
            "Use fixed views or HeklerPolicy, alone or in compose and sometimes."
        )
    return augment._carry(key, points, size)


def compose(*augments: Augment) -> Augment:
    """Apply `augments` in order, each with its own key. With none, images pass unchanged.

    Returns:
        One `augment(key, image) -> image`.

    Examples:
        >>> invert = lambda key, image: 1 - image
        >>> augment = cj.augment.compose(cj.augment.HeklerPolicy(), cj.augment.sometimes(invert, 0.2))
        >>> augment(jax.random.key(0), jnp.ones((8, 8, 3))).shape
        (8, 8, 3)
    """
    if not all(map(callable, augments)):
        raise TypeError("compose takes functions augment(key, image) as separate arguments.")
    return _Composition(augments)


def sometimes(augment: Augment, probability: float) -> Augment:
    """Apply `augment` to each image with the given probability.

    Returns:
        An `augment(key, image) -> image`.
    """
    check_range("probability", probability, 0, 1)
    return _Sometimes(augment, probability)
