"""Rows of any kind in batches: arrays, tensors, DataFrames, lists, pytrees of those, and loaders."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from calib_jax._core.tensors import without_tensor

_LABEL_KEYS = ("labels", "label")
_WHAT_TO_PASS = (
    "Pass an array, a tensor, a DataFrame, a list with one item a case, a dict or tuple of those, or a DataLoader."
)


class Batch(NamedTuple):
    inputs: Any
    labels: np.ndarray | None = None


def is_stream(inputs: Any) -> bool:
    """Whether it comes in batches of its own, as a DataLoader or a generator does."""
    return isinstance(inputs, Iterable) and not hasattr(inputs, "__getitem__") and not isinstance(inputs, set)


def as_rows(inputs: Any) -> Any:
    """With a tokenizer's output as a plain dict, and texts or a sparse matrix in a form that can be sliced."""
    if isinstance(inputs, Mapping):
        return {name: as_rows(value) for name, value in inputs.items()}
    if isinstance(inputs, tuple) and inputs and all(isinstance(item, str) for item in inputs):
        return list(inputs)
    return inputs.tocsr() if hasattr(inputs, "tocsr") else inputs


def count_rows(inputs: Any) -> Any:
    lengths = {}
    for path, leaf in jax.tree.leaves_with_path(inputs, is_leaf=_is_list):
        name = f"inputs{jax.tree_util.keystr(path)}"
        if not _is_list(leaf) and not len(getattr(leaf, "shape", ())):
            raise TypeError(f"{name} must have one row for each case, got {type(leaf).__name__}. {_WHAT_TO_PASS}")
        lengths[name] = len(leaf) if _is_list(leaf) else leaf.shape[0]
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{name} has {length}" for name, length in list(lengths.items())[:6])
        raise ValueError(
            f"The parts of the inputs have unequal lengths: {found}. Pass parts with one row for each case, and give "
            "anything else to predict itself. Cases of unequal size go in a list, with one item a case."
        )
    if not lengths or 0 in lengths.values():
        raise ValueError(f"The inputs must not be empty. {_WHAT_TO_PASS}")
    return next(iter(lengths.values()))


def sliced(inputs: Any, count: int, batch_size: int) -> Iterator[Batch]:
    leaves, structure = jax.tree.flatten(inputs, is_leaf=_is_list)
    by_position = [x.iloc if hasattr(x, "iloc") else x for x in leaves]
    for start in range(0, count, batch_size):
        yield Batch(jax.tree.unflatten(structure, [x[start : start + batch_size] for x in by_position]))


def streamed(batches: Iterable[Any]) -> Iterator[Batch]:
    """Each is the inputs alone, the inputs followed by their labels, or a dict with a key "labels"."""
    for batch in batches:
        if isinstance(batch, Mapping):
            inputs = as_rows(batch)
            key = next((key for key in _LABEL_KEYS if key in inputs), None)
            yield Batch(inputs) if key is None else Batch(inputs, _as_labels(inputs.pop(key)))
        elif isinstance(batch, list | tuple) and not isinstance(batch[0], str):
            yield _from_parts([as_rows(part) for part in batch])
        else:
            yield Batch(as_rows(batch))


def logits_in(output: Any) -> Any:
    """What a model returned, as an array: that may be a tensor, or hold one as `logits`."""
    output = output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)
    return without_tensor(output)


def _from_parts(parts: list[Any]) -> Batch:
    one_a_row = [_has_one_value_a_row(part) for part in parts[1:]]
    if any(one_a_row[:-1]):
        raise ValueError(
            f"A batch has {len(parts)} parts, and it is not clear which holds the labels. Pass batches of "
            "(inputs, labels), as in ((x, y) for x, y, _ in loader)."
        )
    labels = _as_labels(parts.pop()) if any(one_a_row) else None
    return Batch(parts[0] if len(parts) == 1 else tuple(parts), labels)


def _has_one_value_a_row(part: Any) -> bool:
    shape = np.shape(part) if _is_list(part) else tuple(getattr(part, "shape", ()))
    return len(shape) == 1 or shape[1:] == (1,)


def _as_labels(labels: Any) -> np.ndarray:
    labels = np.asarray(without_tensor(labels))
    return labels[:, 0] if labels.shape[1:] == (1,) else labels


def _is_list(value: Any) -> bool:
    return isinstance(value, list)
