"""The commands that ask whether a promise held: evaluate, compare and monitor."""

import contextlib
import io
import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats
from scipy.special import expit, logit
from sklearn import metrics
from statsmodels.stats.meta_analysis import combine_effects

import calib_jax as cj
from calib_jax.cli import main
from calib_jax.predictions._job.cases import Cases
from calib_jax.predictions._job.job import with_equal_chances

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("always::calib_jax.CalibrationWarning")]
TRIAGE = "--positive mel --min-sensitivity 0.9 --method none"


def clinic(seed, rows=1000, shift=0.0):
    """Risks that are right, but for a `shift` of the true log-odds."""
    rng = np.random.default_rng(seed)
    odds = rng.normal(-1, 1.5, rows)
    sick = rng.random(rows) < expit(odds + shift)
    return pd.DataFrame(
        {"id": [f"c{i}" for i in range(rows)], "p_mel": expit(odds), "label": np.where(sick, "mel", "nv")}
    )


def run(command, status=0, **files):
    """What it prints, and what it warns of."""
    for name, frame in files.items():
        frame.to_csv(f"{name}.csv", index=False)
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        assert main(shlex.split(command)) == status, err.getvalue()
    return json.loads(out.getvalue()) if "--json" in command and status != 1 else out.getvalue() + err.getvalue()


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model():
    run(f"fit val.csv -o model.npz {TRIAGE}", val=clinic(0))
    return cj.load("model.npz")


def page():
    return " ".join(Path("r.html").read_text(encoding="utf-8").split())


def with_hidden_melanomas(frame, among):
    """The first twelve melanomas `among` these rows get a very low risk."""
    return frame.assign(
        p_mel=frame.p_mel.mask(frame.index.isin(frame.index[among & (frame.label == "mel")][:12]), 0.01)
    )


def test_a_broken_promise_is_the_headline_though_the_risks_are_right(model):
    rng = np.random.default_rng(1)
    risks = np.where(rng.random(4000) < 0.9, 0.05, 0.6)
    test = pd.DataFrame({"p_mel": risks, "label": np.where(rng.random(4000) < risks, "mel", "nv")})
    summary = run("evaluate test.csv --model model.npz --json --html r.html", test=test)
    assert summary["audit"]["verdict"] == "broken" and summary["verdict"]["answer"] == "no"
    assert '"verdict no"> <h2>The promise of the triage is broken' in page() and "can be trusted" not in page()
    ruled_out = risks == 0.05
    assert summary["triage"]["ruled_out"] == approx(ruled_out.mean())
    assert summary["triage"]["npv"] == approx((test.label[ruled_out] == "nv").mean())
    for words in (model._fingerprint(), "1,000 cases (", "val.csv", "Treat all", "NPV", "On the raw score 'p_mel'"):
        assert words in page().replace("&#39;", "'")
    assert "validation set" not in page()


def test_a_subgroups_failure_is_in_the_verdict_with_a_wider_interval(model):
    test = clinic(1, 2000).assign(age=np.where(np.arange(2000) < 70, 30, 50 + np.arange(2000) % 20))
    summary = run(
        "evaluate test.csv --model model.npz --bands age=40,60 --json", test=with_hidden_melanomas(test, test.age < 40)
    )
    young = summary["audit"]["subgroups"][0]
    assert summary["audit"]["promises"][0]["verdict"] != "broken" == summary["audit"]["verdict"]
    assert "broken for age under 40" in summary["verdict"]["headline"]
    exact = stats.binomtest(young["counted"] - young["missed"], young["counted"]).proportion_ci(1 - 0.05 / 3)
    assert young["interval"] == approx(list(exact))


def test_the_fitted_rows_earn_no_trust(model):
    summary = run("evaluate val.csv --model model.npz --json", val=clinic(0).sample(frac=1, random_state=0))
    assert summary["verdict"]["answer"] in ("no", "unknown") and "was fitted on" in summary["doubts"][0]
    assert "can be trusted" not in json.dumps(summary["verdict"])


def sampled_by_score(seed, rows, rate=0.2):
    frame = clinic(seed, rows)
    weight = np.where(frame.p_mel > 0.3, 1, 1 / rate)
    return frame.assign(
        weight=weight, label=frame.label.where(np.random.default_rng([seed, 1]).random(rows) < 1 / weight)
    )


def test_a_thinned_sample_keeps_the_guarantee_in_simulation():
    everyone, broken = clinic(0, 100_000), []
    risks, size = np.sort(everyone.p_mel[everyone.label == "mel"]), 1000
    for seed in range(1, 201):
        val = sampled_by_score(seed, 2500).dropna()[:size]
        cases = Cases.of(cj.from_binary_probs(val.p_mel.to_numpy()), 1 * (val.label == "mel"), None, val.weight)
        kept = with_equal_chances(cases, seed)
        triage = cj.referral.certify_triage(cases.logits, cases.labels, positive=1, min_sensitivity=0.9, weights=kept)
        broken.append(np.searchsorted(risks, float(triage.rule_out_below)) > 0.1 * len(risks))
    assert 0 < np.mean(broken) <= 0.05


def test_weighted_figures_are_those_of_the_rows_repeated():
    frame = clinic(0, 300).assign(w=np.arange(300) % 3)
    weighted = run("evaluate a.csv --positive mel --weight-column w --json", a=frame)
    repeated = run(
        "evaluate a.csv --positive mel --ignore w --json", a=frame.loc[frame.index.repeat(frame.w)].drop(columns="id")
    )
    assert weighted["left_out"] == {"with a weight of 0": 100} and weighted["effective_rows"] == approx(180)
    for name in ("nll", "accuracy", "ece"):
        assert weighted["before"][name] == approx(repeated["before"][name])
    for name in ("observed_to_expected", "slope", "auroc", "brier"):
        assert weighted["positive"]["before"][name] == approx(repeated["positive"]["before"][name], abs=1e-5)
    for command in ("evaluate a.csv --html r.html", "fit a.csv -o r.html"):
        assert "data row 8, column 'w'" in run(
            f"{command} --weight-column w", 1, a=frame.assign(w=frame.w.mask(frame.index == 7, -1))
        )
    assert not Path("r.html").exists()


def test_sites_are_pooled_as_statsmodels_does_and_do_not_cancel():
    shifts = [-1, -0.6, 0.1, 0.5, 0.9]
    sites = pd.concat(clinic(i, 600, shift).assign(site=f"S{i}\u202e") for i, shift in enumerate(shifts)).drop(
        columns="id"
    )
    summary = run("evaluate a.csv --positive mel --site site --json --html r.html", a=sites)
    assert summary["positive"]["before"]["observed_to_expected"] == approx(1, abs=0.07)
    assert summary["verdict"]["answer"] == "no" and "are wrong for site" in summary["verdict"]["headline"]
    assert "\u202e" not in page() and "<bdi>" in page() and "too few sites" not in page()
    for name, forward in {"observed_to_expected": np.log, "auroc": logit}.items():
        rows, pooled = summary["sites"]["sites"], summary["sites"]["pooled"][name]
        errors = np.array([row["standard_errors"][name] for row in rows])
        expected = combine_effects(forward([row[name] for row in rows]), errors**2, method_re="iterated")
        reach = stats.t.ppf(0.975, 3) * np.sqrt(expected.tau2 + expected.var_eff_w_re)
        assert forward(pooled["new_site"]) == approx(expected.mean_effect_re + np.array([-reach, reach]), abs=2e-3)
    two = run("evaluate a.csv --site site --json --html r.html", a=sites[:1200])["sites"]
    assert "too few sites" in two["note"] and two["pooled"]["accuracy"]["new_site"] == [None, None]


def test_two_models_are_joined_by_id_and_their_differences_are_paired():
    old = clinic(0)
    new = old.assign(p_mel=expit(logit(old.p_mel) + np.random.default_rng(1).normal(0, 1, 1000)))
    summary = run("compare old.csv new.csv --positive mel --json", old=old, new=new.sample(frac=1, random_state=0))
    rows, sick = {row["name"]: row for row in summary["figures"]}, (old.label == "mel").to_numpy()
    for name, metric in {
        "auroc": metrics.roc_auc_score,
        "nll": metrics.log_loss,
        "brier": metrics.brier_score_loss,
    }.items():
        assert rows[name]["difference"] == approx(metric(sick, new.p_mel) - metric(sick, old.p_mel), abs=1e-6)
        assert rows[name]["verdict"] == "worse"
    changes = (new.p_mel - sick) ** 2 - (old.p_mel - sick) ** 2
    assert rows["brier"]["interval"] == approx(
        changes.mean() + 1.96 * stats.sem(changes) * np.array([-1, 1]), abs=1.5e-3
    )
    assert "no clear difference" in run("compare old.csv old.csv --positive mel")
    assert "calib-jax compare" in run("evaluate old.csv new.csv")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x.drop(index=4), "old.csv, data row 5, column 'id' holds 'c4', but new.csv has no such case"),
        (lambda x: x.assign(id=x.id.replace("c9", "c3")), "new.csv, data row 4, column 'id' holds 'c3'"),
        (lambda x: x.drop(columns="id"), "--id-column"),
        (lambda x: x.assign(label=x.label.mask(x.index == 6, "nv" if x.label[6] == "mel" else "mel")), "data row 7"),
    ],
)
def test_cases_that_do_not_match_are_named(spoil, message):
    assert message in run("compare old.csv new.csv --html r.html", 1, old=clinic(0), new=spoil(clinic(0)))
    assert not Path("r.html").exists()


def dated(*parts):
    log = pd.concat(parts, ignore_index=True).drop(columns="id")
    return log.assign(day=np.datetime64("2025-01-01") + np.arange(len(log)) // 20)


MONITOR = "monitor log.csv --model model.npz --date day"


def test_a_log_is_replayed_in_time_order(model):
    log = dated(clinic(1), clinic(2, shift=1.5))
    summary = run(f"{MONITOR} --json --html r.html", 3, log=log)
    alarm = summary["alarms"][0]
    assert (
        1000 < alarm["at"] < 1300 and alarm["date"] == str(log.day[alarm["at"] - 1].date()) and alarm["date"] in page()
    )
    assert page().count("<img") == 3 and len(summary["drift"]) == 20
    assert run(f"{MONITOR} --json", 3, log=log.sort_values("label"))["alarms"] == summary["alarms"]
    run("compare val.csv val.csv --html r.html")
    assert page().count("<img") == 1


def test_a_case_without_a_score_is_counted_or_kept_as_referred(model):
    new = clinic(1).assign(p_mel=lambda frame: frame.p_mel.mask(frame.index.isin([0, 500, 999])))
    assert "missing from the output: 3. To keep them as referred, pass --refer-missing" in run(
        "apply model.npz new.csv -o out.csv --drop-missing", new=new
    )
    without = pd.read_csv("out.csv")
    run("apply model.npz new.csv -o out.csv --refer-missing")
    kept = pd.read_csv("out.csv")
    assert kept.id.equals(new.id) and set(kept.decision[kept.p_mel.isna()]) == {"refer"}
    pd.testing.assert_frame_equal(kept.dropna().reset_index(drop=True), without)


def test_the_rows_of_an_update_earn_no_trust_either(model):
    run("update model.npz site.csv -o site.npz", site=clinic(1))
    summary = run("evaluate site.csv --model site.npz --json")
    assert (
        "was updated on" in summary["doubts"][0] and "updated on 1,000 cases" in summary["model"]["fitted_on"]["text"]
    )


def test_an_update_without_a_file_claims_no_mean(model):
    assert "is not known here" in run("update model.npz -o site.npz --prevalence 0.16")


def test_the_young_patients_of_queensland_and_the_case_control_sample(shared):
    folder = shared / "predictions"
    run(f"fit {folder / 'vienna_val.csv'} -o m.npz --positive mel --min-sensitivity 0.95 --group lesion_id")
    summary = run(f"evaluate {folder / 'queensland.csv'} --model m.npz --bands age=40,60 --json")
    assert "broken for age under 40" in summary["verdict"]["headline"]
    assert summary["positive"]["after"]["brier"] == approx(0.166, abs=1e-3) and summary["drift"]
    assert "was fitted on" in run(f"evaluate {folder / 'vienna_val.csv'} --model m.npz --json")["verdict"]["headline"]
    flags = "--positive 1 --weight-column weight --json"
    figures = run(f"evaluate {shared.parent / 'cases' / 'case_control.csv'} {flags}")["positive"]["before"]
    assert figures["observed_to_expected"] == approx(0.98, abs=0.005)
    assert figures["thresholds"][1]["net_benefit"] == approx(0.011, abs=5e-4)
