import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import norm

import calib_jax as cj
from calib_jax import metrics
from support import probs, synthetic

LOGITS, LABELS = synthetic()


def events(positive_class):
    p = probs(LOGITS)
    if positive_class is None:
        return p.max(axis=1), p.argmax(axis=1) == LABELS
    return p[:, positive_class], positive_class == LABELS


def reflected_kernel(points, p, width):
    return sum(norm.pdf(points[:, None], side * p[None] + shift, width) for side in (1, -1) for shift in (-2, 0, 2))


@pytest.mark.parametrize("positive_class", [None, 1])
def test_smooth_ece_and_its_curve_follow_the_definition(positive_class):
    (p, happened), points = events(positive_class), (np.arange(2000) + 0.5) / 2000
    width = brentq(lambda w: np.abs(reflected_kernel(points, p, w) @ (happened - p)).mean() / 120 - w, 0.01, 1)
    assert metrics.smooth_ece(LOGITS, LABELS, positive_class=positive_class) == approx(width, abs=1e-4)
    curve = metrics.smooth_reliability(LOGITS, LABELS, positive_class=positive_class)
    kernel, known = reflected_kernel(np.linspace(0, 1, 201), p, width), ~np.isnan(curve.accuracy)
    assert known.mean() > 0.8
    assert_allclose(curve.accuracy[known], (kernel @ happened / kernel.sum(axis=1))[known], atol=2e-3)
    assert_allclose(curve.density, kernel.mean(axis=1), atol=2e-3)


@pytest.mark.slow
def test_the_band_covers_a_calibrated_models_diagonal():
    rng = np.random.default_rng(0)
    p = np.float32(rng.random((200, 300)))
    curves = jax.vmap(lambda *rows: metrics.smooth_reliability(*rows, positive_class=1))(
        cj.from_binary_probs(p), rng.random(p.shape) < p
    )
    covered = ((curves.low <= curves.confidence) & (curves.confidence <= curves.high)).mean()
    assert 0.93 < covered < 0.98


@pytest.mark.parametrize("positive_class", [None, 1])
def test_the_penalty_is_the_mean_over_all_pairs(positive_class):
    p, happened = events(positive_class)
    expected = np.sqrt((happened - p) @ np.exp(-np.abs(p[:, None] - p) / 0.4) @ (happened - p)) / 120
    assert metrics.calibration_penalty(LOGITS, LABELS, positive_class=positive_class) == approx(expected, rel=1e-4)


def test_descending_the_penalty_undoes_over_confidence():
    logits, labels = synthetic(rows=3000)
    slope, log_scale = jax.jit(jax.grad(lambda x: metrics.calibration_penalty(jax.numpy.exp(x) * logits, labels))), 0.0
    for rate in map(optax.linear_schedule(1.0, 0.0, 30), range(30)):
        log_scale -= float(rate * slope(log_scale))
    assert np.exp(log_scale) == approx(0.5, rel=0.1)


def rejections(rows, mean, temperature=1.0, bias=0.0, copies=1, grouped=False):
    """The share of 2,000 sets with p < 0.05, where the true log-odds are N(mean, 1.5^2)."""
    rng = np.random.default_rng(0)
    truth = rng.normal(mean, 1.5, (2000, rows))
    labels, groups = rng.random(truth.shape) < expit(truth), np.arange(rows).repeat(copies) if grouped else None
    logits = cj.from_binary_logits(np.float32(temperature * truth + bias).repeat(copies, axis=1))
    found = jax.vmap(lambda *x: metrics.calibration_test(*x, positive_class=1 if bias else None, groups=groups))(
        logits, labels.repeat(copies, axis=1)
    )
    return float((found.p_value < 0.05).mean())


@pytest.mark.parametrize("rows", [50, 200, 1000])
@pytest.mark.slow
def test_the_test_has_its_size_also_when_mistakes_are_rare(rows):
    assert 0.01 < rejections(rows, 0) < 0.06
    assert rejections(rows, 4) < 0.06 and rejections(rows, 8) < 0.06


@pytest.mark.slow
def test_the_test_finds_real_faults():
    assert rejections(1000, 0, temperature=1.5) > 0.95 and rejections(1000, 0, temperature=1 / 1.5) > 0.95
    assert rejections(200, 0, temperature=2) > 0.9 and rejections(200, 0, bias=0.5) > 0.6


@pytest.mark.slow
def test_repeated_patients_need_their_groups():
    assert rejections(200, 0, copies=5) > 0.5 and rejections(200, 0, copies=5, grouped=True) < 0.06
