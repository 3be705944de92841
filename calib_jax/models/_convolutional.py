"""The convolutional networks: small ones for 32 px images, and three families with layers named as in timm.

Those are VGG (Simonyan and Zisserman, 2015), ResNet (He et al., 2016) with the stride on the 3x3 convolution, and
DenseNet (Huang et al., 2017).
"""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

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


def _resnet_conv(torchvision_init: bool) -> Callable[..., Conv]:
    fan_out = nn.initializers.variance_scaling(2.0, "fan_out", "normal")
    return functools.partial(Conv, kernel_init=fan_out) if torchvision_init else Conv


class _Block(nn.Module):
    width: int
    stride: int
    bottleneck: bool
    torchvision_init: bool

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        if self.bottleneck:
            layers = [(self.width, 1, 1), (self.width, 3, self.stride), (4 * self.width, 1, 1)]
        else:
            layers = [(self.width, 3, self.stride), (self.width, 3, 1)]
        y, conv = x, _resnet_conv(self.torchvision_init)
        # A last scale of 0 makes a new block the identity.
        last_scale = nn.initializers.ones if self.torchvision_init else nn.initializers.zeros
        for index, (features, size, stride) in enumerate(layers, 1):
            y = conv(features, size, stride, name=f"conv{index}")(y)
            if index < len(layers):
                y = nn.relu(batch_norm(y, train, f"bn{index}"))
            else:
                y = batch_norm(y, train, f"bn{index}", scale_init=last_scale)
        if self.stride > 1 or x.shape[-1] != y.shape[-1]:
            x = batch_norm(conv(y.shape[-1], 1, self.stride, name="downsample.0")(x), train, "downsample.1")
        return nn.relu(x + y)


class ResNet(nn.Module):
    depths: tuple[int, ...]
    bottleneck: bool = False
    small_stem: bool = False
    torchvision_init: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        size, stride = (3, 1) if self.small_stem else (7, 2)
        x = nn.relu(batch_norm(_resnet_conv(self.torchvision_init)(64, size, stride, name="conv1")(x), train, "bn1"))
        if not self.small_stem:
            x = max_pool(x, 3, padding=1)
        for stage, depth in enumerate(self.depths):
            for index in range(depth):
                stride = 2 if stage > 0 and index == 0 else 1
                name = f"layer{stage + 1}.{index}"
                x = _Block(64 * 2**stage, stride, self.bottleneck, self.torchvision_init, name=name)(x, train)
        return x.mean(axis=(1, 2))


_GROWTH = 32


class DenseNet(nn.Module):
    depths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        def activate(x: jax.Array, name: str) -> jax.Array:
            return nn.relu(batch_norm(x, train, f"features.{name}"))

        x = max_pool(activate(Conv(64, 7, 2, name="features.conv0")(x), "norm0"), 3, padding=1)
        for block, depth in enumerate(self.depths, 1):
            for index in range(1, depth + 1):
                layer = f"denseblock{block}.denselayer{index}"
                y = Conv(4 * _GROWTH, 1, name=f"features.{layer}.conv1")(activate(x, f"{layer}.norm1"))
                y = Conv(_GROWTH, name=f"features.{layer}.conv2")(activate(y, f"{layer}.norm2"))
                x = jnp.concatenate([x, y], axis=-1)
            if block < len(self.depths):
                x = activate(x, f"transition{block}.norm")
                x = Conv(x.shape[-1] // 2, 1, name=f"features.transition{block}.conv")(x)
                x = nn.avg_pool(x, (2, 2), (2, 2))
        return activate(x, "norm5").mean(axis=(1, 2))
