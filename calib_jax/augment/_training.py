"""Augmentations for training: policies for one image, and mixup (Zhang et al., 2018) for a batch."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp

from calib_jax._core.calling import as_arrays, scaled
from calib_jax._core.checks import as_float, as_numbers, as_scalar, check_count, check_range, check_shape, is_concrete
from calib_jax._core.frozen import settings
from calib_jax._core.images import as_image, bilinear, nan_where_out_of_range, pixel_grid
from calib_jax._core.rows import count_rows, map_parts
from calib_jax._core.types import ArrayLike


@settings("crop_and_flip")
@dataclasses.dataclass(frozen=True, kw_only=True)
class CropAndFlip:
    """Shift by up to `pad` whole pixels, repeating the edge, and flip left to right with `flip_prob`."""

    pad: int = 4
    flip_prob: float = 0.5

    def __post_init__(self) -> None:
        check_count("pad", self.pad, least=0)
        check_range("flip_prob", self.flip_prob, 0, 1)

    def __call__(self, key: jax.Array, image: jax.Array) -> jax.Array:
        image = as_image(image)
        height, width, _ = image.shape
        draws = jax.random.uniform(key, (3,), jnp.float32)
        down, right = (draws[:2] * (2 * self.pad + 1)).astype(jnp.int32) - self.pad
        columns = jnp.where(draws[2] < self.flip_prob, jnp.arange(width)[::-1], jnp.arange(width))
        view = image[(jnp.arange(height) + down).clip(0, height - 1)][:, (columns + right).clip(0, width - 1)]
        return nan_where_out_of_range(view)


@settings("rahaman_policy")
@dataclasses.dataclass(frozen=True, kw_only=True)
class RahamanPolicy(CropAndFlip):
    """The CIFAR training policy of Rahaman and Thiery: crop, flip, colour changes and cutout.

    Attributes:
        cutout: the side in pixels of a square that is hidden.
        gamma: the range of the exponent applied to the image.
        channel_scale: each channel is multiplied by 1 +- this.
        channel_shift: and then moved by +- this.
        cutout_fill: "mean" fills the square with its own mean before the colours change, as the authors do. "grey"
            sets it to mid-grey after.
    """

    pad: int = 5
    cutout: int = 12
    gamma: tuple[float, float] = (0.4, 1.4)
    channel_scale: float = 0.2
    channel_shift: float = 0.1
    cutout_fill: Literal["grey", "mean"] = "grey"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("cutout", self.cutout, least=0)
        check_range("gamma[0]", self.gamma[0], 1e-3, self.gamma[1])
        check_range("channel_scale", self.channel_scale, 0, 1)
        check_range("channel_shift", self.channel_shift, 0, 1)
        if self.cutout_fill not in ("grey", "mean"):
            raise ValueError(f"cutout_fill must be 'grey' or 'mean', got {self.cutout_fill!r}.")

    def __call__(self, key: jax.Array, image: jax.Array) -> jax.Array:
        crop_key, colour_key, key = jax.random.split(key, 3)
        image = super().__call__(crop_key, image)
        height, width, channels = image.shape
        scale, shift = jax.random.uniform(colour_key, (2, 1, 1, channels), jnp.float32, -1, 1)
        draws = jax.random.uniform(key, (3,), jnp.float32)
        rows, columns = pixel_grid(height, width)
        rows -= jnp.floor(draws[1] * max(height - self.cutout + 1, 1))
        columns -= jnp.floor(draws[2] * max(width - self.cutout + 1, 1))
        hidden = (rows >= 0) & (rows < self.cutout) & (columns >= 0) & (columns < self.cutout)
        hidden = hidden[..., None] & ~jnp.isnan(image)
        if self.cutout_fill == "mean":
            image = jnp.where(hidden, image.mean(axis=(0, 1), where=hidden, keepdims=True), image)
        image = image ** (self.gamma[0] + draws[0] * (self.gamma[1] - self.gamma[0]))
        image = (image * (1 + scale * self.channel_scale) + shift * self.channel_shift).clip(0, 1)
        return jnp.where(hidden, 0.5, image) if self.cutout_fill == "grey" else image


@settings("random_resized_crop")
@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomResizedCrop:
    """Enlarge a random window, at least `min_area` of the image and of aspect 3/4 to 4/3, and flip."""

    min_area: float = 0.35
    flip_prob: float = 0.5

    def __post_init__(self) -> None:
        check_range("min_area", self.min_area, 1e-3, 1)
        check_range("flip_prob", self.flip_prob, 0, 1)

    def __call__(self, key: jax.Array, image: jax.Array) -> jax.Array:
        image = as_image(image)
        height, width, _ = image.shape
        area, aspect, top, left, coin = jax.random.uniform(key, (5,), jnp.float32)
        side, stretch = jnp.sqrt(self.min_area + area * (1 - self.min_area)), (4 / 3) ** (aspect - 0.5)
        tall, wide = jnp.minimum(side / stretch, 1), jnp.minimum(side * stretch, 1)
        rows, columns = pixel_grid(height, width)
        columns = jnp.where(coin < self.flip_prob, width - 1 - columns, columns)
        rows = (rows + 0.5) * tall + top * (1 - tall) * height - 0.5
        columns = (columns + 0.5) * wide + left * (1 - wide) * width - 0.5
        return nan_where_out_of_range(bilinear(image, rows, columns, "edge"))


@settings("simclr_policy")
@dataclasses.dataclass(frozen=True, kw_only=True)
class SimCLRPolicy(RandomResizedCrop):
    """Resized crop, flip, colour jitter four times in five and grey one time in five (Chen et al., 2020).

    Attributes:
        strength: scales the jitter of brightness, contrast, saturation and hue.
    """

    min_area: float = 0.2
    strength: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("strength", self.strength, 0, 1)

    def __call__(self, key: jax.Array, image: jax.Array) -> jax.Array:
        import dm_pix

        crop_key, jitter_key, coin_key = jax.random.split(key, 3)
        image = super().__call__(crop_key, image)
        jitter, grey = jax.random.uniform(coin_key, (2,), jnp.float32)
        change = (jitter < 0.8) * jax.random.uniform(jitter_key, (4,), jnp.float32, -1, 1) * self.strength
        image = dm_pix.adjust_contrast(image * (1 + 0.8 * change[0]), 1 + 0.8 * change[1]).clip(0, 1)
        if image.shape[-1] != 3:
            return image
        hsv = dm_pix.rgb_to_hsv(image)
        hue, saturation = (
            (hsv[..., 0] + 0.2 * change[2]) % 1,
            (hsv[..., 1] * (1 + 0.8 * change[3])).clip(0, 1),
        )
        image = dm_pix.hsv_to_rgb(jnp.stack([hue, saturation, hsv[..., 2]], axis=-1))
        return jnp.where(grey < 0.2, dm_pix.rgb_to_grayscale(image, keep_dims=True), image).clip(0, 1)


def mixup(key: jax.Array, images: Any, targets: jax.Array, *, alpha: ArrayLike) -> tuple[Any, jax.Array]:
    """Blend each example of a batch with a random partner: g x + (1 - g) x', and the same for targets.

    Each example draws its own g from Beta(alpha, alpha), as in eq. 1 of Rahaman and Thiery.

    Args:
        key: a JAX random key.
        images: floats [B, ...], a dict or tuple of those, or uint8 images [B, H, W, channels].
        targets: [B, C], one-hot or soft.
        alpha: 0 switches mixup off.

    Returns:
        The blended inputs as floats, with uint8 images scaled to [0, 1], and the blended targets [B, C].

    Examples:
        >>> images, targets = cj.augment.mixup(jax.random.key(0), jnp.ones((4, 8, 8, 3)), jnp.eye(4), alpha=1.0)
        >>> bool(jnp.allclose(targets.sum(axis=1), 1))
        True
    """
    alpha = as_scalar("alpha", alpha, 0)
    images, targets = map_parts(_blendable, scaled(as_arrays(images))), as_float(as_numbers("targets", targets))
    count = count_rows(images)
    check_shape("targets", targets, (count, None), f"[{count}, C] (see jax.nn.one_hot)")
    if is_concrete(alpha) and alpha == 0:
        return images, targets
    share_key, partner_key = jax.random.split(key)
    share = jax.random.beta(share_key, alpha, alpha, (count,), jnp.float32)
    share = jnp.where(alpha == 0, 1, share)  # Beta(0, 0) is NaN
    partner = jax.random.permutation(partner_key, count)

    def blend(x: jax.Array) -> jax.Array:
        return x + (1 - share).reshape(-1, *[1] * (x.ndim - 1)) * (x[partner] - x)

    return jax.tree.map(blend, (images, targets))


def _blendable(name: str, part: Any) -> jax.Array:
    part = as_numbers(f"images{name}", part)
    if jnp.issubdtype(part.dtype, jnp.integer):
        raise TypeError(
            f"mixup takes floats or one array of uint8 images, but images{name} is {part.dtype} {list(part.shape)}. "
            "Convert measurements to floats, in training and in prediction alike. Token ids cannot be blended: leave "
            "mixup out, or mix their embeddings."
        )
    return as_float(part)
