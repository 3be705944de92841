"""PyTorch's tensors as arrays. Nobody can hold one before importing PyTorch, so this never imports it."""

import sys
from typing import Any


def is_from_torch(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_tensor(value: Any) -> bool:
    return is_from_torch(value, "torch", "Tensor")


def without_tensor(value: Any) -> Any:
    """A tensor on any device as a NumPy array, in float32 at least if it holds floats. Anything else stays as it is."""
    if not is_tensor(value):
        return value
    return (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy(force=True)
