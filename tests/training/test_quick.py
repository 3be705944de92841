import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import calib_jax as cj
from calib_jax._core.backend import choosing
from calib_jax.training import quick_recipe, train_ensemble

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
LABELS = np.arange(40) % 2
# Neighbouring pixels are correlated, as in photographs.
IMAGES = np.float32(
    0.3 * RNG.random((40, 12, 12, 3)) + 0.3 * RNG.random((40, 1, 1, 3)) + 0.3 * LABELS[:, None, None, None]
)
MODEL = cj.models.create("quick_cnn", 2, width=(32, 8, 8))


def first(stacked):
    return jax.tree.map(lambda x: np.asarray(x)[0], stacked)


def whitening(variables):
    return variables["batch_stats"]["backbone"]["whitening"]["filters"]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "accelerator"])
def test_the_first_training_batch_is_whitened_and_later_ones_change_nothing(backend):
    with choosing(backend):
        start = jax.jit(MODEL.init)(KEY, np.ones_like(IMAGES))
        step = jax.jit(lambda variables, x: variables | MODEL.apply(variables, x, True, mutable="batch_stats")[1])
        once = step(start, IMAGES)
        assert_array_equal(whitening(step(once, IMAGES[::-1] / 2)), whitening(once))
    scaled = (IMAGES - [0.491, 0.482, 0.447]) / [0.247, 0.243, 0.262]
    whitened = sliding_window_view(scaled, (2, 2, 3), (1, 2, 3))[:, ::2, ::2].reshape(-1, 12) @ np.asarray(
        whitening(once)
    )
    assert_allclose(whitened.T @ whitened / len(whitened), np.eye(12), atol=0.01)


@pytest.mark.slow
def test_a_step_equals_that_of_the_recipe_in_pytorch():
    torch = pytest.importorskip("torch")
    from experiments.benchmarks.quick_in_pytorch import Optimizer, QuickCNN

    def as_theirs(variables):
        params, filters = variables["params"]["backbone"], np.asarray(whitening(variables))
        weights = {"whitening.weight": np.concatenate([filters, -filters], 1).reshape(2, 2, 3, 24)}
        weights |= {
            "whitening.bias": params["whitening"]["bias"],
            "head.weight": variables["params"]["head"]["kernel"].T * 8,
        }
        for index, (conv, norm) in enumerate([(1, 3), (5, 6), (8, 10), (12, 13), (15, 17), (19, 20)]):
            weights[f"layers.{conv}.weight"] = params[f"Conv_{index}"]["kernel"]
            weights[f"layers.{norm}.bias"] = params[f"BatchNorm_{index}"]["bias"]
        return {name: torch.tensor(np.transpose(x, (3, 2, 0, 1)) if x.ndim == 4 else x) for name, x in weights.items()}

    start = jax.device_get(jax.jit(MODEL.init)(KEY, IMAGES))
    recipe = quick_recipe(epochs=1, augment=None, alternate_flips=False)
    after = first(train_ensemble(KEY, MODEL, IMAGES, LABELS, recipe, initial=start, progress=False))
    network = QuickCNN(2, (32, 8, 8))
    for layer in network.modules():
        if isinstance(layer, torch.nn.GELU):
            layer.approximate = "tanh"
    network.load_state_dict(as_theirs(start | {"batch_stats": after["batch_stats"]}), strict=False)
    Optimizer(network).step(torch.tensor(IMAGES).permute(0, 3, 1, 2), torch.tensor(LABELS), 1.0)
    for name, ours in as_theirs(after).items():
        assert_allclose(ours, network.state_dict()[name], atol=2e-3 * float(ours.abs().max()), err_msg=name)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("accelerator", marks=pytest.mark.slow)])
def test_each_image_is_flipped_in_every_other_epoch(backend):
    class Recorder(nn.Module):
        """Shifts a bit into the history of each image that it trains on: 1 if that is mirrored."""

        @nn.compact
        def __call__(self, x, train=False):
            history = self.variable("seen", "history", jnp.zeros, 40)
            if train and not self.is_initializing():
                rows = jnp.round(x.max(axis=(1, 2, 3)) * 255).astype(int) - 1
                history.value = history.value.at[rows].set(2 * history.value[rows] + (x[:, 0, 0, 0] == 0))
            return nn.Dense(2)(x.reshape(len(x), -1))

    images = np.zeros((40, 1, 2, 1), np.uint8)
    images[:, 0, 0, 0] = 1 + np.arange(40)
    recipe = cj.training.Recipe(epochs=4, batch_size=10, augment=None, alternate_flips=True)
    with choosing(backend):
        histories = first(train_ensemble(KEY, Recorder(), images, LABELS, recipe, progress=False))["seen"]["history"]
    assert set(histories.tolist()) == {0b0101, 0b1010}


@pytest.mark.slow
def test_a_narrow_one_learns_two_classes_with_mixup_and_dropout_in_bfloat16(tmp_path):
    model = cj.models.create("quick_cnn", 2, width=4, dropout=0.1, dtype=jnp.bfloat16)
    recipe = quick_recipe(epochs=20, batch_size=20, mixup=1.0)
    stacked = train_ensemble(KEY, model, IMAGES, LABELS, recipe, checkpoint_dir=tmp_path, progress=False)
    resumed = train_ensemble(KEY, model, IMAGES, LABELS, recipe, checkpoint_dir=tmp_path, progress=False)
    jax.tree.map(assert_array_equal, stacked, resumed)
    views = cj.tta.view_logits(KEY, cj.parallel.ensemble_predictor(model, stacked), IMAGES, views=cj.augment.flips())
    assert cj.metrics.accuracy(views.mean(axis=(0, 1)), LABELS) >= 0.9
    variables = first(stacked)
    features = cj.models.features(model, variables, IMAGES)
    assert_allclose(features @ variables["params"]["head"]["kernel"], views[0, 0], atol=0.05)
    assert np.ptp(cj.posterior.dropout_predictor(KEY, model, variables, 3)(IMAGES), axis=0).max() > 0.01


@pytest.mark.slow
def test_a_batch_ensemble_of_ours_is_the_plain_network_with_scaled_kernels():
    model = cj.posterior.BatchEnsemble(MODEL, num_members=2, spread=0.5)
    variables = jax.device_get(jax.jit(model.init)(KEY, IMAGES))
    members = jax.jit(lambda: model.apply(variables, IMAGES, method="members"))()

    def has_factors(layer):
        return isinstance(layer, dict) and "before" in layer

    def of_member(layer, k):
        return {"kernel": layer["kernel"] * np.outer(1 + layer["before"][k], 1 + layer["after"][k])}

    for k in range(2):
        plain = jax.tree.map(lambda x, k=k: of_member(x, k) if has_factors(x) else x, variables, is_leaf=has_factors)
        expected = jax.jit(MODEL.apply)({name: x["network"] for name, x in plain.items()}, IMAGES)
        assert_allclose(members[k], expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.slow
def test_it_can_be_differentiated_for_any_batch_size_and_in_a_users_shard_map():
    variables, mesh = jax.eval_shape(MODEL.init, KEY, IMAGES), jax.make_mesh((2,), ("batch",))

    def gradient(variables, x):
        return jax.grad(lambda own: MODEL.apply(variables | own, x, True, mutable="batch_stats")[0].sum())(
            {"params": variables["params"]}
        )["params"]["head"]["kernel"]

    any_batch = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), 12, 12, 3), np.float32)
    assert jax.export.export(jax.jit(gradient))(variables, any_batch).out_avals[0].shape == (8, 2)
    assert jax.eval_shape(MODEL.apply, variables, IMAGES[:0]).shape == (0, 2)
    with jax.set_mesh(mesh):
        spread = jax.device_put(IMAGES, jax.P("batch"))
        assert jax.eval_shape(MODEL.apply, variables, spread).shape == (40, 2)
        by_device = jax.shard_map(gradient, in_specs=(jax.P(), jax.P("batch")), out_specs=jax.P())
        assert jax.eval_shape(by_device, variables, spread).shape == (8, 2)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="width is for quick_cnn only"):
        cj.models.create("small_cnn", 2, width=64)
    with pytest.raises(ValueError, match="one number or three"):
        cj.models.create("quick_cnn", 2, width=(64, 256))
    with pytest.raises(ValueError, match='suit "quick_cnn" alone'):
        train_ensemble(KEY, cj.models.create("small_cnn", 2), IMAGES, LABELS, quick_recipe())
    with pytest.raises(ValueError, match="alternate_flips is for images"):
        train_ensemble(KEY, nn.Dense(2), IMAGES[:, 0, 0], LABELS, dataclasses.replace(quick_recipe(), augment=None))


@pytest.mark.release
def test_eight_epochs_reach_80_percent_on_cifar10_and_feature_matching_helps_at_low_contrast(shared):
    train, test = (cj.data.load_npz(shared / "cifar10" / f"{side}.npz") for side in ("train", "test"))
    model = cj.models.create("quick_cnn", 10)
    stacked = train_ensemble(KEY, model, train.images, train.labels, quick_recipe(epochs=8), progress=False)
    predict = cj.parallel.ensemble_predictor(model, stacked)
    assert cj.metrics.accuracy(cj.tta.view_logits(KEY, predict, test.images, views=())[0, 0], test.labels) >= 0.8
    reference = cj.shift.fit_feature_reference(model, first(stacked), test.images[:1000], test.labels[:1000])
    faint, labels = np.float32(0.4 + 0.2 * test.images[1000:1400] / 255), test.labels[1000:1400]
    matched = reference.match(model, first(stacked), faint)
    assert cj.metrics.nll(matched(faint), labels) < 0.8 * cj.metrics.nll(predict(faint)[0], labels)
