"""ResNet (He et al., 2016), with the stride on the 3x3 convolution and layers named as in timm."""

import flax.linen as nn
import jax

from calib_jax.models._layers import Conv, batch_norm, max_pool


class _Block(nn.Module):
    width: int
    stride: int
    bottleneck: bool

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        if self.bottleneck:
            layers = [(self.width, 1, 1), (self.width, 3, self.stride), (4 * self.width, 1, 1)]
        else:
            layers = [(self.width, 3, self.stride), (self.width, 3, 1)]
        y = x
        for index, (features, size, stride) in enumerate(layers, 1):
            y = Conv(features, size, stride, name=f"conv{index}")(y)
            if index < len(layers):
                y = nn.relu(batch_norm(y, train, f"bn{index}"))
            else:  # a new block starts as the identity
                y = batch_norm(y, train, f"bn{index}", scale_init=nn.initializers.zeros)
        if self.stride > 1 or x.shape[-1] != y.shape[-1]:
            x = batch_norm(Conv(y.shape[-1], 1, self.stride, name="downsample.0")(x), train, "downsample.1")
        return nn.relu(x + y)


class ResNet(nn.Module):
    depths: tuple[int, ...]
    bottleneck: bool = False
    small_stem: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        size, stride = (3, 1) if self.small_stem else (7, 2)
        x = nn.relu(batch_norm(Conv(64, size, stride, name="conv1")(x), train, "bn1"))
        if not self.small_stem:
            x = max_pool(x, 3, padding=1)
        for stage, depth in enumerate(self.depths):
            for index in range(depth):
                stride = 2 if stage > 0 and index == 0 else 1
                x = _Block(64 * 2**stage, stride, self.bottleneck, name=f"layer{stage + 1}.{index}")(x, train)
        return x.mean(axis=(1, 2))
