"""The shared fit against a dense solution in SciPy, and the sets against their definition and in simulation."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import block_diag
from scipy.optimize import minimize
from scipy.special import expit, logit, softmax

import calib_jax as cj
from calib_jax import multilabel

slow = pytest.mark.slow


def findings(seed=0, rows=120, count=4):
    """The true log-odds, and labels."""
    rng = np.random.default_rng(seed)
    truth = np.float32(1.5 * rng.normal(size=(rows, count)) - np.linspace(0.5, 2.5, count))
    return truth, (rng.random(truth.shape) < expit(truth)).astype(np.int32)


TRUTH, LABELS = findings()
ODDS = 1.6 * TRUTH + np.float32([0, 1, 1.5, 2.5])
KNOWN = np.random.default_rng(1).random(LABELS.shape) < 0.8


def nll(odds, labels):
    return np.logaddexp(0, (1 - 2 * labels) * np.asarray(odds, float))


def reference_risks(z, labels, weights):
    """With the shared pair integrated out, the findings' pairs are one Gaussian vector."""
    count, members, evidences = z.shape[1], [z], [-(weights * nll(z, labels)).sum()]
    for spread in ([0.03, 0.05], [0.1, 0.3], [0.1, 1], [0.3, 2]):
        prior = np.kron(np.ones((count, count)), np.diag([0.25, 4])) + np.diag(np.tile(spread, count) ** 2.0)

        def lines(x):
            return (1 + x[::2]) * z + x[1::2]

        def loss(x, prior=prior):
            return (weights * nll(lines(x), labels)).sum() + x @ np.linalg.solve(prior, x) / 2

        best = minimize(loss, np.zeros(2 * count), tol=1e-10)
        variances, features = weights * expit(lines(best.x)) * expit(-lines(best.x)), np.stack([z, 1 + 0 * z])
        fisher = block_diag(*np.einsum("nl,inl,jnl->lij", variances, features, features))
        members.append(lines(best.x))
        evidences.append(-best.fun - np.linalg.slogdet(np.eye(2 * count) + prior @ fisher)[1] / 2)
    return np.tensordot(softmax(evidences), expit(members), 1)


def test_the_fit_is_the_average_by_laplaces_evidence_and_reads_no_missing_label(tmp_path):
    fitted = multilabel.fit(np.where(KNOWN, ODDS, np.nan), np.where(KNOWN, LABELS, np.nan), weights=KNOWN)
    assert_allclose(expit(fitted(ODDS)), reference_risks(ODDS.astype(float), LABELS, KNOWN), atol=2e-4)
    cj.save(tmp_path / "fit.npz", fitted)
    assert_array_equal(cj.load(tmp_path / "fit.npz")(ODDS), fitted(ODDS))


def test_a_finding_without_positives_gets_a_low_risk_and_a_warning():
    labels = LABELS * [1, 1, 1, 0]
    with pytest.warns(cj.CalibrationWarning, match="no positive case of finding 3"):
        odds = np.asarray(multilabel.fit(TRUTH, labels, weights=KNOWN)(TRUTH))[:, 3]
    assert 1e-3 < expit(odds).mean() < expit(TRUTH[:, 3]).mean()
    assert_array_equal(odds.argsort(), TRUTH[:, 3].argsort())


@pytest.mark.parametrize("scale", [1, 30, 1000])
def test_large_and_infinite_log_odds(scale):
    odds = scale * TRUTH
    odds[:2, 0] = np.where(LABELS[:2, 0], np.inf, -np.inf)
    calibrated = multilabel.fit(odds, LABELS, weights=KNOWN)(odds)
    assert np.isfinite(calibrated).all() and nll(calibrated, LABELS).mean() < 1.1 * nll(TRUTH, LABELS).mean()


@pytest.mark.parametrize("function", [multilabel.fit, functools.partial(multilabel.fit_sets, max_missed=0.1)])
def test_mistakes_are_named(function):
    seventh = np.arange(480).reshape(120, 4) == 30
    for mistake, message in [
        ({"logits": np.where(seventh, np.nan, ODDS)}, "row 7, column 2 is nan"),
        ({"labels": np.where(seventh, -1, LABELS)}, "row 7, column 2 is -1.*weight 0"),
        ({"labels": LABELS[:, 0]}, r"labels must have shape \[120, 4\]"),
        ({"logits": ODDS[:, 0]}, r"\[N, L\]"),
        ({"weights": np.ones(4)}, "weights must have shape"),
        ({"weights": np.zeros(120)}, "all are 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            function(**{"logits": ODDS, "labels": LABELS} | mistake)
    with pytest.raises(ValueError, match=r"look like probabilities.*special\.logit"):
        function(expit(ODDS), LABELS, weights=KNOWN)
    fitted = function(logit(expit(ODDS)), LABELS, weights=KNOWN)
    with pytest.raises(ValueError, match="look like probabilities"):
        fitted(expit(ODDS))


def missed_shares(flagged, labels):
    ill = labels.any(axis=1)
    return (labels * ~np.asarray(flagged))[ill].sum(axis=1) / labels[ill].sum(axis=1)


@pytest.mark.parametrize("odds", [ODDS, ODDS.round(), ODDS + 20, np.where(ODDS > -1, np.inf, ODDS)], ids=range(4))
def test_the_threshold_is_the_highest_that_conformal_risk_control_allows(odds):
    for labels, weights in ((LABELS, np.ones_like(KNOWN)), (LABELS * KNOWN, KNOWN)):
        losses = {cut: missed_shares(odds >= cut, labels) for cut in np.unique(odds)}
        best = max(cut for cut, loss in losses.items() if (loss.sum() + 1) / (len(loss) + 1) <= 0.15 + 1e-9)
        assert_array_equal(multilabel.fit_sets(odds, LABELS, max_missed=0.15, weights=weights)(odds), odds >= best)


def test_masks_too_few_cases_and_soft_labels():
    sets = multilabel.fit_sets(ODDS.reshape(120, 2, 2), LABELS.reshape(120, 2, 2), max_missed=0.15)
    assert sets.threshold == multilabel.fit_sets(ODDS, LABELS, max_missed=0.15).threshold
    assert sets.units == LABELS.any(axis=1).sum() and "at most 15%" in str(sets)
    with pytest.warns(cj.CalibrationWarning, match="takes 6 cases with a true finding"):
        few = multilabel.fit_sets(ODDS, LABELS, max_missed=0.15, weights=np.arange(120) < 5)
    assert few(np.full((120, 4), -np.inf, np.float32)).all()
    with pytest.raises(ValueError, match="needs hard labels"):
        multilabel.fit_sets(ODDS, LABELS / 2, max_missed=0.15)


def test_sets_promise_nothing_from_labels_that_are_the_predictions():
    with pytest.raises(ValueError, match=r"Finding 2: .*own predictions"):
        multilabel.fit_sets(ODDS, np.where(np.arange(4) == 2, ODDS > 0.3, LABELS), max_missed=0.15)
    with pytest.raises(ValueError, match="own predictions"):
        multilabel.fit_sets(ODDS.reshape(120, 2, 2), ODDS.reshape(120, 2, 2) > 0, max_missed=0.15)


def test_a_promise_per_patient_gets_no_verdict_without_patients():
    sets = dataclasses.replace(multilabel.fit_sets(TRUTH, LABELS, max_missed=0.15), grouped=True)
    assert sets.audit(TRUTH - 4, LABELS).verdict == "not shown"
    assert sets.audit(TRUTH - 4, LABELS, groups=np.arange(120)).verdict == "broken"


def test_the_audit_counts_shares_and_finds_a_shift():
    sets, (truth, labels) = multilabel.fit_sets(TRUTH, LABELS, max_missed=0.15), findings(1, rows=1000)
    for shift, verdict in ((1.5, "met"), (-2, "broken")):
        audit = sets.audit(truth + shift, labels)
        assert audit.verdict == verdict and audit.counted == labels.any(axis=1).sum()
        assert_allclose(audit.estimate, missed_shares(truth + shift >= float(sets.threshold), labels).mean())
    with pytest.raises(TypeError, match="their own audit"):
        cj.Monitor.start(sets).update(TRUTH, LABELS[:, 0])


@slow
def test_a_patient_counts_once():
    rows = np.append(np.arange(100), np.full(20, np.where(LABELS, ODDS, np.inf)[:100].min(axis=1).argmin()))
    grouped = multilabel.fit_sets(ODDS[rows], LABELS[rows], max_missed=0.15, groups=rows)
    alone = multilabel.fit_sets(ODDS[:100], LABELS[:100], max_missed=0.15)
    assert grouped.threshold == alone.threshold and "patient" in str(grouped)
    assert_allclose(
        grouped.audit(ODDS[rows], LABELS[rows], groups=rows).interval, alone.audit(ODDS[:100], LABELS[:100]).interval
    )


@slow
def test_the_missed_share_in_simulation():
    truth, labels = (x.reshape(2000, 120, 4) for x in findings(rows=240_000))
    flagged = jax.vmap(lambda z, y: multilabel.fit_sets(z[:60], y[:60], max_missed=0.1)(z[60:]))(truth, labels)
    missed = missed_shares(flagged.reshape(-1, 4), labels[:, 60:].reshape(-1, 4)).mean()
    assert 0.1 - 2 / 40 < missed < 0.1  # about 40 of the 60 cases have a finding


@slow
def test_a_calibrated_model_is_left_nearly_alone():
    new, labels = findings(99, rows=4000, count=14)
    losses = [nll(multilabel.fit(*findings(seed, 100, 14))(new), labels).mean() for seed in range(10)]
    assert np.mean(losses) < 1.003 * nll(new, labels).mean()


@slow
@pytest.mark.filterwarnings("ignore:There is no positive case")
def test_a_hundred_chest_x_rays_undo_class_weights(shared):
    with np.load(shared / "multilabel" / "chest14.npz") as file:
        labels = file["labels"].astype(int)
        odds = np.float32(file["logits"] - logit(labels.mean(axis=0)))
    draws = np.random.default_rng(0).permutation(len(odds))[:2000].reshape(20, 100)
    losses = [nll(multilabel.fit(odds[rows], labels[rows])(odds), labels).mean() for rows in draws]
    assert np.mean(losses) < 1.025 * 0.1500  # Platt scaling for each finding, from 400 cases
