"""Calibrators and metrics inside a user's training loop: gradients, padding, masks, and what her functions return."""

import functools

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax
from sklearn.metrics import roc_auc_score

import calib_jax as cj
from calib_jax.base import within_limits
from support import FITS, QUICK_FITS, import_nnx, in_tiers, members, probs, synthetic

LOGITS, LABELS = synthetic()
MEMBERS, _ = members()
USED = np.arange(120) != 7


@pytest.mark.parametrize("name", in_tiers(FITS, quick=["temperature"], slow=[*QUICK_FITS, "ensemble_temperature"]))
def test_optax_updates_a_fitted_calibrator(name, tmp_path):
    fitted, optimiser = FITS[name](LOGITS, LABELS), optax.adam(0.01)
    logits = np.where(USED[:, None], 3 * LOGITS, -np.inf)  # a sharper model, and a padded row
    step = jax.jit(jax.value_and_grad(lambda calibrator: cj.metrics.nll(calibrator(logits), LABELS, weights=USED)))
    flat, rebuild = jax.flatten_util.ravel_pytree(fitted)
    state, tuned = optimiser.init(flat), fitted
    for _ in range(5):
        gradient = jax.flatten_util.ravel_pytree(step(tuned)[1])[0]
        assert np.isfinite(gradient).all()
        updates, state = optimiser.update(gradient, state)
        tuned = rebuild(flat := optax.apply_updates(flat, updates))
    assert name == "identity" or step(tuned)[0] < step(fitted)[0]
    assert tuned.status == cj.Status.CONVERGED
    assert_allclose(np.exp(tuned(LOGITS)).sum(axis=1), 1, atol=1e-5)
    cj.save(tmp_path / "a.npz", within_limits(tuned))
    assert_allclose(cj.load(tmp_path / "a.npz")(LOGITS), tuned(LOGITS), atol=1e-5)


def test_a_temperature_by_hand_has_the_gradient_of_its_formula():
    assert_allclose(cj.calibrators.TemperatureScaling(1.5)(LOGITS), log_softmax(LOGITS / 1.5, axis=1), atol=1e-5)
    found = jax.jit(jax.grad(lambda scaling: cj.metrics.nll(scaling(LOGITS), LABELS)))(
        cj.calibrators.TemperatureScaling(2)
    )
    expected = (LOGITS[np.arange(120), LABELS] - (probs(LOGITS / 2) * LOGITS).sum(axis=1)).mean() / 4
    assert found.temperature == pytest.approx(expected, rel=1e-3)
    with pytest.raises(ValueError, match="impossible values"):
        cj.calibrators.TemperatureScaling(-1.0)(LOGITS)


def test_weight_decay_keeps_a_status_and_spoils_positions():
    decayed = functools.partial(jax.tree.map, lambda x: np.float32(0.99) * np.asarray(x))
    assert decayed(cj.calibrators.TemperatureScaling(2.0, status=cj.Status.AT_BOUND)).status == cj.Status.AT_BOUND
    with pytest.raises(ValueError, match="impossible values"):
        decayed(FITS["isotonic"](LOGITS, LABELS))(LOGITS)


@pytest.mark.parametrize(
    ("convert", "scores"),
    [
        (cj.calibrators.TemperatureScaling(1.5), LOGITS),
        (cj.ensembles.mean_pool, MEMBERS),
        pytest.param(cj.ensembles.logit_pool, MEMBERS, marks=pytest.mark.slow),
        pytest.param(cj.ensembles.median_pool, MEMBERS, marks=pytest.mark.slow),
        pytest.param(cj.from_probs, np.float32(probs(LOGITS)), marks=pytest.mark.slow),
        pytest.param(lambda x: cj.from_binary_logits(x[:, 0]), LOGITS, marks=pytest.mark.slow),
    ],
)
def test_a_padded_row_has_no_part_in_a_gradient_unless_a_loss_uses_it(convert, scores):
    @jax.jit
    def gradients(x):
        ours = jax.grad(lambda x: cj.metrics.nll(convert(x), LABELS % 2, weights=USED))(x)
        return ours, jax.grad(lambda x: convert(x)[:, 0].mean())(x)

    expected, _ = gradients(scores)
    assert_allclose(gradients(np.where(USED[:, None], scores, -np.inf))[0], expected, atol=1e-7)
    without, using = gradients(np.where(USED[:, None], scores, np.nan))
    assert_allclose(without, expected, atol=1e-7)
    assert not np.isfinite(using).all()


def test_the_documented_way_to_skip_a_batch_without_weight():
    @jax.jit
    @jax.grad
    def gradient(logits, mask):
        return jax.lax.cond(mask.any(), lambda: cj.metrics.nll(logits, LABELS, weights=mask), lambda: 0.0)

    assert_array_equal(gradient(LOGITS, np.zeros(120, bool)), 0)
    assert_allclose(gradient(LOGITS, USED)[0], (probs(LOGITS)[0] - np.eye(4)[LABELS[0]]) / 119, atol=1e-7)


@pytest.mark.parametrize("argument", ["logits", "labels", "weights"])
def test_a_masked_array_is_refused_with_advice(argument):
    arguments = {"logits": LOGITS, "labels": LABELS, "weights": np.ones(120)}
    masked = np.ma.array(arguments[argument], copy=True)
    assert cj.metrics.accuracy(**arguments | {argument: masked}) == cj.metrics.accuracy(**arguments)
    masked[7] = np.ma.masked
    with pytest.raises(ValueError, match=f"{argument} is a masked array.*weight of 0"):
        cj.metrics.accuracy(**arguments | {argument: masked})


@pytest.mark.parametrize("name", in_tiers(FITS, quick=QUICK_FITS))
def test_a_large_negative_mask_is_taken_as_minus_infinity(name):
    masked = (np.random.default_rng(0).random(LOGITS.shape) < 0.35) & (np.arange(4) != LABELS[:, None])

    def calibrated(mask):
        logits = np.where(masked, LOGITS + np.float32(mask), LOGITS)
        return np.exp(FITS[name](logits, LABELS)(logits))

    for mask in (-1e3, -1e4, -1e9, np.finfo(np.float32).min):
        assert_allclose(calibrated(mask), calibrated(-np.inf), atol=1e-3, err_msg=str(mask))


def test_probabilities_are_refused_as_logits_and_the_advice_works():
    p = np.float32(probs(LOGITS))
    with pytest.raises(ValueError, match=r"from_probs.*subtract 1"):
        cj.metrics.ece(p, LABELS)
    with pytest.raises(ValueError, match="from_probs"):
        cj.calibrators.TemperatureScaling(1.5)(p[:1])
    with pytest.raises(ValueError, match="from_binary_probs"):
        cj.from_binary_logits(p[:30, 0])
    assert cj.metrics.ece(cj.from_probs(p), LABELS) == pytest.approx(float(cj.metrics.ece(LOGITS, LABELS)), abs=1e-6)
    assert cj.metrics.accuracy(p - 1, LABELS) == cj.metrics.accuracy(LOGITS, LABELS)
    assert np.isfinite(cj.calibrators.TemperatureScaling(1.5)(p[:1] + 0.002)).all()  # one row, near 1 by chance


@pytest.mark.parametrize("formula", [lambda z: z / 2, lambda z: jax.nn.softmax(z / 2)], ids=["logits", "probabilities"])
def test_what_her_calibrator_returns_is_normalised(formula):
    class Halving(cj.Calibrator):
        def apply(self, logits):
            return formula(logits)

    assert_allclose(Halving()(LOGITS), log_softmax(LOGITS / 2, axis=1), atol=1e-5)
    assert_allclose(Halving()(np.float32([2, 0])), log_softmax([1, 0]), atol=1e-6)  # whose half sums to 1


@pytest.mark.parametrize(
    "order",
    in_tiers(["fit_calibrate_then_pool", "fit_joint", "fit_pool_then_calibrate"], slow=["fit_calibrate_then_pool"]),
)
def test_what_her_pool_returns_is_normalised(order):
    fit = functools.partial(getattr(cj.ensembles, order), MEMBERS, LABELS)
    assert_allclose(
        probs(fit(pool=lambda z: jax.nn.softmax(z).mean(axis=0))(MEMBERS)), probs(fit()(MEMBERS)), atol=1e-3
    )
    if order == "fit_calibrate_then_pool":
        assert_allclose(np.exp(fit(pool=lambda z: z.mean(axis=0) + 3)(MEMBERS)).sum(axis=1), 1, atol=1e-5)
    with pytest.raises(ValueError, match=r"must return shape \(120, 4\)"):
        fit(pool=lambda z: z.mean(axis=1))


def test_totals_run_in_a_multi_metric():
    nnx = import_nnx()
    totals = cj.metrics.Totals.empty(4, positive_class=2)
    metrics = nnx.MultiMetric(loss=nnx.metrics.Average("loss"), calibration=totals.as_nnx_metric())
    step = nnx.jit(lambda metrics, **batch: metrics.update(loss=jnp.float32(1), **batch))
    for _ in range(2):
        metrics.reset()
        for half in (0, 1):
            step(metrics, logits=LOGITS, labels=LABELS, weights=np.arange(120) % 2 == half)
    found = metrics.compute()["calibration"]
    assert metrics.calibration.totals.count() == 120
    assert found["accuracy"] == pytest.approx((LOGITS.argmax(axis=1) == LABELS).mean())
    assert found["ece"] == pytest.approx(float(cj.metrics.ece(LOGITS, LABELS, positive_class=2)), abs=1e-6)
    with pytest.raises(ValueError, match="positive_class"):
        totals.merge(cj.metrics.Totals.empty(4))


def test_every_binned_metric_takes_a_positive_class():
    risks, hits = probs(LOGITS)[:, 2], LABELS == 2
    bins = np.ceil(5 * risks).astype(int) - 1
    count = np.bincount(bins)
    claimed, frequency = np.bincount(bins, risks) / count, np.bincount(bins, hits) / count
    gaps, shares = claimed - frequency, count / 120
    expected = {
        "reliability": (count, claimed, frequency),
        "ece": shares @ abs(gaps),
        "classwise_ece": shares @ abs(gaps),
        "mce": abs(gaps).max(),
        "equal_mass_ece": abs((risks - hits)[risks.argsort()].reshape(5, -1).mean(axis=1)).mean(),
        "debiased_ece": max(shares @ (gaps**2 - frequency * (1 - frequency) / (count - 1)), 0) ** 0.5,
    }
    assert {name for name, metric in cj.metrics.METRICS.items() if metric.binned} <= set(expected)
    for name, value in expected.items():
        found = getattr(cj.metrics, name)(LOGITS, LABELS, num_bins=5, positive_class=2)
        assert_allclose(found, value, atol=1e-5, err_msg=name)


def test_failure_auroc_matches_scikit_learn():
    weights = np.random.default_rng(0).uniform(size=120).astype(np.float32)
    expected = roc_auc_score(LOGITS.argmax(axis=1) == LABELS, probs(LOGITS).max(axis=1), sample_weight=weights)
    assert cj.metrics.failure_auroc(LOGITS, LABELS, weights=weights) == pytest.approx(expected, abs=1e-6)


def test_float64_logits_are_ranked_as_given():
    scores = 3 + 1e-9 * np.float64(LOGITS[:, 1])
    found = cj.metrics.auroc(np.stack([0 * scores, scores], axis=1), LABELS == 1)
    assert found.dtype == np.float32 and found == pytest.approx(roc_auc_score(LABELS == 1, scores), abs=1e-3)
