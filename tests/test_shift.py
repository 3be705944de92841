import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx
from scipy.optimize import minimize, nnls
from scipy.special import log_softmax

import calib_jax as cj
from calib_jax._core.solvers.simplex import nearest_mixture
from calib_jax.shift._mixture import features_of
from experiments.benchmarks import new_site
from experiments.benchmarks.new_site import calibrated_rows, padded
from support import ROOT, allows, best_temperature, nll, probs

ROWS, EVEN, ONE_CLASS = 1000, np.ones(4), np.eye(4)  # one shape, so one compilation
RNG = np.random.default_rng(0)
VALIDATION, LABELS = calibrated_rows(RNG, 1000, np.ones(4))
SKEW = np.array([10, 1, 1, 4]) / 16
SKEWED, SKEWED_LABELS = calibrated_rows(RNG, 1000, SKEW)
# A shift that halves the signal and piles predictions onto class 0.
SHIFTED = np.float32(log_softmax(0.5 * VALIDATION + RNG.normal(size=(1000, 4)) * 1.5 + [[3, 0, 0, 0]], axis=1))


@pytest.fixture(scope="module")
def reference():
    return cj.shift.fit_reference(VALIDATION, LABELS)


def reference_of(log_probs, labels, groups=None):
    log_probs, weights = padded(log_probs, ROWS)
    groups = None if groups is None else np.resize(groups, ROWS)
    return cj.shift.fit_reference(log_probs, np.resize(labels, ROWS), weights=weights, groups=groups)


def fires(reference, log_probs):
    log_probs, weights = padded(log_probs, ROWS)
    return bool(reference.test(log_probs, weights=weights).shifted)


def stated(reference, log_probs, shares):
    rows, weights = padded(log_probs, ROWS)
    adaptation = reference.adapt(rows, shares=shares, weights=weights)
    return float(adaptation.sharpness) * log_probs + np.asarray(adaptation.bias)[None]


def corrupted(rng, log_probs):
    return log_softmax(0.5 * log_probs + 0.5 * rng.normal(size=log_probs.shape) + 2 * ONE_CLASS[:1], axis=1)


def test_a_change_of_class_shares_changes_no_bit(reference):
    assert not reference.test(SKEWED).shifted
    assert_array_equal(reference.adapt(SKEWED)(SKEWED), SKEWED)
    assert "no shift" in str(reference.adapt(SKEWED))


@pytest.mark.parametrize("shares", [EVEN / 4, ONE_CLASS[0], ONE_CLASS[2]])
def test_without_shares_or_labels_nothing_changes_and_the_advice_works(reference, shares, tmp_path):
    rng = np.random.default_rng(3)
    log_probs, labels = calibrated_rows(rng, ROWS, shares)
    site = np.float32(corrupted(rng, log_probs))
    with pytest.warns(cj.CalibrationWarning, match="Nothing changes.*class shares.*label 50") as warned:
        adapted = reference.adapt(site)
    assert adapted.shifted
    assert_array_equal(adapted(site), site)
    cj.save(tmp_path / "none.npz", adapted)
    assert str(cj.load(tmp_path / "none.npz")) == str(warned[0].message)
    assert nll(stated(reference, site, shares), labels) < nll(site, labels)
    if np.ptp(labels):
        assert nll(reference.adapt(site[:50], labels=labels[:50])(site), labels) < nll(site, labels)


@pytest.mark.release
def test_stated_shares_follow_bayes_rule():
    calibrated = cj.from_binary_probs([0.2, 0.8] * 50)
    halves = cj.shift.fit_reference(calibrated, [0, 1] * 40 + [1, 0] * 10)
    for batch in (None, calibrated[:2]):
        assert probs(halves.adapt(batch, shares=[0.9, 0.1])(calibrated[:2]))[:, 1] == approx([1 / 37, 4 / 13], abs=1e-6)


@pytest.mark.parametrize("shares", [[0.25] * 4, [0.01, 0.9, 0.09, 0]])
def test_stated_shares_become_the_mean_prediction(reference, shares):
    adapted = reference.adapt(SHIFTED, shares=shares)
    assert adapted.status == cj.Status.CONVERGED
    assert_allclose(probs(adapted(SHIFTED)).mean(axis=0), shares, atol=1e-3)


@pytest.mark.slow
def test_shares_are_estimated_only_without_a_shift(reference):
    assert_allclose(probs(reference.adapt(SKEWED, shares="estimate")(SKEWED)).mean(axis=0), SKEW, atol=0.04)
    with pytest.warns(cj.CalibrationWarning, match="cannot be estimated"):
        assert_array_equal(reference.adapt(SHIFTED, shares="estimate")(SHIFTED), SHIFTED)


def test_a_few_labels_give_scipys_most_probable_update(reference):
    z, y = SHIFTED[:50].astype(float), LABELS[:50]

    def loss(w):
        likelihood = log_softmax(np.exp(w[0]) * z + w[None, 1:], axis=1)[np.arange(50), y].sum()
        return (w[0] / 0.3) ** 2 / 2 + np.sum((w[1:] / 0.5) ** 2) / 2 - likelihood

    expected, adapted = minimize(loss, np.zeros(5)).x, reference.adapt(z, labels=y)
    assert_allclose([np.log(adapted.sharpness), *adapted.bias], expected, atol=3e-3)


@pytest.mark.release
def test_an_adaptation_has_a_gradient_like_any_calibrator(reference):
    adapted = reference.adapt(SHIFTED, shares=EVEN / 4)
    gradient = jax.grad(lambda each: cj.metrics.nll(each(SHIFTED), LABELS))(adapted)
    assert_allclose(gradient.bias, (probs(adapted(SHIFTED)) - ONE_CLASS[LABELS]).mean(axis=0), atol=1e-5)
    assert adapted.shifted.dtype == bool


@pytest.mark.parametrize("scale", [0.1, 10])
def test_the_nearest_mixture_is_scipys(scale):
    points, target = RNG.normal(size=(10, 14)), scale * RNG.normal(size=14)
    expected = nnls(np.vstack([points.T, np.full(10, 1e4)]), np.append(target, 1e4))[0]
    assert_allclose(jax.jit(nearest_mixture)(points, target), expected, atol=1e-4)


HARD = {
    "one row": (VALIDATION, LABELS, np.arange(1000) < 1),
    "five rows": (VALIDATION, LABELS, np.arange(1000) < 5),
    "no mistakes": (VALIDATION, VALIDATION.argmax(axis=1), np.ones(1000)),
    "a missing class": (VALIDATION, LABELS, LABELS > 0),
    "one class": (VALIDATION, LABELS, LABELS == 0),
    "equal rows": (0 * VALIDATION, LABELS, np.ones(1000)),
    "certainty": (np.where(np.eye(4)[LABELS], 0, -np.inf), LABELS, np.ones(1000)),
}


@allows("did not converge")
@pytest.mark.parametrize("case", HARD)
def test_nothing_gives_nan(case):
    logits, labels, used = HARD[case]
    reference = cj.shift.fit_reference(np.float32(logits), labels, weights=np.float32(used))
    for batch in map(np.float32, (logits, SHIFTED)):
        for weights in np.float32([np.ones(1000), np.arange(1000) < 1]):
            assert np.isfinite(reference.test(batch, weights=weights).statistic)
            assert_allclose(probs(reference.adapt(batch, shares=SKEW, weights=weights)(batch)).sum(axis=1), 1)
    if case == "a missing class":
        assert not reference.test(SKEWED).shifted


@pytest.mark.slow
def test_mistakes_are_named(reference):
    for options, message in (
        ({"shares": [5, 95, 0, 0]}, "sum to 1"),
        ({"shares": [0.5, 0.5]}, "one share a class"),
        ({"shares": "guess"}, "'estimate'"),
        ({"shares": SKEW, "labels": LABELS}, "not both"),
        ({"labels": LABELS, "weights": LABELS == 2}, "Every label is class 2"),
    ):
        with pytest.raises(ValueError, match=message):
            reference.adapt(SHIFTED, **options)
    with pytest.raises(ValueError, match="4 classes"):
        reference.test(SHIFTED[:, :3])


@pytest.mark.release
@pytest.mark.parametrize("classes", [2, 10, 100])
def test_clean_batches_seldom_fire_the_test(classes):
    assert new_site.false_alarms(classes, rows=500, validation_sets=20) <= 0.05


@pytest.mark.parametrize("size", [1, 10, ROWS])
@pytest.mark.parametrize(
    ("home", "site"),
    [
        (EVEN, ONE_CLASS[3]),
        ([30, 30, 30, 1], [1, 1, 1, 3]),
        ([30, 30, 30, 1], ONE_CLASS[3]),
        ([200, 200, 200, 1], ONE_CLASS[3]),
    ],
)
def test_no_class_shares_raise_the_false_alarm_rate(home, site, size):
    rng = np.random.default_rng(0)
    references = [reference_of(*calibrated_rows(rng, ROWS, np.array(home))) for _ in range(60)]
    assert np.mean([fires(each, calibrated_rows(rng, size, np.array(site))[0]) for each in references]) <= 0.05


@pytest.mark.slow
def test_a_class_of_a_few_cases_raises_no_false_alarms_where_it_is_common():
    assert new_site.rare_class_alarms(0.001, 0.3, validation_sets=100) <= 0.05


def test_a_patients_rows_count_once_in_the_class_that_holds_them():
    rng, with_groups, without = np.random.default_rng(1), [], []
    for _ in range(40):
        log_probs, labels = calibrated_rows(rng, 200, EVEN)
        rows = np.repeat(np.arange(200), np.where(labels == 3, 10, 1))[:ROWS]
        batch, _ = calibrated_rows(rng, ROWS, ONE_CLASS[3])
        with_groups.append(fires(reference_of(log_probs[rows], labels[rows], rows), batch))
        without.append(fires(reference_of(log_probs[rows], labels[rows]), batch))
    assert np.mean(with_groups) <= 0.05 and np.mean(without) > 0.3
    assert reference_of(log_probs, labels, np.zeros(200, int)).limit == np.inf


@pytest.mark.slow
def test_a_reference_of_format_2_is_as_safe_and_still_fires():
    rng, home = np.random.default_rng(2), np.array([30, 30, 30, 1])

    def as_stored(reference):
        classes = dataclasses.replace(reference.classes, group_sizes=None)
        return dataclasses.replace(reference, classes=classes, sharpness_after_bias=None, limit=np.float32(3.5))

    references = [as_stored(reference_of(*calibrated_rows(rng, ROWS, home))) for _ in range(40)]
    assert np.mean([fires(each, calibrated_rows(rng, ROWS, ONE_CLASS[3])[0]) for each in references]) <= 0.05
    assert all(fires(each, corrupted(rng, calibrated_rows(rng, ROWS, home)[0])) for each in references)


@pytest.mark.release
def test_the_stored_reference_of_format_2_tests_and_adapts():
    reference = cj.load(ROOT / "tests" / "samples" / "fitted_v2" / "pipeline.npz").reference
    site = log_softmax(0.1 * np.random.default_rng(7).normal(size=(ROWS, 4)) + ONE_CLASS[:1], axis=1)
    assert reference.classes.group_sizes is None and fires(reference, site)
    assert_allclose(probs(stated(reference, site, EVEN / 4)).mean(axis=0), 1 / 4, atol=1e-3)


def class_means(reference):
    return np.asarray(reference.classes.means, float) @ np.linalg.inv(reference.classes.whitening)


@pytest.mark.parametrize(("rows", "patients"), [(1, 1), (4, 4), (12, 3), (5, 5)])
def test_a_class_of_under_five_cases_or_patients_is_not_stored(rows, patients):
    rare = np.flatnonzero(LABELS == 3)[:rows]
    labels = np.where(np.isin(np.arange(ROWS), rare), 3, LABELS % 3)
    groups = np.arange(ROWS)
    groups[rare] = rare[np.arange(rows) % patients]
    true_mean = np.asarray(jax.jit(features_of)(VALIDATION))[rare].mean(axis=0)
    error = np.abs(class_means(reference_of(VALIDATION, labels, groups))[3] - true_mean)
    assert error.max() < 1e-3 if patients == 5 else error.max() > 0.1


def test_a_lone_case_cannot_be_worked_out_from_the_rest_of_the_reference():
    rows = np.flatnonzero(LABELS < 3)
    log_probs, labels = VALIDATION[rows] - np.float32([[0, 0, 0, 30]]), np.append(3, LABELS[rows[1:]])
    other = np.vstack([[0, 1, 2, 4], log_probs[1:]])
    log_probs[0] = [2, 0, 1, 7]
    first, second = (reference_of(x, labels) for x in (log_probs, other))
    for a, b in zip(*(jax.tree.leaves((x.classes, x.typical.spread)) for x in (first, second)), strict=True):
        assert_allclose(a, b, rtol=1e-5, atol=1e-6)


def test_a_single_case_is_not_stored():
    reference = reference_of(VALIDATION[:1], LABELS[:1])
    assert not class_means(reference).any() and reference.limit == np.inf
    assert np.abs(np.log(reference.typical.shares) - VALIDATION[0]).max() > 0.05


@pytest.mark.slow
def test_an_older_reference_loses_the_mean_of_a_class_of_one(reference):
    typical = dataclasses.replace(reference.typical, variances=np.float32(EVEN), rows=np.float32(ROWS))
    older = dataclasses.replace(reference, typical=typical)
    assert older._without_cases() is older
    counts = reference.classes.counts.at[3].set(1)
    older = dataclasses.replace(older, classes=dataclasses.replace(reference.classes, counts=counts))
    before, after = class_means(older), class_means(cleared := older._without_cases())
    assert_allclose(after[:3], before[:3], atol=1e-4)
    assert np.abs(after[3] - before[3]).max() > 0.1 and cleared._without_cases() is cleared
    assert not fires(cleared, SKEWED) and fires(cleared, corrupted(np.random.default_rng(0), VALIDATION[LABELS < 3]))


def test_stated_shares_correct_the_temperature_of_a_model_that_favours_a_class():
    rng = np.random.default_rng(5)
    (home, home_labels), (site, _) = (calibrated_rows(rng, ROWS, EVEN) for _ in range(2))
    home, site = (x + 3 * ONE_CLASS[:1] for x in (home, site))
    temperature = best_temperature(lambda t: nll(home / t, home_labels))
    home, site = (np.float32(log_softmax(x / temperature, axis=1)) for x in (home, site))
    adapted = reference_of(home, home_labels).adapt(site, shares=EVEN / 4)
    assert temperature > 1.4
    assert_allclose(adapted.sharpness, temperature, rtol=0.15)  # which gives back the calibrated logits
    assert_allclose(probs(adapted(site)).mean(axis=0), 1 / 4, atol=1e-3)


def test_stated_shares_do_not_force_a_small_batchs_noise_on_an_accurate_model():
    rng = np.random.default_rng(6)

    def accurate(rows):
        labels = rng.integers(4, size=rows)
        return log_softmax(4 * (rng.normal(size=(rows, 4)) + 4 * ONE_CLASS[labels]), axis=1), labels

    reference = reference_of(*accurate(ROWS))
    harm = [nll(stated(reference, z, EVEN / 4), y) - nll(z, y) for z, y in (accurate(40) for _ in range(40))]
    assert np.mean(np.array(harm) > 0.01) <= 0.05


@pytest.mark.release
def test_one_class_of_a_real_network_is_no_shift(real):
    logits, labels = real("cifar10_resnet20")
    log_probs, fired = log_softmax(logits / 1.67, axis=1), []
    for seed in range(10):
        home, others = np.split(np.random.default_rng(seed).permutation(len(labels)), [ROWS])
        reference = reference_of(log_probs[home], labels[home])
        fired += [fires(reference, log_probs[others[labels[others] == label][:500]]) for label in range(10)]
    assert np.mean(fired) <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "target"), [("cifar10_small_cnn", 4.3), ("cifar10_resnet18", 4.9), ("imagenette_resnet18", 6.2)]
)
def test_stated_shares_keep_their_gain_under_real_shifts(shared, network, target):
    data = dict(np.load(shared / "shifted" / f"{network}.npz"))
    temperature = best_temperature(lambda t: nll(data["val"] / t, data["val_labels"]))
    reference = reference_of(log_softmax(data["val"] / temperature, axis=1), data["val_labels"])
    labels, sets = data["labels"], log_softmax(data["shifted"] / temperature, axis=-1)
    assert not fires(reference, data["clean"] / temperature)
    adapted = [stated(reference, z, np.bincount(labels) / len(labels)) for z in sets]
    assert np.mean([nll(z, labels) for z in adapted]) < np.mean([nll(z, labels) for z in sets])
    assert round(100 * np.mean([cj.metrics.ece(z, labels) for z in adapted]), 1) <= target
