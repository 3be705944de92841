"""PyTorch's tensors as arrays. Nobody can hold one before importing PyTorch, so this never imports it."""

import sys
from typing import Any

import jax

from calib_jax._core.backend import shares_device_with


def is_from_torch(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_tensor(value: Any) -> bool:
    return is_from_torch(value, "torch", "Tensor")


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
