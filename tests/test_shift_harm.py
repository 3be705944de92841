"""A change of class shares is no shift, and adapting does not make a good model worse."""

import dataclasses
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax

import calib_jax as cj
from experiments.benchmarks.new_site import calibrated_rows, padded
from support import ROOT, best_temperature, nll, probs

ROWS, EVEN, ONE_CLASS = 1000, np.ones(4), np.eye(4)  # one shape, so one compilation
slow = pytest.mark.slow


def reference_of(log_probs, labels, groups=None):
    log_probs, weights = padded(log_probs, ROWS)
    groups = None if groups is None else np.resize(groups, ROWS)
    return cj.shift.fit_reference(log_probs, np.resize(labels, ROWS), weights=weights, groups=groups)


def fires(reference, log_probs):
    log_probs, weights = padded(log_probs, ROWS)
    return bool(reference.test(log_probs, weights=weights).shifted)


def adapt(reference, log_probs, **options):
    log_probs, weights = padded(log_probs, ROWS)
    return reference.adapt(log_probs, weights=weights, **options)


def after(adaptation, log_probs):
    return float(adaptation.sharpness) * log_probs + np.asarray(adaptation.bias)[None]


def as_release_0_2(reference, limit):
    classes = dataclasses.replace(reference.classes, group_sizes=None)
    return dataclasses.replace(reference, classes=classes, sharpness_after_bias=None, limit=np.float32(limit))


def corrupted(rng, log_probs, signal=0.5, noise=0.5, offset=2.0):
    noise = noise * rng.normal(size=log_probs.shape)
    return log_softmax(signal * log_probs + noise + offset * ONE_CLASS[:1], axis=1)


@pytest.mark.parametrize("size", [1, 10, ROWS])
@pytest.mark.parametrize(
    ("home", "site"), [(EVEN, ONE_CLASS[3]), ([30, 30, 30, 1], [1, 1, 1, 3]), ([30, 30, 30, 1], ONE_CLASS[3])]
)
def test_no_class_shares_raise_the_false_alarm_rate(home, site, size):
    rng = np.random.default_rng(0)
    references = [reference_of(*calibrated_rows(rng, ROWS, np.array(home))) for _ in range(60)]
    assert np.mean([fires(each, calibrated_rows(rng, size, np.array(site))[0]) for each in references]) <= 0.05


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


def test_a_reference_of_release_0_2_is_as_safe_and_still_fires():
    rng = np.random.default_rng(2)
    home = np.array([30, 30, 30, 1])
    references = [as_release_0_2(reference_of(*calibrated_rows(rng, ROWS, home)), 3.5) for _ in range(40)]
    assert np.mean([fires(each, calibrated_rows(rng, ROWS, ONE_CLASS[3])[0]) for each in references]) <= 0.05
    assert all(fires(each, corrupted(rng, calibrated_rows(rng, ROWS, home)[0])) for each in references)


@slow
@pytest.mark.parametrize(
    ("shares", "shift", "reason"),
    [
        (ONE_CLASS[0], {}, "near chance"),
        ([0, 0, 1, 1], {"signal": 0.8, "offset": 0}, "more common"),
        ([4, 1, 1, 1], {"signal": 0.85, "offset": 0}, "too small"),
    ],
)
def test_an_implausible_result_is_refused_with_advice_that_works(shares, shift, reason, tmp_path):
    rng, shares = np.random.default_rng(3), np.array(shares) / np.sum(shares)
    reference = reference_of(*calibrated_rows(rng, ROWS, EVEN))
    log_probs, labels = calibrated_rows(rng, ROWS, shares)
    site = corrupted(rng, log_probs, **shift).astype(np.float32)
    with pytest.warns(cj.CalibrationWarning, match=reason) as warned:
        refused = adapt(reference, site)
    assert refused.shifted and refused.refusal > 0
    assert_array_equal(refused(site), site)
    cj.save(tmp_path / "refused.npz", refused)
    assert str(cj.load(tmp_path / "refused.npz")) == str(warned[0].message)
    assert nll(after(adapt(reference, site, shares=shares), site), labels) < nll(site, labels)


@slow
@pytest.mark.parametrize("shift", [{}, {"signal": 0.3, "noise": 0.3, "offset": 4}])
def test_a_pile_up_at_the_old_shares_is_believed_however_large(shift):
    rng = np.random.default_rng(4)
    reference = reference_of(*calibrated_rows(rng, ROWS, EVEN))
    log_probs, labels = calibrated_rows(rng, ROWS, EVEN)
    site = corrupted(rng, log_probs, **shift)
    adapted = adapt(reference, site)
    assert adapted.refusal == 0 and adapted.sharpness < 0.7
    accuracy = np.mean(site.argmax(axis=1) == labels)
    before, now = (probs(x).max(axis=1).mean() - accuracy for x in (site, after(adapted, site)))
    assert abs(now) < before / 2


@slow
def test_stated_shares_correct_the_temperature_of_a_model_that_favours_a_class():
    rng = np.random.default_rng(5)
    (home, home_labels), (site, _) = (calibrated_rows(rng, ROWS, EVEN) for _ in range(2))
    home, site = (x + 3 * ONE_CLASS[:1] for x in (home, site))
    temperature = best_temperature(lambda t: nll(home / t, home_labels))
    home, site = (log_softmax(x / temperature, axis=1) for x in (home, site))
    stated = adapt(reference_of(home, home_labels), site, shares=EVEN / 4)
    assert temperature > 1.4
    assert_allclose(stated.sharpness, temperature, rtol=0.15)  # which gives back the calibrated logits
    assert_allclose(probs(after(stated, site)).mean(axis=0), 1 / 4, atol=1e-3)


@slow
def test_stated_shares_do_not_force_a_small_batchs_noise_on_an_accurate_model():
    rng = np.random.default_rng(6)

    def accurate(rows):
        labels = rng.integers(4, size=rows)
        return log_softmax(4 * (rng.normal(size=(rows, 4)) + 4 * ONE_CLASS[labels]), axis=1), labels

    reference = reference_of(*accurate(ROWS))
    batches = [accurate(40) for _ in range(40)]
    harm = [nll(after(adapt(reference, z, shares=EVEN / 4), z), y) - nll(z, y) for z, y in batches]
    assert np.mean(np.array(harm) > 0.01) <= 0.05


@slow
def test_the_stored_reference_of_release_0_2_tests_and_adapts():
    reference = cj.load(ROOT / "tests" / "samples" / "fitted_v2" / "pipeline.npz").reference
    site = log_softmax(0.1 * np.random.default_rng(7).normal(size=(ROWS, 4)) + ONE_CLASS[:1], axis=1)
    assert reference.classes.group_sizes is None and fires(reference, site)
    assert adapt(reference, site).sharpness < 0.1  # these logits are noise
    assert_allclose(probs(after(adapt(reference, site, shares=EVEN / 4), site)).mean(axis=0), 1 / 4, atol=1e-3)


@slow
def test_one_class_of_a_real_network_is_left_alone(real):
    logits, labels = real("cifar10_resnet20")
    log_probs, fired = log_softmax(logits / 1.67, axis=1), []
    for seed in range(10):
        home, others = np.split(np.random.default_rng(seed).permutation(len(labels)), [ROWS])
        reference = reference_of(log_probs[home], labels[home])
        for label in range(10):
            with warnings.catch_warnings(action="ignore", category=cj.CalibrationWarning):
                adapted = adapt(reference, log_probs[others[labels[others] == label][:500]])
            assert adapted.sharpness == 1
            fired.append(adapted.shifted)
    assert np.mean(fired) <= 0.05


@slow
@pytest.mark.parametrize("network", ["cifar10_small_cnn", "cifar10_resnet18", "imagenette_resnet18"])
def test_stated_shares_are_no_worse_than_leaving_alone(shared, network):
    data = dict(np.load(shared / "shifted" / f"{network}.npz"))
    temperature = best_temperature(lambda t: nll(data["val"] / t, data["val_labels"]))
    reference = reference_of(log_softmax(data["val"] / temperature, axis=1), data["val_labels"])
    labels, sets = data["labels"], log_softmax(data["shifted"] / temperature, axis=-1)
    stated = [after(adapt(reference, z, shares=np.bincount(labels) / len(labels)), z) for z in sets]
    for loss in (nll, cj.metrics.ece):
        assert np.mean([loss(z, labels) for z in stated]) <= np.mean([loss(z, labels) for z in sets])
