"""PyTorch's tensors as arrays. Nobody can hold one before importing PyTorch, so this never does it first."""

import sys
from typing import Any

import jax
import numpy as np

from calib_jax._core.backend import on_accelerator, shares_device_with


def is_from(value: Any, module: str, name: str) -> bool:
    """`isinstance` for a class of a library that may not have been imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_tensor(value: Any) -> bool:
    return is_from(value, "torch", "Tensor")


def without_tensor(value: Any) -> Any:
    """A tensor as an array, in float32 at least if it holds floats. Anything else stays as it is.

    Scores on JAX's own accelerator become a JAX array there. Any other tensor becomes NumPy's.
    """
    if not is_tensor(value):
        return value
    if value.is_floating_point() and value.element_size() <= 4 and shares_device_with(value):
        # A copy, because a model may write its next output into the same memory.
        return jax.dlpack.from_dlpack(value.detach().float().contiguous().clone())
    return (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy(force=True)


def tensor_like(tensor: Any, values: Any) -> Any:
    """An array as a tensor with the dtype and device of `tensor`."""
    import torch

    return torch.from_dlpack(values).to(tensor) if on_accelerator(values) else tensor.new_tensor(np.asarray(values))
