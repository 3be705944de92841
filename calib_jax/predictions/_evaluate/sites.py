"""How a figure varies between sites, and the range to expect at a new one, by a random-effects model.

The spread between sites is Paule and Mandel's (1982), and the range that of Higgins, Thompson and Spiegelhalter (2009).
Each figure is pooled on a scale on which it is about normal (Snell et al., 2018).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logit, ndtri, stdtrit

from calib_jax.predictions._evaluate.resampling import CONFIDENCE, Estimate, plain

FEWEST_SITES, ENOUGH_SITES = 3, 5  # for any range, and for one to rely on
_UPPER = (1 + CONFIDENCE) / 2


class _Scale(NamedTuple):
    label: str
    forward: Callable[[Any], Any]
    back: Callable[[Any], Any]
    ideal: float | None = None


MEASURES = {
    "observed_to_expected": _Scale("Observed / expected", np.log, np.exp, 1),
    "slope": _Scale("Calibration slope", np.positive, np.positive, 1),
    "auroc": _Scale("AUROC", logit, expit),
    "accuracy": _Scale("Accuracy", logit, expit),
    "nll": _Scale("NLL", np.log, np.exp),
}


class Site(NamedTuple):
    name: str
    rows: int
    positives: int | None
    estimates: dict[str, Estimate]  # of some of the MEASURES


class Range(NamedTuple):
    sites: int  # that have the figure with an interval
    mean: Estimate = Estimate(None)
    tau: float | None = None  # the spread of their true values, on the measure's scale
    new_site: tuple[float | None, ...] = (None, None)


class Pooled(NamedTuple):
    mean: float
    error: float
    between: float  # the variance of the sites' true values


def random_effects(values: np.ndarray, variances: np.ndarray) -> Pooled:
    def fit(between: float) -> tuple[Pooled, float]:
        weights = 1 / (variances + between)
        mean = np.average(values, weights=weights)
        return Pooled(mean, weights.sum() ** -0.5, between), weights @ (values - mean) ** 2 - (len(values) - 1)

    if fit(0)[1] <= 0:
        return fit(0)[0]
    return fit(brentq(lambda between: fit(between)[1], 0, 2 * values.var(ddof=1)))[0]


def standard_error_of(measure: str, estimate: Estimate) -> float | None:
    """On the measure's scale, from the width of the interval. A figure at the end of its scale has none."""
    with np.errstate(all="ignore"):
        value, low, high = MEASURES[measure].forward(np.array(estimate, float))
        return plain((high - low) / (2 * ndtri(_UPPER))) if np.isfinite(value) and high > low else None


def across_sites(measure: str, sites: list[Site]) -> Range:
    scale, estimates = MEASURES[measure], [site.estimates[measure] for site in sites]
    usable = [(x.value, error) for x in estimates if (error := standard_error_of(measure, x)) is not None]
    count = len(usable)
    if count < FEWEST_SITES:
        return Range(count)
    values, errors = np.array(usable, float).T
    mean, error, between = random_effects(scale.forward(values), errors**2)

    def around(reach: float) -> tuple[float | None, ...]:
        with np.errstate(over="ignore"):
            return tuple(plain(scale.back(end)) for end in (mean - reach, mean + reach))

    average = Estimate(float(scale.back(mean)), *around(stdtrit(count - 1, _UPPER) * error))
    return Range(count, average, float(between**0.5), around(stdtrit(count - 2, _UPPER) * np.sqrt(between + error**2)))
