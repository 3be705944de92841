"""Whether there are rows enough to fit each class."""

import jax

from calib_jax._core.labels import class_counts
from calib_jax._core.numerics import as_counts
from calib_jax._core.status import Status, status_if
from calib_jax._core.types import Array

_FEWEST_ON_AVERAGE, _FEWEST_OF_ANY = 10, 5


def few_rows_status(labels: Array, weights: Array, num_classes: int) -> Array:
    counts = class_counts(as_counts(jax.lax.stop_gradient(weights)), labels, num_classes).round(2)
    return status_if((counts.mean() < _FEWEST_ON_AVERAGE) | (counts.min() < _FEWEST_OF_ANY), Status.FEW_ROWS)
