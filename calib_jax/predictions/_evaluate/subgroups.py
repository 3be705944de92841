"""Each row's stratum."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from calib_jax._core.tables import find_name
from calib_jax.predictions._read.cells import tidy_label
from calib_jax.predictions._types import Predictions, column_text


def strata_for(model: Any, predictions: Predictions) -> np.ndarray | None:
    """Each row's stratum as the model's sets spell it, if it was fitted with `coverage_by`."""
    column = getattr(model, "coverage_by", None)
    if not column:
        return None
    known = {name.casefold(): name for each in model.decisions for name in getattr(each, "strata", ())}
    if not known:
        return None
    if find_name(column, list(predictions.columns)) is None:
        raise ValueError(
            f"The model's sets keep their promise within each value of {column!r}, but {predictions._origin} has no "
            "such column. Add it."
        )
    return strata_in(predictions, column, known)


def strata_in(predictions: Predictions, column: str, known: Mapping[str, str]) -> np.ndarray:
    """Read each row's stratum, taking "A" and "a", or 3 and 3.0, as one. `known` maps folded names to spellings."""
    texts, text = np.unique(column_text(predictions, column), return_inverse=True)
    spellings = dict(known)
    return np.array([spellings.setdefault(name.casefold(), name) for name in map(tidy_label, texts.tolist())])[text]
