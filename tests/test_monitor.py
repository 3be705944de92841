import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from scipy import stats
from scipy.special import expit

import calib_jax as cj

ROWS = 4000


def certificate(**options):
    """It accepts every case, for at most 5% errors."""
    return cj.referral.certify(np.float32([[3, 0]] * 120), [0] * 120, max_risk=0.05, **options)


def stream(rates, seed=0, each=1):
    """Tied scores with a confidence of 95%. A patient's rows are all right or all wrong."""
    wrong = np.random.default_rng(seed).random(len(rates) // each).repeat(each) < rates
    return np.log(np.float32([[0.95, 0.05]])).repeat(len(rates), 0), np.int32(wrong)


RISING = stream(np.repeat([0.04, 0.12], ROWS // 2))


def test_the_evidence_is_that_of_the_recipe():
    monitor = cj.Monitor.start(certificate()).update(*RISING)
    stakes, wealth, first = np.array([0.02, 0.05, 0.1, 0.2, 0.4, 0.7]), np.zeros(6), None
    for t, miss in enumerate(RISING[1]):
        wealth = (wealth + 1000 / ((t + 1000) * (t + 1001))) * (1 + stakes * (miss - 0.05) / 0.05)
        evidence = wealth.mean() + 1000 / (t + 1001)
        first = first or (t + 1) * (evidence >= 40)
    assert monitor.evidence[0] == approx(evidence / 40, rel=1e-3) and monitor.raised_at == first > ROWS // 2
    assert monitor.alarm and "error rate" in monitor.check and f"after {first:,} of 4,000" in str(monitor)


@pytest.mark.parametrize("groups", [None, np.arange(ROWS) // 7, (np.arange(ROWS) // 7).astype(str)])
def test_batches_and_a_pause_change_nothing(groups, tmp_path):
    whole = pieces = cj.Monitor.start(certificate())
    for start in range(0, ROWS, 250):
        rows = slice(start, start + 250)
        pieces = pieces.update(RISING[0][rows], RISING[1][rows], groups=None if groups is None else groups[rows])
        cj.save(tmp_path / "monitor.npz", pieces)
        pieces = cj.load(tmp_path / "monitor.npz")
    sizes, whole = jax.tree.map(np.shape, whole.state), whole.update(*RISING, groups=groups)
    assert jax.tree.map(np.shape, whole.state) == sizes and whole.seen == (ROWS if groups is None else ROWS // 7)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5), whole, pieces)


@pytest.mark.slow
def test_a_patients_rows_may_lie_apart_in_a_batch_and_padding_is_no_case():
    start, patients = cj.Monitor.start(certificate()), np.arange(ROWS) % 500
    order = np.argsort(patients, kind="stable")
    apart = start.update(*RISING, groups=patients)
    assert_allclose(
        apart.evidence, start.update(RISING[0], RISING[1][order], groups=patients[order]).evidence, rtol=1e-4
    )
    after_padding = apart.update(np.nan * RISING[0], RISING[1], groups=patients, weights=np.zeros(ROWS))
    jax.tree.map(assert_allclose, after_padding, apart)


@pytest.mark.slow
def test_under_jit_and_scan_where_bad_input_is_an_alarm():
    @jax.jit
    def run(monitor, batches):
        return jax.lax.scan(lambda monitor, batch: ((new := monitor.update(*batch)), new.alarm), monitor, batches)

    start, batches = cj.Monitor.start(certificate()), [x.reshape(40, 100, *x.shape[1:]) for x in RISING]
    last, alarms = run(start, batches)
    assert last.raised_at == start.update(*RISING).raised_at and alarms.argmax() == (last.raised_at - 1) // 100
    spoilt, alarms = run(start, [batches[0], np.where(np.arange(40)[:, None] == 3, -100, 0 * batches[1])])
    assert spoilt.check == "bad input" and alarms.tolist() == [False] * 3 + [True] * 37
    with pytest.raises(ValueError, match="mask"):
        start.update(*RISING, weights=1 + RISING[1])


@pytest.mark.slow
@pytest.mark.parametrize("each", [1, 8])
def test_false_alarms_stay_under_the_level_at_the_limit(each):
    start, groups = cj.Monitor.start(certificate(), confidence=0.9), np.arange(ROWS) // each
    streams = [stream(np.full(ROWS, 0.05), seed, each) for seed in range(300)]
    alarms = [start.update(*rows, groups=groups if each > 1 else None).alarm for rows in streams]
    assert 0 < np.mean(alarms) <= 0.1
    if each > 1:  # and the groups are what keeps it there
        assert np.mean([start.update(*rows).alarm for rows in streams[:50]]) > 0.3


@pytest.mark.parametrize(
    ("truth", "checks"),
    [
        (lambda p: p, set()),
        (lambda p: 1.2 * p, set()),
        (lambda p: 2 * p, {"risks too low", "over-confident"}),
        (lambda p: p / 3, {"risks too high", "under-confident"}),
    ],
)
def test_calibration_is_watched_with_a_tolerance(truth, checks):
    rng = np.random.default_rng(0)
    risks = rng.uniform(0.05, 0.3, ROWS)
    monitor = cj.Monitor.start().update(cj.from_binary_probs(risks), np.int32(rng.random(ROWS) < truth(risks)))
    assert {name for name, evidence in zip(monitor.checks, monitor.evidence, strict=True) if evidence >= 1} == checks
    assert monitor.check in (checks or [None]) and monitor.alarm == bool(checks)


@pytest.mark.slow
def test_a_triage_counts_a_patient_as_missed_by_any_case():
    fitted = cj.from_binary_probs([0.1] * 60 + [0.7] * 60), [0] * 60 + [1] * 60
    triage = cj.referral.certify_triage(*fitted, positive=1, min_sensitivity=0.9, groups=np.arange(120))
    logits = cj.from_binary_probs(
        np.where(np.arange(ROWS) % 20 == 0, 0.1, 0.99)
    )  # 5% of cases, and half of the patients
    assert (
        "sensitivity" in cj.Monitor.start(triage).update(logits, np.ones(ROWS, int), groups=np.arange(ROWS) // 10).check
    )
    with pytest.raises(ValueError, match=r"per patient.*groups="):
        cj.Monitor.start(triage).update(logits, np.ones(ROWS, int))


def exact_triage():
    """Per case. It rules out exactly a tenth of the positives of `cohort`."""
    odds = np.linspace(-12, 10, 20_001)
    shares = np.cumsum(stats.norm.pdf(odds, -1, 2) * expit(odds))
    fitted = cj.from_binary_probs([0.1] * 60 + [0.7] * 60), [0] * 60 + [1] * 60
    triage = cj.referral.certify_triage(*fitted, positive=1, min_sensitivity=0.9)
    return dataclasses.replace(triage, low=np.float32(odds[np.searchsorted(shares, 0.1 * shares[-1])]))


def cohort(rng, each=1):
    odds = rng.normal(-1, 2, ROWS // each).repeat(each)
    return odds, np.int32(rng.random(ROWS) < expit(odds))


def logits_of(odds):
    return np.float32(np.stack([0 * odds, odds], axis=1))


def test_a_missing_label_counts_as_the_one_that_suits_each_check_best():
    rng, start = np.random.default_rng(0), cj.Monitor.start(exact_triage())
    odds, labels = cohort(rng)
    logits, known, ruled_out = logits_of(odds - 1), rng.random(ROWS) > 0.03, odds - 1 < exact_triage().low
    found = start.update(logits, np.where(known, labels, -1), labelled=known)
    for check, best in enumerate([~ruled_out, 0, 1, odds > 1, odds <= 1]):
        filled = start.update(logits, np.int32(np.where(known, labels, best)))
        assert found.evidence[check] == approx(float(filled.evidence[check]), rel=1e-3)
    assert found.alarm and found.checked
    blind = start.update(logits_of(odds), labels, labelled=np.arange(ROWS) % 2)
    assert not blind.checked and not start.checked and str(blind).startswith("Could not check: 50%")


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["negatives", "positives that were caught"])
def test_missing_labels_raise_no_false_alarm_whatever_the_reason(lost):
    rng, start, alarms = np.random.default_rng(0), cj.Monitor.start(exact_triage()), []
    for _ in range(200):
        odds, labels = cohort(rng)
        known = ~((labels == 0 if lost == "negatives" else (labels == 1) & (odds > 0)) & (rng.random(ROWS) < 0.6))
        alarms.append([start.update(logits_of(odds), labels, **{how: known}).alarm for how in ("labelled", "weights")])
    kept, left_out = np.mean(alarms, axis=0)
    print(kept, left_out)
    assert kept <= 0.05 and left_out > 0.3


@pytest.mark.slow
def test_a_few_missing_labels_only_delay_an_alarm():
    rng, start, delays = np.random.default_rng(0), cj.Monitor.start(exact_triage()), []
    for _ in range(200):
        odds, labels = cohort(rng)
        logits = logits_of(odds - 1.5 * (np.arange(ROWS) >= 3200))
        monitors = (start.update(logits, labels, labelled=rng.random(ROWS) >= share) for share in (0, 0.06))
        delays.append([(monitor.raised_at or np.inf) - 3200 for monitor in monitors])
    print(np.median(delays, axis=0), np.max(delays, axis=0))
    assert np.isfinite(delays).all() and np.median(delays, axis=0)[1] < 1.5 * np.median(delays, axis=0)[0]


@pytest.mark.slow
@pytest.mark.parametrize("design", ["four images each", "more images of the sick"])
def test_a_promise_per_case_stays_one_among_patients(design):
    rng, start, alarms = np.random.default_rng(0), cj.Monitor.start(exact_triage()), []
    for _ in range(200):
        odds, labels = cohort(rng, 4 if design == "four images each" else 1)
        groups = np.arange(ROWS) // 4
        if design == "more images of the sick":  # whose positives that were caught come in fives
            caught = (labels == 1) & (odds > float(start.decisions[0].low))
            groups = np.where(caught, ROWS + np.cumsum(caught) // 5, np.arange(ROWS))
        alarms.append(start.update(logits_of(odds), labels, groups=groups).alarm)
    print(np.mean(alarms))
    assert np.mean(alarms) <= 0.05
    assert start.update(logits_of(odds - 1), labels, groups=groups).alarm
