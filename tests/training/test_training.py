import dataclasses
import shutil
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import calib_jax as cj
from calib_jax.augment import _views
from calib_jax.training._entry import mixup_loss
from calib_jax.training._member import Member
from calib_jax.training._networks import Linen
from calib_jax.training._recipe import one_cycle
from support import ROOT, python, with_a_new_field


@pytest.fixture(scope="module")
def trained():
    return tiny.train()


@pytest.mark.slow
def test_members_learn_and_differ(trained):
    logits = tiny.logits(trained)[0]
    assert cj.metrics.accuracy(cj.ensembles.mean_pool(logits), tiny.LABELS) == 1
    assert not np.allclose(logits[0], logits[1], atol=0.01)


@pytest.mark.slow
def test_vmap_equals_loop(trained):
    assert_allclose(tiny.logits(tiny.train(strategy="vmap", members_at_once=2)), tiny.logits(trained), atol=1e-4)


def test_schedule_is_one_linear_cycle():
    schedule = one_cycle(cj.training.Recipe(learning_rate=0.3), 100)
    assert_allclose([schedule(step) for step in (0, 5, 25, 75, 100)], [0, 0.06, 0.3, 0.1, 0], atol=1e-6)


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_result(tmp_path, trained):
    # As many devices as here: their number sets the threads, and so the last bit of a sum.
    assert python(tiny.__file__, "die", tmp_path, JAX_NUM_CPU_DEVICES="4").returncode == -signal.SIGKILL
    assert (tmp_path / "member_0" / "4").exists() and not (tmp_path / "member_1" / "4").exists()
    assert any(path.name.isdecimal() for path in (tmp_path / "member_1").iterdir())
    jax.tree.map(assert_array_equal, tiny.train(checkpoint_dir=tmp_path), trained)
    with pytest.raises(ValueError, match=r"another recipe\.mixup"):
        tiny.train(recipe=dataclasses.replace(tiny.RECIPE, mixup=0.2), checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="another data set"):
        tiny.train(tiny.IMAGES // 2, checkpoint_dir=tmp_path)


def test_checkpoint_format_1_opens(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "samples" / "checkpoint_v1", tmp_path / "run")
    variables = tiny.train(recipe=tiny.STORED, num_members=1, checkpoint_dir=folder)
    assert_array_equal(variables["params"]["head"]["bias"][0], [1, 2, 3])  # planted, so it cannot be retrained
    with pytest.raises(ValueError, match=r"recipe\.mixup: 1\.0, not 0\.0\. To resume it, state"):
        tiny.train(num_members=1, checkpoint_dir=folder)


@pytest.mark.slow
def test_frozen_layers_keep_weights_and_statistics(trained):
    initial = jax.tree.map(lambda x: x[0], trained)
    recipe = dataclasses.replace(tiny.RECIPE, frozen=("conv", "norm"), optimizer="adamw", learning_rate=0.1)
    tuned = jax.tree.map(lambda x: x[0], tiny.train(tiny.IMAGES // 2, recipe, num_members=1, initial=initial))
    same = jax.tree.map(np.array_equal, tuned, initial)
    assert same["params"].pop("head") == {"kernel": False, "bias": False} and jax.tree.all(same)
    with pytest.raises(ValueError, match="names no layer"):
        tiny.train(recipe=dataclasses.replace(recipe, frozen=("con",)))


@pytest.mark.slow
def test_nan_and_bad_labels_stop_the_run(trained):
    with pytest.raises(FloatingPointError, match="Member 0 diverged in epoch 1"):
        tiny.train(initial=jax.tree.map(lambda x: np.asarray(x)[0] * np.nan, trained))
    with pytest.raises(ValueError, match=r"labels.*row 2"):
        cj.training.train_ensemble(jax.random.key(0), tiny.Net(), tiny.IMAGES, tiny.LABELS + 1, tiny.RECIPE)


@pytest.mark.release
def test_bfloat16_trains_with_float32_weights():
    model = cj.models.create("small_cnn", 3, dtype=jnp.bfloat16)
    variables = cj.training.train_ensemble(jax.random.key(0), model, tiny.IMAGES, tiny.LABELS, tiny.RECIPE)
    assert {leaf.dtype for leaf in jax.tree.leaves(variables)} == {np.dtype("float32")}
    assert (
        cj.metrics.accuracy(cj.parallel.ensemble_predictor(model.apply, variables)(tiny.IMAGES)[0], tiny.LABELS) > 0.9
    )


@pytest.mark.release
def test_embedding_learns_to_ignore_its_augmentation():
    def tint(key, image):
        return image.at[..., 0].set(jax.random.uniform(key))

    images = np.random.default_rng(0).random((45, 1, 1, 3), np.float32).repeat(4, 1).repeat(4, 2)
    distances = []
    for rate in (0.0, 0.03):
        recipe = cj.training.Recipe(epochs=60, batch_size=45, learning_rate=rate, optimizer="adamw", augment=tint)
        variables = cj.training.train_embedding(jax.random.key(0), tiny.Net(), images, recipe)
        a, b = (tiny.Net().apply(variables, jnp.asarray(images).at[..., 0].set(red)) for red in (0, 1))
        distances.append(np.diag(cdist(a, b, "cosine")).mean())
    assert distances[1] < distances[0] / 3


def test_the_nearest_distance_is_on_the_sphere():
    a, b = np.random.default_rng(0).normal(size=(2, 9, 3))
    assert_allclose(np.square(cj.training.nearest_distance(a, b)) / 2, cdist(a, b, "cosine").min(axis=1), atol=1e-5)


def test_a_released_checkpoint_survives_new_fields_at_their_default(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "samples" / "checkpoint_v1", tmp_path / "run")
    recipe, policy = with_a_new_field(cj.training.Recipe), with_a_new_field(cj.augment.CropAndFlip)
    later = recipe(epochs=4, batch_size=15, mixup=1, augment=policy(pad=1))
    assert_array_equal(
        tiny.train(recipe=later, num_members=1, checkpoint_dir=folder)["params"]["head"]["bias"], [[1, 2, 3]]
    )
    for change in ({"added": 1}, {"augment": policy(pad=1, added=1)}, {"augment": policy()}):
        with pytest.raises(ValueError, match="another recipe"):
            tiny.train(recipe=dataclasses.replace(later, **change), num_members=1, checkpoint_dir=folder)


@pytest.mark.slow
def test_training_warps_at_the_size_that_the_network_sees(monkeypatch):
    sizes, resample = [], _views.resample
    monkeypatch.setattr(_views, "resample", lambda image, *rest: sizes.append(image.shape) or resample(image, *rest))
    recipe = cj.training.Recipe(augment=cj.augment.HeklerPolicy(rotation=9.0))
    member = Member(Linen(cj.models.create("small_cnn", 3, resize=20)), recipe, mixup_loss, steps=1)
    state = jax.eval_shape(member.start, jax.random.key(0), tiny.IMAGES[:1], None)
    jax.eval_shape(member.step, state, tiny.IMAGES, tiny.LABELS, 0)
    assert sizes == [(20, 20, 3)]
