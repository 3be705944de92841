"""95% intervals on the reported metrics, from one set of resamples, so that changes are paired."""

import itertools
from typing import NamedTuple

import numpy as np

from calib_jax._core.resamples import percentile_ends, resampled_weights
from calib_jax._runtime.progress import progress_bar
from calib_jax.predictions._row_scores import RowScores

_CONFIDENCE = 0.95
_MANY_ROWS = 100_000
_CLEAR = 3  # standard errors from 0, beyond which a bin's gap has a known sign


class Resampled(NamedTuple):
    intervals: dict[str, dict[str, list[float]]]  # by side, then by metric
    total: int
    without_a_class: int


class _Gaps(NamedTuple):
    observed: np.ndarray  # [bins]
    noise: np.ndarray  # [resamples, bins]


def resamples_for(rows: int) -> int:
    return 1000 if rows <= _MANY_ROWS else 200


def resample(sides: dict[str, RowScores], codes: np.ndarray, num_bins: int, seed: int) -> Resampled:
    count, labels = resamples_for(len(codes)), sides["before"].label
    values: dict[str, list] = {side: [] for side in sides}
    bins: dict[str, list] = {side: [] for side in sides}
    without_a_class = 0
    with progress_bar("Resampling", count) as bar:
        for weights, lost_a_class in itertools.islice(resampled_weights(codes, labels, seed), count):
            for side, rows in sides.items():
                metrics, signed = rows.measure(weights, num_bins)
                values[side].append(list(metrics.values()))
                bins[side].append(signed)
            without_a_class += lost_a_class
            bar.update()
    samples = {side: np.array(x) for side, x in values.items()}
    observed = {side: rows.measure(np.ones(len(codes)), num_bins)[1] for side, rows in sides.items()}
    gaps = {side: _Gaps(x, np.array(bins[side]) - x) for side, x in observed.items()}
    ece = {side: _ece_ends(x) for side, x in gaps.items()}
    if "after" in sides:
        samples["change"] = samples["after"] - samples["before"]
        ece["change"] = _ece_change_ends(gaps["before"], gaps["after"])
    intervals = {
        side: dict(zip(sides["before"].names, np.transpose(percentile_ends(x, _CONFIDENCE)).tolist(), strict=True))
        | {"ece": ece[side]}
        for side, x in samples.items()
    }
    return Resampled(intervals, count, without_a_class)


def _overshoot(gaps: _Gaps) -> tuple[np.ndarray, np.ndarray]:
    """For each resample's noise, the least and the most that it would add to a measured ECE.

    Noise adds to ECE even on average, so percentiles of resampled ECEs miss a small true one every time. A bin's
    noise moves |gap| by at least itself times the gap's sign, and by at most its size.
    """
    along = np.sign(gaps.observed) * gaps.noise
    clear = np.abs(gaps.observed) > _CLEAR * gaps.noise.std(axis=0)
    return along.sum(axis=1), np.where(clear, along, np.abs(gaps.noise)).sum(axis=1)


def _ends(estimate: float, least: np.ndarray, most: np.ndarray) -> np.ndarray:
    return estimate - np.array([percentile_ends(most, _CONFIDENCE)[1], percentile_ends(least, _CONFIDENCE)[0]])


def _ece_ends(gaps: _Gaps) -> list[float]:
    return _ends(np.abs(gaps.observed).sum(), *_overshoot(gaps)).clip(0, 1).tolist()


def _ece_change_ends(before: _Gaps, after: _Gaps) -> list[float]:
    (least_before, most_before), (least_after, most_after) = _overshoot(before), _overshoot(after)
    change = np.abs(after.observed).sum() - np.abs(before.observed).sum()
    ends = _ends(change, least_after - most_before, most_after - least_before)
    # Two ECEs differ by no more than their bins do, so a model that changes little gets a narrow interval.
    distances = np.abs(after.observed - before.observed).sum() + np.abs(after.noise - before.noise).sum(axis=1)
    widest = percentile_ends(distances, _CONFIDENCE)[1]
    return ends.clip(-widest, widest).tolist()
