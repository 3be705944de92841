"""Warping a segmenter's output for a view back onto the original image."""

import jax
import jax.numpy as jnp

from calib_jax._core.numerics import finite, is_log_of_zero
from calib_jax._runtime.resample import Points, bilinear, pixel_grid
from calib_jax.augment._compose import carry
from calib_jax.base import Augment


def warped_back(
    augment: Augment, size: tuple[int, ...], key: jax.Array, logits: jax.Array, clean: jax.Array
) -> jax.Array:
    """A view's logits [H, W, C] at the original's pixels. Those that the view cut off keep the `clean` logits.

    The logits may be coarser than the image, whose height and width are `size`.
    """
    height, width, _ = clean.shape
    rows, columns = pixel_grid(height, width)
    points = carry(augment, key, Points((rows + 0.5) / height, (columns + 0.5) / width), size)
    seen = points.inside()
    y, x = (_position(jnp.where(seen, share, 0), side) for share, side in zip(points, logits.shape, strict=False))
    values = bilinear(finite(logits), y, x, "edge")
    return jnp.where(seen[..., None], jnp.where(is_log_of_zero(values), -jnp.inf, values), clean)


def _position(share: jax.Array, side: int) -> jax.Array:
    """In pixels. Rounding must not mix a neighbour into a pixel that has moved whole."""
    position = share * side - 0.5
    return jnp.where(jnp.abs(position - position.round()) < 1e-3, position.round(), position)
