"""Dividing the rows by a column's values, or by bands of a number."""

import itertools
from collections.abc import Sequence

import numpy as np

from calib_jax._evaluation.evaluate import Division
from calib_jax._tables.cells import is_missing, numbers
from calib_jax.predictions._types import Predictions, column_text, place

_MOST_SUBGROUPS = 200


def by_value(predictions: Predictions, column: str) -> Division:
    """Values that differ only in letter case are one, under their commonest spelling."""
    spellings, spelling, counts = np.unique(column_text(predictions, column), return_inverse=True, return_counts=True)
    commonest = {spellings[i].casefold(): i for i in np.argsort(counts, kind="stable")}
    kept, codes = np.unique([commonest[name.casefold()] for name in spellings], return_inverse=True)
    names, codes = spellings[kept], codes[spelling]
    if len(names) > _MOST_SUBGROUPS:
        raise ValueError(
            f"Column {column!r} has {len(names):,} values. A subgroup column may have {_MOST_SUBGROUPS} at most. "
            f"If they are numbers, use --bands {column}."
        )
    return Division(names.tolist(), codes)


def by_band(predictions: Predictions, column: str, edges: Sequence[float] | None) -> Division:
    """A value on an edge goes above it. Without edges, they are the quartiles."""
    cells = column_text(predictions, column)
    values = numbers(cells)
    if (bad := np.isnan(values) & ~is_missing(cells)).any() or np.isnan(values).all():
        raise ValueError(
            f"{place(predictions, column, int(bad.argmax()))} holds {cells[bad.argmax()]!r}, "
            "but --bands needs numbers. Correct it, or use --subgroup."
        )
    if edges is None or not len(edges):
        edges = np.nanquantile(values, [0.25, 0.5, 0.75], method="higher").tolist()
    if not np.isfinite(cuts := np.unique(np.asarray(edges, float))).all():
        raise ValueError(f"--bands needs finite edges for {column!r}, got {edges}.")
    inner = (f"{low:.10g} to under {high:.10g}" for low, high in itertools.pairwise(cuts))
    names = [f"under {cuts[0]:.10g}", *inner, f"{cuts[-1]:.10g} and over", ""]
    return Division(names, np.where(np.isnan(values), len(cuts) + 1, np.searchsorted(cuts, values, "right")))
