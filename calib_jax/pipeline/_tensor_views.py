"""Views of images as a model of another framework takes them: channels first or last, and on any scale."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.backend import on_accelerator
from calib_jax._core.compiling import compiled
from calib_jax._core.tensors import is_tensor, without_tensor
from calib_jax._runtime.pytorch import tensor_like
from calib_jax.base import Augment
from calib_jax.tta._views import augmented

_MOST_CHANNELS = 4


def can_have_views(batch: Any) -> bool:
    return len(getattr(batch, "shape", ())) == 4


def looks_like_images(batch: Any) -> bool:
    has_pixels = "float" in str(getattr(batch, "dtype", "")) or "uint8" in str(getattr(batch, "dtype", ""))
    return can_have_views(batch) and has_pixels and min(batch.shape[1], batch.shape[3]) <= _MOST_CHANNELS


def views_like(batch: Any, key: jax.Array, views: Mapping[int, Augment]) -> Iterator[Any]:
    """Each view of the batch, with its layout, scale and type.

    A view takes values in [0, 1], and the normalisation is not known. So each channel of each image that leaves that
    range is squeezed into it, and stretched back afterwards. For flips, shifts and warps that changes nothing.
    """
    values = without_tensor(batch)
    xp: Any = jnp if on_accelerator(values) else np
    values = xp.asarray(values)
    channel_axis = 3 if values.shape[3] <= _MOST_CHANNELS < values.shape[1] else 1
    images = xp.moveaxis(values, channel_axis, 3).astype(np.float32)
    low = xp.minimum(images.min(axis=(1, 2), keepdims=True), 0)
    span = xp.maximum(images.max(axis=(1, 2), keepdims=True), 255 if values.dtype == np.uint8 else 1) - low
    squeezed = jax.device_put((images - low) / span)
    for number, augment in views.items():
        view = xp.asarray(compiled(augmented, (key, np.zeros(len(images), int), number), squeezed, augment=augment))
        view = xp.moveaxis(low + span * view, 3, channel_axis)
        view = view.round().clip(0, 255) if values.dtype == np.uint8 else view
        view = np.ascontiguousarray(view) if xp is np else view
        yield tensor_like(batch, view) if is_tensor(batch) else view.astype(values.dtype)
