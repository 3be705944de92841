"""Dividing the rows by a column's values, or by bands of a number."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from calib_jax._core.tables import find_name
from calib_jax._core.words import either, option, setting
from calib_jax.predictions._evaluate.figures import Division
from calib_jax.predictions._read.cells import is_missing, numbers, tidy_label
from calib_jax.predictions._types import Predictions, column_text, place

_MOST_SUBGROUPS = 200


def by_value(predictions: Predictions, column: str) -> Division:
    """Values that differ only in letter case are one, under their commonest spelling."""
    spellings, spelling, counts = np.unique(column_text(predictions, column), return_inverse=True, return_counts=True)
    commonest = {spellings[i].casefold(): i for i in np.argsort(counts, kind="stable")}
    kept, codes = np.unique([commonest[name.casefold()] for name in spellings], return_inverse=True)
    names, codes = spellings[kept], codes[spelling]
    if len(names) > _MOST_SUBGROUPS:
        as_bands = either(command=setting(bands=column), python=setting(bands={column: None}))
        raise ValueError(
            f"Column {column!r} has {len(names):,} values. A subgroup column may have {_MOST_SUBGROUPS} at most. "
            f"If they are numbers, use {as_bands}."
        )
    return Division(names.tolist(), codes)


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


def by_band(predictions: Predictions, column: str, edges: Sequence[float] | None) -> Division:
    """A value on an edge goes above it. Without edges, they are the quartiles."""
    cells = column_text(predictions, column)
    values = numbers(cells)
    bad = np.isnan(values) & ~is_missing(cells)
    if bad.any() or np.isnan(values).all():
        raise ValueError(
            f"{place(predictions, column, int(bad.argmax()))} holds {cells[bad.argmax()]!r}, "
            f"but {option('bands')} needs numbers. Correct it, or use {option('subgroup')}."
        )
    if edges is None or not len(edges):
        edges = np.nanquantile(values, [0.25, 0.5, 0.75], method="higher").tolist()
    cuts = np.unique(np.asarray(edges, float))
    if not np.isfinite(cuts).all():
        raise ValueError(f"{option('bands')} needs finite edges for {column!r}, got {edges}.")
    inner = (f"{low:.10g} to under {high:.10g}" for low, high in itertools.pairwise(cuts))
    names = [f"under {cuts[0]:.10g}", *inner, f"{cuts[-1]:.10g} and over", ""]
    return Division(names, np.where(np.isnan(values), len(cuts) + 1, np.searchsorted(cuts, values, "right")))
