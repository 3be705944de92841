"""Dropout at test time, BatchEnsemble and distillation."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import correlate
from scipy.special import softmax

import calib_jax as cj
from calib_jax.posterior import BatchEnsemble, BatchEnsembleConv, BatchEnsembleDense, distil, dropout_predictor
from support import import_nnx

KEY = jax.random.key(0)
ROWS = np.float32(np.random.default_rng(0).normal(3, 1, size=(6, 4)))


class Linen(nn.Module):
    rate: float = 0.25

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(not train, epsilon=0)(x)
        x = nn.Dropout(self.rate, deterministic=not train)(x)
        return nn.Dropout(self.rate, rng_collection="other")(x.T, not train).T


def in_linen(rate=0.25):
    return Linen(rate), jax.jit(Linen().init)(KEY, ROWS)


def in_nnx(rate=0.25):
    nnx = import_nnx()

    class Network(nnx.Module):
        def __init__(self, rngs):
            self.norm = nnx.BatchNorm(4, epsilon=0, rngs=rngs)
            self.first, self.second = nnx.Dropout(rate, rngs=rngs), nnx.Dropout(rate)

        def __call__(self, x, train=True, rngs=None):
            return self.second(self.first(self.norm(x)).T, deterministic=not train, rngs=rngs).T

    return Network(nnx.Rngs(0)), None


def test_a_key_of_the_older_kind_gives_the_same_masks():
    model, _ = in_nnx()
    old, new = (dropout_predictor(key, model, num_samples=2)(ROWS) for key in (jax.random.PRNGKey(0), KEY))
    assert_array_equal(old, new)


@pytest.mark.parametrize("build", [in_linen, pytest.param(in_nnx, marks=pytest.mark.slow)])
def test_a_sample_is_one_thinned_network_with_batchnorm_at_rest(build):
    model, variables = build()
    before = repr(model)
    predict = dropout_predictor(KEY, model, variables, num_samples=2000)
    masks = np.asarray(predict(ROWS)) / ROWS * 0.75**2
    assert_allclose(masks, masks[:, :1].round().repeat(6, axis=1), atol=1e-5)
    assert set(masks.round().flat) == {0, 1} and masks.mean() == pytest.approx(0.75**2, abs=0.02)
    assert_array_equal(jax.jit(predict)(ROWS[4:5]), predict(ROWS)[:, 4:5])
    assert repr(model) == before
    with pytest.raises(ValueError, match="all samples would be the same"):
        dropout_predictor(KEY, *build(rate=0))(ROWS)


@pytest.mark.release
def test_attention_and_scanned_layers_drop_out_too():
    nnx, tokens = import_nnx(), ROWS.reshape(2, 3, 4)

    class Attending(nn.Module):
        @nn.compact
        def __call__(self, x, deterministic):
            return nn.MultiHeadAttention(1, dropout_rate=0.5)(x, deterministic=deterministic)[:, 0]

    class Scanned(nnx.Module):
        def __init__(self):
            self.layers = nnx.vmap(lambda key: nnx.Dropout(0.5, rngs=nnx.Rngs(key)))(jax.random.split(KEY, 2))

        def __call__(self, x):
            return nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.layers)

    attention = nnx.MultiHeadAttention(1, 4, dropout_rate=0.5, decode=False, rngs=nnx.Rngs(0))
    for network in ((Attending(), Attending().init(KEY, tokens, True)), (attention, None)):
        assert np.std(dropout_predictor(KEY, *network)(tokens), axis=0).min() > 0.01
    assert np.mean(dropout_predictor(KEY, Scanned(), num_samples=2000)(ROWS) != 0) == pytest.approx(0.25, abs=0.02)


class Shared(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        return BatchEnsembleDense(3, name="dense")(nn.relu(BatchEnsembleConv(5, (3, 3), name="conv")(x)).mean((1, 2)))


def test_each_member_is_a_network_with_rank_one_changes_to_its_kernels():
    rng, model = np.random.default_rng(0), BatchEnsemble(Shared(), num_members=4)
    images = np.float32(rng.normal(size=(6, 4, 4, 2)))
    variables = jax.tree.map(lambda x: np.float32(rng.normal(size=x.shape)), jax.eval_shape(model.init, KEY, images))

    def member(k):
        (conv, first), (dense, second) = (
            (layer["shared"]["kernel"] * np.outer(1 + layer["before"][k], 1 + layer["after"][k]), layer["bias"][k])
            for layer in map(variables["params"]["network"].get, ("conv", "dense"))
        )
        padded = np.pad(np.float64(images), ((0, 0), (1, 1), (1, 1), (0, 0)))
        maps = np.concatenate([correlate(padded, conv[None, ..., c], "valid") for c in range(5)], axis=-1)
        return (maps + first).clip(0).mean(axis=(1, 2)) @ dense + second

    @jax.jit
    def outputs(*inputs):
        return model.apply(*inputs, method="members"), model.apply(*inputs), model.apply(*inputs, train=True)

    expected, (members, pooled, in_training) = np.array([member(k) for k in range(4)]), outputs(variables, images)
    assert_allclose(members, expected, rtol=1e-4)
    assert_allclose(np.exp(pooled), softmax(expected, axis=-1).mean(axis=0), atol=1e-4)
    assert_allclose(in_training, expected[np.arange(6) % 4, np.arange(6)], rtol=1e-4)


def test_the_members_get_images_on_the_scale_of_training_and_need_no_mode():
    model = BatchEnsemble(nn.Sequential([lambda x: x.mean(axis=(1, 2)), BatchEnsembleDense(3)]))
    images = np.arange(48, dtype=np.uint8).reshape(6, 2, 2, 2)
    variables = jax.tree.map(lambda x: np.ones(x.shape, np.float32), jax.eval_shape(model.init, KEY, images))
    members = jax.jit(lambda images: model.apply(variables, images, method="members"))(images)
    assert_allclose(members[0, :, 0], 4 * (images / 255).mean(axis=(1, 2)).sum(axis=1) + 1, rtol=1e-5)


def test_a_batch_ensemble_needs_both_its_layers_and_its_wrapper():
    with pytest.raises(ValueError, match="needs its members"):
        jax.eval_shape(Shared().init, KEY, jnp.ones((6, 4, 4, 2)))
    with pytest.raises(ValueError, match="all members would be the same"):
        jax.eval_shape(BatchEnsemble(Linen()).init, KEY, ROWS)


@pytest.mark.slow
def test_a_batch_ensemble_trains_as_a_student_and_learns_its_teachers_doubt():
    class Student(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            return BatchEnsembleDense(3)(x)

    rng, model = np.random.default_rng(0), BatchEnsemble(Student(), num_members=3)
    rows = np.float32(rng.normal(size=(200, 4)))
    teacher = rows @ np.float32(rng.normal(size=(4, 3)) / 2)
    recipe = cj.training.Recipe(epochs=200, learning_rate=0.3, weight_decay=0, augment=None)
    variables = jax.tree.map(lambda x: x[0], distil(KEY, model, rows, teacher, recipe, progress=False))
    for logits in model.apply(variables, rows, method="members"):
        assert_allclose(softmax(logits, axis=1), softmax(teacher, axis=1), atol=0.02)
    with pytest.raises(ValueError, match="Pool the members first"):
        distil(KEY, model, rows, np.stack([teacher] * 2), recipe)
