"""Calibrators in sequence."""

from collections.abc import Sequence
from typing import Any

import jax

from calib_jax._core.frozen import register, static
from calib_jax._core.guard import logits_from, on_labelled
from calib_jax._core.numerics import keep_top_class
from calib_jax._core.status import Status, status_of, worst
from calib_jax._core.types import Array, ArrayLike
from calib_jax.base import Calibrator, Fit
from calib_jax.calibrators._isotonic import fit_isotonic
from calib_jax.calibrators._temperature import fit_temperature


@register("chain")
class Chain(Calibrator):
    """Its `.steps` in turn. With none, it only normalises."""

    steps: tuple[Any, ...]
    num_classes: int = static()

    def apply(self, logits: Array) -> Array:
        for step in self.steps:
            logits = logits_from(step, logits)
        is_normalised = self.steps and isinstance(self.steps[-1], Calibrator)
        return logits if is_normalised else keep_top_class(jax.nn.log_softmax(logits), logits)


def fit_chain(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    fits: Sequence[Fit] = (fit_temperature, fit_isotonic),
) -> Chain:
    """Fit each of `fits` on the output of the one before: by default TS, then IR.

    Returns:
        A `Chain`, whose `.steps` are the fitted calibrators in order. Calling it on logits [..., C] gives log-
        probabilities [..., C].

    Examples:
        >>> fits = [cj.calibrators.fit_temperature, cj.calibrators.fit_multiclass_isotonic]
        >>> len(cj.calibrators.fit_chain([[4.0, 0.0]] * 4, [0, 0, 0, 1], fits=fits).steps)
        2
    """
    if callable(fits) or not all(map(callable, fits)):
        raise TypeError(f"fits must be a sequence of fit functions, such as [fit_temperature], got {fits!r}.")
    return on_labelled(_fit, logits, labels, weights, fits=tuple(fits), soft=True)


def fit_identity(logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> Chain:
    """Leave the model alone: a calibrator that only normalises, as the baseline in a comparison.

    Returns:
        A `Chain` without steps. Calling it on logits [..., C] gives their log-softmax.

    Examples:
        >>> jnp.exp(cj.calibrators.fit_identity([[4.0, 0.0]], [0])([3.0, 3.0])).tolist()
        [0.5, 0.5]
    """
    return fit_chain(logits, labels, weights=weights, fits=())


def _fit(logits: Array, labels: Array, weights: Array, *, fits: tuple[Fit, ...]) -> Chain:
    steps = []
    for fit in fits:
        steps.append(fit(logits, labels, weights=weights))
        logits = logits_from(steps[-1], logits)
    return Chain(tuple(steps), logits.shape[-1], status=worst(Status.CONVERGED.value, *map(status_of, steps)))
