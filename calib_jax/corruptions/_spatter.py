"""Spatter: drops of water or mud, with the OpenCV operations that shade the water."""

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.types import Array
from calib_jax.corruptions._filters import correlate, gaussian

_WATER, _MUD = (175, 238, 238), (63, 42, 20)
_SOBEL = np.array([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]])
_EMBOSS = np.array([[-2, -1, 0], [-1, 1, 1], [0, 1, 2]])
_BOX = np.ones((3, 3)) / 9
_FARTHEST = 20


def spatter(
    key: Array,
    image: Array,
    mean: float,
    std: float,
    sigma: float,
    threshold: float,
    strength: float,
    mud: int,
) -> Array:
    liquid = gaussian(mean + std * jax.random.normal(key, (*image.shape[:2], 1), image.dtype), sigma)
    colour = jnp.array([[_MUD if mud else _WATER]], image.dtype) / 255
    if mud:
        cover = gaussian((liquid > threshold).astype(image.dtype), strength)
        return image + jnp.where(cover < 0.8, 0, cover) * (colour - image)
    # Values above 1 wrap round, as they do in the reference's cast to uint8.
    levels = jnp.floor(jnp.where(liquid < threshold, 0, liquid) * 255) % 256
    shine = levels * _relief(levels)
    return image + strength * shine / jnp.maximum(shine.max(), 1) * colour


def _relief(levels: Array) -> Array:
    distance = jnp.floor(correlate(distance_to(canny(levels, 50, 150)), _BOX) + 1e-4)
    return jnp.round(correlate(correlate(_equalised(distance), _EMBOSS).clip(0, 255), _BOX))


def _shifted(x: Array, down: int, right: int) -> Array:
    return jnp.pad(x, ((1, 1), (1, 1), (0, 0)))[1 + down : 1 + down + x.shape[0], 1 + right : 1 + right + x.shape[1]]


def canny(levels: Array, low: float, high: float) -> Array:
    """OpenCV's Canny edges of an [H, W, 1] image of whole numbers."""
    dx, dy = (jnp.round(correlate(levels, kernel, "edge")) for kernel in (_SOBEL, _SOBEL.T))
    size = jnp.abs(dx) + jnp.abs(dy)

    def peak(down: int, right: int) -> Array:
        before, after = _shifted(size, -down, -right), _shifted(size, down, right)
        return (size > before) & (size > after if down and right else size >= after)

    flat, steep = (jnp.abs(a) < np.tan(np.pi / 8) * jnp.abs(b) for a, b in ((dy, dx), (dx, dy)))
    weak = jnp.select([flat, steep, dx * dy > 0], [peak(0, 1), peak(1, 0), peak(1, 1)], peak(1, -1)) & (size > low)

    def grow(state: tuple[Array, Array]) -> tuple[Array, Array]:
        edges = weak & jnp.stack([_shifted(state[0], i, j) for i in (-1, 0, 1) for j in (-1, 0, 1)]).any(axis=0)
        return edges, (edges != state[0]).any()

    return jax.lax.while_loop(lambda state: state[1], grow, (weak & (size > high), jnp.array(True)))[0]


def distance_to(edges: Array) -> Array:
    """The exact Euclidean distance to the nearest edge, capped, one axis after the other."""
    squares = jnp.where(edges, 0, _FARTHEST**2).astype(jnp.float32)
    for axis in (0, 1):
        size = squares.shape[axis]

        def nearer(offset: Array, best: Array, source: Array = squares, axis: int = axis, size: int = size) -> Array:
            return jnp.minimum(best, source.take((jnp.arange(size) + offset).clip(0, size - 1), axis) + offset**2)

        squares = jax.lax.fori_loop(-_FARTHEST, _FARTHEST + 1, nearer, squares)
    return jnp.sqrt(squares)


def _equalised(distance: Array) -> Array:
    values = distance.astype(jnp.int32)
    at_or_below = jnp.cumsum(jnp.bincount(values.ravel(), length=_FARTHEST + 1)).astype(jnp.float32)
    lowest = at_or_below[values.min()]
    spread = jnp.round((at_or_below[values] - lowest) * 255 / jnp.maximum(values.size - lowest, 1))
    return jnp.where(lowest == values.size, distance, spread)
