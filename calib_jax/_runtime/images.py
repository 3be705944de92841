"""Checking images, and scaling them to [0, 1]."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np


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
            in_range = np.asarray(in_unit_range(images))
        if not in_range.all():
            raise ValueError(
                f"images must lie in [0, 1], but image {in_range.argmin()} does not. Divide by 255, "
                "and move any mean and deviation normalisation into the model function."
            )


def in_unit_range(images: Any) -> Any:
    """Whether each float image lies in [0, 1], give or take the rounding of a resize."""
    return ((images >= -1e-3) & (images <= 1 + 1e-3)).all(axis=(1, 2, 3))


def as_float_images(images: Any) -> jax.Array:
    """Scale uint8 to [0, 1] and promote half precision."""
    images = jnp.asarray(images)
    if images.dtype == jnp.uint8:
        return images.astype(jnp.float32) / 255
    return images.astype(jnp.promote_types(images.dtype, jnp.float32))
