"""Gradients through the minimum of a convex loss, by the implicit function theorem."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from calib_jax._core.types import Array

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
