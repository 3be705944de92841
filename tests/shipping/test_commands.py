"""`calib-jax show`, and the table of `calib-jax export`, used as by someone without the library."""

import dataclasses
import json
import re
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from risks import answers, cohort, fitted, with_a_dip
from scipy.special import expit, logit, softmax

import calib_jax as cj
from calib_jax.cli import main
from calib_jax.predictions._findings import FindingsModel
from support import ROOT, probs, synthetic

slow, release = pytest.mark.slow, pytest.mark.release
SAMPLES = ROOT / "tests" / "samples"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(name, stored, *flags, status=0):
        cj.save("model.npz", stored)
        assert main([name, "model.npz", *flags]) == status
        return capsys.readouterr()[status]

    return run


def csv(name):
    numbers = dict.fromkeys(["score", "score_from", "score_below", "risk"], lambda cell: float(cell or "nan"))
    return pd.read_csv(name, keep_default_na=False, converters=numbers)


def looked_up(table, scores):
    rows = np.searchsorted(table.score_from, scores, side="right") - 1
    assert (rows >= 0).all() and (scores < table.score_below.to_numpy()[rows]).all()
    return table.iloc[rows]


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        *((kind, "temperature") for kind in ("probs", "logits", "percent")),
        *(pytest.param("probs", x, marks=release) for x in ("bayesian", "isotonic", "venn-abers")),
    ],
)
@pytest.mark.slow
def test_a_table_keeps_its_stated_error_and_the_decisions(command, read, kind, method):
    tied, labels = cohort(kind)
    model = fitted(read(tied, labels, scores=kind), method)
    printed = command("export", model, "-o", "table.csv", "--max-error", "0.002")
    table = csv("table.csv")
    assert_array_equal(table.score_from[1:], table.score_below[:-1])
    assert table.largest_error.max() == float(re.search(r"by at most ([\d.]+\d)", printed)[1]) <= 0.002
    assert "a sensitivity of at least 90% for ill" in " ".join(table.note)

    odds = np.random.default_rng(0).uniform(-10, 10, 1000)
    edges = np.concatenate([table.score_from[1:], np.nextafter(table.score_from[1:], -np.inf)])
    probes = {"logits": odds, "probs": expit(odds), "percent": 100 * expit(odds)}[kind]
    for scores in (tied, np.concatenate([probes, edges[np.abs(edges) > 1e-200]])):
        rows, expected = looked_up(table, scores), answers(model, read(scores, model=model, scores=kind).logits)
        rows_of_ordinary = (scores != {"percent": 100}.get(kind, 1)) | (scores is tied)  # 1 is read by its neighbours
        assert (np.abs(rows.risk - expected["probabilities"][:, 1]) <= rows.largest_error)[rows_of_ordinary].all()
        outcomes = np.array(["rule out", "refer", "rule in"])[expected["triage"]]
        sets = np.array([" | ".join(np.array(["well", "ill"])[row]) for row in expected["set"]])
        if scores is tied:
            assert_array_equal(rows.decision, outcomes)
            assert_array_equal(rows.referral == "accept", expected["accepted"])
            assert_array_equal(rows.set, sets)
        assert ((rows.decision == outcomes) | (rows.decision == "refer")).all()
        assert (expected["accepted"] | (rows.referral == "refer")).all()
        assert all(inner in outer for inner, outer in zip(sets, rows.set, strict=True))


def test_the_test_cases_are_what_a_lookup_gives(command, read):
    command("export", fitted(read(*cohort())), "-o", "table.csv")
    table, cases = csv("table.csv"), csv("table.tests.csv")
    inside, columns = cases[cases.risk.notna()], ["risk", "decision", "referral", "accepted_as", "set"]
    assert looked_up(table, inside.score.to_numpy())[columns].values.tolist() == inside[columns].values.tolist()
    assert cases[cases.risk.isna()][columns[1:]].values.tolist() == [["refer", "refer", "", "well | ill"]] * 3
    below, on = (inside[inside.case.str.startswith(x)][columns[1:]].to_numpy() for x in ("just below", "exactly on"))
    assert len(on) == 5 and (below != on).any(axis=1).all()  # the referral shares a cut-off with the triage


def test_names_stay_text_in_a_spreadsheet_and_a_terminal(command, read):
    model = dataclasses.replace(fitted(read(*cohort())), class_names=("=1+1", "\x1b[2Jill"))
    command("export", model, "-o", "table.csv")
    assert csv("table.csv").set[0] == "'=1+1"
    assert "\x1b" not in command("show", model)


def test_refusals_write_nothing_and_their_advice_works(command, read, tmp_path):
    model = fitted(read(*cohort()))
    for stored, flags, message in [
        (with_a_dip(model), ["-o", "t.csv"], "both rises and falls"),
        (cj.load(SAMPLES / "fitted_v2" / "model.npz"), ["-o", "t.csv"], "-o model.onnx"),
        (model.calibrator, ["-o", "t.csv"], "one binary score"),
        (model, ["-o", "t.csv", "--max-error", "5"], "--max-error is a fraction"),
        (model, ["-o", "t.onnx", "--max-error", "0.01"], "Leave the other out"),
        (model, ["-o", "t.xlsx"], "End the name with .onnx"),
        (model, ["-o", "model.npz"], "one of the inputs"),
    ]:
        assert message in command("export", stored, *flags, status=1)
    assert {path.name for path in tmp_path.iterdir()} == {"model.npz", "scores.csv"}
    assert "the probability of ill" in command("export", with_a_dip(model), "-o", "model.onnx", "--float64")
    assert onnxruntime.InferenceSession("model.onnx").get_inputs()[0].type == "tensor(double)"


@pytest.mark.parametrize(("output", "at_risk"), [("t.csv", "t.csv"), ("t.csv", "t.tests.csv"), ("t.onnx", "t.onnx")])
def test_an_export_replaces_only_an_earlier_one(command, read, tmp_path, output, at_risk):
    model, data = fitted(read(*cohort())), "score,risk,label\r\n0.5,0.4,ill\r\n"
    (tmp_path / at_risk).write_bytes(data.encode())
    assert "delete the file first" in command("export", model, "-o", output, status=1)
    assert [path.read_bytes().decode() for path in tmp_path.glob("t.*")] == [data]
    (tmp_path / at_risk).unlink()
    for names in (("well", "ill"), ("gesund", "übel"), ("well", "ill")):
        command("export", dataclasses.replace(model, class_names=names), "-o", output)


def test_a_single_score_in_an_array_has_a_table_too(command):
    np.savez("val.npz", **dict(zip(("probs", "labels"), cohort(), strict=True)))
    model = fitted(cj.predictions.read("val.npz", positive="1"))
    assert "On the raw probability, rule out below" in command("export", model, "-o", "table.csv")


@slow
def test_show_gives_the_thresholds_on_both_scales_and_the_promise(command, read):
    model = fitted(read(*cohort()), min_sensitivity=0.9, min_specificity=0.9)
    text, found = command("show", model), json.loads(command("show", model, "--json"))
    assert len(text.splitlines()) <= 24 and max(map(len, text.splitlines())) <= 100
    (thresholds,) = found["thresholds"]
    low, high = thresholds["calibrated"]["rule out"]["below"], thresholds["calibrated"]["rule in"]["above"]
    assert 0 <= expit(float(model.triage.low)) - low < 1e-6 and 0 <= high - expit(float(model.triage.high)) < 1e-6
    raw = thresholds["raw"]["rule out"]["below"]
    assert_allclose(expit(logit(raw) / float(model.calibrator.temperature)), low, rtol=1e-4)
    assert found["fingerprint"] in text and found["fingerprint"] in command("export", model, "-o", "table.csv")
    assert found["fitted_on"]["rows"] == 600
    for words in (found["method"], found["fitted_on"]["in_words"], *thresholds["in_words"], *found["promises"]):
        assert " ".join(words.split()) in " ".join(text.split())


@pytest.mark.parametrize(
    "method",
    [
        *("temperature", pytest.param("platt", marks=slow)),
        *(pytest.param(x, marks=release) for x in ("beta", "vector", "ensemble-temperature")),
    ],
)
def test_the_formula_for_a_risk_can_be_typed_in(command, read, method):
    scores, labels = cohort()
    predictions = read(p := scores.clip(0.001, 0.999), labels)
    model = fitted(predictions, method, coverage=None)
    model = cj.predictions.update(model, prevalence=0.1)
    for step in json.loads(command("show", model, "--json"))["formulas"]:
        p = eval(step["formula"].removeprefix("q = "), {"p": p, "x": logit(p), "exp": np.exp, "ln": np.log})
    assert_allclose(p, np.exp(model(predictions.logits))[:, 1], atol=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        "fitted_v2/temperature",
        *(pytest.param(f"fitted_v1/{x}", marks=slow) for x in ("platt", "beta", "vector", "matrix", "dirichlet")),
        *(pytest.param(f"fitted_v2/{x}", marks=slow) for x in ("structured_matrix", "ensemble_temperature")),
    ],
)
def test_the_formula_for_many_classes_can_be_typed_in(command, name):
    calibrator, z = cj.load(SAMPLES / f"{name}.npz"), synthetic()[0]
    (step,) = json.loads(command("show", calibrator, "--json"))["formulas"]
    names = {"z": z, "p": probs(z), "ln": np.log, "sigmoid": expit, "softmax": lambda x: softmax(x, axis=1)}
    names |= {"normalised": lambda x: x / x.sum(axis=1, keepdims=True)}
    names |= {key: np.array(value) for key, value in step["coefficients"].items()}
    assert_allclose(eval(step["formula"].partition(" = ")[2], names), np.exp(calibrator(z)), atol=1e-5)


def test_a_formula_for_one_step_is_not_taken_for_the_whole_map(command):
    assert "Step 1 of 2: probabilities = softmax(z / T)" in command("show", cj.load(SAMPLES / "fitted_v2/chain.npz"))


def test_a_monitor_is_shown_and_not_exported(command):
    monitor = cj.Monitor.start()
    assert json.loads(command("show", monitor, "--json"))["summary"] == str(monitor)
    assert "A Monitor cannot be exported" in command("export", monitor, "-o", "a.onnx", status=1)


def test_a_missing_extra_is_named(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    stored = cj.load(SAMPLES / "fitted_v2/temperature.npz")
    assert "pip install 'calib_jax[onnx]'" in command("export", stored, "-o", "a.onnx", status=1)


def test_every_stored_sample_is_shown(capsys):
    for path in SAMPLES.glob("fitted_v*/*.npz"):
        if path.stem != "expected":
            assert main(["show", str(path), "--json"]) == 0
            found = json.loads(capsys.readouterr().out)
            assert main(["show", str(path)]) == 0
            assert capsys.readouterr().out.startswith(f"Holds       {found['kind']}")
            assert (found["method"] is not None) == isinstance(
                cj.load(path), cj.Calibrator | cj.Pipeline | cj.predictions.Model | FindingsModel
            )
