"""--multi-label: reading, fitting, judging, applying and monitoring."""

import json
import re
import shlex
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, logit
from scipy.stats import binom
from sklearn.metrics import roc_auc_score

import calib_jax as cj
from calib_jax._core.words import naming_flags
from calib_jax.cli import _commands, main
from calib_jax.cli._parser import build_parser
from support import ROOT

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
    return _commands._read(build_parser().parse_args(words), None)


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
    with warnings.catch_warnings(action="always", category=cj.CalibrationWarning):
        found = main([*shlex.split(line), "--multi-label"])
    printed = capsys.readouterr()
    assert found == status, printed.err
    return printed


def cases(seed, path=None, *, shift=0):
    """A thousand cases with the raw log-odds of ODDS. `shift` moves the scores, and not the labels."""
    rng = np.random.default_rng(seed)
    truth = 1.5 * rng.normal(size=(1000, 3)) - [0.3, 1, 2]
    table = pd.DataFrame(expit(1.5 * truth + [0, 1, 2] + shift), columns=SCORES.columns)
    table[NAMES] = (rng.random(truth.shape) < expit(truth)).astype(int)
    table = table.assign(site=rng.choice(list("ABCDE"), 1000), day=np.datetime64("2026-01-01") + np.arange(1000))
    if path:
        table.to_csv(path, index=False)
    return table


def odds_of(table):
    return logit(table[SCORES.columns].to_numpy())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("findings")
    cases(0, folder / "val.csv")
    line = ["fit", folder / "val.csv", "-o", folder / "model.npz", "--min-sensitivity", "0.8", "--multi-label"]
    assert main(list(map(str, line))) == 0
    return folder / "model.npz"


@pytest.mark.slow
def test_fit_apply_and_evaluate(model, capsys, tmp_path):
    val, test = cases(0, "val.csv"), cases(1)
    test.iloc[:, ::-1].assign(kind="<b>").to_csv("test.csv", index=False)
    assert "each finding on its own" in run(f"apply {model} test.csv -o out.csv", capsys).out
    out, expected = pd.read_csv("out.csv"), expit(cj.multilabel.fit(odds_of(val), val[NAMES].values)(odds_of(test)))
    assert_allclose(out[SCORES.columns], expected, atol=1e-4)
    positives = np.sort(val.p_Edema[val.Edema == 1])
    cut = positives[int(binom.ppf(0.05, len(positives), 0.2)) - 1]
    assert_array_equal(out.decision_Edema == "rule out", test.p_Edema < cut)
    assert "calibrated" in run(f"apply {model} out.csv -o twice.csv", capsys, 1).err

    summary = json.loads(run(f"evaluate test.csv --model {model} --json --html page.html --subgroup kind", capsys).out)
    for finding, labels, risks in zip(summary["findings"], test[NAMES].values.T, expected.T, strict=True):
        assert_allclose(finding["after"]["auroc"], roc_auc_score(labels, risks), atol=1e-4)
        assert_allclose(finding["after"]["observed_to_expected"], labels.sum() / risks.sum(), 1e-3)
    kept = (out.decision_Edema != "rule out")[test.Edema == 1].mean()
    assert_allclose(summary["findings"][0]["audit"]["promises"][0]["estimate"], kept)
    page = (tmp_path / "page.html").read_text()
    assert page.count("<svg") == 3 and "<b>" not in page and "kind &lt;b&gt;" in page

    seen = json.loads(run(f"evaluate val.csv --model {model} --json", capsys).out)
    assert "fitted on" in seen["doubts"][0] and "yes" not in {each["answer"] for each in seen["verdict"]["findings"]}
    assert main(["apply", str(model), "test.csv", "-o", "out.csv"]) == 1
    assert "--multi-label" in capsys.readouterr().err


@pytest.mark.slow
def test_a_fault_at_one_site_is_found(model, capsys):
    sound, shifted = cases(1), cases(1, shift=np.array([-4, 0, 0]))
    sound.mask(sound.site == "B", shifted).to_csv("test.csv", index=False)
    printed = run(f"evaluate test.csv --model {model} --site site", capsys).out
    assert re.search("Edema: .*broken for site B", printed) and re.search("risks of Edema .*for site B", printed)
    assert "AUROC at a new site" in printed and "mass:" not in printed


@pytest.mark.slow
def test_drift_in_one_finding_stops_every_triage(model, capsys):
    cases(1, "new.csv", shift=np.array([-5, 0, 0]))
    printed = run(f"apply {model} new.csv -o out.csv", capsys, 3)
    assert "finding Edema" in printed.err and "--despite-drift" in printed.err and "promises" not in printed.out
    out = pd.read_csv("out.csv")
    assert (out.filter(like="decision_") == "refer").all(axis=None) and out[SCORES.columns].notna().all(axis=None)
    assert "promises" not in run(f"apply {model} new.csv -o out.csv --despite-drift", capsys).out
    assert (pd.read_csv("out.csv").filter(like="decision_") == "rule out").any().all()

    many = pd.concat([cases(seed) for seed in range(2, 8)])
    pd.concat([many[many.Edema == 1][:900], many[many.Edema == 0][:100]]).to_csv("referred.csv", index=False)
    run(f"apply {model} referred.csv -o out.csv", capsys)  # only the prevalence has changed


@pytest.mark.slow
def test_a_monitor_names_the_finding_and_says_when_it_is_blind(model, capsys, tmp_path):
    line, log = f"monitor log.csv --model {model} --date day", cases(1, "log.csv")
    assert "No alarm" in run(line, capsys).out
    pd.concat([log[:500], cases(1, shift=np.array([0, -4, 0]))[500:]]).to_csv("log.csv", index=False)
    alarms = json.loads(run(f"{line} --json --html page.html", capsys, 3).out)["alarms"]
    assert {alarm["finding"] for alarm in alarms} == {"pleural effusion"} and alarms[0]["date"] > "2027-05"
    assert any("sensitivity" in alarm["check"] for alarm in alarms)
    assert "Alarm for pleural effusion" in (tmp_path / "page.html").read_text()
    log.assign(mass=np.nan).to_csv("log.csv", index=False)
    assert "could not be checked for finding mass" in run(line, capsys, 4).out


@pytest.mark.slow
def test_every_finding_passes_through_the_gate(capsys):
    table, line = cases(0), "fit val.csv -o model.npz --min-sensitivity 0.8"
    table.assign(mass=1 * (table.p_mass > 0.5)).to_csv("val.csv", index=False)
    assert "For finding mass: No promise" in run(line, capsys, 1).err

    chances = np.where(table.p_Edema > 0.5, 1, 0.2)
    sample = table.assign(Edema=table.Edema.where(np.random.default_rng(0).random(1000) < chances))
    sample.to_csv("val.csv", index=False)
    assert re.search("finding Edema: .*no random sample", run(f"{line} --drop-missing", capsys, 1).err)

    table[:100].assign(patient_id=range(100)).loc[np.arange(1000) // 10].to_csv("val.csv", index=False)
    assert run(line, capsys).err.count("grouped by") == 1
    assert [int(triage.positives) for triage in cj.load("model.npz").triages] == table[:100][NAMES].sum().tolist()


@pytest.mark.slow
def test_members_are_pooled_first(capsys):
    members = [cases(0, f"{k}.csv", shift=np.random.default_rng(k).normal(size=(1000, 3))) for k in (1, 2)]
    run("fit 1.csv 2.csv -o model.npz", capsys)
    run("apply model.npz 1.csv 2.csv -o out.csv", capsys)
    pooled = logit(np.mean([expit(odds_of(each)) for each in members], axis=0))
    expected = expit(cj.multilabel.fit(pooled, members[0][NAMES].values)(pooled))
    assert_allclose(pd.read_csv("out.csv")[SCORES.columns], expected, atol=1e-4)
    assert "member" in run("apply model.npz 1.csv -o out.csv", capsys, 1).err


@pytest.mark.slow
def test_zeros_missing_scores_and_a_finding_without_labels(capsys):
    table = cases(0).assign(mass=np.nan, patient=np.arange(1000) // 2)
    table.loc[::2, "p_Edema"], table.loc[0, "p_pleural effusion"] = 0, np.nan
    table.to_csv("val.csv", index=False)
    printed = run("fit val.csv -o model.npz --min-sensitivity 0.9 --drop-missing --group patient", capsys).out
    assert re.search("Edema .* rule out below 0\n", printed) and re.search("mass .* refer all", printed)
    run("apply model.npz val.csv -o out.csv --refer-missing", capsys)
    out = pd.read_csv("out.csv")
    assert np.isnan(out["p_pleural effusion"][0]) and out["decision_pleural effusion"][0] == "refer"
    assert set(out.decision_Edema) == {"refer"}
    summary = json.loads(run("evaluate val.csv --model model.npz --drop-missing --json --html page.html", capsys).out)
    assert [finding["rows"] for finding in summary["findings"]] == [1000, 999, 0] and summary["units"] == 500


def test_a_stored_model_gives_what_it_gave(capsys):
    samples = ROOT / "tests" / "samples" / "fitted_v3"
    expected = dict(np.load(samples / "labels" / "expected.npz"))
    pd.DataFrame(expit(expected["odds"].astype(float)), columns=["p_a", "p_b", "p_c"]).to_csv("new.csv", index=False)
    assert "cannot notice drift" in run(f"apply {samples / 'multilabel_model.npz'} new.csv -o out.csv", capsys).err
    out = pd.read_csv("out.csv")
    assert_allclose(out.filter(like="p_"), expit(expected["calibrated"]), atol=1e-5)
    assert_array_equal(out.filter(like="decision_"), np.array(["rule out", "refer", "rule in"])[expected["decided"]])
