"""What can be trained: deep ensembles on any rows and labels, and an embedding without labels (Chen et al., 2020)."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from calib_jax._core.atomic import PathLike
from calib_jax._core.calling import as_arrays, has_four_axes, logits_in
from calib_jax._core.checks import (
    as_float,
    as_labels,
    as_numbers,
    check_count,
    check_range,
    check_shape,
    raise_for_values,
)
from calib_jax._core.compiling import is_all_ours
from calib_jax._core.images import check_images
from calib_jax._core.rows import count_rows, map_parts
from calib_jax._core.sharding import Strategy
from calib_jax._core.types import ArrayLike
from calib_jax.augment import mixup
from calib_jax.training._loop import OnEpoch, train
from calib_jax.training._member import augment_batch
from calib_jax.training._networks import as_network
from calib_jax.training._recipe import Recipe, batch_loss
from calib_jax.uncertainty import fit_distance

_TEMPERATURE = 0.2  # of SimCLR's loss


def train_ensemble(
    key: jax.Array,
    model: nn.Module | Callable[..., Any],
    images: Any,
    labels: ArrayLike,
    recipe: Recipe,
    *,
    num_members: int = 1,
    initial: Any = None,
    checkpoint_dir: PathLike | None = None,
    checkpoint_seconds: float = 300.0,
    on_epoch: OnEpoch | None = None,
    strategy: Strategy | None = None,
    members_at_once: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> Any:
    """Train independent members, for `parallel.ensemble_predictor`.

    Member k takes its first weights, data order and augmentations from `fold_in(key, k)`, so it does not
    depend on the other members or the devices. All of a network's state and random streams take part. At the end,
    BatchNorm's statistics are recomputed on up to 2,000 unmixed, unaugmented training rows.

    Args:
        key: a JAX random key.
        model: a Linen module, such as one from `models.create`. Or a function from `nnx.Rngs` to an NNX module, or an
            NNX or bound Linen module whose weights every member starts from. It is told its mode by an argument such
            as `train` or `deterministic`, if it has one, and returns logits [B, C].
        images: the rows. Images are [N, H, W, channels], uint8 or floats in [0, 1], or a data set's streamed
            `images`, and the network gets them as floats. With `Recipe(augment=None)`, or an augmentation of yours,
            they may be any array or DataFrame, or a dict or tuple of those, which it gets as they are.
        labels: [N] class indices, or [N, C] probabilities, such as a teacher's.
        recipe: the training settings.
        num_members: K.
        initial: one Linen network's variables for every member to start from, to fine-tune.
        checkpoint_dir: saves each member when it is done. The same call resumes there to the same result, and
            a larger `num_members` trains only the new members. Other settings are refused, and a checksum catches
            damage. It may be on Google Cloud Storage, as "gs://bucket/run", which is tried before any training.
        checkpoint_seconds: unfinished members are also saved, at the end of an epoch, once this long has passed.
        on_epoch: `on_epoch(member, epoch, variables)` is called after each epoch. Both count from 0, and `variables`
            are that member's alone, or its NNX module. Until the last epoch, BatchNorm's statistics are the running
            ones. If it raises, the work so far is saved, without a `checkpoint_dir` in a folder that the error
            names. With several processes, the last checkpoint stands.
        strategy: "vmap" trains members together and "loop" in turn. The default is "loop" on CPU and
            "vmap" on accelerators.
        members_at_once: how many train together, when all would not fit in memory. Overrides `strategy`.
        mesh: spreads members and batches over devices; see `parallel.make_mesh`.
        progress: show a bar.

    Returns:
        Linen's variables, or one NNX module in evaluation mode, with the members on a leading axis of every array.
        With the recipe's `snapshots` or `swag_draws`, each member gives that many in a row.

    Raises:
        FloatingPointError: when a loss turns NaN. Nothing after the last sound checkpoint is saved.
    """
    rows = as_training_rows(images, recipe)
    check_count("num_members", num_members)
    check_range("checkpoint_seconds", checkpoint_seconds, 0)
    if on_epoch is not None and not callable(on_epoch):
        raise TypeError(f"on_epoch must be a function of member, epoch and variables, got {on_epoch!r}.")
    network, initial = as_network(model, initial)
    example = jax.tree.map(lambda x: np.zeros((2, *x.shape[1:]), x.dtype), rows)
    logits = jax.eval_shape(
        lambda v, x: logits_in(network.predict(network.init(key, x) if v is None else v, x)), initial, example
    )
    shape = getattr(logits, "shape", type(logits).__name__)
    if shape != (2, shape[-1]) or shape[-1] < 2:
        raise ValueError(f"model must return logits [B, C], for two classes or more, but for 2 rows it gave {shape}.")
    stacked = train(
        key,
        network,
        rows,
        _as_targets(labels, count_rows(rows), shape[-1]),
        recipe,
        mixup_loss,
        num_members=num_members,
        initial=initial,
        checkpoint_dir=checkpoint_dir,
        checkpoint_seconds=checkpoint_seconds,
        on_epoch=on_epoch,
        strategy=strategy,
        members_at_once=members_at_once,
        mesh=mesh,
        progress=progress,
    )
    return network.result(stacked)


def as_training_rows(images: Any, recipe: Recipe) -> Any:
    def as_numeric(name: str, part: Any) -> Any:
        is_streamed = has_four_axes(part) and not isinstance(part, np.ndarray)
        return part if is_streamed else as_numbers(f"images{name}", part)

    rows = map_parts(as_numeric, as_arrays(images))
    check_count("the number of rows", count_rows(rows), least=2)
    if recipe.alternate_flips and not has_four_axes(rows):
        raise ValueError("alternate_flips is for images, [N, H, W, channels].")
    if recipe.augment is not None and (has_four_axes(rows) or is_all_ours(recipe.augment)):
        try:
            check_images(rows)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{error} To train on rows as they are, use Recipe(augment=None).") from None
    return rows


def _as_targets(labels: ArrayLike, count: int, classes: int) -> np.ndarray:
    labels = np.asarray(as_numbers("labels", labels))
    if is_soft := labels.ndim == 2:
        check_shape("labels", labels, (count, classes), f"[{count}], or [{count}, {classes}] for the model's classes")
        if (labels <= 0).all() and (labels < 0).any():
            raise ValueError("Soft labels must be probabilities. For log-probabilities, pass np.exp(labels).")
    labels = labels.astype(np.float32) if is_soft else as_labels(labels, count)
    raise_for_values(np.zeros((1, classes)), labels)
    return labels / labels.sum(axis=1, keepdims=True) if is_soft else labels.astype(np.int32)


def mixup_loss(key: jax.Array, recipe: Recipe, forward: Callable, rows: Any, labels: jax.Array) -> jax.Array:
    augment_key, mixup_key = jax.random.split(key)
    rows = augment_batch(augment_key, recipe, rows)
    if recipe.mixup:
        # Mixing an identity matrix records each blend's ingredients before the class count is known.
        rows, shares = mixup(mixup_key, rows, jnp.eye(len(labels)), alpha=recipe.mixup)
    logits = forward(rows)
    targets = labels if labels.ndim == 2 else jax.nn.one_hot(labels, logits.shape[-1])
    return batch_loss(recipe, logits, jnp.matmul(shares, targets, precision="highest") if recipe.mixup else targets)


def train_embedding(
    key: jax.Array,
    model: nn.Module | Callable[..., Any],
    images: Any,
    recipe: Recipe,
    *,
    checkpoint_dir: PathLike | None = None,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> Any:
    """Train `model` by SimCLR, so that two augmented views of an image get close outputs.

    The model's outputs are the embedding: `models.create(name, 128)` gives 128 dimensions. Use
    `augment.SimCLRPolicy` in the recipe; its mixup and its loss play no part. The other arguments are those of
    `train_ensemble`.

    Returns:
        One network's Linen variables, or its NNX module, without a leading axis.
    """
    if recipe.augment is None or recipe.snapshots > 1 or recipe.swag_draws:
        raise ValueError("An embedding's recipe needs an augment, such as SimCLRPolicy(), and no snapshots or SWAG.")
    images = as_training_rows(images, recipe)
    unlabelled = np.zeros(count_rows(images), np.int32)
    network, initial = as_network(model, None)
    stacked = train(
        key, network, images, unlabelled, recipe, _contrastive_loss,
        initial=initial, checkpoint_dir=checkpoint_dir, mesh=mesh, progress=progress,
    )  # fmt: skip
    return network.result(jax.tree.map(lambda x: x[0], stacked))


def nearest_distance(embeddings: ArrayLike, reference: ArrayLike) -> jax.Array:
    """For each row of [N, D] `embeddings`, the distance on the unit sphere to the nearest row of `reference`.

    Returns:
        Distances [N], from 0 to 2.

    Examples:
        >>> cj.training.nearest_distance([[2.0, 0.0], [-1.0, 0.0]], [[1.0, 0.0]]).tolist()
        [0.0, 2.0]
    """
    embeddings, reference = as_numbers("embeddings", embeddings), as_numbers("reference", reference)
    check_shape("embeddings", embeddings, (None, None), "[N, D]")
    check_shape("reference", reference, (None, embeddings.shape[1]), f"[M, {embeddings.shape[1]}]")
    return fit_distance(reference, None, method="neighbours", k=1)(embeddings)


def _on_sphere(x: jax.Array) -> jax.Array:
    x = as_float(x)
    return x / jnp.sqrt(jnp.maximum(jnp.sum(x * x, axis=-1, keepdims=True), 1e-24))


def _contrastive_loss(key: jax.Array, recipe: Recipe, forward: Callable, rows: Any, labels: jax.Array) -> jax.Array:
    count, twice = 2 * len(labels), jax.tree.map(lambda x: jnp.concatenate([x, x]), rows)
    embeddings = _on_sphere(forward(augment_batch(key, recipe, twice)))
    similarity = embeddings @ embeddings.T / _TEMPERATURE - 1e9 * jnp.eye(count)
    twins = jnp.roll(jnp.arange(count), len(labels))
    return optax.softmax_cross_entropy_with_integer_labels(similarity, twins).mean()
