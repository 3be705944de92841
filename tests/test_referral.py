import functools
import warnings

import jax
import numpy as np
import pytest
from pytest import approx
from scipy.stats import beta

import calib_jax as cj
from calib_jax._core.solvers.binomial import boundaries, upper_bound
from calib_jax.referral import certify
from support import ROOT, synthetic

TRIALS = 1000


@pytest.mark.parametrize(("errors", "rows"), [(0, 59), (1, 10), (3, 200), (40, 1000), (450, 1000), (49_000, 10**6)])
def test_bound_is_clopper_pearson(errors, rows):
    ours = upper_bound(np.float32(errors), np.float32(rows), np.log(0.01), False, rows)
    assert ours == approx(beta.ppf(0.99, errors + 1, rows - errors), rel=1e-4)


# The error rate at a rank u in [0, 1] of confidence, and the risk of accepting everything above u.
WORLDS = {
    "calibrated": (lambda u: 0.3 * (1 - u), lambda u: 0.15 * (1 - u)),
    "just too risky everywhere": (lambda u: 0.101 + 0 * u, lambda u: 0.101 + 0 * u),
    "safe everywhere": (lambda u: 0.07 + 0 * u, lambda u: 0.07 + 0 * u),
    "safe and too risky by turns": (
        lambda u: 0.101 + 0.1 * np.sin(8 * np.pi * u),
        lambda u: 0.101 + 0.1 * (np.cos(8 * np.pi * u) - 1) / (8 * np.pi * (1 + 1e-6 - u)),
    ),
    "worst when most confident": (lambda u: 0.02 + 0.15 * u, lambda u: 0.095 + 0.075 * u),
}


def simulate(world, patients=1200, rows_each=1, grouped=False, levels=None, repeated=0):
    """The share of validation sets whose certificate is wrong, and the mean coverage."""
    error_rate, risk_above = WORLDS[world]
    rng = np.random.default_rng(0)
    rank = rng.random((TRIALS, patients)).repeat(rows_each, axis=1)
    wrong = rng.random((TRIALS, patients)).repeat(rows_each, axis=1) < error_rate(rank)
    groups = np.arange(patients).repeat(rows_each) % (patients - repeated) if grouped else None
    logits = cj.from_binary_logits(6 * (rank if levels is None else np.ceil(rank * levels) / levels))
    found = jax.vmap(functools.partial(certify, max_risk=0.1, groups=groups))(logits, ~wrong)
    cut = np.clip(found.log_odds / 6, 0, 1)
    true_risk = risk_above(cut if levels is None else np.floor(cut * levels) / levels)
    return np.mean(found.certified & (true_risk > 0.1)), float(found.coverage.mean())


@pytest.mark.slow
@pytest.mark.parametrize("levels", [None, 20], ids=["distinct", "tied"])
@pytest.mark.parametrize("world", WORLDS)
def test_guarantee_holds_in_simulation(world, levels):
    failures, coverage = simulate(world, levels=levels)
    assert failures <= 0.05
    if levels is None:  # the best possible is 2/3, and 1
        assert coverage >= {"calibrated": 0.45, "safe everywhere": 0.9}.get(world, 0)


@pytest.mark.slow
def test_guarantee_needs_groups_when_rows_repeat():
    assert simulate("just too risky everywhere", 100, 12, grouped=False)[0] > 0.2
    assert simulate("just too risky everywhere", 100, 12, grouped=True)[0] <= 0.05
    failures, coverage = simulate("calibrated", 600, 2, grouped=True)
    assert failures <= 0.05 and coverage > 0.25
    assert simulate("just too risky everywhere", 600, 2, grouped=True, levels=20)[0] <= 0.05


@pytest.mark.release
def test_a_repeated_patient_costs_little():
    assert simulate("calibrated", grouped=True, repeated=1)[1] > simulate("calibrated")[1] - 0.03


@pytest.mark.parametrize(("rate", "rows"), [(0.05, 59), (0.1, 300), (0.5, 1000)])
def test_a_run_at_the_limit_crosses_the_boundary_as_rarely_as_promised(rate, rows):
    table = boundaries(rate, 0.05, rows)
    chances = np.eye(1, rows + 1)[0]
    for length in range(1, rows + 1):
        chances = (1 - rate) * chances + rate * np.roll(chances, 1)
        chances[: 1 + table.errors[table.trials[-1] <= length].max(initial=-1)] = 0
    assert 0.035 < 1 - chances.sum() <= 0.05


@pytest.mark.release
@pytest.mark.filterwarnings("ignore:The limit on errors is for all classes")
def test_images_with_a_few_wrong_pixels_each_are_certified():
    labels = np.tile(np.arange(120) < 2, (200, 1))
    images = np.indices(labels.shape)[0]
    assert certify(np.broadcast_to(np.float32([3, 0]), (200, 120, 2)), labels, max_risk=0.1, groups=images).certified


def test_a_sacrificed_class_is_counted_and_named():
    logits, labels = np.float32([[3, 0]] * 1200), np.arange(1200) < 30
    with pytest.warns(cj.CalibrationWarning, match="30 of 30 accepted cases of class 1.*certify_triage"):
        found = certify(logits, labels, max_risk=0.1)
    assert (found.class_accepted.tolist(), found.class_errors.tolist()) == ([1170, 30], [0, 30])
    assert "per case" in str(found) and "class 1 (30 of 30)" in str(found)
    with warnings.catch_warnings(action="error"):
        certify(np.float32([[3, 0], [0, 3]] * 600), (np.arange(1200) % 2 == 1) ^ labels, max_risk=0.1)


@pytest.mark.parametrize("scale", [1e-9, 1.0])
@pytest.mark.filterwarnings("ignore:The limit on errors is for all classes")
@pytest.mark.slow
def test_a_score_of_ones_own_replaces_confidence(scale):
    logits, labels = np.float32([[3, 0]] * 1200), np.arange(1200) >= 900
    doubt = np.float32(scale * np.arange(1200))
    found = certify(logits, labels, max_risk=0.1, uncertainty=doubt)
    accepted = np.asarray(found.accepts(logits, uncertainty=doubt))
    assert 0.75 < found.coverage == approx(accepted.mean()) and labels[accepted].mean() < 0.1
    assert (accepted == (doubt < found.threshold)).all() and "uncertainty below" in str(found)
    with pytest.raises(ValueError, match="with uncertainty="):
        found.accepts(logits)
    with pytest.raises(ValueError, match="row 900 is NaN"):
        certify(logits, labels, max_risk=0.1, uncertainty=np.where(labels, np.nan, doubt))


def test_a_stored_certificate_of_the_first_release_decides_as_it_did():
    model = cj.load(ROOT / "tests" / "samples" / "fitted_v1" / "model.npz")
    log_probs = model(synthetic()[0])
    assert (model.certificate.accepts(log_probs) == (np.exp(log_probs).max(axis=1) > model.certificate.threshold)).all()
    assert "Certified" in str(model.certificate) and model.triage is None and model.sets is None


@pytest.mark.release
def test_threshold_coverage_and_accepts_agree_on_real_logits(real):
    logits, labels = real("cifar10_resnet20")
    found = certify(logits, labels, max_risk=0.03)
    kept = cj.metrics.retention(logits, labels, found.threshold)
    assert found.certified and 1 - kept.accuracy < found.risk_bound <= 0.03
    assert kept.count / len(labels) == approx(found.coverage) == found.accepts(logits).mean()
    assert certify(logits[::-1], labels[::-1], max_risk=0.03).threshold == found.threshold
    assert "shifted site" in str(found)


@pytest.mark.slow
def test_tied_rows_are_accepted_or_referred_together():
    logits = cj.from_binary_probs([0.99] * 300 + [0.7] * 300)
    found = certify(logits, [1] * 500 + [0] * 100, max_risk=0.05)
    assert found.coverage == approx(0.5) and 0.7 < found.threshold < 0.99


@pytest.mark.release
@pytest.mark.filterwarnings("ignore:The limit on errors is for all classes")
def test_says_how_much_data_it_would_take():
    logits, labels = np.float32([[3, 0]] * 200), np.arange(200) < 6
    found = certify(logits, labels, max_risk=0.05)
    assert not found.certified and not found.accepts(logits).any() and found.coverage == 0
    times = int(np.ceil(found.needed_units / 200)) + 2
    assert certify(np.tile(logits, (times, 1)), np.tile(labels, times), max_risk=0.05).certified
    assert "unlikely to help" in str(certify(logits, np.arange(200) < 60, max_risk=0.05))


@pytest.mark.release
def test_groups_are_the_unit_eagerly_and_under_jit():
    logits, labels, patients = np.float32([[3, 0]] * 200), np.zeros(200, int), np.arange(200) // 5 * 7
    named = certify(logits, labels, max_risk=0.05, groups=[f"p{i}" for i in patients])
    traced = jax.jit(lambda groups: certify(logits, labels, max_risk=0.05, groups=groups))(patients)
    assert named.units == traced.units == 40 and not named.certified and "40 groups" in str(named)


@pytest.mark.slow
def test_bad_input_certifies_nothing():
    logits, labels = np.float32([[3, 0]] * 199 + [[np.nan, 0]]), np.zeros(200, int)
    found = jax.jit(functools.partial(certify, max_risk=0.05))(logits, labels)
    assert not found.certified and np.isnan(found.threshold)
    with pytest.raises(ValueError, match="max_risk"):
        certify(logits, labels, max_risk=5)


@pytest.mark.parametrize("spread", [lambda x: 1 + 1e-12 * x, lambda x: 1e-60 * x, lambda x: 1e60 * x])
def test_a_float64_score_is_ranked_with_all_its_digits(spread, tmp_path):
    rng, logits = np.random.default_rng(0), np.float32([[3, 0], [0, 3]] * 600)
    ranks = rng.permutation(1200)
    labels = (np.arange(1200) % 2) ^ (ranks >= 1000)
    expected = certify(logits, labels, max_risk=0.1, uncertainty=np.float32(ranks))
    cj.save(tmp_path / "a.npz", certify(logits, labels, max_risk=0.1, uncertainty=spread(ranks)))
    found = cj.load(tmp_path / "a.npz")
    accepted = found.accepts(logits, uncertainty=spread(ranks))
    assert accepted.mean() > 0.85 and (accepted == expected.accepts(logits, uncertainty=np.float32(ranks))).all()
    assert (accepted == (spread(ranks) < found.exact_threshold)).all() and repr(found.exact_threshold) in str(found)
    assert not (found.accepts(logits, uncertainty=np.float32(spread(ranks).clip(max=1e38))) & ~accepted).any()
