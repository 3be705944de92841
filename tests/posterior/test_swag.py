import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from calib_jax.posterior import sample_swag, swag
from support import import_nnx, in_tiers

KEY = jax.random.key(0)
MOVES = np.float32(np.random.default_rng(0).normal(size=(20, 3)) @ [[1, 1, 0], [0, 1, 1], [0, 0, 1]])


def split(vector):
    return {"a": vector[..., :2], "b": vector[..., 2]}


def joined(tree):
    return np.concatenate([tree["a"], tree["b"][..., None]], axis=-1).astype(float)


def walked(first, moves, **options):
    """The optimiser's last state, and the parameters after each step."""
    optimizer = optax.chain(optax.sgd(1.0), swag(**options))

    def step(carry, move):
        updates, state = optimizer.update(split(-move), carry[1], carry[0])
        return (params := optax.apply_updates(carry[0], updates), state), params

    (_, state), path = jax.lax.scan(step, (split(first), optimizer.init(split(first))), moves)
    return state, path


@pytest.mark.parametrize("rank", in_tiers([0, 4, 10], quick=[4]))  # 6 iterates overflow a ring of 4
def test_draws_have_the_papers_mean_and_covariance(rank):
    state, path = walked(jnp.zeros(3), MOVES, start=3, every=3, rank=rank)
    assert_allclose(joined(path), MOVES.cumsum(axis=0), atol=1e-5)
    iterates = joined(path)[3::3]
    deviations = (iterates - iterates.cumsum(axis=0) / np.arange(1, 7)[:, None])[-rank:]
    expected = np.diag(iterates.var(axis=0))
    if rank:
        expected = (expected + deviations.T @ deviations / (len(deviations) - 1)) / 2
    draws = joined(sample_swag(KEY, state, 100_000))
    assert_allclose(draws.mean(axis=0), iterates.mean(axis=0), atol=0.02 * np.sqrt(expected.max()))
    assert_allclose(np.cov(draws.T), expected, atol=0.015 * expected.max())


def test_a_small_variance_survives_a_large_mean():
    state, path = walked(jnp.full(3, 100.0), MOVES / 100, start=3, every=3, rank=4)
    assert_allclose(joined(state[1].variance), joined(path)[3::3].var(axis=0), rtol=2e-3)


def test_a_draw_before_swag_has_begun_is_refused_or_nan():
    state, _ = walked(jnp.zeros(3), MOVES, start=19, rank=4)
    with pytest.raises(ValueError, match=r"collected 1 of the 2 or more iterates .* in 20 steps"):
        sample_swag(KEY, state, 2)
    assert np.isnan(joined(jax.jit(sample_swag, static_argnums=2)(KEY, state, 2))).all()
    with pytest.raises(ValueError, match=r"one posterior\.swag, got 0"):
        sample_swag(KEY, optax.adam(0.1).init(jnp.zeros(3)), 2)
    with pytest.raises(ValueError, match="pass them"):
        swag(start=0).update(split(jnp.zeros(3)), state[1])


@pytest.mark.slow
def test_runs_under_vmap_draw_as_they_do_alone():
    def run(moves):
        return walked(jnp.zeros(3), moves, start=3, every=3, rank=4)[0]

    states = jax.vmap(run)(np.stack([2 * MOVES, MOVES]))
    draws = jax.vmap(lambda state: sample_swag(KEY, state, 2))(states)
    assert_allclose(joined(draws)[1], joined(sample_swag(KEY, run(MOVES), 100_000))[:2], atol=1e-5)
    with pytest.raises(ValueError, match=r"jax\.vmap"):
        sample_swag(KEY, states, 2)


@pytest.mark.slow
def test_an_nnx_optimizers_draws_merge_into_its_model():
    nnx = import_nnx()
    model = nnx.Linear(2, 3, param_dtype=jnp.bfloat16, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.chain(optax.sgd(0.25), swag(start=0, rank=2)), wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer: optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model))))
    for _ in range(3):
        step(model, optimizer)
    draws = sample_swag(KEY, optimizer.opt_state, 2000)
    logits = jax.vmap(lambda params: nnx.merge(nnx.graphdef(model), params)(jnp.ones(2, jnp.bfloat16)))(draws)
    assert logits.dtype == jnp.bfloat16 and np.float32(logits).mean() == pytest.approx(0.5, abs=0.05)
