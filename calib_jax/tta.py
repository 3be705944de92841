"""Test-time augmentation (Hekler, Brinker and Buettner, 2023): a model's logits on views of images."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from calib_jax._core.batches import in_batches
from calib_jax._core.calling import Predict, as_function, logits_in
from calib_jax._core.checks import as_float, check_count, is_concrete
from calib_jax._core.compiling import compiled
from calib_jax._core.images import Images, Points, as_float_images, bilinear, check_images, pixel_grid
from calib_jax._core.numerics import finite, is_log_of_zero
from calib_jax._core.sharding import to_host, with_automatic_axes
from calib_jax._core.tensors import without_tensor
from calib_jax.augment import HeklerPolicy
from calib_jax.augment._views import carry
from calib_jax.base import Augment

__all__ = ["view_logits"]


def warped_back(
    augment: Augment, size: tuple[int, ...], key: jax.Array, logits: jax.Array, clean: jax.Array
) -> jax.Array:
    """A view's logits [H, W, C] at the original's pixels. Those that the view cut off keep the `clean` logits.

    The logits may be coarser than the image, whose height and width are `size`.
    """
    height, width, _ = clean.shape
    rows, columns = pixel_grid(height, width)
    points = carry(augment, key, Points((rows + 0.5) / height, (columns + 0.5) / width), size)
    seen = points.inside()
    y, x = (_position(jnp.where(seen, share, 0), side) for share, side in zip(points, logits.shape, strict=False))
    values = bilinear(finite(logits), y, x, "edge")
    return jnp.where(seen[..., None], jnp.where(is_log_of_zero(values), -jnp.inf, values), clean)


def _position(share: jax.Array, side: int) -> jax.Array:
    """In pixels. Rounding must not mix a neighbour into a pixel that has moved whole."""
    position = share * side - 0.5
    return jnp.where(jnp.abs(position - position.round()) < 1e-3, position.round(), position)


_DEFAULT_POLICY = HeklerPolicy()


def view_logits(
    key: jax.Array,
    predict: Predict,
    images: Images,
    *,
    num_augmentations: int = 4,
    augment: Augment = _DEFAULT_POLICY,
    batch_size: int = 128,
    first_index: int | jax.Array = 0,
    mesh: Mesh | None = None,
    progress: bool = True,
    views: Sequence[Augment] | None = None,
    dense: bool = False,
) -> jax.Array:
    """A model's logits on each image and on T augmented views of it. View 0 is clean.

    Algorithm 1 of Hekler et al. is `calibrator(logit_pool(view_logits(...)))`. View t of image i is drawn
    from `fold_in(fold_in(key, first_index + i), t)`, so it does not depend on batches or devices.

    Args:
        key: a JAX random key.
        predict: `predict(images) -> [B, C]`, called as it is, so pass a compiled function. Outside `jit`
            it may be any NumPy callable. An NNX, PyTorch or bound Linen module runs in evaluation mode.
        images: [N, H, W, channels], floats in [0, 1] or uint8, or a data set's streamed `images`.
            `predict` always receives floats in [0, 1].
        num_augmentations: T. With 0 this is plain batched prediction.
        augment: `augment(key, image) -> image`.
        batch_size: images in each call of `predict`.
        first_index: the index of `images[0]` in its data set, when you pass a data set in parts.
        mesh: any mesh, to spread each batch over its devices.
        progress: show a bar on long runs.
        views: one augmentation for each view, such as `augment.symmetries()`, in place of `augment` T times.
        dense: `predict` gives [B, H, W, C], at the image's resolution or another. Each view's logits are warped
            back, and a pixel that a view cuts off keeps its clean logits.

    Returns:
        Logits [1 + T, N, C], or [1 + T, K, N, C] for an ensemble. With `dense`, H, W, C stand in place of C.

    Examples:
        >>> predict = lambda images: images.mean(axis=(1, 2))
        >>> cj.tta.view_logits(jax.random.key(0), predict, jnp.ones((6, 8, 8, 3))).shape
        (5, 6, 3)
    """
    check_count("num_augmentations", num_augmentations, least=0)
    numbered = dict(enumerate(as_views([augment] * num_augmentations if views is None else views), 1))
    check_images(images := without_tensor(images))
    run = ViewRunner(predict, key, numbered, dense)
    return in_batches(
        lambda batch, rows: run(batch, first_index + rows),
        images,
        axis=-4 if dense else -2,
        traced=not is_concrete(key, first_index),
        batch_size=batch_size,
        mesh=mesh,
        progress=progress,
    )


def as_views(views: Sequence[Augment]) -> tuple[Augment, ...]:
    if not isinstance(views, Sequence) or not all(map(callable, views)):
        raise TypeError(f"views must be a sequence of functions augment(key, image), such as flips(), got {views!r}.")
    return tuple(views)


class ViewRunner:
    """From a batch of images and their indices to the logits of the originals and of the views, which have numbers."""

    def __init__(self, predict: Predict, key: jax.Array, views: Mapping[int, Augment], dense: bool = False) -> None:
        function = as_function(predict)
        self.predict = lambda images: logits_in(function(images))
        self.key, self.views, self.dense = key, views, dense
        self.checked = False

    def __call__(self, batch: Any, indices: Any) -> list[Any]:
        images = _clean(batch)
        logits = [self.predict(images)]
        if not self.checked:
            self._check(logits[0], images)
            self.checked = True
        for number, augment in self.views.items():
            draws = (self.key, indices, number)
            logits.append(self.predict(compiled(augmented, draws, images, augment=augment)))
            if self.dense:
                logits[-1] = compiled(_restored, draws, logits[-1], logits[0], augment=augment, size=images.shape[1:3])
        return logits

    def _check(self, logits: Any, images: jax.Array) -> None:
        shape, count, axis = list(getattr(logits, "shape", ())), images.shape[0], -4 if self.dense else -2
        fits = len(shape) >= -axis and shape[axis] == count
        if fits and count in shape[:axis]:  # members or pixels that number as many as the images: see which grows
            doubled = with_automatic_axes(lambda x: jnp.concatenate([x, x]), images)
            fits = self.predict(doubled).shape[axis] == 2 * count
        if not fits:
            advice = "" if self.dense else " For a logit at each pixel, pass dense=True to view_logits."
            raise ValueError(
                f"predict must return logits [{count}, {'H, W, ' * self.dense}C] for {count} images, got "
                f"{shape or type(logits).__name__}. Wrap a single binary logit in from_binary_logits, without its "
                f"axis of size 1.{advice}"
            )
        if self.dense and self._has_classes_first(logits, images):
            raise ValueError(
                f"With dense=True, predict must return logits [B, H, W, C], but its {shape} for images of "
                f"{list(images.shape)} have the classes first. Return jnp.moveaxis(logits, -3, -1)."
            )

    def _has_classes_first(self, logits: Any, images: jax.Array) -> bool:
        height, width = images.shape[1:3]
        last, first = (
            rows == columns or abs(rows * width - columns * height) <= max(height, width)
            for rows, columns in (logits.shape[-3:-1], logits.shape[-2:])
        )
        if not (first and last and is_concrete(logits)):
            return first and not last
        # Either reading fits the shape. Along the true columns, the logits follow a change to one half of the image.
        left = (np.arange(width) < width // 2).reshape(1, 1, -1, 1)
        clean, images = to_host((finite(logits), images))
        a, b = (abs(to_host(finite(self.predict(jnp.where(x, 1 - images, images)))) - clean) for x in (left, ~left))
        slopes = [(np.moveaxis(a - b, axis, -1) @ np.linspace(1, -1, a.shape[axis])).mean() for axis in (-2, -1)]
        return bool(slopes[1] > 2 * abs(slopes[0]))


_clean = jax.jit(as_float_images)


def _keys(key: jax.Array, indices: jax.Array, number: int) -> jax.Array:
    return jax.vmap(lambda index: jax.random.fold_in(jax.random.fold_in(key, index), number))(indices)


def augmented(draws: tuple, images: jax.Array, *, augment: Augment) -> jax.Array:
    def each(draws: tuple, images: jax.Array) -> jax.Array:
        return jax.vmap(augment)(_keys(*draws), images)

    return with_automatic_axes(each, draws, images, result=jax.P(jax.typeof(images).sharding.spec[0]))


def _restored(draws: tuple, logits: jax.Array, clean: jax.Array, *, augment: Augment, size: tuple) -> jax.Array:
    def each(draws: tuple, logits: jax.Array, clean: jax.Array) -> jax.Array:
        restore = functools.partial(jax.vmap(functools.partial(warped_back, augment, size)), _keys(*draws))
        for _ in range(logits.ndim - 4):  # members
            restore = jax.vmap(restore)  # type: ignore[assignment]
        return restore(as_float(logits), as_float(clean))

    return with_automatic_axes(each, draws, logits, clean, result=jax.typeof(clean).sharding.spec)
