"""The streamed fit, against SciPy in float64 and against the fit in memory."""

import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import calib_jax as cj
from support import as_on_an_accelerator, best_temperature, compilations, nll, probs, synthetic

streamed = cj.calibrators.fit_temperature_streamed
BOTH_PATHS = pytest.mark.parametrize(
    "classes", [4, pytest.param(600, marks=pytest.mark.slow)], ids=["every class", "classes in bins"]
)


def in_batches(*arrays, cuts=(1, 50, 57)):
    return zip(*(np.split(x, cuts) for x in arrays), strict=True)


def outcome(fit):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fitted = fit()
    return fitted.temperature, (int(fitted.status), [str(warning.message) for warning in caught])


@BOTH_PATHS
@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_any_scale_gives_scipys_temperature(classes, scale):
    logits, labels = synthetic(classes=classes)
    expected = scale * best_temperature(lambda t: nll(logits / t, labels))
    assert_allclose(streamed(in_batches(scale * logits, labels)).temperature, expected, rtol=2e-4)


def _cases(logits, labels):
    rng, rows = np.random.default_rng(1), np.arange(len(labels))
    ruled_out = (rng.random(logits.shape) < 0.3) & (logits < logits.max(axis=1, keepdims=True))
    wrong_and_ruled_out = ruled_out & (np.arange(logits.shape[1]) != labels[:, None])
    top, early = logits.argmax(axis=1).astype(np.int32), rows < 50
    flat = np.float32(7.3 * (logits == logits.max(axis=1, keepdims=True)))
    return {
        "weights": (logits, labels, np.float32(rng.exponential(size=len(labels)))),
        "a mask over junk": (np.where(early[:, None], np.nan, logits), np.where(early, -100, labels), ~early),
        "labels on zeros": (np.where(ruled_out, -np.inf, logits), labels),
        "classes masked by -1e9": (np.where(wrong_and_ruled_out, -1e9, logits), labels),
        "classes masked by the least float": (np.where(wrong_and_ruled_out, np.finfo("f").min, logits), labels),
        "a first batch on another scale": (np.where(early[:, None], 1e-6 * logits, logits), labels),
        "mistakes only at the end": (logits, np.where(rows < 110, top, labels)),
        "equal gaps": (flat, np.where(rows % 2, top, labels)),
        "ties": (logits.round(), labels),
        "no mistakes": (logits / 100, top),
        "no mistakes, small weights": (logits / 100, top, np.full(len(labels), 1e-3, np.float32)),
        "worse than chance": (-logits, labels),
        "all equal": (0 * logits, labels),
        "soft labels": (logits, np.float32(probs(logits / 3))),
        "bfloat16": (logits.astype(jnp.bfloat16), labels),
    }


@pytest.mark.slow
@BOTH_PATHS
@pytest.mark.parametrize("name", _cases(*synthetic()))
def test_it_ends_and_warns_as_the_fit_in_memory(classes, name):
    arrays = _cases(*synthetic(classes=classes))[name]
    weights = arrays[2] if len(arrays) == 3 else None
    expected, ending = outcome(lambda: cj.calibrators.fit_temperature(*arrays[:2], weights=weights))
    found, found_ending = outcome(lambda: streamed(in_batches(*arrays)))
    assert found_ending == ending
    assert_allclose(found, expected, rtol=3e-4)


@pytest.mark.slow
def test_leading_axes_and_a_batch_of_several_pieces():
    logits, labels = synthetic(rows=1200, classes=600)
    fitted = streamed([[jnp.asarray(logits.reshape(3, 400, 600)), labels.reshape(3, 400), None]])
    assert_allclose(fitted.temperature, best_temperature(lambda t: nll(logits / t, labels)), rtol=2e-4)
    logits[1100, 5] = np.nan
    with pytest.raises(ValueError, match=r"In batch 0: .* row 300 \(at index \[2, 300\]\) holds nan"):
        streamed([(logits.reshape(3, 400, 600), labels.reshape(3, 400))])


@pytest.mark.slow
def test_a_loader_of_half_precision_tensors():
    torch = pytest.importorskip("torch")
    logits, labels = map(torch.from_numpy, synthetic())
    logits = logits.bfloat16().requires_grad_()
    fitted = streamed(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(logits, labels.long()), 50))
    assert_allclose(fitted.temperature, cj.calibrators.fit_temperature(logits, labels).temperature, rtol=2e-4)


def test_a_batch_is_let_go_before_the_next_is_made_and_its_size_compiles_nothing():
    logits, labels = synthetic()

    def batches(sizes):
        for size in sizes:
            batch = logits[:size].copy()
            reference = weakref.ref(batch)
            yield batch, labels[:size]
            del batch
            assert reference() is None

    streamed(batches([100]))
    with compilations() as compiled:
        streamed(batches(range(101, 110)))
    assert compiled == []


@pytest.mark.slow
@BOTH_PATHS
def test_an_accelerator_sends_back_only_sums(classes):
    logits, labels = synthetic(rows=500, classes=classes)
    batch = jax.device_put((logits, labels))
    with as_on_an_accelerator() as reads:
        fitted = streamed([batch])
    assert max(reads) < len(labels)
    assert_allclose(fitted.temperature, best_temperature(lambda t: nll(logits / t, labels)), rtol=2e-4)


LOGITS, LABELS = GOOD = synthetic()


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        ([], ValueError, "must not be empty"),
        (3, TypeError, "must be an iterable"),
        (GOOD, TypeError, "batch 0: a batch must be .* got ndarray"),
        ([GOOD, {"logits": LOGITS}], TypeError, "batch 1: a batch must be .* got dict"),
        ([GOOD, (LOGITS[:, :3], LABELS)], ValueError, "batch 1: logits must have the first batch's 4 classes"),
        ([GOOD, (LOGITS, LABELS[1:])], ValueError, r"batch 1: labels must have shape \[120\]"),
        ([GOOD, (LOGITS, LABELS + 0.0)], TypeError, "batch 1: labels must be integers"),
        ([GOOD, GOOD, (LOGITS, np.append(LABELS[1:], -100))], ValueError, "batch 2: labels .* row 119 is -100"),
        ([(*GOOD, -np.ones(120))], ValueError, "batch 0: weights must be finite and non-negative"),
        ([(*GOOD, np.zeros(120))] * 2, ValueError, "all are 0 in every batch"),
    ],
)
def test_bad_input_is_named_with_its_batch(batches, error, message):
    with pytest.raises(error, match=message):
        streamed(batches)


def test_it_refuses_to_be_traced():
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(lambda logits: streamed([(logits, LABELS)]))(LOGITS)
