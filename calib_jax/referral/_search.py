"""The lowest threshold whose error rate is provably low. docs/decisions.md has the argument."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.backend import map_items
from calib_jax._core.numerics import ratio, rounding
from calib_jax._core.solvers.binomial import boundaries, divergence, least_trials, upper_bound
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


class _Ranking(NamedTuple):
    """The units, from the most trusted down. A unit is a row, or a group."""

    doubts: Array  # minus the trust of its most trusted row
    wrong: Array  # whether any of its rows is
    cuts: Array  # cuts[k] accepts the first k + 1, less any ties
    units: Array


class _Test(NamedTuple):
    """A cut, and how to test it."""

    cut: Array
    log_level: Array  # of the probability with which the test may fail
    by_mean: Array  # whether a group counts by its error rate


def search(trust: Array, wrong: Array, codes: Array | None, goal: Goal) -> Found:
    """The lowest cut on `trust` [N] that passes a test, given which rows are `wrong` and any group `codes`.

    One test follows the run of errors down the ranking, and counts a unit as wrong if any of its rows is. That is too
    harsh where groups have many rows, so with groups a few candidate cuts get a test of the mean error rate as well.
    """
    ranking, grouped = _rank(trust, wrong, codes, goal), codes is not None
    run, candidates = _plan_tests(ranking, goal, grouped)
    tests = jax.tree.map(jnp.append, run, candidates)

    def bound_risk(test: _Test) -> tuple[Array, Array, Array]:
        accepted, loss = _trials_and_loss(trust > test.cut, wrong, codes)
        return accepted, loss / accepted, upper_bound(loss, accepted, test.log_level, test.by_mean, goal.most_units)

    accepted, risk, bound = map_items(bound_risk, tests, entries=4 * len(trust))
    # The run's cut has passed already, or is infinite. Without groups, the candidates only say how far off the goal is.
    passed = (bound[1:] <= goal.max_risk) & grouped
    cuts = jnp.append(run.cut, jnp.where(passed, candidates.cut, jnp.inf))
    certified, size = cuts.min() < jnp.inf, ranking.units.astype(trust.dtype)
    to_accept = -run.log_level / divergence(risk, goal.max_risk)
    needed = jnp.where(risk < goal.max_risk, to_accept * size / accepted, jnp.inf)
    return Found(
        cuts.min(),
        jnp.where(certified, bound[cuts.argmin()].clip(max=goal.max_risk), bound.min().clip(min=goal.max_risk)),
        ranking.units,
        jnp.where(certified, size, jnp.maximum(jnp.ceil(needed.min()), size + 1)),
    )


def _rank(trust: Array, wrong: Array, codes: Array | None, goal: Goal) -> _Ranking:
    best, any_wrong = (x if codes is None else jax.ops.segment_max(x, codes, len(trust)) for x in (trust, wrong))
    units = (best > -jnp.inf).sum(dtype=jnp.int32)  # rows that are left out have no trust at all
    doubts, any_wrong = jax.lax.sort((-best, any_wrong > 0), num_keys=1)
    below = jnp.append(-doubts[1:], -jnp.inf)
    width = 2 * rounding(trust.dtype) * jnp.maximum(jnp.abs(below), goal.least_scale)
    return _Ranking(doubts, any_wrong, jnp.where(below == -jnp.inf, below, below + width), units)


def _plan_tests(ranking: _Ranking, goal: Goal, grouped: bool) -> tuple[_Test, _Test]:
    """The run's cut and the candidates, which share the probability of failing between them."""
    share = _SHARE_OF_THE_RUN if grouped else 1
    cut, run_level = _lowest_in_run(ranking, goal._replace(failure=share * goal.failure))
    least, size = least_trials(goal.max_risk, goal.failure), ranking.units.astype(cut.dtype)
    plenty = ranking.units >= 2 * least
    count = jnp.where(plenty, jnp.floor((size / least) ** 1.5 / 3).clip(1, _CANDIDATES), 1)
    own_level = run_level
    if grouped:
        # Too few groups cannot pay for two tests, so a single candidate then gets all of the probability.
        own_level = jnp.log(goal.failure * jnp.where(plenty, 1 - share, 1) / count)
        cut, run_level = jnp.where(plenty, cut, jnp.inf), jnp.where(plenty, run_level, own_level)
    cuts = _candidate_cuts(ranking, count, fewest=jnp.ceil(own_level / math.log1p(-goal.max_risk)))
    candidates = _Test(cuts, jnp.full(_CANDIDATES, own_level), jnp.full(_CANDIDATES, grouped))
    return _Test(cut, run_level, jnp.array(False)), candidates


def _candidate_cuts(ranking: _Ranking, count: Array, *, fewest: Array) -> Array:
    """`count` cuts, from accepting every unit towards accepting the `fewest` that could pass. The last is repeated."""
    steps = jnp.arange(_CANDIDATES, dtype=count.dtype)
    spare = jnp.maximum(ranking.units.astype(count.dtype) - fewest, 0)
    rejected = jnp.floor(jnp.minimum(steps, count - 1) ** 1.5 / count**1.5 * spare).astype(jnp.int32)
    return ranking.cuts[ranking.units - 1 - rejected]


def _lowest_in_run(ranking: _Ranking, goal: Goal) -> tuple[Array, Array]:
    """The lowest cut at which the running count of errors lies under the boundary, and that boundary's log level."""
    doubts, wrong, cuts, units = ranking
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
