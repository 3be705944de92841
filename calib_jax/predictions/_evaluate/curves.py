"""The calibration curve, the ROC curve and the decision curve."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from calib_jax._core.groups import percentile_ends
from calib_jax.predictions._evaluate.tally import Tally

DECISION_THRESHOLDS = np.concatenate([np.arange(10) / 500, np.arange(2, 20) / 100, np.arange(10, 50) / 50])
_POINTS = 200
_FEWEST_EVENTS, _MANY_EVENTS = 5, 100  # of the rarer outcome: for a curve, and for a fourth knot
_CLEAR = 3.3  # standard errors, anywhere along the curve
_BEND_RIDGE = 0.01  # keeps the curve finite where a stretch has one outcome only


class Smooth(NamedTuple):
    risk: np.ndarray
    observed: np.ndarray
    band: tuple[np.ndarray, np.ndarray] | None
    average_gap: float  # between the curve and the diagonal, over the cases
    departs: bool  # from the diagonal, beyond chance


class Curves(NamedTuple):
    smooth: Smooth | None
    tenths: np.ndarray  # [2, up to 10]: the mean risk and the observed rate
    histogram: np.ndarray  # [2, bins]: positives and negatives by risk
    histogram_edges: np.ndarray  # they end just above nearly all of the risks
    roc: np.ndarray | None  # [2, points]: 1 - specificity and sensitivity
    net_benefit: np.ndarray  # at DECISION_THRESHOLDS


def curves_of(exact: Tally, resampled: Tally | None) -> Curves:
    risk, cases, positives, negatives = expit(exact.odds), exact.cases[0], exact.positives[0], exact.negatives[0]
    reach = np.quantile(risk, 0.998, weights=cases, method="inverted_cdf")
    edges = np.linspace(0, min(1.05 * reach + 1e-6, 1), 51)
    return Curves(
        smooth=_smooth(exact, resampled),
        tenths=_tenths(risk, cases, positives),
        histogram=np.array([np.histogram(risk, edges, weights=x)[0] for x in (positives, negatives)]),
        histogram_edges=edges,
        roc=_roc(positives, negatives) if positives.any() and negatives.any() else None,
        net_benefit=exact.net_benefit(DECISION_THRESHOLDS)[0],
    )


def _tenths(risk: np.ndarray, cases: np.ndarray, positives: np.ndarray) -> np.ndarray:
    tenth = (10 * (np.cumsum(cases) - cases / 2) / cases.sum()).astype(int)
    counts = np.bincount(tenth, cases)
    sums = np.array([np.bincount(tenth, cases * risk), np.bincount(tenth, positives)])
    return sums[:, counts > 0] / counts[counts > 0]


def _roc(positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """The ROC curve, thinned to points that lie evenly along it."""
    curve = np.array([np.append(0, np.cumsum(x[::-1])) / x.sum() for x in (negatives, positives)])
    distance = curve.sum(axis=0)  # from 0 at one corner to 2 at the other
    kept = np.searchsorted(distance, np.linspace(0, 2, 4 * _POINTS)).clip(max=len(positives))
    return curve[:, np.unique(kept)]


def _smooth(exact: Tally, resampled: Tally | None) -> Smooth | None:
    """A logistic model of the outcome on a restricted cubic spline of the log-odds (Van Calster et al., 2016)."""
    cases, events = exact.cases[0], min(exact.positives.sum(), exact.negatives.sum())

    def quantiles(*shares: float) -> np.ndarray:
        return np.quantile(exact.odds, shares, weights=cases, method="inverted_cdf")

    knots = np.unique(quantiles(0.05, 0.35, 0.65, 0.95) if events >= _MANY_EVENTS else quantiles(0.1, 0.5, 0.9))
    if events < _FEWEST_EVENTS or len(knots) < 2:
        return None
    ridge = np.where(np.arange(len(knots)) < 2, 1e-4, _BEND_RIDGE)

    def curve(tally: Tally, odds: np.ndarray) -> np.ndarray:
        return tally.regression(_spline(tally.odds, knots), ridge) @ _spline(odds, knots).T

    lowest, highest = quantiles(0.005, 0.995)
    grid = np.linspace(lowest, highest, _POINTS)
    at_cases, fitted = np.split(curve(exact, np.append(exact.odds, grid))[0], [len(cases)])
    gap = float(np.average(np.abs(expit(at_cases) - expit(exact.odds)), weights=cases))
    if resampled is None:
        return Smooth(expit(grid), expit(fitted), None, gap, False)
    samples = curve(resampled, grid)
    low, high = percentile_ends(samples, 0.95)
    inner = (knots[0] <= grid) & (grid <= knots[-1])
    departs = bool((np.abs(fitted - grid) > _CLEAR * samples.std(axis=0))[inner].any())
    return Smooth(expit(grid), expit(fitted), (expit(low), expit(high)), gap, departs)


def _spline(odds: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """1, the log-odds, and terms that are cubic between the knots and straight beyond them."""
    x, knots = ((values - knots[0]) / (knots[-1] - knots[0]) for values in (odds, knots))
    cubes = (np.maximum(x[:, None] - knots[:-1], 0) ** 3 - np.maximum(x[:, None] - 1, 0) ** 3) / (1 - knots[:-1])
    return np.column_stack([np.ones_like(x), x - 0.5, cubes[:, :-1] - cubes[:, -1:]])
