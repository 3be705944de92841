"""The minimum of a function of one number that need not be convex."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from calib_jax._core.solvers.newton import differentiable_root, increasing_root
from calib_jax._core.status import Status, status_if
from calib_jax._core.types import Array


def minimise_on_grid(loss: Callable[[Array], Array], grid: Array) -> tuple[Array, Array]:
    """The minimiser, and a status that is `AT_BOUND` at an end of the grid.

    The grid is walked in turn, to bound memory, and Newton's method refines its best point.
    """

    def slope(x: Array) -> Array:
        return jax.jvp(loss, (x,), (jnp.ones_like(x),))[1]

    def slope_and_curvature(x: Array) -> tuple[Array, Array]:
        return jax.jvp(slope, (x,), (jnp.ones_like(x),))

    values = jax.lax.stop_gradient(jax.lax.map(loss, grid))
    last = len(grid) - 1
    # A plateau that runs to the end of the grid has no minimum inside it.
    best = jnp.where(values[last] <= values.min() * (1 + 1e-6), last, values.argmin())
    refined, converged = increasing_root(
        slope_and_curvature, grid[best], grid[jnp.maximum(best - 1, 0)], grid[jnp.minimum(best + 1, last)]
    )
    on_bound = (best == 0) | (best == last)
    status = jnp.where(on_bound, jnp.int32(Status.AT_BOUND), status_if(~converged, Status.NOT_CONVERGED))
    return differentiable_root(slope, jnp.where(on_bound, grid[best], refined), on_bound), status
