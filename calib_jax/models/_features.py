"""What a network's last layer sees."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from calib_jax._core.batches import joined
from calib_jax._core.calling import Call, as_arrays, check_module, held_logits, is_torch, watched
from calib_jax._core.compiling import snapshot
from calib_jax._core.progress import progress_bar
from calib_jax._core.rows import Batches, count_rows
from calib_jax._core.tensors import is_from, without_tensor

_DENSE = [("flax.linen", "Dense"), ("flax.nnx", "Linear"), ("torch.nn", "Linear")]
_DENSE += [("flax.linen", "DenseGeneral"), ("flax.nnx", "LinearGeneral")]


def features(
    model: Any,
    variables: Any,
    inputs: Any,
    *,
    layer: str | None = None,
    batch_size: int = 128,
    progress: bool = True,
) -> jax.Array:
    """The input of the dense layer that gives a network's logits, in evaluation mode.

    `posterior.fit_laplace` and `uncertainty.fit_distance` take these. The network is not changed.

    Args:
        model: a Linen, NNX or PyTorch module.
        variables: a Linen module's, for one member. For NNX and PyTorch, None.
        inputs: images, or other rows as `fit_pipeline` takes them. uint8 images become floats in [0, 1].
        layer: the path of another layer whose input you want, such as "head" or "layers/2", and for PyTorch "layers.2".
        batch_size: rows in each forward pass. A loader keeps its own.
        progress: show a bar on long runs.

    Returns:
        Features [N, D], as floats.

    Examples:
        >>> model, images = cj.models.create("small_cnn", 10), jnp.ones((4, 8, 8, 3))
        >>> cj.models.features(model, jax.jit(model.init)(jax.random.key(0), images), images).shape
        (4, 96)
    """
    check_module(model, variables, "Features lie inside the network, which a function does not show.")
    batches, programs = Batches(inputs, batch_size), {}
    batches.check_order("the features")

    def of_batch(batch: Any) -> Any:
        if is_torch(model):
            return without_tensor(_input_of(layer, model, None, batch))
        batch = as_arrays(np.asarray(batch) if isinstance(batch, list) else batch)
        shapes = tuple(x.shape for x in jax.tree.leaves(batch))
        if shapes not in programs:
            programs[shapes] = snapshot(functools.partial(_input_of, layer, model, variables), batch)
        return programs[shapes](batch)

    def results() -> Iterator[list[Any]]:
        with progress_bar("Features", batches.num_batches, progress) as bar:
            for batch in batches:
                yield [of_batch(batch.inputs)]
                bar.update()

    return joined(results(), axis=-2)[0]


def _input_of(name: str | None, model: Any, variables: Any, batch: Any) -> Any:
    def is_wanted(path: str, layer: Any) -> bool:
        return path == name if name is not None else any(is_from(layer, *kind) for kind in _DENSE)

    output, calls = watched(model, variables, batch, is_wanted)
    if name is None:
        calls = _heads_among(calls, held_logits(output))
    if not calls:
        problem = "no dense layer that gives logits [B, C]" if name is None else f"no layer {name!r} that runs"
        layers = dict.fromkeys(x.name for x in watched(model, variables, batch, lambda path, _: bool(path))[1])
        raise ValueError(f"The model has {problem}. Name one with layer=. The last are: {', '.join([*layers][-8:])}.")
    found, count = calls[-1], count_rows(batch)
    if found.input.shape[0] != count or (name is None and found.output.ndim != 2):
        raise ValueError(
            f"For {count} rows, the layer {found.name!r} takes {list(found.input.shape)} to "
            f"{list(np.shape(found.output))}, and not [B, D] to [B, C]. Name another with layer=, or of a stacked "
            "ensemble take one member, with jax.tree.map(lambda x: x[0], ...)."
        )
    return found.input.reshape(count, -1)


def _heads_among(calls: list[Call], logits: Any) -> list[Call]:
    """Another head may run after the one that gives the logits, and those may be scaled or normalised after it."""
    heads = [x for x in calls if x.output is logits]
    heads = heads or [x for x in calls if x.output.shape == getattr(logits, "shape", None)]
    if len(names := dict.fromkeys(x.name for x in heads)) > 1:
        raise ValueError(f"The logits could come from any of {', '.join(names)}. Name the last layer with layer=.")
    return heads
