"""SWAG: a Gaussian over the parameters, from the iterates of any optimiser."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from calib_jax._core.checks import as_float, check_count, is_concrete
from calib_jax._core.guard import spoilt_unless
from calib_jax._core.types import Array


class SwagState(NamedTuple):
    step: Array  # updates so far
    count: Array  # type: ignore[assignment]  # iterates collected
    mean: Any  # like the parameters, in float32 at least
    variance: Any  # the same
    deviations: Any  # [rank, ...] in the parameters' dtype, a ring in which the newest replaces the oldest


def swag(*, start: int, every: int = 1, rank: int = 20) -> optax.GradientTransformation:
    """Record the parameters' path for `sample_swag`. Put it last in an `optax.chain`: it changes no update.

    An iterate is the parameters after a step's update. Those of steps `start`, `start + every` and so on are
    collected, with steps counted from 0. Keep the learning rate constant from `start` on, or the iterates hardly vary.

    Args:
        start: the first step to collect, once the loss has levelled off.
        every: steps between two iterates, commonly an epoch's.
        rank: how many of the last deviations from the running mean to keep. With 0, the covariance is diagonal.

    Returns:
        An optax transformation, whose `update` needs `params`. Its state takes `rank + 2` times their memory.

    Examples:
        >>> import optax
        >>> optimizer = optax.chain(optax.sgd(0.05), cj.posterior.swag(start=2, every=1, rank=3))
        >>> params = {"w": jnp.ones(4)}
        >>> state = optimizer.init(params)
        >>> for _ in range(6):
        ...     updates, state = optimizer.update(params, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> cj.posterior.sample_swag(jax.random.key(0), state, 10)["w"].shape
        (10, 4)

    References:
        Maddox, Garipov, Izmailov, Vetrov and Wilson, A simple baseline for Bayesian uncertainty in deep learning, 2019.
    """
    check_count("start", start, least=0)
    check_count("every", every)
    check_count("rank", rank, least=0)
    if rank == 1:
        raise ValueError("rank must be at least 2, since one deviation gives no covariance, or 0 for a diagonal one.")

    def init(params: Any) -> SwagState:
        mean, variance = (jax.tree.map(lambda x: jnp.zeros_like(as_float(x)), params) for _ in range(2))
        deviations = jax.tree.map(lambda x: jnp.repeat(jnp.zeros_like(x)[None], rank, axis=0), params)
        return SwagState(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32), mean, variance, deviations)

    def update(updates: Any, state: SwagState, params: Any = None) -> tuple[Any, SwagState]:
        if params is None:
            raise ValueError("SWAG records the parameters, so pass them: optimizer.update(gradients, state, params).")
        is_due = (state.step >= start) & ((state.step - start) % every == 0)
        state = jax.lax.cond(is_due, _collect, _skip, state, optax.apply_updates(params, updates))
        return updates, state._replace(step=optax.safe_increment(state.step))

    return optax.GradientTransformation(init, update)


def _skip(state: SwagState, _iterate: Any) -> SwagState:
    return state


def _collect(state: SwagState, iterate: Any) -> SwagState:
    """Welford's update: the mean square less the squared mean would cancel in float32."""
    count = state.count + 1

    def pushed(ring: Array, x: Array, mean: Array) -> Array:
        return ring.at[state.count % len(ring)].set((x - mean).astype(ring.dtype)) if len(ring) else ring

    mean = jax.tree.map(lambda old, x: old + (x - old) / count, state.mean, iterate)
    variance = jax.tree.map(
        lambda v, old, x: state.count / count * v + (state.count / count * (x - old)) * ((x - old) / count),
        *(state.variance, state.mean, iterate),
    )
    return SwagState(state.step, count, mean, variance, jax.tree.map(pushed, state.deviations, iterate, mean))


def sample_swag(key: Array, opt_state: Any, num_samples: int) -> Any:
    """Draw parameters from the Gaussian that `swag` has recorded.

    A draw is mean + sqrt(variance / 2) z + D' u / sqrt(2 (R - 1)), for the R deviations D that were kept and standard
    normal z and u. Draw k depends on `fold_in(key, k)` alone. If the network has BatchNorm, recompute its statistics
    for each draw, as `training.train_ensemble` does.

    Args:
        key: a JAX random key.
        opt_state: the state of an optimiser that holds one `swag`, such as an `nnx.Optimizer`'s `opt_state`.
        num_samples: K.

    Returns:
        The parameters' pytree, with a leading axis K on every array.

    Raises:
        ValueError: if fewer than two iterates have been collected. Under `jit`, the draws are then NaN.
    """
    check_count("num_samples", num_samples)
    state = _state_within(opt_state)
    step, count = jax.tree.leaves((state.step, state.count))  # NNX wraps each in a variable
    if count.ndim:
        raise ValueError(f"opt_state holds a batch of {count.shape} runs. Draw from each with jax.vmap.")
    if is_concrete(count) and int(count) < 2:
        raise ValueError(
            f"SWAG has collected {int(count)} of the 2 or more iterates that a draw needs, in {int(step):,} steps. "
            "Train for longer, or give swag a smaller start or every."
        )
    means, structure = jax.tree.flatten(state.mean)
    moments = means, jax.tree.leaves(state.variance), jax.tree.leaves(state.deviations)
    return jax.tree.unflatten(structure, _draws(key, jnp.arange(num_samples), count, *moments))


def _state_within(opt_state: Any) -> SwagState:
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, SwagState))
    found = [node for node in nodes if isinstance(node, SwagState)]
    if len(found) != 1:
        raise ValueError(
            f"opt_state must hold the state of one posterior.swag, got {len(found)}. Pass the state of an optimiser "
            "such as optax.chain(optax.sgd(0.05), cj.posterior.swag(start=1000))."
        )
    return found[0]


@jax.jit
def _draws(key: Array, numbers: Array, count: Array, means: list, variances: list, rings: list) -> list[Array]:
    rank = len(rings[0])
    diagonal_share = 0.5 if rank else 1.0

    def draw(number: Array) -> list[Array]:
        shared_key, *keys = jax.random.split(jax.random.fold_in(key, number), 1 + len(means))
        # All arrays share this mixture of the deviations. The slots that are not yet filled hold zeros.
        mixture = jax.random.normal(shared_key, (rank,)) / jnp.sqrt(2 * (jnp.minimum(count, rank) - 1).clip(1))
        return [
            (
                mean
                + jnp.sqrt(diagonal_share * variance) * jax.random.normal(own_key, mean.shape, mean.dtype)
                + jnp.tensordot(mixture, ring, 1, precision="highest")
            ).astype(ring.dtype)
            for own_key, mean, variance, ring in zip(keys, means, variances, rings, strict=True)
        ]

    return spoilt_unless(count >= 2, jax.vmap(draw)(numbers))
