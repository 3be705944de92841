"""A network that trains in few epochs, after Jordan, 94% on CIFAR-10 in 3.29 seconds on a single GPU, 2024."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from calib_jax._core.backend import by_backend
from calib_jax.models._layers import Conv, batch_norm, can_be_cut, convolve, max_pool, windows

_LEAST_VARIANCE = 5e-4  # so that whitening does not blow up what the images hardly hold
_gelu = jax.checkpoint(nn.gelu)  # computing it again for the gradient is quicker than storing its steps


class QuickCNN(nn.Module):
    width: tuple[int, ...]
    dropout: float

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        def activate(x: jax.Array) -> jax.Array:
            return _gelu(batch_norm(x, train, momentum=0.6, use_scale=False))

        x = _Whitening(name="whitening")(x, train)
        for width in self.width:
            x = activate(max_pool(Conv(width, even=True, kernel_init=_partly_identity)(x)))
            x = activate(Conv(width, kernel_init=_partly_identity)(x))
            x = nn.Dropout(self.dropout, broadcast_dims=(1, 2))(x, deterministic=not train)
        return x.max(axis=(1, 2))


class _Whitening(nn.Module):
    """A convolution that decorrelates 2x2 patches, followed by a trained bias.

    Its filters come from the first batch that it trains on, since `init` often sees made-up images. They lie with
    BatchNorm's statistics, which every training loop carries along and stores.
    """

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        size = 4 * x.shape[-1]
        filters: Any = self.variable("batch_stats", "filters", jnp.eye, size, dtype=jnp.float32)
        fitted = self.variable("batch_stats", "fitted", jnp.zeros, (), jnp.float32)
        if train and not self.is_initializing():
            # Computed in every step, which costs less than making an accelerator wait for a branch.
            filters.value = jnp.where(fitted.value > 0, filters.value, _whitening_filters(jax.lax.stop_gradient(x)))
            fitted.value = jnp.ones_like(fitted.value)
        kernel = jnp.concatenate([filters.value, -filters.value], axis=1).reshape(2, 2, -1, 2 * size)
        bias = self.param("bias", nn.initializers.zeros, (2 * size,), jnp.float32)
        # At full size, a loop over images adds up the gradient of the bias, and sums over its positions only once.
        bias = jnp.broadcast_to(bias, (1, x.shape[1] - 1, x.shape[2] - 1, 2 * size)).astype(x.dtype)

        @jax.checkpoint
        def whitened(x: jax.Array) -> jax.Array:
            return nn.gelu(convolve(x, kernel.astype(x.dtype), 1, ((0, 0), (0, 0))) + bias)

        def image_by_image(x: jax.Array) -> jax.Array:  # these are the largest maps, and so stay in a CPU's cache
            return jax.lax.map(lambda image: whitened(image[None])[0], x)

        return by_backend(x, cpu=image_by_image, accelerator=whitened) if can_be_cut(x) else whitened(x)


def _whitening_filters(x: jax.Array) -> jax.Array:
    patches = jnp.concatenate(windows(x.astype(jnp.float32), 2, 2), axis=-1).reshape(-1, 4 * x.shape[-1])
    variances, directions = jnp.linalg.eigh(jnp.matmul(patches.T, patches, precision="highest") / patches.shape[0])
    # An eigenvector's sign is arbitrary, and would otherwise differ between devices.
    signs = jnp.where(jnp.sqrt(jnp.arange(len(directions), dtype=jnp.float32)) @ directions < 0, -1, 1)
    return directions * signs.reshape(1, -1) * jax.lax.rsqrt(jnp.abs(variances) + _LEAST_VARIANCE).reshape(1, -1)


def _partly_identity(key: jax.Array, shape: tuple[int, ...], dtype: jnp.dtype) -> jax.Array:
    """PyTorch's default weights, except that the first filters each pass one input channel on."""
    size, _, inputs, outputs = shape
    identity = jnp.zeros(shape, dtype).at[size // 2, size // 2].set(jnp.eye(inputs, outputs, dtype=dtype))
    random = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")(key, shape, dtype)
    return jnp.where(jnp.arange(outputs).reshape(1, 1, 1, -1) < inputs, identity, random)
