import functools

import jax
import numpy as np
import pytest
from scipy.special import logit
from scipy.stats import binom, norm

import calib_jax as cj
from calib_jax.referral import certify_triage
from support import probs, synthetic


@pytest.mark.slow
@pytest.mark.parametrize("positive", [2, (0, 3)])
def test_cuts_are_the_order_statistics_that_the_binomial_allows(positive):
    logits, labels = synthetic(rows=3000)
    risk, is_positive = probs(logits)[:, np.ravel(positive)].sum(axis=1), np.isin(labels, positive)
    triage = certify_triage(logits, labels, positive=positive, min_sensitivity=0.95, min_specificity=0.9)

    def allowed(count, rate):
        return int((binom.cdf(np.arange(count), count, rate) <= 0.025).sum()) - 1

    low = np.sort(risk[is_positive])[allowed(is_positive.sum(), 0.05)]
    high = -np.sort(-risk[~is_positive])[allowed((~is_positive).sum(), 0.1)]
    assert (triage.decide(logits) == 1 - (risk < low) + (risk > high)).all()
    assert logit([triage.rule_out_below, triage.rule_in_above]) == pytest.approx(logit([low, high]), abs=1e-4)
    assert triage.ruled_out == pytest.approx((risk[~is_positive] < low).mean())


def simulate(step=0.0, copies=1, grouped=False, min_specificity=None):
    """The share of 1,000 validation sets whose promise is broken. Scores are N(0, 1), or N(2, 1) for positives."""
    labels = np.arange(1200 // copies) % 4 == 0
    scores = np.random.default_rng(0).normal(2 * labels, 1, (1000, len(labels))).repeat(copies, axis=1)
    options = {"groups": np.arange(1200) // copies if grouped else None, "min_specificity": min_specificity}
    certify = functools.partial(certify_triage, positive=1, min_sensitivity=0.9, **options)
    logits = cj.from_binary_logits(np.round(scores / step) * step if step else scores)
    found = jax.vmap(certify, (0, None))(logits, labels.repeat(copies))
    assert found.certified.all()
    low, high = np.asarray(found.low), np.asarray(found.high)
    if step:
        low, high = (np.ceil(low / step) - 0.5) * step, (np.floor(high / step) + 0.5) * step
    return np.mean((norm.cdf(low, 2) > 0.1) | (norm.sf(high) > 1 - (min_specificity or 0)))


@pytest.mark.slow
def test_the_promise_holds_in_simulation_and_is_tight():
    assert 0.02 < simulate() <= 0.05
    # At this step, a cut one level higher misses 10.1% of the positives.
    assert simulate(step=(2 + norm.ppf(0.101)) / 1.5) <= 0.05


@pytest.mark.release
def test_the_promise_holds_for_both_sides_and_with_groups():
    assert simulate(min_specificity=0.95) <= 0.05
    assert simulate(copies=4) > 0.15 and simulate(copies=4, grouped=True) <= 0.05


@pytest.mark.parametrize(("positives", "certified"), [(0, False), (58, False), (59, True)])
def test_it_says_how_many_positives_it_needs(positives, certified):
    labels = np.arange(120) < positives
    logits = cj.from_binary_probs(np.where(labels, 0.6, 0.1))
    triage = certify_triage(logits, labels, positive=1, min_sensitivity=0.95)
    assert triage.certified == certified and triage.needed_positives == 59
    assert (triage.decide(logits) == np.where(labels | (not certified), 1, 0)).all()
    assert ("per case" if certified else f"takes 59 positive rows and there are {positives}") in str(triage)


@pytest.mark.slow
def test_classes_far_apart_are_split_between_them_even_at_zero_probabilities():
    labels = np.arange(120) % 2
    for gap in (3, 40, np.inf):
        logits = np.float32(np.where(np.eye(2)[labels], 0, -gap))
        triage = certify_triage(logits, labels, positive=1, min_sensitivity=0.9, min_specificity=0.9)
        assert (triage.decide(logits) == 2 * labels).all()


def test_mistakes_are_named():
    logits, labels = synthetic()
    for mistake, message in (
        ({"positive": 4}, "positive must"),
        ({"positive": []}, "positive must"),
        ({"positive": range(4)}, "not all"),
        ({"positive": "melanoma"}, "in positive must"),
        ({"min_sensitivity": 95}, "min_sensitivity"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            certify_triage(logits, labels, **{"positive": 1, "min_sensitivity": 0.5} | mistake)
    with pytest.raises(ValueError, match="4 classes"):
        certify_triage(logits, labels, positive=1, min_sensitivity=0.5).decide(logits[:, :3])
