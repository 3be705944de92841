"""Layers with PyTorch's padding conventions, written the way each backend runs them fastest."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from calib_jax._core.backend import by_backend

# XLA's CPU convolution is up to 60 times slower than a matrix product on maps this small.
_PATCHES_UP_TO = 8 * 8


def windows(x: jax.Array, size: int, stride: int) -> list[jax.Array]:
    """For each position in a size x size window, what it holds at every step across the map."""
    rows, columns = ((side - size) // stride * stride + 1 for side in x.shape[1:3])
    return [
        jax.lax.slice(x, (0, i, j, 0), (x.shape[0], i + rows, j + columns, x.shape[3]), (1, stride, stride, 1))
        for i in range(size)
        for j in range(size)
    ]


def _pad(x: jax.Array, padding: int, value: float = 0) -> jax.Array:
    return jnp.pad(x, ((0, 0), (padding, padding), (padding, padding), (0, 0)), constant_values=value)


@functools.partial(jax.jit, static_argnums=(2, 3), inline=True)  # so that layers of one shape share a trace
def _convolve(x: jax.Array, kernel: jax.Array, stride: int, padding: int) -> jax.Array:
    size, _, _, features = kernel.shape

    def directly(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.lax.conv_general_dilated(
            x, kernel, (stride,) * 2, [(padding, padding)] * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )

    def by_patches(x: jax.Array, kernel: jax.Array) -> jax.Array:
        patches = jnp.concatenate(windows(_pad(x, padding), size, stride), axis=-1)
        products = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(-1, features)
        return products.reshape(*patches.shape[:3], features)

    if size > 1 and x.shape[1] * x.shape[2] > _PATCHES_UP_TO * stride**2:
        return directly(x, kernel)
    return by_backend(x, kernel, cpu=by_patches, accelerator=directly)


class Conv(nn.Module):
    features: int
    size: int = 3
    stride: int = 1
    padded: bool = True
    use_bias: bool = False
    kernel_init: Callable = nn.initializers.he_normal()

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (self.size, self.size, x.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape, jnp.float32).astype(x.dtype)
        padding = self.size // 2 if self.padded else 0
        x = _convolve(x, kernel, self.stride, padding)
        if self.use_bias:
            bias = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
            x += bias.astype(x.dtype).reshape(1, 1, 1, -1)
        return x


def batch_norm(x: jax.Array, train: bool, name: str | None = None, **options: Any) -> jax.Array:
    # Linen's default momentum of 0.99 is too slow for short runs.
    return nn.BatchNorm(not train, momentum=0.9, dtype=x.dtype, name=name, **options)(x)


def max_pool(x: jax.Array, size: int = 2, padding: int = 0) -> jax.Array:
    """Max pooling with stride 2."""

    def by_slices(x: jax.Array) -> jax.Array:  # on a CPU, the gradient of reduce_window is slow
        return functools.reduce(jnp.maximum, windows(_pad(x, padding, -jnp.inf), size, 2))

    def by_reduce_window(x: jax.Array) -> jax.Array:
        return nn.max_pool(x, (size, size), (2, 2), [(padding, padding)] * 2)

    return by_backend(x, cpu=by_slices, accelerator=by_reduce_window)
