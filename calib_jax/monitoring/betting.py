"""Evidence that may be looked at any time: the wealth of bets against "all is well". docs/audits.md has the argument.

Each check gives a number for each case, whose mean is at most 0 while all is well, and which is at least -1. A bet that
multiplies its wealth by 1 + stake x then cannot expect to gain, so by Ville's inequality it reaches 1 / alpha with
probability at most alpha (Waudby-Smith and Ramdas, 2024). A new bet starts at every case, so that a late change is not
diluted by a good past (Shin, Ramdas and Rinaldo, 2024).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.numerics import HUGE, ratio
from calib_jax._core.sharding import varying_like
from calib_jax._core.types import Array

STAKES = np.array([0.02, 0.05, 0.1, 0.2, 0.4, 0.7], np.float32)
_HORIZON = 1000  # cases, over which half of the starting money is handed out
_MOST_OF_AVERAGE = 5  # so that one patient with very many cases does not shrink every later bet


class Checks(NamedTuple):
    """[checks] each. A case's number is (value - `allowed`) / `scale`."""

    allowed: Array
    scale: Array
    any_miss: Array  # a patient's value is 1 if any of their rows' is, rather than the mean
    limit: Array  # of the evidence
    per_patient: Array  # otherwise a patient's number is the sum of their cases' numbers, scaled down


class State(NamedTuple):
    wealth: Array  # [checks, stakes]
    seen: Array  # cases or patients
    raised_at: Array  # [checks]: `seen` when it reached its limit, or 0
    # The latest patient, whose rows may go on in the next batch.
    open_id: Array
    open_rows: Array
    open_sum: Array  # [checks]
    open_counted: Array
    open_weight: Array
    largest: Array  # of the earlier patients' total weights
    total_weight: Array
    unlabelled: Array  # the weight of such rows

    @classmethod
    def empty(cls, checks: int) -> "State":
        zeros, zero = np.zeros(checks, np.float32), np.int32(0)
        wealth = np.zeros((checks, len(STAKES)), np.float32)
        fields = wealth, zero, zeros.astype(np.int32), np.uint32(0), zero, zeros, zeros, *[np.float32(0)] * 4
        return cls(*jax.device_put(fields))


class Rows(NamedTuple):
    values: Array  # [N, checks], times the row's weight, and 0 where not counted
    counted: Array  # likewise
    weights: Array  # [N], at most 1. A row of weight 0 is no case.


def evidence(wealth: Array, seen: Array) -> Array:
    """The bets' wealth and the money that is not handed out yet. It starts at 1."""
    return wealth.mean(axis=-1) + _HORIZON / (seen.astype(wealth.dtype) + _HORIZON)


def after_cases(state: State, checks: Checks, rows: Rows) -> State:
    def step(state: State, row: Rows) -> tuple[State, None]:
        return _after_bet(state, checks, row.values - checks.allowed * row.counted, row.weights), None

    state = closed(varying_like(state, rows), checks, jnp.array(True))
    return jax.lax.scan(step, state, rows)[0]


def after_patients(state: State, checks: Checks, rows: Rows, codes: Array, ids: Array) -> State:
    """Patients go in the order of their first rows. `codes` tell them apart here, and `ids` from the last batch's."""
    count, used = len(codes), rows.weights > 0
    first_row = jax.ops.segment_min(jnp.where(used, jnp.arange(count), count), codes, count)[codes]
    order = jnp.argsort(jnp.where(used, first_row, count), stable=True)
    rows, codes, ids, used = jax.tree.map(lambda x: x[order], (rows, codes, ids, used))
    is_new = jnp.concatenate([ids[:1] != state.open_id, codes[1:] != codes[:-1]]) & used

    def step(state: State, each: tuple[Rows, Array, Array]) -> tuple[State, None]:
        row, is_new, id_ = each
        state = closed(state, checks, is_new)
        return state._replace(
            open_id=jnp.where(row.weights > 0, id_, state.open_id),
            open_rows=state.open_rows + (row.weights > 0),
            open_sum=state.open_sum + row.values,
            open_counted=state.open_counted + row.counted,
            open_weight=state.open_weight + row.weights,
        ), None

    return jax.lax.scan(step, varying_like(state, rows), (rows, is_new, ids))[0]


def closed(state: State, checks: Checks, closes: Array) -> State:
    """Settle the bet on the latest patient and forget their rows, if `closes` is true and there is such a patient."""
    value = jnp.where(checks.any_miss, state.open_sum > 0, ratio(state.open_sum, state.open_counted, 0))
    weight = state.open_weight / jnp.maximum(state.open_rows, 1)
    of_the_patient = jnp.where(state.open_counted > 0, weight * (value - checks.allowed), 0)
    # A patient's mean would give the cases of those who have few more say than others. Every sum is divided by a
    # number that earlier patients fixed instead, which leaves the sign of its mean as it is.
    average = state.total_weight / jnp.maximum(state.seen, 1)
    size = jnp.maximum(jnp.minimum(state.largest, _MOST_OF_AVERAGE * average), 1)
    of_the_cases = (state.open_sum - checks.allowed * state.open_counted) / size
    excess = jnp.where(checks.per_patient, of_the_patient, of_the_cases)
    state = _after_bet(state, checks, excess, jnp.where(closes, state.open_weight, 0))
    opened = {name: x for name, x in state._asdict().items() if name.startswith("open_") and name != "open_id"}
    return state._replace(**{name: jnp.where(closes, 0, x) for name, x in opened.items()})


def _after_bet(state: State, checks: Checks, excess: Array, weight: Array) -> State:
    time, used = state.seen.astype(jnp.float32) + _HORIZON, weight > 0
    new_money = _HORIZON / (time * (time + 1))
    # Only a patient with far more cases than any before can lose a bet more than it has.
    factor = jnp.maximum(1 + STAKES[None] * (excess / checks.scale)[:, None], 0)
    # Capping the wealth only throws evidence away, so the guarantee stands and nothing overflows.
    wealth = jnp.minimum((state.wealth + new_money) * factor, HUGE)
    wealth, seen = jnp.where(used, wealth, state.wealth), state.seen + used
    is_first = (state.raised_at == 0) & (evidence(wealth, seen) >= checks.limit)
    return state._replace(
        wealth=wealth,
        seen=seen,
        raised_at=jnp.where(is_first, seen, state.raised_at),
        largest=jnp.maximum(state.largest, weight),
        total_weight=state.total_weight + weight,
    )
