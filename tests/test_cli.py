import csv
import json
from html.parser import HTMLParser

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from pytest import approx

import calib_jax as cj
from calib_jax.cli import main
from calib_jax.cli._parser import build_parser
from support import nll, probs, synthetic

NAMES = ["<script>x</script>", "=1+1"]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("val.csv", "test.csv")):
        logits, labels = synthetic(seed, rows=3000, classes=2, temperature=2.5)
        frame = pd.DataFrame(logits, columns=NAMES).assign(label=np.array(NAMES)[labels], patient=np.arange(3000) // 2)
        frame.assign(id=["007", "@cmd", "-5", *range(2997)], site=["<b>A", "B"] * 1500).to_csv(name, index=False)
    return logits, labels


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


def test_fit_evaluate_apply(files, capsys, tmp_path):
    logits, labels = files
    assert (
        main(
            ["fit", "val.csv", "-o", "model.npz", "--method", "temperature", "--max-risk", "0.15", "--group", "patient"]
        )
        == 0
    )
    printed, model = capsys.readouterr().out, cj.load("model.npz")
    assert "rows of logits" in printed and "Certified on 1,200 groups" in printed and "shifted site" in printed
    assert model.calibrator.temperature == approx(2.5, rel=0.15)

    assert (
        main(
            [
                "evaluate",
                "test.csv",
                "--model",
                "model.npz",
                "--json",
                "--html",
                "r.html",
                "--group",
                "patient",
                "--subgroup",
                "site",
            ]
        )
        == 0
    )
    summary = json.loads(capsys.readouterr().out)
    assert summary["before"]["nll"] == approx(nll(logits, labels)) and summary["after"]["nll"] == approx(
        nll(model(logits), labels)
    )
    assert summary["before"]["accuracy"] == approx((logits.argmax(axis=1) == labels).mean())
    assert summary["intervals"]["change"]["nll"][1] < 0 and summary["referral"]["risk"] < 0.15
    assert summary["before"]["ece"] > 3 * summary["before"]["ece_floor"]
    assert np.mean([part["after"]["nll"] for part in summary["by_subgroup"]]) == approx(summary["after"]["nll"])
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
    cj.predictions.fit(predictions, method="own", fits={"own": fit}, decision=decide, group="patient")
    patients = set(predictions.columns["patient"][np.isin(predictions.logits[:, 0], list(seen["calibrator"]))].tolist())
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
        ("fit absent.csv -o m.npz", "absent.csv: No such file"),
        ("fit val.csv -o no/m.npz", "folder does not exist"),
        ("fit val.csv -o m.npz --max-risk 5", "fractions"),
        ("fit val.csv -o m.npz --min-sensitivity 0.9", "needs --positive"),
        ("fit val.csv -o m.npz --min-sensitivity 95 --positive =1+1", "fractions"),
        ("fit val.csv -o m.npz --min-sensitivity 0.9 --positive cat", "the classes are"),
        ("fit val.csv -o m.npz --min-specificity 0.9 --positive =1+1", "needs --min-sensitivity"),
        ("fit val.csv -o m.npz --group doctor", "no column 'doctor'"),
        ("apply val.csv test.csv -o out.csv", "not a NumPy file"),
        ("demo --data .", "train.npz"),
    ],
)
def test_mistakes_get_a_message_and_change_nothing(files, tmp_path, capsys, command, message):
    (tmp_path / "link.csv").symlink_to("val.csv")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(command.split()) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.slow
def test_demo(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path), "--members", "2", "--epochs", "30"]) == 0
    printed = capsys.readouterr().out
    assert "Clean, match: The test found no shift" in printed and "4. Audit" in printed
    results = pd.read_csv(tmp_path / "results.csv").set_index(["test_set", "method"])
    clean, shifted, pipeline = results.nll["clean"], results.nll["shifted"], "pool-then-calibrate + TTA"
    assert results.shape == (14, 4) and clean[pipeline] < clean["pool-then-calibrate"] < clean["pooled"]
    assert clean[pipeline] == clean[f"{pipeline} + adapt"] == clean[f"{pipeline} + match"]
    assert shifted[f"{pipeline} + match"] < shifted[pipeline]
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
@pytest.mark.filterwarnings("always::calib_jax.CalibrationWarning")
def test_rare_melanomas_are_protected_or_the_command_says_that_they_are_not(shared, tmp_path, capsys):
    val, test = (str(shared / "predictions" / f"simulated_rare_{name}.csv") for name in ("val", "test"))
    model = str(tmp_path / "model.npz")
    assert main(["fit", val, "-o", model, "--max-risk", "0.05", "--coverage", "0.9"]) == 0
    warned = capsys.readouterr().err
    assert "of melanoma are wrong" in warned and "--min-sensitivity" in warned and "--coverage-by-class" in warned
    assert main(["fit", val, "-o", model, "--positive", "melanoma", "--min-sensitivity", "0.95"]) == 0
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
    flags = ["--positive", NAMES[0], "--subgroup", "site", "--bands", "patient=700", "--html", "r.html"]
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
