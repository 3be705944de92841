import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from scipy.stats import gmean

import calib_jax as cj
from calib_jax import ensembles, metrics
from support import best_temperature, members, nll, probs

LOGITS, LABELS = members()
POOLS = {
    "mean": (ensembles.mean_pool, lambda p: p.mean(axis=0)),
    "median": (ensembles.median_pool, lambda p: np.median(p, axis=0)),
    "trimmed": (functools.partial(ensembles.trimmed_pool, trim=1), lambda p: np.sort(p, axis=0)[1:-1].mean(axis=0)),
    "logit": (ensembles.logit_pool, gmean),
}


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("count", [5, 6])
def test_pools_match_numpy_even_where_float32_saturates(name, count):
    pool, reference = POOLS[name]
    for scale in (1, 10):
        logits = scale * members(count=count)[0]
        assert_allclose(pool(logits), np.log(probs(np.log(reference(probs(logits))))), rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("name", POOLS)
def test_members_that_are_certain_and_disagree(name):
    assert_allclose(np.exp(POOLS[name][0](cj.from_probs(np.eye(3)[:, None]))), [[1 / 3] * 3], rtol=1e-6)


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.slow
def test_orders_match_scipy(name):
    pool, reference = POOLS[name]

    def pooled(logits):
        return np.log(reference(probs(logits)))

    own = np.array([best_temperature(lambda t, z=z: nll(z / t, LABELS)) for z in LOGITS])
    shared = best_temperature(lambda t: nll(pooled(LOGITS / t), LABELS))
    after = best_temperature(lambda t: nll(pooled(LOGITS) / t, LABELS))
    for fit, expected in (
        (ensembles.fit_calibrate_then_pool, pooled(LOGITS / own[:, None, None])),
        (ensembles.fit_joint, pooled(LOGITS / shared)),
        (ensembles.fit_pool_then_calibrate, pooled(LOGITS) / after),
    ):
        assert_allclose(np.exp(fit(LOGITS, LABELS, pool=pool)(LOGITS)), probs(expected), atol=1e-3)


@pytest.mark.parametrize(
    "fit", [ensembles.fit_calibrate_then_pool, ensembles.fit_joint, ensembles.fit_pool_then_calibrate]
)
@pytest.mark.slow
def test_draws_vmap_and_equal_weights(fit):
    draws = np.random.default_rng(0).integers(120, size=(2, 60))
    fits = jax.jit(jax.vmap(fit, (1, 0)))(LOGITS[:, draws], LABELS[draws])
    counts = np.bincount(draws[1], minlength=120)
    weighted = fit(np.where(counts[:, None] == 0, np.nan, LOGITS), LABELS, weights=counts)
    assert_allclose(jax.vmap(lambda fitted: fitted(LOGITS))(fits)[1], weighted(LOGITS), atol=1e-4)


@pytest.mark.slow
def test_any_pool_and_calibrator_compose():
    fitted = ensembles.fit_calibrate_then_pool(LOGITS, LABELS, pool=lambda z: z[2], fit=cj.calibrators.fit_isotonic)
    assert_allclose(fitted(LOGITS), cj.calibrators.fit_isotonic(LOGITS[2], LABELS)(LOGITS[2]), atol=1e-5)
    with pytest.raises(ValueError, match="5 members"):
        fitted(LOGITS[:3])


@pytest.mark.parametrize("seed", range(3))
def test_equation_8_and_entropy(seed):
    logits, labels = members(seed, classes=2)
    p, pooled = probs(logits)[..., 1], ensembles.mean_pool(logits)
    deviation = np.mean([metrics.deviation_from_calibration(z, labels) for z in logits])
    assert metrics.deviation_from_calibration(pooled, labels) == approx(
        deviation - np.mean((p[:, None] - p) ** 2), abs=1e-6
    )
    assert metrics.entropy(pooled) >= np.mean([metrics.entropy(z) for z in logits])


def test_mistakes():
    with pytest.raises(ValueError, match="less than half"):
        ensembles.trimmed_pool(LOGITS[:4], trim=2)
    with pytest.raises(ValueError, match=r"\[K, N, C\]"):
        ensembles.fit_joint(LOGITS[0], LABELS)
    with pytest.raises(TypeError, match="partial"):
        ensembles.fit_joint(LOGITS, LABELS, pool=ensembles.trimmed_pool)
