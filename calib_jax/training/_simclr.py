"""An embedding learnt without labels (SimCLR, Chen et al., 2020), and distances in it."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from calib_jax._core.atomic import PathLike
from calib_jax._core.checks import as_float, as_numbers, check_shape
from calib_jax._core.rows import count_rows
from calib_jax._core.types import ArrayLike
from calib_jax.training._ensemble import as_training_rows
from calib_jax.training._loop import train
from calib_jax.training._member import augment_batch
from calib_jax.training._networks import as_network
from calib_jax.training._recipe import Recipe

_TEMPERATURE = 0.2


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
    """Train `model` so that two augmented views of an image get close outputs.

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
    return _nearest(embeddings, reference)


@jax.jit
def _nearest(embeddings: jax.Array, reference: jax.Array) -> jax.Array:
    reference = _on_sphere(reference)
    cosine = jax.lax.map(
        lambda row: jnp.matmul(reference, row, precision="highest").max(),
        _on_sphere(embeddings),
        batch_size=512,
    )
    return jnp.sqrt(jnp.maximum(2 - 2 * cosine, 0))


def _on_sphere(x: jax.Array) -> jax.Array:
    x = as_float(x)
    return x / jnp.sqrt(jnp.maximum(jnp.sum(x * x, axis=-1, keepdims=True), 1e-24))


def _contrastive_loss(key: jax.Array, recipe: Recipe, forward: Callable, rows: Any, labels: jax.Array) -> jax.Array:
    count, twice = 2 * len(labels), jax.tree.map(lambda x: jnp.concatenate([x, x]), rows)
    embeddings = _on_sphere(forward(augment_batch(key, recipe, twice)))
    similarity = embeddings @ embeddings.T / _TEMPERATURE - 1e9 * jnp.eye(count)
    twins = jnp.roll(jnp.arange(count), len(labels))
    return optax.softmax_cross_entropy_with_integer_labels(similarity, twins).mean()
