"""Inputs that other calibration libraries get wrong, with answers worked out in NumPy and SciPy."""

import contextlib

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from sklearn.metrics import roc_auc_score

import calib_jax as cj
from calib_jax import metrics
from calib_jax.calibrators import fit_temperature
from support import FITS, in_tiers, padded, probs

binary = cj.from_binary_probs
slow = pytest.mark.slow
EVERY_FIT = in_tiers(list(FITS), slow=["temperature", "bayesian", "isotonic"])
# A few rows show these cases best, and many methods rightly warn of so few.
few_rows = pytest.mark.filterwarnings("ignore:This method fits each class, and has too few rows")


def test_confidence_of_exactly_one():
    assert metrics.ece(binary([0.82, 1]), [1, 0], num_bins=5) == approx(0.41)
    assert metrics.mce(binary([0.82, 1]), [1, 0], num_bins=5) == approx(0.41)


@pytest.mark.parametrize("x64", [False, pytest.param(True, marks=pytest.mark.release)])
@slow
def test_value_on_a_bin_edge(x64):
    with jax.enable_x64(x64):
        assert metrics.ece(binary([0.7, 0.65]), [0, 1], num_bins=10) == approx(0.175, abs=1e-6)
        for bins in (10, 15, 20, 100):
            edges = np.arange(bins // 2 + 1, bins + 1) / bins
            logits, labels = cj.from_probs(np.stack([1 - edges, edges], 1)), np.ones(len(edges), int)
            assert (metrics.reliability(logits, labels, num_bins=bins).count[bins // 2 :] == 1).all()
            assert metrics.retention(logits, labels, edges).count.tolist() == list(range(len(edges)))[::-1]


def test_bins_use_mean_confidence_not_their_centre():
    assert metrics.ece(binary([0.91, 0.93]), [1, 1], num_bins=10) == approx(0.08, abs=1e-6)


@slow
def test_empty_bins_are_neither_counted_nor_drawn():
    from matplotlib.figure import Figure

    logits, labels = binary([0.55, 0.58, 0.72]), [1, 0, 1]
    table = metrics.reliability(logits, labels, num_bins=10)
    assert np.flatnonzero(table.count).tolist() == np.flatnonzero(~np.isnan(table.accuracy)).tolist() == [5, 7]
    ax = cj.plots.reliability(Figure().subplots(), logits, labels, num_bins=10)
    assert_allclose(ax.lines[-1].get_xydata(), [[0.565, 0.5], [0.72, 1]], rtol=1e-6)


@pytest.mark.parametrize("labels", [[0] * 2 + [1] * 8, [1] * 8 + [0] * 2])
def test_ties_in_equal_mass_bins(labels):
    assert metrics.equal_mass_ece(binary([0.8] * 10), labels, num_bins=5) == approx(0, abs=1e-6)


def test_two_meanings_of_binary_ece():
    logits, labels = binary([0.2, 0.2, 0.8, 0.8]), [1, 0, 1, 1]
    assert metrics.ece(logits, labels, num_bins=5) == approx(0.05, abs=1e-6)
    assert metrics.ece(logits, labels, num_bins=5, positive_class=1) == approx(0.25, abs=1e-6)


@slow
def test_logits_that_look_like_probabilities():
    logits, empty = cj.from_binary_logits([0.6, -2]), metrics.Totals.empty(2)
    assert metrics.brier(logits, [1, 0]) == approx(0.139768, abs=1e-6)
    assert empty.update(logits[:1], [1]).update(logits[1:], [0]).compute()["brier"] == approx(0.139768, abs=1e-6)


def test_padding():
    logits, labels = cj.from_probs([[0.9, 0.1], [0.6, 0.4], [np.nan, np.nan]]), [0, 1, 255]
    assert metrics.ece(logits, labels, num_bins=5, weights=[1, 1, 0]) == approx(0.35)
    assert metrics.nll(logits, labels, weights=[1, 1, 0]) == approx(0.510826)
    with pytest.raises(ValueError, match="row 2"):
        metrics.ece(logits, labels, num_bins=5)


@pytest.mark.parametrize(
    ("logits", "labels", "weights", "temperature", "output"),
    [
        (cj.from_binary_logits([4.0] * 4), [1, 1, 1, 0], None, 3.64096, [0.25, 0.75]),
        (cj.from_probs([[0.95, 0.05]] * 4), [0, 0, 0, 1], None, 2.68014, [0.75, 0.25]),
        ([[4, 0]] * 2, [0, 1], [3, 1], 3.64096, [0.75, 0.25]),
        ([[0.3, 0]] * 4, [0, 0, 0, 1], None, 0.27307, [0.75, 0.25]),
        ([[60.0, 0]] * 4, [0, 0, 0, 1], None, 54.61435, [0.75, 0.25]),
        ([[6e-7, 0]] * 4, [0, 0, 0, 1], None, 54.61435e-8, [0.75, 0.25]),
        ([[6e9, 0]] * 4, [0, 0, 0, 1], None, 54.61435e8, [0.75, 0.25]),
        ([[4.0, 0, 0]] * 4, [0, 0, 0, 2], None, 2.23244, [0.75, 0.125, 0.125]),
        ([[4.0, 0, -np.inf]] * 4, [0, 0, 0, 1], None, 3.64096, [0.75, 0.25, 0]),
        ([[4.0, 0, np.finfo(np.float32).min]] * 4, [0, 0, 0, 1], None, 3.64096, [0.75, 0.25, 0]),
    ],
)
@pytest.mark.parametrize("as_ensemble", [False, pytest.param(True, marks=pytest.mark.release)])
def test_known_temperatures(logits, labels, weights, temperature, output, as_ensemble):
    logits = np.asarray(logits, np.float32)
    if as_ensemble:
        joint = cj.ensembles.fit_joint(logits[None], labels, weights=weights)
        assert joint.temperature == approx(temperature, rel=1e-4)
        return
    fitted = fit_temperature(logits, labels, weights=weights)
    assert fitted.temperature == approx(temperature, rel=2e-5) and not fitted.at_bound
    assert_allclose(np.exp(fitted(logits)[0]), output, atol=1e-5)


@pytest.mark.parametrize("name", ["temperature", pytest.param("ensemble_temperature", marks=slow)])
def test_worse_than_chance(name):
    logits = np.float32([[0, 2]] * 4)
    with pytest.warns(cj.CalibrationWarning, match="bound"):
        fitted = FITS[name](logits, [0, 0, 0, 1])
    assert fitted.at_bound and 0 < fitted.temperature < np.inf
    assert (np.exp(fitted(logits)).argmax(axis=1) == 1).all()


@few_rows
@pytest.mark.parametrize("name", EVERY_FIT)
def test_separable_validation_set(name):
    has_temperature = name in ("temperature", "ensemble_temperature", "chain")
    with pytest.warns(cj.CalibrationWarning, match="bound") if has_temperature else contextlib.nullcontext():
        fitted = FITS[name](**padded(binary([0.1, 0.3, 0.7, 0.9]), [0, 0, 1, 1]))
    assert np.isfinite(fitted(binary([0.001, 0.1, 0.9, 0.999] * 30))).all()
    assert "temperature" not in name or fitted.at_bound


@few_rows
@pytest.mark.parametrize("name", EVERY_FIT)
def test_class_missing_from_validation_stays_possible(name):
    rows = padded(np.float32([[4, 0, 0, 0]] * 4), [0, 0, 0, 2])
    result = probs(FITS[name](**rows)(rows["logits"]))
    assert (result[:, 1] > 1e-3).all() and (result.argmax(axis=1) == 0).all()


@few_rows
@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4], [4, 3, 2, 1, 0], [2, 4, 1, 0, 3]])
@slow
def test_tied_scores_in_isotonic(order):
    x, y = np.array([0.2, 0.5, 0.5, 0.5, 0.8]), np.array([0, 1, 0, 0, 1])
    fitted = FITS["isotonic"](binary(x[order]), y[order])
    result = probs(fitted(binary([0.01, 0.2, 0.35, 0.5, 0.8, 0.99])))[:, 1]
    assert_allclose((result - fitted.smoothing / 2) / (1 - fitted.smoothing), [0, 0, 1 / 6, 1 / 3, 1, 1], atol=1e-6)


@slow
def test_saturation():
    logits, labels = cj.from_binary_logits([20.0, 22, 25, 30]), [0, 1, 0, 1]
    assert metrics.auroc(logits, labels) == approx(0.75)
    assert metrics.aurc(logits, labels) == approx((0 + 1 / 2 + 1 / 3 + 1 / 2) / 4)


def test_pooling_logits_or_probabilities():
    logits = np.float32([[[2, -1]], [[-2, -3]]])
    assert np.exp(cj.ensembles.mean_pool(logits))[0, 0] == approx(0.841816)
    assert np.exp(cj.ensembles.logit_pool(logits))[0, 0] == approx(0.880797)


def test_column_order_counts_not_the_alphabet(tmp_path):
    (tmp_path / "a.csv").write_text("melanoma,benign,label\n.9,.1,melanoma\n.2,.8,benign\n")
    read = cj.predictions.read(tmp_path / "a.csv")
    assert metrics.accuracy(read.logits, read.labels) == 1
    assert metrics.nll(read.logits, read.labels) == approx(0.164252, abs=1e-6)


@slow
def test_too_few_rows_for_a_promise():
    def certify(rows):
        return cj.referral.certify(np.float32([[3, 0]] * rows), [0] * rows, max_risk=0.05)

    assert not certify(40).certified and "59 is the least" in str(certify(40))
    assert [bool(certify(rows).certified) for rows in (58, 59, 100)] == [False, True, True]


def test_one_sigmoid_column_gets_advice_that_works():
    scores, labels = np.float32([[2], [-1], [3]]), [1, 0, 0]
    with pytest.raises(ValueError, match=r"from_binary_logits\(scores\[\.\.\., 0\]\)"):
        metrics.accuracy(scores, labels)
    for logits in (cj.from_binary_logits(scores[..., 0]), cj.from_binary_logits(scores)):
        assert metrics.accuracy(logits, labels) == approx(2 / 3)


@pytest.mark.release
def test_dense_scores_do_not_chain_into_one_tie():
    rng = np.random.default_rng(0)
    odds = rng.normal(-4, 0.004, 200_000).astype(np.float32)
    labels = rng.random(len(odds)) < 0.1 + 15 * (odds + 4)
    logits = np.stack([0 * odds, odds], axis=1)
    assert metrics.auroc(logits, labels) == approx(roc_auc_score(labels, odds), abs=1e-4)
    risks = np.cumsum(labels[np.argsort(odds)]) / np.arange(1, len(odds) + 1)
    assert metrics.aurc(logits, labels) == approx(risks.mean(), abs=1e-4)


@slow
def test_shared_isotonic_regression_keeps_the_order():
    for odds, labels in (
        (np.log(np.arange(1, 7) / np.arange(9, 3, -1)), [0, 0, 1, 0, 1, 1]),
        (np.array([-60, -30, -0.1, 0.1, 25, 26]), [1, 0, 0, 1, 1, 0]),
    ):
        logits = cj.from_binary_logits(odds)
        calibrated = FITS["multiclass_isotonic"](logits, labels)(logits)
        assert (np.diff(calibrated[:, 1] - calibrated[:, 0]) > 0).all()
        assert metrics.auroc(calibrated, labels) == approx(roc_auc_score(labels, odds))


def test_probabilities_too_small_for_float32_keep_their_order():
    assert_allclose(cj.from_probs([[1e-60, 1], [1e-50, 1]])[:, 0], np.log([1e-60, 1e-50]), rtol=1e-6)
