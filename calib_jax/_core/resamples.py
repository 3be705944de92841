"""Bootstrap resamples of rows or groups, as row weights."""

from collections.abc import Iterator

import numpy as np

# Resamples of n units cover the truth in at most 1 - 2^(1 - n) of cases, which is 88% for four.
FEWEST_UNITS = 5
_TRACE = 1e-12


def resampled_weights(codes: np.ndarray, labels: np.ndarray | None, seed: int) -> Iterator[tuple[np.ndarray, bool]]:
    """Endless resamples of the groups `codes`, each with whether it drew no row of some class.

    Such a class keeps a trace of weight. No mean over rows notices that, and a mean over classes stays one over
    the same classes.
    """
    rng, units = np.random.default_rng(seed), codes.max() + 1
    classes = None if labels is None else np.unique(labels, return_inverse=True)[1].ravel()
    while True:
        weights = np.bincount(rng.integers(units, size=units), minlength=units)[codes].astype(float)
        if classes is None or (drawn := np.bincount(classes, weights) > 0).all():
            yield weights, False
        else:
            yield np.where(drawn[classes], weights, _TRACE), True


def percentile_ends(samples: np.ndarray, confidence: float) -> tuple[np.ndarray, np.ndarray]:
    """The central interval along the first axis, rounded outwards and without the samples that are NaN."""
    return (
        np.nanquantile(samples, (1 - confidence) / 2, axis=0, method="lower"),
        np.nanquantile(samples, (1 + confidence) / 2, axis=0, method="higher"),
    )
