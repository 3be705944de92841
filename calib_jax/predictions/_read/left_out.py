"""Which rows are left out on request, and why."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from calib_jax.predictions._read.cells import is_missing
from calib_jax.predictions._read.source import Source


class LeftOut(NamedTuple):
    kept: np.ndarray  # these three are positions of rows
    unlabelled: np.ndarray  # that do have scores
    unscored: np.ndarray
    counts: dict[str, int]  # by reason, where there are any
    notes: list[str]


def lacks_label(source: Source) -> np.ndarray:
    if source.labels is None:
        return np.zeros(source.values.shape[1], bool)
    return is_missing(source.labels.cells, source.class_names)


def rows_left_out(sources: Sequence[Source], *, drop_missing: bool, allow_unlabelled: bool) -> LeftOut:
    """The sources' rows are in one order, and what any of them lacks is left out of all."""
    rows = sources[0].values.shape[1]
    reasons: dict[str, np.ndarray] = {}
    no_score = np.zeros(rows, bool)
    if not allow_unlabelled:
        for labels in filter(None, (source.labels for source in sources)):
            for value, marks in labels.dropped.items():
                reason = f"with the label {value!r}"
                reasons[reason] = marks | reasons.get(reason, False)
        if drop_missing:
            reasons["without a label"] = np.any([lacks_label(source) for source in sources], axis=0)
    if drop_missing:
        no_score = np.any([np.isnan(source.values).any(axis=(0, 2)) for source in sources], axis=0)
        reasons["without a score"] = no_score

    dropped = np.zeros(rows, bool)
    for reason, marks in reasons.items():  # a row counts once, for its first reason
        reasons[reason], dropped = marks & ~dropped, dropped | marks
    counts = {reason: int(marks.sum()) for reason, marks in reasons.items()}
    parts = [f"{count:,} {reason}" for reason, count in counts.items()]
    why = " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
    if dropped.all():
        raise ValueError(f"{sources[0].path} has no row with both a score and a label: it has {why}.")
    return LeftOut(
        kept=np.flatnonzero(~dropped),
        unlabelled=np.flatnonzero(dropped & ~no_score),
        unscored=np.flatnonzero(reasons.get("without a score", no_score)),
        counts={reason: count for reason, count in counts.items() if count},
        notes=[f"Dropped {dropped.sum():,} of {rows:,} rows: {why}."] if reasons else [],
    )
