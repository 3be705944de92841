"""Checking images, scaling them to [0, 1], and reading them at real-valued positions."""

import functools
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.backend import summarised
from calib_jax._core.checks import as_numbers, check_shape, is_concrete
from calib_jax._core.numerics import nan_unless
from calib_jax._core.waiting import when_known

_OVERSHOOT = 0.5  # an earlier step, such as added noise, may leave [0, 1] by this much
_RESCALE = "Divide by 255, and move any mean and deviation normalisation into the model function."


class Images(Protocol):
    """An [N, H, W, channels] array, or anything with that shape that an index array can read from."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> Any: ...

    def __getitem__(self, indices: Any, /) -> Any: ...


def check_images(images: Images) -> None:
    """Raise unless `images` is a non-empty stack of uint8 images or of floats in [0, 1]."""
    shape = getattr(images, "shape", None)
    if shape is None:
        raise TypeError(f"images must be an array [N, H, W, channels], got {type(images).__name__}.")
    if len(shape) != 4 or 0 in shape:
        raise ValueError(
            f"images must have a non-empty shape [N, H, W, channels], got {tuple(shape)}. "
            "Grey images need a last axis of size 1."
        )
    if images.dtype == np.uint8:
        return
    if not jnp.issubdtype(images.dtype, jnp.floating):
        raise TypeError(f"images must be uint8 or floats in [0, 1], got {images.dtype}.")
    if isinstance(images, np.ndarray | jax.Array) and not isinstance(images, jax.core.Tracer):
        with jax.ensure_compile_time_eval():
            when_known(in_unit_range(images), _raise_unless_in_range)


def _raise_unless_in_range(in_range: np.ndarray) -> None:
    if not in_range.all():
        raise ValueError(f"images must lie in [0, 1], but image {in_range.argmin()} does not. {_RESCALE}")


def in_unit_range(images: Any, slack: float = 1e-3) -> Any:
    """Whether each float image lies in [0, 1], by default give or take the rounding of a resize."""
    return ((images >= -slack) & (images <= 1 + slack)).all(axis=(-3, -2, -1))


def as_image(image: Any) -> jax.Array:
    """One image for an augmentation, as floats. On another scale it is an error."""
    image = as_numbers("image", image)
    check_shape("image", image, (None, None, None), "[H, W, channels] (use jax.vmap for a batch)")
    height, width, channels = image.shape
    if channels > 4 and height != width and (height <= 4 or height < width == channels):
        raise ValueError(
            f"Images must have their channels last, but one has shape {image.shape}. For [N, channels, H, W], pass "
            "images.transpose(0, 2, 3, 1), and transpose back inside a model that wants channels first."
        )
    can_be_checked = image.dtype != np.uint8 and is_concrete(image)
    if can_be_checked and not summarised(lambda x: in_unit_range(x, _OVERSHOOT), image):
        raise ValueError(f"image must be uint8 or lie in [0, 1], but does not. {_RESCALE}")
    return as_float_images(image)


@jax.jit
def nan_where_out_of_range(sampled: jax.Array, view: jax.Array | None = None) -> jax.Array:
    """A view, by default the `sampled` pixels themselves, with NaN where those are on another scale.

    This is for traced images, which `as_image` cannot check. A pass over the whole image would double the time.
    """
    return nan_unless(jnp.abs(sampled - 0.5) <= 0.5 + _OVERSHOOT, sampled if view is None else view)


def as_float_images(images: Any) -> jax.Array:
    """Scale uint8 to [0, 1] and promote half precision."""
    images = jnp.asarray(images)
    if images.dtype == jnp.uint8:
        return images.astype(jnp.float32) / 255
    return images.astype(jnp.promote_types(images.dtype, jnp.float32))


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
