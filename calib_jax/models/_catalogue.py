"""Networks by name: a description of each family, and a backbone between shared preprocessing and a linear head."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from calib_jax._core.checks import check_count, check_range, check_shape
from calib_jax._core.images import as_float_images
from calib_jax.models._convolutional import VGG, DenseNet, RahamanCNN, ResNet, SmallCNN
from calib_jax.models._quick import QuickCNN
from calib_jax.models._vit import ViT


@dataclasses.dataclass(frozen=True)
class Family:
    backbones: dict[str, Callable[..., nn.Module]]
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # ImageNet's
    deviation: tuple[float, ...] = (0.229, 0.224, 0.225)
    smallest_side: int = 32
    options: tuple[str, ...] = ()  # those of `create` that its backbones take
    head_has_bias: bool = True
    head_starts_small: bool = False  # with a deviation of 1 / features, and not its root
    repository: str | None = None  # of its weights on the hub, if it has any, with {} for the network's name
    stored_backbone: tuple[str, ...] = ()  # what the names of the backbone's tensors start with there
    stored_head: str = "head"


_WIDTHS = (32, 96, 96)
_FAMILIES = (
    Family({"small_cnn": SmallCNN}, smallest_side=1),
    Family({"rahaman_cnn": RahamanCNN}, head_has_bias=False),
    Family(
        {"quick_cnn": QuickCNN},
        mean=(0.491, 0.482, 0.447),  # CIFAR-10's
        deviation=(0.247, 0.243, 0.262),
        smallest_side=9,
        options=("width", "dropout"),
        head_has_bias=False,
        head_starts_small=True,
    ),
    Family(
        {
            "resnet18": partial(ResNet, (2, 2, 2, 2)),
            "resnet34": partial(ResNet, (3, 4, 6, 3)),
            "resnet50": partial(ResNet, (3, 4, 6, 3), bottleneck=True),
            "resnet101": partial(ResNet, (3, 4, 23, 3), bottleneck=True),
            "resnet152": partial(ResNet, (3, 8, 36, 3), bottleneck=True),
        },
        options=("small_stem", "torchvision_init"),
        repository="timm/{}.a1_in1k",
        stored_head="fc",
    ),
    Family(
        {"densenet121": partial(DenseNet, (6, 12, 24, 16)), "densenet169": partial(DenseNet, (6, 12, 32, 32))},
        repository="timm/{}.tv_in1k",
        stored_head="classifier",
    ),
    Family(
        {
            "vgg16": partial(VGG, (2, 2, 3, 3, 3)),
            "vgg19": partial(VGG, (2, 2, 4, 4, 4)),
            "vgg16_bn": partial(VGG, (2, 2, 3, 3, 3), normalised=True),
            "vgg19_bn": partial(VGG, (2, 2, 4, 4, 4), normalised=True),
        },
        repository="timm/{}.tv_in1k",
        stored_head="head.fc",
    ),
    Family(
        {"vit_b16": partial(ViT, 12, 768, 12)},
        mean=(0.5, 0.5, 0.5),
        deviation=(0.5, 0.5, 0.5),
        repository="google/vit-base-patch16-224",
        stored_backbone=("vit",),
        stored_head="classifier",
    ),
)
FAMILY_OF = {name: family for family in _FAMILIES for name in family.backbones}
_OPTION_IS_FOR = {"small_stem": "ResNets", "torchvision_init": "ResNets", "width": "quick_cnn", "dropout": "quick_cnn"}


NAMES = tuple(FAMILY_OF)
"""The architectures that `create` builds."""


class Classifier(nn.Module):
    architecture: str
    num_classes: int
    small_stem: bool = False
    resize: int | None = None
    dtype: Any = jnp.float32
    torchvision_init: bool = False
    width: tuple[int, ...] = _WIDTHS
    dropout: float = 0.0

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
        options = {name: getattr(self, name) for name in family.options}
        features = family.backbones[self.architecture](name="backbone", **options)(x.astype(self.dtype), train)
        uniform = _uniform(features.shape[-1] ** -0.5)
        start: dict[str, Any] = {"kernel_init": uniform, "bias_init": uniform} if self.torchvision_init else {}
        start |= {"kernel_init": nn.initializers.normal(1 / features.shape[-1])} if family.head_starts_small else {}
        head = nn.Dense(self.num_classes, use_bias=family.head_has_bias, name="head", **start)
        return head(features.astype(jnp.float32))


def _uniform(bound: float) -> Callable[..., jax.Array]:
    return lambda key, shape, dtype: jax.random.uniform(key, shape, dtype, -bound, bound)


def create(
    name: str,
    num_classes: int,
    *,
    small_stem: bool = False,
    resize: int | None = None,
    dtype: Any = jnp.float32,
    torchvision_init: bool = False,
    width: int | tuple[int, int, int] = 32,
    dropout: float = 0.0,
) -> nn.Module:
    """Build an image classifier by name.

    The module normalises its input itself, and takes grey or RGB. Its parameters are under "backbone"
    and "head". VGG has no dropout, as in timm. The ViT was trained at 224 px; at other multiples of 16 its position
    embeddings are interpolated, a little differently from PyTorch's. "quick_cnn" trains in few epochs by
    `training.quick_recipe`. Its first layer whitens patches, with filters that it takes from its first training batch
    and keeps in "batch_stats".

    Args:
        name: one of `NAMES`.
        num_classes: the width of the head.
        small_stem: for a ResNet on 32 px images, a 3x3 first convolution without stride or pooling.
        resize: scale images to this side first, so that small ones suit a pretrained network.
        dtype: the backbone's arithmetic, such as `jnp.bfloat16`. Parameters and logits stay float32.
        torchvision_init: start a ResNet as torchvision does, with He's variance by fan-out, every BatchNorm scale at
            1, and a uniform head. By default the variance is by fan-in, and each block starts as the identity.
        width: for "quick_cnn", the channels of its three groups of layers. One number w stands for (w, 3w, 3w).
        dropout: for "quick_cnn", the share of channels that is dropped after each group.

    Returns:
        A Linen module, for which `model.apply(variables, images, train=False)` takes images [B, H, W, channels] in
        [0, 1] and gives logits [B, num_classes].

    Examples:
        >>> model = cj.models.create("small_cnn", 10)
        >>> sorted(jax.eval_shape(model.init, jax.random.key(0), jnp.ones((1, 32, 32, 3)))["params"])
        ['backbone', 'head']
    """
    if name not in NAMES:
        raise ValueError(f"name must be one of {', '.join(NAMES)}; got {name!r}.")
    check_count("num_classes", num_classes, least=2)
    widths = tuple(width) if isinstance(width, tuple | list) else (width, 3 * width, 3 * width)
    if len(widths) != 3:
        raise ValueError(f"width must be one number or three, got {width!r}.")
    for each in widths:
        check_count("width", each)
    check_range("dropout", dropout, 0, 0.99)
    model = Classifier(name, num_classes, small_stem, resize, jnp.dtype(dtype), torchvision_init, widths, dropout)
    for option, networks in _OPTION_IS_FOR.items():
        if getattr(model, option) != getattr(Classifier, option) and option not in FAMILY_OF[name].options:
            advice = " Use resize instead." * (option == "small_stem")
            raise ValueError(f"{option} is for {networks} only, got {name!r}.{advice}")
    return model
