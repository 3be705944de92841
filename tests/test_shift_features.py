"""When a match of features is withheld, and what its reference leaves out. test_features.py has the match itself."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose
from test_features import HOME, LABELS, drawn, faded, in_linen, logits_of

import calib_jax as cj
from calib_jax.shift._features import reference
from support import nll

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def features():
    return cj.shift.fit_feature_reference(*in_linen(), HOME, LABELS)


def test_a_site_that_seems_to_be_of_one_class_is_matched_only_at_stated_shares(features):
    images, labels = drawn(1, 128, [0, 1, 0])
    site = faded(images)
    with pytest.warns(cj.CalibrationWarning, match="seem to be of one class.*shares="):
        left = features.match(*in_linen(), site)
    assert left.shifted and left.shares is None
    assert_allclose(left(site), logits_of(site), atol=2e-3)
    assert_allclose(left.model.apply(left.variables, site, train=False), logits_of(site), atol=2e-3)
    stated = features.match(*in_linen(), site, shares=[0, 1, 0])
    assert nll(stated(site), labels) < 0.3 * nll(logits_of(site), labels)


def test_an_estimate_that_has_not_settled_is_not_used(features, monkeypatch):
    monkeypatch.setattr(reference, "_MOST_ROUNDS", 1)
    monkeypatch.setattr(reference, "_UNSETTLED", 0.0)
    site = faded(drawn(1, 128, [0.6, 0.3, 0.1])[0])
    with pytest.warns(cj.CalibrationWarning, match="did not settle"):
        assert_allclose(features.match(*in_linen(), site)(site), logits_of(site), atol=2e-3)


def test_nothing_that_is_stored_depends_on_the_image_of_a_class_of_one():
    rows = np.append(np.flatnonzero(LABELS < 2)[:127], np.flatnonzero(LABELS == 2)[0])
    images, other = HOME[rows], np.concatenate([HOME[rows[:-1]], 1 - HOME[rows[-1:]]])
    first, second = (cj.shift.fit_feature_reference(*in_linen(), x, LABELS[rows]) for x in (images, other))
    assert_allclose(first.mean_probs, second.mean_probs)
    for field in ("by_class", "scatter"):
        assert_allclose(*(getattr(x.homes[0], field) for x in (first, second)), atol=1e-6)
    with pytest.raises(ValueError, match="5 images or more"):
        cj.shift.fit_feature_reference(*in_linen(), HOME[:1], LABELS[:1])


def test_an_older_reference_loses_the_image_of_a_class_of_one(features):
    assert features._without_cases() is features
    cleared = dataclasses.replace(features, counts=np.array([100, 100, 1]))._without_cases()
    for before, after in zip(features.homes[0].by_class, cleared.homes[0].by_class, strict=True):
        assert_allclose(after, [*before[:2], before[:2].mean(axis=0)], atol=1e-5)
    assert_allclose(cleared.mean_probs[2, 2], np.diag(features.mean_probs)[:2].mean(), atol=1e-6)
