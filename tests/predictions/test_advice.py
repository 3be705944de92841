"""The flags that a message suggests, pasted into the command as they stand, give the right result."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import calib_jax as cj
from calib_jax.predictions import read
from support import probs

RNG = np.random.default_rng(2)
RISK = expit(RNG.normal(-0.5, 1.8, 300))
SICK = 1 * (RNG.random(300) < RISK)
P = RNG.dirichlet([0.4] * 3, 300)
TRUTH = (RNG.random((300, 1)) > P.cumsum(axis=1)).sum(axis=1)
LISTS = ("classes", "score_column", "drop_label", "positive")


def advice(path, doubt, **options):
    """The keywords of the first run of flags with values in the message."""
    with pytest.raises(ValueError, match=doubt) as caught:
        read(path, **options)
    run = re.search(r"pass ((?:--[a-z-]+[ =](?:'[^']*'|\S*[^\s.,]) ?)+)", str(caught.value))[1]
    words = [part for word in shlex.split(run) for part in word.split("=", 1)]
    flags = {name[2:].replace("-", "_"): value for name, value in zip(words[::2], words[1::2], strict=True)}
    return options | {name: value.split(",") if name in LISTS else value for name, value in flags.items()}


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


def test_a_step_with_no_other_labels_warns_and_a_clear_gap_does_not(saved):
    with pytest.warns(cj.CalibrationWarning, match="step function"):
        read(saved(pd.DataFrame({"risk": RISK, "label": 1 * (RISK > 0.3)})))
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
    assert_reads(read(saved(pd.DataFrame({"score": RISK, "label": SICK})[high])), RISK[high], SICK[high])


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
    assert_reads(read(saved(pd.DataFrame(scores, columns=columns).assign(label=np.where(SICK, plus, "-1")))))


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
