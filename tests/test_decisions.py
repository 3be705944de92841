"""What all decisions have in common."""

import dataclasses
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.special import expit

import calib_jax as cj
from calib_jax._core.own_labels import labels_are_predictions
from support import synthetic

LOGITS, LABELS = synthetic()
FITS = {
    "certificate": partial(cj.referral.certify, max_risk=0.5),
    "triage": partial(cj.referral.certify_triage, positive=1, min_sensitivity=0.7),
    "sets": partial(cj.conformal.fit, alpha=0.1),
}
each_fit = pytest.mark.parametrize("fit", FITS.values(), ids=FITS)


def binary(log_odds):
    return np.float32(np.stack([0 * log_odds, log_odds], axis=1))


def test_one_verb_decides():
    certificate, triage, sets = (fit(LOGITS, LABELS) for fit in FITS.values())
    assert_array_equal(certificate.decide(LOGITS), certificate.accepts(LOGITS))
    assert_array_equal(sets.decide(LOGITS), sets(LOGITS))
    assert set(triage.decide(LOGITS).tolist()) == {0, 1}
    with pytest.raises(NotImplementedError, match=r"must define decide\(self, logits\)"):
        cj.Decision().decide(LOGITS)


@each_fit
def test_a_referred_row_has_nothing_decided(fit):
    decision, referred = fit(LOGITS, LABELS), np.arange(120) % 2 == 0
    undecided = {"decision": "refer", "set": "a | b | c | d", "set_size": 4}
    for name, cells in decision._columns_referring(LOGITS, "abcd", referred).items():
        assert (cells[referred] == undecided[name]).all()
        assert_array_equal(cells[~referred], decision.columns(LOGITS, "abcd")[name][~referred])


def test_its_own_class_names_replace_positions():
    triage = dataclasses.replace(FITS["triage"](LOGITS, LABELS), class_names=("nevus", "melanoma", "c", "d"))
    assert "for melanoma" in str(triage) and "for melanoma" in str(triage.audit(LOGITS, LABELS))


@pytest.mark.slow
@each_fit
def test_a_promise_per_patient_has_no_verdict_without_patients(fit):
    decision, (logits, labels) = fit(LOGITS, LABELS, groups=np.arange(120)), synthetic(1)
    audit = decision.audit(logits, labels)
    assert audit.verdict == "not shown" and np.isnan(audit.estimate) and "groups=" in str(audit)
    assert 0 < decision.audit(logits, labels, groups=np.arange(120)).estimate <= 1


@each_fit
def test_labels_that_are_the_predictions_give_no_promise_and_no_verdict(fit):
    own, used = LOGITS.argmax(axis=1), np.arange(120) >= 3
    with pytest.raises(ValueError, match=r"own predictions.*true outcomes"):
        fit(LOGITS, own)
    with pytest.raises(ValueError, match="model's own predictions"):
        fit(np.where(used[:, None], LOGITS, np.nan), np.where(used, own, -1), weights=used)
    audit = fit(LOGITS, LABELS).audit(LOGITS, own)
    assert audit.verdict == "not shown" and "own predictions" in str(audit)


@pytest.mark.slow
@pytest.mark.parametrize("cut", [0, -1.5])
def test_one_cut_off_that_gives_every_binary_label_is_noticed(cut):
    log_odds = np.random.default_rng(0).normal(-1, 2, 600).round(1)
    for labels in (log_odds > cut, log_odds <= cut):
        assert labels_are_predictions(binary(log_odds), labels)
    with pytest.raises(ValueError, match="own predictions"):
        FITS["triage"](binary(log_odds), log_odds > cut)


@pytest.mark.parametrize("scale", [0.1, 1, 5])
@pytest.mark.parametrize("rows", [15, 40, 300])
def test_true_labels_pass_even_where_the_model_makes_no_mistake(scale, rows):
    rng, stopped = np.random.default_rng(0), []
    for separation in np.repeat([2, 3, 4, 6, 10], 200):
        labels = rng.random(rows) < 0.3
        log_odds = separation * (rng.normal(size=rows) + separation * (labels - 0.5))
        stopped.append(bool(labels_are_predictions(binary(scale * log_odds), labels)))
    for _ in range(200):
        log_odds = rng.normal(-1, 8, rows)
        stopped.append(bool(labels_are_predictions(binary(scale * log_odds), rng.random(rows) < expit(log_odds))))
    assert np.mean(stopped) <= 0.005


def test_positives_that_all_share_the_highest_score_are_no_step():
    log_odds = np.append(np.linspace(-2, 1, 300), np.full(300, 1.0))
    assert labels_are_predictions(binary(log_odds), np.arange(600) >= 300) is None


@pytest.mark.slow
def test_a_patients_many_rows_are_one_piece_of_evidence_against_the_labels():
    patients = np.arange(120) // 20
    log_odds = np.array([-2, -0.5, -0.1, 0.1, 0.5, 2])[patients]
    found = cj.referral.certify_triage(binary(log_odds), log_odds > 0, positive=1, min_sensitivity=0.1, groups=patients)
    assert found.certified and labels_are_predictions(binary(log_odds), log_odds > 0)
