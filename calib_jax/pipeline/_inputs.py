"""From a model of any framework and its inputs, or from a cache, to logits [views, members, N, C]."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from calib_jax._core import pytorch, rows
from calib_jax._core.backend import on_accelerator
from calib_jax._core.batches import in_batches, joined
from calib_jax._core.checks import as_logits, as_numbers, check_count, is_concrete
from calib_jax._core.compiling import compiled
from calib_jax._core.images import check_images
from calib_jax._core.progress import progress_bar
from calib_jax._core.pytorch import tensor_like
from calib_jax._core.tensors import is_tensor, without_tensor
from calib_jax._core.types import Array, ArrayLike
from calib_jax.base import Augment
from calib_jax.tta._views import Predict, ViewRunner, augmented

_MOST_CHANNELS = 4


def can_have_views(batch: Any) -> bool:
    return len(getattr(batch, "shape", ())) == 4


def looks_like_images(batch: Any) -> bool:
    has_pixels = "float" in str(getattr(batch, "dtype", "")) or "uint8" in str(getattr(batch, "dtype", ""))
    return can_have_views(batch) and has_pixels and min(batch.shape[1], batch.shape[3]) <= _MOST_CHANNELS


def views_like(batch: Any, key: jax.Array, views: Mapping[int, Augment]) -> Iterator[Any]:
    """Each view of the batch, with its layout, scale and type.

    A view takes values in [0, 1], and the normalisation is not known. So each channel of each image that leaves that
    range is squeezed into it, and stretched back afterwards. For flips, shifts and warps that changes nothing.
    """
    values = without_tensor(batch)
    xp: Any = jnp if on_accelerator(values) else np
    values = xp.asarray(values)
    channel_axis = 3 if values.shape[3] <= _MOST_CHANNELS < values.shape[1] else 1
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
    if is_tensor(inputs) or not can_have_views(inputs):
        return False
    return not pytorch.is_module(predict) or (inputs.dtype == np.uint8 and inputs.shape[3] <= 4)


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
        check_count("batch_size", batch_size)
        self.predict, self.batch_size, self.mesh, self.progress = predict, batch_size, mesh, progress
        self.images = inputs if not as_given and are_our_images(predict, inputs) else None
        self.labels: np.ndarray | None = None
        self.count: Any = None  # not known for a stream
        self.is_in_order, self.come_with_labels = True, False
        if self.images is not None:
            check_images(inputs)
            self.count, self.look_like_images = inputs.shape[0], True
            return
        if mesh is not None:
            raise ValueError("mesh spreads arrays of images. For other inputs, spread each batch inside predict.")
        batches = self._batches_of(inputs)
        if (first := next(batches, None)) is None:
            raise ValueError("The inputs gave no batch. A generator serves once only, so pass a new one.")
        self.batches = itertools.chain([first], batches)
        self.look_like_images, self.come_with_labels = looks_like_images(first.inputs), first.labels is not None

    def _batches_of(self, inputs: Any) -> Iterator[rows.Batch]:
        if pytorch.is_loader(inputs):
            inputs, self.is_in_order = pytorch.in_order(inputs)
        if rows.is_stream(inputs):
            self.num_batches = None
            with contextlib.suppress(TypeError):
                self.num_batches = len(inputs)
            return rows.streamed(inputs)
        inputs = rows.as_rows(inputs)
        self.count = rows.count_rows(inputs)
        if not is_concrete(inputs):
            self.num_batches = 1
            return iter([rows.Batch(inputs)])
        self.num_batches = -(-self.count // self.batch_size)
        return rows.sliced(inputs, self.count, self.batch_size)

    def logits(
        self, views: Mapping[int, Augment], seed: int, tail: Tail = lambda logits, _: logits, traced: bool = False
    ) -> Array:
        """What `tail` makes of each batch, joined along the rows."""
        key, is_module = jax.random.key(seed), pytorch.is_module(self.predict)
        with pytorch.in_inference(self.predict) if is_module else contextlib.nullcontext(self.predict) as predict:
            if self.images is None:
                return joined(self._of_batches(predict, key, views, tail), axis=-2)
            runner = ViewRunner(predict, key, views)

            def on_batch(batch: Any, positions: Any) -> list[Any]:
                # All images draw as image 0, so a row does not depend on its place in a set.
                return tail([_with_members(x) for x in runner(batch, 0 * positions)], positions[0])

            options: dict[str, Any] = {"batch_size": self.batch_size, "mesh": self.mesh, "progress": self.progress}
            return in_batches(on_batch, self.images, axis=-2, traced=traced, **options)

    def _of_batches(
        self, predict: Predict, key: Array, views: Mapping[int, Augment], tail: Tail
    ) -> Iterator[list[Any]]:
        labels, first_row = [], 0
        with progress_bar("Predicting", self.num_batches, self.progress) as bar:
            for batch in self.batches:
                count = rows.count_rows(batch.inputs)
                if views and not can_have_views(batch.inputs):
                    raise ValueError(
                        "Views are for images, as one array or tensor of four axes, and these inputs are "
                        f"{_described(batch.inputs)}. Pass views=() to fit_pipeline, or give grey images an axis for "
                        "their one channel."
                    )
                original = pytorch.beside(self.predict, batch.inputs) if views else batch.inputs
                versions = itertools.chain([original], views_like(original, key, views) if views else ())
                yield tail([_checked(predict(version), count) for version in versions], first_row)
                labels += [] if batch.labels is None else [batch.labels]
                first_row += count
                bar.update()
        self.labels = np.concatenate(labels) if labels else None


def _checked(output: Any, count: int) -> Any:
    logits = as_numbers("predict's output", rows.logits_in(output))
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
        if not inputs.is_in_order:
            raise ValueError(
                f"This loader draws its rows in an order of its own, so {name} cannot be lined up with them. "
                "Pass a loader without a sampler; for a part of a data set, use torch.utils.data.Subset."
            )
        if inputs.count is not None and name != "columns" and tuple(np.shape(values)) != (inputs.count,):
            raise ValueError(f"{name} must have shape [{inputs.count}], one for each input, got {np.shape(values)}.")
