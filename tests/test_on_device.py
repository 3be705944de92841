"""On an accelerator the work stays on the device. A CPU makes that choice here, and its reads are counted."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import calib_jax as cj
from calib_jax._core.guard import PerRow, on_labelled, on_logits
from calib_jax._core.padding import padded
from support import as_on_an_accelerator, compilations, probs, synthetic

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
    "sets": lambda z, y: cj.conformal.fit(z, y, alpha=0.2, weights=y != 1)(z),
}


@pytest.mark.parametrize("name", CALLS)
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
        with pytest.warns(cj.CalibrationWarning, match="look like probabilities"):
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
