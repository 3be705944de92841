"""The posterior and the evidence of one small calibrator, by Laplace's method with a quadrature over its scale."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.loops import iterate
from calib_jax._core.sharding import varying_like
from calib_jax._core.solvers.implicit import differentiable_minimum
from calib_jax._core.types import Array
from calib_jax.calibrators import _bayesian_model as model
from calib_jax.calibrators._bayesian_model import NUM_SLOPES, Coefficients, Rows, product

NODES = np.linspace(-3, 3, 7)  # in posterior standard deviations of the overall scale
_MAX_STEPS = 60
_LONGEST_STEP = 2.0  # in a log-slope


class Problem(NamedTuple):
    """Parameters are whitened to the prior N(0, I). The first of them is the overall scale."""

    mean: Array  # of every log-slope
    slope_spreads: Array  # [NUM_SLOPES, P]: log-slopes = mean + slope_spreads @ the first P parameters
    class_spreads: Array  # [C, D]
    rows: Rows
    deepest: Array


class Posterior(NamedTuple):
    nodes: Coefficients  # with a leading axis over NODES; the middle one is the mode
    log_evidence: Array  # each node's share of it
    converged: Array


class _Local(NamedTuple):
    """The negative log-posterior near a point."""

    loss: Array
    newton_step: Array
    gain: Array  # that the step promises
    along_scale: Array  # how the mode moves with one standard deviation of the scale
    log_volume: Array


class _Search(NamedTuple):
    point: Array
    local: _Local
    length: Array
    steps: Array


def posterior(problem: Problem, log_scale: Array) -> Posterior:
    """The search for the mode starts at the overall `log_scale`."""
    last = _fisher_scoring(*jax.lax.stop_gradient((problem, log_scale)))
    converged = last.steps < _MAX_STEPS
    mode = differentiable_minimum(_loss, last.point, problem, jnp.array(True))
    local = _known_local(mode, problem, last.local)
    points = mode[None] + jnp.asarray(NODES, mode.dtype)[:, None] * local.along_scale[None]
    # With few mistakes the posterior is far from Gaussian in the scale, so the nodes get their exact weights.
    losses = jax.lax.map(lambda point: _loss(point, problem), points)
    nodes = jax.vmap(_coefficients, (0, None))(points, problem)
    return Posterior(nodes, local.log_volume - losses, converged)


def _coefficients(point: Array, problem: Problem) -> Coefficients:
    shape, classes = jnp.split(point, [problem.slope_spreads.shape[1]])
    log_slopes = problem.mean + jnp.sum(problem.slope_spreads * shape[None], axis=1)
    return Coefficients(
        jnp.exp(log_slopes.clip(-20, 12)), problem.class_spreads * classes.reshape(problem.class_spreads.shape)
    )


def _loss(point: Array, problem: Problem) -> Array:
    return model.loss(_coefficients(point, problem), problem.rows, problem.deepest) + jnp.sum(point**2) / 2


def _local(point: Array, problem: Problem) -> _Local:
    coefficients = _coefficients(point, problem)
    loss, gradient, fisher = model.expansion(coefficients, problem.rows, problem.deepest)
    slope_jacobian, spreads = coefficients.slopes[:, None] * problem.slope_spreads, problem.class_spreads.reshape(-1, 1)

    def whitened(x: Array) -> Array:
        return jnp.concatenate([product("jp,jk->pk", slope_jacobian, x[:NUM_SLOPES]), spreads * x[NUM_SLOPES:]])

    gradient, fisher = whitened(gradient[:, None])[:, 0] + point, whitened(whitened(fisher).T)
    # The ridge covers the rounding of a Fisher matrix that millions of rows make singular.
    ridge = 64 * jnp.finfo(point.dtype).eps * jnp.diag(fisher)
    factor = jax.scipy.linalg.cho_factor(fisher + jnp.diag(1 + ridge), lower=True)
    step, covariance = jax.scipy.linalg.cho_solve(factor, jnp.stack([-gradient, jnp.arange(len(point)) == 0], 1)).T
    return _Local(
        loss=loss + jnp.sum(point**2) / 2,
        newton_step=step,
        gain=-jnp.sum(step * gradient) / 2,
        along_scale=covariance * jax.lax.rsqrt(covariance[0]),
        log_volume=-jnp.log(jnp.diag(factor[0])).sum(),
    )


@jax.custom_jvp
def _known_local(point: Array, problem: Problem, local: _Local) -> _Local:
    """`_local(point, problem)`, which the search has found already. Only a derivative compiles it again."""
    return local


_known_local.defjvp(lambda primals, tangents: jax.jvp(_local, primals[:2], tangents[:2]))


def _fisher_scoring(problem: Problem, log_scale: Array) -> _Search:
    precision = jnp.finfo(problem.mean.dtype).eps
    shape_size = problem.slope_spreads.shape[1]

    def step(state: _Search) -> _Search:
        point = state.point + state.length * state.local.newton_step
        local = _local(point, problem)
        move = jnp.abs(jnp.sum(problem.slope_spreads * local.newton_step[None, :shape_size], axis=1)).max()
        accepted = _Search(point, local, jnp.minimum(_LONGEST_STEP / move, 1), state.steps + 1)
        halved = state._replace(length=state.length / 2, steps=state.steps + 1)
        # A step must keep a part of its promise, or scoring can swing from side to side without end.
        promised = state.length * state.local.gain / 4
        lower = local.loss <= state.local.loss * (1 + 16 * precision) - promised
        return jax.tree.map(lambda new, old: jnp.where(lower, new, old), accepted, halved)

    def is_done(state: _Search) -> Array:
        enough = precision**0.6 + 4 * precision * state.local.loss
        return (state.steps >= _MAX_STEPS) | ((state.steps > 0) & (state.local.gain <= enough))

    zeros, zero = jnp.zeros(shape_size + problem.class_spreads.size, problem.mean.dtype), jnp.zeros_like(problem.mean)
    start = zeros.at[0].set(((log_scale - problem.mean) / problem.slope_spreads[0, 0]).clip(-3, 3))
    first = _Search(start, _Local(zero + jnp.inf, zeros, zero, zeros, zero), zero, jnp.array(0))
    return iterate(step, varying_like(first, problem), until=is_done)
