import numpy as np
import pytest

import calib_jax as cj
from calib_jax.selection import select_calibrator
from support import nll, synthetic


@pytest.mark.parametrize(("temperature", "expected"), [(1.0, "none"), (2.5, "temperature"), (0.4, "temperature")])
@pytest.mark.slow
def test_simplest_sufficient_method_wins(temperature, expected):
    selection = select_calibrator(*synthetic(rows=6000, classes=2, temperature=temperature))
    assert selection.name == expected and f"* {expected}" in str(selection)
    assert {"none", "temperature", "bayesian"} <= {candidate.name for candidate in selection.candidates}


@pytest.mark.slow
def test_clear_evidence_earns_a_flexible_method():
    logits, labels = synthetic(rows=6000, classes=2)
    assert select_calibrator(logits + np.float32([[3, 0]]), labels).name == "bayesian"


@pytest.mark.release
def test_with_many_classes_the_average_is_cross_validated_only_if_it_could_win():
    logits, labels = synthetic(rows=2000, classes=300)
    plain = select_calibrator(logits, labels)
    assert plain.name == "temperature" and "bayesian" not in [candidate.name for candidate in plain.candidates]
    biases = 4 * np.random.default_rng(1).standard_normal((1, 300), np.float32)
    assert select_calibrator(logits + biases, labels).name == "bayesian"


@pytest.mark.slow
def test_few_rows_get_the_bayesian_average():
    assert select_calibrator(*synthetic()).name == "bayesian"


@pytest.mark.release
def test_members_get_a_pool_and_an_order():
    logits, labels = synthetic(rows=6000, classes=2)
    noise = np.random.default_rng(1).normal(size=logits.shape).astype(np.float32) * 5
    # The noise cancels in a mean of logits, but not in a mean of probabilities.
    selection = select_calibrator(np.stack([logits + noise, logits - noise]), labels)
    assert selection.name == "temperature, logit pool, pool-then-calibrate"
    assert any("joint" in candidate.name for candidate in selection.candidates)


@pytest.mark.slow
def test_copies_of_a_patient_are_no_extra_evidence():
    logits, labels = synthetic(rows=100, classes=2)
    selection = select_calibrator(logits.repeat(60, axis=0), labels.repeat(60), groups=np.arange(100).repeat(60))
    assert selection.name == "temperature"


@pytest.mark.release
def test_fifty_real_rows_do_about_as_well_as_temperature_scaling(real):
    logits, labels = real("cifar100_resnet20")
    auto, baseline = [], []
    for rows in np.arange(500).reshape(10, 50):
        auto.append(nll(select_calibrator(logits[rows], labels[rows]).fitted(logits[5000:]), labels[5000:]))
        baseline.append(nll(cj.calibrators.fit_temperature(logits[rows], labels[rows])(logits[5000:]), labels[5000:]))
    assert np.mean(auto) <= 1.01 * np.mean(baseline)
