"""Looking a corruption up and running it.

Its arguments at severities 1 to 5 are from hendrycks/robustness (commit 8190fe3, Apache-2.0).
"""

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
from calib_jax.corruptions._filters import grey, truncate

# CIFAR-C, 32 px
SMALL: dict[str, list[Any]] = {
    "gaussian_noise": [0.04, 0.06, 0.08, 0.09, 0.1],
    "shot_noise": [500, 250, 100, 75, 50],
    "impulse_noise": [0.01, 0.02, 0.03, 0.05, 0.07],
    "speckle_noise": [0.06, 0.1, 0.12, 0.16, 0.2],
    "gaussian_blur": [0.4, 0.6, 0.7, 0.8, 1],
    "glass_blur": [(0.05, 1, 1), (0.25, 1, 1), (0.4, 1, 1), (0.25, 1, 2), (0.4, 1, 2)],
    "defocus_blur": [(0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1)],
    "motion_blur": [(6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)],
    "zoom_blur": [(7, 0.01), (12, 0.01), (16, 0.01), (21, 0.01), (26, 0.01)],
    "fog": [(0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75)],
    "frost": [(1, 0.2), (1, 0.3), (0.9, 0.4), (0.85, 0.4), (0.75, 0.45)],
    "snow": [
        (0.1, 0.2, 1, 0.6, 8, 3, 0.95),
        (0.1, 0.2, 1, 0.5, 10, 4, 0.9),
        (0.15, 0.3, 1.75, 0.55, 10, 4, 0.9),
        (0.25, 0.3, 2.25, 0.6, 12, 6, 0.85),
        (0.3, 0.3, 1.25, 0.65, 14, 12, 0.8),
    ],
    "spatter": [
        (0.62, 0.1, 0.7, 0.7, 0.5, 0),
        (0.65, 0.1, 0.8, 0.7, 0.5, 0),
        (0.65, 0.3, 1, 0.69, 0.5, 0),
        (0.65, 0.1, 0.7, 0.69, 0.6, 1),
        (0.65, 0.1, 0.5, 0.68, 0.6, 1),
    ],
    "contrast": [0.75, 0.5, 0.4, 0.3, 0.15],
    "brightness": [0.05, 0.1, 0.15, 0.2, 0.3],
    "saturate": [(0.3, 0), (0.1, 0), (1.5, 0), (2, 0.1), (2.5, 0.2)],
    "jpeg_compression": [80, 65, 58, 50, 40],
    "pixelate": [0.95, 0.9, 0.85, 0.75, 0.65],
    "elastic_transform": [
        (0, 0, 2.56),
        (1.6, 6.4, 2.24),
        (2.56, 1.92, 1.92),
        (3.2, 1.28, 1.6),
        (3.2, 0.96, 0.96),
    ],
}

# ImageNet-C, 224 px
LARGE: dict[str, list[Any]] = {
    "gaussian_noise": [0.08, 0.12, 0.18, 0.26, 0.38],
    "shot_noise": [60, 25, 12, 5, 3],
    "impulse_noise": [0.03, 0.06, 0.09, 0.17, 0.27],
    "speckle_noise": [0.15, 0.2, 0.35, 0.45, 0.6],
    "gaussian_blur": [1, 2, 3, 4, 6],
    "glass_blur": [(0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)],
    "defocus_blur": [(3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5)],
    "motion_blur": [(10, 3), (15, 5), (15, 8), (15, 12), (20, 15)],
    "zoom_blur": [(12, 0.01), (16, 0.01), (11, 0.02), (13, 0.02), (11, 0.03)],
    "fog": [(1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4)],
    "frost": [(1, 0.4), (0.8, 0.6), (0.7, 0.7), (0.65, 0.7), (0.6, 0.75)],
    "snow": [
        (0.1, 0.3, 3, 0.5, 10, 4, 0.8),
        (0.2, 0.3, 2, 0.5, 12, 4, 0.7),
        (0.55, 0.3, 4, 0.9, 12, 8, 0.7),
        (0.55, 0.3, 4.5, 0.85, 12, 8, 0.65),
        (0.55, 0.3, 2.5, 0.85, 12, 12, 0.55),
    ],
    "spatter": [
        (0.65, 0.3, 4, 0.69, 0.6, 0),
        (0.65, 0.3, 3, 0.68, 0.6, 0),
        (0.65, 0.3, 2, 0.68, 0.5, 0),
        (0.65, 0.3, 1, 0.65, 1.5, 1),
        (0.67, 0.4, 1, 0.65, 1.5, 1),
    ],
    "contrast": [0.4, 0.3, 0.2, 0.1, 0.05],
    "brightness": [0.1, 0.2, 0.3, 0.4, 0.5],
    "saturate": [(0.3, 0), (0.1, 0), (2, 0), (5, 0.1), (20, 0.2)],
    "jpeg_compression": [25, 18, 15, 10, 7],
    "pixelate": [0.6, 0.5, 0.4, 0.3, 0.25],
    "elastic_transform": [
        (488, 170.8, 24.4),
        (488, 19.52, 48.8),
        (12.2, 2.44, 4.88),
        (17.08, 2.44, 4.88),
        (29.28, 2.44, 4.88),
    ],
}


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
    """Corrupt one image.

    Args:
        key: a JAX random key.
        image: [H, W, 1 or 3] of any size, floats in [0, 1] or uint8. Use `jax.vmap` for a batch.
        name: one of `NAMES`. Static under `jit`, like `severity`.
        severity: 1 to 5.
        constants: those of CIFAR-C ("small") or ImageNet-C ("large"). The default is "small" up to 64 px.
        frost_photos: RGB photographs for "frost" to crop from. Without any, a texture is generated.

    Returns:
        Floats in [0, 1], in the shape of the image, truncated to 256 levels as the released sets are.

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
