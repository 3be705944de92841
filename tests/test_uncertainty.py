import numpy as np
from numpy.testing import assert_allclose
from pytest import approx
from scipy import stats

import calib_jax as cj
from calib_jax.uncertainty import bootstrap, ece_floor
from support import probs, synthetic

LOGITS, LABELS = synthetic(rows=400)


def gain(before, after, labels, *, weights):
    return cj.metrics.nll(before, labels, weights=weights) - cj.metrics.nll(after, labels, weights=weights)


def test_paired_interval_matches_scipy():
    gains = np.log(probs(LOGITS / 2) / probs(LOGITS))[np.arange(400), LABELS]
    expected = stats.bootstrap((gains,), np.mean, method="percentile", random_state=0).confidence_interval
    assert_allclose(
        bootstrap(gain, LOGITS, LOGITS / 2, LABELS, num_resamples=4000), [gains.mean(), *expected], atol=6e-3
    )


def test_repeating_a_patient_does_not_narrow_the_interval():
    rows = np.arange(400).repeat(5)
    assert_allclose(
        bootstrap(cj.metrics.nll, LOGITS[rows], LABELS[rows], groups=rows),
        bootstrap(cj.metrics.nll, LOGITS, LABELS),
        rtol=1e-5,
    )


def test_floor_is_the_mean_deviation_of_a_binomial():
    expected = stats.binom(400, 0.8).expect(lambda hits: np.abs(hits / 400 - 0.8))
    assert ece_floor(cj.from_binary_probs([0.8] * 400), num_draws=4000) == approx(expected, rel=0.05)
