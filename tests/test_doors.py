"""A model and a pipeline are two doors to one job."""

import dataclasses
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx

import calib_jax as cj
from calib_jax._core.frozen import KINDS
from support import members, nll, probs, succeeds, synthetic

LOGITS, LABELS = synthetic(rows=400, classes=2)
PATIENTS = np.array([f"P{i // 2}" for i in range(400)])
DECISIONS = {
    "nothing": ({}, None),
    "referral": ({"max_risk": 0.3}, partial(cj.referral.certify, max_risk=0.3)),
    "triage": (
        {"min_sensitivity": 0.8, "positive": "1"},
        partial(cj.referral.certify_triage, positive=1, min_sensitivity=0.8),
    ),
}


def same_arrays(first, second):
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        assert_allclose(a, b, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "name"),
    [
        *(("temperature", name) for name in DECISIONS),
        ("vector", "referral"),
        pytest.param("auto", "triage", marks=pytest.mark.release),
    ],
)
def test_both_doors_give_the_same_result(method, name):
    goals, decision = DECISIONS[name]
    logits = LOGITS + np.float32(np.arange(400) % 3)[:, None]  # an offset, which vector scaling can see
    rows = cj.predictions.from_arrays(logits, LABELS, columns={"patient": PATIENTS})
    model, _ = cj.predictions.fit(rows, method=method, group="patient", seed=3, **goals)
    how = {"method": method} if method == "auto" else {"fit": cj.calibrators.METHODS[method].fit}
    pipeline = cj.fit_pipeline(None, logits, LABELS, decision=decision, groups=PATIENTS, seed=3, **how)
    assert_array_equal(pipeline(None, logits), model(logits))
    same_arrays((pipeline.decisions, pipeline.reference), (model.decisions, model.reference))
    site = cj.predictions.from_arrays(logits + np.float32([[0, 2]]), LABELS, columns={"patient": PATIENTS})
    adapted = dataclasses.replace(pipeline, decision=None).adapt(None, site.logits, labels=LABELS, groups=PATIENTS)
    same_arrays(adapted.adaptation, cj.predictions.update(model, site).adaptation)


@pytest.mark.slow
def test_members_and_weights_too():
    logits, labels = members()
    weights = 1.0 + labels
    rows = cj.predictions.from_arrays(logits, labels, columns={"w": weights})
    model, _ = cj.predictions.fit(rows, method="temperature", weight_column="w")
    for how in ({"method": "temperature"}, {"fit": cj.calibrators.fit_temperature}):
        pipeline = cj.fit_pipeline(None, logits[None], labels, weights=7 * weights, **how)
        assert_allclose(pipeline(None, logits[None], check_drift=False), model(logits), atol=1e-5)
    assert_allclose(model.export().call(logits[:, :3]), model(logits)[:3], atol=1e-5)


@pytest.fixture(scope="module")
def pipeline():
    return cj.fit_pipeline(None, LOGITS, LABELS, fit=cj.calibrators.fit_temperature, classes=["nv", "mel"])


@pytest.mark.slow
def test_a_pipeline_without_a_decision_warns_of_drift(pipeline):
    with pytest.warns(cj.CalibrationWarning, match="drifted.*probability of mel"):
        pipeline(None, LOGITS + np.float32([[0, 4]]))
    pipeline(None, LOGITS + np.float32([[0, 4]]), check_drift=False)
    pipeline(None, synthetic(1, rows=400, classes=2)[0])


@pytest.mark.slow
def test_a_patient_counts_once_in_a_pipelines_adaptation(pipeline):
    rows = np.append(np.arange(100), np.zeros(300, int))
    repeated = pipeline.adapt(None, LOGITS[rows], labels=LABELS[rows], groups=rows)
    once = pipeline.adapt(None, LOGITS[:100], labels=LABELS[:100])
    assert_allclose(repeated.adaptation.bias, once.adaptation.bias, atol=2e-3)
    sure = np.abs(np.diff(LOGITS)).ravel().argsort()[-2:].repeat(200)  # two patients are no evidence of a shift
    assert not pipeline.adapt(None, LOGITS[sure], groups=sure).adaptation.shifted


@pytest.mark.release
def test_a_pipeline_adapts_and_decides_under_jit(pipeline):
    def moved(pipeline, logits, labels):
        adapted = pipeline.adapt(None, logits[:200], labels=labels[:200])
        return adapted.with_decision(DECISIONS["triage"][1], None, logits[200:], labels[200:])

    site = synthetic(1, rows=400, classes=2, temperature=4)
    traced, eager = jax.jit(moved)(pipeline, *site), moved(pipeline, *site)
    assert_allclose(traced.decision.low, eager.decision.low, atol=5e-3)


@pytest.mark.slow
def test_a_users_decision_is_fitted_saved_written_audited_and_watched(tmp_path, request):
    request.addfinalizer(partial(KINDS.pop, "mylab.bold"))

    @cj.register("mylab.bold")
    class Bold(cj.Decision):
        floor: jax.Array

        def promises(self, class_names=()):
            return [cj.Promise("accuracy", 0.99)]

        def misses(self, logits, labels):
            return (logits.max(axis=-1) > self.floor)[:, None], (logits.argmax(axis=-1) != labels)[:, None]

        def columns(self, logits, class_names=()):
            return {"bold": np.asarray(logits.max(axis=-1) > self.floor)}

    def fit_bold(log_probs, labels):
        return Bold(jnp.median(log_probs.max(axis=-1)) - 0.2)

    model, _ = cj.predictions.fit(cj.predictions.from_arrays(LOGITS, LABELS), method="none", decision=fit_bold)
    cj.save(tmp_path / "model.npz", model)
    model, test = cj.load(tmp_path / "model.npz"), cj.predictions.from_arrays(*synthetic(1, rows=400, classes=2))
    evaluation = cj.predictions.evaluate(test, model)
    cj.report.write_html(tmp_path / "report.html", evaluation)
    assert (
        evaluation.summary["audit"]["verdict"] == "broken"
        and "rule Bold is broken" in (tmp_path / "report.html").read_text()
    )
    cj.predictions.write_calibrated(tmp_path / "out.csv", test, model)
    assert pd.read_csv(tmp_path / "out.csv").bold.sum() == evaluation.summary["audit"]["promises"][0]["counted"]
    assert "accuracy of at least 99%" in cj.Monitor.start(model).update(model(test.logits), test.labels).check


@pytest.mark.slow
def test_arrays_give_what_a_file_gives(tmp_path):
    names = np.array(["nv", "mel"])
    frame = pd.DataFrame(LOGITS, columns=names).assign(label=names[LABELS], site=["A", "B"] * 200)
    frame.to_csv(tmp_path / "a.csv", index=False)
    given = cj.predictions.from_arrays(LOGITS, frame.label, classes=names, columns=frame[["site"]])
    ours, read = (
        cj.predictions.evaluate(x, subgroup="site").summary for x in (given, cj.predictions.read(tmp_path / "a.csv"))
    )
    assert ours["before"] == approx(read["before"])
    assert ours["subgroups"]["site"][1]["before"] == approx(read["subgroups"]["site"][1]["before"])
    assert_array_equal(cj.predictions.from_arrays(LOGITS, LABELS + 1, classes=[1, 2]).labels, LABELS)
    for options, message in (
        ({"labels": frame.label}, "Pass classes="),
        ({"labels": LABELS, "classes": [1, 2]}, "is '0', but the classes are"),
        ({"classes": ["nv"]}, "2 classes its own name"),
        ({"columns": {"site": ["A"]}}, r"shape \[400\]"),
    ):
        with pytest.raises(ValueError, match=message):
            cj.predictions.from_arrays(LOGITS, **options)


@pytest.mark.slow
def test_a_model_refuses_arrays_whose_classes_are_in_another_order(pipeline):
    with pytest.raises(ValueError, match=r"classes=model\.class_names"):
        cj.predictions.evaluate(cj.predictions.from_arrays(LOGITS, LABELS, classes=["mel", "nv"]), pipeline)


@pytest.mark.slow
def test_labels_picked_by_outcome_are_weighted_to_a_stated_prevalence(pipeline):
    rng = np.random.default_rng(0)
    sick = 1 * (np.arange(4000) < 640)
    logits = np.asarray(cj.from_binary_logits(rng.normal(8 * sick - 4, 8)))  # far too extreme
    few = np.append(np.arange(25), 640 + np.arange(25))
    both = pipeline.adapt(None, logits[few], labels=sick[few], shares=[0.84, 0.16])(None, logits, check_drift=False)
    stated = pipeline.adapt(None, None, shares=[0.84, 0.16])(None, logits, check_drift=False)
    assert nll(both, sick) < 0.9 * nll(stated, sick)
    assert np.average(probs(both)[few, 1], weights=np.where(sick[few], 0.16, 0.84)) == approx(0.16, abs=0.002)


@pytest.mark.release
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_memory_is_bounded_with_very_many_classes():
    script = (
        "import numpy as np, calib_jax as cj; rng = np.random.default_rng(0); "
        "z, y = rng.normal(size=(200, 21843)).astype('f'), rng.integers(21843, size=200); z[range(200), y] += 6; "
        "cj.fit_pipeline(None, z, y)(None, z); print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    assert int(succeeds("-c", script)) < 1.5e6


def test_a_fit_built_by_hand_is_checked_as_a_loaded_one_is():
    with pytest.raises(ValueError, match="impossible values"):
        cj.calibrators.TemperatureScaling(temperature=-1.0, num_classes=2)([1.0, 3.0])


def test_a_matrix_of_too_many_classes_is_refused_beforehand():
    with pytest.raises(ValueError, match="too much memory"):
        cj.selection.select_calibrator(np.zeros((2, 10_000)), [0, 1], method="matrix")


@pytest.mark.slow
def test_weights_that_are_no_counts_get_advice_that_works():
    logits, labels = synthetic()
    with pytest.warns(cj.CalibrationWarning, match="effective sample size"):
        cj.calibrators.fit_bayesian(logits, labels, weights=np.full(120, 10, np.float32))
    weighted = cj.selection.select_calibrator(logits, labels, method="bayesian", weights=np.full(120, 10.0)).fitted
    assert_allclose(weighted(logits), cj.calibrators.fit_bayesian(logits, labels)(logits), atol=1e-6)
