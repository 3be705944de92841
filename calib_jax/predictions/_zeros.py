"""How a model reads a probability of 0 in a file.

A zero is raised to a floor, just below the smallest probability of the file. A model keeps the floor of its validation
file and reads every later file by it, so that a row's result does not depend on the other rows.
"""

import dataclasses
import math
from typing import TYPE_CHECKING

import numpy as np

from calib_jax.predictions._read.kinds import finest_gaps, zero_floor
from calib_jax.predictions._types import Predictions

if TYPE_CHECKING:
    from calib_jax.predictions._job.calibrated import Calibrated


def finest_gaps_of(model: "Calibrated") -> tuple[float, ...]:
    """The gaps that set the model's floor. One that stores none gets the default."""
    return getattr(model, "finest_gaps", ()) or finest_gaps(np.zeros((1, 1, len(model.class_names))))


def with_floor_of(model: "Calibrated", predictions: Predictions) -> Predictions:
    """Move the zeros from the floor at which they were read to the model's."""
    classes, fitted_classes = len(predictions.class_names), len(model.class_names)
    finest = finest_gaps_of(model)
    if predictions.top_only and fitted_classes > 1:
        # The other classes share what a confidence of 1 leaves, and their number depends on the file's rows.
        finest = (finest[0] + math.log((1 - 1 / fitted_classes) / (1 - 1 / classes)),)
    elif fitted_classes not in (0, classes):
        return predictions  # which the model will refuse
    if predictions.finest_gaps in ((), finest):
        return predictions

    def is_zero(logits: np.ndarray) -> np.ndarray:
        return logits == zero_floor(logits, predictions.finest_gaps)

    def moved(logits: np.ndarray) -> np.ndarray:
        return np.where(is_zero(logits), zero_floor(logits, finest), logits)

    logits, unlabelled, notes = predictions.logits, predictions.unlabelled_logits, predictions.notes
    if is_zero(logits).any():
        logits = moved(logits)
        finer = np.sum(np.isfinite(logits) & (logits < zero_floor(logits, finest)))
        if finer:
            notes += (f"{finer:,} probabilities are smaller than the number that the model takes a zero for.",)
    return dataclasses.replace(
        predictions,
        logits=logits,
        unlabelled_logits=None if unlabelled is None else moved(unlabelled),
        finest_gaps=finest,
        notes=notes,
    )
