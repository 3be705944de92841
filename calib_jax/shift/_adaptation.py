"""The calibrator for a new site, and fitting it from a few labels with a prior centred on leaving the risks alone."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import all_within, is_concrete
from calib_jax._core.frozen import register, static
from calib_jax._core.numerics import HUGE, along_last, at_label, finite, keep_top_class, rounding, weighted_mean
from calib_jax._core.solvers.lbfgs import lbfgs
from calib_jax._core.types import Array
from calib_jax._core.weights import evidence
from calib_jax.base import Calibrator
from calib_jax.calibrators._temperature import tempered


class Refusal(enum.IntEnum):
    """Why share matching left a shifted site alone. Saved files hold these numbers."""

    NONE = 0
    NEAR_CHANCE = 1
    OTHER_SHARES = 2
    SHIFT_TOO_SMALL = 3


_REASONS = {
    Refusal.NEAR_CHANCE: "it would put the model's accuracy near chance, as a site with a single class does",
    Refusal.OTHER_SHARES: "the predictions cluster as if some classes had become more common",
    Refusal.SHIFT_TOO_SMALL: "the shift is too small to have piled the predictions up so much",
}


@register("adaptation")
class Adaptation(Calibrator):
    """softmax(`.sharpness` z + `.bias`) of calibrated log-probabilities z. Printing it says what was done.

    Attributes:
        shifted: whether the test fired. It is False where none was needed.
        method: "share matching", "stated shares", "estimated shares" or "labels".
        refusal: above 0 if share matching found its own result implausible, and so changed nothing.
    """

    sharpness: Array
    bias: Array
    shifted: Array
    method: str = static()
    num_classes: int = static()
    refusal: Array | None = None

    def apply(self, logits: Array) -> Array:
        scaled, no_bias = tempered(logits, 1 / self.sharpness), (self.bias == 0).all()
        # Without a bias the predicted class stays, and with nothing to do so does every bit.
        normalised = jnp.abs(jax.nn.logsumexp(logits, axis=-1, keepdims=True)) <= 8 * rounding(logits.dtype)
        untouched = jax.lax.stop_gradient(logits) + (finite(scaled) - jax.lax.stop_gradient(finite(scaled)))
        scaled = jnp.where(no_bias & (self.sharpness == 1) & normalised, untouched, keep_top_class(scaled, logits))
        return jnp.where(no_bias, scaled, jax.nn.log_softmax(scaled + along_last(self.bias, logits.ndim)))

    def _is_sound(self) -> bool:
        fits = np.shape(self.bias) == (*np.shape(self.sharpness), self.num_classes)
        fits &= self.refusal is None or bool(np.isin(self.refusal, list(Refusal)).all())
        return fits and all_within(self.sharpness, 1e-38, HUGE) and all_within(self.bias, -HUGE, HUGE)

    def __str__(self) -> str:
        if not is_concrete(self) or np.ndim(self.sharpness):
            return repr(self)
        if self.method == "labels":
            return f"From the labels, logits are multiplied by {self.sharpness:.2f} and each class gets a bias."
        if self.refusal is not None and self.refusal > 0:
            reason = _REASONS[Refusal(int(self.refusal))]
            return (
                f"The test found a shift, but share matching was refused as implausible, because {reason}. "
                "Nothing changes, and confidence may be too high. The site's class shares may differ: state them, or "
                "label 50 random cases."
            )
        if self.shifted and self.sharpness > 0.995:
            return "The test found a shift, but no ground for lowering all confidences. Label some cases to know more."
        if self.shifted:
            return f"The test found a shift, so logits are multiplied by {self.sharpness:.2f}. Predictions stay."
        if self.method == "share matching":
            return "The test found no shift, so nothing changes."
        factor = f", and logits are multiplied by {self.sharpness:.2f}" if abs(self.sharpness - 1) > 0.005 else ""
        return f"Predictions are moved to the {self.method} of the classes{factor}."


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
