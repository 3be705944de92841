"""--multi-label: reading, fitting, judging and applying."""

import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import calib_jax as cj
from calib_jax._core.words import naming_flags
from calib_jax.cli import _multilabel, main
from calib_jax.cli._parser import build_parser

NAMES = ["Edema", "pleural effusion", "mass"]
RNG = np.random.default_rng(4)
TRUTH = 1.5 * RNG.normal(size=(600, 3)) - [0.3, 1, 2]
HAS = (RNG.random(TRUTH.shape) < expit(TRUTH)).astype(int)
ODDS = np.float32(1.5 * TRUTH + [0, 1, 2])
SCORES = pd.DataFrame(expit(ODDS.astype(float)), columns=[f"p_{name}" for name in NAMES])
LABELS = pd.DataFrame(HAS, columns=NAMES)
TABLE = SCORES.join(LABELS[NAMES[::-1]]).assign(id=[f"x{i}" for i in range(600)], age=RNG.uniform(20, 80, 600))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(table, flags=""):
    if isinstance(table, pd.DataFrame):
        table.to_csv("in.csv", index=False)
    words = ["check", table if isinstance(table, str) else "in.csv", "--multi-label", *shlex.split(flags)]
    return _multilabel._read(build_parser().parse_args(words), None)


def assert_reads(found, labels=HAS):
    assert_allclose(found.odds, ODDS, atol=1e-4)
    assert_array_equal(found.labels, labels)


def test_columns_are_paired_by_name_and_arrays_by_position():
    assert_reads(found := read(TABLE))
    assert list(found.names) == NAMES and {"id", "age"} <= set(found.columns)
    words = LABELS.replace({0: "no", 1: "Yes"}).add_prefix("has_")
    assert_reads(read(pd.DataFrame(ODDS, columns=NAMES).add_suffix("_logit").join(words)))
    assert_reads(read(pd.DataFrame(np.hstack([ODDS, 2 * HAS - 1]), columns=[x + i for x in "zy" for i in "012"])))
    assert_reads(read(np.log(SCORES).add_prefix("log_").join(LABELS)))
    assert_reads(read((100 * SCORES).join(LABELS), "--scores percent"))
    np.savez("in.npz", logits=ODDS, labels=HAS.astype(bool), names=NAMES)
    assert_reads(read("in.npz"))


def test_labels_from_another_file():
    TABLE[["id", *NAMES]][::-1].to_csv("truth.csv", index=False)
    assert_reads(read(SCORES.set_axis(NAMES, axis=1).join(TABLE.id), "--labels truth.csv"))
    np.save("scores.npy", ODDS), np.save("truth.npy", HAS)
    assert_reads(read("scores.npy", "--labels truth.npy"))
    TABLE[["id", *NAMES]][1:].to_csv("truth.csv", index=False)
    with pytest.raises(ValueError, match="lacks 'x0'"):
        read(SCORES.join(TABLE.id), "--labels truth.csv")
    assert_reads(read("in.csv", "--labels truth.csv --drop-missing"), np.vstack([[-1] * 3, HAS[1:]]))


def advised(table, doubt):
    with pytest.raises(ValueError, match=doubt) as caught, naming_flags():
        read(table)
    return read(table, re.search(r"pass (--[a-z-]+(?: [^\s.]+)?)", str(caught.value))[1].rstrip(","))


def test_unpaired_columns_and_unknown_labels_stop_with_advice_that_works():
    assert_reads(advised(TABLE.assign(nodule=HAS[:, 0]), "no scores for the labels 'nodule'"))
    assert_reads(advised(TABLE.assign(p_nodule=SCORES.p_mass), "no labels for the scores 'p_nodule'"))
    with pytest.raises(ValueError, match=r"scores 'p_mass'.*labels 'lump'"):
        read(TABLE.rename(columns={"mass": "lump"}))
    with pytest.raises(ValueError, match="several scores for 'mass'"):
        read(TABLE.assign(logit_mass=ODDS[:, 2]))
    fifth = np.arange(1800).reshape(600, 3) == 14
    for mark in (-1, np.nan):
        found = advised(SCORES.join(LABELS.mask(fifth, mark)), "row 6, column 'mass'")
        assert_reads(found, np.where(fifth, -1, HAS))
        assert sum(found.left_out.values()) == 1


def test_the_ordinary_reader_names_the_flag_and_other_flags_are_refused(capsys):
    TABLE.to_csv("in.csv", index=False)
    for flags, message in (("", "--multi-label"), ("--multi-label --coverage 0.9", "--coverage does not go")):
        assert main(["fit", "in.csv", "-o", "model.npz", *flags.split()]) == 1
        assert message in capsys.readouterr().err


def run(line, capsys, status=0):
    assert main([*shlex.split(line), "--multi-label"]) == status
    printed = capsys.readouterr()
    return printed.err if status else printed.out


@pytest.mark.slow
def test_fit_apply_and_evaluate(capsys, tmp_path):
    table = TABLE.rename(columns=lambda name: name.replace("mass", "<b>mass"))
    table[:300].to_csv("val.csv", index=False)
    table[300:].iloc[:, ::-1].to_csv("test.csv", index=False)
    assert "each finding on its own" in run("fit val.csv -o model.npz --min-sensitivity 0.8", capsys)
    run("apply model.npz test.csv -o out.csv", capsys)
    out, expected = pd.read_csv("out.csv"), expit(cj.multilabel.fit(ODDS[:300], HAS[:300])(ODDS[300:]))
    assert_allclose(out[table.columns[:3]], expected, atol=1e-4)
    logits = cj.from_binary_logits(ODDS[:, 0])
    triage = cj.referral.certify_triage(logits[:300], HAS[:300, 0], positive=1, min_sensitivity=0.8)
    assert_array_equal(out.decision_Edema == "rule out", triage.decide(logits[300:]) == 0)
    assert "calibrated already" in run("apply model.npz out.csv -o twice.csv", capsys, 1)

    summary = json.loads(run("evaluate test.csv --model model.npz --json --html page.html", capsys))
    for finding, labels, risks in zip(summary["findings"], HAS[300:].T, expected.T, strict=True):
        assert_allclose(finding["after"]["auroc"], roc_auc_score(labels, risks), atol=1e-4)
        assert_allclose(finding["after"]["observed_to_expected"], labels.sum() / risks.sum(), 1e-3)
    kept = (out.decision_Edema != "rule out")[HAS[300:, 0] == 1].mean()
    assert_allclose(summary["findings"][0]["audit"]["promises"][0]["estimate"], kept)
    page = (tmp_path / "page.html").read_text()
    assert page.count("<svg") == 3 and "<b>" not in page

    assert "fitted on" in run("evaluate val.csv --model model.npz", capsys)
    table[300:].assign(p_Edema=table.p_Edema / 30).to_csv("shifted.csv", index=False)
    assert "\n\nEdema: The promise of the triage is broken" in run("evaluate shifted.csv --model model.npz", capsys)
    assert main(["apply", "model.npz", "test.csv", "-o", "out.csv"]) == 1
    assert "--multi-label" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::calib_jax.CalibrationWarning")
def test_zeros_missing_scores_and_a_finding_without_labels(capsys):
    zeros = np.where(np.arange(600) % 2, 0, SCORES.p_Edema)
    table = TABLE.assign(p_Edema=zeros, mass=np.nan, patient=np.arange(600) // 2)
    table.loc[0, "p_pleural effusion"] = np.nan
    table.to_csv("val.csv", index=False)
    printed = run("fit val.csv -o model.npz --min-sensitivity 0.9 --drop-missing --group patient", capsys)
    assert re.search("Edema .* rule out below 0\n", printed) and re.search("mass .* refer all", printed)
    run("apply model.npz val.csv -o out.csv --refer-missing", capsys)
    out = pd.read_csv("out.csv")
    assert np.isnan(out["p_pleural effusion"][0]) and out["decision_pleural effusion"][0] == "refer"
    assert set(out.decision_Edema) == {"refer"}
    summary = json.loads(run("evaluate val.csv --model model.npz --drop-missing --json --html page.html", capsys))
    assert [finding["rows"] for finding in summary["findings"]] == [600, 599, 0] and summary["units"] == 300
