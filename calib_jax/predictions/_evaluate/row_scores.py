"""What the metrics need of each row. Resamples and subgroups then cost nothing for each class."""

import dataclasses

import jax
import numpy as np

from calib_jax._core.guard import on_labelled
from calib_jax._core.numerics import bin_index, confidence
from calib_jax._core.types import Array, ArrayLike
from calib_jax.metrics._scoring import row_brier, row_correct, row_nll
from calib_jax.predictions._job.top_label import wrong_and_right

REPORTED = ("accuracy", "balanced_accuracy", "nll", "brier", "ece")
REPORTED_OF_CONFIDENCE = ("accuracy", "balanced_accuracy", "confidence_nll", "confidence_brier", "ece")


@dataclasses.dataclass(frozen=True)
class RowScores:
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
        class_shares, gaps = (
            np.bincount(self.label, shares),
            np.bincount(self.bin, shares * self.overconfidence, num_bins),
        )
        recalls = np.bincount(self.label, right)[class_shares > 0] / class_shares[class_shares > 0]
        means = [(weights * column).sum() / weights.sum() for column in (self.correct, self.nll, self.brier)]
        values = means[0], recalls.mean(), means[1], means[2], np.abs(gaps).sum()
        return dict(zip(self.names, map(float, values), strict=True)), gaps


def _columns(logits: Array, labels: Array, _: Array, *, num_bins: int, top_only: bool) -> tuple[Array, ...]:
    level, correct = confidence(logits), row_correct(logits, labels)
    scored = (wrong_and_right(logits), correct.astype(labels.dtype)) if top_only else (logits, labels)
    return (
        labels,
        bin_index(level, num_bins),
        correct,
        level - correct,
        row_nll(*scored),
        row_brier(*scored),
    )
