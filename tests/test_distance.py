import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

import calib_jax as cj
from calib_jax.uncertainty import fit_distance
from support import in_tiers

METHODS = ("mahalanobis", "relative", "neighbours")
RNG = np.random.default_rng(0)
LABELS = np.r_[7, RNG.integers(3, size=2499)]  # class 7 has one row, and 3 to 6 have none
FEATURES = np.float32(RNG.normal(size=(2500, 6)) @ RNG.normal(size=(6, 6)) + 3 * RNG.normal(size=(8, 6))[LABELS])
NEW = np.float32(4 * RNG.normal(size=(20, 6)))


def reference(features, labels, new, method):
    features, new = np.float64(features), np.float64(new)
    if method == "neighbours":
        return NearestNeighbors(n_neighbors=10).fit(normalize(features)).kneighbors(normalize(new))[0][:, -1]
    classes, codes = np.unique(labels, return_inverse=True)
    means = np.array([features[labels == label].mean(axis=0) for label in classes])

    def squared(centres, deviations):
        return cdist(new, centres, "mahalanobis", VI=np.linalg.inv(np.cov(deviations.T, ddof=0))).min(axis=1) ** 2

    background = squared(features.mean(axis=0, keepdims=True), features) if method == "relative" else 0
    return squared(means, features - means[codes]) - background


@pytest.mark.parametrize("method", in_tiers(METHODS, quick=["mahalanobis"]))
def test_distances_match_scipy_and_sklearn_with_padding_and_after_saving(method, tmp_path):
    used = np.arange(2500) % 5 != 1
    fitted = fit_distance(np.where(used[:, None], FEATURES, np.nan), LABELS, method=method, weights=np.float32(used))
    cj.save(tmp_path / "fit.npz", fitted)
    expected = reference(FEATURES[used], LABELS[used], NEW, method)
    assert_allclose(cj.load(tmp_path / "fit.npz")(NEW), expected, atol=2e-4 * expected.max())


@pytest.mark.parametrize("method", in_tiers(METHODS[:2], quick=["mahalanobis"]))
def test_units_and_dead_or_repeated_features_change_nothing(method):
    def awkward(rows):
        return np.float32(
            np.c_[1e4 * rows[:, 0], 1e-4 * rows[:, 1], 100 + rows[:, 2], rows[:, 2], 0 * rows[:, :2] + [0, 0.3]]
        )

    distance = fit_distance(awkward(FEATURES), LABELS, method=method)
    assert_allclose(
        distance(awkward(NEW)), reference(FEATURES[:, :3], LABELS, NEW[:, :3], method), rtol=2e-3, atol=2e-3
    )


def test_a_dead_feature_that_wakes_is_unfamiliar():
    distance = fit_distance(FEATURES * np.float32([1, 1, 1, 1, 1, 0]), LABELS)
    assert np.min(distance(FEATURES[:20] + np.float32(0.01))) > np.max(distance(NEW * np.float32([1, 1, 1, 1, 1, 0])))


@pytest.mark.parametrize("method", in_tiers(METHODS, slow=["relative"]))
def test_a_fit_works_under_jit_and_vmap_and_bad_values_give_nan(method):
    features = np.stack([FEATURES[:60]] * 2)
    features[1, 5, 0] = np.nan
    predict = jax.vmap(lambda features, labels: fit_distance(features, labels, method=method)(NEW), (0, None))
    sound, spoilt = jax.jit(predict)(features, LABELS[:60])
    assert_allclose(sound, reference(FEATURES[:60], LABELS[:60], NEW, method), rtol=1e-3)
    assert np.isnan(spoilt).all()


@pytest.mark.slow
def test_the_memory_for_neighbours_is_linear():
    rows = jax.ShapeDtypeStruct((50_000, 6), np.float32)
    scores = jax.jit(lambda fitted, new: fit_distance(fitted, None, method="neighbours")(new))
    assert scores.lower(rows, rows).compile().memory_analysis().temp_size_in_bytes < 200e6  # all pairs take 10 GB


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (LABELS - 1, {}, "0 or more"),
        (np.arange(2500), {}, "No class has two rows"),
        (None, {}, "needs labels"),
        (None, {"method": "neighbours", "k": 2501}, "at most"),
        (None, {"method": "neighbours", "weights": LABELS}, "mask"),
        (LABELS, {"method": "knn"}, "method must"),
    ],
)
def test_mistakes_are_named(labels, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit_distance(FEATURES, labels, **options)
