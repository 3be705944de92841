"""Inductive Venn-Abers predictors (Vovk, Petej and Fedorova, 2015)."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.frozen import register, static
from calib_jax._core.guard import on_labelled, on_logits, spoilt_unless
from calib_jax._core.numerics import HUGE, as_counts, is_label, log_odds, materialised, tie_width
from calib_jax._core.sharding import repeat
from calib_jax._core.solvers.isotonic import block_starts, last_at_or_below
from calib_jax._core.status import Status
from calib_jax._core.types import Array, ArrayLike
from calib_jax.base import Calibrator
from calib_jax.calibrators._per_class import certain_from, few_rows_status, with_certainties
from calib_jax.metrics._events import sum_by_level


@register("venn_abers")
class VennAbers(Calibrator):
    """Each class's upper / (1 - lower + upper), normalised. `.interval(logits)` gives `lower` and `upper`."""

    # Each is [C, at least N + 1]: -inf and then the validation log-odds in order, and the answers just above each.
    levels: Array
    lower: Array
    upper: Array
    num_classes: int = static()
    certain: Array | None = None  # the log-odds from which a class counts as impossible or certain
    _ranges: ClassVar = {"lower": (0, 1), "upper": (1e-38, 1)}

    def interval(self, logits: ArrayLike) -> tuple[Array, Array]:
        """Each class's isotonic probability if the row were a miss of that class, and if it were a hit.

        The two lie far apart where the validation rows say little. They are no confidence interval.

        Returns:
            `(lower, upper)`, two arrays of probabilities [..., C].
        """
        return on_logits(_checked_interval, self._usable_on(logits), self)

    def apply(self, logits: Array) -> Array:
        lower, upper = _interval(logits, self)
        return jax.nn.log_softmax(jnp.log(upper / (1 - lower + upper)))

    def _is_sound(self) -> bool:
        *leading, _ = shape = np.shape(self.levels)
        return (
            leading == [*np.shape(self.status), self.num_classes]
            and shape == np.shape(self.lower) == np.shape(self.upper)
            and bool(np.all(np.asarray(self.levels)[..., 1:] >= np.asarray(self.levels)[..., :-1]))
        )


def fit_venn_abers(logits: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> VennAbers:
    """Venn-Abers: isotonic regression with the new row added, once as a miss and once as a hit.

    Of those two probabilities, the one for the true label is calibrated exactly, on data like the validation set.
    The calibrator merges them as the paper does for log loss, so it never gives 0 or 1. Each class is fitted against
    the rest, which suits few classes. It stores every validation score with its label, so a saved one holds the cases.

    Args:
        logits: [N, C], where N may be any leading shape.
        labels: [N].
        weights: [N]. They count as rows, and the new row weighs 1. Weight 0 leaves a row out.

    Returns:
        A `VennAbers`. Calling it on logits [..., C] gives log-probabilities [..., C]. Its `.interval` gives the two
        probabilities before they are merged.

    Examples:
        >>> calibrator = cj.calibrators.fit_venn_abers(cj.from_binary_probs([0.2] * 9 + [0.8] * 9), [0] * 10 + [1] * 8)
        >>> lower, upper = calibrator.interval(cj.from_binary_probs([0.8]))
        >>> print(f"{lower[0, 1]:.2f} {upper[0, 1]:.2f}")
        0.80 0.90

    References:
        Vovk, Petej and Fedorova, Large-scale probabilistic predictors with and without guarantees of validity, 2015.
    """
    return on_labelled(_fit, logits, labels, weights)


def _interval(logits: Array, fitted: VennAbers) -> tuple[Array, Array]:
    odds = with_certainties(log_odds(logits), fitted.certain, HUGE).reshape(-1, fitted.num_classes)
    offsets, slack = jnp.arange(fitted.num_classes + 1) * fitted.levels.shape[1], 4 * tie_width(odds)
    # A tied level lies below a row that is a miss, and above one that is a hit.
    lower, upper = (
        jnp.ravel(values)[last_at_or_below(jnp.ravel(fitted.levels), offsets, odds + side * slack)]
        for values, side in ((fitted.lower, 1), (fitted.upper, -1))
    )
    return lower.reshape(logits.shape), upper.reshape(logits.shape)


def _checked_interval(logits: Array, fitted: VennAbers) -> tuple[Array, Array]:
    return spoilt_unless(fitted.status != Status.INVALID.value, _interval(logits, fitted))


def _with_a_hit(hits: Array, mass: Array) -> Array:
    """The isotonic value of one more hit, placed after 0, 1, ... N of the ascending levels.

    A block that starts at j and holds the new hit ends, at best, where the tangent from the cumulative sums at j, less
    (1, 1), touches their convex minorant. The value is the steepest such tangent from any j at or before the hit.
    """
    size = len(mass)
    x, y = (jnp.concatenate([jnp.zeros(1, mass.dtype), jnp.cumsum(steps)]) for steps in (mass, hits))
    corners = block_starts(*jax.lax.stop_gradient((hits, mass)))  # padded with the last point

    def corner(index: Array) -> Array:
        return corners.at[index].get(mode="fill", fill_value=size)

    def slope(end: Array) -> Array:
        return (y[end] - y + 1) / (jnp.maximum(x[end] - x, 0) + 1)

    def halve(step: Array, index: Array) -> Array:
        ahead = index + (1 << (size.bit_length() - 1 - step))
        here, before = corner(ahead), corner(ahead - 1)
        # Compared with the edge itself, since two tangents' slopes can agree to every digit.
        flatter = y[here] - y[before] < slope(before) * (x[here] - x[before])
        return jnp.where(flatter, ahead, index)

    first_after = jnp.cumsum(jnp.zeros(size + 1, jnp.int32).at[corners].add(1))
    slopes = slope(corner(repeat(halve, first_after, times=size.bit_length()))).clip(0, 1)
    steepest = jax.lax.cummax(jax.lax.stop_gradient(slopes))
    rises = jnp.concatenate([jnp.ones(1, bool), steepest[1:] > steepest[:-1]])
    return slopes[jax.lax.cummax(jnp.where(rises, jnp.arange(size + 1), 0))]


def _fit(logits: Array, labels: Array, weights: Array) -> VennAbers:
    counts, classes = as_counts(weights), logits.shape[-1]

    def fit_class(odds: Array, outcomes: Array) -> tuple[Array, Array, Array]:
        levels, mass, hits = sum_by_level(odds, counts, outcomes)  # descending
        # Seen from the top down, one more miss is the same problem.
        upper, mirrored = jax.vmap(_with_a_hit)(jnp.stack([hits[::-1], mass - hits]), jnp.stack([mass[::-1], mass]))
        return jnp.concatenate([jnp.full(1, -jnp.inf, odds.dtype), levels[::-1]]), 1 - mirrored[::-1], upper

    odds = materialised(log_odds(jax.lax.stop_gradient(logits)))
    certain = certain_from(odds, weights)
    tables = jax.vmap(fit_class, 1)(with_certainties(odds, certain, HUGE), is_label(logits, labels))
    return VennAbers(*tables, classes, certain, status=few_rows_status(labels, weights, classes))
