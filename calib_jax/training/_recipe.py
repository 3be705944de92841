"""Training settings, and the optimiser and the loss that they describe."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from calib_jax._core.checks import check_count, check_range
from calib_jax.augment import CropAndFlip
from calib_jax.base import Augment

OwnOptimizer: TypeAlias = optax.GradientTransformation | Callable[[optax.Schedule], optax.GradientTransformation]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train. The defaults suit "small_cnn" on about a thousand 32 px images.

    Attributes:
        epochs: passes over the data.
        learning_rate: the peak of a one-cycle schedule, which rises linearly from 0 for the `warmup`
            share of the steps and falls linearly to 0.
        optimizer: "sgd" is Nesterov with momentum 0.9; "adamw" suits fine-tuning. Or any of optax's, with its own
            weight decay: `optax.lion` is called with the schedule, and `optax.lion(1e-4)` is used as it is.
        mixup: the alpha of mixup; 0 switches it off.
        augment: `augment(key, image) -> image`, applied before mixup.
        frozen: layers that keep their weights and BatchNorm statistics, by path: ("backbone",) trains the
            head alone, and "backbone/layer1" covers "backbone/layer1.0" and "backbone/layer1.1".
        loss: `loss(logits, targets)` in place of cross-entropy, for each row or for the batch. Both are [B, C],
            and the targets are probabilities.
        label_smoothing: the share of each target that is spread evenly over the classes.
        focal_gamma: above 0, the loss is focal (Lin et al., 2017): -sum(targets (1 - p)^gamma log p).
        keep_last_batch: also train on the images that do not fill an epoch's last batch, if they are two or more.
        init_scale: multiplies the first random weights of convolutions. `6**-0.5` turns He's variance into PyTorch's.

    Examples:
        >>> import optax
        >>> cj.training.Recipe(optimizer=optax.lion, learning_rate=1e-3, label_smoothing=0.1).epochs
        100
    """

    epochs: int = 100
    batch_size: int = 50
    learning_rate: float = 0.1
    warmup: float = 0.25
    weight_decay: float = 2e-3
    optimizer: Literal["sgd", "adamw"] | OwnOptimizer = "sgd"
    mixup: float = 1.0
    augment: Augment = dataclasses.field(default_factory=CropAndFlip)
    frozen: tuple[str, ...] = ()
    loss: Callable[[jax.Array, jax.Array], jax.Array] | None = None
    label_smoothing: float = 0.0
    focal_gamma: float = 0.0
    keep_last_batch: bool = False
    init_scale: float = 1.0

    def __post_init__(self) -> None:
        check_count("epochs", self.epochs)
        check_count("batch_size", self.batch_size, least=2)
        for name in ("warmup", "label_smoothing"):
            check_range(name, getattr(self, name), 0, 1)
        for name in ("learning_rate", "weight_decay", "mixup", "focal_gamma", "init_scale"):
            check_range(name, getattr(self, name), 0)
        if not isinstance(self.frozen, tuple):
            raise TypeError(f"frozen must be a tuple of paths, such as ('backbone',), got {self.frozen!r}.")
        if self.loss is not None and not callable(self.loss):
            raise TypeError(f"loss must be a function of logits and targets, got {self.loss!r}.")
        if self.loss is not None and self.focal_gamma:
            raise ValueError("Give either loss or focal_gamma: each replaces cross-entropy.")
        self._check_optimizer()

    def _check_optimizer(self) -> None:
        if isinstance(self.optimizer, optax.GradientTransformation):
            unused = ["learning_rate", "warmup", "weight_decay"]
        elif callable(self.optimizer):
            unused = ["weight_decay"]
        elif self.optimizer in ("sgd", "adamw"):
            unused = []
        else:
            raise ValueError(f"optimizer must be 'sgd' or 'adamw', or one of optax's, got {self.optimizer!r}.")
        for name in unused:
            if getattr(self, name) not in (0, getattr(Recipe, name)):
                raise ValueError(
                    f"{name} does not reach an optimizer of your own. Set it there, and leave it out here."
                )


def one_cycle(recipe: Recipe, steps: int) -> optax.Schedule:
    rising = int(recipe.warmup * steps)
    up = optax.linear_schedule(0.0, recipe.learning_rate, max(rising, 1))
    down = optax.linear_schedule(recipe.learning_rate, 0.0, max(steps - rising, 1))
    return optax.join_schedules([up, down], [rising])


def make_optimizer(recipe: Recipe, steps: int) -> optax.GradientTransformationExtraArgs:
    """For parameters in one flat dict, by path. `update` also takes the loss's `value` and `value_fn`."""
    schedule, optimizer = one_cycle(recipe, steps), recipe.optimizer
    if optimizer == "adamw":
        return optax.adamw(schedule, weight_decay=recipe.weight_decay)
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
