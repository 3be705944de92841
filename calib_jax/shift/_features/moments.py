"""The arithmetic of matching, on the moments of a layer's input: [..., 2, channels], a mean and a mean square."""

import numpy as np

from calib_jax._core.compiling import compiled
from calib_jax._core.solvers.simplex import nearest_mixture
from calib_jax.shift._features.networks import Running

# A mean of squared standard scores exceeds 3.84 at most 5% of the time, however they are correlated (Székely and
# Bakirov, 2003).
LIMIT = 4.0
_NEGLIGIBLE = 1e-6  # a variance, in the units of the running one
_MOST_RESCALING = 1e3  # of a variance, for channels that are all but dead at one of the two sites


def matched(running: Running, home: np.ndarray, site: np.ndarray) -> Running:
    """The statistics under which the site's input is normalised as the home's was. Equal moments change nothing."""
    ratio = np.clip(_variance(site) / _variance(home), 1 / _MOST_RESCALING, _MOST_RESCALING)
    mean = running.mean + running.deviation * (site[0] - np.sqrt(ratio) * home[0])
    return Running(mean.astype(np.float32), (running.variance * ratio).astype(np.float32))


def _variance(moments: np.ndarray) -> np.ndarray:
    return np.maximum(moments[1] - moments[0] ** 2, 0) + _NEGLIGIBLE


def nearest_shares(by_class: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """The shares [C] at which the classes' means [C, D] mix most nearly to `mean` [D], by least squares."""
    shares = np.asarray(compiled(nearest_mixture, by_class.astype(np.float32), mean.astype(np.float32)), float)
    return shares / shares.sum()


def departure(
    by_class: np.ndarray, counts: np.ndarray, scatter: np.ndarray, mean: np.ndarray, variance: np.ndarray, images: int
) -> float:
    """How far a site's `mean` [D] lies from every mixture of the classes: its mean squared standard score.

    `scatter` is the variance between a class's images at home, and `variance` that between the site's. The larger
    counts, because a site may consist of a class that varies more than most.
    """
    deviation = np.sqrt(np.maximum(scatter, variance) + _NEGLIGIBLE**2)
    centre = counts @ by_class / counts.sum()
    by_class, mean = (by_class - centre) / deviation, (mean - centre) / deviation
    shares = nearest_shares(by_class, mean)
    sampling = 1 / images + np.sum(shares**2 / np.maximum(counts, 1))  # of the site, and of the validation set
    return float(np.mean((mean - shares @ by_class) ** 2) / sampling)
