import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from scipy.stats import binned_statistic, entropy
from sklearn import metrics as sklearn

import calib_jax as cj
from calib_jax import metrics
from support import probs, synthetic

PUBLISHED = {  # accuracy, NLL, Brier, ECE and T in float64, as given with the data
    "cifar10_resnet50_focal_val": (0.9508, 0.16238, 0.07533, 0.01399, 1.06258),
    "cifar10_resnet50_focal_test": (0.9502, 0.17551, 0.08005, 0.01552, 1.08914),
    "cifar10_resnet20": (0.9260, 0.28152, 0.11870, 0.03896, 1.67013),
    "cifar100_resnet20": (0.6883, 1.22526, 0.44525, 0.10339, 1.44025),
    "pneumoniamnist_resnet50": (0.8958, 0.53033, 0.17625, 0.07667, 3.77739),
    "cifar10_members4": (0.9516, 0.14652, 0.07333, 0.01239, 0.91870),
}
LOGITS, LABELS = synthetic()
P = probs(LOGITS)
CONFIDENCE, CORRECT = P.max(axis=1), P.argmax(axis=1) == LABELS


@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.slow
def test_reference_table(real, name):
    logits, labels = real(name)
    logits = cj.ensembles.mean_pool(logits) if logits.ndim == 3 else logits
    ours = [metric(logits, labels) for metric in (metrics.accuracy, metrics.nll, metrics.brier, metrics.ece)]
    assert_allclose([*ours, cj.calibrators.fit_temperature(logits, labels).temperature], PUBLISHED[name], atol=1e-4)


def test_against_scikit_learn_and_scipy():
    assert metrics.balanced_accuracy(LOGITS, LABELS) == approx(sklearn.balanced_accuracy_score(LABELS, P.argmax(1)))
    assert metrics.auroc(LOGITS, LABELS) == approx(sklearn.roc_auc_score(LABELS, P, multi_class="ovr"))
    assert metrics.entropy(LOGITS) == approx(entropy(P, axis=1).mean())
    assert metrics.signed_ece(LOGITS, LABELS) == approx(CONFIDENCE.mean() - CORRECT.mean(), abs=1e-6)


def test_binary_metrics_with_ties():
    p, y = P[:, 0].round(1), LABELS == 0
    assert metrics.auroc(cj.from_binary_probs(p), y) == approx(sklearn.roc_auc_score(y, p))
    deviation = np.mean((y - p) ** 2 - p * (1 - p))
    assert metrics.deviation_from_calibration(cj.from_binary_probs(p), y) == approx(deviation, abs=1e-6)


def test_equal_probabilities_tie_although_their_log_odds_round_differently():
    p = np.random.default_rng(0).multinomial(10, probs(LOGITS / 4)) / 10
    assert metrics.auroc(cj.from_probs(p), LABELS) == approx(sklearn.roc_auc_score(LABELS, p, multi_class="ovr"))


def binned(p, outcome):
    count, confidence, accuracy = (
        binned_statistic(p, x, statistic, bins=15, range=(0, 1)).statistic
        for x, statistic in ((p, "count"), (p, "mean"), (outcome.astype(float), "mean"))
    )
    return count, confidence, accuracy, np.nan_to_num(np.abs(confidence - accuracy))


def test_binned_errors():
    count, confidence, accuracy, gaps = binned(CONFIDENCE, CORRECT)
    assert_allclose(metrics.reliability(LOGITS, LABELS), [count, confidence, accuracy], rtol=1e-6)
    assert metrics.mce(LOGITS, LABELS) == approx(gaps.max(), abs=1e-6)
    many = count > 1
    squares = gaps[many] ** 2 - (accuracy * (1 - accuracy))[many] / (count[many] - 1)
    assert metrics.debiased_ece(LOGITS, LABELS) == approx(np.sqrt(count[many] @ squares / 120), abs=1e-6)
    by_class = [binned(P[:, c], c == LABELS) for c in range(4)]
    assert metrics.classwise_ece(LOGITS, LABELS) == approx(np.mean([b[0] @ b[3] / 120 for b in by_class]), abs=1e-6)
    equal_bins = (CONFIDENCE - CORRECT)[CONFIDENCE.argsort()].reshape(15, 8)
    assert metrics.equal_mass_ece(LOGITS, LABELS) == approx(np.abs(equal_bins.mean(axis=1)).mean(), abs=1e-6)


def test_retention_and_risk_coverage():
    kept = metrics.retention(LOGITS, LABELS, [0.55, 0.95, 1.0])
    assert kept.count.tolist() == [(t < CONFIDENCE).sum() for t in (0.55, 0.95, 1)]
    assert_allclose(kept.accuracy, [CORRECT[CONFIDENCE > 0.55].mean(), CORRECT[CONFIDENCE > 0.95].mean(), np.nan], 1e-6)
    risks = np.cumsum(~CORRECT[np.argsort(-CONFIDENCE)]) / np.arange(1, 121)
    expected = [np.arange(1, 121) / 120, risks, np.sort(CONFIDENCE)[::-1]]
    assert_allclose(metrics.risk_coverage(LOGITS, LABELS), expected, atol=1e-6)
    assert metrics.aurc(LOGITS, LABELS) == approx(risks.mean())
    with pytest.raises(ValueError, match="fractions"):
        metrics.retention(LOGITS, LABELS, [55])


def test_a_million_equal_rows_do_not_drift():
    logits, labels = cj.from_binary_probs(np.full(1_000_000, 0.97)), np.ones(1_000_000, int)
    assert metrics.ece(logits, labels, num_bins=10) == approx(0.03, abs=1e-6)
    assert metrics.nll(logits, labels) == approx(-np.log(0.97), abs=1e-6)


@pytest.mark.parametrize("classes", [2, 16, 17, 300])
def test_the_first_of_tied_top_classes_is_the_prediction(classes):
    logits = np.random.default_rng(0).choice([-np.inf, -3, 5, 5 + 1e-6], (200, classes)).astype(np.float32)
    logits[:, -1] = 5
    assert metrics.accuracy(logits, logits.argmax(axis=1)) == 1
