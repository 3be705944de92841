"""From a model and its inputs, or a cache, to logits [views, members, N, C], and the trials that a model must pass."""

import contextlib
import itertools
import json
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from calib_jax._core.backend import on_accelerator, shares_device_with
from calib_jax._core.batches import in_batches, indexable, joined
from calib_jax._core.calling import MOST_CHANNELS, Predict, as_function, has_four_axes, is_torch, logits_in, scaled
from calib_jax._core.checks import as_logits, as_numbers, is_concrete
from calib_jax._core.compiling import compiled
from calib_jax._core.images import check_images
from calib_jax._core.progress import progress_bar
from calib_jax._core.rows import Batches, count_rows, map_parts, take
from calib_jax._core.sharding import to_host
from calib_jax._core.tensors import is_tensor, tensor_like, without_tensor
from calib_jax._core.types import Array, ArrayLike
from calib_jax.base import Augment
from calib_jax.tta import ViewRunner, augmented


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


_TOLERANCE = 0.02  # of the gaps between logits: more than other hardware's rounding, and less than any retraining
_HALF_PRECISION = 2**-5  # of the logits themselves, where they have 16 bits: a few steps of bfloat16
_MOST_KEPT = 256  # logits of each made-up row
_ROWS = 4
_TEXTS = ("It was good.", "No, that is not what we wanted at all.", "Who came here in 2020?", "The pain is worse now")


def check_rows_alone(inputs: Inputs) -> None:
    """Refuse a model whose answer changes with the rest of its batch. The shape stays, so nothing more compiles."""
    batch = inputs.first_batch()
    count = count_rows(batch)
    rows = np.resize([count // 2, 0], count)
    together = inputs.logits_of(batch)
    if np.isfinite(together.max(axis=-1)).all() and not _agree(together[:, rows], inputs.logits_of(take(batch, rows))):
        raise ValueError(
            "The model's logits for a case change with the other cases in its batch, or from call to call, so no "
            "calibration would carry over. Pass the module itself, which then runs in evaluation mode, or switch off "
            "dropout and batch statistics inside predict, as with model.eval() or train=False. Normalise with fixed "
            "numbers, and mask any padding."
        )


def fingerprint(inputs: Inputs) -> str:
    """The model's answers to a few made-up rows, as text. It holds no case, and is empty if the model takes none."""
    layout: dict[str, Any] = {}
    logits = _answers(inputs, layout)
    return "" if logits is None else json.dumps({"layout": layout, "logits": _kept(logits).tolist()})


def is_another_network(inputs: Inputs, known: str) -> bool:
    """Whether the model answers otherwise than the one whose `fingerprint` is `known`. False if that cannot be told."""
    if not known:
        return False
    stored = json.loads(known)
    logits = _answers(inputs, stored["layout"])
    if logits is None:
        return False
    now, then = _kept(logits), np.array(stored["logits"], np.float32)
    rows = min(now.shape[1], then.shape[1])
    return now.shape[::2] != then.shape[::2] or not _agree(then[:, :rows], now[:, :rows])


def _kept(logits: np.ndarray) -> np.ndarray:
    return logits[:, :_ROWS, : max(_MOST_KEPT // len(logits), 2)].astype(np.float32)


def _answers(inputs: Inputs, layout: dict[str, Any]) -> np.ndarray | None:
    """Logits for made-up rows. An empty `layout` is filled with the kind and shape of each part; any other is kept."""
    batch, is_new = inputs.first_batch(), not layout
    count = count_rows(batch) if is_concrete(batch) else _ROWS

    def made_up(name: str, part: Any) -> Any:
        kind, shape = _kind_and_shape(part)
        known, shape = layout.setdefault(name, (kind, shape)) if is_new else layout[name]
        if known != kind:
            raise TypeError("The inputs are of another kind.")
        return _made_up(name, part, kind, shape)

    at_once = contextlib.nullcontext() if is_concrete(batch) else jax.ensure_compile_time_eval()
    # A model may well refuse made-up rows, as one does that takes the names of files.
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), at_once:
        if inputs.images is not None or (has_four_axes(batch) and not is_torch(inputs.predict)):
            batch = scaled(batch)
        return inputs.logits_of(take(map_parts(made_up, batch), np.arange(count) % _ROWS))
    return None


def _kind_and_shape(part: Any) -> tuple[str, tuple[int, ...]]:
    if hasattr(part, "columns"):
        return "frame", ()
    if isinstance(part, list) or hasattr(part, "iloc") or str(part.dtype).startswith(("object", "<U")):
        item = np.asarray(next(iter(part)))
        return "text" if item.dtype.kind == "U" else "floats" if item.dtype.kind == "f" else "integers", item.shape
    return "floats" if "float" in str(part.dtype) else "integers", tuple(part.shape[1:])


def _made_up(name: str, part: Any, kind: str, shape: tuple[int, ...]) -> Any:
    """Rows in the container of `part`. Integers are 0 or 1, which suit any token, category or mask."""
    if kind == "frame":
        frame = part.iloc[[0] * _ROWS].reset_index(drop=True)
        for column, dtype in frame.dtypes.items():
            frame[column] = 1 * (_random(str(column), ()) < 0.5) if dtype.kind in "biuf" else _TEXTS
        return frame.astype(part.dtypes)  # in which a category that it does not know is missing
    values = _random(name, shape)
    values = np.resize(_TEXTS, values.shape) if kind == "text" else values if kind == "floats" else 1 * (values < 0.5)
    if isinstance(part, list):
        return list(values) if isinstance(part[0], np.ndarray) else values.tolist()
    if is_tensor(part):
        return tensor_like(part, values)
    if hasattr(part, "iloc") or hasattr(part, "tocsr"):
        return type(part)(values)
    return values if kind == "text" else values.astype(part.dtype)


def _random(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """NumPy promises that this generator's numbers never change, and stored fingerprints rely on it."""
    return np.random.RandomState(zlib.crc32(name.encode())).random_sample((_ROWS, *shape))


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether logits [K, B, C] give the same probabilities, up to rounding."""
    both = np.array([first, second], np.float32)
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(both.max(axis=-1, keepdims=True) - both, nan=-1, posinf=1e4).clip(max=1e4)
    usual = gaps[0].clip(0, 20).sum() / max(np.count_nonzero(gaps[0]), 1)
    slack = _TOLERANCE * (usual + abs(gaps[0])) + 1e-5
    if not (both.view(np.uint32) & 0x1FFF).any(axis=(1, 2, 3)).all():
        slack = slack + _HALF_PRECISION * np.abs(np.nan_to_num(both.max(axis=-1), posinf=0, neginf=0)).max()
    return bool((abs(gaps[0] - gaps[1]) <= slack).all())
