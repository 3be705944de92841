"""DenseNet (Huang et al., 2017), with layers named as in timm."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from calib_jax.models._layers import Conv, batch_norm, max_pool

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
