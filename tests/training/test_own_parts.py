"""Optimisers and losses of the user's."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax

import calib_jax as cj
from calib_jax.training import Recipe
from calib_jax.training._entry import mixup_loss
from calib_jax.training._loop import _start
from calib_jax.training._member import Member
from calib_jax.training._networks import Linen
from calib_jax.training._recipe import batch_loss
from support import synthetic

PLAIN = Recipe(epochs=2, batch_size=45, augment=None)
FLOATS = tiny.IMAGES / np.float32(255)


def train(model, recipe=tiny.RECIPE, **options):
    return cj.training.train_ensemble(jax.random.key(0), model, tiny.IMAGES, tiny.LABELS, recipe, **options)


@pytest.mark.slow
def test_an_optimiser_and_a_loss_equal_a_loop_written_by_hand():
    only_head = {"conv": False, "norm": False, "head": True}
    optimizer = optax.chain(optax.noisy_sgd(0.1, key=1), optax.add_decayed_weights(-0.1, only_head))

    def brier(logits, targets):
        return jnp.sum((jax.nn.softmax(logits) - targets) ** 2, axis=-1)

    def loss(params):
        logits, _ = tiny.Net().apply(initial | {"params": params}, FLOATS, train=True, mutable=True)
        return brier(logits, jnp.eye(3)[tiny.LABELS]).mean()

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    shapes, rng = jax.eval_shape(tiny.Net().init, jax.random.key(0), FLOATS), np.random.default_rng(0)
    initial = jax.tree.map(lambda x: rng.random(x.shape, np.float32), shapes)
    expected, _ = step(*step(initial["params"], optimizer.init(initial["params"])))
    found = train(tiny.Net(), dataclasses.replace(PLAIN, optimizer=optimizer, loss=brier), initial=initial)
    jax.tree.map(lambda a, b: assert_allclose(a[0], b, atol=1e-5), found["params"], expected)


@pytest.mark.parametrize(
    "optimizer", [optax.lion, optax.lbfgs(), optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau())]
)
@pytest.mark.slow
def test_optimisers_that_take_a_schedule_or_need_the_loss_trace(optimizer):
    member = Member(Linen(tiny.Net()), Recipe(optimizer=optimizer, learning_rate=0.1), mixup_loss, steps=10)
    state = jax.eval_shape(member.start, jax.random.key(0), FLOATS, None)
    after, _ = jax.eval_shape(member.step, state, FLOATS, tiny.LABELS, 0)
    assert jax.tree.map(np.shape, after) == jax.tree.map(np.shape, state)


@pytest.mark.parametrize(("smoothing", "gamma"), [(0.1, 0.0), (0.0, 2.0), (0.2, 0.5)])
def test_smoothed_and_focal_losses(smoothing, gamma):
    logits, labels = synthetic()
    logits[0, labels[0]] = 200
    log_probs, targets = log_softmax(np.float64(logits), axis=1), np.eye(4, dtype=np.float32)[labels]
    expected = -np.sum(((1 - smoothing) * targets + smoothing / 4) * (1 - np.exp(log_probs)) ** gamma * log_probs) / 120
    recipe = Recipe(label_smoothing=smoothing, focal_gamma=gamma)
    value, gradient = jax.jit(jax.value_and_grad(batch_loss, 1), static_argnums=0)(recipe, logits, targets)
    assert value == pytest.approx(expected, rel=1e-5) and np.isfinite(gradient).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": optax.adam(0.1), "learning_rate": 0.3},
        {"optimizer": optax.adam, "weight_decay": 0.1, "learning_rate": 0.1},
        {"loss": optax.squared_error, "focal_gamma": 2.0},
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(settings):
    with pytest.raises(ValueError, match=list(settings)[1]):
        Recipe(**settings)


def test_no_default_leaks_into_a_baseline():
    assert Recipe(focal_gamma=2.0).mixup == 0 and Recipe().learning_rate == 0.1
    for build in (Recipe, functools.partial(dataclasses.replace, Recipe())):
        with pytest.raises(ValueError, match="needs its rate"):
            build(optimizer=optax.adam)
        build(optimizer=optax.adam, learning_rate=0.1), build(optimizer=optax.adam(1e-3))


@pytest.mark.slow
def test_the_last_batch_is_kept_on_request():
    sizes = []

    def loss(logits, targets):
        jax.debug.callback(sizes.append, len(logits))
        return optax.softmax_cross_entropy(logits, targets)

    recipe = dataclasses.replace(PLAIN, batch_size=40, keep_last_batch=True, loss=loss)
    cj.training.train_ensemble(jax.random.key(0), nn.Dense(3), FLOATS[:, 0, 0], tiny.LABELS, recipe)
    assert sizes == [40, 5, 40, 5]


@pytest.mark.slow
def test_init_scale_reaches_convolutions_alone():
    def first_weights(scale):
        member = Member(Linen(tiny.Net()), Recipe(init_scale=scale), mixup_loss, steps=1)
        return _start(member, jax.random.key(0), FLOATS[:1], None)["variables"]["params"]

    plain, halved = first_weights(1.0), first_weights(0.5)
    assert_array_equal(halved["conv"]["kernel"], plain["conv"]["kernel"] / 2)
    assert_array_equal(halved["head"]["kernel"], plain["head"]["kernel"])
