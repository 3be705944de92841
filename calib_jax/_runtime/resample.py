"""Reading one image at real-valued positions."""

from typing import Any, Literal

import jax
import jax.numpy as jnp

Border = Literal["mirror", "reflect", "edge"]


def fold(position: Any, size: int, border: Border) -> Any:
    """Bring positions inside 0..size-1. "mirror" does not repeat the last pixel; "reflect" does."""
    if border != "edge" and size > 1:
        beyond = 0.5 if border == "reflect" else 0.0  # how far outside the last pixel's centre the axis lies
        period = 2 * (size - 1 + 2 * beyond)
        position = abs(position + beyond - period * ((position + beyond) / period).round()) - beyond
    return position.clip(0, size - 1)


def bilinear(image: jax.Array, rows: jax.Array, columns: jax.Array, border: Border = "mirror") -> jax.Array:
    """SciPy's `map_coordinates(order=1)`. One index a position serves all four neighbours and all channels."""
    height, width, channels = image.shape
    (top, down), (left, right) = _cell(rows, height, border), _cell(columns, width, border)
    pixels, index = image.reshape(-1, channels), top * width + left
    below, beside = width * (height > 1), int(width > 1)
    count = len(pixels) - below - beside
    a, b, c, d = (
        pixels[step : step + count].at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
        for step in (0, beside, below, below + beside)
    )
    down, right = (x[..., None].astype(image.dtype) for x in (down, right))
    return (1 - down) * ((1 - right) * a + right * b) + down * ((1 - right) * c + right * d)


def _cell(position: jax.Array, size: int, border: Border) -> tuple[jax.Array, jax.Array]:
    """The pixel before each position, never the last one, and how far past it the position lies."""
    position = fold(position, size, border)
    start = jnp.minimum(jnp.floor(position), max(size - 2, 0))
    return start.astype(jnp.int32), position - start


def pixel_grid(height: int, width: int) -> tuple[jax.Array, jax.Array]:
    rows, columns = jnp.indices((height, width), jnp.float32)
    return rows, columns
