import json

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import calib_jax as cj
from support import compilations, probs, succeeds, synthetic


def predictions(logits, labels, **columns):
    names = tuple(map(str, range(logits.shape[-1])))
    return cj.predictions.Predictions(np.float32(logits), labels, names, "logits", columns, names, (), ())


def evaluated(logits, labels, method="temperature", **columns):
    rows = predictions(logits, labels, **columns)
    return cj.predictions.evaluate(rows, cj.predictions.fit(rows, method=method)[0], group=next(iter(columns), None))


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


@pytest.mark.slow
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


def test_a_rare_class_stays_in_the_resamples():
    evaluation = cj.predictions.evaluate(predictions(np.array([[2, 0]] * 200), 1 * (np.arange(200) < 2)))
    assert evaluation.summary["intervals"]["before"]["balanced_accuracy"] == approx([0.5, 0.5])
    assert evaluation.summary["resamples_without_a_class"] == approx(1000 * 0.99**200, abs=35)
    assert "left out a rare class" in evaluation.findings()[-1]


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


@pytest.mark.slow
def test_an_interval_from_one_positive_case_comes_with_a_warning():
    with pytest.warns(cj.CalibrationWarning, match="Class 1 has under 5"):
        cj.uncertainty.bootstrap(cj.metrics.auroc, synthetic(classes=2)[0], 1 * (np.arange(120) == 0), num_resamples=20)
