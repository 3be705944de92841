"""The one way to call a model: a Linen, NNX or PyTorch module, or a plain function.

A module runs in evaluation mode and is left as it was found. No framework is imported before the user has done so.
"""

import contextlib
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from calib_jax._core.backend import on_accelerator, shares_device_with
from calib_jax._core.sharding import is_on_one_device
from calib_jax._core.tensors import is_from, is_tensor, without_tensor

Predict = Callable[[Any], Any]
MOST_CHANNELS = 4
# The names by which Flax modules are told their mode, each with its value in training.
_MODES = dict.fromkeys(("train", "training", "is_train", "is_training"), True)
_MODES |= dict.fromkeys(("deterministic", "use_running_average"), False)
_SOWN = "watched_layers"


def is_linen(model: Any) -> bool:
    return is_from(model, "flax.linen", "Module")


def is_nnx(model: Any) -> bool:
    return is_from(model, "flax.nnx", "Module")


def is_torch(model: Any) -> bool:
    return is_from(model, "torch.nn", "Module")


def has_four_axes(inputs: Any) -> bool:
    return len(getattr(inputs, "shape", ())) == 4


def scaled(inputs: Any) -> Any:
    """The one rule for inputs: an array of uint8 with four axes holds images, and becomes floats in [0, 1].

    Everything else stays as it is, tensors and the parts of a dict or tuple included.
    """
    holds_bytes = has_four_axes(inputs) and not is_tensor(inputs) and inputs.dtype == np.uint8
    return inputs.astype(np.float32) / 255 if holds_bytes else inputs


def as_arrays(batch: Any) -> Any:
    """For JAX: with arrays in place of tensors and DataFrames, and dicts in place of other mappings."""
    if isinstance(batch, Mapping):
        return {name: as_arrays(part) for name, part in batch.items()}
    return jax.tree.map(_as_array, batch)


def _without_frame(part: Any) -> Any:
    if hasattr(part, "to_numpy") and (part := part.to_numpy()).dtype == object:  # as with a column of booleans
        with contextlib.suppress(TypeError, ValueError):
            part = part.astype(float)
    return part


def _as_array(part: Any) -> Any:
    part = without_tensor(_without_frame(part))
    if isinstance(part, np.ndarray) and part.dtype.kind in "iu":
        narrow = jax.dtypes.canonicalize_dtype(part.dtype)
        if narrow != part.dtype and (is_lost := part.astype(narrow) != part).any():
            raise ValueError(
                f"The inputs hold the integer {part[is_lost][0]}, which JAX's {narrow} would turn into another. "
                "Convert measurements to floats, and number ids from 0."
            )
    return part


def held_logits(output: Any) -> Any:
    return output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)


def logits_in(output: Any) -> Any:
    """What a model returned, as an array: that may be a tensor, or hold one as `logits`."""
    return without_tensor(held_logits(output))


def as_function(model: Any, variables: Any = None) -> Predict:
    """`model` as a function from a batch to its output. `variables` are a Linen module's, and otherwise None."""
    if is_linen(model):
        return functools.partial(apply_linen, *unbound(model, variables))
    if variables is not None:
        raise TypeError("variables go with a Linen module, such as models.create gives. Otherwise pass None.")
    if is_nnx(model):
        return lambda batch: call_nnx(in_evaluation(model), batch)  # a layer may change its state in any mode
    if is_torch(model):
        return functools.partial(_call_torch, model)
    if inspect.ismethod(model) and is_nnx(model.__self__):
        return lambda batch: model.__func__(in_evaluation(model.__self__), scaled(batch))
    if not callable(model):
        raise TypeError(f"The model must be a module or a function of a batch, got {type(model).__name__}.")
    return lambda batch: model(scaled(batch))


def check_module(model: Any, variables: Any, advice: str) -> None:
    if not (is_linen(model) or is_nnx(model) or is_torch(model)):
        raise TypeError(f"model must be a Linen, NNX or PyTorch module, got {type(model).__name__}. {advice}")
    as_function(model, variables)  # which checks the variables


def unbound(model: Any, variables: Any) -> tuple[Any, Any]:
    if variables is None and model.scope is not None:
        return model.unbind()
    if not isinstance(variables, Mapping) or "params" not in variables:
        raise TypeError(
            'A Linen module needs all of its variables, as {"params": ..., "batch_stats": ...}. Where there is no '
            "argument for them, pass model.bind(variables)."
        )
    return model, variables


def apply_linen(model: Any, variables: Any, batch: Any, training: bool = False, **options: Any) -> Any:
    """`options` are those of `model.apply`."""
    model, arguments, keywords = linen_call(model, batch, training)
    with _hint_if_stacked(variables):
        return model.apply(variables, *arguments, **keywords | options)


@contextlib.contextmanager
def _hint_if_stacked(arrays: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if len({np.shape(x)[:1] for x in jax.tree.leaves(arrays)}) == 1:
            error.add_note(
                "If this is a stacked ensemble, as train_ensemble returns, pass it through "
                "parallel.ensemble_predictor, or take one member with jax.tree.map(lambda x: x[0], ...)."
            )
        raise


def linen_call(model: Any, batch: Any, training: bool) -> tuple[Any, tuple, dict[str, Any]]:
    """The module and its arguments for a mode, which it takes as an argument or as a field."""
    arguments, keywords = flax_arguments(model, batch, training)
    fields = {field.name for field in dataclasses.fields(model)} - keywords.keys()
    modes = {name: value == training for name, value in _MODES.items() if name in fields}
    return model.clone(**modes), arguments, keywords


def call_nnx(module: Any, batch: Any, training: bool = False, **options: Any) -> Any:
    """Call a module that is in that mode already, and that may be changed."""
    from flax import nnx

    if needs_rngs(module):
        options.setdefault("rngs", nnx.Rngs(0))
    arguments, keywords = flax_arguments(module, batch, training, **options)
    with _hint_if_stacked(module):
        return module(*arguments, **keywords)


def needs_rngs(module: Any) -> bool:
    parameter = inspect.signature(module.__call__).parameters.get("rngs")
    return parameter is not None and parameter.default is parameter.empty


def in_evaluation(tree: Any) -> Any:
    """With each NNX module in it replaced by a copy in evaluation mode. The copies share its arrays."""

    def copied(module: Any) -> Any:
        from flax import nnx

        graph, state = nnx.split(module)
        module = nnx.merge(graph, jax.tree.map(lambda x: x, state))
        module.eval()
        return module

    return jax.tree.map(lambda x: copied(x) if is_nnx(x) else x, tree, is_leaf=is_nnx)


def flax_arguments(module: Any, batch: Any, training: bool, **options: Any) -> tuple[tuple, dict[str, Any]]:
    batch, names = scaled(as_arrays(batch)), inspect.signature(module.__call__).parameters
    options |= {name: value == training for name, value in _MODES.items() if name in names}
    kinds = {parameter.kind for parameter in names.values()}
    hands_on = inspect.Parameter.VAR_KEYWORD in kinds and not is_from(module, "flax.linen", "Sequential")
    if hands_on and is_linen(module) and not options:  # a wrapper, whose inner module must be told
        options["train"] = training
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return (batch,), options
    return _arguments(module.__call__, batch, options)


def _arguments(call: Callable, batch: Any, options: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """A dict goes by keyword and a tuple by position, unless `call` takes it whole."""
    if isinstance(batch, Mapping | tuple):
        arguments, keywords = ((), {**batch, **options}) if isinstance(batch, Mapping) else (batch, options)
        with contextlib.suppress(TypeError):
            inspect.signature(call).bind(*arguments, **keywords)
            return arguments, keywords
    return (batch,), options


def _call_torch(module: Any, batch: Any) -> Any:
    """On the device and in the precision of its weights. Each of its parts then gets back the mode that it had."""
    import torch

    weights = list(itertools.chain(module.parameters(), module.buffers()))
    device = weights[0].device if weights else None
    precision = next((x.dtype for x in weights if x.is_floating_point()), None)

    def on_device(x: Any) -> Any:
        if on_accelerator(x) and is_on_one_device(x) and weights and shares_device_with(weights[0]):
            x = torch.from_dlpack(x)
        elif hasattr(x, "to_numpy") or isinstance(x, np.ndarray | jax.Array):
            x = torch.tensor(np.ascontiguousarray(_without_frame(x)))
        # A copy, because a module may change its input in place.
        return x.to(device, precision if x.is_floating_point() else None, copy=True) if is_tensor(x) else x

    if has_four_axes(batch) and batch.shape[3] <= MOST_CHANNELS:  # with its channels first, it stands for a tensor
        batch = scaled(batch)
    modes = [(part, part.training) for part in module.modules()]
    try:
        module.eval()
        with torch.inference_mode():
            arguments, keywords = _arguments(module.forward, jax.tree.map(on_device, batch), {})
            return module(*arguments, **keywords)
    finally:
        for part, mode in modes:
            part.training = mode


class Call(NamedTuple):
    """One call of a layer, whose name is its path in the model."""

    name: str
    layer: Any
    input: Any
    output: Any


def watched(model: Any, variables: Any, batch: Any, wanted: Callable[[str, Any], bool]) -> tuple[Any, list[Call]]:
    """A module's output, and in their order the calls of the layers for which `wanted(name, layer)` holds."""
    if is_linen(model):
        return _watched_linen(*unbound(model, variables), batch, wanted)
    predict, calls = as_function(model, variables), []

    def record(name: str, layer: Any, arguments: tuple, keywords: dict, output: Any) -> None:
        calls.append(Call(name, layer, _first(arguments, keywords), output))

    if is_torch(model):
        with contextlib.ExitStack() as hooks:
            for name, layer in model.named_modules():
                if wanted(name, layer):
                    hooks.enter_context(layer.register_forward_hook(functools.partial(record, name), with_kwargs=True))
            return predict(batch), calls
    module = in_evaluation(model)
    for name, layer in nnx_layers(module).items():
        if wanted(name, layer):  # NNX has no hooks, and this is our copy
            vars(layer)["_record"] = functools.partial(record, name)
            object.__setattr__(layer, "__class__", _recording(layer.__class__))
    return call_nnx(module, batch), calls


def nnx_layers(module: Any) -> dict[str, Any]:
    from flax import nnx

    return {"/".join(map(str, path)): layer for path, layer in nnx.iter_modules(module)}


@functools.cache
def _recording(kind: Any) -> type:
    @functools.wraps(kind.__call__)
    def call(layer: Any, *arguments: Any, **keywords: Any) -> Any:
        output = kind.__call__(layer, *arguments, **keywords)
        layer._record(layer, arguments, keywords, output)
        return output

    return type(kind)(kind.__name__, (kind,), {"__call__": call})


def _watched_linen(model: Any, variables: Any, batch: Any, wanted: Callable) -> tuple[Any, list[Call]]:
    import flax.linen as nn
    from flax.traverse_util import flatten_dict

    layers = []

    def watch(call: Callable, arguments: tuple, keywords: dict, context: Any) -> Any:
        layer, output = context.module, call(*arguments, **keywords)
        if context.method_name == "__call__" and wanted("/".join(layer.path), layer):
            layers.append((layer.path, layer))
            layer.sow(_SOWN, "calls", (_first(arguments, keywords), output))  # which gets out of nn.remat and nn.jit
        return output

    with nn.intercept_methods(watch):
        output, sown = apply_linen(model, variables, batch, mutable=[_SOWN])
    values = {path[1:-1]: list(calls) for path, calls in flatten_dict(sown).items()}
    return output, [Call("/".join(path), layer, *values[path].pop(0)) for path, layer in layers if values.get(path)]


def _first(arguments: tuple, keywords: dict) -> Any:
    return next(itertools.chain(arguments, keywords.values()), None)
