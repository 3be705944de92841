"""Fog, frost, snow and spatter, with the OpenCV operations that shade spattered water."""

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.types import Array
from calib_jax.corruptions._filters import centre_zoom, correlate, gaussian, grey, smear, truncate


def fog(key: Array, image: Array, strength: float, decay: float, *, small: bool) -> Array:
    height, width, _ = image.shape
    side = max(32 if small else 256, 1 << (max(height, width) - 1).bit_length())
    peak = image.max()
    return (image + strength * plasma(key, side, decay)[:height, :width, None]) * peak / (peak + strength)


def plasma(key: Array, side: int, decay: float) -> Array:
    """A wrap-around diamond-square height map in [0, 1], doubled in resolution level by level."""
    noise = jax.random.uniform(key, (side, side), jnp.float32, -1, 1)
    corners, amplitude = jnp.zeros((1, 1), jnp.float32), 1.0
    while (count := len(corners)) < side:
        step = side // count
        jitter = amplitude**2 * noise[:: step // 2, :: step // 2]
        below, beside = corners + jnp.roll(corners, -1, 0), corners + jnp.roll(corners, -1, 1)
        centres = (below + jnp.roll(below, -1, 1)) / 4 + jitter[1::2, 1::2]
        tops = (beside + centres + jnp.roll(centres, 1, 0)) / 4 + jitter[::2, 1::2]
        lefts = (below + centres + jnp.roll(centres, 1, 1)) / 4 + jitter[1::2, ::2]
        corners = jnp.array([[corners, tops], [lefts, centres]]).transpose(2, 0, 3, 1).reshape(2 * count, 2 * count)
        amplitude /= decay
    return (corners - corners.min()) / (corners.max() - corners.min())


def frost(
    key: Array,
    image: Array,
    image_weight: float,
    frost_weight: float,
    *,
    small: bool,
    photos: tuple[Array, ...],
) -> Array:
    layer = _photo_crop(key, photos, image.shape, small) if photos else _ice_texture(key, image.shape, small)
    return image_weight * image + frost_weight * layer


def _photo_crop(key: Array, photos: tuple[Array, ...], shape: tuple[int, ...], small: bool) -> Array:
    choice, *corner = jax.random.uniform(key, (3,), jnp.float32)
    crops = []
    for photo in photos:
        if photo.shape[-1] != 3:
            raise ValueError(f"frost_photos must be RGB, [H, W, 3], got shape {photo.shape}.")
        scale = max(0.2 if small else 1.0, shape[0] / photo.shape[0], shape[1] / photo.shape[1])
        size = [round(side * scale) for side in photo.shape[:2]]
        photo = jax.image.resize(photo, (*size, 3), "bilinear", antialias=False)
        top, left = ((share * (size[i] - shape[i] + 1)).astype(int) for i, share in enumerate(corner))
        crops.append(jax.lax.dynamic_slice(photo, (top, left, 0), shape))
    return jnp.stack(crops)[(choice * len(photos)).astype(int)]


def _ice_texture(key: Array, shape: tuple[int, ...], small: bool) -> Array:
    """A stand-in for photographs: bright needles in three directions over a pale blue haze."""
    seed_key, angle_key, haze_key = jax.random.split(key, 3)
    length, size = 2 if small else 8, (*shape[:2], 1)
    seeds = (jax.random.uniform(seed_key, (3, *size), jnp.float32) < 0.06 / length).astype(jnp.float32)
    angles = jax.random.uniform(angle_key, (), jnp.float32, 0, 360) + jnp.array([0.0, 60.0, 120.0], jnp.float32)
    needles = jax.vmap(lambda seed, angle: smear(seed, 2 * length, 2 * length, angle))(seeds, angles).sum(axis=0)
    haze = gaussian(jax.random.normal(haze_key, size, jnp.float32), 2 * length, "reflect") * 7 * length
    return ((0.55 + 0.1 * haze + 0.8 * length * needles) * jnp.array([[[0.85, 0.95, 1.0]]], jnp.float32)).clip(0, 1)


def snow(
    key: Array,
    image: Array,
    mean: float,
    std: float,
    zoom: float,
    threshold: float,
    radius: int,
    sigma: float,
    keep: float,
) -> Array:
    flake_key, angle_key = jax.random.split(key)
    flakes = centre_zoom(mean + std * jax.random.normal(flake_key, (*image.shape[:2], 1), image.dtype), zoom)
    flakes = truncate(jnp.where(flakes < threshold, 0, flakes))
    flakes = smear(flakes, radius, sigma, jax.random.uniform(angle_key, (), image.dtype, -135, -45))
    return keep * image + (1 - keep) * jnp.maximum(image, 1.5 * grey(image) + 0.5) + flakes + flakes[::-1, ::-1]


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
