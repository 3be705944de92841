"""On an accelerator the work stays on the device. A CPU makes that choice here, and its reads are counted."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import calib_jax as cj
from calib_jax._core import backend
from calib_jax._core.batches import joined
from calib_jax._core.guard import PerRow, on_labelled, on_logits
from calib_jax._core.padding import padded
from support import as_on_an_accelerator, compilations, in_tiers, probs, synthetic

LOGITS, LABELS = synthetic()


@pytest.mark.parametrize(
    "read", [np.asarray, np.isfinite, jax.device_get, lambda x: np.stack([x]), lambda x: x.tolist()]
)
def test_every_way_of_reading_an_array_is_counted(read):
    x = jax.device_put(LOGITS)
    with as_on_an_accelerator() as reads:
        read(x)
    assert reads == [x.size]


CALLS = {
    "a metric": lambda z, y: cj.metrics.ece(z, y, weights=y != 1),
    "soft labels": lambda z, y: cj.metrics.nll(z, jax.nn.softmax(2 * z)),
    "one-hot labels": lambda z, y: cj.metrics.nll(z, jax.nn.one_hot(y, 4)),
    "a calibrator on pixels": lambda z, y: cj.calibrators.TemperatureScaling(2.0, 4)(z.reshape(2, 60, 4)),
    "a pool": lambda z, y: cj.ensembles.median_pool(z.reshape(3, 40, 4)),
    "probabilities": lambda z, y: cj.from_probs(jax.nn.softmax(z)),
    "binary probabilities": lambda z, y: cj.from_binary_probs(jax.nn.sigmoid(z[:, 0])),
    # The fit of a promise looks at its cases on the host, so only its use is on the device.
    "findings": lambda z, y: cj.multilabel.fit_sets(LOGITS, 0.5 * LABELS[:, None] < LOGITS, max_missed=0.3)(z),
    "sets": lambda z, y: cj.conformal.fit(LOGITS, LABELS, alpha=0.2, weights=LABELS != 1)(z),
}


@pytest.mark.parametrize("name", in_tiers(CALLS, quick=["a metric", "a calibrator on pixels"]))
def test_an_eager_call_reads_only_flags_and_gives_the_cpus_result(name):
    logits, labels = jax.device_put((LOGITS, LABELS))
    with as_on_an_accelerator() as reads:
        result = CALLS[name](logits, labels)
    assert max(reads) <= 2 and isinstance(result, jax.Array)
    assert_allclose(result, CALLS[name](logits, labels), atol=1e-5)


def test_nearby_row_counts_compile_only_the_padding():
    def calibrated_nll(rows):
        logits, labels = jax.device_put((LOGITS[:rows], LABELS[:rows]))
        return cj.metrics.nll(cj.calibrators.TemperatureScaling(2.0, 4)(logits), labels)

    with as_on_an_accelerator():
        calibrated_nll(120)
        with compilations() as compiled:
            calibrated_nll(111)
    assert set(compiled) == {"jit(_padded_on_device)", "jit(_first_rows)"}


@pytest.mark.parametrize("copies", [False, True])
def test_the_device_pads_as_the_host_does(copies):
    members = LOGITS.reshape(2, 3, 20, 4)
    with as_on_an_accelerator() as reads:
        found = padded(jax.device_put(members), range(1, 3), 64, copies=copies)
    assert reads == []
    assert_array_equal(found, padded(members, range(1, 3), 64, copies=copies))


def test_bad_values_are_named_as_on_a_cpu():
    logits, labels = jax.device_put((LOGITS, LABELS))
    with as_on_an_accelerator():
        with pytest.raises(ValueError, match="row 7 holds nan"):
            cj.metrics.ece(logits.at[7, 1].set(jnp.nan), labels)
        with pytest.raises(ValueError, match="row 3 does not"):
            cj.from_binary_probs(jnp.zeros(120).at[3].set(2))
        with pytest.raises(ValueError, match="mask of 0 and 1"):
            cj.conformal.fit(logits, labels, alpha=0.2, weights=labels)
        with pytest.raises(ValueError, match="look like probabilities"):
            cj.metrics.ece(jnp.asarray(probs(LOGITS)), labels)


def test_further_values_of_each_row_are_padded_with_the_rows():
    def total(logits, labels, weights, values, nothing):
        return jnp.sum(weights * values), len(values)

    def shifted(logits, values):
        return logits[:, 0] + values

    total.__module__ = shifted.__module__ = "calib_jax.test"  # only the library's own kernels get extra rows
    values = np.arange(120.0)
    assert on_labelled(total, LOGITS, LABELS, None, PerRow(values), PerRow(None)) == (values.sum(), 128)
    found = on_logits(shifted, LOGITS.reshape(2, 60, 4), PerRow(values.reshape(2, 60)))
    assert_allclose(found.ravel(), LOGITS[:, 0] + values, rtol=1e-6)


RNG = np.random.default_rng(0)
CLASSES = RNG.integers(3, size=240)
IMAGES = np.float32(0.8 * RNG.random((240, 8, 8, 3)) + 0.2 * np.eye(3)[CLASSES][:, None, None])


@jax.jit
def predict(images):
    return 8 * images[:, 1:7:3, 1:4:2].sum(axis=(1, 2))


@pytest.fixture(scope="module")
def pipeline():
    return cj.fit_pipeline(predict, IMAGES, CLASSES, fit=cj.calibrators.fit_temperature)


@pytest.fixture
def fetches(monkeypatch):
    """How many arrays each call of `jax.device_get` fetches together."""
    counts, fetch = [], jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda x: counts.append(len(jax.tree.leaves(x))) or fetch(x))
    return counts


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["host", "device", "as given"])
def test_a_pipeline_waits_once_after_its_last_batch(pipeline, fetches, kind):
    expected, reads_by_then = pipeline(predict, IMAGES), []
    images = IMAGES if kind == "host" else jax.device_put(IMAGES)
    pipeline = dataclasses.replace(pipeline, inputs_as_given=kind == "as given")

    def watched(batch):
        reads_by_then.append(len(reads))
        return predict(batch)

    fetches.clear()
    with as_on_an_accelerator() as reads:
        found = pipeline(watched, images, batch_size=64, check_drift=False)
    assert reads_by_then == [0] * 4 * 5 and fetches == [len(reads)] and sum(reads) < 300
    assert_allclose(found, expected, atol=1e-4)


@pytest.mark.slow
def test_checks_that_were_put_off_still_name_the_row(pipeline, monkeypatch):
    def faulty(images):
        calls.append(1)
        return predict(images).at[5].set(jnp.nan) if len(calls) == 7 else predict(images)

    with as_on_an_accelerator():
        with pytest.raises(ValueError, match="image 70 does not"):
            pipeline(predict, jnp.asarray(IMAGES).at[70].set(255), batch_size=64)
        for budget, passes in ((backend.BUDGET, 20), (100, 10)):  # the checks keep no more logits than this alive
            monkeypatch.setattr(backend, "BUDGET", budget)
            calls = []
            with pytest.raises(ValueError, match=r"batch from image 64: .*row 5"):
                pipeline(faulty, IMAGES, batch_size=64)
            assert len(calls) == passes


def test_views_are_never_read_back():
    def view_logits():
        return cj.tta.view_logits(jax.random.key(0), predict, IMAGES, views=cj.augment.flips(), batch_size=64)

    with as_on_an_accelerator() as reads:
        found = view_logits()
    assert reads == []
    assert_allclose(found, view_logits(), atol=1e-5)


def test_a_batch_is_fetched_from_a_mesh_only_after_the_next_is_dispatched():
    sharding, reads_by_then = jax.NamedSharding(jax.make_mesh((4,), ("d",)), jax.P()), []

    def batches():
        for start in (0, 40, 80):
            reads_by_then.append(len(reads))
            yield [jax.device_put(LOGITS[start : start + 40], sharding)]

    with as_on_an_accelerator() as reads:
        found = joined(batches(), axis=-2, count=110)
    assert reads_by_then == [0, 0, 1]
    assert_array_equal(found, LOGITS[None, :110])


def test_a_model_may_reuse_its_output_array():
    output = np.zeros((64, 3), np.float32)

    def in_place(images):
        output[:] = predict(images)
        return output

    found = cj.tta.view_logits(jax.random.key(0), in_place, IMAGES, num_augmentations=0, batch_size=64)
    assert_allclose(found[0], predict(IMAGES), atol=1e-5)


@pytest.mark.slow
def test_a_pytorch_module_and_its_views_share_the_device(pipeline, fetches, monkeypatch):
    torch = pytest.importorskip("torch")

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.tensor(8.0))

        def forward(self, x):
            return self.scale * (0.2 * x + 0.5)[:, :, 1:7:3, 1:4:2].sum(dim=(2, 3))

    expected, tensor = pipeline(predict, IMAGES), (torch.from_numpy(IMAGES).permute(0, 3, 1, 2) - 0.5) / 0.2
    monkeypatch.setattr(torch.Tensor, "numpy", lambda *_, **__: pytest.fail("A tensor was read on the host."))
    fetches.clear()
    with as_on_an_accelerator() as reads:
        found = pipeline(Network(), tensor, batch_size=64, check_drift=False)
    assert fetches == [len(reads)] and max(reads) == 2
    assert_allclose(found, expected, atol=1e-3)
