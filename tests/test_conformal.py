import functools
import math
from fractions import Fraction

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import calib_jax as cj
from calib_jax import conformal
from support import in_tiers, probs, synthetic

LOGITS, LABELS = synthetic()
KEY, SCORES = jax.random.key(0), ("lac", "aps", "raps")
slow, release = pytest.mark.slow, pytest.mark.release


def scores(logits, score):
    """From the papers, for every class. Classes of equal probability count together."""
    p = probs(logits)
    ahead = p[:, None, :] >= p[:, :, None]
    total = np.where(p == 0, 1e9, 1 - (~ahead * p[:, None, :]).sum(axis=2))  # an impossible class comes last
    return {"lac": 1 - p, "aps": total, "raps": total + 0.01 * (ahead.sum(axis=2) - 1)}[score]


def quantile(values, alpha):
    return np.append(np.sort(values), np.inf)[math.ceil((len(values) + 1) * (1 - Fraction(str(alpha)))) - 1]


@pytest.mark.parametrize(
    ("score", "classes", "by_class"),
    [
        ("lac", 4, False),
        *(pytest.param(*x, marks=slow) for x in (("aps", 4, False), ("lac", 4, True), ("raps", 40, False))),
        *(pytest.param(*x, marks=release) for x in (("raps", 4, False), ("aps", 4, True), ("raps", 4, True))),
        *(pytest.param(score, 40, False, marks=release) for score in SCORES[:2]),
    ],
)
def test_sets_follow_the_definition_with_ties_and_zeros(score, classes, by_class):
    (logits, labels), (new, _) = synthetic(0, classes=classes), synthetic(1, classes=classes)
    for change in (lambda z: z, lambda z: np.where(z < np.median(z, axis=1, keepdims=True) - 2, -np.inf, z.round())):
        own = scores(change(logits), score)[np.arange(120), labels]
        limits = [quantile(own[labels == c] if by_class else own, 0.1) for c in range(classes)]
        sets = conformal.fit(change(logits), labels, alpha=0.1, score=score, by_class=by_class)
        for rows in (change(logits), change(new)):
            excess = scores(rows, score) - np.array([limits])  # within rounding of the limit, either is right
            assert sets(rows)[excess < 1e-12].all() and not sets(rows)[excess > 2e-6].any()


@slow
@pytest.mark.parametrize(("rows", "alpha"), [(9, 0.1), (19, 0.05), (99, 0.07), (100, 0.1), (49, 0.58)])
def test_the_rank_is_exact_where_it_is_a_whole_number(rows, alpha):
    sets = conformal.fit(LOGITS, LABELS, alpha=alpha, weights=np.arange(120) < rows)
    covered = np.asarray(sets(LOGITS))[np.arange(rows), LABELS[:rows]]
    assert covered.sum() == math.ceil((rows + 1) * (1 - Fraction(str(alpha))))


@slow
def test_too_few_rows_give_every_class_and_a_warning():
    with pytest.warns(cj.CalibrationWarning, match="takes 9 rows and there are 5"):
        assert conformal.fit(LOGITS[:5], LABELS[:5], alpha=0.1)([0, -np.inf, -np.inf, -np.inf]).all()
    with pytest.warns(cj.CalibrationWarning, match="every set holds class 3"):
        assert conformal.fit(LOGITS, LABELS % 3, alpha=0.1, by_class=True)(LOGITS)[:, 3].all()


def simulate(fit, copies=1, tied=False, key=None):
    """Mean coverage over 1,000 validation sets of 120 rows, overall and of the worst class."""
    logits, labels = (x.reshape(1000, 240, *x.shape[1:]) for x in synthetic(rows=240_000))
    logits = logits.round() if tied else logits

    def trial(logits, labels, index):
        keys = {} if key is None else {"key": jax.random.fold_in(key, index)}
        sets = fit(*(x[: 120 // copies].repeat(copies, axis=0) for x in (logits, labels)), **keys)
        return sets(logits[120:], **keys)

    members = jax.vmap(trial)(logits, labels, np.arange(1000))
    return conformal.coverage(members, labels[:, 120:]), conformal.coverage(
        members, labels[:, 120:], by_class=True
    ).min()


@pytest.mark.slow
@pytest.mark.parametrize("score", ["lac", *(pytest.param(x, marks=release) for x in SCORES[1:])])
def test_coverage_in_simulation(score):
    fit, noise = functools.partial(conformal.fit, alpha=0.1, score=score), 0.004
    assert 0.9 - noise < simulate(fit, key=KEY)[0] < 0.9 + 1 / 121 + noise
    assert simulate(fit, tied=True)[0] > 0.9 - noise
    assert simulate(functools.partial(fit, by_class=True), tied=True)[1] > 0.9 - noise


@release
def test_repeated_patients_need_their_groups():
    fit = functools.partial(conformal.fit, alpha=0.1)
    assert simulate(fit, copies=10)[0] < 0.87
    assert simulate(functools.partial(fit, groups=np.arange(120) // 10), copies=10)[0] > 0.896


@slow
@pytest.mark.parametrize("by_class", [False, True])
def test_a_patient_counts_once_however_many_rows_they_have(by_class):
    rows = np.append(np.arange(100), np.full(20, scores(LOGITS, "lac")[np.arange(100), LABELS[:100]].argmax()))
    grouped = conformal.fit(LOGITS[rows], LABELS[rows], alpha=0.1, groups=rows, by_class=by_class)
    assert_array_equal(grouped(LOGITS), conformal.fit(LOGITS[:100], LABELS[:100], alpha=0.1, by_class=by_class)(LOGITS))
    assert "per patient" in str(grouped)


@pytest.mark.parametrize("classes", [4, pytest.param(40, marks=release)])
@pytest.mark.slow
def test_randomised_sets_lie_within_those_without_a_key(classes):
    logits, labels = synthetic(classes=classes)
    sets = conformal.fit(logits, labels, alpha=0.2, score="aps", key=KEY)
    extra = sets(logits).astype(int) - sets(logits, key=KEY)
    assert extra.min() == 0 and extra.sum(axis=1).max() == 1


@slow
def test_the_top_class_is_kept_on_request():
    plain, kept = (conformal.fit(LOGITS, LABELS, alpha=0.5, keep_top_class=keep)(LOGITS) for keep in (False, True))
    assert not plain.any(axis=1).all()
    assert_array_equal(kept, plain | np.eye(4, dtype=bool)[LOGITS.argmax(axis=1)])


@slow
def test_measures_and_the_plot():
    members, weights = np.asarray(conformal.fit(LOGITS, LABELS, alpha=0.1)(LOGITS)), np.arange(120) % 3
    hits = members[np.arange(120), LABELS]
    assert_allclose(conformal.coverage(members, LABELS, weights=weights), np.average(hits, weights=weights), 1e-6)
    assert_allclose(
        conformal.coverage(members, LABELS, by_class=True), [hits[c == LABELS].mean() for c in range(4)], 1e-6
    )
    assert_allclose(conformal.set_size(members), members.sum(axis=1).mean(), 1e-6)
    held, missed = cj.plots.set_sizes(Figure().subplots(), members, LABELS).containers
    assert_allclose([held.datavalues.sum(), missed.datavalues.sum()], [hits.mean(), 1 - hits.mean()])
    with pytest.raises(TypeError, match="booleans"):
        conformal.coverage(LOGITS, LABELS)


@release
@pytest.mark.parametrize(
    "decision",
    [
        functools.partial(conformal.fit, alpha=0.1),
        functools.partial(cj.referral.certify_triage, positive=[0, 1], min_sensitivity=0.8),
    ],
    ids=["sets", "triage"],
)
def test_it_can_be_a_saved_pipelines_decision(decision, tmp_path):
    logits, labels = synthetic(rows=240)
    options = {"fit": cj.calibrators.fit_temperature, "groups": np.arange(240) // 2}
    cj.save(tmp_path / "a.npz", pipeline := cj.fit_pipeline(None, logits, labels, decision=decision, **options))
    loaded = cj.load(tmp_path / "a.npz")
    assert str(loaded) == str(pipeline) and "per patient" in str(loaded)
    assert_array_equal(*(x.decision.decide(x(None, logits)) for x in (loaded, pipeline)))


@pytest.mark.parametrize("score", in_tiers(SCORES, quick=["lac"], slow=["aps"]))
def test_an_impossible_option_is_left_out_unless_labels_fell_on_such(score):
    logits, labels = cj.from_probs([[0.6, 0.3, 0.1, 0]] * 120), np.arange(120) % 3
    assert conformal.fit(logits, labels, alpha=0.1, score=score)(logits)[0].tolist() == [True, True, True, False]
    with pytest.warns(cj.CalibrationWarning, match="100% of these sets hold every class"):
        assert conformal.fit(logits, np.arange(120) % 4, alpha=0.1, score=score)(logits).all()


@slow
@pytest.mark.parametrize(("score", "by_class"), [("lac", False), ("aps", False), ("lac", True)])
def test_empty_and_full_sets_are_counted(score, by_class):
    for logits in (LOGITS, LOGITS / 8):
        sets = conformal.fit(logits, LABELS, alpha=0.1, score=score, by_class=by_class)
        sizes = np.asarray(sets(logits)).sum(axis=1)
        assert_allclose([sets.empty_share, sets.full_share], [np.mean(sizes == 0), np.mean(sizes == 4)], 1e-6)
        assert ("keep_top_class=True" in str(sets)) == (sizes == 0).any()


SITES = np.array(["north", "south", "south"] * 40)


@slow
@pytest.mark.parametrize("options", [{}, pytest.param({"score": "aps", "by_class": True}, marks=release)])
def test_each_stratum_gets_the_sets_of_its_own_rows(options, tmp_path):
    cj.save(tmp_path / "sets.npz", conformal.fit(LOGITS, LABELS, alpha=0.25, strata=SITES, **options))
    sets, (new, labels) = cj.load(tmp_path / "sets.npz"), synthetic(1)
    members, parts = np.asarray(sets(new, strata=SITES)), sets.audit(new, labels, strata=SITES).parts
    for site in ("north", "south"):
        here = site == SITES
        assert_array_equal(members[here], conformal.fit(LOGITS, LABELS, alpha=0.25, weights=here, **options)(new)[here])
        assert sum(part.missed for part in parts if site in part.name) == (~members[here, labels[here]]).sum()


@slow
def test_a_new_or_small_stratum_gets_every_class_and_strata_are_never_ignored():
    strata = np.where(np.arange(120) < 2, 7, 3)
    with pytest.warns(cj.CalibrationWarning, match="in stratum 7 every set holds every class"):
        sets = conformal.fit(LOGITS, LABELS, alpha=0.25, strata=strata)
    with pytest.warns(cj.CalibrationWarning, match="no case of stratum 5"):
        members = np.asarray(sets(LOGITS, strata=[7.0, 5.0] + [3.0] * 118))
    assert members[:2].all() and members[2:].mean() < 0.5
    assert_array_equal(jax.jit(lambda ids: sets(LOGITS, strata=ids))(np.array([7, 5] + [3] * 118)), members)
    for forgetful in (lambda: sets(LOGITS), lambda: sets.audit(LOGITS, LABELS)):
        with pytest.raises(ValueError, match="need each row's"):
            forgetful()
    with pytest.raises(ValueError, match="fitted without strata"):
        conformal.fit(LOGITS, LABELS, alpha=0.1).audit(LOGITS, LABELS, strata=strata)


@release
def test_coverage_within_a_small_hard_stratum_in_simulation():
    logits, labels = (x.reshape(1000, 240, *x.shape[1:]) for x in synthetic(rows=240_000))
    hard = np.arange(240) % 4 == 0
    labels = np.where(hard, np.roll(labels, 1, axis=0), labels)

    def held(logits, labels, strata):
        sets = conformal.fit(logits[:120], labels[:120], alpha=0.1, strata=strata[:120], num_strata=2)
        return sets(logits[120:], strata=strata[120:])[np.arange(120), labels[120:]]

    run = jax.jit(jax.vmap(held, (0, 0, None)))
    within, pooled = (np.asarray(run(logits, labels, strata)) for strata in (1 * hard, 0 * hard))
    assert pooled[:, hard[120:]].mean() < 0.8
    assert_allclose([within[:, rows].mean() for rows in (hard[120:], ~hard[120:])], [28 / 31, 82 / 91], atol=0.008)


@pytest.mark.parametrize("score", SCORES[:2])
@slow
@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo(np.float32).min])
def test_a_large_negative_number_masks_an_option_as_minus_infinity_does(score, mask):
    labels, is_masked = np.arange(120) % 3, np.arange(4)[None] == 3
    masked, impossible = (np.float32(np.where(is_masked, x, LOGITS)) for x in (mask, -np.inf))
    found, expected = (conformal.fit(z, labels, alpha=0.1, score=score)(z) for z in (masked, impossible))
    assert_array_equal(found, expected)
    assert not found[:, 3].any()
