"""Networks by name: a backbone between shared preprocessing and a linear head."""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from calib_jax._core.checks import check_count, check_shape
from calib_jax._runtime.images import as_float_images
from calib_jax.models._densenet import DenseNet
from calib_jax.models._resnet import ResNet
from calib_jax.models._small import RahamanCNN, SmallCNN
from calib_jax.models._vgg import VGG

_BACKBONES: dict[str, Callable[..., nn.Module]] = {
    "small_cnn": SmallCNN,
    "rahaman_cnn": RahamanCNN,
    "resnet18": partial(ResNet, (2, 2, 2, 2)),
    "resnet34": partial(ResNet, (3, 4, 6, 3)),
    "resnet50": partial(ResNet, (3, 4, 6, 3), bottleneck=True),
    "resnet101": partial(ResNet, (3, 4, 23, 3), bottleneck=True),
    "resnet152": partial(ResNet, (3, 8, 36, 3), bottleneck=True),
    "densenet121": partial(DenseNet, (6, 12, 24, 16)),
    "densenet169": partial(DenseNet, (6, 12, 32, 32)),
    "vgg16": partial(VGG, (2, 2, 3, 3, 3)),
    "vgg19": partial(VGG, (2, 2, 4, 4, 4)),
    "vgg16_bn": partial(VGG, (2, 2, 3, 3, 3), normalised=True),
    "vgg19_bn": partial(VGG, (2, 2, 4, 4, 4), normalised=True),
}
NAMES = tuple(_BACKBONES)

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Classifier(nn.Module):
    architecture: str
    num_classes: int
    small_stem: bool = False
    resize: int | None = None
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = False) -> jax.Array:
        check_shape("images", images, (None, None, None, {1, 3}), "[N, H, W, 1 or 3]")
        x = as_float_images(images)
        if self.resize is not None:
            x = jax.image.resize(x, (len(x), self.resize, self.resize, x.shape[-1]), "bilinear")
        if self.architecture != "small_cnn" and not self.small_stem and min(x.shape[1:3]) < 32:
            raise ValueError(f"{self.architecture} needs images of 32 px or more, got {x.shape}. Pass resize=32.")
        x = (x - jnp.array([[[_IMAGENET_MEAN]]])) / jnp.array([[[_IMAGENET_STD]]])
        options = {"small_stem": True} if self.small_stem else {}
        features = _BACKBONES[self.architecture](name="backbone", **options)(x.astype(self.dtype), train)
        head = nn.Dense(self.num_classes, use_bias=self.architecture != "rahaman_cnn", name="head")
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

    Example:
        >>> model = cj.models.create("small_cnn", 10)
        >>> sorted(jax.eval_shape(model.init, jax.random.key(0), jnp.ones((1, 32, 32, 3)))["params"])
        ['backbone', 'head']
    """
    if name not in NAMES:
        raise ValueError(f"name must be one of {', '.join(NAMES)}; got {name!r}.")
    check_count("num_classes", num_classes, least=2)
    if small_stem and not name.startswith("resnet"):
        raise ValueError(f"small_stem is for ResNets only, got {name!r}. Use resize instead.")
    return Classifier(name, num_classes, small_stem, resize, jnp.dtype(dtype))
