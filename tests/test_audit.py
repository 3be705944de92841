from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from scipy import stats

import calib_jax as cj
from calib_jax._core.audit import rate_among
from calib_jax._core.words import threshold
from support import synthetic

LOGITS, LABELS = synthetic(classes=2)
FITS = {
    "certify": partial(cj.referral.certify, max_risk=0.4),
    "triage": partial(cj.referral.certify_triage, positive=1, min_sensitivity=0.7, min_specificity=0.7),
    "sets": partial(cj.conformal.fit, alpha=0.2, by_class=True),
}


def triage(**options):
    """It rules out a risk of 0.1 and keeps one of 0.7."""
    logits, labels = cj.from_binary_probs([0.1] * 60 + [0.7] * 60), [0] * 60 + [1] * 60
    return cj.referral.certify_triage(logits, labels, positive=1, min_sensitivity=0.95, **options)


def positives(missed, count):
    return cj.from_binary_probs(np.where(np.arange(count) < missed, 0.1, 0.7)), np.ones(count, int)


@pytest.mark.parametrize(("missed", "verdict"), [(44, "broken"), (9, "not shown"), (2, "met"), (0, "met")])
def test_the_interval_is_clopper_and_pearsons(missed, verdict):
    audit = triage().audit(*positives(missed, 186))
    assert (audit.verdict, audit.promised, audit.missed, audit.counted) == (verdict, 0.95, missed, 186)
    assert audit.estimate == approx(1 - missed / 186) and verdict.capitalize() in str(audit)
    assert audit.interval == approx(tuple(stats.binomtest(186 - missed, 186).proportion_ci(method="exact")))


@pytest.mark.parametrize(("missed", "verdict"), [(3, "met"), (8, "broken")])
def test_the_cases_said_to_be_needed_settle_it(missed, verdict):
    total = 100 + triage().audit(*positives(missed, 100)).needed
    for count, expected in ((round(1.15 * total), verdict), (round(0.8 * total), "not shown")):
        assert triage().audit(*positives(round(missed * count / 100), count)).verdict == expected
    nobody = triage().audit(LOGITS, 0 * LABELS)
    assert (nobody.verdict, nobody.needed) == ("not shown", 72) and np.isnan(nobody.estimate)


def test_it_counts_the_unit_that_was_promised():
    logits, labels = positives(40, 120)
    patients = np.arange(120) % 40  # each has one missed case in three
    per_patient = triage(groups=np.arange(120))
    audit = per_patient.audit(logits, labels, groups=patients)
    assert (audit.unit, audit.estimate, audit.counted, audit.missed_cases) == ("patient", 0, 40, 40)
    alone, alike = (triage().audit(logits, labels, groups=groups) for groups in (None, patients))
    assert (
        alike.unit == "case"
        and alike.estimate == approx(2 / 3)
        and np.ptp(alike.interval) > 1.6 * np.ptp(alone.interval)
    )
    unnamed = per_patient.audit(*positives(0, 120))
    assert unnamed.verdict == "not shown" and np.isnan(unnamed.estimate) and "groups=" in str(unnamed)
    assert per_patient.audit(*positives(0, 120), groups=np.arange(120)).verdict == "met"


@pytest.mark.parametrize("design", ["misses are seldom labelled", "patients of unequal size"])
def test_the_interval_covers_with_weights_and_groups(design):
    rng, covered = np.random.default_rng(0), []
    for _ in range(1000):
        if design == "misses are seldom labelled":
            missed = rng.random(400) < 0.08
            weights = np.where(missed | (rng.random(400) < 0.1), 20.0, 1)
            kept = rng.random(400) < 1 / weights
            missed, weights, codes = missed[kept], weights[kept], np.arange(kept.sum())
        else:
            codes = np.repeat(np.arange(60), rng.geometric(0.2, 60))
            missed, weights = (rng.random(60) < 0.08)[codes], np.ones(len(codes))
        low, high = rate_among(np.ones_like(missed), missed, codes, weights).interval(0.95)
        covered.append(low <= 0.08 <= high)
    assert np.mean(covered) >= 0.95


@pytest.mark.slow
def test_sets_are_not_called_broken_for_the_luck_of_their_fit():
    test, verdicts = synthetic(0, rows=20_000, classes=2), []
    for seed in range(1, 41):
        sets = cj.conformal.fit(*synthetic(seed, classes=2), alpha=0.2)
        verdicts.append(sets.audit(*test).verdict)
    assert verdicts.count("broken") <= 2 and 8 <= verdicts.count("met") <= 30
    audit = sets.audit(test[0], 1 - test[1])
    assert audit.verdict == "broken" and audit.estimate == approx(
        float(cj.conformal.coverage(sets(test[0]), 1 - test[1]))
    )


def test_several_promises_share_the_confidence_and_the_worst_speaks():
    both = cj.referral.certify_triage(
        cj.from_binary_probs([0.1] * 60 + [0.7] * 60),
        [0] * 60 + [1] * 60,
        positive=1,
        min_sensitivity=0.9,
        min_specificity=0.9,
    )
    audit = both.audit(cj.from_binary_probs([0.7] * 120), [0] * 20 + [1] * 100)
    assert [part.verdict for part in audit.parts] == ["met", "broken"] and audit.name == "specificity"
    assert audit.parts[0].interval[0] == approx(0.0125 ** (1 / 100))


def test_an_uncertified_rule_is_never_met():
    with pytest.raises(ValueError, match="labels must lie"):
        triage().audit(LOGITS, LABELS + 1)
    assert triage(confidence=0.999).audit(*positives(0, 186)).verdict == "not shown"


@pytest.mark.slow
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("name", FITS)
def test_a_mask_leaves_rows_out_and_other_weights_are_refused(name, grouped):
    kept, groups = np.arange(120) % 5 > 1, np.arange(120) * 2 // 3 if grouped else None
    masked = FITS[name](np.where(kept[:, None], LOGITS, np.nan), LABELS, groups=groups, weights=kept)
    alone = FITS[name](LOGITS[kept], LABELS[kept], groups=groups[kept] if grouped else None)
    assert isinstance(masked, cj.Decision) and "Not certified" not in str(masked)
    jax.tree.map(partial(assert_allclose, rtol=1e-5), masked, alone)
    ids = np.arange(120)
    assert masked.audit(LOGITS, LABELS, groups=ids, weights=kept) == alone.audit(
        LOGITS[kept], LABELS[kept], groups=ids[kept]
    )
    with pytest.raises(ValueError, match="mask of 0 and 1"):
        FITS[name](LOGITS, LABELS, weights=1 + kept)
    if not grouped:
        assert "bad value" in str(jax.jit(FITS[name])(LOGITS, LABELS, weights=jnp.float32(1 + kept)))


def test_a_printed_threshold_is_on_the_safe_side():
    found = cj.referral.certify_triage(
        *(cj.from_binary_probs([0.3456789] * 120), [1] * 120), positive=1, min_sensitivity=0.9
    )
    assert "below a risk of 0.345678 " in str(found)
    for value in np.concatenate([np.geomspace(1e-30, 0.5, 50), 1 - np.geomspace(1e-12, 0.5, 50)]).tolist():
        low, high = (float(threshold(value, up=up)) for up in (False, True))
        assert low <= value <= high < 1 and high - low < 2e-5 * value


@pytest.mark.slow
def test_sets_for_patients_do_not_promise_a_share_of_cases():
    words = str(FITS["sets"](LOGITS, LABELS, groups=np.arange(120) // 2))
    assert "group at random that has a given class" in words and "of cases of each class" not in words
