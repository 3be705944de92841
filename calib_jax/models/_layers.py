"""Layers with PyTorch's padding conventions, written the way each backend runs them fastest."""

import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from calib_jax._core.backend import by_backend

Padding = tuple[tuple[int, int], ...]  # before and after, for the rows and for the columns
# XLA's CPU convolution is up to 60 times slower than a matrix product on maps this small.
_PATCHES_UP_TO = 4 * 4
_POSITIONS_A_PIECE = 1024  # so that their patches stay in a CPU's cache


def windows(x: jax.Array, size: int, stride: int) -> list[jax.Array]:
    """For each position in a size x size window, what it holds at every step across the map."""
    rows, columns = ((side - size) // stride * stride + 1 for side in x.shape[1:3])
    return [
        jax.lax.slice(x, (0, i, j, 0), (x.shape[0], i + rows, j + columns, x.shape[3]), (1, stride, stride, 1))
        for i in range(size)
        for j in range(size)
    ]


def _pad(x: jax.Array, padding: Padding, value: float = 0) -> jax.Array:
    return jnp.pad(x, ((0, 0), *padding, (0, 0)), constant_values=value)


@functools.partial(jax.jit, static_argnums=(2, 3), inline=True)  # so that layers of one shape share a trace
def convolve(x: jax.Array, kernel: jax.Array, stride: int, padding: Padding) -> jax.Array:
    on_cpu, directly = (functools.partial(way, stride=stride, padding=padding) for way in (_on_cpu, _directly))
    return by_backend(x, kernel, cpu=on_cpu, accelerator=directly)


def _directly(x: jax.Array, kernel: jax.Array, stride: int, padding: Padding) -> jax.Array:
    return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def _patches(x: jax.Array, size: int, stride: int, padding: Padding) -> jax.Array:
    return jnp.concatenate(windows(_pad(x, padding), size, stride), axis=-1)


def can_be_cut(batch: jax.Array) -> bool:
    """Into pieces for a loop: it has a known number of rows, and no explicit sharding."""
    return isinstance(batch.shape[0], int) and batch.shape[0] > 0 and not any(jax.typeof(batch).sharding.spec)


def _on_cpu(x: jax.Array, kernel: jax.Array, stride: int, padding: Padding) -> jax.Array:
    if len(kernel) > 2 and x.shape[1] * x.shape[2] > _PATCHES_UP_TO * stride**2:
        return (_with_derivative_in_pieces if can_be_cut(x) else _directly)(x, kernel, stride, padding)
    patches = _patches(x, len(kernel), stride, padding)
    products = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(-1, kernel.shape[-1])
    return products.reshape(*patches.shape[:3], kernel.shape[-1])


_with_derivative_in_pieces = jax.custom_jvp(_directly, nondiff_argnums=(2, 3))


@functools.partial(_with_derivative_in_pieces.defjvp, symbolic_zeros=True)
def _derivative(stride: int, padding: Padding, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """XLA's own gradient of a kernel takes the whole batch at once, and two to four times as long."""
    x, kernel = primals
    output = _directly(x, kernel, stride, padding)
    count = -(-len(x) * math.prod(output.shape[1:3]) // _POSITIONS_A_PIECE)
    count = next((n for n in range(count, 2 * count) if len(x) % n == 0), min(count, len(x)))

    def in_pieces(x: jax.Array, kernel: jax.Array) -> jax.Array:
        filters = kernel.reshape(-1, kernel.shape[-1]).T  # this way round, the gradient transposes the smaller matrix

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def piece(x: jax.Array) -> jax.Array:
            return (filters @ _patches(x, len(kernel), stride, padding).reshape(-1, filters.shape[1]).T).T

        pieces = jnp.pad(x, [(0, -len(x) % count)] + [(0, 0)] * 3).reshape(count, -1, *x.shape[1:])
        return jax.lax.map(piece, pieces).reshape(-1, *output.shape[1:])[: len(x)]

    def at_once(x: jax.Array, kernel: jax.Array) -> jax.Array:
        """The gradient swaps the kernel's axes back. In a loop, XLA takes ten times as long with any other order."""
        layout = ("NHWC", "HWOI", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel.swapaxes(2, 3), (1, 1), padding, dimension_numbers=layout)

    by_input = in_pieces if stride > 1 else at_once
    terms = [] if isinstance(tangents[0], SymbolicZero) else [by_input(tangents[0], kernel)]
    terms += [] if isinstance(tangents[1], SymbolicZero) else [in_pieces(x, tangents[1])]
    return output, functools.reduce(jnp.add, terms)


class Conv(nn.Module):
    features: int
    size: int = 3
    stride: int = 1
    padded: bool = True
    even: bool = False  # leave out an odd last row and column, which a pool would drop
    use_bias: bool = False
    kernel_init: Callable = nn.initializers.he_normal()

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (self.size, self.size, x.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape, jnp.float32).astype(x.dtype)
        padding = self.size // 2 if self.padded else 0
        x = convolve(x, kernel, self.stride, tuple((padding, padding - self.even * n % 2) for n in x.shape[1:3]))
        if self.use_bias:
            bias = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
            x += bias.astype(x.dtype).reshape(1, 1, 1, -1)
        return x


def batch_norm(x: jax.Array, train: bool, name: str | None = None, momentum: float = 0.9, **options: Any) -> jax.Array:
    # Linen's default momentum of 0.99 is too slow for short runs.
    return nn.BatchNorm(not train, momentum=momentum, dtype=x.dtype, name=name, **options)(x)


def max_pool(x: jax.Array, size: int = 2, padding: int = 0) -> jax.Array:
    """Max pooling with stride 2."""

    def by_slices(x: jax.Array) -> jax.Array:  # on a CPU, the gradient of reduce_window is slow
        return functools.reduce(jnp.maximum, windows(_pad(x, ((padding, padding),) * 2, -jnp.inf), size, 2))

    def by_reduce_window(x: jax.Array) -> jax.Array:
        return nn.max_pool(x, (size, size), (2, 2), [(padding, padding)] * 2)

    return by_backend(x, cpu=jax.checkpoint(by_slices), accelerator=by_reduce_window)
