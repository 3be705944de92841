"""Deep ensembles of classifiers, trained with mixup."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from calib_jax._core.atomic import PathLike
from calib_jax._core.checks import as_labels, check_count, raise_for_values
from calib_jax._core.images import Images, check_images
from calib_jax._core.mesh import Strategy
from calib_jax._core.types import ArrayLike
from calib_jax.augment import mixup
from calib_jax.training._loop import train
from calib_jax.training._member import augment_batch
from calib_jax.training._networks import as_network
from calib_jax.training._recipe import Recipe, batch_loss


def train_ensemble(
    key: jax.Array,
    model: nn.Module | Callable[..., Any],
    images: Images,
    labels: ArrayLike,
    recipe: Recipe,
    *,
    num_members: int = 1,
    initial: Any = None,
    checkpoint_dir: PathLike | None = None,
    strategy: Strategy | None = None,
    members_at_once: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> Any:
    """Train independent members and return their variables, stacked for `parallel.ensemble_predictor`.

    Member k takes its first weights, data order and augmentations from `fold_in(key, k)`, so it does not
    depend on the other members or the devices. At the end, BatchNorm's statistics are recomputed on up
    to 2,000 unmixed, unaugmented training images.

    Args:
        key: a JAX random key.
        model: a Linen module called as `model(images, train=...)`, such as one from `models.create`. Or a
            function from `nnx.Rngs` to an NNX module, or an NNX module whose weights every member starts from. The
            result is then one NNX module in evaluation mode, with the members stacked in its arrays.
        images: [N, H, W, channels], uint8 or floats in [0, 1], or a data set's streamed `images`.
        labels: [N] class indices.
        recipe: the training settings.
        num_members: K.
        initial: one Linen network's variables for every member to start from, to fine-tune.
        checkpoint_dir: saves up to ten times a run. The same call resumes there to the same result, and
            a larger `num_members` trains only the new members. Other settings are refused. It may be
            on Google Cloud Storage, as "gs://bucket/run".
        strategy: "vmap" trains members together and "loop" in turn. The default is "loop" on CPU and
            "vmap" on accelerators.
        members_at_once: how many train together, when all would not fit in memory. Overrides `strategy`.
        mesh: spreads members and batches over devices; see `parallel.make_mesh`.
        progress: show a bar.

    Raises:
        FloatingPointError: when a loss turns NaN. Nothing after the last sound checkpoint is saved.
    """
    check_images(images)
    check_count("the number of images", images.shape[0], least=2)
    check_count("num_members", num_members)
    labels = np.asarray(as_labels(labels, images.shape[0]))
    example = jax.ShapeDtypeStruct((1, *images.shape[1:]), jnp.float32)
    network, initial = as_network(model, initial)
    outputs = jax.eval_shape(
        lambda v, x: network.predict(network.init(key, x) if v is None else v, x), initial, example
    )
    raise_for_values(np.zeros(outputs.shape), labels)
    stacked = train(
        key,
        network,
        images,
        labels.astype(np.int32),
        recipe,
        mixup_loss,
        num_members=num_members,
        initial=initial,
        checkpoint_dir=checkpoint_dir,
        strategy=strategy,
        members_at_once=members_at_once,
        mesh=mesh,
        progress=progress,
    )
    return network.result(stacked)


def mixup_loss(key: jax.Array, recipe: Recipe, forward: Callable, images: jax.Array, labels: jax.Array) -> jax.Array:
    augment_key, mixup_key = jax.random.split(key)
    # Mixing an identity matrix records each blend's ingredients before the class count is known.
    images, shares = mixup(
        mixup_key, augment_batch(augment_key, recipe, images), jnp.eye(len(labels)), alpha=recipe.mixup
    )
    logits = forward(images)
    targets = jnp.matmul(shares, jax.nn.one_hot(labels, logits.shape[-1]), precision="highest")
    return batch_loss(recipe, logits, targets)
