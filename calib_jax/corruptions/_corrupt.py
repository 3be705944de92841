"""Looking a corruption up and running it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp

from calib_jax._core.checks import as_numbers, check_count
from calib_jax._core.images import as_image, check_images, in_unit_range
from calib_jax._core.numerics import nan_unless
from calib_jax._core.types import Array, ArrayLike
from calib_jax.corruptions import _blur, _digital, _weather
from calib_jax.corruptions._constants import LARGE, SMALL
from calib_jax.corruptions._filters import grey, truncate

NAMES = tuple(SMALL)
"""The corruptions that `corrupt` takes."""
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    name: getattr(family, name) for name in NAMES for family in (_blur, _digital, _weather) if hasattr(family, name)
}
_NEED_COLOUR = ("frost", "snow", "spatter", "brightness", "saturate", "jpeg_compression")


def corrupt(
    key: Array,
    image: ArrayLike,
    name: str,
    severity: int,
    *,
    constants: Literal["small", "large"] | None = None,
    frost_photos: Sequence[ArrayLike] = (),
) -> Array:
    """Corrupt one image. The result is in [0, 1], truncated to 256 levels as the released sets are.

    Args:
        key: a JAX random key.
        image: [H, W, 1 or 3] of any size, floats in [0, 1] or uint8. Use `jax.vmap` for a batch.
        name: one of `NAMES`. Static under `jit`, like `severity`.
        severity: 1 to 5.
        constants: those of CIFAR-C ("small") or ImageNet-C ("large"). The default is "small" up to 64 px.
        frost_photos: RGB photographs for "frost" to crop from. Without any, a texture is generated.

    Examples:
        >>> cj.corruptions.corrupt(jax.random.key(0), jnp.ones((32, 32, 3)), "fog", 3).shape
        (32, 32, 3)
    """
    if name not in NAMES:
        raise ValueError(f"name must be one of {', '.join(NAMES)}; got {name!r}.")
    check_count("severity", severity)
    if severity > 5:
        raise ValueError(f"severity must be 1 to 5, got {severity}.")
    if constants not in ("small", "large", None):
        raise ValueError(f"constants must be 'small', 'large' or None, got {constants!r}.")
    raw = as_numbers("image", image)
    image = as_image(raw)
    check_images(raw[None])
    if image.shape[-1] not in (1, 3):
        raise ValueError(f"image must have 1 or 3 channels, got shape {image.shape}.")
    small = min(image.shape[:2]) <= 64 if constants is None else constants == "small"
    photos = tuple(map(as_image, frost_photos)) if name == "frost" else ()
    return _corrupt(key, image, photos, name, int(severity), small)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _corrupt(key: Array, image: Array, photos: tuple[Array, ...], name: str, severity: int, small: bool) -> Array:
    arguments = (SMALL if small else LARGE)[name][severity - 1]
    options: dict[str, dict[str, Any]] = {"fog": {"small": small}, "frost": {"small": small, "photos": photos}}
    widened = image.shape[-1] == 1 and name in _NEED_COLOUR
    source = (image.repeat(3, axis=-1) if widened else image).astype(jnp.float32).clip(0, 1)
    result = _FUNCTIONS[name](
        key, source, *(arguments if isinstance(arguments, tuple) else (arguments,)), **options.get(name, {})
    )
    result = truncate(grey(result.clip(0, 1)) if widened else result)
    return nan_unless(in_unit_range(image), result).astype(image.dtype)
