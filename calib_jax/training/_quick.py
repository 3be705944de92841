"""The optimiser of "quick_cnn": Muon (Jordan et al., 2024) for the convolutions, and SGD for the rest."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

PEAK_RATE = 0.24  # Muon's. The other rates keep their proportion to it.
_BIAS_RATE, _HEAD_RATE = 2000 * 0.053, 2000 * 0.67  # Jordan sums the loss over 2,000 images
# Caps on a step's root mean square, before momentum. They are ours: without them the first steps overshoot, and with
# two classes, small batches or a narrow network they drive the biases so low that it never learns.
_BIAS_STEP, _HEAD_STEP = 0.03, 0.1
_FACTOR_RATE = 1.0  # of a BatchEnsemble's members


def quick_optimizer(schedule: optax.Schedule, weight_decay: float) -> optax.GradientTransformationExtraArgs:
    """For parameters in one flat dict, by path. `weight_decay` is per step at the peak, and for SGD's weights alone."""

    def at_its_rate(path: Any, gradient: jax.Array, x: jax.Array) -> jax.Array:
        if path[0].key.endswith(("/before", "/after")):  # decay would make the members alike
            return _FACTOR_RATE * gradient / PEAK_RATE
        # Jordan divides the logits by the last width. Our head holds the quotient, so its rate falls by the square.
        rate, longest = (_HEAD_RATE / len(x) ** 2, _HEAD_STEP / len(x)) if x.ndim == 2 else (_BIAS_RATE, _BIAS_STEP)
        capped = jnp.minimum(rate, longest / jnp.sqrt(jnp.mean(gradient**2)))
        return (capped * gradient + weight_decay * x) / PEAK_RATE

    muon = optax.chain(
        optax.contrib.scale_by_muon(ns_steps=3, beta=0.6, weight_dimension_numbers=_kernels_as_matrices),
        optax.scale_by_learning_rate(schedule),
        optax.stateless_with_tree_map(_renormalised),
    )
    sgd = optax.chain(
        optax.stateless(functools.partial(jax.tree.map_with_path, at_its_rate)),
        optax.sgd(schedule, momentum=0.85, nesterov=True),
    )
    return optax.partition({"muon": muon, "sgd": sgd}, _labels)


def _labels(params: Any) -> dict[str, str]:
    return {path: "muon" if x.ndim == 4 else "sgd" for path, x in params.items()}


def _kernels_as_matrices(kernels: Any) -> Any:
    return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers((0, 1, 2), 3), kernels)


def _renormalised(update: jax.Array, kernel: Any) -> jax.Array:
    """In place of weight decay, the update first brings the kernel to a norm of sqrt(output channels)."""
    return update + kernel * (jnp.sqrt(kernel.shape[-1] / jnp.sum(kernel**2)) - 1)
