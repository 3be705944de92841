import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from scipy import stats
from scipy.special import logit, logsumexp
from scipy.stats import entropy
from sklearn.metrics import roc_auc_score, roc_curve

import calib_jax as cj
from calib_jax.uncertainty import bootstrap, ece_floor
from support import allows, compilations, members, probs, synthetic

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


def test_a_statistic_that_reads_a_variable_is_read_anew():
    temperature = 1.0

    def statistic(logits, labels, *, weights):
        return cj.metrics.nll(logits / temperature, labels, weights=weights)

    bootstrap(statistic, LOGITS, LABELS)
    temperature = 2.0
    assert_allclose(bootstrap(statistic, LOGITS, LABELS), bootstrap(cj.metrics.nll, LOGITS / 2, LABELS), rtol=1e-5)
    with compilations() as compiled:
        bootstrap(functools.partial(statistic), LOGITS, LABELS)
    assert compiled == []


@allows("under 5 rows or groups")
def test_a_rare_class_stays_in_a_mean_over_classes():
    logits, labels = np.float32([[2, 0]] * 400), (np.arange(400) < 2).astype(int)
    assert_allclose(bootstrap(cj.metrics.balanced_accuracy, logits, labels), [0.5] * 3)
    assert bootstrap(cj.metrics.accuracy, logits, labels).high == 1


def test_images_are_resampled_whole():
    pixels = LOGITS[:, None].repeat(3, axis=1), LABELS[:, None].repeat(3, axis=1)
    assert_allclose(bootstrap(cj.metrics.nll, *pixels), bootstrap(cj.metrics.nll, LOGITS, LABELS), rtol=1e-5)


def test_intervals_that_mislead_say_so():
    with pytest.warns(cj.CalibrationWarning, match="at least 5"):
        assert np.isnan(bootstrap(cj.metrics.nll, LOGITS, LABELS, groups=np.zeros(400))[1:]).all()
    with pytest.warns(cj.CalibrationWarning, match="lies too high"):
        bootstrap(functools.partial(cj.metrics.ece, num_bins=5), LOGITS, LABELS, num_resamples=2)
    with pytest.warns(cj.CalibrationWarning, match=r"NaN in 3\d\d of 1,000 resamples, which were left out"):
        assert bootstrap(lambda x, *, weights: x[0] * weights[0] / weights[0], np.ones(400)).low == 1


def test_a_users_statistic_gets_one_weight_for_each_position_of_the_first_axis():
    def first_pixel(logits, labels, *, weights):
        return cj.metrics.nll(logits[:, 0], labels[:, 0], weights=weights)

    assert_allclose(
        bootstrap(first_pixel, LOGITS[:, None], LABELS[:, None]), bootstrap(cj.metrics.nll, LOGITS, LABELS), 1e-5
    )


def test_the_parts_of_uncertainty_and_the_scores_match_scipy():
    logits = members()[0]
    logits[:, :9, 0], logits[0, :20, 1] = -np.inf, -np.inf
    p = probs(logits)
    total, aleatoric = entropy(p.mean(axis=0), axis=-1), entropy(p, axis=-1).mean(axis=0)
    np.testing.assert_allclose(cj.uncertainty.decompose(logits), [total, aleatoric, total - aleatoric], atol=2e-6)
    for score, expected in {
        "confidence": -logit(p.mean(axis=0).max(axis=-1)),
        "entropy": total,
        "energy": -logsumexp(logits, axis=-1).mean(axis=0),
        "disagreement": total - aleatoric,
    }.items():
        np.testing.assert_allclose(cj.uncertainty.unfamiliarity(logits, score=score, members=True), expected, atol=1e-5)


@pytest.mark.parametrize("score", ["confidence", "entropy"])
def test_scores_still_rank_rows_whose_confidence_rounds_to_one(score):
    assert (np.diff(cj.uncertainty.unfamiliarity(cj.from_binary_logits([40.0, 30, 25, 20]), score=score)) > 0).all()


def test_scores_that_would_say_nothing_are_reported():
    with pytest.warns(cj.CalibrationWarning, match="own logits"):
        cj.uncertainty.unfamiliarity(np.log([[0.2, 0.8]]), score="energy")
    with pytest.raises(ValueError, match="members=True"):
        cj.uncertainty.unfamiliarity(members()[0], score="disagreement")


@pytest.mark.parametrize("decimals", [1, 6])
def test_detection_matches_sklearn(decimals):
    rng = np.random.default_rng(0)
    familiar, unfamiliar = (np.float32(rng.normal(mean, 1, size).round(decimals)) for mean, size in ((0, 200), (2, 90)))
    is_familiar, scores = np.arange(290) < 200, -np.concatenate([familiar, unfamiliar])
    fpr, tpr, _ = roc_curve(is_familiar, scores, drop_intermediate=False)
    expected = roc_auc_score(is_familiar, scores), fpr[np.argmax(tpr >= 0.95)]
    np.testing.assert_allclose(cj.uncertainty.detection(familiar, unfamiliar), expected, atol=1e-6)
