import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

import calib_jax as cj
from calib_jax.posterior import fit_laplace
from support import in_tiers

STRUCTURES = ("kronecker", "full", "diagonal")
IN_TIERS = in_tiers(STRUCTURES, quick=["kronecker"])
RNG = np.random.default_rng(0)
FEATURES, NEW = (np.float32(RNG.normal(size=(rows, 5)).clip(0)) for rows in (2500, 7))  # more rows than one block
KERNEL, BIAS = np.float32(RNG.normal(size=(5, 3))), np.float32(RNG.normal(size=3))


def with_ones(features):
    return np.c_[features, np.ones(len(features))]


def curvature(inputs, layer, structure):
    """Over the layer's weights, class by class."""
    hessians = [np.diag(p) - np.outer(p, p) for p in softmax(inputs @ layer, axis=1)]
    if structure == "kronecker":
        return np.kron(np.mean(hessians, axis=0), inputs.T @ inputs)
    full = np.einsum("ncd,ni,nj->cidj", hessians, inputs, inputs).reshape(layer.size, -1)
    return full if structure == "full" else np.diag(np.diag(full))


def reference(inputs, layer, new, structure, prior=None):
    """The prior precision, the probit's log-probabilities, and the covariance of each new row's logits."""
    layer = np.float64(layer)
    hessian, identity = curvature(np.float64(inputs), layer, structure), np.eye(layer.size)

    def minus_twice_evidence(x):
        return np.exp(x) * (layer**2).sum() - layer.size * x + np.linalg.slogdet(hessian + np.exp(x) * identity)[1]

    prior = prior or np.exp(minimize_scalar(minus_twice_evidence, bounds=(-15, 15), options={"xatol": 1e-8}).x)
    jacobians = np.array([np.kron(np.eye(layer.shape[1]), row) for row in new])
    covariances = jacobians @ np.linalg.inv(hessian + prior * identity) @ jacobians.swapaxes(1, 2)
    scaled = new @ layer / np.sqrt(1 + np.pi / 8 * np.einsum("ncc->nc", covariances))
    return prior, log_softmax(scaled, axis=1), covariances


@pytest.mark.parametrize("structure", IN_TIERS)
@pytest.mark.parametrize("case", ["plain", "dead feature", "large and dead", "confident", "three rows"])
def test_the_evidence_and_the_probit_match_float64(structure, case):
    scale = 100 if "large" in case else 1
    features = FEATURES * np.float32([scale, scale, scale * ("dead" not in case), scale, scale])
    kernel, bias = KERNEL / scale, BIAS + np.float32([25 * (case == "confident"), 0, 0])
    used = np.arange(2500) < (3 if case == "three rows" else 2500)
    prior, expected, _ = reference(with_ones(features[used]), np.r_[kernel, [bias]], with_ones(NEW), structure)
    padded = np.where(used[:, None], features, np.nan)
    laplace = fit_laplace(padded, kernel, bias, structure=structure, weights=np.float32(used))
    assert laplace.prior_precision == pytest.approx(prior, rel=2e-3)
    assert_allclose(laplace(NEW), expected, atol=1e-3)


@pytest.mark.parametrize("structure", in_tiers(STRUCTURES))
def test_samples_have_the_posteriors_covariance_and_ignore_the_batch(structure):
    counts = np.float32(np.arange(2500) % 4 * (np.arange(2500) < 30))
    repeated = with_ones(FEATURES.repeat(counts.astype(int), axis=0))
    laplace = fit_laplace(FEATURES, KERNEL, BIAS, structure=structure, weights=counts)
    *_, covariances = reference(repeated, np.r_[KERNEL, [BIAS]], with_ones(NEW), structure)
    logits = np.asarray(laplace.sample(jax.random.key(0), NEW, 40_000))
    assert_allclose(logits.mean(axis=0), NEW @ KERNEL + BIAS, atol=4 * np.sqrt(covariances.max() / 40_000))
    assert_allclose(np.cov(logits[:, 0].T), covariances[0], atol=0.02 * covariances[0].max())
    assert_allclose(laplace.sample(jax.random.key(0), NEW[::-1], 40_000)[:, ::-1], logits, atol=1e-5)


@pytest.mark.slow
def test_a_fit_works_under_jit_and_vmap_and_bad_values_give_nan():
    def predict(features, prior):
        return fit_laplace(features, KERNEL, None, prior_precision=prior)(NEW)

    features = np.stack([FEATURES[:40]] * 3)
    features[1, 3, 0] = np.inf
    sound, *spoilt = jax.jit(jax.vmap(predict))(features, np.float32([2, 2, -1]))
    assert_allclose(sound, reference(FEATURES[:40], KERNEL, NEW, "kronecker", 2.0)[1], atol=1e-5)
    assert np.isnan(spoilt).all()


@pytest.mark.parametrize("structure", IN_TIERS)
def test_a_fit_saves_and_loads(structure, tmp_path):
    cj.save(tmp_path / "fit.npz", laplace := fit_laplace(FEATURES, KERNEL, BIAS, structure=structure))
    assert_allclose(cj.load(tmp_path / "fit.npz")(NEW), laplace(NEW))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kernel": KERNEL.T}, "transpose"),
        ({"kernel": KERNEL[:, :1]}, "at least 2 classes"),
        ({"bias": BIAS[:2]}, "bias must have shape"),
        ({"bias": BIAS * np.nan}, "bias must be finite"),
        ({"features": np.where(np.arange(2500)[:, None] == 9, np.nan, FEATURES)}, "row 9"),
        ({"weights": -np.ones(2500)}, "non-negative"),
        ({"prior_precision": 0}, "above 0"),
        ({"structure": "kron"}, "structure must"),
        ({"kernel": np.zeros((5, 2001)), "bias": None, "structure": "full"}, "Use structure='kronecker'"),
        ({"kernel": np.zeros((5, 50_000)), "bias": None}, "Use structure='diagonal'"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        fit_laplace(**{"features": FEATURES, "kernel": KERNEL, "bias": BIAS} | changes)


def test_features_of_another_width_are_refused():
    with pytest.raises(ValueError, match=r"\[N, 5\]"):
        fit_laplace(FEATURES, KERNEL, BIAS)(with_ones(NEW))
