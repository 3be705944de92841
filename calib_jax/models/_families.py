"""One description for each family of networks: its builders, its preprocessing and the names of its weights."""

import dataclasses
from collections.abc import Callable
from functools import partial

import flax.linen as nn

from calib_jax.models._convolutional import VGG, DenseNet, RahamanCNN, ResNet, SmallCNN
from calib_jax.models._vit import ViT


@dataclasses.dataclass(frozen=True)
class Family:
    backbones: dict[str, Callable[..., nn.Module]]
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # ImageNet's
    deviation: tuple[float, ...] = (0.229, 0.224, 0.225)
    smallest_side: int = 32
    has_small_stem: bool = False
    head_has_bias: bool = True
    repository: str | None = None  # of its weights on the hub, if it has any, with {} for the network's name
    stored_backbone: tuple[str, ...] = ()  # what the names of the backbone's tensors start with there
    stored_head: str = "head"


_FAMILIES = (
    Family({"small_cnn": SmallCNN}, smallest_side=1),
    Family({"rahaman_cnn": RahamanCNN}, head_has_bias=False),
    Family(
        {
            "resnet18": partial(ResNet, (2, 2, 2, 2)),
            "resnet34": partial(ResNet, (3, 4, 6, 3)),
            "resnet50": partial(ResNet, (3, 4, 6, 3), bottleneck=True),
            "resnet101": partial(ResNet, (3, 4, 23, 3), bottleneck=True),
            "resnet152": partial(ResNet, (3, 8, 36, 3), bottleneck=True),
        },
        has_small_stem=True,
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
