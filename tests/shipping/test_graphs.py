"""Models, pipelines and decisions as ONNX graphs. tests/conformance covers each calibrator."""

import dataclasses
import functools
import json
import sys
import venv
from pathlib import Path
from subprocess import run

import jax
import numpy as np
import onnx
import onnxruntime
import own
import pandas as pd
import pytest
from graphs import Exported, awkward, spoilt
from numpy.testing import assert_allclose, assert_array_equal
from risks import answers, cohort, fitted, with_a_dip

import calib_jax as cj
from support import ROOT, members, probs, synthetic

slow, release = pytest.mark.slow, pytest.mark.release
SAMPLES = ROOT / "tests" / "samples" / "fitted_v2"
LOGITS, LABELS = synthetic()
CERTIFY = functools.partial(cj.referral.certify, max_risk=0.45)


def same(found, expected):
    assert list(found) == list(expected)
    assert_allclose(found["probabilities"], expected["probabilities"], atol=1e-5, rtol=0)
    for name in list(expected)[1:]:
        assert_array_equal(found[name], expected[name], name)


def is_referred(found):
    referrals = {"triage": 1, "accepted": False, "set": True}
    return np.isnan(found["probabilities"]).all() and all((found[x] == referrals[x]).all() for x in list(found)[1:])


def never_bolder(found, expected):
    return (
        ((found["triage"] == expected["triage"]) | (found["triage"] == 1)).all()
        and (found["accepted"] <= expected["accepted"]).all()
        and (found["set"] >= expected["set"]).all()
    )


@pytest.mark.parametrize("kind", ["probs", "logits", "percent"])
@pytest.mark.slow
def test_a_single_score_goes_in_as_its_file_had_it(read, kind):
    scores, labels = cohort(kind)
    model = fitted(read(scores, labels, scores=kind))
    graph = Exported(model)
    scores = np.append(scores, [-np.inf, np.inf] if kind == "logits" else [0, 1, -1e-5, 1 + 1e-5])
    same(graph(scores[:, None]), answers(model, read(scores, model=model, scores=kind).logits))
    assert is_referred(graph([[np.nan]] if kind == "logits" else [[np.nan], [-0.1], [101], [np.inf]]))
    assert json.loads(graph.metadata["class_names"]) == ["well", "ill"]
    assert "a sensitivity of at least 90% for ill" in graph.metadata["promise"]


def test_a_logarithm_goes_in_as_one(read):
    scores, labels = cohort()
    predictions = read(scores := np.log10(scores.clip(0.001)), labels, column="log10_prob")
    model = fitted(predictions)
    same(Exported(model)(scores[:, None]), answers(model, predictions.logits))


@slow
@pytest.mark.parametrize("has_members", [False, True])
def test_scores_that_float32_cannot_tell_apart_get_the_safe_decision(read, has_members):
    """Near 1, rounding the input moves a case much further than the library's allowance for ties."""
    scores, labels = cohort()
    scores = 1 - (1.01 - scores) * 1e-6
    model = fitted(predictions := read(scores, labels), "none")
    if has_members:  # and so no cut-offs
        model = dataclasses.replace(model, num_members=2, calibrator=pooled(model.calibrator))
        predictions = dataclasses.replace(predictions, logits=np.stack([predictions.logits] * 2))
    inputs, expected = (
        np.stack([scores[:, None]] * 2) if has_members else scores[:, None],
        answers(model, predictions.logits),
    )
    assert never_bolder(narrow := Exported(model)(inputs), expected) and {0, 1, 2} == set(narrow["triage"])
    same(Exported(model, dtype=np.float64)(inputs), expected)


def pooled(calibrator):
    return cj.ensembles.PoolThenCalibrate(calibrator, cj.ensembles._pools.NamedPool("mean"), 2, 2)


@slow
def test_a_map_without_cutoffs_still_exports(read):
    predictions = read(scores := cohort()[0], cohort()[1])
    model = with_a_dip(fitted(predictions))
    same(Exported(model, dtype=np.float64)(scores[:, None]), answers(model, predictions.logits))


@release
@pytest.mark.parametrize("method", ["bayesian", "vector", "multiclass-isotonic", "temperature+isotonic"])
def test_the_rows_that_set_the_thresholds_are_decided_alike(tmp_path, method):
    logits, labels = synthetic(rows=600)
    scores = probs(logits).round(2)
    pd.DataFrame(scores, columns=list("abcd")).assign(label=labels).to_csv(tmp_path / "a.csv", index=False)
    predictions = cj.predictions.read(tmp_path / "a.csv", positive=["a", "c"])
    model = fitted(predictions, method, min_sensitivity=0.9, min_specificity=0.9, max_risk=0.35, coverage=0.9)
    graph = Exported(model)
    same(found := graph(scores), answers(model, predictions.logits))
    assert set(found["triage"]) == {0, 1, 2} and 0 < found["accepted"].mean() < 1
    assert is_referred(graph([[0.5, 0.5, 0.5, 0.5], [1.1, -0.1, 0, 0], [0, 0, 0, 0], [np.nan, 1, 0, 0]]))


@slow
def test_a_confidence_comes_with_its_class(tmp_path):
    logits, labels = synthetic(rows=600)
    names, confidence, predicted = np.array(list("abcd")), probs(logits).max(axis=1).round(3), logits.argmax(axis=1)
    table = pd.DataFrame({"prediction": names[predicted], "confidence": confidence, "label": names[labels]})
    table.to_csv(tmp_path / "a.csv", index=False)
    model = fitted(predictions := cj.predictions.read(tmp_path / "a.csv"), max_risk=0.35)
    graph = Exported(model)
    same(graph(confidence[:, None], predicted=predicted), answers(model, predictions.logits))
    assert is_referred(graph([[0.9], [0.1], [1.5]], predicted=np.array([4, 0, 0])))


@release
def test_an_updated_ensemble(tmp_path):
    logits, labels = members(count=3)
    np.savez(tmp_path / "a.npz", logits=logits, labels=labels)
    model = fitted(cj.predictions.read(tmp_path / "a.npz"), coverage=None)
    model = cj.predictions.update(model, prevalence={"0": 0.7})
    same(Exported(model)(logits), answers(model, logits))


def test_a_binary_row_exactly_on_a_threshold_and_the_floats_beside_it():
    edges = {"low": np.float32(-2.3), "high": np.float32(0.7), "positive": (1,), "num_classes": 2}
    triage = dataclasses.replace(cj.load(SAMPLES / "triage.npz"), **edges)
    certificate = cj.load(SAMPLES / "model.npz").certificate
    certificate = dataclasses.replace(certificate, log_odds=np.float32(1.7), class_accepted=None, class_errors=None)
    cuts = np.float32([triage.low, triage.high, certificate.log_odds, -certificate.log_odds])
    odds = np.concatenate([np.nextafter(cuts, -np.inf), cuts, np.nextafter(cuts, np.inf)])
    logits = np.stack([0 * odds, odds], axis=1)
    assert_array_equal(outcomes := Exported(triage).first(logits), triage.decide(logits))
    assert_array_equal(accepted := Exported(certificate).first(logits), certificate.accepts(logits))
    assert outcomes[[0, 4, 5, 9]].tolist() == [0, 1, 1, 2] and accepted[[6, 10]].tolist() == [False, True]


@slow
@pytest.mark.parametrize(
    ("classes", "options"),
    [
        (4, {"keep_top_class": True, "score": "aps"}),
        (4, {"key": jax.random.key(0), "score": "raps"}),
        pytest.param(40, {"score": "raps", "free_classes": 3}, marks=release),
    ],
)
def test_sets_of_every_kind(classes, options):
    logits, labels = synthetic(classes=classes)
    sets = cj.conformal.fit(logits := logits.round(), labels, alpha=0.3, **options)
    for rows in (logits, awkward(logits)):
        assert_array_equal(Exported(sets).first(rows), sets(rows))


@slow
def test_a_masked_option_is_left_out_as_in_the_library():
    logits = np.float32(np.where(np.arange(4)[None] == 3, -1e4, LOGITS))
    sets = cj.conformal.fit(logits, np.arange(120) % 3, alpha=0.1, score="aps")
    assert_array_equal(found := Exported(sets).first(logits), sets(logits))
    assert not found[:, 3].any()


@slow
def test_saturated_sets_keep_their_top_class():
    """Every validation score has underflowed to 0, and so has the threshold."""
    sets = cj.conformal.fit(logits := np.float32(95 * np.eye(4)[LABELS]), LABELS, alpha=0.2)
    assert_array_equal(Exported(sets).first(logits), np.eye(4, dtype=bool)[LABELS])


@release
def test_a_certificate_by_uncertainty_takes_it_as_an_input():
    doubt = np.float32(1 - probs(LOGITS).max(axis=1)).round(2)
    certificate = CERTIFY(LOGITS, LABELS, uncertainty=doubt)
    graph, expected = Exported(certificate), certificate.accepts(LOGITS, uncertainty=doubt)
    assert_array_equal(graph.first(LOGITS, uncertainty=doubt), expected)
    assert expected.any() and not graph.first(LOGITS, uncertainty=np.nan * doubt).any()


def test_a_stored_pipeline_takes_all_its_views_or_those_with_weight():
    pipeline = dataclasses.replace(cj.load(SAMPLES / "pipeline.npz"), view_weights=(0.5, 0, 0.25, 0, 0, 0.25))
    views, graph = awkward(members(count=6)[0]), Exported(pipeline)
    found = graph(views)
    assert_allclose(found["probabilities"], np.exp(pipeline(None, views, check_drift=False)), atol=1e-5)
    same(graph(views[[0, 2, 5]]), found)
    assert is_referred(graph(views[:4])) and is_referred(graph(spoilt(views)[:, 1:4]))
    offered = json.loads(graph.metadata["offered_views"])
    assert json.loads(graph.metadata["views"]) == ["original", offered[2], offered[5]] and offered[2] in str(pipeline)


@slow
@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_a_pipeline_with_a_decision(shape):
    logits, labels = members(count=6, rows=600)
    logits = logits.reshape(2, 3, 600, 4) if shape else logits[0]
    options = {"fit": cj.calibrators.fit_temperature, "decision": CERTIFY, "pool": cj.ensembles.median_pool}
    pipeline = cj.fit_pipeline(None, logits, labels, **options)
    log_probs = pipeline(None, logits)
    same(
        Exported(pipeline)(logits),
        {"probabilities": np.exp(log_probs), "accepted": pipeline.decision.accepts(log_probs)},
    )


@slow
def test_a_pipeline_whose_calibrator_takes_raw_logits_or_members():
    stored, logits = cj.load(SAMPLES / "pipeline.npz"), members(count=3)[0]
    bare = dataclasses.replace(stored, views=(), view_weights=(1.0,), decision=None, adaptation=None)
    raw = dataclasses.replace(bare, calibrator=cj.load(SAMPLES / "vector.npz"), normalises=False)
    joint = dataclasses.replace(bare, calibrator=cj.load(SAMPLES / "joint.npz"), num_members=3)
    for pipeline, x in ((raw, logits[0] + 5), (joint, logits[None])):
        assert_allclose(Exported(pipeline).first(x), np.exp(pipeline(None, x, check_drift=False)), atol=1e-5)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_a_pool_takes_any_number_of_members(count):
    logits = members(count=count)[0]
    median = np.median(probs(logits), axis=0)
    found = Exported(cj.ensembles.median_pool).first(logits)
    assert_allclose(found, median / median.sum(axis=1, keepdims=True), atol=1e-6)
    trimmed = Exported(functools.partial(cj.ensembles.trimmed_pool, trim=1)).first(logits)
    assert np.isnan(trimmed).all() if count < 3 else np.allclose(trimmed, found)


class Halving(cj.Calibrator):
    def apply(self, logits):
        return jax.nn.log_softmax(logits / 2)

    def to_onnx(self):
        return onnx.parser.parse_graph(
            "g (float[N, C] x) => (float[N, C] y) <float two = {2}> { h = Div(x, two) y = LogSoftmax(h) }"
        )


def test_a_class_of_ones_own_brings_its_graph():
    assert_allclose(
        Exported(cj.calibrators.Chain((Halving(), Halving()), 4)).first(LOGITS), probs(LOGITS / 4), atol=1e-6
    )


class Confident(cj.Decision):
    def promises(self, class_names=()):
        return [cj.Promise("accuracy", 0.9)]

    def to_onnx(self):
        return onnx.parser.parse_graph(
            "g (float[N, C] x) => (bool[N, C] y) <float least = {-0.1}> { y = Greater(x, least) }"
        )


def test_a_decision_of_ones_own_and_a_second_of_one_kind_follow_the_others():
    model = cj.load(SAMPLES / "model.npz")
    graph = Exported(dataclasses.replace(model, other_decisions=(Confident(), model.certificate)))
    found = graph(LOGITS)
    assert list(found) == ["probabilities", "accepted", "decision", "accepted_2"]
    assert_array_equal(found["decision"], model(LOGITS) > -0.1)
    assert not graph(spoilt(LOGITS))["decision"][1:4].any() and "Confident promises" in graph.metadata["promise"]


def test_it_is_joined_to_a_networks_graph(tmp_path):
    calibrator = cj.load(SAMPLES / "temperature.npz")
    network = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 18]> g (float[N, 4] x) => (float[N, 4] logits) { logits = Neg(x) }'
    )
    cj.export_onnx(tmp_path / "a.onnx", calibrator)
    joined = onnx.compose.merge_models(network, onnx.load(tmp_path / "a.onnx"), io_map=[("logits", "logits")])
    (found,) = onnxruntime.InferenceSession(joined.SerializeToString()).run(["probabilities"], {"x": -LOGITS})
    assert_allclose(found, np.exp(calibrator(LOGITS)), atol=1e-6)


def test_what_cannot_be_exported_says_what_to_do(tmp_path):
    class Shifted(cj.calibrators.TemperatureScaling):
        def apply(self, logits):
            return super().apply(logits)[..., ::-1]

    class Mistaken(Halving):
        def apply(self, logits):
            return jax.nn.log_softmax(logits / 3)

    temperature = cj.load(SAMPLES / "temperature.npz")
    cj.export_onnx(path := tmp_path / "a.onnx", temperature)
    old = path.read_bytes()
    for part, options, message in [
        (cj.calibrators.Chain((own.Flattening(0.1, 4),), 4), {}, "Add to Flattening a method to_onnx"),
        (Shifted(2.0, 4), {}, "Add to Shifted a method to_onnx"),
        (Mistaken(), {}, "Mistaken.to_onnx gives other probabilities"),
        (own.softest_pool, {}, "Make softest_pool a class"),
        (cj.load(SAMPLES / "totals.npz"), {}, "A Totals cannot be exported"),
        ("model.npz", {}, "calib_jax.load"),
        (jax.tree.map(lambda x: np.stack([x, x]), temperature), {}, "batch of fits"),
        (dataclasses.replace(temperature, temperature=np.float32(np.nan)), {}, "impossible values"),
        (temperature, {"class_names": ["a", "b"]}, "a different name for each class"),
        (temperature, {"dtype": np.float16}, "float32 or float64"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            cj.export_onnx(path, part, **options)
    assert [x.read_bytes() for x in tmp_path.iterdir()] == [old]


def test_an_export_replaces_an_earlier_one_and_no_other_graph(tmp_path):
    temperature, network = cj.load(SAMPLES / "temperature.npz"), onnx.helper.make_model(Halving().to_onnx())
    for part in (temperature, cj.ensembles.mean_pool):
        cj.export_onnx(tmp_path / "a.onnx", part)
    assert len(onnx.load(tmp_path / "a.onnx").graph.input[0].type.tensor_type.shape.dim) == 3
    onnx.save(network, tmp_path / "network.onnx")
    with pytest.raises(FileExistsError, match="Choose another name"):
        cj.export_onnx(tmp_path / "network.onnx", temperature)
    assert onnx.load(tmp_path / "network.onnx") == network


def test_a_file_runs_where_there_is_only_onnxruntime_and_numpy(tmp_path):
    model = cj.load(SAMPLES / "model.npz")
    cj.export_onnx(tmp_path / "model.onnx", model)
    assert {node.domain for node in onnx.load(tmp_path / "model.onnx").graph.node} == {""}
    venv.create(tmp_path / "bare", symlinks=True)
    packages = tmp_path / "bare" / "lib" / f"python3.{sys.version_info.minor}" / "site-packages"
    for module in (np, onnxruntime):
        for folder in Path(module.__file__).parents[1].glob(f"{module.__name__}*"):
            (packages / folder.name).symlink_to(folder)
    np.save(tmp_path / "logits.npy", LOGITS)
    script = (
        "import importlib.util, numpy as np, onnxruntime as ort\n"
        "assert not any(map(importlib.util.find_spec, ['jax', 'calib_jax', 'onnx']))\n"
        "np.savez('out.npz', *ort.InferenceSession('model.onnx').run(None, {'logits': np.load('logits.npy')}))"
    )
    run([tmp_path / "bare" / "bin" / "python", "-I", "-c", script], cwd=tmp_path, check=True)
    expected = answers(model, LOGITS)
    with np.load(tmp_path / "out.npz") as found:
        same(dict(zip(expected, found.values(), strict=True)), expected)
