import dataclasses
import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax

import calib_jax as cj
from support import best_temperature, compilations, nll, probs, succeeds, synthetic

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
LABELS = RNG.integers(3, size=240)
# The class is a faint colour in heavy noise, and the model reads four pixels, so other views see new evidence.
IMAGES = np.float32(0.8 * RNG.random((240, 8, 8, 3)) + 0.2 * np.eye(3)[LABELS][:, None, None])
tempered = functools.partial(cj.fit_pipeline, fit=cj.calibrators.fit_temperature)
CERTIFY = functools.partial(cj.referral.certify, max_risk=0.3)


@jax.jit
def predict(images):
    return 8 * images[:, 1:7:3, 1:4:2].sum(axis=(1, 2))


def invert(_, image):
    return 1 - image


@pytest.fixture(scope="module")
def pipeline():
    return tempered(predict, IMAGES, LABELS)


def test_it_is_weighted_views_then_the_calibrator(pipeline):
    padded = np.pad(IMAGES, ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect")
    views = [IMAGES, padded[:, 2:, 1:-1], padded[:, 1:-1, :-2], padded[:, :-2, -2:0:-1], padded[:, 2:, -3::-1]]
    logits = np.tensordot(pipeline.view_weights, np.float64([predict(view) for view in views]), 1)
    expected = log_softmax(logits / best_temperature(lambda t: nll(logits / t, LABELS)), axis=1)
    assert_allclose(pipeline(predict, IMAGES), expected, atol=1e-3)
    assert pipeline.num_passes == 5 and pipeline.decision is None and "0.20  flip, 3% down\n" in str(pipeline)
    plain = np.asarray(predict(IMAGES))
    assert nll(expected, LABELS) < 0.6 * nll(cj.calibrators.fit_temperature(plain, LABELS)(plain), LABELS)


@pytest.mark.parametrize(("views", "weights"), [([invert], (1, 0)), ([invert, *cj.augment.flips()], (0.5, 0, 0.5))])
@pytest.mark.slow
def test_a_view_that_does_harm_gets_no_weight_and_no_pass(views, weights):
    fitted, calls = tempered(predict, IMAGES, LABELS, views=views), []
    fitted(lambda images: calls.append(1) or predict(images), IMAGES[:128])
    assert fitted.view_weights == weights and len(calls) == fitted.num_passes == len(views)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["linen", "nnx", "equinox", "numpy", "ensemble"])
def test_any_model_will_do(framework, pipeline):
    kernel = np.asarray(jax.jacobian(lambda x: predict(x[None])[0])(IMAGES[0])).reshape(3, -1)
    module, layer = nnx.Linear(192, 3, use_bias=False, rngs=nnx.Rngs(0)), eqx.nn.Linear(192, 3, False, key=KEY)
    module.kernel[...] = kernel.T
    dense = {
        "linen": functools.partial(nn.Dense(3, use_bias=False).apply, {"params": {"kernel": kernel.T}}),
        "nnx": module,
        "equinox": jax.vmap(eqx.tree_at(lambda layer: layer.weight, layer, kernel)),
        "numpy": lambda x: np.asarray(x) @ kernel.T,
        "ensemble": cj.parallel.ensemble_predictor(lambda w, x: x @ w.T, np.stack([kernel] * 2)),
    }[framework]

    def model(images):
        return dense(images.reshape(len(images), -1))

    assert_allclose(tempered(model, IMAGES, LABELS)(model, IMAGES), pipeline(predict, IMAGES), atol=1e-3)


def test_the_decision_sees_other_groups_than_the_calibrator():
    seen = {}

    def record(name, log_probs, labels, groups=None, weights=None):
        seen[name] = set(np.round(log_probs[:, 0] - log_probs[:, 1]).astype(int).tolist())
        return cj.calibrators.fit_identity(log_probs, labels)

    patients = np.arange(240) // 2
    logits = np.float32(np.eye(3)[:1] * patients[:, None])  # which spell out the patient
    steps = {"fit": functools.partial(record, "fit"), "decision": functools.partial(record, "decision")}
    cj.fit_pipeline(None, logits, LABELS, groups=patients, **steps)
    assert len(seen["fit"]) == len(seen["decision"]) == 60  # never more than half for the calibrator
    assert not seen["fit"] & seen["decision"]


@pytest.mark.slow
def test_the_default_calibrator_is_the_bayesian_average():
    assert isinstance(cj.fit_pipeline(None, *synthetic()).calibrator, cj.calibrators.BayesianAverage)


@pytest.fixture(scope="module")
def certified():
    return tempered(predict, IMAGES, LABELS, decision=CERTIFY)


@pytest.mark.slow
def test_adapting_drops_the_certificate_and_says_so(certified, tmp_path):
    tinted = IMAGES * np.float32([[[[1, 0.8, 0.8]]]])
    assert certified.decision.certified and certified.decision.units == 120 and "Certified" in str(certified)
    with pytest.warns(cj.CalibrationWarning, match="old site"):
        adapted = certified.adapt(predict, tinted, shares=[1 / 3] * 3)
    assert adapted.decision is None and "old site" in str(adapted)
    unadapted = certified(predict, tinted, check_drift=False)
    assert nll(adapted(predict, tinted), LABELS) < nll(unadapted, LABELS)
    assert_allclose(probs(adapted(predict, tinted)).mean(axis=0), 1 / 3, atol=1e-3)
    again = adapted.with_decision(CERTIFY, predict, tinted, LABELS)
    cj.save(tmp_path / "a.npz", again)
    loaded = cj.load(tmp_path / "a.npz")
    assert str(loaded) == str(again) and loaded.decision.certified and "old site" not in str(loaded)
    assert_array_equal(loaded(predict, tinted), adapted(predict, tinted))


@pytest.mark.slow
def test_a_promise_is_not_carried_over_to_another_network(certified, tmp_path):
    def retrained(images):
        return predict(images[:, ::-1, ::-1])  # as good, and alike in all that drift could show

    cj.save(tmp_path / "a.npz", certified)
    loaded = cj.load(tmp_path / "a.npz")
    assert_array_equal(loaded(lambda images: predict(images), IMAGES), certified(predict, IMAGES))
    for door in (loaded, functools.partial(loaded.evaluate, labels=LABELS)):
        with pytest.raises(ValueError, match=r"another network.*with_decision"):
            door(retrained, IMAGES)
    with pytest.raises(ValueError, match="another network"):
        jax.jit(lambda images: loaded(retrained, images))(IMAGES)
    assert dataclasses.replace(loaded, decision=None)(retrained, IMAGES).shape == (240, 3)
    renewed = loaded.with_decision(CERTIFY, retrained, IMAGES, LABELS)
    assert renewed.decision.accepts(renewed(retrained, IMAGES)).any()
    with pytest.raises(ValueError, match="another network"):
        renewed(predict, IMAGES)


def test_a_model_whose_row_changes_with_its_batch_is_refused():
    with pytest.raises(ValueError, match="other cases in its batch"):
        tempered(lambda images: predict(images - images.mean(axis=0, keepdims=True)), IMAGES, LABELS)


def test_cached_logits_serve_in_place_of_images(pipeline):
    logits = cj.tta.view_logits(KEY, predict, IMAGES, views=pipeline.views)
    unnamed = tempered(None, logits, LABELS)
    assert_allclose([unnamed(None, logits), pipeline(None, logits)], [pipeline(predict, IMAGES)] * 2, atol=1e-5)
    with pytest.raises(ValueError, match="unknown views"):
        unnamed(predict, IMAGES)
    with pytest.raises(ValueError, match="first axis"):
        pipeline(None, logits[:2])


@pytest.mark.slow
def test_a_row_depends_on_its_own_image_alone_also_with_random_views(tmp_path):
    cj.save(tmp_path / "a.npz", tempered(predict, IMAGES, LABELS, views=cj.augment.HeklerPolicy()))
    fitted = cj.load(tmp_path / "a.npz")
    assert fitted.num_passes > 1
    assert_allclose(fitted(predict, IMAGES[20:10:-1], batch_size=4), fitted(predict, IMAGES)[20:10:-1], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_under_jit_and_on_a_mesh(pipeline, kind):
    mesh, expected = jax.make_mesh((4,), ("d",), (kind,)), pipeline(predict, IMAGES)[:10]
    images = jax.device_put(IMAGES[:10], jax.NamedSharding(mesh, jax.P()))
    on_mesh = jax.jit(lambda pipeline, images: pipeline(predict, images, batch_size=4, mesh=mesh))
    assert_allclose([on_mesh(pipeline, images), pipeline(predict, IMAGES[:10], mesh=mesh)], [expected] * 2, atol=1e-4)


def test_a_second_call_compiles_nothing(pipeline):
    pipeline(predict, IMAGES)
    with compilations() as compiled:
        pipeline(predict, IMAGES[::-1])
    assert compiled == []


@pytest.mark.release
def test_the_exported_program_runs_without_the_library(pipeline, tmp_path):
    model = cj.models.create("small_cnn", 3, resize=16)
    variables = jax.tree.map(
        lambda x: np.float32(RNG.random((2, *x.shape)) / 9), jax.eval_shape(model.init, KEY, IMAGES)
    )
    ensemble, pair = (
        cj.parallel.ensemble_predictor(model.apply, variables),
        dataclasses.replace(pipeline, num_members=2),
    )
    for name, (fitted, function) in {"one": (pipeline, predict), "two": (pair, ensemble)}.items():
        (tmp_path / name).write_bytes(fitted.export(function, (8, 8, 3), platforms=("cpu", "cuda")).serialize())
    assert jax.export.deserialize(bytearray((tmp_path / "two").read_bytes())).out_avals[0].shape[1] == 3
    np.save(tmp_path / "images.npy", np.concatenate([IMAGES[:2], 255 * IMAGES[2:3]]))
    script = (
        "import os, sys; sys.modules['calib_jax'] = None; import jax, numpy as np; os.chdir(sys.argv[1]); "
        "program = jax.export.deserialize(bytearray(open('one', 'rb').read())); "
        "np.save('out.npy', program.call(np.load('images.npy')))"
    )
    succeeds("-c", script, tmp_path)
    assert_allclose(np.load(tmp_path / "out.npy"), [*pipeline(predict, IMAGES)[:2], [np.nan] * 3], atol=1e-4)


def test_another_model_and_bad_output_are_refused(pipeline):
    for model, message in (
        (lambda x: predict(x)[:, :2], "has 2 classes"),
        (lambda x: jnp.stack([predict(x)] * 2), "and 2 members"),
        (lambda x: predict(x).at[5].set(jnp.nan), "from image 0.*row 5"),
    ):
        with pytest.raises(ValueError, match=message):
            pipeline(model, IMAGES)
    with pytest.raises(ValueError, match="labels must have shape"):
        cj.fit_pipeline(pytest.fail, IMAGES, LABELS[:5])
