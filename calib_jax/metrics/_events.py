"""The yes-or-no question that a calibration measure asks of each row."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from calib_jax._core.checks import as_logits, check_count, is_soft
from calib_jax._core.labels import top_is_right
from calib_jax._core.numerics import log_odds, top_log_odds
from calib_jax._core.types import Array, ArrayLike


class Events(NamedTuple):
    """Is the top class right, or is the label the positive class? The log-odds given to that, and the answer."""

    odds: Array
    happened: Array

    @classmethod
    def of(cls, logits: Array, labels: Array, positive_class: int | None) -> "Events":
        if positive_class is None:
            return cls(top_log_odds(logits), top_is_right(logits, labels))
        return cls(
            log_odds(logits)[:, positive_class],
            labels[:, positive_class] if is_soft(labels) else labels == positive_class,
        )

    @property
    def probability(self) -> Array:
        return jax.nn.sigmoid(self.odds)

    @property
    def residual(self) -> Array:
        """Outcome less probability, accurate also where the probability rounds to 1."""
        if is_soft(self.happened):
            return self.happened * jax.nn.sigmoid(-self.odds) - (1 - self.happened) * self.probability
        return jnp.where(self.happened, jax.nn.sigmoid(-self.odds), -self.probability)


def check_positive_class(positive_class: int | None, logits: ArrayLike) -> None:
    if positive_class is not None:
        check_count("positive_class", positive_class, least=0)
        if positive_class >= (classes := as_logits(logits).shape[-1]):
            raise ValueError(f"positive_class must lie in 0..{classes - 1}, got {positive_class}.")
