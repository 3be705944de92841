import functools

import jax
import numpy as np
import pytest
from pytest import approx
from scipy.stats import beta

import calib_jax as cj
from calib_jax._core.solvers.binomial import upper_bound
from calib_jax.referral import certify

TRIALS = 1000


@pytest.mark.parametrize(("errors", "rows"), [(0, 59), (1, 10), (3, 200), (40, 1000), (450, 1000), (49_000, 10**6)])
def test_bound_is_clopper_pearson(errors, rows):
    ours = upper_bound(np.float32(errors), np.float32(rows), np.log(0.01), False, rows)
    assert ours == approx(beta.ppf(0.99, errors + 1, rows - errors), rel=1e-4)


# The error rate at a rank u in [0, 1] of confidence, and the risk of accepting everything above u.
WORLDS = {
    "calibrated": (lambda u: 0.3 * (1 - u), lambda u: 0.15 * (1 - u)),
    "just too risky everywhere": (lambda u: 0.102 + 0 * u, lambda u: 0.102 + 0 * u),
    "worst when most confident": (lambda u: 0.02 + 0.15 * u, lambda u: 0.095 + 0.075 * u),
}


def simulate(world, patients, rows_each, grouped):
    """The share of validation sets whose certificate is wrong, and the mean coverage."""
    error_rate, risk_above = WORLDS[world]
    rng = np.random.default_rng(0)
    rank = rng.random((TRIALS, patients)).repeat(rows_each, axis=1)
    wrong = rng.random((TRIALS, patients)).repeat(rows_each, axis=1) < error_rate(rank)
    groups = np.arange(patients).repeat(rows_each) if grouped else None
    found = jax.vmap(functools.partial(certify, max_risk=0.1, groups=groups))(cj.from_binary_logits(6 * rank), ~wrong)
    true_risk = risk_above(np.clip(found.log_odds / 6, 0, 1))
    return np.mean(found.certified & (true_risk > 0.1)), float(found.coverage.mean())


@pytest.mark.parametrize("world", WORLDS)
def test_guarantee_holds_in_simulation(world):
    failures, coverage = simulate(world, 1200, 1, grouped=False)
    assert failures <= 0.05
    if world == "calibrated":  # where the best possible coverage is 2/3
        assert 0.35 < coverage < 2 / 3


@pytest.mark.slow
def test_guarantee_needs_groups_when_rows_repeat():
    assert simulate("just too risky everywhere", 100, 12, grouped=False)[0] > 0.2
    assert simulate("just too risky everywhere", 100, 12, grouped=True)[0] <= 0.05
    failures, coverage = simulate("calibrated", 600, 2, grouped=True)
    assert failures <= 0.05 and coverage > 0.1


def test_threshold_coverage_and_accepts_agree_on_real_logits(real):
    logits, labels = real("cifar10_resnet20")
    found = certify(logits, labels, max_risk=0.03)
    kept = cj.metrics.retention(logits, labels, found.threshold)
    assert found.certified and 1 - kept.accuracy < found.risk_bound <= 0.03
    assert kept.count / len(labels) == approx(found.coverage) == found.accepts(logits).mean()
    assert certify(logits[::-1], labels[::-1], max_risk=0.03).threshold == found.threshold
    assert "shifted site" in str(found)


def test_tied_rows_are_accepted_or_referred_together():
    logits = cj.from_binary_probs([0.99] * 300 + [0.7] * 300)
    found = certify(logits, [1] * 500 + [0] * 100, max_risk=0.05)
    assert found.coverage == approx(0.5) and 0.7 < found.threshold < 0.99


@pytest.mark.slow
def test_says_how_much_data_it_would_take():
    logits, labels = np.float32([[3, 0]] * 200), np.arange(200) < 6
    found = certify(logits, labels, max_risk=0.05)
    assert not found.certified and not found.accepts(logits).any() and found.coverage == 0
    times = int(np.ceil(found.needed_units / 200)) + 2
    assert certify(np.tile(logits, (times, 1)), np.tile(labels, times), max_risk=0.05).certified
    assert "unlikely to help" in str(certify(logits, np.arange(200) < 60, max_risk=0.05))


def test_groups_are_the_unit_eagerly_and_under_jit():
    logits, labels, patients = np.float32([[3, 0]] * 200), np.zeros(200, int), np.arange(200) // 5 * 7
    named = certify(logits, labels, max_risk=0.05, groups=[f"p{i}" for i in patients])
    traced = jax.jit(lambda groups: certify(logits, labels, max_risk=0.05, groups=groups))(patients)
    assert named.units == traced.units == 40 and not named.certified and "40 groups" in str(named)


def test_bad_input_certifies_nothing():
    logits, labels = np.float32([[3, 0]] * 199 + [[np.nan, 0]]), np.zeros(200, int)
    found = jax.jit(functools.partial(certify, max_risk=0.05))(logits, labels)
    assert not found.certified and np.isnan(found.threshold)
    with pytest.raises(ValueError, match="max_risk"):
        certify(logits, labels, max_risk=5)
