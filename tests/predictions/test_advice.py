"""What a message suggests, pasted into a call or into the command as it stands, gives the right result."""

import ast
import re
import shlex

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from calib_jax._core.words import naming_flags
from calib_jax.cli._parser import build_parser
from calib_jax.predictions import Model, read
from support import probs

RNG = np.random.default_rng(2)
RISK = expit(RNG.normal(-0.5, 1.8, 300))
SICK = 1 * (RNG.random(300) < RISK)
P = RNG.dirichlet([0.4] * 3, 300)
TRUTH = (RNG.random((300, 1)) > P.cumsum(axis=1)).sum(axis=1)


def advice(path, doubt, **options):
    """The first keywords that the message says to pass. The flags that the command suggests must mean the same."""
    with pytest.raises(ValueError, match=doubt) as in_python:
        read(path, **options)
    with pytest.raises(ValueError, match=doubt) as in_command, naming_flags():
        read(path, **options)
    arguments = re.search(r"pass ((?:\w+=(?:'[^']*'|\[.*?\]|\w+)(?:, )?)+)", str(in_python.value))[1]
    keywords = {each.arg: ast.literal_eval(each.value) for each in ast.parse(f"f({arguments})").body[0].value.keywords}
    words = re.search(r"pass ((?:--[a-z-]+[ =](?:'[^']*'|\S*[^\s.,]) ?)+)", str(in_command.value))[1]
    flags = build_parser().parse_args(["check", str(path), *shlex.split(words)])
    for name, value in keywords.items():
        assert_array_equal(np.ravel(getattr(flags, name)), np.ravel(value))
    return options | keywords


def advised(path, doubt, **options):
    return read(path, **advice(path, doubt, **options))


def accuracy(found):
    return np.mean(found.logits.argmax(axis=1) == found.labels)


def assert_reads(found, risk=RISK, sick=SICK):
    assert_allclose(probs(found.logits)[:, 1], risk, atol=1e-6)
    assert_array_equal(found.labels, sick)


@pytest.mark.parametrize(("cut", "decimals"), [(0.12, 6), (0.3, 2), (0.5, 6), (0.8, 6)])
@pytest.mark.parametrize("truth", ["Outcome", "died in ward"])
def test_labels_that_are_a_step_function_of_the_score(saved, cut, decimals, truth):
    risk = RISK.round(decimals).clip(0.01, 0.99)
    frame = pd.DataFrame({"smoker": np.arange(300) % 2, truth: SICK, "Label": 1 * (cut < RISK), "Score": risk})
    assert_reads(advised(saved(frame), "own predictions"), risk)
    assert_reads(read(saved(frame), label_column="Label"), risk, cut < RISK)


def test_a_step_with_no_other_labels_stops_and_a_clear_gap_does_not(saved):
    step = 1 * (RISK > 0.3)
    assert_reads(advised(saved(pd.DataFrame({"risk": RISK, "label": step})), "step function"), sick=step)
    apart = np.where(SICK, 0.2, 0.01) + RISK / 50
    assert_reads(read(saved(pd.DataFrame({"risk": apart, "label": SICK, "flag": 1 * (RISK > 0.5)}))), apart)


@pytest.mark.parametrize("flipped", [False, True])
def test_a_label_with_the_confidence_in_it(saved, flipped):
    risk, sick = (1 - RISK, 1 - SICK) if flipped else (RISK, SICK)
    frame = pd.DataFrame({"Churn": sick, "Label": 1 * (risk > 0.5), "Score": np.maximum(risk, 1 - risk)})
    assert_reads(advised(saved(frame), "own predictions"), risk, sick)


def test_a_label_with_its_confidence_among_three_classes(saved):
    names = np.array(["a", "b", "c"])
    frame = pd.DataFrame({"species": names[TRUTH], "label": names[P.argmax(axis=1)], "score": P.max(axis=1)})
    assert accuracy(advised(saved(frame), "own predictions")) == approx(np.mean(P.argmax(axis=1) == TRUTH))


def test_cases_chosen_for_a_high_risk_are_read(saved):
    high = RISK > 0.5
    frame = pd.DataFrame({"score": RISK, "label": SICK, "status": np.resize(["new", "seen"], 300)})
    assert_reads(read(saved(frame.assign(diagnosis=np.where(SICK, "mel", "nv"))[high])), RISK[high], SICK[high])


def test_a_step_beside_the_truth_in_other_words(saved):
    frame = pd.DataFrame({"risk": RISK, "label": 1 * (RISK > 0.3), "outcome": np.where(SICK, "yes", "no")})
    assert_reads(advised(saved(frame), "own predictions"))


@pytest.mark.parametrize("mark", ["-1", "-1.0", "\u22122", "-100", "not read"])
def test_a_mark_of_an_unknown_class_is_never_a_class(saved, tmp_path, mark):
    labels = np.where(np.arange(300) % 7 == 0, mark, TRUTH.astype(str))
    np.savez(tmp_path / "a.npz", probs=P, labels=labels)
    for path in (saved(pd.DataFrame(P).add_prefix("p_").assign(label=labels)), tmp_path / "a.npz"):
        found = advised(path, "not a class")
        assert_array_equal(found.labels, TRUTH[labels != mark])
        assert sum(found.left_out.values()) == 43


@pytest.mark.parametrize("columns", [["p_0", "p_1"], ["p_-1", "p_1"], ["-1", "1"], ["score"]])
@pytest.mark.parametrize("plus", ["1", "+1"])
def test_labels_of_minus_and_plus_one(saved, columns, plus):
    scores = np.stack([1 - RISK, RISK], axis=1)[:, -len(columns) :]
    path = saved(pd.DataFrame(scores, columns=columns).assign(label=np.where(SICK, plus, "-1")))
    for first in (None, 0, 1):
        assert_reads(read(path, labels_from=first))


@pytest.mark.parametrize("prefix", ["", "p_", "logit "])
def test_minus_one_as_one_of_three_classes(saved, prefix):
    found = read(saved(pd.DataFrame(P, columns=[-1, 0, 1]).add_prefix(prefix).assign(label=TRUTH - 1)))
    assert found.class_names == ("-1", "0", "1")
    assert_array_equal(found.labels, TRUTH)


@pytest.mark.parametrize(
    "text",
    [
        "p_0,p_1,label\n.2,.8,-1\n.7,.3,-1\n",
        "p_0,p_1,label\n.2,.8,.1\n.7,.3,0\n",
        "HER2,other,label\n.2,.8,HER2-\n.7,.3,other\n",
        "-,+,label\n.2,.8,+\n.7,.3,\n",
    ],
)
def test_no_sign_or_point_is_stripped_from_a_label(saved, text):
    with pytest.raises(ValueError, match=r"not a class|is empty"):
        read(saved(text))


@pytest.mark.parametrize(
    ("name", "doubt", "figure"),
    [
        ("minus_one", "not a class", 0.8333),
        ("plus_minus_one", None, 0.6667),
        ("score_of_predicted_label", "own", 0.765),
    ],
)
def test_accuracy_of_files_that_were_once_misread(shared, name, doubt, figure):
    path = shared.parent / "cases" / f"{name}.csv"
    assert accuracy(advised(path, doubt) if doubt else read(path)) == approx(figure, abs=1e-4)


def test_the_file_whose_label_is_a_cut_off(shared):
    found = advised(shared.parent / "cases" / "label_is_prediction_at_cutoff.csv", "step function.*'Outcome' differs")
    assert roc_auc_score(found.labels, found.logits[:, 1]) == approx(0.7168, abs=1e-4)


@pytest.mark.parametrize(("name", "base"), [("log_prob", np.e), ("logp", np.e), ("LogProb_1", np.e), ("log10_p", 10)])
def test_a_lone_logarithm_is_read_as_its_name_says(saved, tmp_path, name, base):
    logs = np.log(RISK) / np.log(base)
    np.savez(tmp_path / "a.npz", labels=SICK, **{name: logs})
    for path in (saved(pd.DataFrame({name: logs, "label": SICK})), tmp_path / "a.npz"):
        assert_reads(read(path))
    assert_reads(advised(saved(pd.DataFrame({name: logit(RISK), "label": SICK})), "never above 0"))


def test_a_model_that_took_a_logarithm_for_a_logit_still_does(saved):
    path = saved(pd.DataFrame({"log_prob": np.log(RISK), "label": SICK}))
    for kind, risk in (("logits", expit(np.log(RISK))), ("probs", RISK)):
        assert_reads(read(path, model=Model(None, None, "none", ("0", "1"), kind, 1, ("log_prob",), ())), risk)


ODDS = RNG.normal(-1, 1.8, (300, 3)) + RNG.normal(0, 0.6, (300, 1))
HAS = 1 * (RNG.random((300, 3)) < expit(ODDS))
FINDINGS = ["edema", "pleural effusion", "mass"]


def findings(values, pattern):
    return pd.DataFrame(values, columns=map(pattern.format, FINDINGS))


@pytest.mark.parametrize("finding", range(3))
@pytest.mark.parametrize("scores", [findings(expit(ODDS), "p_{}"), findings(ODDS, "logit_{}")], ids=["probs", "logits"])
def test_findings_with_the_labels_of_one(saved, scores, finding):
    path = saved(scores.assign(label=HAS[:, finding]))
    assert_reads(advised(path, "looks multi-label"), expit(ODDS[:, finding]), HAS[:, finding])
    with pytest.raises(ValueError, match="looks multi-label"):
        read(path, scores="logits")


@pytest.mark.parametrize(("score", "label"), [("p_{}", "{}"), ("logit_{}", "label_{}"), ("{}_logit", "{}_true")])
@pytest.mark.parametrize("count", [2, 3])
def test_findings_with_labels_of_their_own(saved, score, label, count):
    scores = findings(expit(ODDS) if score == "p_{}" else ODDS, score).iloc[:, :count]
    labels = findings(HAS, label).iloc[:, :count]
    for options in ({}, {"label_column": label.format("edema")}):
        for frame, more in ((scores.join(labels), {}), (scores, {"labels": saved(labels, "truth.csv")})):
            assert_reads(advised(saved(frame), "looks multi-label", **options, **more), expit(ODDS[:, 0]), HAS[:, 0])


def test_findings_in_arrays_and_lists(tmp_path):
    np.savez(tmp_path / "a.npz", logits=ODDS, labels=HAS, class_names=FINDINGS)
    np.savez(tmp_path / "b.npz", probs=expit(ODDS), labels=HAS[:, 0])
    np.save(tmp_path / "z.npy", ODDS)
    np.save(tmp_path / "y.npy", HAS)
    pd.DataFrame({"logits": list(ODDS), "labels": list(HAS)}).to_parquet(tmp_path / "a.parquet")
    for name in ("a.npz", "b.npz", "z.npy", "a.parquet"):
        options = {"labels": tmp_path / "y.npy"} if name == "z.npy" else {}
        assert_reads(advised(tmp_path / name, "looks multi-label", **options), expit(ODDS[:, 0]), HAS[:, 0])
    assert_reads(
        read(tmp_path / "a.npz", score_column="logits_2", label_column="labels_2"), expit(ODDS[:, 2]), HAS[:, 2]
    )


def test_two_of_three_classes_are_not_findings(saved):
    rows = (TRUTH < 2) & (P[:, 2] < 0.5)
    found = read(saved(findings(np.log(P), "logit_{}").assign(label=TRUTH)[rows]))
    assert_array_equal(found.labels, TRUTH[rows])
    chance = saved(findings(ODDS, "logit_{}").assign(label=SICK))
    with pytest.raises(ValueError, match="labels_from=0"):
        read(chance)
    assert_allclose(read(chance, labels_from=0).logits, ODDS, rtol=1e-6)


def test_the_file_of_three_findings(shared):
    options = advice(path := shared.parent / "cases" / "three_findings.csv", "looks multi-label")
    assert options["score_column"] == "p_effusion" and accuracy(read(path, **options)) == approx(0.95)


DIAGNOSES = np.where(SICK, "mel", RNG.choice(["nv", "bkl", "bcc"], 300))


def test_one_diagnosis_against_the_rest(saved, tmp_path):
    found = advised(path := saved(pd.DataFrame({"p_mel": RISK, "label": DIAGNOSES})), "against the rest")
    assert_reads(found)
    assert found.class_names == ("not mel", "mel") and found.positive == (1,)
    assert "The labels 'bcc', 'bkl', 'nv' count as 'not mel'." in found.notes
    assert_reads(read(path, classes=["benign", "mel"], positive="mel"))
    model = Model(None, None, "none", found.class_names, "probs", 1, ("p_mel",), ())
    assert_reads(read(path, model=model))
    assert_reads(read(saved(pd.DataFrame({"p_mel": RISK, "label": SICK})), model=model))
    np.savez(tmp_path / "a.npz", probs=RISK, labels=np.where(RISK > 0.6, np.char.upper(DIAGNOSES), DIAGNOSES))
    assert_reads(read(tmp_path / "a.npz", positive="mel"))


def test_several_diagnoses_or_grades_against_the_rest(saved):
    grades = np.where(SICK, 3, 0) + np.arange(300) % 2
    found = read(path := saved(pd.DataFrame({"risk": RISK, "label": grades})), positive=["4", "3"])
    assert_reads(found)
    assert found.class_names == ("not (3 or 4)", "3 or 4") and found.positive == (1,)
    assert_reads(read(path, model=Model(None, None, "none", found.class_names, "probs", 1, ("risk",), ())))


@pytest.mark.parametrize(
    ("labels", "positive", "stray"),
    [
        (DIAGNOSES, "mel", "pending"),
        (DIAGNOSES, "mel", "melanoma"),
        (DIAGNOSES, "mel", "in situ mel"),
        (SICK, "1", "-1"),
        (SICK, "1", "9"),
    ],
)
def test_what_may_be_no_diagnosis_does_not_join_the_rest(saved, labels, positive, stray):
    odd = np.arange(300) % 10 == 0
    path = saved(pd.DataFrame({"risk": RISK, "label": np.where(odd, stray, labels.astype(str))}))
    assert_reads(advised(path, f"row 2, column 'label' holds '{stray}'", positive=positive), RISK[~odd], SICK[~odd])
    assert_reads(read(path, classes=[f"not {positive}", positive]), RISK, SICK * ~odd)


def test_shares_of_votes_get_no_advice_that_rounds_them(saved):
    for scores in ({"risk": RISK}, {"p_0": 1 - RISK, "p_1": RISK}):
        path = saved(pd.DataFrame(scores).assign(label=np.resize([0, 1, 0.75], 300)))
        with pytest.raises(ValueError, match=r"row 4, column 'label' holds '0\.75'") as caught:
            read(path, positive="1")
        assert "pass" not in str(caught.value).partition("holds")[2]


def test_the_score_of_another_class_is_not_taken_for_the_positive_one(saved):
    with pytest.raises(ValueError, match="that of 'nv' alone"):
        read(saved(pd.DataFrame({"p_nv": 1 - RISK, "label": DIAGNOSES})), positive="mel")
    path = saved(pd.DataFrame({"score": 1 - RISK, "label": DIAGNOSES}))
    with pytest.raises(ValueError, match=r"classes=\['mel', 'not mel'\]"):
        read(path, positive="mel")
    assert_reads(read(path, positive="mel", classes=["mel", "not mel"]), 1 - RISK, 1 - SICK)
