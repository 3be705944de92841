"""Linear filters. Separable ones are a matrix for each axis, built once on the host."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.images import Border, fold
from calib_jax._core.types import Array


def truncate(image: Array) -> Array:
    """Round down to 256 levels. The small offset keeps a value that is on a level from dropping below it."""
    return jnp.floor(image.clip(0, 1) * 255 + 1e-3) / 255


def grey(image: Array) -> Array:
    return 0.299 * image[..., :1] + 0.587 * image[..., 1:2] + 0.114 * image[..., 2:]


def along(axis: int, matrix: np.ndarray, image: Array) -> Array:
    product = jnp.tensordot(jnp.asarray(matrix, image.dtype), image, (1, axis), precision="highest")
    return jnp.moveaxis(product, 0, axis)


def filter_matrix(size: int, taps: np.ndarray, border: Border) -> np.ndarray:
    matrix, positions = np.zeros((size, size)), np.arange(size)
    for offset, tap in enumerate(taps, -(len(taps) // 2)):
        matrix[positions, fold(positions + offset, size, border).astype(int)] += tap
    return matrix


def gaussian_taps(sigma: float, radius: int) -> np.ndarray:
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return taps / taps.sum()


def gaussian(image: Array, sigma: float, border: Border = "edge", cut: float = 4.0) -> Array:
    """SciPy's Gaussian filter over the first two axes."""
    radius = int(cut * sigma + 0.5)
    for axis in (0, 1) if radius else ():
        image = along(axis, filter_matrix(image.shape[axis], gaussian_taps(sigma, radius), border), image)
    return image


def correlate(image: Array, kernel: np.ndarray, border: Border = "mirror") -> Array:
    """OpenCV's filter2D on [H, W, channels]."""
    radius = len(kernel) // 2
    rows, columns = (fold(np.arange(-radius, size + radius), size, border).astype(int) for size in image.shape[:2])
    planes = jnp.moveaxis(image[rows][:, columns], -1, 0)[:, None]
    filtered = jax.lax.conv(planes, jnp.asarray(kernel, image.dtype)[None, None], (1, 1), "VALID", precision="highest")
    return jnp.moveaxis(filtered[:, 0], 0, -1)


def zoom_matrix(size: int, factor: float) -> np.ndarray:
    """Crop the middle 1 / factor, enlarge it bilinearly with the corners aligned, and trim to `size`."""
    crop = math.ceil(size / factor)
    enlarged = round(crop * factor)
    positions = (np.arange(size) + (enlarged - size) // 2) * (crop - 1) / max(enlarged - 1, 1) + (size - crop) // 2
    return np.maximum(1 - np.abs(positions[:, None] - np.arange(size)), 0)


def centre_zoom(image: Array, factor: float) -> Array:
    return along(1, zoom_matrix(image.shape[1], factor), along(0, zoom_matrix(image.shape[0], factor), image))


def smear(image: Array, radius: int, sigma: float, degrees: Array) -> Array:
    """ImageMagick's motion blur: a one-sided Gaussian at whole-pixel offsets along an angle."""
    taps = np.exp(-0.5 * (np.arange(2 * radius + 1) / sigma) ** 2)
    angle, (height, width, _) = jnp.deg2rad(degrees), image.shape

    def add(total: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
        distance, tap = step
        down, right = (jnp.ceil(distance * x - 0.5).astype(int) for x in (jnp.sin(angle), jnp.cos(angle)))
        shifted = image[(jnp.arange(height) + down).clip(0, height - 1)][
            :, (jnp.arange(width) + right).clip(0, width - 1)
        ]
        return total + tap * shifted, None

    steps = (jnp.arange(len(taps)), jnp.asarray(taps / taps.sum(), image.dtype))
    return jnp.round(jax.lax.scan(add, jnp.zeros_like(image), steps)[0] * 255) / 255
