"""The risk of the positive classes in one set of cases: its figures with 95% intervals, and its curves."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, log_expit, logit

from calib_jax._core.guard import on_logits
from calib_jax._core.numerics import log_odds_of
from calib_jax._core.weights import FEWEST_UNITS, percentile_ends
from calib_jax.metrics._risks import CERTAIN
from calib_jax.predictions._evaluate.resampling import CONFIDENCE, MANY_UNITS, Estimate, Sample, plain

_ROUNDING = 1e-6  # of float32 log-odds
_NEWTON_STEPS, _HALVINGS = 50, 30
_CELLS = 48  # of equal counts, as many of equal widths, and as many again of equal counts of the rarer outcome
_FAR = 20  # log-odds beyond which cells need not be narrow
_FEW = 10  # cases on one side of a share, below which resamples understate its noise
_ENDS = 0.03, 0.97  # among an outcome's risks, where one more case of it is tried
_RANGES = {"auroc": (0, 1), "observed_to_expected": (0, np.inf), "brier": (0, 1)}
_ALL_BUT_CERTAIN, _FLOOR_MATTERS = 6.9, 0.1
# Each is the share of the first count in both.
_SHARES = {
    "sensitivity": ("true_positives", "false_negatives"),
    "specificity": ("true_negatives", "false_positives"),
    "ppv": ("true_positives", "false_positives"),
    "npv": ("true_negatives", "false_negatives"),
}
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
    departure: float  # from the diagonal, in standard errors, where that is most


class Curves(NamedTuple):
    smooth: Smooth | None
    tenths: np.ndarray  # [2, up to 10]: the mean risk and the observed rate
    histogram: np.ndarray  # [2, bins]: positives and negatives by risk
    histogram_edges: np.ndarray  # they end just above nearly all of the risks
    roc: np.ndarray | None  # [2, points]: 1 - specificity and sensitivity
    net_benefit: np.ndarray  # at DECISION_THRESHOLDS


@dataclasses.dataclass(frozen=True)
class AtThreshold:
    """What comes of treating the cases whose risk is at least `threshold`. Counts are weighted."""

    threshold: float
    true_positives: int
    false_positives: int
    false_negatives: int
    true_negatives: int
    sensitivity: Estimate
    specificity: Estimate
    ppv: Estimate
    npv: Estimate
    net_benefit: Estimate
    net_benefit_of_all: float


@dataclasses.dataclass(frozen=True)
class Risks:
    rows: int
    positives: int
    observed: float  # their weighted count
    expected: float
    prevalence: float
    auroc: Estimate
    observed_to_expected: Estimate
    intercept: Estimate
    slope: Estimate
    brier: Estimate
    brier_of_prevalence: float
    slope_with_milder_extremes: float | None
    average_gap: float | None
    curve_departs: bool
    thresholds: list[AtThreshold]
    _curves: Curves


def cuts_of(thresholds: np.ndarray) -> np.ndarray:
    """The lowest log-odds that count as at or above each threshold."""
    odds = logit(thresholds)
    return odds - _ROUNDING * np.maximum(np.abs(odds), 1)


def quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """NaN where `b` is 0."""
    return a / np.where(b > 0, b, np.nan)


class Tally(NamedTuple):
    """Every measure has one value for each of the B samples. It is NaN or infinite where there is none."""

    odds: np.ndarray  # [K] log-odds, rising
    positives: np.ndarray  # [B, K]
    negatives: np.ndarray

    @property
    def cases(self) -> np.ndarray:
        return self.positives + self.negatives

    def overall(self) -> dict[str, np.ndarray]:
        return {
            "auroc": self.auroc(),
            "observed_to_expected": quotient(self.positives.sum(axis=1), self.cases @ expit(self.odds)),
            "intercept": self._intercept(),
            "slope": self._slope(),
            "brier": self.brier(),
        }

    def auroc(self) -> np.ndarray:
        outranked = np.cumsum(self.negatives, axis=1) - self.negatives / 2
        pairs = self.positives.sum(axis=1) * self.negatives.sum(axis=1)
        return quotient((self.positives * outranked).sum(axis=1), pairs)

    def brier(self) -> np.ndarray:
        """The mean squared error of the one risk, as clinicians compute it."""
        errors = self.positives @ expit(-self.odds) ** 2 + self.negatives @ expit(self.odds) ** 2
        return errors / self.cases.sum(axis=1)

    def confusion(self, thresholds: np.ndarray) -> dict[str, np.ndarray]:
        """[B, T] counts, when cases at or above a threshold are treated."""
        first = np.searchsorted(self.odds, cuts_of(thresholds))
        positives, negatives = (
            np.pad(np.cumsum(x, axis=1), ((0, 0), (1, 0))) for x in (self.positives, self.negatives)
        )
        return {
            "true_positives": positives[:, -1:] - positives[:, first],
            "false_positives": negatives[:, -1:] - negatives[:, first],
            "false_negatives": positives[:, first],
            "true_negatives": negatives[:, first],
        }

    def net_benefit(self, thresholds: np.ndarray) -> np.ndarray:
        """[B, T]: true positives a case, less false ones at the threshold's odds (Vickers and Elkin, 2006)."""
        counts, harm = self.confusion(thresholds), thresholds / (1 - thresholds)
        return (counts["true_positives"] - harm * counts["false_positives"]) / self.cases.sum(axis=1, keepdims=True)

    def regression(self, features: np.ndarray, ridge: np.ndarray | float) -> np.ndarray:
        """[B, D] coefficients of a logistic model on `features` [K, D] of a scale near 1, by damped Newton steps."""
        cases, width = self.cases, features.shape[1]
        pairs, penalty = (features[:, :, None] * features[:, None]).reshape(-1, width**2), ridge * np.eye(width)

        def loss(coefficients: np.ndarray) -> np.ndarray:
            logits = coefficients @ features.T
            fit = (self.negatives * logits - cases * log_expit(logits)).sum(axis=1)
            return fit + (ridge * coefficients**2).sum(axis=1) / 2

        found = np.zeros((len(cases), width))
        lowest = loss(found)
        for _ in range(_NEWTON_STEPS):
            risk = expit(found @ features.T)
            slope = (cases * risk - self.positives) @ features + ridge * found
            curvature = ((cases * risk * (1 - risk)) @ pairs).reshape(-1, width, width) + penalty
            step = np.linalg.solve(curvature, slope[..., None])[..., 0]
            if (step * slope).sum(axis=1).max() < 1e-7:
                return found - step
            for _ in range(_HALVINGS):
                reached = loss(found - step)
                worse = reached > lowest + 1e-9 * (1 + lowest)
                if not worse.any():
                    break
                step[worse] /= 2
            found, lowest = found - step, reached
        return found

    def _intercept(self) -> np.ndarray:
        """The shift of the log-odds after which expected equals observed, by bisection."""
        cases, observed = self.cases, self.positives.sum(axis=1)
        centre = logit(observed / cases.sum(axis=1))
        low, width = centre - self.odds[-1], self.odds[-1] - self.odds[0]
        while width > 1e-6:
            width /= 2
            low = low + width * ((cases * expit(self.odds + (low + width)[:, None])).sum(axis=1) < observed)
        return low + width / 2

    def _slope(self) -> np.ndarray:
        def span(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            seen = counts > 0
            return np.where(seen, self.odds, np.inf).min(axis=1), np.where(seen, self.odds, -np.inf).max(axis=1)

        lowest_positive, highest_positive = span(self.positives)
        lowest_negative, highest_negative = span(self.negatives)
        # Where the positives lie wholly above or below the negatives, no slope is steep enough.
        above, below = lowest_positive >= highest_negative, highest_positive <= lowest_negative
        slopes = np.where(above & below, np.nan, np.where(above, np.inf, -np.inf))
        overlap = ~above & ~below
        if overlap.any():
            scale = self.odds.std()
            features = np.stack([np.ones_like(self.odds), (self.odds - self.odds.mean()) / scale], axis=1)
            fitted = Tally(self.odds, self.positives[overlap], self.negatives[overlap]).regression(features, 1e-9)
            slopes[overlap] = fitted[:, 1] / scale
        return slopes


def odds_of(log_probs: np.ndarray, positive: tuple[int, ...]) -> np.ndarray:
    return np.asarray(on_logits(log_odds_of, log_probs, classes=positive), float).clip(-CERTAIN, CERTAIN)


def measure_risks(odds: np.ndarray, positive: np.ndarray, sample: Sample, thresholds: np.ndarray) -> Risks:
    """`odds` are log-odds [N] in float64, and `positive` says which cases are."""
    exact = exact_tally(odds, positive, sample.weights)
    cell_odds, cell = _cells(odds, positive, thresholds)
    count = counter(cell, positive)
    counts, _ = sample.resampled(count)
    resampled = None if counts is None else Tally(cell_odds, *counts)
    pooled, fewest = Tally(cell_odds, *(x[None] for x in count(sample.weights))), sample.fewest(positive)
    more = (
        _with_one_more(pooled, cell, positive, sample, thresholds)
        if sample.is_weighted or fewest < MANY_UNITS
        else None
    )
    reliable = resampled if fewest >= FEWEST_UNITS else None
    curves, overall = _curves_of(exact, reliable, more), exact.overall()
    estimates = {name: Estimate(plain(value[0])) for name, value in overall.items()}
    rows, observed, expected = len(odds), float(sample.weights @ positive), float(sample.weights @ expit(odds))
    if reliable is not None:
        in_cells, moved = pooled.overall(), more and more.overall()
        for name, samples in reliable.overall().items():
            value, centre = overall[name][0], in_cells[name][0]
            with np.errstate(invalid="ignore"):
                moves = moved and moved[name] - centre
                # The resamples are moved by what pooling the cases into cells did to the estimate.
                samples = samples + np.nan_to_num(value - centre, posinf=0, neginf=0)
            estimates[name] = sample.estimate(value, samples, moves, _RANGES.get(name, (-np.inf, np.inf)))
    elif resampled is not None and expected > 0:
        ends = np.array(sample.share(positive).interval(CONFIDENCE)) * rows / expected
        estimates["observed_to_expected"] = Estimate(estimates["observed_to_expected"].value, *map(plain, ends))
    return Risks(
        rows=rows,
        positives=int(positive.sum()),
        observed=observed,
        expected=expected,
        prevalence=observed / rows,
        **estimates,
        brier_of_prevalence=observed / rows * (1 - observed / rows),
        slope_with_milder_extremes=_slope_with_milder_extremes(odds, positive, sample, estimates["slope"].value),
        average_gap=curves.smooth.average_gap if curves.smooth else None,
        curve_departs=bool(curves.smooth and curves.smooth.departure > _CLEAR),
        thresholds=_at_thresholds(exact, resampled, more, thresholds, odds, positive, sample),
        _curves=curves,
    )


def exact_tally(odds: np.ndarray, positive: np.ndarray, weights: np.ndarray) -> Tally:
    levels, level = np.unique(odds, return_inverse=True)
    return Tally(levels, *(x[None] for x in counter(level, positive)(weights)))


def _cells(odds: np.ndarray, positive: np.ndarray, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pool the cases into narrow cells that span no threshold, so that a resample costs one pass over the rows.

    Returns each cell's mean log-odds, and each row's cell.
    """
    sides = sorted((odds[side] for side in (positive, ~positive) if side.any()), key=len)
    steps = np.arange(_CELLS) / _CELLS
    lowest, highest = np.clip([odds.min(), odds.max()], -_FAR, _FAR)
    grids = np.quantile(odds, steps), np.quantile(sides[0], steps), np.linspace(lowest, highest, _CELLS)
    # Cells also end where the two outcomes begin and cease to overlap, which decides whether there is a slope.
    extremes = [[side.min(), side.max()] for side in sides]
    edges = np.unique(np.concatenate([*grids, *extremes, cuts_of(thresholds)]))
    cell = np.unique(np.searchsorted(edges, odds, "right"), return_inverse=True)[1]
    return np.bincount(cell, odds) / np.bincount(cell), cell


def counter(cell: np.ndarray, positive: np.ndarray) -> Callable[[np.ndarray], tuple[np.ndarray, ...]]:
    """From row weights to each cell's positives and negatives."""
    size = cell.max() + 1
    index = cell + size * ~positive
    return lambda weights: tuple(np.bincount(index, weights, 2 * size).reshape(2, size))


def _with_one_more(
    tally: Tally, cell: np.ndarray, positive: np.ndarray, sample: Sample, thresholds: np.ndarray
) -> Tally:
    """A sample for each kind of case that `tally` could have had one more of: of either outcome, at several risks."""
    size, sides = len(tally.odds), (positive, ~positive)
    in_cell = np.zeros(size)
    np.maximum.at(in_cell, cell, sample.weights)
    lightest = np.array([sample.weights[side].min(initial=np.inf) for side in sides])
    heaviest = np.array([sample.weights[side].max(initial=0) for side in sides])
    # Cases that were picked by their outcome weigh as that outcome does. Otherwise they weigh as others of their risk.
    is_by_outcome = heaviest.all() and (heaviest[::-1] < lightest).any()
    everyone = tally.cases[0] / tally.cases.sum()
    usual = np.searchsorted(np.cumsum(everyone), 0.5), *np.searchsorted(tally.odds, cuts_of(thresholds))
    added = []
    for i, (side, counts) in enumerate(zip(sides, (tally.positives[0], tally.negatives[0]), strict=True)):
        rows_a_unit = max(side.sum(), 1) / max(len(np.unique(sample.codes[side])), 1)
        weights = rows_a_unit * (np.full(size, heaviest[i]) if is_by_outcome else in_cell)
        # Where cases of this outcome lie, if one more could lie anywhere.
        ends = np.quantile(np.arange(size), _ENDS, weights=counts + weights.max() * everyone, method="inverted_cdf")
        for place in np.union1d(ends, usual).clip(max=size - 1):
            added.append(np.zeros((2, size)))
            added[-1][i, place] = weights[place]
    positives, negatives = np.swapaxes(added, 0, 1)
    return Tally(tally.odds, tally.positives + positives, tally.negatives + negatives)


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
    more: Tally | None,
    thresholds: np.ndarray,
    odds: np.ndarray,
    positive: np.ndarray,
    sample: Sample,
) -> list[AtThreshold]:
    def measures(tally: Tally) -> dict[str, np.ndarray]:
        counts = tally.confusion(thresholds)
        shares = {name: quotient(counts[hit], counts[hit] + counts[miss]) for name, (hit, miss) in _SHARES.items()}
        return shares | {"net_benefit": tally.net_benefit(thresholds)}

    confusion, values = exact.confusion(thresholds), measures(exact)
    samples = None if resampled is None else measures(resampled)
    moves = None if more is None else more.net_benefit(thresholds) - values["net_benefit"]
    prevalence, found = exact.positives.sum() / exact.cases.sum(), []
    for t, threshold in enumerate(thresholds.tolist()):
        treated = odds >= cuts_of(thresholds)[t]
        kinds = {
            "true_positives": treated & positive,
            "false_positives": treated & ~positive,
            "false_negatives": ~treated & positive,
            "true_negatives": ~treated & ~positive,
        }
        estimates = {}
        for name, x in values.items():
            own = None if moves is None or name in _SHARES else moves[:, t]
            estimates[name] = sample.estimate(x[0, t], samples[name][:, t] if samples else None, own)
        for name, (hit, miss) in _SHARES.items():
            # No resample holds a kind of case that the sample lacks, or holds too seldom for its weight.
            is_thin = more is not None or min(kinds[hit].sum(), kinds[miss].sum()) < _FEW * len(odds) / sample.units
            value, low, high = estimates[name]
            if is_thin and low is not None and high is not None:
                ends = [low, high, *sample.share(kinds[hit], kinds[hit] | kinds[miss]).interval(CONFIDENCE)]
                estimates[name] = Estimate(value, min(ends), max(ends))
        counts = {name: round(x[0, t]) for name, x in confusion.items()}
        of_all = net_benefit_of_all(float(prevalence), threshold)
        found.append(AtThreshold(threshold, **counts, **estimates, net_benefit_of_all=of_all))  # type: ignore[arg-type]
    return found


def net_benefit_of_all(prevalence: float, thresholds: Any) -> Any:
    return (prevalence - thresholds) / (1 - thresholds)


def _curves_of(exact: Tally, resampled: Tally | None, more: Tally | None) -> Curves:
    risk, cases, positives, negatives = expit(exact.odds), exact.cases[0], exact.positives[0], exact.negatives[0]
    reach = np.quantile(risk, 0.998, weights=cases, method="inverted_cdf")
    edges = np.linspace(0, min(1.05 * reach + 1e-6, 1), 51)
    return Curves(
        smooth=_smooth(exact, resampled, more),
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


def _smooth(exact: Tally, resampled: Tally | None, more: Tally | None) -> Smooth | None:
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
        return Smooth(expit(grid), expit(fitted), None, gap, 0.0)
    samples = curve(resampled, grid)
    moves = np.zeros_like(samples[:1]) if more is None else curve(more, grid) - fitted
    down, up = moves.min(axis=0, initial=0), moves.max(axis=0, initial=0)
    low, high = np.add(percentile_ends(samples, CONFIDENCE), [down, up])
    error = samples.std(axis=0) + np.where(fitted > grid, -down, up) + _ROUNDING
    inner = (knots[0] <= grid) & (grid <= knots[-1])
    departure = float((np.abs(fitted - grid) / error)[inner].max(initial=0))
    return Smooth(expit(grid), expit(fitted), (expit(low), expit(high)), gap, departure)


def _spline(odds: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """1, the log-odds, and terms that are cubic between the knots and straight beyond them."""
    x, knots = ((values - knots[0]) / (knots[-1] - knots[0]) for values in (odds, knots))
    cubes = (np.maximum(x[:, None] - knots[:-1], 0) ** 3 - np.maximum(x[:, None] - 1, 0) ** 3) / (1 - knots[:-1])
    return np.column_stack([np.ones_like(x), x - 0.5, cubes[:, :-1] - cubes[:, -1:]])
