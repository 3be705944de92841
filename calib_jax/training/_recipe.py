"""Training settings, and the optimiser that they describe."""

import dataclasses
from typing import Literal

import optax

from calib_jax._core.checks import check_count, check_range
from calib_jax.augment import CropAndFlip
from calib_jax.base import Augment


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train. The defaults suit "small_cnn" on about a thousand 32 px images.

    Attributes:
        epochs: passes over the data. Each leaves out the images that do not fill a last batch.
        learning_rate: the peak of a one-cycle schedule, which rises linearly from 0 for the `warmup`
            share of the steps and falls linearly to 0.
        optimizer: "sgd" is Nesterov with momentum 0.9; "adamw" suits fine-tuning.
        mixup: the alpha of mixup; 0 switches it off.
        augment: `augment(key, image) -> image`, applied before mixup.
        frozen: layers that keep their weights and BatchNorm statistics, by path: ("backbone",) trains the
            head alone, and "backbone/layer1" covers "backbone/layer1.0" and "backbone/layer1.1".
    """

    epochs: int = 100
    batch_size: int = 50
    learning_rate: float = 0.1
    warmup: float = 0.25
    weight_decay: float = 2e-3
    optimizer: Literal["sgd", "adamw"] = "sgd"
    mixup: float = 1.0
    augment: Augment = dataclasses.field(default_factory=CropAndFlip)
    frozen: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_count("epochs", self.epochs)
        check_count("batch_size", self.batch_size, least=2)
        check_range("warmup", self.warmup, 0, 1)
        for name in ("learning_rate", "weight_decay", "mixup"):
            check_range(name, getattr(self, name), 0)
        if self.optimizer not in ("sgd", "adamw"):
            raise ValueError(f"optimizer must be 'sgd' or 'adamw', got {self.optimizer!r}.")
        if not isinstance(self.frozen, tuple):
            raise TypeError(f"frozen must be a tuple of paths, such as ('backbone',), got {self.frozen!r}.")


def one_cycle(recipe: Recipe, steps: int) -> optax.Schedule:
    rising = int(recipe.warmup * steps)
    up = optax.linear_schedule(0.0, recipe.learning_rate, max(rising, 1))
    down = optax.linear_schedule(recipe.learning_rate, 0.0, max(steps - rising, 1))
    return optax.join_schedules([up, down], [rising])


def make_optimizer(recipe: Recipe, steps: int) -> optax.GradientTransformation:
    schedule = one_cycle(recipe, steps)
    if recipe.optimizer == "adamw":
        return optax.adamw(schedule, weight_decay=recipe.weight_decay)
    return optax.chain(optax.add_decayed_weights(recipe.weight_decay), optax.sgd(schedule, momentum=0.9, nesterov=True))
