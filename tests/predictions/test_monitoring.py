"""Replaying a log: missing labels, patients, weights and dates."""

import json
from functools import cache

import numpy as np
import pytest
from scipy.special import expit

import calib_jax as cj

ROWS = 4000


def cohort(seed, rows=ROWS, each=1):
    """Calibrated log-odds and labels. The rows of one patient have much the same risk."""
    rng = np.random.default_rng(seed)
    odds = rng.normal(-1, 2, rows // each).repeat(each) + rng.normal(0, 0.3, rows // each * each)
    return odds, 1 * (rng.random(len(odds)) < expit(odds))


def table(odds, labels, **columns):
    logits = np.stack([0 * odds, odds], axis=1)
    found = cj.predictions.from_arrays(logits, np.maximum(labels, 0), columns=columns)
    found.labels[labels < 0] = -1
    return found


@cache
def model(**options):
    found = table(*cohort(0, 2000), patient=np.arange(2000), w=np.ones(2000))
    return cj.predictions.fit(found, method="none", positive="1", min_sensitivity=0.9, **options)[0]


def replay(odds, labels, fitted=None, columns=(), **options):
    columns = {"day": np.datetime64("2024-01-01") + np.arange(len(odds)) // 10} | dict(columns)
    return cj.predictions.monitor(table(odds, labels, **columns), fitted or model(), date="day", **options)


def with_a_fault(seed, last=800):
    odds, labels = cohort(seed)
    return odds - 3 * (np.arange(ROWS) >= ROWS - last), labels


def without(labels, chance, seed=0):
    return np.where(np.random.default_rng([seed, 1]).random(len(labels)) < chance, -1, labels)


def outcome(result):
    return "alarm" if result.summary["alarm"] else "quiet" if result.summary["checked"] else "unchecked"


@pytest.mark.parametrize("options", [{}, {"label_delay": 90}])
def test_a_few_missing_labels_hide_no_fault(options):
    odds, labels = with_a_fault(1)
    result = replay(odds, without(labels, 0.06 * (np.arange(ROWS) >= 3200)), **options)
    assert outcome(result) == "alarm" and 3200 < result.summary["alarms"][0]["at"] < 3500
    assert result.monitor.alarm and json.dumps(result.summary, allow_nan=False)


def test_labels_that_arrive_first_raise_no_false_alarm():
    odds, labels = cohort(1)
    late = without(labels, (np.arange(ROWS) >= 3400) & (labels == 0))
    result = replay(odds, late)
    assert outcome(result) == "quiet" and result.summary["waiting"] == 600
    overdue = replay(odds, late, label_delay=0)
    assert outcome(overdue) == "unchecked" and "label_delay=" in str(overdue)
    assert outcome(replay(odds, late, label_delay=60)) == "quiet"


@pytest.mark.slow
def test_a_log_that_could_hide_a_fault_is_not_checked():
    odds, labels = cohort(1)
    assert "nothing could be checked" in str(nothing := replay(odds, 0 * labels - 1))
    never_followed_up = replay(odds, without(labels, odds < -4))
    half = replay(odds, without(labels, 0.5 * (np.arange(ROWS) > 2000)))
    not_since = replay(odds, without(labels, (odds < -3) & (np.arange(ROWS) > 2500)))
    assert {*map(outcome, [nothing, never_followed_up, half, not_since, replay(odds, labels, label_delay=300)])} == {
        "unchecked"
    }


@pytest.mark.slow
def test_recent_cases_may_wait_for_their_labels_unless_they_have_drifted():
    for (odds, labels), expected in ((cohort(1), "quiet"), (with_a_fault(1, last=400), "unchecked")):
        assert outcome(replay(odds, without(labels, np.arange(ROWS) >= 3600), label_delay=40)) == expected


@pytest.mark.slow
def test_a_random_sample_is_checked_once_that_is_said():
    odds, labels = cohort(1)
    blind = replay(odds := odds - 1.5, sample := without(labels, 0.8))
    assert outcome(blind) == "unchecked" and "alone would raise" in str(blind) and "weight_column=" in str(blind)
    assert outcome(replay(odds, sample, columns={"w": np.full(ROWS, 5)}, weight_column="w")) == "alarm"


@pytest.mark.parametrize("keeps_the_others", [False, True])
@pytest.mark.slow
def test_the_weights_that_a_model_was_fitted_with_are_carried_over(keeps_the_others):
    for (odds, labels), expected in ((cohort(1), "quiet"), (with_a_fault(1, last=2000), "alarm")):
        weights = np.where(labels == 1, 1, 5)
        labels = without(labels, 1 - 1 / weights)
        rows = (labels >= 0) | keeps_the_others
        columns = {"w": np.where(labels < 0, 0, weights)[rows]}
        result = replay(odds[rows], labels[rows], model(weight_column="w"), columns)
        assert outcome(result) == expected and result.summary["weight_column"] == "w"


@pytest.mark.slow
def test_a_promise_keeps_its_unit():
    odds, labels = cohort(1, each=4)
    patients = np.arange(ROWS) // 4
    per_case = replay(odds, labels, columns={"patient_id": patients})
    assert outcome(per_case) == "quiet" and per_case.summary["units"] == 1000 and "grouped by it" in str(per_case)
    per_patient = model(group="patient")
    for columns in ({}, {"lesion_id": patients}):
        assert outcome(result := replay(*cohort(1), per_patient, columns)) == "unchecked" and "group=" in str(result)
    assert outcome(replay(*cohort(1), per_patient, {"id": np.arange(ROWS)}, group="id")) == "quiet"
    assert outcome(replay(*with_a_fault(1), per_patient)) == "alarm"  # by the checks of calibration


def test_a_stray_date_is_named():
    days = np.datetime64("2024-01-01") + np.arange(ROWS) // 10
    days[17] = "2042-01-02"
    with pytest.raises(ValueError, match=r"row 18.*2042-01-02.*leave out label_delay="):
        replay(*cohort(1), columns={"day": days}, label_delay=30)
    assert "2042-01-02, which lies" in str(replay(*cohort(1), columns={"day": days}))


@pytest.mark.slow
def test_the_order_of_the_file_changes_nothing():
    odds, labels = with_a_fault(1)
    days, order = np.datetime64("2024-01-01") + np.arange(ROWS) // 500, np.argsort(labels)
    first, second = (replay(odds[x], labels[x], columns={"day": days[x]}) for x in (slice(None), order))
    assert first.summary["alarms"] == second.summary["alarms"] != []


@pytest.mark.slow
@pytest.mark.parametrize("labels_of", [with_a_fault(1)[1], np.full(ROWS, -1)])
def test_the_page_opens_with_the_outcome(labels_of, tmp_path):
    result = replay(with_a_fault(1)[0], labels_of)
    cj.report.write_html(tmp_path / "a.html", result)
    colour = "no" if result.summary["alarm"] else "unknown"
    assert f'"verdict {colour}">\n<h2>{result.summary["headline"]}' in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize(("dropped", "expected"), [(200, "quiet"), (2000, "unchecked")])
def test_a_log_that_was_largely_left_out_is_not_checked(dropped, expected):
    log = table(*cohort(1), day=np.datetime64("2024-01-01") + np.arange(ROWS) // 10)
    log.left_out["without a score"] = dropped
    assert outcome(cj.predictions.monitor(log, model(), date="day")) == expected
