"""What each preset trains."""

from dataclasses import dataclass, field, replace
from typing import Any

from calib_jax import augment
from calib_jax.training import Recipe
from experiments import catalogue
from experiments.common.networks import Network
from experiments.common.results import check_metrics


@dataclass(frozen=True)
class Split:
    dataset: str
    train_size: int
    validation_size: int  # images in each draw
    pool_size: int = 500  # held-out images to draw from
    image_size: int | None = None
    test_size: int | None = None  # None takes the whole test set
    crop: int | None = None  # the central square that predictions are made on


@dataclass(frozen=True)
class Task:
    split: Split
    network: Network  # the main ensemble, with mixup at alpha 1
    other_mixups: dict[float, int] = field(default_factory=dict)  # alpha -> members
    unaugmented_members: int = 0  # for the ablation: no mixup and no augmentation
    embedding: Network | None = None  # SimCLR, on the whole training side without labels

    def __post_init__(self) -> None:
        if self.network.recipe.mixup != 1 or 1 in self.other_mixups:
            raise ValueError("A task's main ensemble has mixup at alpha 1. Give other alphas in other_mixups.")

    def arms(self) -> dict[str, Network]:
        """Every ensemble to train, by name."""

        def variant(members: int, **changes: Any) -> Network:
            return replace(self.network, members=members, recipe=replace(self.network.recipe, **changes))

        arms = {arm_name(1): self.network}
        arms |= {arm_name(alpha): variant(members, mixup=alpha) for alpha, members in self.other_mixups.items()}
        if self.unaugmented_members:
            arms["unaugmented"] = variant(self.unaugmented_members, mixup=0.0, augment=augment.compose())
        return arms


@dataclass(frozen=True)
class Preset:
    tasks: tuple[Task, ...]  # the first gets the figures that the paper draws for CIFAR-10 alone
    draws: int = 50
    num_bins: int = 30
    calibrators: tuple[str, ...] = ()  # to try in method D, besides temperature scaling
    pools: tuple[str, ...] = ("mean", "median", "trimmed")  # to try in methods A to D
    metrics: tuple[str, ...] = ()  # further columns of the tables

    def __post_init__(self) -> None:
        catalogue.calibrators.check(*self.calibrators)
        catalogue.pools.check(*self.pools)
        check_metrics(self.metrics)
        if not self.pools or len(set(self.pools)) < len(self.pools):
            raise ValueError("pools must name one or more pools, each once.")
        if len({task.split.dataset for task in self.tasks}) < len(self.tasks) or min(self.draws, self.num_bins) < 1:
            raise ValueError("Each task needs a data set of its own, and draws and num_bins must be at least 1.")


def arm_name(alpha: float) -> str:
    return f"mixup{alpha:g}"


# SimCLR has no labels, and mixes nothing. Its checkpoints and distances are stored under a key that holds this alpha.
_SIMCLR = Recipe(mixup=1.0, augment=augment.SimCLRPolicy())


def _paper() -> Preset:
    recipe = Recipe(
        epochs=300,
        batch_size=500,
        learning_rate=0.05,
        weight_decay=7e-4,
        mixup=1.0,
        augment=augment.RahamanPolicy(cutout_fill="mean"),
        keep_last_batch=True,
        init_scale=6**-0.5,
    )
    cifar = Network("rahaman_cnn", recipe, members=30, members_at_once=10)
    cropping = replace(recipe, augment=augment.RandomResizedCrop(min_area=0.08), init_scale=1.0)
    resnet = Network("resnet34", cropping, members=30, resize=224, members_at_once=1, torchvision_init=True)
    simclr = replace(_SIMCLR, epochs=300, batch_size=512, learning_rate=0.5, warmup=0.05, weight_decay=1e-4)
    mixups = dict.fromkeys((0.0, 0.2, 0.5, 0.8), 30)
    return Preset(
        (
            Task(Split("cifar10", 950, 50), cifar, mixups, 30, Network("rahaman_cnn", simclr)),
            Task(Split("cifar100", 4700, 300), cifar, mixups),
            Task(Split("imagenette", 950, 50, image_size=256, crop=224), resnet),
            Task(Split("imagewoof", 950, 50, image_size=256, crop=224), resnet, mixups),
            Task(
                Split("retinopathy", 4500, 500, pool_size=1000, image_size=224, test_size=3000),
                resnet,
                mixups,
            ),
        )
    )


def _cpu() -> Preset:
    recipe = Recipe(epochs=120, mixup=1.0, augment=augment.RahamanPolicy(pad=4, cutout=8))
    cifar10 = Network("small_cnn", recipe, members=10)
    cifar100 = Network("small_cnn", replace(recipe, epochs=25, weight_decay=5e-4), members=4)
    imagenette = Network("small_cnn", replace(recipe, epochs=80), members=4)
    simclr = replace(
        _SIMCLR, epochs=12, batch_size=125, learning_rate=3e-3, warmup=0.1, weight_decay=1e-2, optimizer="adamw"
    )
    return Preset(
        (
            Task(Split("cifar10", 950, 50), cifar10, {0.0: 3, 0.2: 3}, 2, Network("small_cnn", simclr)),
            Task(Split("cifar100", 4700, 300), cifar100),
            Task(Split("imagenette", 950, 50, image_size=32), imagenette),
        )
    )


def _smoke() -> Preset:
    network = Network("small_cnn", Recipe(epochs=1, batch_size=20, mixup=1.0), members=3)
    simclr = Network("small_cnn", replace(_SIMCLR, epochs=1, batch_size=20))
    return Preset(
        (
            Task(Split("cifar10", 60, 20, pool_size=40, test_size=80), network, {0.0: 3}, 1, simclr),
            Task(Split("retinopathy", 40, 10, pool_size=20, image_size=32, test_size=20), network),
        ),
        draws=3,
    )


def mixup_alone(preset: Preset, members: int = 3) -> Preset:
    """The preset's first task, with so many members with mixup and as many without."""
    task = preset.tasks[0]
    return replace(preset, tasks=(Task(task.split, replace(task.network, members=members), {0.0: members}),))


PRESETS = {
    "paper": _paper(),
    "paper-mixup": mixup_alone(_paper(), members=10),
    "cpu": _cpu(),
    "mixup": mixup_alone(_paper(), members=1),
    "smoke": _smoke(),
}
