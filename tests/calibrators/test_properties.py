import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import calib_jax as cj
from support import FITS, probs, synthetic

LOGITS, LABELS = synthetic()
ONES = np.ones(120, np.float32)
ITERATIVE = ("vector", "matrix", "dirichlet")


@pytest.mark.parametrize("name", FITS)
def test_order_weights_padding_and_transformations(name):
    rng = np.random.default_rng(0)
    counts = np.bincount(rng.integers(120, size=120), minlength=120)
    rows = rng.permutation(np.repeat(np.arange(120), counts))
    expected = np.exp(FITS[name](LOGITS[rows], LABELS[rows], weights=ONES)(LOGITS))
    assert_allclose(expected.sum(axis=1), 1, atol=1e-6)
    logits = np.stack([np.where(counts[:, None] == 0, np.nan, LOGITS), LOGITS[rows]])
    labels = np.stack([np.where(counts == 0, 255, LABELS), LABELS[rows]])
    both = jax.jit(jax.vmap(lambda z, y, w: FITS[name](z, y, weights=w)(LOGITS)))(
        logits, labels, np.stack([counts, ONES])
    )
    assert_allclose(np.exp(both), [expected, expected], atol=2e-3 if name in ITERATIVE else 1e-4)


@pytest.mark.parametrize("name", FITS)
def test_rows_are_independent_and_zero_probabilities_are_legal(name):
    logits = np.where(LOGITS < -3, -np.inf, LOGITS)
    logits[:2] = [[0, -np.inf, -np.inf, -np.inf], [0, 0, 0, 0]]
    fitted = FITS[name](logits, LABELS, weights=ONES)
    result = np.exp(fitted(logits))
    assert_allclose(result.sum(axis=1), 1, atol=1e-6)
    assert_allclose(np.exp(fitted(logits[:6].reshape(2, 3, 4))).reshape(6, 4), result[:6], atol=1e-6)
    assert np.isfinite(jax.grad(lambda z: cj.metrics.brier(fitted(z), LABELS))(logits)).all()
    with pytest.raises(ValueError, match="4 classes"):
        fitted(logits[:, :3])


@pytest.mark.parametrize("name", ["temperature", "ensemble_temperature", "multiclass_isotonic"])
@pytest.mark.parametrize("labels", [LABELS, LOGITS.argmin(axis=1).astype(np.int32)], ids=["usual", "hopeless"])
def test_predicted_class_is_kept_in_float32(name, labels):
    close = synthetic(1, rows=3000)[0] * np.logspace(-6, 2, 3000, dtype=np.float32)[:, None]
    close[::2, 3] = np.nextafter(close[::2].max(axis=1), np.float32(np.inf))
    result = FITS[name](LOGITS, labels, weights=ONES)(close)
    assert (result.argmax(axis=1) == close.argmax(axis=1)).all()
    assert (np.exp(result).argmax(axis=1) == close.argmax(axis=1)).all()


@pytest.mark.parametrize("name", ["temperature", "ensemble_temperature"])
def test_temperature_is_differentiable_through_the_fit(name):
    # Scaling the logits scales the best temperature by as much.
    value, slope = jax.value_and_grad(lambda scale: FITS[name](scale * LOGITS, LABELS).temperature)(1.0)
    assert_allclose(slope, value, rtol=1e-3)


@pytest.mark.parametrize("name", ["temperature", "ensemble_temperature", "isotonic", "beta", "histogram", "vector"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float64_mode(name, dtype):
    expected = probs(FITS[name](LOGITS, LABELS, weights=ONES)(LOGITS))
    with jax.enable_x64():
        result = FITS[name](LOGITS.astype(dtype), LABELS)(LOGITS.astype(dtype))
    assert result.dtype == dtype
    assert_allclose(probs(result), expected, atol=2e-3 if name in ITERATIVE else 1e-4)


@pytest.mark.parametrize("name", FITS)
def test_no_product_uses_an_accelerators_lower_precision(name):
    program = jax.jit(lambda z, y: cj.metrics.ece(FITS[name](z, y, weights=ONES)(z), y)).lower(LOGITS, LABELS).as_text()
    assert [line for line in program.splitlines() if "dot_general" in line and "HIGHEST" not in line] == []
