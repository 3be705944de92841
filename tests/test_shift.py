import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx
from scipy.optimize import minimize, nnls
from scipy.special import log_softmax

import calib_jax as cj
from calib_jax._core.solvers.simplex import nearest_mixture
from experiments.benchmarks import new_site
from experiments.benchmarks.new_site import calibrated_rows
from support import probs

RNG = np.random.default_rng(0)
VALIDATION, LABELS = calibrated_rows(RNG, 1000, np.ones(4))
SKEW = np.array([10, 1, 1, 4]) / 16
SKEWED, SKEWED_LABELS = calibrated_rows(RNG, 1000, SKEW)
# A shift that halves the signal and piles predictions onto class 0.
SHIFTED = np.float32(log_softmax(0.5 * VALIDATION + RNG.normal(size=(1000, 4)) * 1.5 + [[3, 0, 0, 0]], axis=1))


@pytest.fixture(scope="module")
def reference():
    return cj.shift.fit_reference(VALIDATION, LABELS)


def test_a_change_of_class_shares_changes_no_bit(reference):
    assert not reference.test(SKEWED).shifted
    assert_array_equal(reference.adapt(SKEWED)(SKEWED), SKEWED)
    assert "no shift" in str(reference.adapt(SKEWED))


def test_a_shift_lowers_confidence_and_keeps_predictions(reference):
    adapted = reference.adapt(SHIFTED)
    assert reference.test(SHIFTED).shifted and isinstance(adapted, cj.Calibrator)
    assert_array_equal(np.argmax(adapted(SHIFTED), axis=1), SHIFTED.argmax(axis=1))
    assert cj.metrics.ece(adapted(SHIFTED), LABELS) < 0.5 * cj.metrics.ece(SHIFTED, LABELS)


@pytest.mark.slow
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


def test_shares_are_estimated_only_without_a_shift(reference):
    assert_allclose(probs(reference.adapt(SKEWED, shares="estimate")(SKEWED)).mean(axis=0), SKEW, atol=0.04)
    with pytest.warns(cj.CalibrationWarning, match="cannot be estimated"):
        assert_allclose(reference.adapt(SHIFTED, shares="estimate")(SHIFTED), reference.adapt(SHIFTED)(SHIFTED), 1e-5)


def test_a_few_labels_give_scipys_most_probable_update(reference):
    z, y = SHIFTED[:50].astype(float), LABELS[:50]

    def loss(w):
        likelihood = log_softmax(np.exp(w[0]) * z + w[None, 1:], axis=1)[np.arange(50), y].sum()
        return (w[0] / 0.3) ** 2 / 2 + np.sum((w[1:] / 0.5) ** 2) / 2 - likelihood

    expected, adapted = minimize(loss, np.zeros(5)).x, reference.adapt(z, labels=y)
    assert_allclose([np.log(adapted.sharpness), *adapted.bias], expected, atol=3e-3)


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


@pytest.mark.parametrize("case", HARD)
def test_nothing_gives_nan(case):
    logits, labels, used = HARD[case]
    reference = cj.shift.fit_reference(np.float32(logits), labels, weights=np.float32(used))
    for batch in map(np.float32, (logits, SHIFTED)):
        for weights in np.float32([np.ones(1000), np.arange(1000) < 1]):
            assert np.isfinite(reference.test(batch, weights=weights).statistic)
            assert_allclose(probs(reference.adapt(batch, weights=weights)(batch)).sum(axis=1), 1)
    if case == "a missing class":
        assert not reference.test(SKEWED).shifted


def test_mistakes_are_named(reference):
    for options, message in (
        ({"shares": [5, 95, 0, 0]}, "sum to 1"),
        ({"shares": [0.5, 0.5]}, "one share a class"),
        ({"shares": "guess"}, "'estimate'"),
        ({"shares": SKEW, "labels": LABELS}, "not both"),
    ):
        with pytest.raises(ValueError, match=message):
            reference.adapt(SHIFTED, **options)
    with pytest.raises(ValueError, match="4 classes"):
        reference.test(SHIFTED[:, :3])


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 10, 100])
def test_clean_batches_seldom_fire_the_test(classes):
    assert new_site.false_alarms(classes, rows=500, validation_sets=20) <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "target"), [("cifar10_small_cnn", 3.8), ("cifar10_resnet18", 4.8), ("imagenette_resnet18", 6.4)]
)
def test_ece_under_real_shifts(shared, network, target):
    found = new_site.on_corrupted_sets(**np.load(shared / "shifted" / f"{network}.npz"))
    assert not found.clean_fires and round(found.ece["adapted"].mean(), 1) <= target
