import functools

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import log_softmax, logsumexp

import calib_jax as cj
from calib_jax.calibrators import _bayesian_model as model
from calib_jax.calibrators import _bayesian_posterior as laplace
from calib_jax.calibrators import fit_bayesian, fit_temperature
from experiments.benchmarks import which_method
from support import allows, in_tiers, nll, probs, synthetic

LOGITS, LABELS = synthetic()
ONES = np.ones(120, np.float32)
TEST = synthetic(1, rows=3000)


def test_mode_and_evidence_match_scipy_and_a_grid():
    """A member with an overall slope and two biases, whose evidence is a sum over a grid."""
    logits, labels = synthetic(classes=2)
    log_probs = log_softmax(logits.astype(float), axis=1)

    def loss(point):
        z = np.exp(-0.25 + 0.4 * point[0]) * log_probs + 0.6 * point[1:]
        return 120 * nll(z, labels) + point @ point / 2

    rows = model.Rows(np.float32(-log_probs.T), ONES[None], labels[None], ONES[None])
    spreads = np.full((8, 1), 0.4, np.float32), np.full((2, 1), 0.6, np.float32)
    found = jax.jit(laplace.posterior)(laplace.Problem(np.float32(-0.25), *spreads, rows, np.float32(32)), 0.0)
    mode = minimize(loss, np.zeros(3)).x
    assert_allclose(found.nodes.slopes[3], np.exp(-0.25 + 0.4 * mode[0]), rtol=5e-3)
    assert_allclose(found.nodes.class_terms[3, :, 0], 0.6 * mode[1:], atol=5e-3)
    grid = np.stack(np.meshgrid(*[np.arange(-4.5, 4.6, 0.45)] * 3), axis=-1).reshape(-1, 3)
    exact = logsumexp([-loss(point) for point in grid]) + 3 * np.log(0.45 / np.sqrt(2 * np.pi))
    assert logsumexp(found.log_evidence) - np.log(2 * np.pi) / 2 == pytest.approx(exact, abs=0.05)


def test_a_bias_moves_the_weight_to_members_that_have_one():
    plain, biased = (fit_bayesian(z, LABELS, weights=ONES) for z in (LOGITS, LOGITS + np.float32([[6, 0, 0, 0]])))
    curves = [sum(fit.member_weights[name] for name in ("calibrated", "typical", "wild")) for fit in (plain, biased)]
    assert curves[0] > 0.5 and curves[1] < 0.01
    assert nll(biased(TEST[0] + np.float32([[6, 0, 0, 0]])), TEST[1]) < 1.05 * nll(TEST[0] / 2, TEST[1])


@pytest.mark.slow
def test_the_top_class_is_kept_on_request():
    close = TEST[0] * np.logspace(-6, 2, 3000, dtype=np.float32)[:, None]
    fitted = fit_bayesian(LOGITS + np.float32([[6, 0, 0, 0]]), LABELS, keep_top_class=True)
    assert (fitted(close).argmax(axis=1) == close.argmax(axis=1)).all()


@pytest.mark.parametrize("scale", [0.01, 100])
def test_the_scale_of_the_logits_costs_little(scale):
    ours, scaled = (fit(np.float32(scale) * LOGITS, LABELS, weights=ONES) for fit in (fit_bayesian, fit_temperature))
    assert nll(ours(scale * TEST[0]), TEST[1]) < 1.02 * nll(scaled(scale * TEST[0]), TEST[1])


@pytest.mark.parametrize("zero", [-np.inf, np.log(1e-38)])
def test_hard_zeros_cost_little(zero):
    def rounded(logits):
        return np.float32(np.where(probs(logits) < 0.005, zero, log_softmax(logits, axis=1)))

    fitted = fit_bayesian(rounded(LOGITS), LABELS, weights=ONES)
    assert nll(fitted(rounded(TEST[0])), TEST[1]) < 1.05 * nll(TEST[0] / 2, TEST[1])


@pytest.mark.release
def test_a_thousand_classes_in_memory_that_is_linear_in_the_rows():
    logits, labels = synthetic(rows=1200, classes=1000)
    fitted = fit_bayesian(logits[:200], labels[:200])
    assert fitted.converged and nll(fitted(logits[200:]), labels[200:]) < 1.01 * nll(logits[200:] / 2, labels[200:])
    shapes = jax.ShapeDtypeStruct((50_000, 1000), np.float32), jax.ShapeDtypeStruct((50_000,), np.int32)
    assert jax.jit(fit_bayesian).lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 10 * 4 * 50_000_000


@pytest.mark.parametrize("name", in_tiers(["bayesian", "structured-matrix", "vector"], slow=["vector"]))
@allows("weights count as rows")
def test_large_arrays_under_vmap_give_what_weights_give(name):
    """XLA fuses differently from a few thousand entries up, and has got a centring wrong there."""
    fit = cj.calibrators.METHODS[name].fit
    many = jax.vmap(fit, (0, None))(np.stack([np.tile(LOGITS, (80, 1))] * 2), np.tile(LABELS, 80))
    expected = np.exp(fit(LOGITS, LABELS, weights=80 * ONES)(LOGITS))
    assert_allclose(np.exp(jax.tree.map(lambda x: x[1], many)(LOGITS)), expected, atol=1e-2)


@pytest.mark.release
def test_it_beats_temperature_scaling_on_twelve_real_classifiers(shared):
    """At 50 rows. Each size compiles for each classifier, so the larger ones are left to the benchmark."""
    fits = {name: which_method.FITS[name] for name in ("TS", "uncalibrated", "Bayesian")}
    measure = functools.partial(which_method.measure, fits=fits, draws={50: 20})
    results = pd.concat(map(measure, sorted((shared / "classifiers").glob("*.npz"))))
    summary = which_method.summarise(results).loc["Bayesian"]
    assert summary["mean"][50] <= 0.89 and summary.worst[50] <= 1.02 and summary.harm[50] <= 0.02
