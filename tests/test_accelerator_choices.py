"""Code that differs by backend: both choices give one result, and CUDA gets the one that is meant for it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import calib_jax as cj
from calib_jax._core.backend import choosing
from calib_jax._core.numerics import in_row_blocks
from calib_jax.models._layers import Conv, max_pool
from calib_jax.models._vit import ViT
from support import lowered_for, members, synthetic

RNG = np.random.default_rng(0)
KEY = jax.random.key(0)
pytestmark = pytest.mark.slow


def by_both(function, *arguments):
    results = []
    for backend in ("cpu", "accelerator"):
        with choosing(backend):
            results.append(jax.jit(function)(*arguments))
    return results


def loops(function, *arguments):
    """In the programs for a CPU and for CUDA."""
    return tuple(lowered_for(platform, function, *arguments).count("stablehlo.while") for platform in ("cpu", "cuda"))


@pytest.mark.parametrize(("size", "padding"), [(2, 0), (3, 1)])
def test_layers_and_their_gradients(size, padding):
    def layers(x, kernel):
        pooled = max_pool(Conv(4, 3, 2).apply({"params": {"kernel": kernel}}, x), size, padding)
        return jnp.sum(pooled**2), pooled

    arguments = np.float32(RNG.normal(size=(2, 9, 12, 3))), np.float32(RNG.normal(0, 0.2, (3, 3, 3, 4)))
    cpu, accelerator = by_both(jax.grad(layers, (0, 1), has_aux=True), *arguments)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-4, atol=1e-4), cpu, accelerator)


def test_a_resnet_is_exported_as_its_platform_wants_it():
    model, images = cj.models.create("resnet18", 10), jax.ShapeDtypeStruct((1, 64, 64, 3), np.float32)
    variables, apply = jax.eval_shape(model.init, KEY, images), jax.jit(model.apply)
    for platform, expected in {"cuda": (20, 1), "cpu": (9, 0)}.items():
        program = jax.export.export(apply, platforms=[platform])(variables, images).mlir_module()
        assert (program.count("stablehlo.convolution"), program.count("stablehlo.reduce_window")) == expected


def test_a_vit_takes_any_batch_size_and_float16():
    model, images = ViT(depth=1, width=8, heads=2), np.float32(RNG.normal(size=(3, 16, 32, 3)))
    shapes = jax.eval_shape(lambda: model.init(KEY, images, False))
    variables = jax.tree.map(lambda x: np.float32(RNG.normal(0, 0.3, x.shape)), shapes)
    apply = jax.jit(lambda x: model.apply(variables, x, False))
    any_batch = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), 16, 32, 3), np.float32)
    assert_allclose(jax.export.export(apply)(any_batch).call(images), apply(images), atol=1e-5)
    assert_allclose(apply(np.float16(images)), apply(images), atol=0.02)


def test_an_ensemble_takes_its_members_in_turn_only_on_a_cpu():
    weights, rows = RNG.random((5, 4, 3), np.float32), np.eye(4, dtype=np.float32)
    predict = cj.parallel.ensemble_predictor(lambda w, x: x @ w, weights)
    assert loops(predict, rows) == (1, 0)
    assert_allclose([predict(rows), *by_both(predict, rows)], [weights] * 3)


def test_the_default_calibrator_is_applied_without_a_loop_on_an_accelerator():
    logits, labels = synthetic()
    calibrator = cj.calibrators.fit_bayesian(logits, labels)
    on_cpu, on_cuda = loops(lambda rows: calibrator(rows), logits)
    assert on_cpu > 0 and on_cuda == 0
    assert_allclose(*by_both(lambda rows: calibrator(rows), logits), atol=1e-4)


def test_large_arrays_go_in_blocks_only_on_a_cpu():
    def tops(x):
        return in_row_blocks(lambda rows: rows.max(axis=1), x)

    x = RNG.random((700, 1000), np.float32)
    assert loops(tops, x) == (1, 0)
    assert_array_equal(by_both(tops, x), [x.max(axis=1)] * 2)


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (cj.metrics.auroc, synthetic()),
        (lambda z, y: cj.metrics.retention(z, y, [0.3, 0.6, 0.9]), synthetic()),
        (cj.ensembles.median_pool, members()[:1]),
    ],
    ids=["classes", "thresholds", "members"],
)
def test_a_cpus_loop_is_one_batch_on_an_accelerator(function, inputs):
    assert loops(function, *inputs) == (1, 0)
    assert_allclose(*by_both(function, *inputs), atol=1e-6)


@pytest.mark.parametrize(("score", "classes"), [("aps", 4), ("raps", 37)])
def test_adaptive_sets_are_the_same_and_need_no_loop(score, classes):
    logits, labels = synthetic(classes=classes)
    logits = np.where(logits < -4, -np.inf, logits.round())  # with ties, and impossible classes
    logits[:, 0] = logits[:, 0].clip(-4)
    sets = cj.conformal.fit(logits, labels, alpha=0.3, score=score, key=KEY)
    assert loops(sets, logits) == (1, 0)
    cpu, accelerator = by_both(lambda z: sets(z, key=KEY), logits)
    assert_array_equal(cpu, accelerator)
    assert len(set(cpu.sum(axis=1).tolist())) > 3
