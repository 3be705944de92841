"""Sets within strata, and sets for questions with different numbers of options, through the command."""

import functools
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import calib_jax as cj
from calib_jax.cli import main
from support import synthetic

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line, capsys, status=0):
    assert main(line.split()) == status
    return "".join(capsys.readouterr())


def sites(seed, hard="B"):
    """Half the labels of one site are noise."""
    logits, labels = synthetic(seed, rows=2000, temperature=1)
    site, rng = np.where(np.arange(2000) % 4, "A", "B"), np.random.default_rng(seed + 9)
    labels = np.where((site == hard) & (rng.random(2000) < 0.5), rng.integers(4, size=2000), labels)
    days = np.datetime64("2026-01-01") + np.arange(2000) // 10
    return pd.DataFrame(logits).add_prefix("logit_").assign(label=labels, clinic=site, day=days)


def test_strata_go_through_fit_apply_evaluate_and_monitor(capsys):
    for name, table in {"val": sites(0), "test": sites(1), "moved": sites(2, hard="A")}.items():
        table.assign(clinic=table.clinic.str.lower() if name == "test" else table.clinic).to_csv(f"{name}.csv")
    fit = "fit val.csv -o model.npz --method temperature --coverage 0.9 --coverage-by clinic --keep-top-class"
    assert "within each stratum, here strata A, B" in run(fit, capsys)
    run("apply model.npz test.csv -o out.csv", capsys)
    out = pd.read_csv("out.csv", dtype={"set": str})
    held = pd.Series([str(y) in members for y, members in zip(out.label, out.set, strict=True)]).groupby(out.clinic)
    assert_allclose(held.mean(), 0.9, atol=0.04)
    assert out.set_size.min() == 1

    test = cj.predictions.read("test.csv", model=(model := cj.load("model.npz")))
    promises = cj.predictions.evaluate(test, model).summary["audit"]["promises"]
    assert [promise["name"] for promise in promises] == ["coverage in stratum A", "coverage in stratum B"]
    assert_allclose([promise["estimate"] for promise in promises], held.mean())
    assert "coverage in stratum A of at least 90% is broken" in run(
        "monitor moved.csv --model model.npz --date day", capsys, 3
    )

    sites(1).drop(columns="clinic").to_csv("bare.csv")
    assert "no such column" in run("apply model.npz bare.csv -o out.csv", capsys, 1)
    sites(1).assign(clinic="C").to_csv("new.csv")
    with pytest.warns(cj.CalibrationWarning, match="no case of stratum C"):
        added = cj.predictions.write_calibrated("out.csv", cj.predictions.read("new.csv", model=model), model)
    assert (added["set_size"] == 4).all()


@pytest.mark.filterwarnings("ignore:Only .* are in their set")
def test_empty_sets_are_counted_aloud_with_their_remedy(capsys):
    sites(0).to_csv("val.csv")
    fit = "fit val.csv -o model.npz --method temperature --coverage 0.5"
    assert "--keep-top-class" in run(fit, capsys)
    printed = run("apply model.npz val.csv -o out.csv", capsys)
    assert f"In this file: {np.mean(pd.read_csv('out.csv').set_size == 0):.1%} of the sets are empty" in printed
    assert "empty" not in run(f"{fit} --keep-top-class", capsys)


def test_options_that_a_row_lacks_stay_impossible_after_the_bayesian_fit(tmp_path):
    logits, labels = synthetic(rows=240)
    counts = np.maximum(labels + 1, 2 + np.arange(240) % 3)
    rows = ({"logits": z[:n].tolist(), "label": int(y)} for z, n, y in zip(logits, counts, labels, strict=True))
    (tmp_path / "val.jsonl").write_text("\n".join(map(json.dumps, rows)))
    predictions = cj.predictions.read("val.jsonl")
    decision = functools.partial(cj.conformal.fit, alpha=0.15, score="aps", keep_top_class=True)
    model, _ = cj.predictions.fit(predictions, method="bayesian", decision=decision)
    output, absent = np.asarray(model(predictions.logits)), np.isneginf(predictions.logits)
    assert np.isneginf(output[absent]).all() and not np.asarray(model.sets(output))[absent].any()
    assert_allclose(np.exp(output).sum(axis=1), 1, 1e-5)
    with pytest.warns(cj.CalibrationWarning) as warned:
        cj.fit_pipeline(None, predictions.logits, labels, decision=functools.partial(decision, alpha=0.01))
    assert any("hold an option whose logit is -inf" in str(x.message) for x in warned)
