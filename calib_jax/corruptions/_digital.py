"""What a sensor or a codec does: noise, changes of colour, resolution and shape, and JPEG as libjpeg compresses."""

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.images import bilinear, pixel_grid
from calib_jax._core.types import Array
from calib_jax.corruptions._filters import along, gaussian, grey


def gaussian_noise(key: Array, image: Array, std: float) -> Array:
    return image + std * jax.random.normal(key, image.shape, image.dtype)


def speckle_noise(key: Array, image: Array, std: float) -> Array:
    return image * (1 + std * jax.random.normal(key, image.shape, image.dtype))


def shot_noise(key: Array, image: Array, photons: float) -> Array:
    return jax.random.poisson(key, image * photons) / photons


def impulse_noise(key: Array, image: Array, amount: float) -> Array:
    draw = jax.random.uniform(key, image.shape, image.dtype)
    return jnp.where(draw < amount, draw < amount / 2, image)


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


# The quantisation tables of ITU-T T.81, annex K.
_LUMA = np.array(
    [
        [16, 11, 10, 16, 24, 40, 51, 61],
        [12, 12, 14, 19, 26, 58, 60, 55],
        [14, 13, 16, 24, 40, 57, 69, 56],
        [14, 17, 22, 29, 51, 87, 80, 62],
        [18, 22, 37, 56, 68, 109, 103, 77],
        [24, 35, 55, 64, 81, 104, 113, 92],
        [49, 64, 78, 87, 103, 121, 120, 101],
        [72, 92, 95, 98, 112, 100, 103, 99],
    ]
)
_CHROMA = np.pad([[17, 18, 24, 47], [18, 21, 26, 66], [24, 26, 56, 99], [47, 66, 99, 99]], (0, 4), constant_values=99)
_DCT = np.cos(np.outer(np.arange(8), np.arange(8) + 0.5) * np.pi / 8) * np.sqrt([1 / 8] + [1 / 4] * 7)[:, None]


def jpeg_compression(_: Array, image: Array, quality: int) -> Array:
    height, width, _channels = image.shape
    levels = jnp.round(image * 255)
    luma = grey(levels)[..., 0]
    planes = ((levels[..., 2] - luma) / 1.772, (levels[..., 0] - luma) / 1.402)
    blue, red = (_doubled(_compressed(_halved(jnp.round(x)), _CHROMA, quality))[:height, :width] for x in planes)
    luma = _compressed(jnp.round(luma) - 128, _LUMA, quality) + 128
    rgb = [luma + 1.402 * red, luma - 0.344136 * blue - 0.714136 * red, luma + 1.772 * blue]
    return jnp.round(jnp.stack(rgb, axis=-1)) / 255


def _padded(plane: Array, multiple: int) -> Array:
    return jnp.pad(plane, [(0, -side % multiple) for side in plane.shape], "edge")


def _halved(plane: Array) -> Array:
    plane = _padded(plane, 2)
    total = plane.reshape(len(plane) // 2, 2, -1, 2).sum(axis=(1, 3))
    return jnp.floor((total + 1 + jnp.arange(total.shape[1])[None] % 2) / 4)  # libjpeg alternates its rounding


def _doubled(plane: Array) -> Array:
    for axis, size in enumerate(plane.shape):
        positions = (np.arange(2 * size) / 2 - 0.25).clip(0, size - 1)
        plane = along(axis, np.maximum(1 - np.abs(positions[:, None] - np.arange(size)), 0), plane)
    return jnp.round(plane)


def _compressed(plane: Array, table: np.ndarray, quality: int) -> Array:
    """A plane centred on 0, after its 8x8 blocks are quantised."""
    percent = 5000 // quality if quality < 50 else 200 - 2 * quality
    steps = jnp.asarray(((table * percent + 50) // 100).clip(1, 255), plane.dtype)[None, :, None, :]
    padded = _padded(plane, 8)
    ratios = along(3, _DCT, along(1, _DCT, padded.reshape(len(padded) // 8, 8, -1, 8))) / steps
    quantised = jnp.sign(ratios) * jnp.floor(jnp.abs(ratios) + 0.501) * steps
    restored = along(3, _DCT.T, along(1, _DCT.T, quantised)).reshape(padded.shape)
    return jnp.round(restored[: plane.shape[0], : plane.shape[1]]).clip(-128, 127)
