"""The homes at which networks are trained, and the sites that they then meet."""

from dataclasses import dataclass, replace
from typing import Literal

import flax.linen as nn

from calib_jax.augment import HeklerPolicy
from calib_jax.training import Recipe
from experiments.common.networks import Network
from experiments.shift.presets import FINE_TUNING, FIRST_STAGE, Corrupted

HOSPITALS = {"Vienna": "vidir_modern", "Queensland": "rosendahl", "Slides": "vienna_dias"}


@dataclass(frozen=True)
class Hospital:
    """One of HAM10000's sites. Its lesions are split 3:1:1 to train, validate and test."""

    home: Literal["Vienna", "Queensland", "Slides"]
    image_size: int = 96
    most_images: int | None = None  # of the home, before the split
    dataset: Literal["skin"] = "skin"


@dataclass(frozen=True)
class Task:
    data: Corrupted | Hospital
    network: Network
    site_size: int  # the most images that a site has


@dataclass(frozen=True)
class Preset:
    tasks: tuple[Task, ...]
    policy: HeklerPolicy = HeklerPolicy()  # noqa: RUF009
    num_augmentations: int = 4
    resamples: int = 1000
    match_size: int = 100  # of a site's images, those that a match sees

    def __post_init__(self) -> None:
        if any(task.network.members != 1 for task in self.tasks):
            raise ValueError("Each task here has one network. For several, pass --seeds.")
        if not all(isinstance(task.network.model(2), nn.Module) for task in self.tasks):
            raise ValueError("The study of sites takes Linen networks only. The other two studies take NNX too.")


def _cpu() -> Preset:
    recipe = replace(FINE_TUNING, epochs=4, learning_rate=2e-3, frozen=FIRST_STAGE)
    for_skin = replace(recipe, epochs=5, batch_size=32, learning_rate=1e-3, frozen=(*FIRST_STAGE, "backbone/layer2"))
    names = ("gaussian_noise", "defocus_blur", "fog", "contrast")  # one of each of the four families
    cifar = Corrupted("cifar10", train_size=2500, corruptions=names, severities=(4,))
    small = Network("small_cnn", Recipe(epochs=15, weight_decay=5e-4, mixup=0.0))
    return Preset(
        (
            Task(cifar, Network("resnet18", recipe, pretrained=True, resize=64), 200),
            Task(replace(cifar, train_size=5000), small, 200),
            *(Task(Hospital(home), Network("resnet18", for_skin, pretrained=True), 420) for home in HOSPITALS),  # type: ignore[arg-type]
        )
    )


def _smoke() -> Preset:
    policy = HeklerPolicy(interpolation="bilinear")
    network = Network("small_cnn", Recipe(epochs=1, batch_size=20, mixup=1.0, augment=policy))
    cifar = Corrupted("cifar10", 200, 400, corruptions=("contrast",), severities=(5,))
    return Preset((Task(cifar, network, 40), Task(Hospital("Vienna", 32, 200), network, 40)), policy, 1, 20)


PRESETS = {"cpu": _cpu(), "smoke": _smoke()}
