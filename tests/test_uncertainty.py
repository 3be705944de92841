import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from scipy import stats
from scipy.special import logit, logsumexp
from scipy.stats import entropy
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

import calib_jax as cj
from calib_jax.uncertainty import bootstrap, ece_floor
from support import compilations, members, nll, probs, synthetic

LOGITS, LABELS = synthetic(rows=400)


def gain(before, after, labels, *, weights):
    return cj.metrics.nll(before, labels, weights=weights) - cj.metrics.nll(after, labels, weights=weights)


def test_paired_interval_matches_scipy():
    gains = np.log(probs(LOGITS / 2) / probs(LOGITS))[np.arange(400), LABELS]
    expected = stats.bootstrap((gains,), np.mean, method="percentile", random_state=0).confidence_interval
    assert_allclose(
        bootstrap(gain, LOGITS, LOGITS / 2, LABELS, num_resamples=4000), [gains.mean(), *expected], atol=6e-3
    )


@pytest.mark.slow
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


def test_a_class_of_two_rows_gets_no_interval_and_a_share_gets_clopper_and_pearsons():
    logits, labels = np.float32([[2, 0, 0, 0]] * 400), np.int32(np.arange(400) < 2)
    with pytest.warns(cj.CalibrationWarning, match="Class 1 has under 5"):
        assert_allclose(bootstrap(cj.metrics.balanced_accuracy, logits, labels), [0.5, np.nan, np.nan])
    for misses in (0, 2):
        expected = stats.binomtest(400 - misses, 400).proportion_ci()
        assert_allclose(bootstrap(cj.metrics.accuracy, logits, labels * misses // 2)[1:], expected, atol=2e-3)


def test_a_wrapped_metric_gets_no_narrower_interval_than_the_metric():
    logits, labels = LOGITS[:, :2], np.int32(np.arange(400) < 8)
    with pytest.warns(cj.CalibrationWarning, match="rests on the 8 rows or groups of class 1"):
        assert np.isnan(bootstrap(lambda *x, weights: cj.metrics.auroc(*x, weights=weights), logits, labels).low)
    with pytest.warns(cj.CalibrationWarning, match="inflates"):
        assert np.isnan(bootstrap(jax.jit(functools.partial(cj.metrics.mce, num_bins=5)), LOGITS, LABELS).low)
    assert np.isfinite(bootstrap(gain, logits, logits / 2, labels)).all()


def coverage(statistic, draw, truth):
    intervals = [
        bootstrap(statistic, *arrays, **options, num_resamples=300) for *arrays, options in map(draw, range(200))
    ]
    return np.mean([low <= truth <= high for _, low, high in intervals])


def calibrated(seed, rows, classes):
    rng = np.random.default_rng(seed)
    logits = np.float32(rng.normal(0, 2.5, (rows, classes)))
    return logits, np.int32((logits + rng.gumbel(size=logits.shape)).argmax(axis=1))


def own_ece(logits, labels, *, weights):
    return cj.metrics.ece(logits, labels, num_bins=10, weights=weights)


@pytest.mark.slow
def test_the_interval_of_ece_holds_a_true_0_and_still_shows_a_fault():
    assert coverage(own_ece, lambda seed: (*calibrated(seed, 400, 4), {}), 0) >= 0.93
    logits, labels = calibrated(0, 400, 4)
    assert bootstrap(cj.metrics.ece, logits, labels).low == 0 < bootstrap(cj.metrics.ece, 4 * logits, labels).low


@pytest.mark.release
@pytest.mark.parametrize("name", ["equal_mass_ece", "classwise_ece", "debiased_ece"])
def test_the_intervals_of_its_kin_hold_a_true_0(name):
    assert coverage(getattr(cj.metrics, name), lambda seed: (*calibrated(seed, 400, 4), {}), 0) >= 0.93


@pytest.mark.slow
def test_weighted_intervals_cover():
    def draw(seed):
        return *calibrated(seed, 200, 4), {"weights": np.random.default_rng([seed, 1]).lognormal(size=200)}

    assert coverage(cj.metrics.nll, draw, nll(*calibrated(999, 400_000, 4))) >= 0.93


@pytest.mark.release
def test_the_interval_of_auroc_covers_with_six_positives():
    labels = np.int32(np.arange(100) < 6)

    def draw(seed):
        return np.float32(np.outer(np.random.default_rng(seed).normal(2 * labels), [0, 1])), labels, {}

    assert coverage(cj.metrics.auroc, draw, stats.norm.cdf(2 / np.sqrt(2))) >= 0.93


def test_weights_count_and_those_of_0_leave_their_rows_out():
    weights = np.arange(400) % 3
    interval = bootstrap(cj.metrics.nll, np.where(weights[:, None], LOGITS, np.nan), LABELS, weights=weights)
    assert interval.low < interval.estimate == approx(nll(LOGITS.repeat(weights, 0), LABELS.repeat(weights)), rel=1e-5)
    with pytest.raises(TypeError, match="would replace"):
        bootstrap(functools.partial(cj.metrics.nll, weights=weights), LOGITS, LABELS)


@pytest.mark.slow
def test_images_are_resampled_whole():
    pixels = LOGITS[:, None].repeat(3, axis=1), LABELS[:, None].repeat(3, axis=1)
    assert_allclose(bootstrap(cj.metrics.nll, *pixels), bootstrap(cj.metrics.nll, LOGITS, LABELS), rtol=1e-5)


def test_intervals_that_mislead_say_so():
    with pytest.warns(cj.CalibrationWarning, match="at least 5"):
        assert np.isnan(bootstrap(cj.metrics.nll, LOGITS, LABELS, groups=np.zeros(400))[1:]).all()
    with pytest.warns(cj.CalibrationWarning, match="inflates"):
        assert np.isnan(bootstrap(functools.partial(cj.metrics.mce, num_bins=5), LOGITS, LABELS)[1:]).all()
    with pytest.warns(cj.CalibrationWarning, match=r"count as 1\.8"):
        assert np.isnan(bootstrap(cj.metrics.nll, LOGITS, LABELS, weights=[1200] + [1] * 399)[1:]).all()
    with pytest.warns(cj.CalibrationWarning, match=r"NaN in 3\d\d of 1,000 resamples, which were left out"):
        assert bootstrap(lambda x, *, weights: x[0] * weights[0] / weights[0], np.ones(400)).low == 1


@pytest.mark.slow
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
    expected = (
        roc_auc_score(is_familiar, scores),
        fpr[np.argmax(tpr >= 0.95)],
        average_precision_score(~is_familiar, -scores),
    )
    np.testing.assert_allclose(cj.uncertainty.detection(familiar, unfamiliar), expected, atol=1e-6)
    np.testing.assert_allclose(
        cj.uncertainty.detection(*(1 + 1e-9 * np.float64(x) for x in (familiar, unfamiliar))), expected, atol=1e-6
    )
