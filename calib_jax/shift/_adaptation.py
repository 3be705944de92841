"""The calibrator for a new site, and fitting it from a few labels with a prior centred on leaving the risks alone."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import all_within, is_concrete
from calib_jax._core.frozen import register, static
from calib_jax._core.numerics import HUGE, along_last, at_label, finite, keep_top_class, rounding, weighted_mean
from calib_jax._core.solvers.lbfgs import lbfgs
from calib_jax._core.types import Array
from calib_jax._core.weights import evidence
from calib_jax._core.words import either
from calib_jax.base import Calibrator, whole_numbers
from calib_jax.calibrators._temperature import tempered


@register("adaptation")
class Adaptation(Calibrator):
    """softmax(`.sharpness` z + `.bias`) of calibrated log-probabilities z. Printing it says what was done.

    Attributes:
        shifted: whether the test fired. It is False where none was needed.
        method: "stated shares", "estimated shares", "labels" or "none". Files of format 2 and 3 may also hold
            "share matching", which lowered confidence without shares or labels.
    """

    sharpness: Array
    bias: Array
    shifted: Array
    method: str = static()
    num_classes: int = static()
    refusal: Array | None = None  # only files with share matching hold one

    def apply(self, logits: Array) -> Array:
        scaled, no_bias = tempered(logits, 1 / self.sharpness), (self.bias == 0).all()
        # Without a bias the predicted class stays, and with nothing to do so does every bit.
        normalised = jnp.abs(jax.nn.logsumexp(logits, axis=-1, keepdims=True)) <= 8 * rounding(logits.dtype)
        untouched = jax.lax.stop_gradient(logits) + (finite(scaled) - jax.lax.stop_gradient(finite(scaled)))
        scaled = jnp.where(no_bias & (self.sharpness == 1) & normalised, untouched, keep_top_class(scaled, logits))
        return jnp.where(no_bias, scaled, jax.nn.log_softmax(scaled + along_last(self.bias, logits.ndim)))

    def _is_sound(self) -> bool:
        fits = np.shape(self.bias) == (*np.shape(self.sharpness), self.num_classes)
        return fits and all_within(self.sharpness, 1e-38, HUGE) and all_within(self.bias, -HUGE, HUGE)

    @property
    def _changes_nothing(self) -> bool:
        """Whether it was fitted without shares or labels, and leaves all as it is."""
        is_unaided = self.method in ("none", "share matching") or bool(self.shifted)
        return is_unaided and bool(self.sharpness == 1)

    def __str__(self) -> str:
        if not is_concrete(self) or np.ndim(self.sharpness):
            return repr(self)
        if self.method == "labels":
            return f"From the labels, logits are multiplied by {self.sharpness:.2f} and each class gets a bias."
        if self._changes_nothing:
            return (
                f"The test found {'a' if self.shifted else 'no'} shift. Nothing changes, because predictions alone "
                "cannot tell lost accuracy from other class shares. To adapt, state the site's class shares "
                f"({either(command='--prevalence', python='shares=, or prevalence= for a table')}), or label 50 "
                "random cases."
            )
        if self.method == "share matching":
            return f"The test found a shift, so logits are multiplied by {self.sharpness:.2f}. Predictions stay."
        factor = f", and logits are multiplied by {self.sharpness:.2f}" if abs(self.sharpness - 1) > 0.005 else ""
        return f"Predictions are moved to the {self.method} of the classes{factor}."


def _read_shifted(adaptation: Adaptation) -> Any:
    value = vars(adaptation)["shifted"]
    return value > 0 if isinstance(value, jax.Array | np.ndarray | np.floating) else value


def _hold_shifted(adaptation: Adaptation, value: Any) -> None:
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic)
    vars(adaptation)["shifted"] = value.astype(np.float32) if is_array and value.dtype == bool else value


# Among the pytree's leaves these are floats, because `jax.grad` refuses anything else.
Adaptation.shifted = property(_read_shifted, _hold_shifted)  # type: ignore[assignment]
Adaptation.refusal = whole_numbers("refusal")

_SHARPNESS_SPREAD, _BIAS_SPREAD = 0.3, 0.5  # standard deviations, of the first's logarithm


class _Rows(NamedTuple):
    log_probs: Array
    labels: Array
    weights: Array


def most_probable_update(log_probs: Array, labels: Array, weights: Array) -> tuple[Array, Array, Array]:
    """The sharpness, the bias, and whether their solver converged."""
    # A label of probability 0 is as unlikely after any update.
    rows = _Rows(log_probs, labels, jnp.where(at_label(log_probs, labels) > -100, weights, 1e-12))
    params, converged = lbfgs(_loss, jnp.zeros(log_probs.shape[-1] + 1, log_probs.dtype), rows)
    return *_update(params), converged


def _update(params: Array) -> tuple[Array, Array]:
    return jnp.exp(_SHARPNESS_SPREAD * params[0]), _BIAS_SPREAD * params[1:]


def _loss(params: Array, rows: _Rows) -> Array:
    sharpness, bias = _update(params)
    updated = jax.nn.log_softmax(sharpness * rows.log_probs + bias[None])
    return jnp.sum(params**2) / (2 * evidence(rows.weights)) - weighted_mean(
        at_label(updated, rows.labels), rows.weights
    )
