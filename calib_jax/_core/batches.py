"""Running a function over images in batches of one size, on one device or a mesh, eagerly or traced."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from calib_jax._core.backend import on_accelerator
from calib_jax._core.checks import as_float, check_count, is_concrete
from calib_jax._core.images import Images, as_float_images, in_unit_range
from calib_jax._core.numerics import nan_unless
from calib_jax._core.progress import progress_bar
from calib_jax._core.sharding import (
    batch_spec,
    is_on_one_device,
    mesh_for_batches,
    place,
    round_up,
    to_host,
    with_automatic_axes,
)

T = TypeVar("T")
# From a batch of images and their positions in the set, to arrays that are then stacked.
OnBatch = Callable[[Any, Any], list[Any]]


def read_ahead(read: Callable[[Any], Any], requests: Iterable[Any], depth: int = 2) -> Iterator[Any]:
    """Yield `read(request)` in order, while a thread works on the next `depth` requests."""
    with ThreadPoolExecutor(1) as worker:
        pending: deque[Future] = deque()
        for request in requests:
            pending.append(worker.submit(read, request))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def one_behind(items: Iterable[T]) -> Iterator[T]:
    """Yield each item once the next has been made, so that a device has work while Python waits for a result."""
    pending: deque[T] = deque()
    for item in items:
        pending.append(item)
        if len(pending) > 1:
            yield pending.popleft()
    yield from pending


def joined(batches: Iterable[list[Any]], axis: int, count: int | None = None) -> jax.Array:
    """Each batch's results stacked, and the batches joined along the negative `axis`, up to any `count` of rows.

    Results on one accelerator stay there, and nothing waits for them. Others are joined on the host, which compiles
    nothing, and gives every process of a mesh the whole.
    """
    # A model may write its next output into the same NumPy array.
    copied = ([x.copy() if isinstance(x, np.ndarray) else x for x in results] for results in batches)
    parts = [jnp.stack(x) if _stay_on_device(x) else np.stack(to_host(x)) for x in one_behind(copied)]
    if count is not None:
        parts[-1] = _first(count - sum(part.shape[axis] for part in parts[:-1]), parts[-1], axis)
    xp: Any = np if isinstance(parts[0], np.ndarray) else jnp
    return as_float(xp.concatenate(parts, axis=axis))


def _stay_on_device(results: list[Any]) -> bool:
    return not is_concrete(results) or all(on_accelerator(x) and is_on_one_device(x) for x in results)


def in_batches(
    function: OnBatch, images: Images, *, axis: int, traced: bool, batch_size: int, mesh: Mesh | None, progress: bool
) -> jax.Array:
    """The results for checked images, along the negative `axis`. `traced` says that `function` holds a tracer."""
    check_count("batch_size", batch_size)
    mesh, count = mesh_for_batches(mesh), images.shape[0]
    if jax.export.is_symbolic_dim(count):
        return as_float(_on_traced_batch(function, images, jnp.arange(count), axis))
    batch_size = round_up(min(batch_size, count), 1 if mesh is None else mesh.size)
    # The last batch repeats the last image, so that a model compiles for one shape.
    batches = np.minimum(np.arange(round_up(count, batch_size)), count - 1).reshape(-1, batch_size)
    if traced or isinstance(images, jax.core.Tracer):
        return _in_a_loop(function, jnp.asarray(images), batches, axis, mesh)
    images = indexable(images)

    def read(rows: np.ndarray) -> tuple[Any, np.ndarray]:
        return images[rows], rows

    def results(bar: Any) -> Iterator[list[Any]]:
        for batch, rows in map(read, batches) if isinstance(images, jax.Array) else read_ahead(read, batches):
            if mesh is not None and is_concrete(batch):
                batch = place(batch, mesh, *batch_spec(mesh))
            yield function(batch, rows)
            bar.update()

    with progress_bar("Predicting", len(batches), progress) as bar:
        return joined(results(bar), axis, count)


def indexable(x: Any) -> Any:
    """An array on explicit mesh axes, or one that other processes hold a part of, comes to the host."""
    if not isinstance(x, jax.Array) or not is_concrete(x):
        return x
    return to_host(x) if jax.typeof(x).sharding.mesh.explicit_axes or not x.is_fully_addressable else x


def _first(count: int, results: Any, axis: int) -> Any:
    return results[(..., slice(count), *[slice(None)] * (-axis - 1))]


def _on_traced_batch(function: OnBatch, batch: Any, rows: jax.Array, axis: int) -> jax.Array:
    results, valid = jnp.stack(function(batch, rows)), in_unit_range(as_float_images(batch))
    return nan_unless(jnp.expand_dims(valid, np.delete(np.arange(results.ndim), axis).tolist()), as_float(results))


def _in_a_loop(function: OnBatch, images: jax.Array, batches: np.ndarray, axis: int, mesh: Mesh | None) -> jax.Array:
    def one_batch(rows: jax.Array) -> jax.Array:
        batch = with_automatic_axes(lambda images, rows: images[rows], images, rows, result=batch_spec(mesh))
        if mesh is not None:
            lay_out = jax.sharding.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
            batch = lay_out(batch, jax.NamedSharding(mesh, batch_spec(mesh)))
        return _on_traced_batch(function, batch, rows, axis)

    def flattened(results: jax.Array) -> jax.Array:
        results = jnp.moveaxis(results, 0, axis - 1)
        flat = results.reshape(*results.shape[: axis - 1], -1, *results.shape[axis + 1 :])
        return as_float(_first(len(images), flat, axis))

    return with_automatic_axes(flattened, jax.lax.map(one_batch, batches))
