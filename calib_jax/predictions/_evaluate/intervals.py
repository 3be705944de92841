"""95% intervals on the reported metrics, from one set of resamples, so that changes are paired."""

from typing import Any, NamedTuple

import numpy as np

from calib_jax._core.groups import percentile_ends
from calib_jax.predictions._evaluate.resampling import CONFIDENCE, Sample
from calib_jax.predictions._evaluate.row_scores import RowScores

_CLEAR = 3  # standard errors from 0, beyond which a bin's gap has a known sign


class _Gaps(NamedTuple):
    observed: np.ndarray  # [bins]
    noise: np.ndarray  # [resamples, bins]


def metric_intervals(sides: dict[str, RowScores], sample: Sample, num_bins: int) -> dict[str, Any]:
    def measure(weights: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        measured = {side: rows.measure(weights, num_bins) for side, rows in sides.items()}
        return {side: (np.array(list(metrics.values())), bins) for side, (metrics, bins) in measured.items()}

    names = sides["before"].names
    resampled, without_a_class = sample.resampled(measure, sides["before"].label)
    if resampled is None:
        unknown = {side: {name: [None, None] for name in names} for side in [*sides, *["change"] * ("after" in sides)]}
        return {"intervals": unknown, "resamples": 0, "resamples_without_a_class": 0}
    samples = {side: resampled[side][0] for side in sides}
    gaps = {side: _Gaps(bins, resampled[side][1] - bins) for side, (_, bins) in measure(sample.weights).items()}
    ece = {side: _ece_ends(x) for side, x in gaps.items()}
    if "after" in sides:
        samples["change"] = samples["after"] - samples["before"]
        ece["change"] = _ece_change_ends(gaps["before"], gaps["after"])
    intervals = {
        side: dict(zip(names, np.transpose(percentile_ends(x, CONFIDENCE)).tolist(), strict=True)) | {"ece": ece[side]}
        for side, x in samples.items()
    }
    return {"intervals": intervals, "resamples": sample.resamples, "resamples_without_a_class": without_a_class}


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
