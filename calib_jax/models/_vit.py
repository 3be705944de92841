"""The Vision Transformer (Dosovitskiy et al., 2021), with layers named as in Google's weights on the hub."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

_PATCH = 16
_GRID = 14  # patches a side in pretraining


def _layer_norm(x: jax.Array, name: str) -> jax.Array:
    return nn.LayerNorm(1e-12, dtype=x.dtype, use_fast_variance=False, name=name)(x)


class _Embeddings(nn.Module):
    width: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        if images.shape[1] % _PATCH or images.shape[2] % _PATCH:
            raise ValueError(f"A ViT needs sides that {_PATCH} divides, got {images.shape}. Pass resize=224.")
        size, name = (_PATCH, _PATCH), "patch_embeddings.projection"
        patches = nn.Conv(self.width, size, size, padding="VALID", dtype=images.dtype, name=name)(images)
        summary = self.param("cls_token", nn.initializers.zeros, (1, 1, self.width))
        positions = self.param("position_embeddings", nn.initializers.normal(0.02), (1, 1 + _GRID**2, self.width))
        grid = positions[:, 1:].reshape(1, _GRID, _GRID, self.width)
        patches += jax.image.resize(grid, (1, *patches.shape[1:]), "bicubic", antialias=False).astype(images.dtype)
        count = images.shape[0]  # which an exported program leaves open
        summary = jnp.broadcast_to((summary + positions[:, :1]).astype(images.dtype), (count, 1, self.width))
        return jnp.concatenate([summary, patches.reshape(count, -1, self.width)], axis=1)


def _attention(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    # For float16, JAX asks for a kind of matrix product that a CPU does not have.
    dtype = jnp.float32 if query.dtype == jnp.float16 else query.dtype
    return jax.nn.dot_product_attention(query.astype(dtype), key.astype(dtype), value.astype(dtype)).astype(query.dtype)


class _Block(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        dense, width = functools.partial(nn.Dense, dtype=x.dtype), x.shape[-1]
        y = _layer_norm(x, "layernorm_before")
        query, key, value = (
            dense(width, name=f"attention.attention.{name}")(y).reshape(*x.shape[:2], self.heads, -1)
            for name in ("query", "key", "value")
        )
        x += dense(width, name="attention.output.dense")(_attention(query, key, value).reshape(x.shape))
        y = dense(4 * width, name="intermediate.dense")(_layer_norm(x, "layernorm_after"))
        return x + dense(width, name="output.dense")(nn.gelu(y, approximate=False))


class ViT(nn.Module):
    depth: int
    width: int
    heads: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = _Embeddings(self.width, name="embeddings")(x)
        for index in range(self.depth):
            x = _Block(self.heads, name=f"encoder.layer.{index}")(x)
        return _layer_norm(x[:, 0], "layernorm")
