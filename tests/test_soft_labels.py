"""Soft labels mean what the votes behind them would, with each row counted once."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax

import calib_jax as cj
from calib_jax import calibrators, metrics
from support import best_temperature, probs, synthetic

slow = pytest.mark.slow
LOGITS, LABELS = synthetic()
ONE_HOT = np.eye(4, dtype=np.float32)[LABELS]
SHARES = np.float32(np.random.default_rng(3).multinomial(5, probs(LOGITS / 2)) / 5)
# The same evidence with hard labels: a row for each class, weighted by its share.
VOTES = {"logits": LOGITS.repeat(4, axis=0), "labels": np.tile(np.arange(4), 120), "weights": SHARES.ravel()}


def test_nll_brier_and_ece_follow_their_definitions():
    p = probs(LOGITS)
    assert_allclose(metrics.nll(LOGITS, SHARES), -(SHARES * np.log(p)).sum(axis=1).mean(), 1e-5)
    each_class = ((p[:, None] - np.eye(4)) ** 2).sum(axis=2)
    assert_allclose(metrics.brier(LOGITS, SHARES), (SHARES * each_class).sum(axis=1).mean(), 1e-5)
    gaps = p.max(axis=1) - SHARES[np.arange(120), p.argmax(axis=1)]
    ece = np.abs(np.bincount(np.ceil(15 * p.max(axis=1)).astype(int), gaps)).sum() / 120
    assert_allclose(metrics.ece(LOGITS, SHARES), ece, 1e-5)


def totals(logits, labels, weights=None):
    return metrics.Totals.empty(4).update(logits, labels, weights=weights).compute()


@slow
@pytest.mark.parametrize(
    "metric",
    [
        *(metrics.accuracy, metrics.balanced_accuracy, metrics.signed_ece, metrics.deviation_from_calibration),
        *(metrics.reliability, metrics.mce, metrics.classwise_ece, metrics.equal_mass_ece, metrics.smooth_ece),
        *(functools.partial(metrics.calibration_penalty, positive_class=2), totals),
    ],
)
def test_a_metric_is_that_of_the_votes(metric):
    jax.tree.map(functools.partial(assert_allclose, atol=1e-5), metric(LOGITS, SHARES), metric(**VOTES))


@slow
def test_the_band_of_a_curve_counts_rows_and_not_votes():
    curve = metrics.smooth_reliability(np.float32([[2.0, 0]] * 40), [[0.75, 0.25]] * 40, bandwidth=0.05)
    hard = metrics.smooth_reliability(np.float32([[2.0, 0]] * 40), [0, 0, 0, 1] * 10, bandwidth=0.05)
    assert_allclose(curve[:4], hard[:4], atol=1e-5)


def test_the_temperature_minimises_the_cross_entropy():
    expected = best_temperature(lambda t: -(SHARES * log_softmax(LOGITS / t, axis=1)).sum())
    assert_allclose(calibrators.fit_temperature(LOGITS, SHARES).temperature, expected, 1e-4)


def test_one_hot_labels_give_the_hard_result():
    for labels in (ONE_HOT, ONE_HOT.astype(bool)):
        assert metrics.nll(LOGITS, labels) == metrics.nll(LOGITS, LABELS)
        assert_array_equal(*(calibrators.fit_temperature(LOGITS, y)(LOGITS) for y in (labels, LABELS)))


@slow
@pytest.mark.parametrize("name", ["vector", "dirichlet", "structured_matrix", "bayesian"])
def test_a_row_counts_once_in_a_fit(name):
    """Two copies of a row with its two votes are the same evidence as two copies with the votes' shares."""
    fit, other = getattr(calibrators, f"fit_{name}"), np.roll(LABELS, 1)
    other = np.where(np.arange(120) % 4, LABELS, other)
    logits, shares = np.tile(LOGITS, (2, 1)), np.tile((ONE_HOT + np.eye(4)[other]) / 2, (2, 1))
    assert_allclose(probs(fit(logits, shares)(LOGITS)), probs(fit(logits, np.append(LABELS, other))(LOGITS)), atol=3e-3)


def test_bad_shares_are_named_unless_their_row_is_left_out():
    for row, message in (([1, 1, 0, 0], "row 7 sums to 2"), ([1.5, -0.5, 0, 0], "row 7 holds"), (np.nan, "row 7")):
        shares = SHARES.copy()
        shares[7] = row
        with pytest.raises(ValueError, match=message):
            metrics.nll(LOGITS, shares)
        kept = np.arange(120) != 7
        assert_allclose(metrics.nll(LOGITS, shares, weights=kept), metrics.nll(LOGITS[kept], SHARES[kept]), 1e-6)


def test_as_a_loss_under_jit():
    loss = jax.jit(jax.value_and_grad(metrics.nll))
    assert_allclose(loss(LOGITS, SHARES)[1], (probs(LOGITS) - SHARES) / 120, atol=1e-7)
    assert_allclose(loss(LOGITS, ONE_HOT)[0], metrics.nll(LOGITS, LABELS), 1e-6)
    assert all(np.isnan(x).all() for x in loss(LOGITS, 2 * SHARES))
    assert np.isfinite(loss(np.where(SHARES > 0, LOGITS, -np.inf), SHARES)[1]).all()


def test_what_needs_hard_labels_says_so():
    guarantees = functools.partial(cj.conformal.fit, alpha=0.1), functools.partial(cj.referral.certify, max_risk=0.1)
    for function in (*guarantees, metrics.auroc, metrics.calibration_test, calibrators.fit_isotonic):
        with pytest.raises(ValueError, match="needs hard labels"):
            function(LOGITS, SHARES)


def test_fractions_are_never_told_to_become_integers():
    logits, fractions = LOGITS[:, :2], np.full(120, 0.75)
    with pytest.raises(TypeError, match=r"row 0 is 0\.75.*Soft labels") as caught:
        metrics.nll(logits, fractions)
    assert "astype" not in str(caught.value)
    with pytest.raises(TypeError, match="astype"):
        metrics.nll(logits, np.ones(120))


@pytest.mark.parametrize("soft", [False, True])
def test_labels_on_exact_zeros_get_a_warning(soft):
    logits, labels = cj.from_probs([[1, 0]] * 90 + [[0.7, 0.3]] * 30), np.array([1] * 15 + [0] * 93 + [1] * 12)
    labels = [[0.5, 0.5]] * 15 + [[1, 0]] * 75 + [[0.6, 0.4]] * 30 if soft else labels
    with pytest.warns(cj.CalibrationWarning, match="15 of 120 rows.*fit_bayesian"):
        assert_allclose(np.exp(calibrators.fit_temperature(logits, labels)(logits))[-1], [0.6, 0.4], 1e-4)
    calibrators.fit_temperature(logits, labels, weights=np.arange(120) >= 15)


@slow
def test_the_remedy_for_labels_on_zeros_works():
    logits, labels = cj.from_probs([[1, 0]] * 90 + [[0.7, 0.3]] * 30), [1] * 15 + [0] * 93 + [1] * 12
    assert_allclose(np.exp(calibrators.fit_bayesian(logits, labels)(logits))[0, 1], 15 / 90, atol=0.04)


@slow
def test_the_votes_of_cifar10h(shared, real):
    logits, votes = real("cifar10_resnet50_focal_test")[0], np.load(shared / "votes" / "cifar10h.npz")["votes"]
    shares = votes / votes.sum(axis=1, keepdims=True)
    fitted = calibrators.fit_temperature(logits, shares)
    found = metrics.nll(logits, shares), fitted.temperature, metrics.nll(fitted(logits), shares)
    assert_allclose(found, [0.39488, 1.36985, 0.35067], atol=2e-5)
