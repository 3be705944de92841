import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_expit

import calib_jax as cj


def test_conversions_match_scipy():
    z = np.array([-200.0, -3, 0, 2, 40, np.inf])
    assert_allclose(cj.from_binary_logits(z), np.stack([log_expit(-z), log_expit(z)], 1), rtol=1e-6, atol=1e-30)
    assert_allclose(np.exp(cj.from_binary_probs(np.float32([0, 0.25, 1]))), [[1, 0], [0.75, 0.25], [0, 1]], rtol=1e-6)
    assert_allclose(np.exp(cj.from_probs([[0.33, 0.33, 0.33]])), [[1 / 3] * 3], rtol=1e-6)


def test_float64_probabilities_near_one_stay_apart():
    assert_allclose(cj.from_binary_probs([1 - 1e-12])[0, 0], np.log(1e-12), rtol=1e-4)


@pytest.mark.parametrize(
    ("convert", "scores"),
    [
        (cj.from_probs, [[0.5, 0.5], [2.0, -1.0]]),
        (cj.from_probs, [[0.5, 0.5], [0.2, 0.2]]),
        (cj.from_binary_probs, [0.5, 1.5]),
    ],
)
def test_impossible_probabilities(convert, scores):
    with pytest.raises(ValueError, match="row 1"):
        convert(scores)
    assert np.isnan(jax.jit(lambda x: jax.numpy.exp(convert(x)))(np.array(scores))).all(axis=1).tolist() == [
        False,
        True,
    ]
