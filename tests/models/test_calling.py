"""Every door calls a model in the same way, and a model is tried before it is trusted."""

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import calib_jax as cj
from calib_jax.pipeline import _blending
from calib_jax.pipeline._inputs import Inputs, check_rows_alone, fingerprint, is_another_network
from support import import_nnx, probs, synthetic

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
ROWS, LABELS = synthetic()
BYTES = RNG.integers(256, size=(120, 2, 2, 4), dtype=np.uint8)
KERNEL = np.float32(RNG.normal(size=(4, 4)))
EXPECTED = (BYTES / 255).mean(axis=(1, 2)) / np.sqrt(1 + 1e-5) @ KERNEL


def pooled(images):
    return images.mean(axis=(1, 2))


class Linen(nn.Module):
    @nn.compact
    def __call__(self, images, training=True):
        x = nn.BatchNorm(not training, use_bias=False, use_scale=False, name="norm")(pooled(images))
        return nn.Dense(4, False, name="head")(nn.Dropout(0.5, deterministic=not training)(x))


STATISTICS = {"mean": np.zeros(4, np.float32), "var": np.ones(4, np.float32)}
VARIABLES = {"params": {"head": {"kernel": KERNEL}}, "batch_stats": {"norm": STATISTICS}}


def in_nnx():
    nnx = import_nnx()
    rngs = nnx.Rngs(0)
    head = nnx.Linear(4, 4, kernel_init=lambda *_: jax.numpy.asarray(KERNEL), rngs=rngs)
    return nnx.Sequential(pooled, nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), head)


def stacked(tree):
    return jax.tree.map(lambda x: x[None], tree)


def through_a_pipeline(model, inputs):
    return Inputs(model, inputs, as_given=not hasattr(inputs, "shape")).logits({}, 0)[0, 0]


@pytest.mark.parametrize(
    "model",
    [in_nnx, lambda: in_nnx().__call__, lambda: Linen().bind(VARIABLES), lambda: lambda x: pooled(x) @ KERNEL],
    ids=["nnx", "method", "linen", "function"],
)
def test_views_and_pipelines_evaluate_a_model_on_scaled_images(model):
    model = model()
    for logits in (
        cj.tta.view_logits(KEY, model, BYTES, num_augmentations=0)[0],
        through_a_pipeline(model, BYTES),
        through_a_pipeline(model, iter([BYTES])),
    ):
        assert_allclose(logits, EXPECTED, atol=1e-4)


def test_ensembles_do_so_too_and_a_module_is_left_as_found():
    module, predictor = in_nnx(), cj.parallel.ensemble_predictor
    members = stacked(module)
    for predict in (
        predictor(members),
        predictor(lambda member, x: member(x), members),
        predictor(Linen(), stacked(VARIABLES)),
        predictor(Linen().apply, stacked(VARIABLES)),
        predictor(lambda kernel, x: pooled(x) @ kernel, KERNEL[None]),
    ):
        assert_allclose(predict(BYTES)[0], EXPECTED, atol=1e-4)
    through_a_pipeline(module, BYTES)
    for _, norm, dropout, _ in (module.layers, members.layers):
        assert not norm.use_running_average and not dropout.deterministic
        assert_array_equal(norm.mean[...], 0)
        assert_array_equal(dropout.rngs.count[...], 0)
    with pytest.raises(TypeError, match=r"model\.bind\(variables\)"):
        through_a_pipeline(Linen(), BYTES)


def test_a_split_module_in_training_mode_is_refused():
    nnx, module = import_nnx(), in_nnx()

    def logits():
        graph, state = nnx.split(module)
        return cj.parallel.ensemble_predictor(lambda state, x: nnx.merge(graph, state)(x), stacked(state))(BYTES)

    with pytest.raises(ValueError, match=r"Call eval\(\) before nnx.split"):
        logits()
    module.eval()
    assert_allclose(logits()[0], EXPECTED, atol=1e-5)


def test_an_ensemble_takes_a_pytree_of_rows_on_a_mesh():
    predict = cj.parallel.ensemble_predictor(
        lambda w, x: x["a"] @ w + x["b"], KERNEL[None], mesh=cj.parallel.make_mesh()
    )
    assert_allclose(predict({"a": ROWS[:7], "b": pd.DataFrame(ROWS[:7])})[0], ROWS[:7] @ KERNEL + ROWS[:7], atol=1e-4)


def in_torch():
    torch = pytest.importorskip("torch")

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.head, self.other = torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)

        def forward(self, images):
            logits = self.head(self.norm(images.mean(dim=(1, 2))))
            self.other(logits)
            return logits

    return Network(), None


@pytest.mark.parametrize(
    "build",
    [lambda: (Linen(), VARIABLES), lambda: (in_nnx(), None), pytest.param(in_torch, marks=pytest.mark.slow)],
    ids=["linen", "nnx", "torch"],
)
def test_features_are_what_the_last_layer_sees(build):
    assert_allclose(cj.models.features(*build(), BYTES, batch_size=50), pooled(BYTES / 255), atol=1e-4)


@pytest.mark.slow
def test_features_of_our_networks_give_their_logits():
    model = cj.models.create("small_cnn", 3)
    images = np.resize(BYTES, (5, 8, 8, 3))
    shapes = jax.eval_shape(model.init, KEY, images)
    variables = jax.tree.map(lambda x: np.float32(RNG.uniform(0.1, 0.2, x.shape)), shapes)
    features = jax.jit(lambda variables: cj.models.features(model, variables, images))(variables)
    head = variables["params"]["head"]
    assert_allclose(np.asarray(features) @ head["kernel"] + head["bias"], jax.jit(model.apply)(variables, images), 1e-4)


def test_features_name_what_to_pass():
    features = cj.models.features
    assert_allclose(features(Linen(), VARIABLES, BYTES, layer="norm"), pooled(BYTES / 255), atol=1e-4)
    with pytest.raises(ValueError, match=r"no layer 'last'.*norm, Dropout_0, head"):
        features(Linen(), VARIABLES, BYTES, layer="last")
    with pytest.raises(TypeError, match="Linen, NNX or PyTorch"):
        features(pooled, None, BYTES)
    with pytest.raises(Exception, match="take one member"):
        features(nn.Dense(4, False), {"params": {"kernel": KERNEL[None]}}, ROWS)
    with pytest.raises(Exception, match="ensemble_predictor"):
        through_a_pipeline(stacked(in_nnx()), BYTES)


def test_features_are_never_those_of_another_head():
    class TwoHeads(nn.Module):
        is_scaled: bool = False

        @nn.compact
        def __call__(self, x):
            logits = nn.DenseGeneral(3, name="head")(x[:, :2])
            return {"logits": logits / 2 if self.is_scaled else logits, "aux": nn.Dense(3, name="aux")(x)}

    variables = jax.tree.map(lambda x: np.ones(x.shape, np.float32), jax.eval_shape(TwoHeads().init, KEY, ROWS))
    assert_array_equal(cj.models.features(TwoHeads(), variables, ROWS[:5]), ROWS[:5, :2])
    with pytest.raises(ValueError, match=r"any of head, aux\. Name the last layer with layer="):
        cj.models.features(TwoHeads(True), variables, ROWS[:5])
    assert_array_equal(cj.models.features(TwoHeads(True), variables, ROWS[:5], layer="head"), ROWS[:5, :2])


def test_a_pool_may_return_probabilities():
    members = np.stack([ROWS, ROWS[:, ::-1] / 2])
    expected = np.log(probs(members).mean(axis=0))
    assert_allclose(_blending.pooled(members, lambda z: jax.nn.softmax(z).mean(axis=0)), expected, atol=1e-5)


def given(model, inputs=ROWS, **options):
    return Inputs(model, inputs, as_given=True, **options)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x - x.mean(axis=0),
        lambda x: x / x.max(),
        lambda x: x * (RNG.random(x.shape) > 0.05),
        lambda x: x[::-1],
    ],
    ids=["centred", "scaled", "dropout", "reordered"],
)
def test_a_row_that_depends_on_its_batch_is_refused(model):
    with pytest.raises(ValueError, match="Pass the module itself"):
        check_rows_alone(given(model))


def test_a_wrapped_module_in_training_mode_is_refused_and_sound_models_pass():
    module = in_nnx()
    with pytest.raises(ValueError, match=r"model\.eval\(\)"):
        check_rows_alone(Inputs(lambda x: module(x), BYTES, as_given=False))
    check_rows_alone(Inputs(module, BYTES, as_given=False))
    module.eval()
    check_rows_alone(Inputs(lambda x: module(x), BYTES, as_given=False))
    for sound in (
        lambda x: x - x.max(),
        lambda x: np.where(x > x.min(axis=1, keepdims=True), x, -np.inf),
        lambda x: (20 + x + 0.02 * RNG.normal(size=x.shape)).astype(jax.numpy.bfloat16),
    ):
        check_rows_alone(given(sound))


def from_texts(texts):
    return np.float32([[len(text), text.count("a"), text.count(" "), 1] for text in texts])


KINDS = {
    "table": (ROWS, lambda x: x),
    "images": (BYTES, pooled),
    "tokens": ({"ids": RNG.integers(9, size=(120, 6))}, lambda x: np.eye(9, 4)[x["ids"]].sum(axis=1)),
    "frame": (pd.DataFrame(ROWS).assign(sex=pd.Categorical(["f", "m"] * 60)), lambda x: x[[0, 1, 2, 3]].to_numpy()),
    "sparse": (sparse.csr_matrix(ROWS), lambda x: x.toarray()),
    "texts": (["a text"] * 120, from_texts),
    "series": (pd.Series(["a text"] * 120), from_texts),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_network_is_known_again_whatever_the_cases(kind):
    inputs, features = KINDS[kind]
    known = fingerprint(given(lambda x: features(x) @ KERNEL, inputs))
    for change, is_another in ((1.001, False), (1 + 0.3 * np.eye(4), True)):
        for batch_size in (1, 50):
            model = given(lambda x, change=change: features(x) @ (KERNEL * change), inputs, batch_size=batch_size)
            assert is_another_network(model, known) == is_another


def test_a_fingerprint_holds_no_case_and_outlasts_other_shapes_and_jit():
    def model(images):
        return pooled(images) @ KERNEL

    known = fingerprint(Inputs(model, BYTES, as_given=False))
    assert known == fingerprint(Inputs(model, BYTES // 2, as_given=False))
    assert not is_another_network(Inputs(model, BYTES[:, :1] / 255, as_given=False), known)
    found = []
    jax.eval_shape(
        lambda x: found.extend(is_another_network(Inputs(f, x, as_given=False), known) for f in (model, pooled)), BYTES
    )
    assert found == [False, True]
    assert fingerprint(given(lambda names: [{"a.png": [0, 1]}[name] for name in names], ["a.png"])) == ""
