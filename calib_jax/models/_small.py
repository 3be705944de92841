"""Networks for 32 px images, trained from scratch."""

import flax.linen as nn
import jax

from calib_jax.models._layers import Conv, batch_norm, max_pool


def _unit(x: jax.Array, conv: Conv, train: bool) -> jax.Array:
    return nn.relu(batch_norm(conv(x), train))


class SmallCNN(nn.Module):
    """Four 3x3 convolutions, sized to train in about a minute on a CPU."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = _unit(x, Conv(32, stride=2), train)
        for width in (48, 96):
            x = nn.relu(batch_norm(max_pool(Conv(width)(x)), train))
        x += _unit(x, Conv(96), train)
        return x.max(axis=(1, 2)) / 2  # halved, because the residual sum has twice a unit's scale


class RahamanCNN(nn.Module):
    """The CIFAR network of Rahaman and Thiery."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = _unit(x, Conv(64), train)
        x = _unit(x, Conv(128, size=5, stride=2), train)
        x += _unit(_unit(x, Conv(128), train), Conv(128), train)
        x = max_pool(_unit(x, Conv(256), train))
        x += _unit(_unit(x, Conv(256), train), Conv(256), train)
        return _unit(x, Conv(128, padded=False), train).max(axis=(1, 2))
