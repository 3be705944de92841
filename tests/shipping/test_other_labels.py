"""The stored samples for findings and strata, which are never regenerated, and their graphs."""

import dataclasses
import json

import numpy as np
import pytest
from graphs import Exported
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import calib_jax as cj
from calib_jax._export.description import describe, in_words
from support import ROOT

SAMPLES = ROOT / "tests" / "samples" / "fitted_v3"
EXPECTED = dict(np.load(SAMPLES / "labels" / "expected.npz"))
ODDS, LOGITS, STRATA = (EXPECTED[name] for name in ("odds", "logits", "strata"))


def test_a_model_of_findings():
    model, scores = cj.load(SAMPLES / "multilabel_model.npz"), expit(ODDS)
    assert_allclose(
        [model(ODDS), np.log(1 / (1 / Exported(model.calibrator).first(ODDS) - 1))],
        [EXPECTED["calibrated"]] * 2,
        atol=1e-4,
    )
    scores[0], scores[1] = [np.nan, 2, -1], [0, 1, 0]
    graph = Exported(model)
    risks, decided = graph(scores).values()
    assert_allclose(risks[2:], expit(EXPECTED["calibrated"])[2:], atol=1e-5)
    assert_array_equal(decided, [[1, 1, 1], [0, 2, 0], *EXPECTED["decided"][2:]])
    assert np.isnan(risks[0]).all() and ((risks[1] > 0) & (risks[1] < 1)).all()
    assert "each finding on its own" in graph.metadata["promise"]
    about = describe(model)
    assert "rule out below" in in_words(about) and about["promises"][0] in graph.metadata["promise"]
    assert about["fingerprint"] == graph.metadata["fingerprint"] == model._fingerprint()
    for column, rule in enumerate(about["thresholds"]):
        assert rule["finding"] == model.names[column] and rule["in_words"][0] in graph.metadata["promise"]
        if limit := rule["raw"].get("rule out"):
            assert_array_equal(expit(ODDS[:, column]) < limit["below"], EXPECTED["decided"][:, column] == 0)
    assert json.loads(json.dumps(about, allow_nan=False)) == about


def test_findings_whose_scores_are_of_different_kinds():
    model = cj.load(SAMPLES / "multilabel_model.npz")
    model = dataclasses.replace(model, scores=("probs", "logits", "probs"), percent=(False, False, True))
    risks, decided = Exported(model)(
        np.stack([expit(ODDS[:, 0]), ODDS[:, 1], 100 * expit(ODDS[:, 2])], axis=1)
    ).values()
    assert_allclose(risks, expit(EXPECTED["calibrated"]), atol=1e-5)
    assert_array_equal(decided, EXPECTED["decided"])


def test_sets_of_findings():
    sets = cj.load(SAMPLES / "multilabel_sets.npz")
    assert_array_equal([sets(ODDS), Exported(sets).first(ODDS)], [EXPECTED["flagged"]] * 2)
    assert "at most 20%" in describe(sets)["promises"][0]


@pytest.mark.slow
def test_a_model_with_strata_and_impossible_options():
    model = cj.load(SAMPLES / "model_with_strata.npz")
    assert_allclose(np.exp(model(LOGITS)), EXPECTED["probs"], atol=1e-5)
    assert_array_equal(model.sets(model(LOGITS), strata=STRATA), EXPECTED["members"])
    positions = np.array([model.sets.strata.index(str(x)) for x in STRATA])
    for fitted, scores in ((model, LOGITS), (dataclasses.replace(model, scores="probs"), EXPECTED["raw_probs"])):
        probs, members = Exported(fitted)(scores, stratum=positions).values()
        assert_allclose(probs, EXPECTED["probs"], atol=1e-5)
        assert_array_equal(probs == 0, np.isneginf(LOGITS))
        assert_array_equal(members, EXPECTED["members"])
    assert Exported(model)(LOGITS, stratum=positions + 9)["set"].all()
    assert "within each stratum" in describe(model)["promises"][0]
