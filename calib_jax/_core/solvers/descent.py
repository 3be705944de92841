"""What minimisers of a convex loss share: a step's length, and the minimum's gradient as an implicit function."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from calib_jax._core.sharding import iterate
from calib_jax._core.types import Array

_SHORTEST = 0.5**30


class Trial(NamedTuple):
    length: Array
    loss: Array


def halve_until_lower(loss_at: Callable[[Array], Array], ceiling: Array) -> Trial:
    """The first of the lengths 1, 1/2, 1/4, ... whose loss is at most `ceiling`, or else a tiny one."""
    return iterate(
        lambda trial: Trial(trial.length / 2, loss_at(trial.length / 2)),
        Trial(jnp.full_like(ceiling, 2), jnp.full_like(ceiling, jnp.inf)),
        until=lambda trial: (trial.loss <= ceiling) | (trial.length <= _SHORTEST),
    )


Loss = Callable[[Array, Any], Array]  # loss(params, data), which closes over no array
_MAX_STEPS = 2000


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def differentiable_minimum(loss: Loss, params: Array, data: Any, converged: Array) -> Array:
    """`params`, which minimise `loss`, as a function of `data`.

    The slope stays 0 at the minimum, so d params = -Hessian^-1 d slope. Where there is no minimum to speak of,
    the derivative is NaN.
    """
    return params


@differentiable_minimum.defjvp
def _derivative(loss: Loss, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    _, data, converged = primals
    params, slope = differentiable_minimum(loss, *primals), jax.grad(loss)
    _, push = jax.jvp(lambda data: slope(params, data), (data,), (tangents[1],))
    _, hessian_times = jax.linearize(lambda params: slope(params, data), params)

    def solve(product: Callable[[Array], Array], target: Array) -> Array:
        tolerance = float(jnp.finfo(target.dtype).eps) ** 0.75
        x, _ = jax.scipy.sparse.linalg.cg(product, target, tol=tolerance, maxiter=_MAX_STEPS)
        solved = converged & (jnp.linalg.norm(product(x) - target) <= 1e-2 * jnp.linalg.norm(target))
        return jnp.where((target == 0).all(), 0, jnp.where(solved, x, jnp.nan))

    return params, -jax.lax.custom_linear_solve(hessian_times, push, solve, symmetric=True)
