"""Everything that is done one way on a CPU and another way on an accelerator is chosen here.

A CPU is quickest on pieces that fit its cache, taken in turn, and reading its arrays from Python is free. An
accelerator is quickest on few large operations, and stands idle whenever Python waits for it.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

Result = TypeVar("Result")
Backend = Literal["cpu", "accelerator"]

BUDGET = 2**26  # entries that one batch of work may hold on an accelerator: 256 MB in float32
_ROOM_IF_UNKNOWN = 2**32  # bytes on a device that does not say

_forced: contextvars.ContextVar[Backend | None] = contextvars.ContextVar("backend", default=None)


def by_backend(*arguments: Any, cpu: Callable[..., Result], accelerator: Callable[..., Result]) -> Result:
    """In traced code, `cpu(*arguments)` or `accelerator(*arguments)`, for the platform that it is lowered for.

    Both are traced, and must return the same shapes and dtypes. Only one is compiled.
    """
    forced = _forced.get()
    if forced is not None:
        return (cpu if forced == "cpu" else accelerator)(*arguments)
    return by_compiler(*arguments, cpu=cpu, accelerator=accelerator)


def by_compiler(*arguments: Any, cpu: Callable[..., Result], accelerator: Callable[..., Result]) -> Result:
    """`by_backend` that `choosing` cannot override, for code that only its own platform's compiler gets right."""
    return jax.lax.platform_dependent(*arguments, cpu=cpu, default=accelerator)


def sharing_traces(function: Callable[..., Any]) -> Any:
    """`function`, traced once for each shape. It leaves no call in the program, which `programs` could not compare."""
    inline: Any = getattr(jax, "Inline", None)  # from JAX 0.12 on, True leaves the call until lowering
    return jax.jit(function, inline=inline.JAX_EARLY if inline else True)


def runs_on_cpu(*inputs: Any) -> bool:
    """For a choice that Python makes: whether work on these pytrees of arrays, or on this mesh, runs on a CPU."""
    forced = _forced.get()
    return (forced or _platform_of(inputs)) == "cpu"


def on_accelerator(x: Any) -> bool:
    """Whether `x` is an array that NumPy could read only by waiting for a device and copying it."""
    return isinstance(x, jax.Array) and not runs_on_cpu(x)


def shares_device_with(tensor: Any) -> bool:
    """Whether JAX works on an accelerator of the kind that holds this PyTorch tensor."""
    platform = _platform_of(())
    return not runs_on_cpu() and tensor.device.type == {"gpu": "cuda"}.get(platform, platform)


def summarised(function: Callable[[Any], Result], x: Any) -> Result:
    """`function(x)` as NumPy's values, where `x` is not traced and the result is small, such as a flag.

    `function` may use only operators and methods, because it gets an accelerator's array as it is, and any other as
    NumPy's, which compiles nothing.
    """
    if not on_accelerator(x):
        return function(np.asarray(x))
    with jax.ensure_compile_time_eval():
        return jax.device_get(function(x))


def _platform_of(inputs: Any) -> str:
    """As JAX places work: with an input that was put somewhere, and otherwise on the default device."""
    for leaf in jax.tree.leaves(inputs):
        if isinstance(leaf, Mesh):
            return leaf.devices.flat[0].platform
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed:
            return next(iter(leaf.devices())).platform
    default = jax.default_device.value or jax.default_backend()
    return default if isinstance(default, str) else default.platform


def map_items(function: Callable[[Any], Result], items: Any, *, entries: int) -> Result:
    """`jax.lax.map(function, items)`: in turn on a CPU, and on an accelerator as many at once as `BUDGET` allows.

    `entries` is about how many numbers `function` holds in memory for one item.
    """
    function = sharing_traces(function)  # so that both choices share one trace of it
    return by_backend(
        items,
        cpu=functools.partial(jax.lax.map, function),
        accelerator=functools.partial(map_in_batches, function, entries=entries),
    )


def map_in_batches(function: Callable[[Any], Result], items: Any, *, entries: int) -> Result:
    """The accelerator's half of `map_items`. If all items fit at once, the program has no loop."""
    count = jax.tree.leaves(items)[0].shape[0]
    size = items_at_once(count, entries)
    if size == count:
        return jax.vmap(function)(items)
    # `lax.map` has a batch size of its own, but fails on an output without entries. The last item pads the last batch.
    batches = -(-count // size)
    positions = np.minimum(np.arange(batches * size), count - 1).reshape(batches, size)
    results = jax.lax.map(jax.vmap(function), jax.tree.map(lambda x: x[positions], items))
    return jax.tree.map(lambda x: x.reshape(batches * size, *x.shape[2:])[:count], results)


def items_at_once(count: int, entries: int) -> int:
    """How many of `count` items, of so many `entries` each, fit `BUDGET`. All of them, if a size is left open."""
    if jax.export.is_symbolic_dim(count) or jax.export.is_symbolic_dim(entries):
        return count
    return min(count, max(BUDGET // max(entries, 1), 1))


def fits_on_device(size: int) -> bool:
    """Whether a data set of `size` bytes can stay on a device, beside a network."""
    memory = jax.local_devices()[0].memory_stats() or {}
    return size <= memory.get("bytes_limit", _ROOM_IF_UNKNOWN) // 4


@contextlib.contextmanager
def choosing(backend: Backend) -> Iterator[None]:
    """Make every choice as for `backend`, whatever the hardware, so that a CPU can run an accelerator's code."""
    token = _forced.set(backend)
    try:
        with _key_of_traces()(backend):
            yield
    finally:
        _forced.reset(token)


@functools.cache
def _key_of_traces() -> Any:
    """Keeps `jit` from reusing a trace of the other choice. Made on demand, as it joins the key of every `jit`."""
    return jax.make_user_context()
