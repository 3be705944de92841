"""The metrics of the predicted class, with intervals from one set of resamples, so that changes are paired."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from calib_jax._core.guard import on_labelled
from calib_jax._core.numerics import bin_index, confidence
from calib_jax._core.types import Array, ArrayLike
from calib_jax._core.weights import percentile_ends
from calib_jax.metrics._scoring import row_brier, row_correct, row_nll
from calib_jax.predictions._evaluate.resampling import CONFIDENCE, MANY_UNITS, Estimate, Sample
from calib_jax.predictions._job.calibrated import wrong_and_right

REPORTED = ("accuracy", "balanced_accuracy", "nll", "brier", "ece")
REPORTED_OF_CONFIDENCE = ("accuracy", "balanced_accuracy", "confidence_nll", "confidence_brier", "ece")
_CLEAR = 3  # standard errors from 0, beyond which a bin's gap has a known sign
_FLOOR_DRAWS = 200
_FEW_OF_A_KIND = 10  # units, of a class or with a mistake
_HIGHEST = 1, 1, np.inf, 2  # of each metric but ECE


class TopClass(NamedTuple):
    metrics: dict[str, dict[str, Estimate]]  # by side, which may also be "change", and by name
    ece_floor: dict[str, float]  # by side
    num_bins: int
    resamples: int
    resamples_without_a_class: int


@dataclasses.dataclass(frozen=True)
class RowScores:
    """What the metrics need of each row. Resamples and subgroups then cost nothing for each class."""

    names: tuple[str, ...]  # of the metrics
    label: np.ndarray
    bin: np.ndarray
    correct: np.ndarray
    overconfidence: np.ndarray
    nll: np.ndarray
    brier: np.ndarray

    @classmethod
    def of(cls, logits: ArrayLike, labels: ArrayLike, num_bins: int, top_only: bool) -> "RowScores":
        padded = on_labelled(_columns, logits, labels, None, num_bins=num_bins, top_only=top_only)
        columns = (x[: np.size(labels)] for x in jax.device_get(padded))
        return cls(
            REPORTED_OF_CONFIDENCE if top_only else REPORTED,
            *(x.astype(float if x.dtype.kind == "f" else np.intp) for x in columns),
        )

    def take(self, rows: np.ndarray) -> "RowScores":
        return RowScores(self.names, *(column[rows] for name, column in vars(self).items() if name != "names"))

    def measure(self, weights: np.ndarray, num_bins: int = 0) -> tuple[dict[str, float], np.ndarray]:
        """The reported metrics, and each bin's signed part of the ECE."""
        shares = weights / weights.sum()
        right = shares * self.correct
        class_shares = np.bincount(self.label, shares)
        gaps = np.bincount(self.bin, shares * self.overconfidence, num_bins)
        recalls = np.bincount(self.label, right)[class_shares > 0] / class_shares[class_shares > 0]
        means = [(weights * column).sum() / weights.sum() for column in (self.correct, self.nll, self.brier)]
        values = means[0], recalls.mean(), means[1], means[2], np.abs(gaps).sum()
        return dict(zip(self.names, map(float, values), strict=True)), gaps


def _columns(logits: Array, labels: Array, _: Array, *, num_bins: int, top_only: bool) -> tuple[Array, ...]:
    level, correct = confidence(logits), row_correct(logits, labels)
    scored = (wrong_and_right(logits), correct.astype(labels.dtype)) if top_only else (logits, labels)
    return labels, bin_index(level, num_bins), correct, level - correct, row_nll(*scored), row_brier(*scored)


class _Gaps(NamedTuple):
    observed: np.ndarray  # [bins]
    noise: np.ndarray  # [resamples, bins]


def measure_top_class(sides: dict[str, RowScores], sample: Sample, num_bins: int) -> TopClass:
    def measure(weights: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        measured = {side: rows.measure(weights, num_bins) for side, rows in sides.items()}
        return {side: (np.array(list(metrics.values())), bins) for side, (metrics, bins) in measured.items()}

    names, observed = sides["before"].names, measure(sample.weights)
    floors = {side: _ece_floor(rows, sample) for side, rows in sides.items()}
    values = _with_change({side: metrics for side, (metrics, _) in observed.items()})
    resampled, without_a_class = sample.resampled(measure, sides["before"].label)
    if resampled is None:
        bare = {side: dict(zip(names, map(Estimate, x.tolist()), strict=True)) for side, x in values.items()}
        return TopClass(bare, floors, num_bins, 0, 0)
    gaps = {side: _Gaps(x, sample.stretch() * (resampled[side][1] - x)) for side, (_, x) in observed.items()}
    columns = _with_change({side: np.array([x.correct, x.nll, x.brier]) for side, x in sides.items()})
    thin, metrics = is_thin(list(sides.values()), sample), {}
    for side, samples in _with_change({side: resampled[side][0] for side in sides}).items():
        moves: list[Any] = [None] * 4
        if thin:
            right, nll, brier = columns[side]
            possible = (right.min(), right.max()) if side == "change" else (0, 1)
            recalls = _moves_of_recalls(right, sides["before"].label, sample, possible)
            moves = [
                moves_of_a_mean(right, sample, possible),
                recalls,
                *(moves_of_a_mean(x, sample) for x in (nll, brier)),
            ]
        metrics[side] = {
            name: sample.estimate(values[side][i], samples[:, i], moves[i], (-top if side == "change" else 0, top))
            for i, (name, top) in enumerate(zip(names[:-1], _HIGHEST, strict=True))
        }
        ece = _ece_change_ends(gaps["before"], gaps["after"]) if side == "change" else _ece_ends(gaps[side])
        metrics[side]["ece"] = Estimate(float(values[side][-1]), *ece)
    return TopClass(metrics, floors, num_bins, sample.resamples, without_a_class)


def is_thin(sides: list[RowScores], sample: Sample) -> bool:
    """Whether so few cases can carry a metric that its interval must allow for one more."""
    fewest = min(sample.fewest(sides[0].label), *(sample.fewest(side.correct > 0) for side in sides))
    return sample.is_weighted or sample.units < MANY_UNITS or fewest < _FEW_OF_A_KIND


def moves_of_a_mean(values: np.ndarray, sample: Sample, possible: tuple[float, float] | None = None) -> np.ndarray:
    """What one more of the heaviest cases adds to the mean of `values` [N], at either end of what is `possible`."""
    weight, mean = sample.heaviest.max(), np.average(values, weights=sample.weights)
    with np.errstate(invalid="ignore"):
        return (np.array(possible or (values.min(), values.max())) - mean) * weight / (len(values) + weight)


def _moves_of_recalls(right: np.ndarray, labels: np.ndarray, sample: Sample, possible: tuple[int, int]) -> np.ndarray:
    labels = np.unique(labels, return_inverse=True)[1]
    totals, weights = np.bincount(labels, sample.weights), np.zeros(labels.max() + 1)
    np.maximum.at(weights, labels, sample.heaviest)
    recalls = np.bincount(labels, sample.weights * right) / totals
    return (np.array(possible)[:, None] - recalls) * weights / (totals + weights) / len(totals)


def _with_change(sides: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    with np.errstate(invalid="ignore"):  # two infinite NLLs have no difference
        return sides | ({"change": sides["after"] - sides["before"]} if "after" in sides else {})


def _ece_floor(rows: RowScores, sample: Sample) -> float:
    """As `uncertainty.ece_floor`, with the weights."""
    chances, rng = rows.overconfidence + rows.correct, np.random.default_rng(sample.seed)
    gaps = (sample.weights * (chances - (rng.random(len(chances)) < chances)) for _ in range(_FLOOR_DRAWS))
    return float(np.mean([np.abs(np.bincount(rows.bin, gap)).sum() for gap in gaps]) / len(chances))


def _overshoot(gaps: _Gaps) -> tuple[np.ndarray, np.ndarray]:
    """For each resample's noise, the least and the most that it would add to a measured ECE.

    Noise adds to ECE even on average, so percentiles of resampled ECEs miss a small true one every time. A bin's
    noise moves |gap| by at least itself times the gap's sign, and by at most its size.
    """
    along = np.sign(gaps.observed) * gaps.noise
    clear = np.abs(gaps.observed) > _CLEAR * gaps.noise.std(axis=0)
    return along.sum(axis=1), np.where(clear, along, np.abs(gaps.noise)).sum(axis=1)


def _ends(estimate: float, least: np.ndarray, most: np.ndarray) -> np.ndarray:
    return estimate - np.array([percentile_ends(most, CONFIDENCE)[1], percentile_ends(least, CONFIDENCE)[0]])


def _ece_ends(gaps: _Gaps) -> list[float]:
    return _ends(np.abs(gaps.observed).sum(), *_overshoot(gaps)).clip(0, 1).tolist()


def _ece_change_ends(before: _Gaps, after: _Gaps) -> list[float]:
    (least_before, most_before), (least_after, most_after) = _overshoot(before), _overshoot(after)
    change = np.abs(after.observed).sum() - np.abs(before.observed).sum()
    ends = _ends(change, least_after - most_before, most_after - least_before)
    # Two ECEs differ by no more than their bins do, so a model that changes little gets a narrow interval.
    distances = np.abs(after.observed - before.observed).sum() + np.abs(after.noise - before.noise).sum(axis=1)
    widest = percentile_ends(distances, CONFIDENCE)[1]
    return ends.clip(-widest, widest).tolist()
