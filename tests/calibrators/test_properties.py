import warnings

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import calib_jax as cj
from support import FITS, QUICK_FITS, allows, in_tiers, probs, synthetic

LOGITS, LABELS = synthetic()
labels_on_zeros = pytest.mark.filterwarnings("ignore:.* have a label that the logits give probability 0")
ONES = np.ones(120, np.float32)
WITH_ZEROS = np.where(LOGITS < -3, -np.inf, LOGITS)
WITH_ZEROS[:2] = [[0, -np.inf, -np.inf, -np.inf], [0, 0, 0, 0]]
EVERY_FIT = in_tiers(FITS, quick=QUICK_FITS)
ITERATIVE = ("vector", "matrix", "dirichlet", "structured_matrix")


@pytest.mark.parametrize("name", EVERY_FIT)
def test_order_weights_and_padding(name):
    rng = np.random.default_rng(0)
    counts = np.bincount(rng.integers(120, size=120), minlength=120)
    rows = rng.permutation(np.repeat(np.arange(120), counts))
    expected = np.exp(FITS[name](LOGITS[rows], LABELS[rows], weights=ONES)(LOGITS))
    assert_allclose(expected.sum(axis=1), 1, atol=1e-6)
    logits = np.where(counts[:, None] == 0, np.nan, LOGITS)
    labels = np.where(counts == 0, 255, LABELS)
    weighted = FITS[name](logits, labels, weights=counts.astype(np.float32))
    assert_allclose(np.exp(weighted(LOGITS)), expected, atol=2e-3 if name in ITERATIVE else 1e-4)


@labels_on_zeros
@pytest.mark.parametrize("name", EVERY_FIT)
def test_rows_are_independent_and_zero_probabilities_are_legal(name):
    fitted = FITS[name](WITH_ZEROS, LABELS, weights=ONES)
    result = np.exp(fitted(WITH_ZEROS))
    assert_allclose(result.sum(axis=1), 1, atol=1e-6)
    assert_allclose(np.exp(fitted(np.resize(WITH_ZEROS[:6], (120, 4))))[:6], result[:6], atol=1e-6)
    with pytest.raises(ValueError, match="4 classes"):
        fitted(WITH_ZEROS[:, :3])


@labels_on_zeros
@pytest.mark.slow
def test_zero_probabilities_leave_the_gradient_finite():
    @jax.jit
    def gradients(logits, fits):
        return {name: jax.grad(lambda z, f=f: cj.metrics.brier(f(z), LABELS))(logits) for name, f in fits.items()}

    found = gradients(WITH_ZEROS, {name: fit(WITH_ZEROS, LABELS, weights=ONES) for name, fit in FITS.items()})
    assert [name for name in FITS if not np.isfinite(found[name]).all()] == []


@pytest.mark.parametrize(
    "name", in_tiers(["temperature", "ensemble_temperature", "multiclass_isotonic"], quick=["temperature"])
)
@pytest.mark.parametrize(
    "labels",
    [LABELS, pytest.param(LOGITS.argmin(axis=1).astype(np.int32), marks=allows("on a bound"))],
    ids=["usual", "hopeless"],
)
def test_predicted_class_is_kept_in_float32(name, labels):
    close = synthetic(1, rows=3000)[0] * np.logspace(-6, 2, 3000, dtype=np.float32)[:, None]
    close[::2, 3] = np.nextafter(close[::2].max(axis=1), np.float32(np.inf))
    result = FITS[name](LOGITS, labels, weights=ONES)(close)
    assert (result.argmax(axis=1) == close.argmax(axis=1)).all()
    assert (np.exp(result).argmax(axis=1) == close.argmax(axis=1)).all()


@pytest.mark.parametrize("name", in_tiers(["temperature", "ensemble_temperature"], slow=["temperature"]))
def test_temperature_is_differentiable_through_the_fit_also_on_a_bound(name):
    # Scaling the logits scales the best temperature by as much.
    at = jax.jit(jax.value_and_grad(lambda scale, labels: FITS[name](scale * LOGITS / 100, labels).temperature))
    for labels in (LABELS, LOGITS.argmax(axis=1), LOGITS.argmin(axis=1)):
        value, slope = at(1.0, labels)
        assert_allclose(slope, value, rtol=1e-3)


@pytest.mark.parametrize(
    "name",
    in_tiers(["temperature", "ensemble_temperature", "isotonic", "beta", "histogram", "vector"], slow=["temperature"]),
)
def test_float64_mode_leaves_float32_alone(name):
    """The conformance suite's gradients are in float64."""
    expected = probs(FITS[name](LOGITS, LABELS, weights=ONES)(LOGITS))
    with jax.enable_x64():
        result = FITS[name](LOGITS, LABELS)(LOGITS)
    assert result.dtype == np.float32
    assert_allclose(probs(result), expected, atol=2e-3 if name in ITERATIVE else 1e-4)


@pytest.mark.parametrize("name", EVERY_FIT)
@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_any_scale_of_logits_keeps_the_accuracy_or_says_why_not(name, scale):
    labels = np.where(np.arange(120) % 10, LOGITS.argmax(axis=1), LABELS)
    logits = np.float32(scale) * LOGITS
    if (name, scale) == ("histogram", 1e-3):
        with pytest.warns(cj.CalibrationWarning, match="too close together"):
            assert FITS[name](logits, labels, weights=ONES).status == cj.Status.TOO_FLAT
    else:
        fitted = FITS[name](logits, labels, weights=ONES)
        assert fitted.status == cj.Status.CONVERGED and (np.argmax(fitted(logits), axis=1) == labels).mean() > 0.85


@pytest.mark.parametrize("name", in_tiers(["platt", "beta"], quick=["platt"]))
def test_scores_that_differ_by_rounding_alone_are_reported(name):
    with pytest.warns(cj.CalibrationWarning, match="too close together"):
        assert not FITS[name](np.float32(1e-7) * LOGITS, LABELS, weights=ONES).converged


@pytest.mark.slow
@pytest.mark.parametrize("method", cj.calibrators.METHODS.values(), ids=cj.calibrators.METHODS)
@pytest.mark.parametrize("used", [np.arange(120) < 36, (LABELS > 0) | (np.arange(120) < 9)], ids=["all", "one"])
def test_methods_that_fit_each_class_warn_of_too_few_rows(method, used):
    with warnings.catch_warnings(record=True, action="always") as caught:
        fitted = method.fit(LOGITS, LABELS, weights=used.astype(np.float32))
    safe = method.keeps_top_class or method.label == "Bayesian"  # which uses a class term only on evidence
    assert ["too few rows a class" in str(warning.message) for warning in caught] == [True] * (not safe)
    assert fitted.status == (cj.Status.CONVERGED if safe else cj.Status.FEW_ROWS)
    assert getattr(fitted, "converged", True)


@pytest.mark.release
def test_regularisation_may_be_traced():
    def loss(strength):
        return cj.metrics.nll(FITS["vector"](LOGITS, LABELS, regularisation=strength)(LOGITS), LABELS)

    with jax.enable_x64():
        values, slopes = jax.jit(jax.vmap(jax.value_and_grad(loss)))(np.array([0.9, 1.0, 1.1, -1.0]))
    assert_allclose(slopes[1], (values[2] - values[0]) / 0.2, rtol=0.05)
    assert np.isnan(values[3])
    with pytest.raises(ValueError, match="regularisation"):
        loss(-1.0)
