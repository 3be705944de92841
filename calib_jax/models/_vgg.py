"""VGG (Simonyan and Zisserman, 2015), with layers named as in timm."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from calib_jax.models._layers import Conv, batch_norm, max_pool


class VGG(nn.Module):
    depths: tuple[int, ...]
    normalised: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        position = 0  # timm numbers every layer, activations and pools included
        for width, depth in zip((64, 128, 256, 512, 512), self.depths, strict=True):
            for _ in range(depth):
                x = Conv(width, use_bias=True, name=f"features.{position}")(x)
                if self.normalised:
                    x = batch_norm(x, train, f"features.{position + 1}")
                x = nn.relu(x)
                position += 2 + self.normalised
            x = max_pool(x)
            position += 1
        x = _stretch_to_seven(_stretch_to_seven(x, 1), 2)
        x = nn.relu(Conv(4096, 7, padded=False, use_bias=True, name="pre_logits.fc1")(x))
        return nn.relu(Conv(4096, 1, use_bias=True, name="pre_logits.fc2")(x)).mean(axis=(1, 2))


def _stretch_to_seven(x: jax.Array, axis: int) -> jax.Array:
    """Adaptive average pooling, so that images under 224 px fit the first dense layer."""
    size = x.shape[axis]
    if size >= 7:
        return x
    spans = [jax.lax.slice_in_dim(x, i * size // 7, -(-(i + 1) * size // 7), axis=axis) for i in range(7)]
    return jnp.stack([span.mean(axis) for span in spans], axis)
