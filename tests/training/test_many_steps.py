"""Training as on an accelerator: the data stay on the device, and one dispatch takes many steps."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny
from numpy.testing import assert_allclose

import calib_jax as cj
from calib_jax._core import backend
from calib_jax.training import _loop
from calib_jax.training._member import Group
from support import as_on_an_accelerator

pytestmark = pytest.mark.slow


def check_equal(found, expected, atol=1e-4):
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=atol), found, expected)


@pytest.fixture
def dispatches(monkeypatch):
    """The first epoch and the number of epochs of each."""
    calls, epochs = [], Group.epochs
    monkeypatch.setattr(Group, "epochs", lambda *arguments: calls.append(arguments[-2:]) or epochs(*arguments))
    return calls


def test_it_gives_the_cpus_weights_without_reading_the_images_back(dispatches, monkeypatch):
    recipe = dataclasses.replace(tiny.RECIPE, epochs=5, batch_size=20, keep_last_batch=True)
    monkeypatch.setattr(_loop, "_STEPS_A_DISPATCH", 8)
    with as_on_an_accelerator() as reads:
        found = tiny.train(jax.device_put(tiny.IMAGES), recipe)
    assert dispatches == [(0, 3), (3, 2)] and max(reads) < tiny.IMAGES[:2].size
    check_equal(found, tiny.train(recipe=recipe))


def test_a_cpu_takes_many_steps_of_quick_cnn_at_once_to_the_same_weights(dispatches, monkeypatch):
    model, recipe = cj.models.create("quick_cnn", 2, width=4), cj.training.quick_recipe(epochs=2, batch_size=20)
    images, labels = np.random.default_rng(0).random((40, 12, 12, 3), np.float32), np.arange(40) % 2
    train = functools.partial(cj.training.train_ensemble, jax.random.key(0), model, images, labels, recipe)
    found = train(progress=False)
    monkeypatch.setattr(backend, "_ROOM_IF_UNKNOWN", 0)
    check_equal(found, train(progress=False), atol=1e-3)
    assert dispatches == [(0, 2)]


@pytest.mark.release
def test_it_stops_for_checkpoints_and_resumes_on_a_mesh(dispatches, tmp_path, monkeypatch):
    monkeypatch.setattr(_loop, "_STEPS_A_DISPATCH", 6)
    options = {"checkpoint_dir": tmp_path, "checkpoint_seconds": 0, "mesh": cj.parallel.make_mesh(2)}
    with as_on_an_accelerator():
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(_loop._Run, "_with_clean_statistics", lambda *_: 1 / 0)
            tiny.train(**options)
        found = tiny.train(**options)
    assert dispatches == [(0, 2), (2, 2), (2, 2)]
    check_equal(found, tiny.train())


@pytest.mark.release
def test_data_that_do_not_fit_go_batch_by_batch(dispatches, monkeypatch):
    monkeypatch.setattr(backend, "_ROOM_IF_UNKNOWN", tiny.IMAGES.nbytes)
    with as_on_an_accelerator():
        found = tiny.train(strategy="loop")
    assert dispatches == []
    check_equal(found, tiny.train())


def test_a_step_may_widen_the_state_and_divergence_names_its_epoch():
    initial = jax.tree.map(lambda x: x[0].astype(jnp.bfloat16), tiny.train())
    recipe = dataclasses.replace(tiny.RECIPE, optimizer=nan_from_step_7, learning_rate=0.01)
    with as_on_an_accelerator(), pytest.raises(FloatingPointError, match="Member 0 diverged in epoch 3"):
        tiny.train(recipe=recipe, num_members=1, initial=initial)


def nan_from_step_7(_schedule):
    return optax.sgd(lambda step: jnp.where(step < 6, 0.01, jnp.nan))
