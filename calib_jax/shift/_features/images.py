"""Reading a set of images in batches, as often as matching needs."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from calib_jax._core.checks import check_count
from calib_jax._core.tensors import is_tensor, without_tensor
from calib_jax._runtime import pytorch, rows

_MOST_CHANNELS = 4


def as_given_to_model(batch: Any) -> Any:
    """As everywhere in the library, a model gets an array of uint8 images as floats in [0, 1]."""
    is_stack = not is_tensor(batch) and len(getattr(batch, "shape", ())) == 4 and batch.shape[3] <= _MOST_CHANNELS
    return batch.astype(np.float32) / 255 if is_stack and batch.dtype == np.uint8 else batch


class Batches:
    """Arrays and loaders are read again on each pass. A generator serves once, so `again` keeps what it gave."""

    def __init__(self, images: Any, batch_size: int, *, as_tensors: bool, again: bool) -> None:
        check_count("batch_size", batch_size)
        self.batch_size, self.as_tensors, self.is_in_order = batch_size, as_tensors, True
        if pytorch.is_loader(images):
            images, self.is_in_order = pytorch.in_order(images)
        self.is_stream = rows.is_stream(images)
        self.images = list(images) if again and isinstance(images, Iterator) else images
        self.count = None if self.is_stream else rows.count_rows(rows.as_rows(images))

    def __iter__(self) -> Iterator[rows.Batch]:
        if self.is_stream:
            batches = rows.streamed(self.images)
        else:
            batches = rows.sliced(rows.as_rows(self.images), self.count or 0, self.batch_size)
        is_empty = True
        for inputs, labels in batches:
            is_empty = False
            inputs = np.stack(inputs) if isinstance(inputs, list) else inputs
            inputs = inputs if self.as_tensors else jax.tree.map(without_tensor, inputs)
            yield rows.Batch(as_given_to_model(inputs), labels)
        if is_empty:
            raise ValueError("The images gave no batch. A generator serves once only, so pass a new one.")
