import csv
import json
import shlex
import shutil
import warnings
from html.parser import HTMLParser

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from pytest import approx
from scipy.special import expit

import calib_jax as cj
from calib_jax.cli import main
from calib_jax.cli._parser import build_parser
from support import ROOT, nll, probs, synthetic

NAMES = ["<script>x</script>", "=1+1"]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("val.csv", "test.csv")):
        logits, labels = synthetic(seed, rows=3000, classes=2, temperature=2.5)
        frame = pd.DataFrame(logits, columns=NAMES).assign(label=np.array(NAMES)[labels], ward=np.arange(3000) // 2)
        frame.assign(id=["007", "@cmd", "-5", *range(2997)], site=["<b>A", "B"] * 1500).to_csv(name, index=False)
    return logits, labels


def run(line, capsys, status=0):
    with warnings.catch_warnings(action="always", category=cj.CalibrationWarning):
        found = main(shlex.split(line))
    printed = capsys.readouterr()
    assert found == status, printed.err
    return printed


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data)


@pytest.mark.slow
def test_fit_evaluate_apply(files, capsys, tmp_path):
    logits, labels = files
    printed = run("fit val.csv -o model.npz --method temperature --max-risk 0.15 --group ward", capsys).out
    model = cj.load("model.npz")
    assert "rows of logits" in printed and "Certified on 1,200 groups" in printed and "shifted site" in printed
    assert model.calibrator.temperature == approx(2.5, rel=0.15)

    summary = json.loads(run("evaluate test.csv --model model.npz --json --html r.html --subgroup site", capsys).out)
    assert [summary[side]["nll"] for side in ("before", "after")] == approx(
        [nll(x, labels) for x in (logits, model(logits))]
    )
    assert summary["before"]["accuracy"] == approx((logits.argmax(axis=1) == labels).mean())
    assert summary["intervals"]["change"]["nll"][1] < 0 and summary["referral"]["risk"] < 0.15
    assert summary["before"]["ece"] > 3 * summary["before"]["ece_floor"]
    assert np.mean([part["after"]["nll"] for part in summary["subgroups"]["site"]]) == approx(summary["after"]["nll"])
    page = Page((tmp_path / "r.html").read_text())
    assert not {"script", "b"} & page.tags and {*NAMES, "<b>A"} <= set(page.text)
    assert len(page.sources) == 3 and all(source.startswith("data:") for source in page.sources)

    assert main(["apply", "model.npz", "test.csv", "-o", "out.csv"]) == 0
    with open("out.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert_allclose([[float(row[f"p_{name}"]) for name in NAMES] for row in rows], probs(model(logits)), atol=1e-6)
    assert [row["id"] for row in rows[:3]] == ["007", "'@cmd", "-5"]
    assert {row["prediction"] for row in rows} == {NAMES[0], "'=1+1"}
    assert np.mean([row["decision"] == "accept" for row in rows]) == approx(summary["referral"]["coverage"])
    assert main(["apply", "model.npz", "test.csv", "-o", "out.npz"]) == 0
    for output in ("out.csv", "out.npz"):  # outputs are valid inputs
        again = cj.predictions.read(output)
        assert nll(again.logits, again.labels) == approx(summary["after"]["nll"])


@pytest.mark.slow
def test_the_threshold_is_certified_on_rows_that_the_calibrator_never_saw(files):
    seen = {}

    def fit(logits, labels, weights):
        seen["calibrator"] = set(logits[:, 0].tolist())
        return cj.calibrators.fit_identity(logits, labels)

    def decide(log_probs, labels, groups):
        seen["decision"] = set(groups.tolist())

    predictions = cj.predictions.read("val.csv")
    cj.predictions.fit(predictions, method="own", fits={"own": fit}, decision=decide, group="ward")
    patients = set(predictions.columns["ward"][np.isin(predictions.logits[:, 0], list(seen["calibrator"]))].tolist())
    assert not patients & seen["decision"] and len(patients | seen["decision"]) == 1500


@pytest.mark.slow
def test_an_uncertified_model_refers_everything(files, capsys):
    assert main(["fit", "val.csv", "-o", "model.npz", "--method", "none", "--max-risk", "0.0001"]) == 0
    assert "Not certified" in capsys.readouterr().out
    assert main(["apply", "model.npz", "test.csv", "-o", "out.tsv"]) == 0
    assert set(pd.read_csv("out.tsv", sep="\t").decision) == {"refer"}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit val.csv -o ./val.csv", "one of the inputs"),
        ("fit val.csv -o link.csv", "one of the inputs"),
        ("evaluate val.csv --html val.csv", "one of the inputs"),
        ("evaluate --html test.csv val.csv", "is not an HTML page"),
        ("fit val.csv -o test.csv", "is not a saved model"),
        ("fit val.csv -o scores.npz", "is not a saved model"),
        ("fit absent.csv -o test.csv --multi-label", "is not a saved model"),
        ("apply absent.npz val.csv -o site.npz", "is not a table of calibrated predictions"),
        ("apply absent.npz val.csv -o test.csv", "is not a table of calibrated predictions"),
        ("update site.npz --prevalence 0.1 -o site.npz", "one of the inputs"),
        ("update absent.npz --prevalence 0.1 -o scores.npz", "is not a saved model"),
        ("compare val.csv test.csv --html scores.npz", "is not an HTML page"),
        ("monitor val.csv --model absent.npz --date day --html site.npz", "is not an HTML page"),
        ("export site.npz -o test.csv", "that file exists and is not"),
        ("demo --out .", "results.csv: that file exists and is not"),
        ("fit absent.csv -o m.npz", "absent.csv: No such file"),
        ("fit val.csv -o no/m.npz", "folder does not exist"),
        ("fit val.csv -o m.npz --max-risk 5", "fractions"),
        ("fit val.csv -o m.npz --min-sensitivity 0.9", "needs --positive"),
        ("fit val.csv -o m.npz --min-sensitivity 95 --positive =1+1", "fractions"),
        ("fit val.csv -o m.npz --min-sensitivity 0.9 --positive cat", "the classes are"),
        ("fit val.csv -o m.npz --min-specificity 0.9 --positive =1+1", "needs --min-sensitivity"),
        ("fit val.csv -o m.npz --group doctor", "no column 'doctor'"),
        ("apply val.csv test.csv -o out.csv", "not a NumPy file"),
        ("demo --data . --out new", "train.npz"),
    ],
)
def test_mistakes_get_a_message_and_change_nothing(files, tmp_path, capsys, command, message):
    (tmp_path / "link.csv").symlink_to("val.csv")
    (tmp_path / "results.csv").write_text("id,result\n1,2\n")
    np.savez("scores.npz", logits=files[0])
    shutil.copy(ROOT / "tests" / "samples" / "fitted_v3" / "model.npz", "site.npz")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(command.split()) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.release
def test_demo(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path), "--members", "2", "--epochs", "30"]) == 0
    printed = capsys.readouterr().out
    assert "Clean, match: The test found no shift" in printed and "4. Audit" in printed
    results = pd.read_csv(tmp_path / "results.csv").set_index(["test_set", "method"])
    clean, shifted, pipeline = results.nll["clean"], results.nll["shifted"], "pool-then-calibrate + TTA"
    assert results.shape == (14, 4) and clean[pipeline] < clean["pool-then-calibrate"] < clean["pooled"]
    assert clean[pipeline] == clean[f"{pipeline} + match"] == approx(clean[f"{pipeline} + adapt"], rel=0.03)
    assert max(shifted[f"{pipeline} + {remedy}"] for remedy in ("adapt", "match")) < shifted[pipeline]
    assert cj.load(tmp_path / "pipeline.npz").num_images == cj.load(tmp_path / "features.npz").counts.sum() == 500
    assert cj.load(tmp_path / "pipeline.npz").view_weights[3:] == (0, 0)  # a mirrored digit does harm
    assert cj.load(tmp_path / "calibrator.npz").calibrator.temperature < 1
    with Image.open(tmp_path / "reliability.png") as picture:
        assert picture.width > 500


@pytest.mark.slow
def test_every_decision_goes_through_fit_evaluate_and_apply(files, capsys):
    logits, labels = files
    goals = "--min-sensitivity 0.9 --min-specificity 0.9 --max-risk 0.15 --coverage 0.9 --method temperature"
    assert main(["fit", "val.csv", "-o", "model.npz", "--positive", NAMES[1], *goals.split()]) == 0
    assert f"sensitivity of at least 90% for {NAMES[1]}" in capsys.readouterr().out
    assert main(["evaluate", "test.csv", "--model", "model.npz", "--json", "--html", "r.html"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert main(["apply", "model.npz", "test.csv", "-o", "out.csv"]) == 0
    written, model = pd.read_csv("out.csv", keep_default_na=False), cj.load("model.npz")
    assert set(written.decision) == {"rule out", "refer", "rule in"} and set(written.referral) <= {"accept", "refer"}
    assert summary["triage"]["sensitivity"] == approx((written.decision[labels == 1] != "rule out").mean())
    assert summary["triage"]["specificity"] == approx((written.decision[labels == 0] != "rule in").mean())
    assert min(summary["triage"]["sensitivity"], summary["triage"]["specificity"]) > 0.89
    held = [NAMES[label] in names.lstrip("'").split(" | ") for label, names in zip(labels, written.set, strict=True)]
    assert summary["sets"]["coverage"] == approx(np.mean(held)) == approx(0.9, abs=0.025)
    assert (written.set_size == model.sets(model(logits)).sum(axis=1)).all()
    assert sum(part["errors"] for part in summary["by_class"]) == summary["referral"]["errors"]


@pytest.mark.slow
def test_rare_melanomas_are_protected(shared, tmp_path, capsys):
    val, test = (shared / "predictions" / f"simulated_rare_{name}.csv" for name in ("val", "test"))
    model = tmp_path / "model.npz"
    line = f"fit {val} -o {model} --method temperature --positive melanoma"
    assert "--min-sensitivity 0.95" in run(f"{line} --max-risk 0.05", capsys, 1).err and not model.exists()
    run(f"{line} --min-sensitivity 0.95", capsys)
    fitted = cj.load(model)
    triage = cj.predictions.evaluate(cj.predictions.read(test, model=fitted), fitted).summary["triage"]
    assert triage["sensitivity"] >= 0.95 and triage["negatives"]["rule out"] >= 0.45 * 5814


@pytest.mark.slow
def test_a_triage_shares_rows_only_with_a_calibrator_that_keeps_their_order(files):
    class Folding(cj.Calibrator):
        def apply(self, logits):
            return jax.nn.log_softmax(abs(logits))

    options = {"positive": NAMES[1], "min_sensitivity": 0.9, "fits": {"folding": lambda *_, **__: Folding()}}
    for method, rows in (("temperature", 3000), ("folding", 2400)):
        triage = cj.predictions.fit(cj.predictions.read("val.csv"), method=method, **options)[0].triage
        assert triage.positives + triage.negatives == rows


@pytest.mark.parametrize("command", ["demo", "check", "fit", "evaluate", "compare", "monitor", "apply", "update"])
def test_help_has_an_example_that_parses(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    examples = capsys.readouterr().out.split("examples:\n")[1].splitlines()
    assert examples and all(build_parser().parse_args(line.split()[1:]).command == command for line in examples)


def test_check_says_what_was_read_and_writes_nothing(files, tmp_path, capsys):
    assert main(["check", "val.csv", "--positive", NAMES[1]]) == 0
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("3,000 rows of logits", "Labels: column 'label'", "class: '=1+1'"))
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.slow
def test_the_committees_report_is_one_offline_file_of_text(files, tmp_path):
    flags = ["--positive", NAMES[0], "--subgroup", "site", "--bands", "ward=700", "--html", "r.html"]
    assert main(["evaluate", "test.csv", *flags]) == 0
    page = Page((tmp_path / "r.html").read_text(encoding="utf-8"))
    text = " ".join(" ".join(page.text).split())
    assert not {"script", "b", "link"} & page.tags and "<b>A" in text
    assert f"risks of {NAMES[0]} cannot be taken at face value: they are too extreme" in text
    assert len(page.sources) > 3 and all(source.startswith("data:") for source in page.sources)


def test_a_device_out_of_memory_gets_one_line(files, capsys, monkeypatch):
    def exhausted(*_, **__):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 8000000000 bytes.")

    monkeypatch.setattr(cj.predictions, "fit", exhausted)
    assert main(["fit", "val.csv", "-o", "model.npz"]) == 1
    assert capsys.readouterr().err.startswith("error: out of memory")


def simulated(path, seed, shift=0.0):
    """Three thousand cases, one a day. `shift` moves their log-odds, and not their labels."""
    rng = np.random.default_rng(seed)
    odds = rng.normal(-1, 2, 3000)
    table = pd.DataFrame(
        {"p_ill": expit(odds + shift), "label": np.where(rng.random(3000) < expit(odds), "ill", "well")}
    )
    table = table.assign(day=np.datetime64("2020-01-01") + np.arange(3000))
    table.to_csv(path, index=False)
    return table


@pytest.fixture
def triage(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    simulated("val.csv", 0)
    run("fit val.csv -o model.npz --method temperature --positive ill --min-sensitivity 0.95", capsys)


def test_apply_refers_every_case_after_drift(triage, capsys):
    simulated("new.csv", 1, shift=-3)
    printed = run("apply model.npz new.csv -o out.csv", capsys, 3)
    written = pd.read_csv("out.csv")
    assert set(written.decision) == {"refer"} and written.p_ill.notna().all()
    assert "--despite-drift" in printed.err and "Certified" not in printed.out
    assert "Certified" not in run("apply model.npz new.csv -o out.csv --despite-drift", capsys).out
    assert "rule out" in set(pd.read_csv("out.csv").decision)

    sound = simulated("new.csv", 1)
    sound[(sound.label == "ill") | (sound.index % 5 == 0)].to_csv("new.csv", index=False)
    assert "Certified" in run("apply model.npz new.csv -o out.csv", capsys).out


@pytest.mark.slow
def test_a_monitors_exit_statuses(triage, capsys):
    line = "monitor log.csv --model model.npz --date day"
    for shift, labels, status in ((0, slice(None), 0), (-3, slice(None), 3), (-3, slice(0), 4)):
        log = simulated("log.csv", 1, shift)
        log.assign(label=log.label[labels]).to_csv("log.csv", index=False)
        run(line, capsys, status)


@pytest.mark.slow
def test_update_knows_classes_that_were_pooled(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = simulated("val.csv", 0).rename(columns={"p_ill": "prob"})
    table.assign(label=table.label.mask(table.label == "ill", np.where(table.index % 2, "mel", "bcc"))).to_csv(
        "val.csv"
    )
    run("fit val.csv -o model.npz --method temperature --positive mel,bcc", capsys)
    run("update model.npz -o site.npz --positive mel,bcc --prevalence 0.1", capsys)
    assert_allclose(cj.load("site.npz").mean_probs, [0.9, 0.1], atol=1e-6)


@pytest.mark.slow
def test_cases_of_one_class_are_not_taken_for_the_site(triage, capsys):
    site = simulated("site.csv", 1)
    site[site.label == "ill"][:100].to_csv("ill.csv", index=False)
    run("update model.npz ill.csv -o site.npz", capsys, 1)
    run("update model.npz ill.csv -o site.npz --prevalence 0.34", capsys)  # as it was
    logits = cj.from_binary_probs(site.p_ill.to_numpy())
    assert_allclose(*(np.exp(cj.load(name)(logits)) for name in ("site.npz", "model.npz")), atol=0.02)
