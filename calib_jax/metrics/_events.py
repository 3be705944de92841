"""What the measures ask of the rows: a yes-or-no question each, and an order in which ties are one step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from calib_jax._core.checks import as_logits, check_count, is_soft
from calib_jax._core.labels import top_is_right
from calib_jax._core.numerics import bin_sums, log_odds, tie_width, top_log_odds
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


def sum_by_level(odds: Array, weights: Array, *values: Array) -> tuple[Array, ...]:
    """From the highest log-odds down: each level's log-odds, weight, and weighted sum of each of `values`.

    All have length N. Levels past the last one have weight 0.
    """
    count = len(odds)
    negated, order = jax.lax.sort(
        (jnp.where(weights > 0, -odds, jnp.inf), jnp.arange(count)), num_keys=1, is_stable=False
    )
    # Neighbours within rounding are tied, unless they are so dense that they chain into a run far wider than that.
    steps, width = jnp.diff(negated), tie_width(negated[:-1])
    apart, edge = steps > width, jnp.ones(1, bool)
    run_start = jax.lax.cummax(jnp.where(jnp.concatenate([edge, apart]), negated, -jnp.inf))
    run_end = jax.lax.cummin(jnp.where(jnp.concatenate([apart, edge]), negated, jnp.inf), reverse=True)
    opens = apart | ((steps > 0) & ((run_end - run_start)[:-1] > 4 * width))
    level = jnp.concatenate([jnp.zeros(1, jnp.int32), jnp.cumsum(opens, dtype=jnp.int32)])
    lowest = jnp.full(count, jnp.inf, odds.dtype).at[level].min(-negated)
    sums = (bin_sums(x[order], level, count) for x in (weights, *(weights * value for value in values)))
    return (jax.lax.cummin(lowest), *sums)
