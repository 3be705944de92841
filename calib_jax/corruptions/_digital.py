"""Changes of colour, resolution and shape."""

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.types import Array
from calib_jax._runtime.resample import bilinear, pixel_grid
from calib_jax.corruptions._filters import along, gaussian


def contrast(_: Array, image: Array, factor: float) -> Array:
    mean = image.mean(axis=(0, 1), keepdims=True)
    return mean + factor * (image - mean)


def brightness(_: Array, image: Array, added: float) -> Array:
    return _in_hsv(image, channel=2, factor=1, offset=added)


def saturate(_: Array, image: Array, factor: float, offset: float) -> Array:
    return _in_hsv(image, channel=1, factor=factor, offset=offset)


def _in_hsv(image: Array, channel: int, factor: float, offset: float) -> Array:
    import dm_pix

    hsv = dm_pix.rgb_to_hsv(image)
    return dm_pix.hsv_to_rgb(hsv.at[..., channel].set((hsv[..., channel] * factor + offset).clip(0, 1)))


def pixelate(_: Array, image: Array, scale: float) -> Array:
    """Pillow's BOX resize down and back: columns first, rounding to bytes after each pass."""
    levels = jnp.round(image * 255)
    for size in ([max(int(side * scale), 1) for side in image.shape[:2]], image.shape[:2]):
        for axis in (1, 0):
            levels = jnp.floor(along(axis, _box_matrix(levels.shape[axis], size[axis]), levels) + 0.501)
    return levels / 255


def _box_matrix(old: int, new: int) -> np.ndarray:
    scale = old / new
    offsets = (np.arange(old)[None] - (np.arange(new)[:, None] + 0.5) * scale + 0.5) * (1 / max(scale, 1))
    inside = (offsets > -0.5) & (offsets <= 0.5)
    inside[np.arange(new), ((np.arange(new) + 0.5) * scale).astype(int)] = True
    return inside / inside.sum(axis=1, keepdims=True)


def elastic_transform(key: Array, image: Array, alpha: float, sigma: float, jitter: float) -> Array:
    affine_key, field_key = jax.random.split(key)
    height, width, _ = image.shape
    image = move_anchors(image, jax.random.uniform(affine_key, (3, 2), image.dtype, -jitter, jitter))
    field = alpha * gaussian(jax.random.uniform(field_key, (height, width, 2), image.dtype, -1, 1), sigma, "reflect", 3)
    rows, columns = pixel_grid(height, width)
    return bilinear(image, rows + field[..., 0], columns + field[..., 1], "reflect")


def move_anchors(image: Array, moves: Array) -> Array:
    """The affine warp that moves three points around the centre by `moves`, [3, (x, y)]."""
    height, width, _ = image.shape
    anchors = np.array([width // 2, height // 2]) + max(min(height, width) // 3, 1) * np.array(
        [[1, 1], [1, -1], [-1, -1]]
    )
    source = jnp.asarray(anchors, image.dtype)
    back = jnp.linalg.solve(jnp.concatenate([source + moves, jnp.ones((3, 1), image.dtype)], axis=1), source)
    rows, columns = pixel_grid(height, width)
    x, y = (m[0] * columns + m[1] * rows + m[2] for m in back.T)
    return bilinear(image, y, x, "mirror")
