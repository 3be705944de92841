"""Checking images, and scaling them to [0, 1]."""

from typing import Any, Protocol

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
