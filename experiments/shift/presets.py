"""What each preset trains and tests on."""

from dataclasses import dataclass, field, replace
from typing import Literal

import calib_jax as cj
from calib_jax.augment import HeklerPolicy
from calib_jax.training import Recipe
from experiments import catalogue
from experiments.common.networks import Network
from experiments.common.results import check_metrics


@dataclass(frozen=True)
class Corrupted:
    """A set whose shift is synthetic. A fifth of its training side is the validation set."""

    dataset: str
    train_size: int | None = None  # None takes all, here and below
    test_size: int | None = None
    corrupted_size: int | None = None  # test images in each corrupted set
    corruptions: tuple[str, ...] = cj.corruptions.NAMES
    severities: tuple[int, ...] = (1, 2, 3, 4, 5)

    def __post_init__(self) -> None:
        for chosen, known in ((self.corruptions, cj.corruptions.NAMES), (self.severities, (1, 2, 3, 4, 5))):
            if not chosen or not set(chosen) <= set(known):
                raise ValueError(f"Choose one or more of {', '.join(map(str, known))}, got {chosen}.")


@dataclass(frozen=True)
class Skin:
    """Melanoma against nevus, with other hospitals as the shift."""

    source: Literal["vienna", "isic"]  # HAM10000's sites, or the paper's sets
    image_size: int
    shares: tuple[float, float, float] = (0.6, 0.2, 0.2)
    most_images: int | None = None  # of each site
    dataset: Literal["skin"] = "skin"


@dataclass(frozen=True)
class Task:
    data: Corrupted | Skin
    networks: tuple[Network, ...]


@dataclass(frozen=True)
class Preset:
    tasks: tuple[Task, ...]
    # Of the random views. Sharp ones resize first, as the network does.
    policy: HeklerPolicy = field(default_factory=HeklerPolicy)
    views: str | None = None  # a named set, in place of random ones
    calibrators: tuple[str, ...] = ("none", "temperature", "ensemble-temperature", "isotonic", "multiclass-isotonic")
    pools: tuple[str, ...] = ()  # to try on the views, besides the means of their logits and of their probabilities
    metrics: tuple[str, ...] = ()  # further columns of the tables, and further paired differences
    num_augmentations: int = 4
    num_bins: int = 20
    resamples: int = 500
    validation_draws: int = 10

    def __post_init__(self) -> None:
        catalogue.calibrators.check(*self.calibrators)
        catalogue.pools.check(*self.pools)
        check_metrics(self.metrics)
        catalogue.views.check(*filter(None, [self.views]))
        names = [(task.data.dataset, network.architecture) for task in self.tasks for network in task.networks]
        if len(set(names)) < len(names):
            raise ValueError("Results go by data set and architecture, so no two networks may share both.")
        if min(len(self.calibrators), self.num_bins, self.resamples, self.validation_draws) < 1:
            raise ValueError("A preset needs at least one calibrator, bin, resample and validation draw.")


# Every network trains on the transforms that it meets in TTA.
FINE_TUNING = Recipe(
    epochs=10,
    batch_size=64,
    learning_rate=3e-4,
    warmup=0.2,
    weight_decay=0.01,
    optimizer="adamw",
    mixup=0.0,
    augment=HeklerPolicy(),
)
FIRST_STAGE = ("backbone/conv1", "backbone/bn1", "backbone/layer1")
_BILINEAR = HeklerPolicy(interpolation="bilinear")
_NINE = (
    "resnet18",
    "resnet34",
    "resnet50",
    "resnet101",
    "resnet152",
    "densenet121",
    "densenet169",
    "vgg16_bn",
    "vgg19_bn",
)


def _paper() -> Preset:
    def networks(resize: int | None) -> tuple[Network, ...]:
        # ResNet-18 is also the ensemble for the questions that join the two papers.
        return tuple(
            Network(name, FINE_TUNING, 4 if name == "resnet18" else 1, True, resize, weights=f"timm/{name}.tv_in1k")
            for name in _NINE
        )

    return Preset(
        (
            Task(Corrupted("cifar10"), networks(224)),
            Task(Corrupted("cifar100"), networks(224)),
            Task(Skin("isic", 224, (4892, 1000, 1000)), networks(None)),
        )
    )


def _cpu() -> Preset:
    recipe = replace(FINE_TUNING, epochs=4, learning_rate=2e-3, frozen=FIRST_STAGE)
    resnet = Network("resnet18", recipe, pretrained=True, resize=64)
    small = Network("small_cnn", Recipe(epochs=10, weight_decay=5e-4, mixup=1.0, augment=HeklerPolicy()), members=4)
    skin = Network(
        "resnet18",
        replace(recipe, batch_size=32, learning_rate=1e-3, frozen=(*FIRST_STAGE, "backbone/layer2")),
        2,
        True,
    )
    return Preset(
        (
            Task(Corrupted("cifar10", test_size=4000, corrupted_size=250, severities=(1, 3, 5)), (resnet, small)),
            Task(Skin("vienna", 96), (skin,)),
        ),
        resamples=200,
    )


def _smoke() -> Preset:
    network = Network("small_cnn", Recipe(epochs=1, batch_size=20, mixup=1.0, augment=_BILINEAR), members=2)
    return Preset(
        (
            Task(Corrupted("cifar10", 200, 40, 40, ("contrast", "gaussian_noise"), (1, 5)), (network,)),
            Task(Skin("vienna", 32, most_images=100), (network,)),
        ),
        policy=_BILINEAR,
        num_augmentations=1,
        resamples=20,
        validation_draws=2,
    )


PRESETS = {"paper": _paper(), "cpu": _cpu(), "smoke": _smoke()}
