"""Running a PyTorch module, and reading its loaders. PyTorch is imported only once the user has passed one of those."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from calib_jax._core.backend import on_accelerator, shares_device_with
from calib_jax._core.sharding import is_on_one_device
from calib_jax._core.tensors import is_from_torch, is_tensor


def is_module(value: Any) -> bool:
    return is_from_torch(value, "torch.nn", "Module")


def is_loader(value: Any) -> bool:
    return is_from_torch(value, "torch.utils.data", "DataLoader")


@contextlib.contextmanager
def in_inference(module: Any) -> Iterator[Callable[[Any], Any]]:
    """The module as a function of a batch, in eval mode. Each of its parts then gets back the mode that it had."""
    import torch

    weights = list(itertools.chain(module.parameters(), module.buffers()))
    device = weights[0].device if weights else None
    precision = next((x.dtype for x in weights if x.is_floating_point()), None)

    def on_device(x: Any) -> Any:
        if on_accelerator(x) and is_on_one_device(x) and weights and shares_device_with(weights[0]):
            x = torch.from_dlpack(x)
        elif hasattr(x, "to_numpy") or isinstance(x, np.ndarray | jax.Array):
            x = torch.tensor(np.ascontiguousarray(x))
        # A copy, because a module may change its input in place.
        return x.to(device, precision if x.is_floating_point() else None, copy=True) if is_tensor(x) else x

    def predict(batch: Any) -> Any:
        with torch.inference_mode():
            return _called(module, jax.tree.map(on_device, batch))

    modes = [(part, part.training) for part in module.modules()]
    try:
        module.eval()
        yield predict
    finally:
        for part, mode in modes:
            part.training = mode


def beside(model: Any, batch: Any) -> Any:
    """A tensor moved to the accelerator that a module shares with JAX, so that its views are made there."""
    weight = next(model.parameters(), None) if is_module(model) and is_tensor(batch) else None
    return batch.to(weight.device) if weight is not None and shares_device_with(weight) else batch


def tensor_like(tensor: Any, values: Any) -> Any:
    """An array as a tensor with the dtype and device of `tensor`."""
    import torch

    return torch.from_dlpack(values).to(tensor) if on_accelerator(values) else tensor.new_tensor(np.asarray(values))


def _called(module: Any, batch: Any) -> Any:
    """A dict goes by keyword and a tuple by position, unless `forward` takes it whole."""
    if not isinstance(batch, Mapping | tuple):
        return module(batch)
    arguments, keywords = ((), batch) if isinstance(batch, Mapping) else (batch, {})
    try:
        inspect.signature(module.forward).bind(*arguments, **keywords)
    except TypeError:
        return module(batch)
    return module(*arguments, **keywords)


def in_order(loader: Any) -> tuple[Any, bool]:
    """The loader, without its shuffle if it has a plain one, and whether it then gives every row in the set's order."""
    from torch.utils import data

    sampler, batches = loader.sampler, loader.batch_sampler
    if isinstance(loader.dataset, data.IterableDataset):
        return loader, loader.num_workers < 2
    if loader.batch_size is None:  # it draws whole batches in a way of its own
        return loader, isinstance(getattr(batches, "sampler", batches or sampler), data.SequentialSampler)
    shuffles = type(sampler) is data.RandomSampler and not sampler.replacement and len(sampler) == len(loader.dataset)
    if not shuffles and type(sampler) is not data.SequentialSampler:
        return loader, False
    kept = ("batch_size", "num_workers", "collate_fn", "pin_memory", "worker_init_fn", "multiprocessing_context")
    return data.DataLoader(loader.dataset, **{name: getattr(loader, name) for name in kept}), True
