"""Dropout at test time."""

import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from calib_jax._core import calling
from calib_jax._core.checks import check_count
from calib_jax._core.sharding import is_key
from calib_jax._core.types import Array

_NO_DROPOUT = (
    "The model has no Dropout or attention layer with a dropout rate above 0, so all samples would be the same. It "
    "runs in evaluation mode: call the layer there too, with deterministic=not train, and not under `if train:`. "
    "For a network that was trained without dropout, use posterior.fit_laplace."
)


def dropout_predictor(key: Array, model: Any, variables: Any = None, num_samples: int = 30) -> Callable[[Any], Array]:
    """Run a network with its dropout switched on, and everything else, such as BatchNorm, in evaluation mode.

    A sample is one thinned network: it has the same masks for every row and at every call, so a row's result does not
    depend on its batch. Sample k depends on `fold_in(key, k)` alone. The model is left as it was.

    Args:
        key: a JAX random key.
        model: a Linen or NNX module, with Flax's `Dropout` layers or attention layers that have a `dropout_rate`.
        variables: a Linen module's, or None for NNX.
        num_samples: K.

    Returns:
        A compiled `predict(inputs)`, which gives logits [K, B, C] for a batch of B rows.

    Examples:
        >>> import flax.linen as nn
        >>> model, rows = nn.Sequential([nn.Dense(16), nn.Dropout(0.2, deterministic=True), nn.Dense(3)]), jnp.eye(5)
        >>> variables = model.init(jax.random.key(0), rows)
        >>> cj.posterior.dropout_predictor(jax.random.key(1), model, variables, num_samples=30)(rows).shape
        (30, 5, 3)

    References:
        Gal and Ghahramani, Dropout as a Bayesian approximation, 2016.
    """
    check_count("num_samples", num_samples)
    key = key if is_key(key) else jax.random.wrap_key_data(key)  # NNX's streams take no key of `PRNGKey`
    if calling.is_linen(model):
        model, variables = calling.unbound(model, variables)
        thinned = functools.partial(_thinned_linen, model)
    elif calling.is_nnx(model):
        from flax import nnx

        calling.as_function(model, variables)  # which refuses variables
        graph, variables = nnx.split(calling.in_evaluation(model))
        thinned = functools.partial(_thinned_nnx, graph)
    else:
        raise TypeError(f"model must be a Linen or NNX module, whose dropout can be found, got {type(model).__name__}.")

    @jax.jit
    def samples(key: Array, variables: Any, batch: Any) -> Array:
        def of_row(number: Array, row: Any) -> Array:
            # Alone in its batch, every row draws the same masks, however the network lays its rows out.
            output = thinned(variables, jax.tree.map(lambda x: x[None], row), jax.random.fold_in(key, number))
            return calling.logits_in(output)[0]

        return jax.lax.map(lambda number: jax.vmap(of_row, (None, 0))(number, batch), jnp.arange(num_samples))

    return lambda inputs: samples(key, variables, calling.as_arrays(inputs))


def _thinned_linen(model: nn.Module, variables: Any, batch: Any, key: Array) -> Any:
    rates = []

    def switch_on(call: Callable, arguments: tuple, keywords: dict, context: Any) -> Any:
        layer = context.module
        if context.method_name != "__call__" or not isinstance(layer, nn.Dropout | nn.MultiHeadDotProductAttention):
            return call(*arguments, **keywords)
        is_dropout = isinstance(layer, nn.Dropout)
        rates.append(layer.rate if is_dropout else layer.dropout_rate)
        object.__setattr__(layer, "deterministic", None)  # Linen refuses it in two places
        return call(*(arguments[:1] if is_dropout else arguments), **keywords | {"deterministic": False})

    with nn.intercept_methods(switch_on):
        # A stream of any other name falls back on "params".
        rngs = dict(zip(("dropout", "params"), jax.random.split(key), strict=True))
        output = calling.apply_linen(model, variables, batch, rngs=rngs)
    if not any(rates):
        raise ValueError(_NO_DROPOUT)
    return output


def _thinned_nnx(graph: Any, state: Any, batch: Any, key: Array) -> Any:
    from flax import nnx

    module = nnx.merge(graph, state, copy=True)
    layers = [
        layer
        for layer in calling.nnx_layers(module).values()
        if (isinstance(layer, nnx.Dropout) and layer.rate)
        or (isinstance(layer, nnx.MultiHeadAttention) and layer.dropout_rate)
    ]
    calls: list[Any] = []
    for number, layer in enumerate(layers):
        shape = () if layer.rngs is None else layer.rngs.key.shape  # layers that are stacked for a scan have a key each
        keys = jax.random.split(jax.random.fold_in(key, number), math.prod(shape)).reshape(shape)
        layer.rngs = nnx.data(nnx.RngStream(keys, tag="dropout" if layer.rngs is None else layer.rngs.tag))
        object.__setattr__(layer, "__class__", _switched_on(type(layer), calls))
    output = calling.call_nnx(module, batch)
    if not calls:
        raise ValueError(_NO_DROPOUT)
    return output


def _switched_on(kind: Any, calls: list) -> type:
    """NNX has no hooks, and a network may pass its mode and its random streams down with each call."""

    def call(layer: Any, *arguments: Any, **keywords: Any) -> Any:
        calls.append(kind)
        return kind.__call__(layer, *arguments, **keywords | {"deterministic": False, "rngs": None})

    return type(kind)(kind.__name__, (kind,), {"__call__": call})
