"""Reading one image at real-valued positions."""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Border = Literal["mirror", "reflect", "edge"]


class Points(NamedTuple):
    """Places in an image, as shares of its height and width."""

    y: jax.Array
    x: jax.Array

    def inside(self) -> jax.Array:
        return (self.y > 0) & (self.y < 1) & (self.x > 0) & (self.x < 1)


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


def cubic(image: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """SciPy's `map_coordinates(order=3, mode="mirror")`: the cubic spline through the pixels.

    Halfway between pixels it keeps 97% of a pattern four pixels long, where `bilinear` keeps 71%.
    """
    height, width, channels = image.shape
    down, across = (_spline_filter(side).astype(image.dtype) for side in (height, width))
    knots = jnp.einsum("ih,hwc,jw->ijc", down, image, across, precision="highest").reshape(-1, channels)
    (top, below), (left, beside) = _cell(rows, height, "mirror"), _cell(columns, width, "mirror")
    index, stride = top * (width + 3) + left, width + 3

    def along_row(start: int) -> Any:
        taps = (
            knots[start + step :].at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
            for step in range(4)
        )
        return sum(weight * tap for weight, tap in zip(_spline_weights(beside), taps, strict=True))

    lines = (weight * along_row(row * stride) for row, weight in enumerate(_spline_weights(below)))
    return jnp.asarray(sum(lines), image.dtype)


@functools.cache
def _spline_filter(size: int) -> np.ndarray:
    """The matrix from a line of pixels to its spline's coefficients, with one more before it and two after."""
    mirrored = np.eye(size)[np.pad(np.arange(size), (1, 2), mode="reflect")]
    matrix = mirrored @ np.linalg.inv((mirrored[:size] + 4 * mirrored[1 : size + 1] + mirrored[2 : size + 2]) / 6)
    return np.where(np.abs(matrix) < 1e-18, 0, matrix)  # denormal numbers are slow


def _spline_weights(past: jax.Array) -> tuple[jax.Array, ...]:
    t, s = past[..., None], 1 - past[..., None]
    return s**3 / 6, 2 / 3 - t * t * (1 - t / 2), 2 / 3 - s * s * (1 - s / 2), t**3 / 6


def _cell(position: jax.Array, size: int, border: Border) -> tuple[jax.Array, jax.Array]:
    """The pixel before each position, never the last one, and how far past it the position lies."""
    position = fold(position, size, border)
    start = jnp.minimum(jnp.floor(position), max(size - 2, 0))
    return start.astype(jnp.int32), position - start


def pixel_grid(height: int, width: int) -> tuple[jax.Array, jax.Array]:
    rows, columns = jnp.indices((height, width), jnp.float32)
    return rows, columns
