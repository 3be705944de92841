"""What each preset trains and tests on."""

from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import calib_jax as cj
from experiments import catalogue
from experiments.common.networks import Network
from experiments.common.results import check_metrics
from experiments.shift.presets import Corrupted

Method = Literal["single", "dropout", "laplace", "swag", "snapshots", "batch-ensemble", "ensemble", "student"]
NAMES = dict(
    zip(
        get_args(Method),
        ("One network", "Dropout", "Laplace", "SWAG", "Snapshots", "BatchEnsemble", "Deep ensemble", "Student"),
        strict=True,
    )
)


@dataclass(frozen=True)
class Task:
    data: Corrupted  # here each test image gets one of the corruptions, so `corrupted_size` counts them all
    network: Network  # the deep ensemble. Snapshots and BatchEnsemble have as many members.
    samples: int  # of dropout and of SWAG
    laplace_samples: int = 30  # which cost no pass
    dropout: float = 0.1
    unfamiliar: str = "cifar100"  # a data set of other classes, whose test images are to be detected
    unfamiliar_size: int | None = None

    def __post_init__(self) -> None:
        if min(self.network.members, self.samples, self.laplace_samples) < 2 or not self.dropout:
            raise ValueError("A task needs two or more members and samples, and a dropout rate above 0.")

    def network_of(self, method: str) -> Network:
        """What is trained for a method. One network and Laplace take the deep ensemble's first member."""
        one, members = replace(self.network, members=1), self.network.members

        def with_recipe(**changes: Any) -> Network:
            return replace(one, recipe=replace(one.recipe, **changes))

        match method:
            case "dropout":
                return replace(one, dropout=self.dropout)
            case "swag":
                return with_recipe(swag_draws=self.samples)
            case "snapshots":
                return with_recipe(snapshots=members)
            case "batch-ensemble":
                return replace(one, batch_ensemble=members)
            case "student":  # which has twice the images
                return with_recipe(epochs=max(one.recipe.epochs // 2, 1))
        return self.network if method == "ensemble" else one

    def training_runs(self, method: str, members_used: int) -> int:
        return {"ensemble": members_used, "student": self.network.members + 1}.get(method, 1)

    def passes(self, method: str) -> int:
        """Through the network, for one view of an image."""
        if method in ("dropout", "swag"):
            return self.samples
        return self.network.members if method in ("snapshots", "batch-ensemble", "ensemble") else 1


@dataclass(frozen=True)
class Preset:
    tasks: tuple[Task, ...]  # the figures show the first
    methods: tuple[Method, ...] = get_args(Method)
    views: str = "mirrors_first"
    metrics: tuple[str, ...] = ()  # further columns of the tables
    num_bins: int = 15
    estimate: bool = False  # time a few steps first, and say how long the study will take

    def __post_init__(self) -> None:
        catalogue.views.check(self.views)
        check_metrics(self.metrics)
        if "single" not in self.methods or len(set(self.methods)) < len(self.methods):
            raise ValueError(
                "methods must name each method once, and include single, which the others are held against."
            )
        if len({task.data.dataset for task in self.tasks}) < len(self.tasks) or self.num_bins < 1:
            raise ValueError("Each task needs a data set of its own, and num_bins must be at least 1.")
        for task in self.tasks:
            if "laplace" in self.methods and task.network.architecture not in cj.models.NAMES:
                raise ValueError(
                    "The study cannot find the last layer of your network. Leave laplace out of --methods."
                )
            for method in self.methods:
                task.network_of(method)  # which refuses now what cannot be trained


def _quick(epochs: int, batch_size: int = 400, **options: Any) -> Network:
    # Label smoothing would make every member under-confident, and so answer the question of order beforehand.
    recipe = cj.training.quick_recipe(epochs, batch_size=batch_size, label_smoothing=0.0)
    return Network("quick_cnn", recipe, **options)


PRESETS = {
    "gpu": Preset(
        (Task(Corrupted("cifar10"), _quick(40, 2000, members=4, width=(64, 256, 256), dtype="bfloat16"), samples=30),),
        estimate=True,
    ),
    "cpu": Preset(
        (
            Task(
                Corrupted("cifar10", test_size=5000, severities=(1, 3, 5)),
                _quick(16, members=4),
                8,
                unfamiliar_size=2000,
            ),
        )
    ),
    "smoke": Preset(
        (
            Task(
                Corrupted("cifar10", 100, 20, corruptions=("contrast",), severities=(5,)),
                _quick(2, 20, members=2, width=(8, 8, 8)),
                samples=2,
                laplace_samples=2,
                unfamiliar_size=20,
            ),
        ),
        views="flips",
    ),
}
SEEDS = {"gpu": [0, 1, 2, 3, 4], "cpu": [0, 1, 2]}
