"""The figures for one set of cases, with 95% intervals from resampled patients."""

import itertools
from typing import Any

import numpy as np
from scipy.special import expit

from calib_jax._core.resamples import FEWEST_UNITS, percentile_ends, resampled_weights
from calib_jax.predictions._risks.curves import Curves, curves_of
from calib_jax.predictions._risks.tally import Tally, cuts_of, quotient

_CELLS = 48  # of equal counts, and as many again of equal widths
_Z = 1.96
_FEW = 5  # cases on one side of a share, below which resamples understate its noise
_SHARES = {
    "sensitivity": ("true_positives", "false_negatives"),
    "specificity": ("true_negatives", "false_positives"),
    "ppv": ("true_positives", "false_positives"),
    "npv": ("true_negatives", "false_negatives"),
}


def measure_risks(
    odds: np.ndarray, positive: np.ndarray, codes: np.ndarray, thresholds: np.ndarray, resamples: int, seed: int
) -> tuple[dict[str, Any], Curves]:
    """JSON values, with None for what these cases cannot give, and the curves. `odds` are log-odds in float64."""
    codes = np.unique(codes, return_inverse=True)[1]
    levels, level = np.unique(odds, return_inverse=True)
    exact = _tally(levels, level, positive, [np.ones(len(odds))])
    resampled = _resampled(odds, positive, codes, thresholds, resamples, seed)
    fewest = min(len(np.unique(codes[side])) for side in (positive, ~positive))
    reliable = resampled if fewest >= FEWEST_UNITS else None
    curves, overall = curves_of(exact, reliable), exact.overall()
    samples = {} if reliable is None else reliable.overall()
    intervals = {name: _ends(samples.get(name)) for name in overall}
    rows, positives, expected = len(odds), int(positive.sum()), float(expit(odds).sum())
    worth = (codes.max() + 1) / rows  # the least that a row can be worth
    if reliable is None and resampled is not None and expected > 0:
        intervals["observed_to_expected"] = [_plain(x * rows / expected) for x in _wilson(positives, rows, worth)]
    figures: dict[str, Any] = {"rows": rows, "positives": positives, "expected": expected}
    figures |= {name: _plain(value[0]) for name, value in overall.items()}
    return figures | {
        "average_gap": curves.smooth and curves.smooth.average_gap,
        "curve_departs": bool(curves.smooth and curves.smooth.departs),
        "intervals": intervals,
        "thresholds": _at_thresholds(exact, resampled, thresholds, worth),
    }, curves


def _tally(odds: np.ndarray, cell: np.ndarray, positive: np.ndarray, weights: Any) -> Tally:
    index = cell + len(odds) * ~positive
    return Tally(odds, *np.split(np.array([np.bincount(index, x, 2 * len(odds)) for x in weights]), 2, axis=1))


def _resampled(
    odds: np.ndarray, positive: np.ndarray, codes: np.ndarray, thresholds: np.ndarray, resamples: int, seed: int
) -> Tally | None:
    """Risks are pooled into narrow cells that span no threshold, so a resample costs one pass over the rows."""
    if codes.max() + 1 < FEWEST_UNITS:
        return None
    # Cells also end where the two outcomes begin and cease to overlap, which decides whether there is a slope.
    extremes = [np.sort(odds[side])[[0, -1]] for side in (positive, ~positive) if side.any()]
    grids = np.quantile(odds, np.arange(_CELLS) / _CELLS), np.linspace(odds.min(), odds.max(), _CELLS)
    edges = np.unique(np.concatenate([*grids, *extremes, cuts_of(thresholds)]))
    cell = np.unique(np.searchsorted(edges, odds, "right"), return_inverse=True)[1]
    weights = (x for x, _ in itertools.islice(resampled_weights(codes, None, seed), resamples))
    return _tally(np.bincount(cell, odds) / np.bincount(cell), cell, positive, weights)


def _at_thresholds(exact: Tally, resampled: Tally | None, thresholds: np.ndarray, worth: float) -> list[dict[str, Any]]:
    def measures(tally: Tally) -> dict[str, np.ndarray]:
        counts = tally.confusion(thresholds)
        shares = {name: quotient(counts[hit], counts[hit] + counts[miss]) for name, (hit, miss) in _SHARES.items()}
        return shares | {"net_benefit": tally.net_benefit(thresholds)}

    confusion, values = exact.confusion(thresholds), measures(exact)
    samples = None if resampled is None else measures(resampled)
    prevalence, found = exact.positives.sum() / exact.cases.sum(), []
    for t, threshold in enumerate(thresholds.tolist()):
        counts = {name: round(x[0, t]) for name, x in confusion.items()}
        intervals = {name: _ends(samples[name][:, t] if samples else None) for name in values}
        for name, (hit, miss) in _SHARES.items():
            if min(counts[hit], counts[miss]) < _FEW and None not in intervals[name]:
                ends = [*intervals[name], *_wilson(counts[hit], counts[hit] + counts[miss], worth)]
                intervals[name] = [min(ends), max(ends)]
        found.append(
            {"threshold": threshold, **counts}
            | {name: _plain(x[0, t]) for name, x in values.items()}
            | {"net_benefit_of_all": float((prevalence - threshold) / (1 - threshold)), "intervals": intervals}
        )
    return found


def _wilson(count: int, total: int, worth: float) -> list[float]:
    share, spread = count / total, _Z**2 / (worth * total)
    reach = np.sqrt(spread * share * (1 - share) + spread**2 / 4)
    return ((share + spread / 2 + np.array([-reach, reach])) / (1 + spread)).clip(0, 1).tolist()


def _ends(samples: np.ndarray | None) -> list[Any]:
    if samples is None or np.isnan(samples).all():
        return [None, None]
    return [_plain(end) for end in percentile_ends(samples, 0.95)]


def _plain(value: Any) -> float | None:
    return float(value) if np.isfinite(value) else None
