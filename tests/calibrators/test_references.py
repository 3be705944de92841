import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, logit
from scipy.stats import binned_statistic
from sklearn.calibration import _sigmoid_calibration
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression

import calib_jax as cj
from support import FITS, allows, best_temperature, in_tiers, nll, probs, synthetic

REAL = in_tiers(["cifar10_resnet20", "cifar100_resnet20", "pneumoniamnist_resnet50"], slow=["cifar10_resnet20"])
LOGITS, LABELS = synthetic()
ONES = np.ones(120, np.float32)


def halves(real, name):
    logits, labels = real(name)
    return logits[::2], labels[::2], logits[1::2], labels[1::2]


def smoothed(frequencies, rows):
    return (rows * frequencies / frequencies.sum(axis=1, keepdims=True) + 1 / frequencies.shape[1]) / (rows + 1)


@pytest.mark.parametrize("name", REAL)
def test_temperature(real, name):
    z, y, _, _ = halves(real, name)
    assert FITS["temperature"](z, y).temperature == approx(best_temperature(lambda t: nll(z / t, y)), rel=1e-5)


@pytest.mark.slow
def test_temperature_and_its_gradient_in_several_blocks_of_rows():
    z, y = synthetic(rows=701, classes=1000)
    weights = np.arange(701) % 3
    expected = best_temperature(lambda t: nll(z.repeat(weights, axis=0) / t, y.repeat(weights)))
    at = jax.jit(jax.value_and_grad(lambda s, z: FITS["temperature"](s * z, y, weights=weights).temperature))
    value, slope = at(1.0, z)
    assert (value, slope) == approx((expected, expected), rel=1e-4)


@pytest.mark.parametrize("name", REAL)
def test_ensemble_temperature(real, name):
    z, y, test, _ = halves(real, name)
    onehot = np.eye(z.shape[1])[y]
    t = best_temperature(lambda t: np.mean((probs(z / t) - onehot) ** 2))

    def terms(z):
        return np.stack([probs(z / t), probs(z), np.full(z.shape, 1 / z.shape[1])], axis=-1)

    fitted_terms, simplex = terms(z), {"type": "eq", "fun": lambda w: w.sum() - 1}
    w = minimize(
        lambda w: np.sum((fitted_terms @ w - onehot) ** 2) / len(y),
        [1, 0, 0],
        bounds=[(0, 1)] * 3,
        constraints=simplex,
        tol=1e-14,
    ).x
    ours = FITS["ensemble_temperature"](z, y)
    assert ours.temperature == approx(t, rel=1e-4)
    assert_allclose(probs(ours(test)), terms(test) @ w, atol=2e-4)


@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize("method", ["isotonic", "multiclass_isotonic"])
def test_isotonic(real, name, method):
    z, y, test, _ = halves(real, name)
    p, onehot, q = probs(z), np.eye(z.shape[1])[y], probs(test)

    def fitted(x, outcome, new):
        return (
            IsotonicRegression(out_of_bounds="clip")
            .fit(x.ravel(), outcome.ravel())
            .predict(new.ravel())
            .reshape(new.shape)
        )

    expected = np.stack(list(map(fitted, p.T, onehot.T, q.T)), axis=1) if method == "isotonic" else fitted(p, onehot, q)
    errors = np.abs(probs(FITS[method](z, y)(test)) - smoothed(expected, len(y))).max(axis=1)
    # The worst rows lie on a ramp so steep that float32's last digit shows.
    # IRM also tilts its steps, to keep the order.
    assert np.quantile(errors, 0.99) < (2e-5 if method == "isotonic" else 1e-3) and errors.max() < 5e-3


def test_isotonic_treats_rounded_probabilities_as_ties():
    rng = np.random.default_rng(0)
    p = rng.multinomial(10, probs(LOGITS / 4)) / 10
    expected = np.stack([IsotonicRegression().fit_transform(p[:, c], c == LABELS) for c in range(4)], axis=1)
    logits = cj.from_probs(p)
    assert_allclose(probs(FITS["isotonic"](logits, LABELS, weights=ONES)(logits)), smoothed(expected, 120), atol=1e-5)


def test_platt():
    odds = logit(probs(LOGITS))
    slopes, intercepts = -np.array([_sigmoid_calibration(odds[:, c], c == LABELS) for c in range(4)]).T
    ours, expected = FITS["platt"](LOGITS, LABELS, weights=ONES), expit(odds * slopes + intercepts)
    assert_allclose([ours.a, ours.c], [slopes, intercepts], atol=1e-3)
    assert_allclose(probs(ours(LOGITS)), expected / expected.sum(axis=1, keepdims=True), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("labels", [LABELS, (LABELS + 1) % 4], ids=["free", "constrained"])
def test_beta(labels):
    p, hit = probs(LOGITS)[:, 1], labels == 1
    targets = np.where(hit, (hit.sum() + 1) / (hit.sum() + 2), 1 / ((~hit).sum() + 2))
    features = np.stack([np.log(p), -np.log1p(-p), np.ones(120)], axis=1)
    expected = minimize(
        lambda w: np.sum(np.logaddexp(0, features @ w) - targets * (features @ w)),
        [1, 1, 0],
        bounds=[(0, None), (0, None), (None, None)],
        tol=1e-12,
    ).x
    ours = FITS["beta"](LOGITS, labels, weights=ONES)
    assert_allclose([ours.a[1], ours.b[1], ours.c[1]], expected, atol=1e-3)
    assert ours.converged


def test_histogram():
    p = probs(LOGITS)
    columns = [binned_statistic(p[:, c], 1.0 * (c == LABELS), bins=15, range=(0, 1)) for c in range(4)]
    expected = np.stack([column.statistic[column.binnumber - 1] for column in columns], axis=1)
    assert_allclose(probs(FITS["histogram"](LOGITS, LABELS, weights=ONES)(LOGITS)), smoothed(expected, 120), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["matrix", "dirichlet"])
@pytest.mark.filterwarnings("ignore:'C' was deprecated:FutureWarning")  # scikit-learn before 1.10 has no `alpha`
def test_unregularised_matrices_are_logistic_regression(method):
    x = log_softmax(LOGITS.astype(float), axis=1) if method == "dirichlet" else LOGITS.astype(float)
    expected = LogisticRegression(C=1e12, tol=1e-10, max_iter=5000).fit(x, LABELS).predict_proba(x)
    assert_allclose(probs(FITS[method](LOGITS, LABELS, weights=ONES, regularisation=0)(LOGITS)), expected, atol=5e-3)


def test_unregularised_vector_scaling():
    w = minimize(lambda w: nll(LOGITS * w[:4] + w[4:], LABELS), np.ones(8), tol=1e-10).x
    assert_allclose(
        probs(FITS["vector"](LOGITS, LABELS, weights=ONES, regularisation=0)(LOGITS)),
        probs(LOGITS * w[:4] + w[4:]),
        atol=3e-3,
    )


@pytest.mark.parametrize("method", in_tiers(["vector", "matrix", "dirichlet"], slow=["matrix"]))
@allows("too few rows a class")
def test_defaults_are_safe_with_a_hundred_classes(real, method):
    z, y, test, test_labels = halves(real, "cifar100_resnet20")
    fitted, baseline = (FITS[name](z[:500], y[:500]) for name in (method, "temperature"))
    assert fitted.converged
    assert nll(fitted(test), test_labels) < 1.02 * nll(baseline(test), test_labels)


@pytest.mark.slow
def test_chain_is_its_steps_in_turn():
    first = FITS["temperature"](LOGITS, LABELS, weights=ONES)(LOGITS)
    assert_allclose(
        FITS["chain"](LOGITS, LABELS, weights=ONES)(LOGITS),
        FITS["isotonic"](first, LABELS, weights=ONES)(first),
        atol=1e-4,
    )


@pytest.mark.slow
def test_structured_matrix_minimises_the_published_loss():
    x = np.log(smoothed(probs(LOGITS / best_temperature(lambda t: nll(LOGITS / t, LABELS))), 120))

    def new_logits(params):
        return x + x @ params[4:].reshape(4, 4) + params[:4]

    penalties = np.concatenate([np.full(4, 4), np.where(np.eye(4), 4, 12).ravel()])
    best = minimize(lambda params: 120 * nll(new_logits(params), LABELS) + penalties @ params**2, np.zeros(20)).x
    assert_allclose(
        np.exp(FITS["structured_matrix"](LOGITS, LABELS, weights=ONES)(LOGITS)), probs(new_logits(best)), atol=2e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_venn_abers_is_isotonic_regression_with_the_new_row_added(tied):
    logits = LOGITS[np.arange(120) % 9] if tied else LOGITS
    fitted, new = FITS["venn_abers"](logits, LABELS, weights=ONES), np.concatenate([logits[:9], 1.3 * LOGITS[:21]])
    expected = np.empty((2, 30, 4))
    for outcome, row, c in np.ndindex(expected.shape):
        scores, hits = np.append(probs(logits)[:, c], probs(new)[row, c]), np.append(c == LABELS, outcome)
        expected[outcome, row, c] = IsotonicRegression().fit_transform(scores, hits)[-1]
    assert_allclose(fitted.interval(new), expected, atol=1e-5)
    merged = expected[1] / (1 - expected[0] + expected[1])
    assert_allclose(np.exp(fitted(new)), merged / merged.sum(axis=1, keepdims=True), atol=1e-5)


@pytest.mark.release
@pytest.mark.parametrize("name", ["vector", "dirichlet"])
@allows("too few rows a class")
def test_priors_learn_a_real_bias_and_stay_safe_with_a_hundred_classes(shared, name):
    for file, limit in (("sst2_gpt2_4shot", 0.52), ("cifar100_resnet20", 1.02)):
        z, y = (np.load(shared / "classifiers" / f"{file}.npz")[key] for key in ("logits", "labels"))
        rows, rest = np.split(np.random.default_rng(0).permutation(len(y)), [200])
        ours, scaled = (nll(FITS[each](z[rows], y[rows])(z[rest]), y[rest]) for each in (name, "temperature"))
        assert ours < limit * scaled


@pytest.mark.slow
def test_ets_without_mistakes_is_no_bolder_than_temperature_scaling():
    labels = LOGITS.argmax(axis=1).astype(np.int32)
    with pytest.warns(cj.CalibrationWarning, match="no mistakes"):
        fitted = FITS["ensemble_temperature"](LOGITS, labels, weights=ONES)
    with pytest.warns(cj.CalibrationWarning, match="no mistakes"):
        scaled = FITS["temperature"](LOGITS, labels, weights=ONES)
    assert nll(fitted(LOGITS), LABELS) <= 1.001 * nll(scaled(LOGITS), LABELS)
