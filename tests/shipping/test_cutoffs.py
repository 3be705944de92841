"""Cut-offs on the raw scale, checked as someone would who has only the sentence."""

import dataclasses
import re

import numpy as np
import pytest
from risks import answers, cohort, fitted, with_a_dip

from calib_jax.predictions._cutoffs import raw_cutoffs

RULE = re.compile(r"(rule out|rule in|accept as \w+|leave \w+ out of the set) (below|at or above) ([-\d.e]*\d)")


def stated(model):
    return {claim: (side, float(x)) for claim, side, x in RULE.findall(" ".join(raw_cutoffs(model)))}


def claims(model, logits):
    found = answers(model, logits)
    is_ill = found["probabilities"].argmax(axis=1) == 1
    return {
        "rule out": found["triage"] == 0,
        "rule in": found["triage"] == 2,
        "accept as well": found["accepted"] & ~is_ill,
        "accept as ill": found["accepted"] & is_ill,
        "leave well out of the set": ~found["set"][:, 0],
        "leave ill out of the set": ~found["set"][:, 1],
    }


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        *((kind, "temperature") for kind in ("probs", "logits", "percent")),
        *(pytest.param("probs", x, marks=pytest.mark.release) for x in ("bayesian", "isotonic", "venn-abers")),
    ],
)
def test_the_stated_digits_are_safe_and_lose_no_tied_case(read, kind, method):
    scores, labels = cohort(kind)
    model = fitted(read(scores, labels, scores=kind), method)
    rules = stated(model)
    assert len(rules) == 6
    near = np.ravel([x + max(abs(x), 1e-3) * np.linspace(-1e-4, 1e-4, 201) for _, x in rules.values()])
    probes = np.concatenate([scores, near])
    made = claims(model, read(probes, model=model, scores=kind).logits)
    for claim, (side, x) in rules.items():
        by_rule = probes < x if side == "below" else probes >= x
        assert not (by_rule & ~made[claim]).any(), claim
        assert (by_rule == made[claim])[: len(scores)].all(), claim
        assert np.abs(probes - x)[by_rule != made[claim]].max(initial=0) <= 2e-5 * max(abs(x), 1), claim


@pytest.mark.slow
@pytest.mark.parametrize("lowest", [0.3456789, 0.999999912345, 1.23456789e-12])
def test_positives_that_share_the_lowest_score_are_not_ruled_out(read, lowest):
    scores = np.concatenate([np.full(350, lowest), lowest * np.linspace(0.1, 0.99, 250)])
    model = fitted(read(scores, [1] * 300 + [0] * 300, scores="probs"), min_sensitivity=0.95)
    side, x = stated(model)["rule out"]
    assert side == "below" and x <= lowest and lowest - x < 0.01 * min(lowest, 1 - lowest)


@pytest.mark.slow
def test_nothing_is_ruled_out_if_a_score_of_zero_is_not(read):
    scores, labels = cohort()
    scores[np.flatnonzero(labels)[:60]] = 0
    assert raw_cutoffs(fitted(read(scores, labels), min_sensitivity=0.9)) == []


def test_a_logarithm_is_not_taken_for_the_probability(read):
    scores, labels = cohort()
    model = fitted(read(np.log(scores.clip(0.001)), labels, column="log_prob"))
    assert raw_cutoffs(model)[0].startswith("On the raw probability (of which 'log_prob' is the logarithm), rule out")


def test_there_are_none_if_the_map_dips_or_the_score_is_not_single(read):
    model = fitted(read(*cohort()))
    assert len(raw_cutoffs(model)) == 3
    assert raw_cutoffs(with_a_dip(model)) == []
    assert raw_cutoffs(dataclasses.replace(model, score_columns=("well", "ill"))) == []
    assert raw_cutoffs(dataclasses.replace(model, num_members=2)) == []
    assert raw_cutoffs(dataclasses.replace(model, layout="confidence")) == []
