"""Mixup (Zhang et al., 2018)."""

import jax
import jax.numpy as jnp

from calib_jax._core.checks import as_float, as_numbers, as_scalar, check_shape, is_concrete
from calib_jax._core.images import as_float_images
from calib_jax._core.types import ArrayLike


def mixup(key: jax.Array, images: jax.Array, targets: jax.Array, *, alpha: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Blend each example of a batch with a random partner: g x + (1 - g) x', and the same for targets.

    Each example draws its own g from Beta(alpha, alpha), as in eq. 1 of Rahaman and Thiery.

    Args:
        key: a JAX random key.
        images: [B, ...].
        targets: [B, C], one-hot or soft.
        alpha: 0 switches mixup off.

    Examples:
        >>> images, targets = cj.augment.mixup(jax.random.key(0), jnp.ones((4, 8, 8, 3)), jnp.eye(4), alpha=1.0)
        >>> bool(jnp.allclose(targets.sum(axis=1), 1))
        True
    """
    alpha = as_scalar("alpha", alpha, 0)
    images, targets = as_float_images(as_numbers("images", images)), as_float(as_numbers("targets", targets))
    check_shape("targets", targets, (len(images), None), f"[{len(images)}, C] (see jax.nn.one_hot)")
    if is_concrete(alpha) and alpha == 0:
        return images, targets
    share_key, partner_key = jax.random.split(key)
    share = jax.random.beta(share_key, alpha, alpha, (len(images),), jnp.float32)
    share = jnp.where(alpha == 0, 1, share)  # Beta(0, 0) is NaN
    partner = jax.random.permutation(partner_key, len(images))

    def blend(x: jax.Array) -> jax.Array:
        return x + (1 - share).reshape(-1, *[1] * (x.ndim - 1)) * (x[partner] - x)

    return blend(images), blend(targets)
