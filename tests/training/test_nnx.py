import dataclasses

import jax
import numpy as np
import pytest
import tiny
from numpy.testing import assert_allclose, assert_array_equal

import calib_jax as cj
from calib_jax.training._networks import as_network
from support import import_nnx

nnx = import_nnx()
FLOATS = tiny.IMAGES / np.float32(255)


class Net(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.Sequential(
            nnx.Conv(3, 4, (3, 3), use_bias=False, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
        )
        self.head = nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.relu(self.layers(x)).mean(axis=(1, 2)))


def train(model, recipe=tiny.RECIPE, **options):
    return cj.training.train_ensemble(jax.random.key(0), model, tiny.IMAGES, tiny.LABELS, recipe, **options)


def predicted(ensemble, **options):
    return cj.parallel.ensemble_predictor(lambda member, x: member(x), ensemble, **options)(FLOATS)


@pytest.mark.slow
def test_nnx_members_learn_differ_and_resume(tmp_path):
    ensemble = train(Net, num_members=3, checkpoint_dir=tmp_path)
    logits, first = predicted(ensemble), jax.tree.map(lambda x: x[0], ensemble)
    assert cj.metrics.accuracy(cj.ensembles.mean_pool(logits), tiny.LABELS) == 1
    assert not np.allclose(logits[0], logits[1], atol=0.01)
    assert_allclose(first(FLOATS[:1]), logits[0, :1], atol=1e-5)  # so neither dropout nor a batch's statistics are used
    convolution, norm, _ = first.layers.layers
    assert_allclose(norm.mean[...], convolution(FLOATS).mean(axis=(0, 1, 2)), atol=1e-4)
    assert_array_equal(predicted(train(Net, num_members=3, checkpoint_dir=tmp_path)), logits)
    other = Net(nnx.Rngs(0))
    other.layers.layers[2].rate = 0.5
    with pytest.raises(ValueError, match="another model"):
        train(other, checkpoint_dir=tmp_path)


@pytest.mark.release
def test_nnx_members_train_together_and_predict_on_a_mesh():
    together = predicted(train(Net, num_members=3, strategy="vmap"), mesh=cj.parallel.make_mesh(2))
    assert_allclose(together, predicted(train(Net, num_members=3)), atol=1e-4)


def test_a_checkpoint_tells_nnx_modules_apart_by_their_options_and_functions():
    def settings(activation=nnx.relu, rate=0.1):
        return as_network(nnx.Sequential(activation, nnx.Dropout(rate)), None)[0].settings()

    assert settings() == settings() and settings() not in (settings(nnx.elu), settings(rate=0.2))


@pytest.mark.release
def test_an_nnx_module_is_fine_tuned_and_left_as_it_was():
    module = Net(nnx.Rngs(5))
    head, (convolution, norm, _) = np.array(module.head.kernel[...]), module.layers.layers
    tuned = train(module, dataclasses.replace(tiny.RECIPE, frozen=("layers",)))
    assert_array_equal(tuned.layers.layers[0].kernel[0], convolution.kernel[...])
    assert_array_equal(tuned.layers.layers[1].mean[0], norm.mean[...])
    assert_array_equal(module.head.kernel[...], head)
    assert not np.allclose(tuned.head.kernel[0], head)
