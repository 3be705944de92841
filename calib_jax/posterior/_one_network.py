"""An ensemble in one network: BatchEnsemble, and distillation."""

import contextvars
import dataclasses
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.calling import flax_arguments, logits_in
from calib_jax._core.checks import as_logits, check_count, check_range
from calib_jax._core.guard import on_logits
from calib_jax._core.types import Array, ArrayLike
from calib_jax.ensembles import mean_pool
from calib_jax.models._catalogue import Classifier
from calib_jax.models._layers import Conv

if TYPE_CHECKING:
    from calib_jax.training import Recipe


@dataclasses.dataclass
class _Pass:
    """What a `BatchEnsemble` tells its layers, however deep they lie. Row i belongs to member i mod K."""

    members: int
    rows: int
    spread: float
    layers: int = 0


_CURRENT: contextvars.ContextVar[_Pass | None] = contextvars.ContextVar("batch_ensemble", default=None)


class BatchEnsemble(nn.Module):
    """K members that share a Linen network's kernels, and each scale the inputs and outputs of its layers.

    It trains as one ordinary network, in which the members share out the rows of each batch. In evaluation mode,
    calling it gives their mean probabilities as log-probabilities [B, C], and its method `members` gives them apart.

    Attributes:
        network: one from `models.create`, whose convolutions and head then differ by member. Or yours, with
            `BatchEnsembleDense` and `BatchEnsembleConv` among its layers; the others are shared. It is told its mode
            by an argument such as `train`, if it has one, and gets uint8 images as floats in [0, 1].
        num_members: K.
        spread: the first standard deviation of the members' factors, round 1. More makes them differ more, and learn
            more slowly. The default is 0.5, and 0.1 for our networks, in which every layer has factors.

    Examples:
        >>> import flax.linen as nn
        >>> class Network(nn.Module):
        ...     @nn.compact
        ...     def __call__(self, x, train=False):
        ...         return cj.posterior.BatchEnsembleDense(3)(nn.relu(cj.posterior.BatchEnsembleDense(16)(x)))
        >>> model, rows = cj.posterior.BatchEnsemble(Network(), num_members=4), jnp.ones((5, 2))
        >>> model.apply(model.init(jax.random.key(0), rows), rows, method="members").shape
        (4, 5, 3)

    References:
        Wen, Tran and Ba, BatchEnsemble: an alternative approach to efficient ensemble and lifelong learning, 2020.
    """

    network: nn.Module
    num_members: int = 4
    spread: float | None = None

    def __call__(self, inputs: Any, train: bool = False) -> Array:
        if not train:
            return mean_pool(self.members(inputs))
        if len(jax.tree.leaves(inputs)[0]) < self.num_members:  # sharing so few out would leave members untrained
            return self._each_on_all(inputs, train=True).mean(axis=0)
        return self._shared_out(inputs, train=True)

    def members(self, inputs: Any) -> Array:
        """Run every member on every row, in evaluation mode.

        Returns:
            Logits [K, B, C].
        """
        return self._each_on_all(inputs, train=False)

    def _each_on_all(self, inputs: Any, *, train: bool) -> Array:
        logits = self._shared_out(jax.tree.map(lambda x: jnp.repeat(x, self.num_members, axis=0), inputs), train=train)
        return logits.reshape(-1, self.num_members, *logits.shape[1:]).swapaxes(0, 1)

    def _shared_out(self, inputs: Any, *, train: bool) -> Array:
        check_count("num_members", self.num_members)
        is_ours = isinstance(self.network, Classifier)
        spread = self.spread if self.spread is not None else 0.1 if is_ours else 0.5
        check_range("spread", spread, 0)
        current = _Pass(self.num_members, len(jax.tree.leaves(inputs)[0]), spread)
        arguments, keywords = flax_arguments(self.network, inputs, train)
        token = _CURRENT.set(current)
        try:
            with nn.intercept_methods(_in_our_network) if is_ours else nullcontext():
                logits = logits_in(self.network(*arguments, **keywords))
        finally:
            _CURRENT.reset(token)
        if not current.layers:
            raise ValueError(
                "network has no BatchEnsembleDense or BatchEnsembleConv, so all members would be the same. "
                "Put those in place of nn.Dense and nn.Conv."
            )
        return logits


class BatchEnsembleDense(nn.Module):
    """`nn.Dense` within a `BatchEnsemble`: member k gives ((x r_k) W) s_k + b_k, for inputs [B, ..., D]."""

    features: int
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return _by_member(self, nn.Dense(self.features, use_bias=False, name="shared"), x, self.use_bias)


class BatchEnsembleConv(nn.Module):
    """`nn.Conv` within a `BatchEnsemble`. Each member scales the channels before and after it, and has its own bias."""

    features: int
    kernel_size: int | Sequence[int]
    strides: int | Sequence[int] = 1
    padding: Any = "SAME"
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shared = nn.Conv(self.features, self.kernel_size, self.strides, self.padding, use_bias=False, name="shared")
        return _by_member(self, shared, x, self.use_bias)


def _in_our_network(call: Callable, arguments: tuple, keywords: dict, context: Any) -> Any:
    layer = context.module
    if context.method_name == "__call__" and (isinstance(layer, Conv) or layer.name == "head"):
        return _by_member(layer, call, arguments[0], has_bias=False)
    return call(*arguments, **keywords)


def _by_member(layer: Any, shared: Callable, x: Array, has_bias: bool) -> Array:
    if (current := _CURRENT.get()) is None:
        raise ValueError(f"{type(layer).__name__} needs its members: use posterior.BatchEnsemble(network).")
    if x.ndim < 2 or len(x) != current.rows:
        raise ValueError(f"{type(layer).__name__} needs the batch's {current.rows} rows on axis 0, got {x.shape}.")
    current.layers += 1

    def own(name: str, width: int, spread: float) -> Array:
        values = layer.param(name, nn.initializers.normal(spread), (current.members, width))
        values = values.astype(jnp.result_type(x, 1.0))
        return values[np.arange(len(x)) % current.members].reshape(len(x), *(1,) * (x.ndim - 2), width)

    # A factor is stored less 1, so that weight decay draws the members to the shared kernel, and not to 0.
    y = shared(x * (1 + own("before", x.shape[-1], current.spread)))
    y *= 1 + own("after", layer.features, current.spread)
    return y + own("bias", layer.features, 0.0) if has_bias else y


def distil(key: Array, model: Any, rows: Any, teacher: ArrayLike, recipe: "Recipe", **options: Any) -> Any:
    """Train `model` to give a teacher's probabilities, such as those of a pooled and calibrated ensemble.

    The rows need no labels. A teacher is nearly sure of the rows that it was trained on, so add others if you can.
    An augmented row keeps the target of the plain one.

    Args:
        key: a JAX random key.
        model: the student, as for `training.train_ensemble`.
        rows: its inputs.
        teacher: logits or log-probabilities [N, C] for those rows.
        recipe: the training settings.
        options: further keywords of `training.train_ensemble`.

    Returns:
        The trained student as `training.train_ensemble` gives it: an ensemble of one.

    References:
        Hinton, Vinyals and Dean, Distilling the knowledge in a neural network, 2015.
    """
    from calib_jax.training import train_ensemble  # which loads Orbax

    if np.ndim(teacher) > 2:
        raise ValueError(
            f"teacher must have shape [N, C], got {np.shape(teacher)}. Pool the members first, with a fit from "
            "ensembles.fit_pool_then_calibrate or with ensembles.mean_pool."
        )
    targets = on_logits(_probabilities, as_logits(teacher, "N, C", "teacher"))
    return train_ensemble(key, model, rows, np.asarray(targets), recipe, **options)


def _probabilities(logits: Array) -> Array:
    return jax.nn.softmax(logits)
