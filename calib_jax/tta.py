"""Test-time augmentation (Hekler, Brinker and Buettner, 2023)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from calib_jax._core.checks import check_count, is_concrete
from calib_jax._core.compiling import compiled
from calib_jax._core.sharding import WHOLE, with_automatic_axes
from calib_jax._runtime.batches import read_ahead
from calib_jax._runtime.images import Images, as_float_images, check_images, in_unit_range
from calib_jax._runtime.mesh import mesh_for_batches, place, round_up, to_host
from calib_jax._runtime.progress import progress_bar
from calib_jax.augment import HeklerPolicy
from calib_jax.base import Augment

__all__ = ["view_logits"]

_DEFAULT_POLICY = HeklerPolicy()


def view_logits(
    key: jax.Array,
    predict: Callable[[Any], Any],
    images: Images,
    *,
    num_augmentations: int = 4,
    augment: Augment = _DEFAULT_POLICY,
    batch_size: int = 128,
    first_index: int | jax.Array = 0,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> jax.Array:
    """A model's logits on each image and on T augmented views of it, as [1 + T, N, C]. View 0 is clean.

    Algorithm 1 of Hekler et al. is `calibrator(logit_pool(view_logits(...)))`. View t of image i is drawn
    from `fold_in(fold_in(key, first_index + i), t)`, so it does not depend on batches or devices.

    Args:
        key: a JAX random key.
        predict: `predict(images) -> [B, C]`, called as it is, so pass a compiled function. Outside `jit`
            it may be any NumPy callable. An ensemble that returns [K, B, C] gives [1 + T, K, N, C].
        images: [N, H, W, channels], floats in [0, 1] or uint8, or a data set's streamed `images`.
            `predict` always receives floats in [0, 1].
        num_augmentations: T. With 0 this is plain batched prediction.
        augment: `augment(key, image) -> image`.
        batch_size: images in each call of `predict`.
        first_index: the index of `images[0]` in its data set, when you pass a data set in parts.
        mesh: any mesh, to spread each batch over its devices.
        progress: show a bar on long runs.

    Example:
        >>> predict = lambda images: images.mean(axis=(1, 2))
        >>> cj.tta.view_logits(jax.random.key(0), predict, jnp.ones((6, 8, 8, 3))).shape
        (5, 6, 3)
    """
    check_images(images)
    check_count("num_augmentations", num_augmentations, least=0)
    check_count("batch_size", batch_size)
    mesh = mesh_for_batches(mesh)
    spread = WHOLE if mesh is None else jax.P(mesh.axis_names)
    count = images.shape[0]
    batch_size = round_up(min(batch_size, count), 1 if mesh is None else mesh.size)
    # The last batch repeats the last image, so that `predict` compiles for one shape.
    batches = np.minimum(np.arange(round_up(count, batch_size)), count - 1).reshape(-1, batch_size)

    def logits_of(batch: Any, rows: Any, first: bool) -> list[Any]:
        clean = _clean(batch)
        views = (
            compiled(_view, key, batch, first_index + rows, view, augment=augment, spread=spread)
            for view in range(1, 1 + num_augmentations)
        )
        logits = [predict(clean)]
        if first:
            _check_output(logits[0], predict, clean)
        return logits + [predict(view) for view in views]

    if any(isinstance(x, jax.core.Tracer) for x in (key, images, first_index)):
        return _traced(logits_of, jnp.asarray(images), batches, mesh, spread)
    if isinstance(images, jax.Array) and jax.typeof(images).sharding.mesh.explicit_axes:
        images = to_host(images)  # which can be indexed

    def read(rows: np.ndarray) -> tuple[Any, np.ndarray]:
        return images[rows], rows

    parts: list[Any] = []
    with progress_bar("Predicting", len(batches), progress) as bar:
        for batch, rows in map(read, batches) if isinstance(images, jax.Array) else read_ahead(read, batches):
            if mesh is not None and is_concrete(batch):
                batch = place(batch, mesh, *spread)
            views = logits_of(batch, rows, first=not parts)
            # Joining on the host avoids compiling a concatenation for each number of batches.
            xp: Any = np if is_concrete(views) else jnp
            parts.append(xp.stack(views if xp is jnp else to_host(views)))
            bar.update()
    return _promoted(xp.concatenate(parts, axis=-2)[..., :count, :])


def _traced(logits_of: Callable, images: jax.Array, batches: np.ndarray, mesh: Mesh | None, spread: jax.P) -> jax.Array:
    def one_batch(rows: jax.Array) -> jax.Array:
        batch = with_automatic_axes(lambda images, rows: images[rows], images, rows, result=spread)
        if mesh is not None:
            lay_out = jax.sharding.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
            batch = lay_out(batch, jax.NamedSharding(mesh, spread))
        logits = jnp.stack(logits_of(batch, rows, first=True))
        valid = in_unit_range(as_float_images(batch))
        return jnp.where(valid.reshape((1,) * (logits.ndim - 2) + (-1, 1)), logits, jnp.nan)

    def joined(logits: jax.Array) -> jax.Array:
        logits = jnp.moveaxis(logits, 0, -3)
        return _promoted(logits.reshape(*logits.shape[:-3], -1, logits.shape[-1])[..., : len(images), :])

    return with_automatic_axes(joined, jax.lax.map(one_batch, batches))


_clean = jax.jit(as_float_images)


def _view(
    key: jax.Array, images: jax.Array, indices: jax.Array, view: int, *, augment: Augment, spread: jax.P
) -> jax.Array:
    def augmented(key: jax.Array, images: jax.Array, indices: jax.Array, view: int) -> jax.Array:
        keys = jax.vmap(lambda index: jax.random.fold_in(jax.random.fold_in(key, index), view))(indices)
        return jax.vmap(augment)(keys, as_float_images(images))

    return with_automatic_axes(augmented, key, images, indices, view, result=spread)


def _check_output(logits: Any, predict: Callable[[Any], Any], images: jax.Array) -> None:
    shape, count = list(getattr(logits, "shape", ())), len(images)
    fits = len(shape) >= 2 and shape[-2] == count
    if fits and count in shape[:-2]:  # members or pixels that number as many as the images: see which axis grows
        doubled = with_automatic_axes(lambda x: jnp.concatenate([x, x]), images)
        fits = predict(doubled).shape[-2] == 2 * count
    if not fits:
        raise ValueError(
            f"predict must return logits [{count}, C] for {count} images, got {shape or type(logits).__name__}. "
            "Wrap a single binary logit in from_binary_logits(z.ravel()). A logit for each pixel is not supported, "
            "because its views would have to be warped back."
        )


def _promoted(logits: Any) -> jax.Array:
    logits = jnp.asarray(logits)
    return logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
