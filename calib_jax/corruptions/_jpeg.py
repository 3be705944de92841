"""The lossy steps of baseline JPEG with 4:2:0 chroma, as libjpeg takes them."""

import jax.numpy as jnp
import numpy as np

from calib_jax._core.types import Array
from calib_jax.corruptions._filters import along, grey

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
