"""From a model of any framework and its inputs, or from a cache, to logits [views, members, N, C]."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from calib_jax._core.backend import on_accelerator, shares_device_with
from calib_jax._core.batches import in_batches, indexable, joined
from calib_jax._core.calling import MOST_CHANNELS, Predict, as_function, has_four_axes, is_torch, logits_in
from calib_jax._core.checks import as_logits, as_numbers, is_concrete
from calib_jax._core.compiling import compiled
from calib_jax._core.images import check_images
from calib_jax._core.progress import progress_bar
from calib_jax._core.rows import Batches, count_rows
from calib_jax._core.sharding import to_host
from calib_jax._core.tensors import is_tensor, tensor_like, without_tensor
from calib_jax._core.types import Array, ArrayLike
from calib_jax.base import Augment
from calib_jax.tta._views import ViewRunner, augmented


def looks_like_images(batch: Any) -> bool:
    has_pixels = "float" in str(getattr(batch, "dtype", "")) or "uint8" in str(getattr(batch, "dtype", ""))
    return has_four_axes(batch) and has_pixels and min(batch.shape[1], batch.shape[3]) <= MOST_CHANNELS


def views_like(batch: Any, key: jax.Array, views: Mapping[int, Augment]) -> Iterator[Any]:
    """Each view of the batch, with its layout, scale and type.

    A view takes values in [0, 1], and the normalisation is not known. So each channel of each image that leaves that
    range is squeezed into it, and stretched back afterwards. For flips, shifts and warps that changes nothing.
    """
    values = without_tensor(batch)
    xp: Any = jnp if on_accelerator(values) else np
    values = xp.asarray(values)
    channel_axis = 3 if values.shape[3] <= MOST_CHANNELS < values.shape[1] else 1
    images = xp.moveaxis(values, channel_axis, 3).astype(np.float32)
    low = xp.minimum(images.min(axis=(1, 2), keepdims=True), 0)
    span = xp.maximum(images.max(axis=(1, 2), keepdims=True), 255 if values.dtype == np.uint8 else 1) - low
    squeezed = jax.device_put((images - low) / span)
    for number, augment in views.items():
        view = xp.asarray(compiled(augmented, (key, np.zeros(len(images), int), number), squeezed, augment=augment))
        view = xp.moveaxis(low + span * view, 3, channel_axis)
        view = view.round().clip(0, 255) if values.dtype == np.uint8 else view
        view = np.ascontiguousarray(view) if xp is np else view
        yield tensor_like(batch, view) if is_tensor(batch) else view.astype(values.dtype)


# From each view's logits [K, B, C], and the position of the batch's first row, to arrays [..., B, C] to stack.
Tail = Callable[[list[Any], Any], list[Any]]


def cached_logits(logits: ArrayLike) -> Any:
    logits = as_logits(logits, "..., N, C", "With predict=None, the cached logits")
    if logits.ndim > 4:
        raise ValueError(
            f"Cached logits must have shape [N, C], [views, N, C] or [views, K, N, C], got {logits.shape}."
        )
    return logits[None, None] if logits.ndim == 2 else logits[:, None] if logits.ndim == 3 else logits


def match_of(predict: Predict | None) -> str:
    """The mark that `shift.FeatureReference.match` leaves on its result, which differs between any two sites."""
    return getattr(predict, "_match_digest", "")


def are_our_images(predict: Any, inputs: Any) -> bool:
    """Whether they are taken for [N, H, W, channels], which `predict` gets as JAX's floats in [0, 1]."""
    if is_tensor(inputs) or not has_four_axes(inputs):
        return False
    return not is_torch(predict) or (inputs.dtype == np.uint8 and inputs.shape[3] <= MOST_CHANNELS)


class Inputs:
    """What a model is to be run on, once. After `logits`, `labels` holds those that came with a loader's batches."""

    def __init__(
        self,
        predict: Predict,
        inputs: Any,
        *,
        as_given: bool,
        batch_size: int = 128,
        mesh: Mesh | None = None,
        progress: bool = True,
    ) -> None:
        self.predict, self.mesh, self.progress = predict, mesh, progress
        self.images = inputs if not as_given and are_our_images(predict, inputs) else None
        self.labels: np.ndarray | None = None
        self.look_like_images, self.come_with_labels = True, False
        if self.images is not None:
            check_images(inputs)
        elif mesh is not None:
            raise ValueError("mesh spreads arrays of images. For other inputs, spread each batch inside predict.")
        self.batches = Batches(inputs, batch_size)
        if self.images is None:
            self._rest = iter(self.batches)
            self._first = first = next(self._rest)
            self.look_like_images, self.come_with_labels = looks_like_images(first.inputs), first.labels is not None

    def first_batch(self) -> Any:
        if self.images is None:
            return self._first.inputs
        if not is_concrete(self.images):
            return self.images
        return indexable(self.images)[np.arange(min(self.batches.batch_size, self.batches.count))]

    def logits_of(self, batch: Any) -> np.ndarray:
        """[K, B, C] for another batch like the first, which reaches the model in the same way."""
        options: dict[str, Any] = {"batch_size": count_rows(batch), "mesh": self.mesh, "progress": False}
        return to_host(Inputs(self.predict, batch, as_given=self.images is None, **options).logits({}, 0))[0]

    def logits(
        self, views: Mapping[int, Augment], seed: int, tail: Tail = lambda logits, _: logits, traced: bool = False
    ) -> Array:
        """What `tail` makes of each batch, joined along the rows."""
        key = jax.random.key(seed)
        if self.images is None:
            return joined(self._of_batches(key, views, tail), axis=-2)
        runner = ViewRunner(self.predict, key, views)

        def on_batch(batch: Any, positions: Any) -> list[Any]:
            # All images draw as image 0, so a row does not depend on its place in a set.
            return tail([_with_members(x) for x in runner(batch, 0 * positions)], positions[0])

        options: dict[str, Any] = {"batch_size": self.batches.batch_size, "mesh": self.mesh, "progress": self.progress}
        return in_batches(on_batch, self.images, axis=-2, traced=traced, **options)

    def _of_batches(self, key: Array, views: Mapping[int, Augment], tail: Tail) -> Iterator[list[Any]]:
        predict, labels, first_row = as_function(self.predict), [], 0
        with progress_bar("Predicting", self.batches.num_batches, self.progress) as bar:
            for batch in itertools.chain([self._first], self._rest):
                count = count_rows(batch.inputs)
                if views and not has_four_axes(batch.inputs):
                    raise ValueError(
                        "Views are for images, as one array or tensor of four axes, and these inputs are "
                        f"{_described(batch.inputs)}. Pass views=() to fit_pipeline, or give grey images an axis for "
                        "their one channel."
                    )
                original = _beside(self.predict, batch.inputs) if views else batch.inputs
                versions = itertools.chain([original], views_like(original, key, views) if views else ())
                yield tail([_checked(predict(version), count) for version in versions], first_row)
                labels += [] if batch.labels is None else [batch.labels]
                first_row += count
                bar.update()
        self.labels = np.concatenate(labels) if labels else None


def _beside(model: Any, batch: Any) -> Any:
    """A tensor moved to the accelerator that a module shares with JAX, so that its views are made there."""
    weight = next(model.parameters(), None) if is_torch(model) and is_tensor(batch) else None
    return batch.to(weight.device) if weight is not None and shares_device_with(weight) else batch


def _checked(output: Any, count: int) -> Any:
    logits = as_numbers("predict's output", logits_in(output))
    if logits.ndim < 2 or logits.shape[-2] != count or logits.shape[-1] < 2:
        raise ValueError(
            f"predict must return logits [{count}, C] for {count} cases, got {list(logits.shape)}. Wrap a single "
            "binary logit in from_binary_logits, without its axis of size 1, and probabilities in from_probs."
        )
    return _with_members(logits)


def _with_members(logits: Any) -> Any:
    if logits.ndim > 3:
        raise ValueError(f"predict must return logits [B, C] or, for K members, [K, B, C], got {logits.shape}.")
    return logits[None] if logits.ndim == 2 else logits


def _described(inputs: Any) -> str:
    return f"of shape {list(inputs.shape)}" if hasattr(inputs, "shape") else f"a {type(inputs).__name__}"


def check_lined_up(
    inputs: Inputs | None, labels: ArrayLike | None = None, *, needs_labels: bool = True, **by_row: Any
) -> None:
    """Refuse, before the forward passes, what cannot be lined up with the inputs."""
    if needs_labels and labels is None and not (inputs and inputs.come_with_labels):
        raise TypeError("Pass labels, or a loader whose batches are (inputs, labels).")
    for name, values in ({"labels": labels} | by_row).items():
        if inputs is None or values is None:
            continue
        inputs.batches.check_order(name)
        count = inputs.batches.count
        if count is not None and name != "columns" and tuple(np.shape(values)) != (count,):
            raise ValueError(f"{name} must have shape [{count}], one for each input, got {np.shape(values)}.")
