"""Blurs."""

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.types import Array
from calib_jax.corruptions._filters import (
    centre_zoom,
    correlate,
    filter_matrix,
    gaussian,
    gaussian_taps,
    smear,
    truncate,
)


def gaussian_blur(_: Array, image: Array, sigma: float) -> Array:
    return gaussian(image, sigma)


def glass_blur(key: Array, image: Array, sigma: float, delta: int, passes: int) -> Array:
    image = truncate(gaussian(image, sigma))
    for offsets in jax.random.randint(key, (passes, 2, *image.shape[:2]), -delta, delta, jnp.int32):
        image = copy_neighbours(image, offsets, delta)
    return gaussian(image, sigma)


def copy_neighbours(image: Array, offsets: Array, delta: int) -> Array:
    """Overwrite each inner pixel, from the last to the first, with the pixel at its offset.

    A pixel may read one that was already overwritten. Following those chains by pointer doubling gives the
    sequential result in a logarithmic number of parallel steps.
    """
    height, width, channels = image.shape
    rows, columns = np.indices((height, width))
    inner = ((rows > delta) & (rows <= height - delta) & (columns > delta) & (columns <= width - delta)).ravel()
    here = jnp.arange(height * width)
    source = jnp.where(inner, here + (offsets[0] * width + offsets[1]).ravel(), here)
    chain = jnp.where(source > here, source, here)
    chain = jax.lax.fori_loop(0, (height * width).bit_length(), lambda _, chain: chain[chain], chain)
    return image.reshape(-1, channels)[source[chain]].reshape(image.shape)


def defocus_blur(_: Array, image: Array, radius: float, alias_sigma: float) -> Array:
    reach = max(8, int(radius))
    steps = np.arange(-reach, reach + 1)
    disk = steps[:, None] ** 2 + steps[None] ** 2 <= radius**2
    smooth = filter_matrix(len(steps), gaussian_taps(alias_sigma, 1 if radius <= 8 else 2), "mirror")
    kernel = smooth @ (disk / disk.sum()) @ smooth.T
    used = np.flatnonzero(kernel.any(axis=0))
    return correlate(image, kernel[np.ix_(used, used)])


def motion_blur(key: Array, image: Array, radius: int, sigma: float) -> Array:
    return smear(image, radius, sigma, jax.random.uniform(key, (), image.dtype, -45, 45))


def zoom_blur(_: Array, image: Array, count: int, step: float) -> Array:
    # The factors carry the rounding of NumPy's arange, which decides some crop sizes in the released sets.
    factors = np.arange(1, 1 + (count - 0.5) * step, step)
    return sum((centre_zoom(image, factor) for factor in factors), image) / (count + 1)
