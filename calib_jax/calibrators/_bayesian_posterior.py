"""The posterior and the evidence of one member, by Laplace's method with a quadrature over its overall level.

A point is a vector of parameters in the units that make their prior N(0, I). The parameters of the curve come first,
starting with its level, and the class terms follow.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.backend import map_items
from calib_jax._core.sharding import iterate, varying_like
from calib_jax._core.solvers.descent import differentiable_minimum
from calib_jax._core.types import Array
from calib_jax.calibrators import _bayesian_model as model
from calib_jax.calibrators._bayesian_model import ARRAYS_A_PASS, NUM_SLOPES, Coefficients, Rows, product

NODES = np.linspace(-3, 3, 7)  # in posterior standard deviations of the level
MODE = len(NODES) // 2  # the node at 0
_MAX_STEPS = 60
_LONGEST_STEP = 2.0  # in a log-slope
_FURTHEST_START = 3  # in prior standard deviations of the level
_LOG_SLOPE_RANGE = (-20, 12)


class Problem(NamedTuple):
    """A member's prior and its rows."""

    mean: Array  # of every log-slope
    slope_spreads: Array  # [NUM_SLOPES, P]: log-slopes = mean + slope_spreads @ the first P parameters
    class_spreads: Array  # [C, D]: class terms = class_spreads * the other parameters
    rows: Rows
    deepest: Array


class Posterior(NamedTuple):
    nodes: Coefficients  # with a leading axis over NODES
    log_evidence: Array  # [nodes]: each node's part of the evidence, up to a factor that all members share
    converged: Array


class _Quadratic(NamedTuple):
    """What the negative log-posterior near a point says, when it is taken to be a quadratic."""

    loss: Array
    newton_step: Array
    gain: Array  # that the step promises
    along_level: Array  # how the mode moves with one posterior standard deviation of the level
    log_volume: Array  # -log det(curvature) / 2, which is how much of the prior the labels leave open


class _Search(NamedTuple):
    point: Array  # the best so far
    quadratic: _Quadratic  # at that point
    length: Array  # the share of its Newton step to try next
    steps: Array


def posterior(problem: Problem, log_level: Array) -> Posterior:
    """The nodes that stand for the posterior. The search for its mode starts with all slopes at `exp(log_level)`."""
    search = _fisher_scoring(*jax.lax.stop_gradient((problem, log_level)))
    mode = differentiable_minimum(_loss, search.point, problem, jnp.array(True))
    quadratic = _known_quadratic(mode, problem, search.quadratic)
    points = mode[None] + jnp.asarray(NODES, mode.dtype)[:, None] * quadratic.along_level[None]
    # With few mistakes the posterior is far from Gaussian in the level, so the nodes get their exact weights.
    losses = map_items(lambda point: _loss(point, problem), points, entries=ARRAYS_A_PASS * problem.rows.surprise.size)
    return Posterior(
        nodes=jax.vmap(lambda point: _coefficients(point, problem))(points),
        log_evidence=quadratic.log_volume - losses,
        converged=search.steps < _MAX_STEPS,
    )


def _log_slope_changes(point: Array, problem: Problem) -> Array:
    of_curve = point[: problem.slope_spreads.shape[1]]
    return jnp.sum(problem.slope_spreads * of_curve[None], axis=1)


def _coefficients(point: Array, problem: Problem) -> Coefficients:
    log_slopes = problem.mean + _log_slope_changes(point, problem)
    of_classes = point[problem.slope_spreads.shape[1] :].reshape(problem.class_spreads.shape)
    return Coefficients(jnp.exp(log_slopes.clip(*_LOG_SLOPE_RANGE)), problem.class_spreads * of_classes)


def _prior_loss(point: Array) -> Array:
    return jnp.sum(point**2) / 2


def _loss(point: Array, problem: Problem) -> Array:
    """The negative log-posterior, up to a constant."""
    return model.loss(_coefficients(point, problem), problem.rows, problem.deepest) + _prior_loss(point)


def _quadratic(point: Array, problem: Problem) -> _Quadratic:
    coefficients = _coefficients(point, problem)
    likelihood = model.expansion(coefficients, problem.rows, problem.deepest)
    slope_jacobian = coefficients.slopes[:, None] * problem.slope_spreads

    def in_parameters(by_coefficient: Array) -> Array:
        """The chain rule, on the first axis of a matrix of derivatives."""
        of_curve = product("jp,jk->pk", slope_jacobian, by_coefficient[:NUM_SLOPES])
        of_classes = problem.class_spreads.reshape(-1, 1) * by_coefficient[NUM_SLOPES:]
        return jnp.concatenate([of_curve, of_classes])

    gradient = in_parameters(likelihood.gradient[:, None])[:, 0] + point
    fisher = in_parameters(in_parameters(likelihood.fisher).T)
    # The ridge covers the rounding of a Fisher matrix that millions of rows make singular.
    ridge = 64 * jnp.finfo(point.dtype).eps * jnp.diag(fisher)
    curvature = fisher + jnp.diag(1 + ridge)

    cholesky, lower = jax.scipy.linalg.cho_factor(curvature, lower=True)
    is_level = jnp.arange(len(point)) == 0
    targets = jnp.stack([-gradient, is_level], axis=1)
    newton_step, covariance_with_level = jax.scipy.linalg.cho_solve((cholesky, lower), targets).T
    level_variance = covariance_with_level[0]
    return _Quadratic(
        loss=likelihood.loss + _prior_loss(point),
        newton_step=newton_step,
        gain=-jnp.sum(newton_step * gradient) / 2,
        along_level=covariance_with_level * jax.lax.rsqrt(level_variance),
        log_volume=-jnp.log(jnp.diag(cholesky)).sum(),
    )


@jax.custom_jvp
def _known_quadratic(point: Array, problem: Problem, quadratic: _Quadratic) -> _Quadratic:
    """`_quadratic(point, problem)`, which the search has found already. Only a derivative compiles it again."""
    return quadratic


@_known_quadratic.defjvp
def _derivative_of_quadratic(primals: tuple, tangents: tuple) -> tuple[_Quadratic, _Quadratic]:
    return jax.jvp(_quadratic, primals[:2], tangents[:2])


def _fisher_scoring(problem: Problem, log_level: Array) -> _Search:
    """Newton's method with the Fisher information for the Hessian. A step that gains too little is halved."""
    precision = jnp.finfo(problem.mean.dtype).eps

    def step(search: _Search) -> _Search:
        point = search.point + search.length * search.quadratic.newton_step
        quadratic = _quadratic(point, problem)
        # A step must keep a part of its promise, or scoring can swing from side to side without end.
        required_gain = search.length * search.quadratic.gain / 4
        is_better = quadratic.loss <= search.quadratic.loss * (1 + 16 * precision) - required_gain
        largest_move = jnp.abs(_log_slope_changes(quadratic.newton_step, problem)).max()
        accepted = _Search(point, quadratic, jnp.minimum(_LONGEST_STEP / largest_move, 1), search.steps + 1)
        halved = search._replace(length=search.length / 2, steps=search.steps + 1)
        return jax.tree.map(lambda new, old: jnp.where(is_better, new, old), accepted, halved)

    def is_done(search: _Search) -> Array:
        negligible_gain = precision**0.6 + 4 * precision * search.quadratic.loss
        has_converged = (search.steps > 0) & (search.quadratic.gain <= negligible_gain)
        return has_converged | (search.steps >= _MAX_STEPS)

    return iterate(step, varying_like(_start(problem, log_level), problem), until=is_done)


def _start(problem: Problem, log_level: Array) -> _Search:
    """Its step has length 0 and its loss is infinite, so the loop itself works out the first quadratic.

    Working that out here would compile `_quadratic` twice.
    """
    zero = jnp.zeros_like(problem.mean)
    zeros = jnp.zeros(problem.slope_spreads.shape[1] + problem.class_spreads.size, zero.dtype)
    level = (log_level - problem.mean) / problem.slope_spreads[0, 0]
    point = zeros.at[0].set(level.clip(-_FURTHEST_START, _FURTHEST_START))
    unknown = _Quadratic(loss=zero + jnp.inf, newton_step=zeros, gain=zero, along_level=zeros, log_volume=zero)
    return _Search(point, unknown, length=zero, steps=jnp.array(0))
