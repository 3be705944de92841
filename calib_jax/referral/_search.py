"""The lowest threshold whose error rate is provably low. docs/decisions.md has the argument."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.numerics import ratio, rounding
from calib_jax._core.solvers.binomial import divergence, upper_bound
from calib_jax._core.solvers.boundary import boundaries, least_trials
from calib_jax._core.types import Array

_CANDIDATES = 10
_SHARE_OF_THE_RUN = 0.7  # of the probability of failing, with groups


class Goal(NamedTuple):
    max_risk: float
    failure: float  # the probability with which the promise may fail
    most_units: int
    least_scale: float  # scores nearer 0 than this still have its rounding error


class Found(NamedTuple):
    cut: Array  # accept above it; infinite if none passed
    risk_bound: Array
    units: Array
    needed_units: Array


def search(trust: Array, wrong: Array, codes: Array | None, goal: Goal) -> Found:
    """Units are rows or groups. They are ranked by their most trusted row, and count as wrong if any row is."""
    rows, least = len(trust), least_trials(goal.max_risk, goal.failure)
    best, any_wrong = (x if codes is None else jax.ops.segment_max(x, codes, rows) for x in (trust, wrong))
    units = (best > -jnp.inf).sum(dtype=jnp.int32)  # rows that are left out have no trust at all
    doubts, any_wrong = jax.lax.sort((-best, any_wrong > 0), num_keys=1)
    below = jnp.append(-doubts[1:], -jnp.inf)
    width = 2 * rounding(trust.dtype) * jnp.maximum(jnp.abs(below), goal.least_scale)
    cuts = jnp.where(below == -jnp.inf, below, below + width)  # cuts[k] accepts the first k + 1, less any ties
    share = 1 if codes is None else _SHARE_OF_THE_RUN
    cut, log_level = _lowest_in_run(doubts, any_wrong, cuts, units, goal._replace(failure=share * goal.failure))

    # Where patients have many rows, "any row is wrong" is too harsh, so a few cuts get a test of the mean as well.
    plenty, size = units >= 2 * least, units.astype(trust.dtype)
    count = jnp.where(plenty, jnp.floor((size / least) ** 1.5 / 3).clip(1, _CANDIDATES), 1)
    if codes is not None:
        cut = jnp.where(plenty, cut, jnp.inf)
        own_level = jnp.log(goal.failure * jnp.where(plenty, 1 - share, 1) / count)
        log_level = jnp.where(plenty, log_level, own_level)
    else:
        own_level = log_level
    steps = jnp.arange(_CANDIDATES, dtype=trust.dtype)
    spare = jnp.maximum(size - jnp.ceil(own_level / math.log1p(-goal.max_risk)), 0)
    rejected = jnp.floor(jnp.minimum(steps, count - 1) ** 1.5 / count**1.5 * spare).astype(jnp.int32)
    candidates = cuts[units - 1 - rejected]

    def test(each: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        trials, loss = _trials_and_loss(trust > each[0], wrong, codes)
        return trials, loss / trials, upper_bound(loss, trials, each[1], each[2], goal.most_units)

    is_run = jnp.arange(1 + _CANDIDATES) == 0
    levels = jnp.where(is_run, log_level, own_level)
    trials, risk, bound = jax.lax.map(test, (jnp.append(cut, candidates), levels, ~is_run & (codes is not None)))
    passed = (bound[1:] <= goal.max_risk) & (codes is not None)
    cuts = jnp.append(cut, jnp.where(passed, candidates, jnp.inf))
    certified = cuts.min() < jnp.inf
    needed = jnp.where(risk < goal.max_risk, -log_level / divergence(risk, goal.max_risk) * size / trials, jnp.inf)
    return Found(
        cuts.min(),
        jnp.where(certified, bound[cuts.argmin()].clip(max=goal.max_risk), bound.min().clip(min=goal.max_risk)),
        units,
        jnp.where(certified, size, jnp.maximum(jnp.ceil(needed.min()), size + 1)),
    )


def _lowest_in_run(doubts: Array, wrong: Array, cuts: Array, units: Array, goal: Goal) -> tuple[Array, Array]:
    """The lowest cut at which the running count of errors lies under the boundary, and that boundary's log level."""
    # Copies, because JAX remembers the dtype that it gave an array, even once float64 is switched on.
    table = jax.tree.map(np.copy, boundaries(goal.max_risk, goal.failure, goal.most_units))
    chosen = jnp.argmax(jnp.asarray(table.horizons) >= units)
    accepted = jnp.searchsorted(doubts, -cuts)
    errors = jnp.append(0, jnp.cumsum(wrong))[accepted]
    allowed = jnp.append(-1, table.errors)[jnp.searchsorted(jnp.asarray(table.trials)[chosen], accepted, "right")]
    return jnp.where(errors <= allowed, cuts, jnp.inf).min(), jnp.log(jnp.asarray(table.levels, cuts.dtype))[chosen]


def _trials_and_loss(accepted: Array, wrong: Array, codes: Array | None) -> tuple[Array, Array]:
    """The units with an accepted row, and the sum of their error rates."""
    kept, errors = accepted.astype(wrong.dtype), accepted * wrong
    if codes is not None:
        kept, errors = (jax.ops.segment_sum(x, codes, len(codes)) for x in (kept, errors))
    return (kept > 0).sum().astype(wrong.dtype), ratio(errors, kept, 0).sum()
