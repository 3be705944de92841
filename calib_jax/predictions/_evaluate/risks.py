"""The figures on the risk of the positive classes for one set of cases, with 95% intervals."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import expit

from calib_jax._core.audit import rate_among
from calib_jax._core.groups import FEWEST_UNITS
from calib_jax._core.guard import on_logits
from calib_jax._core.numerics import log_odds_of
from calib_jax.metrics._risks import CERTAIN
from calib_jax.predictions._evaluate.curves import Curves, curves_of
from calib_jax.predictions._evaluate.resampling import CONFIDENCE, Sample, ends, plain
from calib_jax.predictions._evaluate.tally import Tally, cuts_of, quotient

_CELLS = 48  # of equal counts, as many of equal widths, and as many again of equal counts of the rarer outcome
_FAR = 20  # log-odds beyond which cells need not be narrow
_FEW = 5  # cases on one side of a share, below which resamples understate its noise
_ALL_BUT_CERTAIN, _FLOOR_MATTERS = 6.9, 0.1
# Each is the share of the first count in both.
_SHARES = {
    "sensitivity": ("true_positives", "false_negatives"),
    "specificity": ("true_negatives", "false_positives"),
    "ppv": ("true_positives", "false_positives"),
    "npv": ("true_negatives", "false_negatives"),
}


def odds_of(log_probs: np.ndarray, positive: tuple[int, ...]) -> np.ndarray:
    return np.asarray(on_logits(log_odds_of, log_probs, classes=positive), float).clip(-CERTAIN, CERTAIN)


def measure_risks(
    odds: np.ndarray, positive: np.ndarray, sample: Sample, thresholds: np.ndarray
) -> tuple[dict[str, Any], Curves]:
    """JSON values, with None for what these cases cannot give, and the curves. `odds` are log-odds in float64."""
    exact = exact_tally(odds, positive, sample.weights)
    cell_odds, count = _cells(odds, positive, thresholds)
    counts, _ = sample.resampled(count)
    resampled = None if counts is None else Tally(cell_odds, *counts)
    fewest = min(len(np.unique(sample.codes[side])) for side in (positive, ~positive))
    reliable = resampled if fewest >= FEWEST_UNITS else None
    curves, overall = curves_of(exact, reliable), exact.overall()
    intervals: dict[str, Any] = {name: [None, None] for name in overall}
    if reliable is not None:
        pooled = Tally(cell_odds, *(x[None] for x in count(sample.weights))).overall()
        intervals = {name: _around(overall[name], pooled[name], x) for name, x in reliable.overall().items()}
    rows, observed, expected = len(odds), float(sample.weights @ positive), float(sample.weights @ expit(odds))
    if reliable is None and resampled is not None and expected > 0:
        share = rate_among(np.ones(rows, bool), positive, sample.codes, sample.weights)
        intervals["observed_to_expected"] = [plain(x * rows / expected) for x in share.interval(CONFIDENCE)]
    figures: dict[str, Any] = {"rows": rows, "positives": int(positive.sum()), "observed": observed}
    figures |= {"expected": expected, "prevalence": observed / rows}
    figures |= {name: plain(value[0]) for name, value in overall.items()}
    return figures | {
        "brier_of_prevalence": observed / rows * (1 - observed / rows),
        "slope_with_milder_extremes": _slope_with_milder_extremes(odds, positive, sample, figures["slope"]),
        "average_gap": curves.smooth and curves.smooth.average_gap,
        "curve_departs": bool(curves.smooth and curves.smooth.departs),
        "intervals": intervals,
        "thresholds": _at_thresholds(exact, resampled, thresholds, odds, positive, sample),
    }, curves


def exact_tally(odds: np.ndarray, positive: np.ndarray, weights: np.ndarray) -> Tally:
    levels, level = np.unique(odds, return_inverse=True)
    return Tally(levels, *(x[None] for x in counter(level, positive)(weights)))


def _cells(odds: np.ndarray, positive: np.ndarray, thresholds: np.ndarray) -> tuple[np.ndarray, Callable]:
    """Pool the cases into narrow cells that span no threshold, so that a resample costs one pass over the rows.

    Returns each cell's mean log-odds, and the `counter` of these cells.
    """
    sides = sorted((odds[side] for side in (positive, ~positive) if side.any()), key=len)
    steps = np.arange(_CELLS) / _CELLS
    lowest, highest = np.clip([odds.min(), odds.max()], -_FAR, _FAR)
    grids = np.quantile(odds, steps), np.quantile(sides[0], steps), np.linspace(lowest, highest, _CELLS)
    # Cells also end where the two outcomes begin and cease to overlap, which decides whether there is a slope.
    extremes = [[side.min(), side.max()] for side in sides]
    edges = np.unique(np.concatenate([*grids, *extremes, cuts_of(thresholds)]))
    cell = np.unique(np.searchsorted(edges, odds, "right"), return_inverse=True)[1]
    return np.bincount(cell, odds) / np.bincount(cell), counter(cell, positive)


def counter(cell: np.ndarray, positive: np.ndarray) -> Callable[[np.ndarray], tuple[np.ndarray, ...]]:
    """From row weights to each cell's positives and negatives."""
    size = cell.max() + 1
    index = cell + size * ~positive
    return lambda weights: tuple(np.bincount(index, weights, 2 * size).reshape(2, size))


def _around(exact: np.ndarray, pooled: np.ndarray, samples: np.ndarray) -> list[Any]:
    """The resamples' interval, moved by what pooling the cases into cells did to the estimate."""
    if not np.isfinite([exact, pooled]).all():
        return ends(samples)
    low, high = ends(samples + (exact - pooled))
    return [low if low is None else min(low, float(exact[0])), high if high is None else max(high, float(exact[0]))]


def _slope_with_milder_extremes(
    odds: np.ndarray, positive: np.ndarray, sample: Sample, slope: float | None
) -> float | None:
    """The slope with the most extreme risks moved to their neighbours, if they are all but certain and it matters.

    A risk of 0 or 1 has no log-odds. It was given a floor, whose depth can decide the slope.
    """
    levels = np.unique(odds)
    if slope is None or len(levels) < 4:
        return None
    low = levels[1] if abs(levels[0]) > _ALL_BUT_CERTAIN else levels[0]
    high = levels[-2] if abs(levels[-1]) > _ALL_BUT_CERTAIN else levels[-1]
    if (low, high) == (levels[0], levels[-1]):
        return None
    milder = plain(exact_tally(odds.clip(low, high), positive, sample.weights).overall()["slope"][0])
    return milder if milder is not None and abs(milder - slope) > _FLOOR_MATTERS * abs(slope) else None


def _at_thresholds(
    exact: Tally,
    resampled: Tally | None,
    thresholds: np.ndarray,
    odds: np.ndarray,
    positive: np.ndarray,
    sample: Sample,
) -> list[dict[str, Any]]:
    def measures(tally: Tally) -> dict[str, np.ndarray]:
        counts = tally.confusion(thresholds)
        shares = {name: quotient(counts[hit], counts[hit] + counts[miss]) for name, (hit, miss) in _SHARES.items()}
        return shares | {"net_benefit": tally.net_benefit(thresholds)}

    confusion, values = exact.confusion(thresholds), measures(exact)
    samples = None if resampled is None else measures(resampled)
    prevalence, found = exact.positives.sum() / exact.cases.sum(), []
    for t, threshold in enumerate(thresholds.tolist()):
        treated = odds >= cuts_of(thresholds)[t]
        kinds = {
            "true_positives": treated & positive,
            "false_positives": treated & ~positive,
            "false_negatives": ~treated & positive,
            "true_negatives": ~treated & ~positive,
        }
        intervals = {name: ends(samples[name][:, t] if samples else None) for name in values}
        for name, (hit, miss) in _SHARES.items():
            # No resample holds a kind of case that the sample lacks, or holds too seldom for its weight.
            is_thin = sample.is_weighted or min(kinds[hit].sum(), kinds[miss].sum()) < _FEW
            if is_thin and None not in intervals[name]:
                share = rate_among(kinds[hit] | kinds[miss], kinds[hit], sample.codes, sample.weights)
                both = [*intervals[name], *share.interval(CONFIDENCE)]
                intervals[name] = [min(both), max(both)]
        found.append(
            {"threshold": threshold}
            | {name: round(x[0, t]) for name, x in confusion.items()}
            | {name: plain(x[0, t]) for name, x in values.items()}
            | {"net_benefit_of_all": float((prevalence - threshold) / (1 - threshold)), "intervals": intervals}
        )
    return found
