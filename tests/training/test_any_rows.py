"""Tables, tokens and soft labels; any state; the callback; snapshots and SWAG."""

import dataclasses
import re
import tempfile

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import calib_jax as cj
from calib_jax.training import Recipe
from calib_jax.training._checkpoints import Checkpoints
from support import import_nnx

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
TABLE = np.float32(RNG.normal(size=(40, 4)))
TEACHER = np.float32(RNG.normal(size=(4, 3)))
LABELS = (TABLE @ TEACHER).argmax(axis=1)
RECIPE = Recipe(epochs=4, batch_size=20, augment=None)


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.BatchNorm(not train, name="norm")(nn.Dense(3, name="dense")(x))


def train(model=None, rows=TABLE, labels=LABELS, recipe=RECIPE, **options):
    return cj.training.train_ensemble(KEY, model or Normalised(), rows, labels, recipe, **options)


def changed(**settings):
    return dataclasses.replace(RECIPE, **settings)


def member(tree, index):
    return jax.tree.map(lambda x: np.asarray(x)[index], tree)


def test_a_student_learns_its_teachers_probabilities_from_a_table():
    recipe = changed(epochs=150, batch_size=40, learning_rate=1.0, weight_decay=0.0)
    teacher = softmax(TABLE @ TEACHER, axis=1)
    model = nn.Sequential([nn.Dense(3)])
    student = train(model, pd.DataFrame(TABLE, dtype=float), teacher, recipe)
    assert_allclose(softmax(cj.parallel.ensemble_predictor(model, student)(TABLE)[0], axis=1), teacher, atol=0.01)


@pytest.mark.slow
def test_tokens_and_a_table_go_to_the_model_by_name():
    class Both(nn.Module):
        @nn.compact
        def __call__(self, ids, age, deterministic=True):
            assert ids.dtype == np.uint8
            return {"logits": nn.Dropout(0.1)(nn.Embed(3, 3)(ids), deterministic).sum(axis=1) + nn.Dense(3)(age)}

    rows = {"ids": np.uint8(np.tile(LABELS, (2, 1)).T), "age": TABLE[:, :1]}
    variables = train(Both(), rows, recipe=changed(epochs=20), mesh=cj.parallel.make_mesh())
    assert_array_equal(cj.parallel.ensemble_predictor(Both(), variables)(rows)[0].argmax(axis=1), LABELS)
    with pytest.raises(TypeError, match="leave mixup out"):
        train(Both(), rows, recipe=changed(mixup=0.2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": Recipe()}, r"Recipe\(augment=None\)"),
        ({"rows": {"x": TABLE, "y": TABLE[:5]}}, "unequal lengths"),
        ({"rows": pd.DataFrame(TABLE).assign(note="a")}, "must hold real numbers"),
        ({"rows": np.full((40, 4), 2**40)}, "integer 1099511627776.*Convert measurements to floats"),
        ({"labels": np.full((40, 2), 0.5)}, r"\[40, 3\] for the model's classes"),
        ({"labels": np.full((40, 3), 0.5)}, "row 0 sums to 1.5"),
        ({"labels": np.full((40, 3), -np.log(3))}, r"np\.exp"),
        ({"labels": LABELS + 1}, r"must lie in 0\.\.2"),
        ({"model": nn.Dense(1)}, "two classes or more"),
        ({"model": nn.Dense(3), "rows": TABLE[:, None]}, r"logits \[B, C\]"),
        ({"recipe": changed(swag_draws=2, swag_start=1.0)}, "Lower swag_start"),
    ],
)
def test_mistakes_are_named_before_any_training(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train(**options)


def test_a_bound_module_keeps_its_weights_and_a_table_may_mix_booleans_with_numbers():
    model, variables = nn.Dense(3, use_bias=False), {"params": {"kernel": TEACHER}}
    table = pd.DataFrame(TABLE[:, :3]).assign(flag=TABLE[:, 3] > 0)
    trained = train(model.bind(variables), table, recipe=changed(epochs=1, learning_rate=0.0))
    logits = cj.parallel.ensemble_predictor(model, trained)(table)
    assert_allclose(logits[0], table.to_numpy(float) @ TEACHER, atol=1e-5)


class Stateful(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(True, name="fixed")(x)
        x = nn.WeightNorm(nn.Dense(4))(
            nn.SpectralNorm(nn.Dense(4, name="dense"), name="spectral")(x, update_stats=train)
        )
        self.sow("losses", "size", x.mean())
        if train:
            steps, noise = (self.variable("mine", name, jnp.zeros, ()) for name in ("steps", "noise"))
            if not self.is_initializing():
                steps.value, noise.value = steps.value + 1, jax.random.normal(self.make_rng("noise"))
        return nn.Dense(3)(x)


@pytest.mark.slow
def test_any_collection_and_stream_of_linen_is_trained_and_kept():
    noise = []
    variables = train(Stateful(), num_members=2, on_epoch=lambda *call: noise.append(float(call[2]["mine"]["noise"])))
    assert_array_equal(variables["mine"]["steps"], [8, 8])
    assert len(set(noise)) == 8
    first = member(variables, 0)
    largest = np.linalg.norm(first["params"]["dense"]["kernel"], 2)
    assert first["batch_stats"]["spectral"]["dense/kernel/sigma"] == pytest.approx(largest, rel=0.1)
    assert_array_equal(first["batch_stats"]["fixed"]["var"], 1)
    assert np.isfinite(cj.parallel.ensemble_predictor(Stateful(), variables)(TABLE)).all()


@pytest.mark.slow
def test_any_state_and_stream_of_nnx_is_trained_and_kept():
    nnx = import_nnx()

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.spectral = nnx.SpectralNorm(nnx.Linear(4, 3, rngs=rngs), update_stats=True, rngs=rngs)
            self.norm, self.dropout = nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.1)
            self.steps = nnx.Variable(jnp.zeros((), int))

        def __call__(self, x, *, rngs=None):
            self.steps[...] += 1
            return self.dropout(self.norm(self.spectral(x)), rngs=rngs)

    members = train(Net, recipe=changed(epochs=20))
    assert np.mean(cj.parallel.ensemble_predictor(members)(TABLE)[0].argmax(axis=1) == LABELS) > 0.8
    assert_array_equal(members.steps[...], [40])
    assert np.linalg.norm(members.spectral.batch_stats["kernel", "u"][...]) == pytest.approx(1, abs=1e-4)


@pytest.fixture(scope="module")
def watched():
    calls = []
    return train(num_members=2, on_epoch=lambda *call: calls.append(call)), calls


def test_the_callback_sees_each_epoch_and_changes_nothing(watched):
    result, calls = watched
    assert [call[:2] for call in calls] == [(index, epoch) for index in range(2) for epoch in range(4)]
    jax.tree.map(assert_array_equal, calls[-1][2], member(result, 1))
    jax.tree.map(assert_array_equal, train(num_members=2), result)


@pytest.mark.slow
@pytest.mark.parametrize("has_folder", [True, False])
def test_an_exception_in_the_callback_loses_no_epoch(watched, has_folder, tmp_path, monkeypatch):
    def tracker(index, epoch, _):
        if (index, epoch) == (1, 1):
            raise ConnectionError

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(ConnectionError) as caught:
        train(num_members=2, on_epoch=tracker, checkpoint_dir=tmp_path if has_folder else None)
    folder, calls = re.search(r"checkpoint_dir='(.*)'", caught.value.__notes__[0])[1], []
    resumed = train(num_members=2, on_epoch=lambda *call: calls.append(call[:2]), checkpoint_dir=folder)
    assert calls == [(1, 2), (1, 3)]
    jax.tree.map(assert_array_equal, resumed, watched[0])


@pytest.mark.parametrize(("options", "epochs"), [({}, [4]), ({"checkpoint_seconds": 0}, [1, 2, 3, 4])])
def test_checkpoints_follow_the_clock(options, epochs, tmp_path, monkeypatch):
    saved = []
    monkeypatch.setattr(Checkpoints, "save", lambda self, index, epoch, state: saved.append(epoch))
    monkeypatch.setattr(Checkpoints, "epochs_done", lambda *_: 0)
    train(checkpoint_dir=tmp_path, **options)
    assert saved == epochs
    with pytest.raises(ValueError, match="another data set"):
        train(rows=np.where(np.arange(40)[:, None] == 7, 0, TABLE), checkpoint_dir=tmp_path)


def check_statistics(members):
    for index in range(len(members["params"]["dense"]["bias"])):
        own = member(members, index)
        outputs = TABLE @ own["params"]["dense"]["kernel"] + own["params"]["dense"]["bias"]
        assert_allclose(own["batch_stats"]["norm"]["mean"], outputs.mean(axis=0), atol=1e-3)
        assert_allclose(own["batch_stats"]["norm"]["var"], outputs.var(axis=0), rtol=0.2)


@pytest.mark.slow
def test_statistics_are_those_of_the_unmixed_rows(watched):
    mixed = train(recipe=changed(mixup=1.0))
    assert not np.allclose(mixed["params"]["dense"]["kernel"][0], watched[0]["params"]["dense"]["kernel"][0], atol=1e-3)
    check_statistics(mixed)


@pytest.mark.slow
def test_a_closure_is_known_by_what_it_reads(tmp_path):
    factor = 1.0
    recipe = changed(augment=lambda _, row: factor * row)

    def kernel(**options):
        return train(nn.Dense(3), recipe=recipe, **options)["params"]["kernel"]

    first = kernel(checkpoint_dir=tmp_path)
    assert_array_equal(kernel(checkpoint_dir=tmp_path), first)
    factor = 0.0
    assert not np.allclose(kernel(), first)
    with pytest.raises(ValueError, match=r"another recipe\.augment"):
        kernel(checkpoint_dir=tmp_path)


@pytest.mark.slow
def test_snapshots_are_the_ends_of_cycles_and_survive_a_stop(tmp_path):
    recipe = changed(snapshots=2)
    with pytest.raises(ZeroDivisionError):
        train(recipe=recipe, checkpoint_dir=tmp_path, on_epoch=lambda _, epoch, __: 1 / (2 - epoch))
    snapshots, one_cycle = train(recipe=recipe, num_members=2, checkpoint_dir=tmp_path), train(recipe=changed(epochs=2))
    jax.tree.map(lambda a, b: assert_allclose(a[:1], b, atol=1e-6), snapshots["params"], one_cycle["params"])
    assert len(np.unique(snapshots["params"]["dense"]["kernel"], axis=0)) == 4
    check_statistics(snapshots)


@pytest.mark.slow
def test_swag_draws_follow_the_iterates_and_have_their_own_statistics():
    rates, iterates = [], []

    def sgd(schedule):
        rates.append(schedule)
        return optax.sgd(schedule)

    recipe = changed(batch_size=40, epochs=8, optimizer=sgd, learning_rate=1.0, swag_draws=40, swag_start=0.5)
    draws = train(recipe=recipe, on_epoch=lambda *call: iterates.append(call[2]["params"]["dense"]["kernel"]))
    assert_allclose([rates[0](step) for step in (2, 4, 7)], [1, 2 / 3, 2 / 3], rtol=1e-6)
    kernels, collected = np.asarray(draws["params"]["dense"]["kernel"]), np.array(iterates[4:])
    assert len(kernels) == 40 and (abs(kernels.mean(axis=0) - collected.mean(axis=0)) < collected.std(axis=0) / 2).all()
    assert_allclose(kernels.std(axis=0), collected.std(axis=0), rtol=0.5)
    check_statistics(draws)


@pytest.mark.release
def test_swag_draws_of_several_members_are_stored(tmp_path):
    recipe = changed(swag_draws=3)
    first, again = (train(recipe=recipe, num_members=2, strategy="vmap", checkpoint_dir=tmp_path) for _ in range(2))
    jax.tree.map(assert_array_equal, first, again)
    check_statistics(again)
