"""Rows of any kind in batches: arrays, tensors, DataFrames, lists, pytrees of those, and loaders."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from calib_jax._core.checks import check_count, is_concrete
from calib_jax._core.tensors import is_from, without_tensor

_LABEL_KEYS = ("labels", "label")
_WHAT_TO_PASS = (
    "Pass an array, a tensor, a DataFrame, a list with one item a case, a dict or tuple of those, or a DataLoader."
)
_PLAIN_LOADER = (
    "Pass a loader without a sampler, such as DataLoader(loader.dataset, batch_size=64), so that each case counts "
    "once. For a part of a data set, use torch.utils.data.Subset."
)


class Batch(NamedTuple):
    inputs: Any
    labels: np.ndarray | None = None


class Batches:
    """Any inputs in batches. Arrays and loaders are read again on each pass, and a generator serves once.

    Attributes:
        count: of the rows; None for a loader or a generator, which comes in batches of its own.
        num_batches: None if it is not known.
        is_in_order: False for a loader whose rows come in an order that its user cannot know.
    """

    def __init__(self, inputs: Any, batch_size: int) -> None:
        check_count("batch_size", batch_size)
        self.batch_size, self.is_in_order = batch_size, True
        self.count: Any = None
        self.num_batches: int | None = None
        if is_from(inputs, "torch.utils.data", "DataLoader"):
            inputs = _Loader(inputs)
            self.is_in_order = inputs.is_in_order
        if isinstance(inputs, Iterable) and not hasattr(inputs, "__getitem__") and not isinstance(inputs, set):
            with contextlib.suppress(TypeError):
                self.num_batches = len(inputs)  # type: ignore[arg-type]
        else:
            inputs = as_rows(inputs)
            self.count = count_rows(inputs)
            self.num_batches = -(-self.count // batch_size) if is_concrete(inputs) else 1
        self.inputs = inputs

    def __iter__(self) -> Iterator[Batch]:
        if self.count is None:
            batch = None
            for batch in self.inputs:
                yield _with_labels(batch)
            if batch is None:
                raise ValueError("The inputs gave no batch. A generator serves once only, so pass a new one.")
        elif is_concrete(self.inputs):
            for start in range(0, self.count, self.batch_size):
                yield Batch(take(self.inputs, slice(start, start + self.batch_size)))
        else:
            yield Batch(self.inputs)

    def check_order(self, what: str) -> None:
        if not self.is_in_order:
            raise ValueError(
                f"This loader draws its rows in an order of its own, so {what} cannot be lined up with them. "
                f"{_PLAIN_LOADER}"
            )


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


def take(inputs: Any, rows: slice | np.ndarray) -> Any:
    """Some of the rows, in containers of the same kind."""

    def of(x: Any) -> Any:
        if _is_list(x) and not isinstance(rows, slice):
            return [x[row] for row in rows]
        return (x.iloc if hasattr(x, "iloc") else x)[rows]

    return map_parts(lambda _, x: of(x), inputs)


def map_parts(function: Callable[[str, Any], Any], inputs: Any) -> Any:
    """`function(name, part)` in place of each part that has one item a row."""
    return jax.tree.map_with_path(lambda path, x: function(jax.tree_util.keystr(path), x), inputs, is_leaf=_is_list)


def _with_labels(batch: Any) -> Batch:
    """A batch is the inputs alone, the inputs followed by their labels, or a dict with a key "labels"."""
    if isinstance(batch, Mapping):
        inputs = as_rows(batch)
        key = next((key for key in _LABEL_KEYS if key in inputs), None)
        return Batch(inputs) if key is None else Batch(inputs, _as_labels(inputs.pop(key)))
    if isinstance(batch, list | tuple) and not isinstance(batch[0], str):
        return _from_parts([as_rows(part) for part in batch])
    return Batch(as_rows(batch))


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


class _Order(list):
    """A sampler that knows whether it was used."""

    was_read = False

    def __iter__(self) -> Iterator[Any]:
        self.was_read = True
        return super().__iter__()


class _Loader:
    """A copy of a DataLoader, of the same class, that gives each case once and in the order of its data set."""

    def __init__(self, loader: Any) -> None:
        from torch.utils import data

        self.loader, self.orders = loader, {}
        if isinstance(loader.dataset, data.IterableDataset):
            self.is_in_order = loader.num_workers < 2
            return
        place = "sampler" if loader.batch_sampler is None else "batch_sampler"
        source, count = getattr(loader, place), len(loader.dataset)
        sampler, size = (source.sampler, source.batch_size) if type(source) is data.BatchSampler else (source, None)
        self.is_in_order = True
        if type(sampler) is data.SequentialSampler and not (size and source.drop_last):
            return
        keys = sampler.indices if type(sampler) is data.SubsetRandomSampler else sampler
        items, again = (list(itertools.islice(keys, count + 1)) for _ in range(2))
        first, second = (np.hstack(drawn or [[]]) for drawn in (items, again))
        rows = np.unique(first)
        is_fair = type(sampler) is data.RandomSampler and not sampler.replacement
        if len(rows) < len(first) or not (is_fair or np.array_equal(rows, np.sort(second))):
            raise ValueError(
                f"This loader's {type(sampler).__name__} repeats cases or picks among them, which would distort the "
                f"class shares and any promise. {_PLAIN_LOADER}"
            )
        self.is_in_order = len(rows) == count or (np.array_equal(rows, first) and np.array_equal(rows, second))
        self.orders = {"sampler": _Order(rows.tolist())}
        if size is None and items and np.ndim(items[0]):  # it makes batches in a way of its own
            size = int(np.median([np.size(item) for item in items]))
        if size:
            self.orders[place] = _Order(rows[start : start + size].tolist() for start in range(0, len(rows), size))
        self.loader = copy.copy(loader)
        vars(self.loader).update(self.orders, drop_last=False, _iterator=None)  # a loader refuses setattr

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        for batch in self.loader:
            if self.orders and not any(order.was_read for order in self.orders.values()):
                raise ValueError(f"This loader cannot be put in the order of its data set. {_PLAIN_LOADER}")
            yield batch
