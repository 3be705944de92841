import dataclasses
import json
import re

import numpy as np
import pytest
from pytest import approx
from scipy import stats
from scipy.special import expit

import calib_jax as cj
from support import allows, compilations, probs, succeeds, synthetic


def predictions(logits, labels, **columns):
    names = tuple(map(str, range(logits.shape[-1])))
    return cj.predictions.Predictions(np.float32(logits), labels, names, "logits", columns, names, (), ())


def evaluated(logits, labels, method="temperature", **columns):
    rows = predictions(logits, labels, **columns)
    other = predictions(*synthetic(7)) if len(labels) == 120 else predictions(*synthetic(7, *logits.shape, 3))
    return cj.predictions.evaluate(rows, cj.predictions.fit(other, method=method)[0], group=next(iter(columns), None))


def test_values_are_the_metrics_and_intervals_are_scipys():
    logits, labels = synthetic()
    summary = evaluated(logits, labels).summary
    for name in ("accuracy", "balanced_accuracy", "nll", "brier", "ece"):
        assert summary["before"][name] == approx(float(cj.metrics.METRICS[name].function(logits, labels)), abs=1e-6)
    losses = -np.log(probs(logits)[np.arange(120), labels])
    expected = stats.bootstrap((losses,), np.mean, method="percentile", random_state=0).confidence_interval
    assert summary["intervals"]["before"]["nll"] == approx(list(expected), abs=0.04)  # 3 sd of 1,000 resamples
    assert summary["by_class"][2]["before"]["nll"] == approx(losses[labels == 2].mean())


def test_a_second_evaluation_compiles_nothing():
    evaluated(*synthetic(0))
    with compilations() as compiled:
        evaluated(*synthetic(1))
    assert compiled == []


@pytest.mark.release
def test_memory_does_not_grow_with_resamples_times_classes():
    megabytes = json.loads(succeeds("-m", "experiments.benchmarks.evaluation", "--only", "10000", "100"))["megabytes"]
    assert megabytes < 1000


@pytest.mark.parametrize("gap", [0.012, 0.2])
@pytest.mark.slow
def test_the_interval_on_ece_covers_the_truth(gap):
    rng, intervals = np.random.default_rng(0), []
    for _ in range(40):
        confidence = rng.uniform(0.5, 1, 200)
        rows = predictions(np.log([1 - confidence, confidence]).T, 1 * (rng.random(200) < confidence - gap))
        intervals.append(cj.predictions.evaluate(rows).summary["intervals"]["before"]["ece"])
    low, high = np.transpose(intervals)
    assert np.mean((low <= gap) & (gap <= high)) >= 0.9
    assert low.mean() >= gap - 0.15 and high.mean() <= gap + 0.15


@pytest.mark.slow
def test_the_change_in_ece_is_clear_only_when_there_is_one():
    logits, labels = synthetic(rows=6000, classes=2, temperature=3)
    assert evaluated(logits, labels).summary["intervals"]["change"]["ece"][1] < -0.05
    assert evaluated(logits, labels, "none").summary["intervals"]["change"]["ece"] == approx([0, 0], abs=1e-6)


def test_a_rare_class_leaves_balanced_accuracy_uncertain():
    summary = cj.predictions.evaluate(predictions(np.array([[2, 0]] * 200), 1 * (np.arange(200) < 2))).summary
    highest_recall = stats.binomtest(0, 2).proportion_ci().high
    low, high = summary["intervals"]["before"]["balanced_accuracy"]
    assert 0.48 < low < 0.5 and high >= (1 + highest_recall) / 2
    assert summary["resamples_without_a_class"] == approx(1000 * 0.99**200, abs=35)


def test_no_mistake_is_no_proof_of_none():
    logits, _ = synthetic()
    summary = cj.predictions.evaluate(predictions(logits, logits.argmax(axis=1))).summary
    assert summary["intervals"]["before"]["accuracy"] == approx(
        list(stats.binomtest(120, 120).proportion_ci()), abs=5e-3
    )


def test_one_group_gives_no_interval_and_no_verdict(tmp_path):
    evaluation = evaluated(*synthetic(), patient=np.array(["A"] * 120))
    assert json.loads(json.dumps(evaluation.summary, allow_nan=False))["intervals"]["change"]["nll"] == [None, None]
    assert "cannot be judged" in evaluation.findings()[0] and "95%" not in evaluation.findings()[-1]
    cj.report.write_html(tmp_path / "a.html", evaluation)
    assert "[" not in "".join(map("".join, evaluation.table())) and "helped" not in (tmp_path / "a.html").read_text()


def test_subgroups_that_differ_in_letter_case_are_one():
    rows = cj.predictions.from_arrays(*synthetic(), columns={"site": ["ROSENDAHL", "rosendahl", "rosendahl", "x"] * 30})
    parts = cj.predictions.evaluate(rows, subgroup="site").summary["subgroups"]["site"]
    assert [(part["name"], part["rows"]) for part in parts] == [("rosendahl", 90), ("x", 30)]


def test_the_floor_of_ece_is_the_public_one():
    logits, labels = synthetic()
    summary = cj.predictions.evaluate(predictions(logits, labels)).summary
    assert summary["before"]["ece_floor"] == approx(cj.uncertainty.ece_floor(logits), abs=1e-6)


def clinic(seed, **columns):
    """Calibrated, with two rows a lesion."""
    rng = np.random.default_rng(seed)
    odds = rng.normal(0, 2, 500).repeat(2)
    labels = 1 * (rng.random(500).repeat(2) < expit(odds))
    logits = np.stack([0 * odds, odds + rng.normal(0, 0.3, 1000)], axis=1)
    return cj.predictions.from_arrays(logits, labels, classes=["nv", "mel"], columns=columns)


LESIONS = np.arange(1000) // 2


@pytest.fixture(scope="module")
def per_lesion():
    goals = {"positive": "mel", "min_sensitivity": 0.8, "confidence": 0.999}
    return cj.predictions.fit(clinic(0, lesion_id=LESIONS), method="none", group="lesion_id", **goals)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("columns", "group"),
    [({}, None), ({"study_id": LESIONS}, None), ({"lesion_id": LESIONS, "row": range(1000)}, "row")],
)
def test_a_promise_per_group_gets_no_verdict_without_its_groups(per_lesion, columns, group):
    summary = cj.predictions.evaluate(clinic(1, **columns), per_lesion, group=group).summary
    assert (summary["audit"]["verdict"], summary["audit"]["promises"][0]["estimate"]) == ("not shown", None)
    assert summary["verdict"]["answer"] == "unknown" and "group=" in summary["verdict"]["headline"]


@pytest.mark.slow
def test_the_groups_may_have_another_name_if_that_is_given(per_lesion):
    audit = cj.predictions.evaluate(clinic(1, study_id=LESIONS), per_lesion, group="study_id").summary["audit"]
    assert audit["verdict"] == "met" and audit["promises"][0]["counted"] == clinic(1).labels.sum() / 2


@pytest.mark.slow
@allows("drifted")
def test_cases_in_doubt_cannot_meet_a_promise_or_pick_a_model(per_lesion):
    test = clinic(1, lesion_id=LESIONS)
    labelled_by_score = dataclasses.replace(test, labels=np.where(test.logits[:, 1] < -1, -1, test.labels))
    with pytest.raises(ValueError, match="score differently"):
        cj.predictions.evaluate(labelled_by_score, per_lesion)
    test.labels[:] = np.where(LESIONS % 10 > 0, test.logits.argmax(axis=1), -1)
    evaluation = cj.predictions.evaluate(test, per_lesion)
    summary = evaluation.summary
    assert summary["audit"]["verdict"] == "not shown" and "own predictions" in summary["doubts"][0]
    fitted_on = cj.predictions.evaluate(clinic(0, lesion_id=LESIONS), per_lesion).summary
    assert (fitted_on["audit"]["verdict"], fitted_on["verdict"]["answer"]) == ("not shown", "unknown")
    assert summary["left_out"] == {"without a label": np.sum(test.labels < 0)} and "Met:" not in str(evaluation)
    worse = dataclasses.replace(test, logits=-test.logits, columns={})
    assert "cannot show which" in cj.predictions.compare(test, worse).summary["headline"]


@pytest.mark.slow
def test_repeated_ids_are_resampled_together_unasked():
    found, named = (
        cj.predictions.evaluate(clinic(1, patient_id=LESIONS), group=x).summary for x in (None, "patient_id")
    )
    assert (
        found["intervals"] == named["intervals"] and found["units"] == 500 and "grouped by it" in found["cautions"][0]
    )


@pytest.mark.slow
def test_the_report_has_one_sensitivity_and_one_count_of_misses(per_lesion, tmp_path):
    evaluation = cj.predictions.evaluate(clinic(1, lesion_id=LESIONS), per_lesion)
    cj.report.write_html(page := tmp_path / "a.html", evaluation)
    about_the_triage = page.read_text().partition("The rules, as they were certified")[0]
    (promise,) = evaluation.summary["audit"]["promises"]
    assert f"{promise['missed']} of {promise['counted']} lesions" in about_the_triage
    assert about_the_triage.count(">Sensitivity") == 1 and "Acting at" not in about_the_triage + str(evaluation)
    assert not re.search(r"\d patients|not shown", about_the_triage)
    cj.report.write_html(page, cj.predictions.compare(clinic(1), clinic(1)))
    assert "no clear difference" in page.read_text()


def test_a_report_replaces_no_file_of_another_kind(saved):
    table = saved("id,label\n", "report.html")
    with pytest.raises(FileExistsError, match="not an HTML page"):
        cj.report.write_html(table, cj.predictions.compare(*[predictions(*synthetic())] * 2))
    assert table.read_text() == "id,label\n"


def test_a_blank_is_no_site_and_none_is_a_subgroup():
    site, drug = (np.resize(names, 120) for names in (["1", "1.0", "2", "3", "", "NULL"], ["none", "a", ""]))
    rows = cj.predictions.from_arrays(*synthetic(), columns={"site": site, "drug": drug})
    summary = cj.predictions.evaluate(rows, site="site", subgroup="drug").summary
    assert [(x["name"], x["rows"]) for x in summary["sites"]["sites"]] == [("1", 40), ("2", 20), ("3", 20)]
    assert summary["sites"]["pooled"]["nll"]["sites"] == 3 and "40 cases name no site" in summary["sites"]["note"]
    assert {x["name"] for x in summary["subgroups"]["drug"]} == {"none", "a", ""}
