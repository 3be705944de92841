import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import calib_jax as cj
from calib_jax import metrics
from support import in_tiers, synthetic

LOGITS, LABELS = synthetic()
TIED = LOGITS[np.arange(120) % 9]


@pytest.mark.parametrize("name", in_tiers(metrics.METRICS, quick=["accuracy", "nll", "brier", "ece", "auroc"]))
def test_order_weights_and_padding(name):
    metric, rng = getattr(metrics, name), np.random.default_rng(0)
    counts = np.bincount(rng.integers(120, size=120), minlength=120)
    rows = rng.permutation(np.repeat(np.arange(120), counts))
    for logits in (LOGITS, TIED):
        padded, labels = np.where(counts[:, None] == 0, np.nan, logits), np.where(counts == 0, 255, LABELS)
        repeated = metric(logits[rows], LABELS[rows], weights=np.ones(120, np.float32))
        assert_allclose(metric(padded, labels, weights=counts.astype(np.float32)), repeated, atol=2e-6)


@pytest.mark.parametrize(
    "name", in_tiers(["nll", "brier", "entropy", "ece", "deviation_from_calibration"], quick=["nll"])
)
def test_gradients_match_finite_differences_despite_zero_probabilities(name):
    with jax.enable_x64():
        logits = np.concatenate([LOGITS.astype(float), np.full((120, 1), -np.inf)], axis=1)
        direction = np.random.default_rng(0).normal(size=logits.shape)

        at = jax.jit(jax.value_and_grad(lambda step: getattr(metrics, name)(logits + step * direction, LABELS)))
        (below, _), (_, slope), (above, _) = map(at, (-1e-6, 0.0, 1e-6))
        assert below.dtype == np.float64
        assert_allclose(slope, (above - below) / 2e-6, atol=1e-6)


@pytest.mark.slow
def test_streamed_totals_equal_one_shot(tmp_path):
    empty, weights = metrics.Totals.empty(4), np.arange(120) % 3
    parts = [empty.update(LOGITS[i::3], LABELS[i::3], weights=weights[i::3]) for i in range(3)]
    cj.save(tmp_path / "totals.npz", parts[0].merge(parts[1]))
    total = cj.load(tmp_path / "totals.npz").merge(parts[2])
    assert total.count() == weights.sum()
    for name, value in total.compute().items():
        assert_allclose(value, getattr(metrics, name)(LOGITS, LABELS, weights=weights), atol=1e-6)
    assert_allclose(total.reliability(), metrics.reliability(LOGITS, LABELS, weights=weights), atol=1e-6)
    assert np.isnan(list(empty.compute().values())).all()


def test_counts_stay_exact_past_float32():
    start = metrics.Totals.empty(4).update(LOGITS[:1], LABELS[:1], weights=[2.0**26])
    total = jax.lax.fori_loop(0, 1001, lambda _, totals: totals.update(LOGITS[:1], LABELS[:1]), start)
    assert total.count() == 2**26 + 1001
    assert total.merge(total).count() == 2**27 + 2002
