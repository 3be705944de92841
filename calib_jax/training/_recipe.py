"""Training settings, and the optimiser and the loss that they describe."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from calib_jax import posterior
from calib_jax._core.checks import check_count, check_range
from calib_jax.augment import CropAndFlip
from calib_jax.base import Augment
from calib_jax.training._quick import PEAK_RATE, quick_optimizer

OwnOptimizer: TypeAlias = optax.GradientTransformation | Callable[[optax.Schedule], optax.GradientTransformation]
_SWAG_RANK = 20


class _DefaultRate(float):
    """It stays recognisable through `dataclasses.replace`, so it cannot reach an optimiser that it does not suit."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train. The defaults suit "small_cnn" on about a thousand 32 px images.

    Attributes:
        epochs: passes over the data.
        learning_rate: the peak of a one-cycle schedule, which rises linearly from 0 for the `warmup`
            share of the steps and falls linearly to 0. Only "sgd" has a default.
        optimizer: "sgd" is Nesterov with momentum 0.9, "adamw" suits fine-tuning, and "quick" is `quick_recipe`'s. Or
            any of optax's, with its own weight decay: `optax.lion` is called with the schedule, and needs a
            `learning_rate`, while `optax.lion(1e-4)` is used as it is.
        mixup: the alpha of mixup; 0 is none.
        augment: `augment(key, row) -> row`, applied before mixup. The default is for images. With None, the network
            trains on the rows as they are.
        alternate_flips: mirror each image in every other epoch, from a random start, before `augment`. A short run
            then sees both sides of every image.
        frozen: layers that keep their weights and BatchNorm statistics, by path: ("backbone",) trains the
            head alone, and "backbone/layer1" covers "backbone/layer1.0" and "backbone/layer1.1".
        loss: `loss(logits, targets)` in place of cross-entropy, for each row or for the batch. Both are [B, C],
            and the targets are probabilities.
        label_smoothing: the share of each target that is spread evenly over the classes.
        focal_gamma: above 0, the loss is focal (Lin et al., 2017): -sum(targets (1 - p)^gamma log p).
        keep_last_batch: also train on the rows that do not fill an epoch's last batch, if they are two or more.
        init_scale: multiplies the first random weights of convolutions. `6**-0.5` turns He's variance into PyTorch's.
        snapshots: cycles of the schedule, which share the epochs. The end of each gives a member (Huang et al., 2017).
        swag_draws: above 0, a run gives this many members, drawn by `posterior.sample_swag`.
        swag_start: the share of the steps after which the rate stays as it is, and SWAG collects the weights. It does
            so once an epoch, or more often where that would give fewer than 20.

    Examples:
        >>> import optax
        >>> cj.training.Recipe(optimizer=optax.lion, learning_rate=1e-3, label_smoothing=0.1).epochs
        100
    """

    epochs: int = 100
    batch_size: int = 50
    learning_rate: float = _DefaultRate(0.1)
    warmup: float = 0.25
    weight_decay: float = 2e-3
    optimizer: Literal["sgd", "adamw", "quick"] | OwnOptimizer = "sgd"
    mixup: float = 0.0
    augment: Augment | None = dataclasses.field(default_factory=CropAndFlip)
    alternate_flips: bool = False
    frozen: tuple[str, ...] = ()
    loss: Callable[[jax.Array, jax.Array], jax.Array] | None = None
    label_smoothing: float = 0.0
    focal_gamma: float = 0.0
    keep_last_batch: bool = False
    init_scale: float = 1.0
    snapshots: int = 1
    swag_draws: int = 0
    swag_start: float = 0.75

    def __post_init__(self) -> None:
        check_count("epochs", self.epochs)
        check_count("batch_size", self.batch_size, least=2)
        for name in ("warmup", "label_smoothing", "swag_start"):
            check_range(name, getattr(self, name), 0, 1)
        for name in ("learning_rate", "weight_decay", "mixup", "focal_gamma", "init_scale"):
            check_range(name, getattr(self, name), 0)
        if not isinstance(self.frozen, tuple):
            raise TypeError(f"frozen must be a tuple of paths, such as ('backbone',), got {self.frozen!r}.")
        if self.loss is not None and not callable(self.loss):
            raise TypeError(f"loss must be a function of logits and targets, got {self.loss!r}.")
        if self.loss is not None and self.focal_gamma:
            raise ValueError("Give either loss or focal_gamma: each replaces cross-entropy.")
        if self.augment is not None and not callable(self.augment):
            raise TypeError(f"augment must be a function of a key and a row, or None, got {self.augment!r}.")
        self._check_optimizer()
        self._check_samples()

    def _check_samples(self) -> None:
        check_count("snapshots", self.snapshots)
        check_count("swag_draws", self.swag_draws, least=0)
        if self.epochs % self.snapshots:
            raise ValueError(f"epochs must be a multiple of snapshots, got {self.epochs} and {self.snapshots}.")
        if self.snapshots > 1 and self.swag_draws:
            raise ValueError("Give either snapshots or swag_draws: each has a schedule of its own.")
        if self.snapshots > 1 and isinstance(self.optimizer, optax.GradientTransformation):
            raise ValueError("snapshots needs to set the rate: write optimizer=optax.adam, learning_rate=1e-3, say.")

    def _check_optimizer(self) -> None:
        if isinstance(self.optimizer, optax.GradientTransformation):
            unused = ["learning_rate", "warmup", "weight_decay"]
        elif callable(self.optimizer):
            unused = ["weight_decay"]
        elif self.optimizer in ("sgd", "adamw", "quick"):
            unused = []
        else:
            raise ValueError(f"optimizer must be 'sgd', 'adamw' or 'quick', or one of optax's, got {self.optimizer!r}.")
        if self.optimizer != "sgd" and "learning_rate" not in unused and isinstance(self.learning_rate, _DefaultRate):
            raise ValueError(
                'Any optimizer but "sgd" needs its rate: add learning_rate=1e-3, say, as the peak of the schedule, or '
                "pass a finished one, such as optax.adam(1e-3)."
            )
        for name in unused:
            if getattr(self, name) not in (0, getattr(Recipe, name)):
                raise ValueError(
                    f"{name} does not reach an optimizer of your own. Set it there, and leave it out here."
                )


def quick_recipe(epochs: int = 8, **changes: Any) -> Recipe:
    """The recipe for `models.create("quick_cnn", ...)`, whose rates suit no other network.

    Convolutions train by Muon, and the rest by SGD with a cap on each step, at rates that fall linearly to 0. Batches
    have 400 images, which are shifted by up to 2 pixels and flipped in every other epoch. Its label smoothing of 0.2
    makes the network under-confident, as mixup does. To study calibration, or mixup, pass `label_smoothing=0`.

    Args:
        epochs: passes over the data.
        changes: any other attributes of `Recipe`.

    Returns:
        A `Recipe`.

    Examples:
        >>> cj.training.quick_recipe(epochs=12, mixup=1.0, label_smoothing=0.0).batch_size
        400

    References:
        Jordan, 94% on CIFAR-10 in 3.29 seconds on a single GPU, 2024, and the Muon version of its code, airbench.
    """
    settings: dict[str, Any] = {"batch_size": 400, "label_smoothing": 0.2}
    settings |= {"optimizer": "quick", "learning_rate": PEAK_RATE, "warmup": 0.0, "weight_decay": 0.004}
    settings |= {"augment": CropAndFlip(pad=2, flip_prob=0.0), "alternate_flips": True}
    return Recipe(epochs=epochs, **settings | changes)


def one_cycle(recipe: Recipe, steps: int) -> optax.Schedule:
    rising = int(recipe.warmup * steps)
    up = optax.linear_schedule(0.0, recipe.learning_rate, max(rising, 1))
    down = optax.linear_schedule(recipe.learning_rate, 0.0, max(steps - rising, 1))
    return optax.join_schedules([up, down], [rising])


def make_optimizer(recipe: Recipe, steps: int) -> optax.GradientTransformationExtraArgs:
    """For parameters in one flat dict, by path. `update` also takes the loss's `value` and `value_fn`."""
    cycle = steps // recipe.snapshots
    rate = one_cycle(recipe, cycle)
    if not recipe.swag_draws:
        return _with_rate(recipe, rate if recipe.snapshots == 1 else lambda step: rate(step % cycle))
    start = int(recipe.swag_start * steps)
    if steps - start < 2:
        raise ValueError(f"SWAG needs two steps or more, and gets {steps - start}. Lower swag_start, or add epochs.")
    every = min(max((steps - start) // _SWAG_RANK, 1), steps // recipe.epochs)
    collect = posterior.swag(start=start, every=every, rank=min(_SWAG_RANK, steps - start))
    return optax.chain(_with_rate(recipe, lambda step: rate(jnp.minimum(step, start))), collect)


def _with_rate(recipe: Recipe, schedule: optax.Schedule) -> optax.GradientTransformationExtraArgs:
    optimizer = recipe.optimizer
    if optimizer == "adamw":
        return optax.adamw(schedule, weight_decay=recipe.weight_decay)
    if optimizer == "quick":
        return quick_optimizer(schedule, recipe.weight_decay)
    if optimizer == "sgd":
        descent = optax.sgd(schedule, momentum=0.9, nesterov=True)
        return optax.chain(optax.add_decayed_weights(recipe.weight_decay), descent)
    return _on_nested_parameters(optimizer(schedule) if callable(optimizer) else optimizer)


def _on_nested_parameters(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """A user's masks and labels follow the model's own tree."""
    inner = optax.with_extra_args_support(optimizer)

    def nested(flat: dict[str, jax.Array]) -> Any:
        return unflatten_dict(flat, sep="/")

    def update(gradient: Any, state: Any, params: Any, *, value: jax.Array, value_fn: Callable) -> tuple[Any, Any]:
        loss = {"value": value, "grad": nested(gradient), "value_fn": lambda x: value_fn(flatten_dict(x, sep="/"))}
        updates, state = inner.update(nested(gradient), state, nested(params), **loss)
        return flatten_dict(updates, sep="/"), state

    return optax.GradientTransformationExtraArgs(lambda params: inner.init(nested(params)), update)  # type: ignore[arg-type]


def batch_loss(recipe: Recipe, logits: jax.Array, targets: jax.Array) -> jax.Array:
    if recipe.label_smoothing:
        targets = optax.smooth_labels(targets, recipe.label_smoothing)
    if not recipe.focal_gamma:
        return jnp.mean((recipe.loss or optax.softmax_cross_entropy)(logits, targets))
    log_probs = jax.nn.log_softmax(logits)
    # The floor keeps the power's gradient finite where a probability has rounded to 1.
    doubt = jnp.maximum(-jnp.expm1(log_probs), 1e-12)
    return -jnp.sum(targets * doubt**recipe.focal_gamma * log_probs, axis=-1).mean()
