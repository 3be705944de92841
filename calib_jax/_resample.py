"""Reading one image at real-valued positions."""

from typing import Any, Literal

import jax
import jax.numpy as jnp

from calib_jax._batching import as_float_images
from calib_jax._checks import as_numbers, check_shape

Border = Literal["mirror", "reflect", "edge"]


def as_image(image: Any) -> jax.Array:
    image = as_numbers("image", image)
    check_shape("image", image, (None, None, None), "[H, W, channels] (use jax.vmap for a batch)")
    return as_float_images(image)


def fold(index: Any, size: int, border: Border) -> Any:
    """Bring whole-pixel positions inside 0..size-1. "mirror" does not repeat the last pixel; "reflect" does."""
    if border == "edge" or size == 1:
        return index.clip(0, size - 1)
    period = 2 * size - 2 if border == "mirror" else 2 * size
    index = index % period
    return (index < size) * index + (index >= size) * (period - index - (border == "reflect"))


def bilinear(image: jax.Array, rows: jax.Array, columns: jax.Array, border: Border = "mirror") -> jax.Array:
    """SciPy's `map_coordinates(order=1)`, reading all channels of a pixel in one gather."""
    height, width, channels = image.shape
    pixels = image.reshape(-1, channels)
    top, left = jnp.floor(rows), jnp.floor(columns)
    down, right = ((x - start)[..., None].astype(image.dtype) for x, start in ((rows, top), (columns, left)))
    ys = [fold(top.astype(jnp.int32) + step, height, border) * width for step in (0, 1)]
    xs = [fold(left.astype(jnp.int32) + step, width, border) for step in (0, 1)]
    a, b, c, d = (pixels.at[y + x].get(mode="promise_in_bounds") for y in ys for x in xs)
    upper, lower = a + right * (b - a), c + right * (d - c)
    return upper + down * (lower - upper)


def pixel_grid(height: int, width: int) -> tuple[jax.Array, jax.Array]:
    rows, columns = jnp.indices((height, width), jnp.float32)
    return rows, columns
