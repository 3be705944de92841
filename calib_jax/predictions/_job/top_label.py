"""Calibrating the confidence alone, for files that hold no other class's score."""

from typing import Any

import jax
import jax.numpy as jnp

from calib_jax._core.frozen import register, static
from calib_jax._core.guard import on_logits
from calib_jax._core.numerics import is_label, top_class, top_log_odds
from calib_jax._core.types import Array, ArrayLike
from calib_jax.base import Calibrator


@register("top_label")
class TopLabel(Calibrator):
    """A `.calibrator` of (wrong, right). The top class stays, and the others share what it leaves."""

    calibrator: Any
    least: float = static()  # the confidence below which another class would be on top

    def apply(self, logits: Array) -> Array:
        wrong, right = jnp.split(self.calibrator(_wrong_and_right(logits)), 2, axis=-1)
        wrong = jnp.minimum(wrong, jnp.log1p(-self.least)) - jnp.log(logits.shape[-1] - 1)
        return jnp.where(is_label(logits, top_class(logits)), jnp.maximum(right, jnp.log(self.least)), wrong)


def wrong_and_right(logits: ArrayLike) -> Array:
    """[N, 2]: the log-probabilities that the top class is wrong, and that it is right."""
    return on_logits(_wrong_and_right, logits)


def _wrong_and_right(logits: Array) -> Array:
    odds = top_log_odds(logits)
    return jax.nn.log_sigmoid(jnp.stack([-odds, odds], axis=-1))
