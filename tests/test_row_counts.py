"""Decisions, references and the fits with tables share compilations, and padding changes none of their answers."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import calib_jax as cj
from support import allows, as_on_an_accelerator, compilations, in_tiers, synthetic

LOGITS, LABELS = synthetic(rows=128)
KEY, PAIRS, DOUBTS = jax.random.key(0), np.arange(128) // 2, np.float32(-LOGITS.max(axis=1))


def _calibrated(fit, logits, labels):
    return fit(logits, labels)(logits)


def _certified(logits, labels):
    found = cj.referral.certify(logits, labels, max_risk=0.6)
    return found.accepts(logits), found.risk_bound, found.coverage, found.units


def _certified_by_group(logits, labels):
    groups, doubts = PAIRS[: len(labels)], DOUBTS[: len(labels)]
    found = cj.referral.certify(logits, labels, max_risk=0.6, groups=groups, uncertainty=doubts)
    return found.accepts(logits, uncertainty=doubts), found.risk_bound, found.units


def _triaged(logits, labels):
    goals = {"min_sensitivity": 0.6, "min_specificity": 0.6}
    found = cj.referral.certify_triage(logits, labels, positive=1, groups=PAIRS[: len(labels)], **goals)
    return found.decide(logits), found.ruled_out, found.positives, found.negatives


def _random_sets(logits, labels):
    strata = {"strata": PAIRS[: len(labels)] % 2}
    sets = cj.conformal.fit(logits, labels, alpha=0.2, score="aps", key=KEY, groups=PAIRS[: len(labels)], **strata)
    return sets(logits, key=KEY, **strata), sets.thresholds, sets.units, sets.empty_share


def _reference(logits, labels):
    reference = cj.shift.fit_reference(logits, labels, groups=PAIRS[: len(labels)])
    return reference.classes.group_sizes, reference.classes.counts, reference.typical.spread, reference.typical.rows


WORK = {
    "isotonic": functools.partial(_calibrated, cj.calibrators.fit_isotonic),
    "shared isotonic": functools.partial(_calibrated, cj.calibrators.fit_multiclass_isotonic),
    "Venn-Abers": functools.partial(_calibrated, cj.calibrators.fit_venn_abers),
    "chain": functools.partial(_calibrated, cj.calibrators.fit_chain),
    "certificate": _certified,
    "certificate by group": _certified_by_group,
    "triage": _triaged,
    "sets": _random_sets,
    "reference": _reference,
}


def assert_same(found, expected):
    jax.tree.map(lambda a, b: assert_allclose(np.float32(a), np.float32(b), atol=2e-4, rtol=1e-4), found, expected)


@pytest.mark.slow
@allows("some pay for it")
@pytest.mark.parametrize("name", WORK)
def test_thirty_new_row_counts_compile_nothing(name):
    WORK[name](LOGITS, LABELS)
    with compilations() as compiled:
        for rows in range(98, 128):
            WORK[name](LOGITS[:rows], LABELS[:rows])
    assert compiled == []


@allows("some pay for it")
@pytest.mark.parametrize(
    "name", in_tiers(["certificate by group", "triage", "sets", "reference"], slow=["triage", "sets"])
)
def test_groups_and_draws_line_up_with_their_rows_as_under_jit_which_pads_nothing(name):
    assert_same(WORK[name](LOGITS[:99], LABELS[:99]), jax.jit(WORK[name])(LOGITS[:99], LABELS[:99]))


@pytest.mark.slow
def test_a_generator_whose_draws_depend_on_their_count_gets_no_extra_rows():
    def thresholds(logits):
        return cj.conformal.fit(logits, LABELS[:99], alpha=0.2, score="aps", key=key).thresholds

    with jax.threefry_partitionable(False):
        key = jax.random.PRNGKey(0)
        assert_array_equal(thresholds(LOGITS[:99]), jax.jit(thresholds)(LOGITS[:99]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["temperature", "beta", "isotonic"])
def test_an_accelerator_takes_loops_in_batches_and_reads_back_no_rows(name):
    work = functools.partial(_calibrated, getattr(cj.calibrators, f"fit_{name}"))
    arrays = jax.device_put((LOGITS, LABELS))
    with as_on_an_accelerator() as reads:
        found = work(*arrays)
    assert max(reads) < len(LABELS) or name == "isotonic"  # whose tables are checked on the host, once
    assert_same(found, work(*arrays))


@pytest.mark.slow
@allows("some pay for it")
def test_a_certificate_reads_back_only_the_first_rows_to_check_the_labels():
    logits, labels = synthetic(rows=2048)
    options = {"max_risk": 0.6, "groups": np.arange(2048) // 2, "uncertainty": -logits.max(axis=1)}
    arrays = jax.device_put((logits, labels))
    with as_on_an_accelerator() as reads:
        found = cj.referral.certify(*arrays, **options)
    assert max(reads) <= logits[:256].size
    expected = cj.referral.certify(*arrays, **options)
    assert_same((found.risk_bound, found.coverage), (expected.risk_bound, expected.coverage))
