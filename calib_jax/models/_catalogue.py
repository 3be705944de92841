"""Networks by name: a backbone between shared preprocessing and a linear head."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from calib_jax._core.checks import check_count, check_shape
from calib_jax._core.images import as_float_images
from calib_jax.models._families import FAMILY_OF

NAMES = tuple(FAMILY_OF)
"""The architectures that `create` builds."""


class Classifier(nn.Module):
    architecture: str
    num_classes: int
    small_stem: bool = False
    resize: int | None = None
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = False) -> jax.Array:
        check_shape("images", images, (None, None, None, {1, 3}), "[N, H, W, 1 or 3]")
        x, family = as_float_images(images), FAMILY_OF[self.architecture]
        if self.resize is not None:
            x = jax.image.resize(x, (x.shape[0], self.resize, self.resize, x.shape[-1]), "bilinear")
        if not self.small_stem and min(x.shape[1:3]) < family.smallest_side:
            raise ValueError(
                f"{self.architecture} needs images of {family.smallest_side} px or more, got {x.shape}. "
                f"Pass resize={family.smallest_side}."
            )
        x = (x - jnp.array([[[family.mean]]])) / jnp.array([[[family.deviation]]])
        options = {"small_stem": True} if self.small_stem else {}
        features = family.backbones[self.architecture](name="backbone", **options)(x.astype(self.dtype), train)
        head = nn.Dense(self.num_classes, use_bias=family.head_has_bias, name="head")
        return head(features.astype(jnp.float32))


def create(
    name: str,
    num_classes: int,
    *,
    small_stem: bool = False,
    resize: int | None = None,
    dtype: Any = jnp.float32,
) -> nn.Module:
    """A Linen module, `model.apply(variables, images, train=False) -> logits`, for images in [0, 1].

    The module normalises its input itself, and takes grey or RGB. Its parameters are under "backbone"
    and "head".

    Args:
        name: one of `NAMES`.
        num_classes: the width of the head.
        small_stem: for a ResNet on 32 px images, a 3x3 first convolution without stride or pooling.
        resize: scale images to this side first, so that small ones suit a pretrained network.
        dtype: the backbone's arithmetic, such as `jnp.bfloat16`. Parameters and logits stay float32.

    Examples:
        >>> model = cj.models.create("small_cnn", 10)
        >>> sorted(jax.eval_shape(model.init, jax.random.key(0), jnp.ones((1, 32, 32, 3)))["params"])
        ['backbone', 'head']
    """
    if name not in NAMES:
        raise ValueError(f"name must be one of {', '.join(NAMES)}; got {name!r}.")
    check_count("num_classes", num_classes, least=2)
    if small_stem and not FAMILY_OF[name].has_small_stem:
        raise ValueError(f"small_stem is for ResNets only, got {name!r}. Use resize instead.")
    return Classifier(name, num_classes, small_stem, resize, jnp.dtype(dtype))
