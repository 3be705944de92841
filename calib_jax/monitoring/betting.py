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


class Checks(NamedTuple):
    """[checks] each. A case's number is (value - `allowed`) / `scale`."""

    allowed: Array
    scale: Array
    any_miss: Array  # a patient's value is 1 if any of their rows' is, rather than the mean
    limit: Array  # of the evidence


class State(NamedTuple):
    wealth: Array  # [checks, stakes]
    seen: Array  # cases or patients
    raised_at: Array  # [checks]: `seen` when it reached its limit, or 0
    # The latest patient, whose rows may go on in the next batch.
    open_id: Array
    open_rows: Array
    open_sum: Array  # [checks]
    open_counted: Array

    @classmethod
    def empty(cls, checks: int) -> "State":
        zeros, zero = np.zeros(checks, np.float32), np.int32(0)
        wealth = np.zeros((checks, len(STAKES)), np.float32)
        return jax.device_put(cls(wealth, zero, zeros.astype(np.int32), np.uint32(0), zero, zeros, zeros))  # type: ignore[arg-type]


class Rows(NamedTuple):
    values: Array  # [N, checks], 0 where not counted
    counted: Array
    used: Array  # [N]


def evidence(wealth: Array, seen: Array) -> Array:
    """The bets' wealth and the money that is not handed out yet. It starts at 1."""
    return wealth.mean(axis=-1) + _HORIZON / (seen.astype(wealth.dtype) + _HORIZON)


def after_cases(state: State, checks: Checks, rows: Rows) -> State:
    def step(state: State, row: Rows) -> tuple[State, None]:
        return _after_bet(state, checks, *row), None

    state = closed(varying_like(state, rows), checks, jnp.array(True))
    return jax.lax.scan(step, state, rows)[0]


def after_patients(state: State, checks: Checks, rows: Rows, codes: Array, ids: Array) -> State:
    """Patients go in the order of their first rows. `codes` tell them apart here, and `ids` from the last batch's."""
    count = len(codes)
    first_row = jax.ops.segment_min(jnp.where(rows.used, jnp.arange(count), count), codes, count)[codes]
    order = jnp.argsort(jnp.where(rows.used, first_row, count), stable=True)
    rows, codes, ids = jax.tree.map(lambda x: x[order], (rows, codes, ids))
    is_new = jnp.concatenate([ids[:1] != state.open_id, codes[1:] != codes[:-1]]) & rows.used

    def step(state: State, each: tuple[Rows, Array, Array]) -> tuple[State, None]:
        row, is_new, id_ = each
        state = closed(state, checks, is_new)
        return state._replace(
            open_id=jnp.where(row.used, id_, state.open_id),
            open_rows=state.open_rows + row.used,
            open_sum=state.open_sum + row.values,
            open_counted=state.open_counted + row.counted,
        ), None

    return jax.lax.scan(step, varying_like(state, rows), (rows, is_new, ids))[0]


def closed(state: State, checks: Checks, closes: Array) -> State:
    """Settle the bet on the latest patient and forget their rows, if `closes` is true and there is such a patient."""
    value = jnp.where(checks.any_miss, state.open_sum > 0, ratio(state.open_sum, state.open_counted, 0))
    state = _after_bet(state, checks, value, state.open_counted > 0, closes & (state.open_rows > 0))
    emptied = {name: jnp.where(closes, 0, getattr(state, name)) for name in ("open_rows", "open_sum", "open_counted")}
    return state._replace(**emptied)


def _after_bet(state: State, checks: Checks, value: Array, counted: Array, used: Array) -> State:
    time = state.seen.astype(jnp.float32) + _HORIZON
    new_money = _HORIZON / (time * (time + 1))
    outcome = jnp.where(counted, (value - checks.allowed) / checks.scale, 0)
    # Capping the wealth only throws evidence away, so the guarantee stands and nothing overflows.
    wealth = jnp.minimum((state.wealth + new_money) * (1 + STAKES[None] * outcome[:, None]), HUGE)
    wealth, seen = jnp.where(used, wealth, state.wealth), state.seen + used
    is_first = (state.raised_at == 0) & (evidence(wealth, seen) >= checks.limit)
    return state._replace(wealth=wealth, seen=seen, raised_at=jnp.where(is_first, seen, state.raised_at))
