"""Predictions that come from no file."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from calib_jax._core.checks import as_labels, as_logits, raise_for_values, warn_if_probabilities
from calib_jax._core.tables import TEXT, listed
from calib_jax._core.tensors import without_tensor
from calib_jax._core.types import ArrayLike
from calib_jax._core.words import numbered
from calib_jax.predictions._job.cases import as_class_names, label_positions
from calib_jax.predictions._read.kinds import finest_gaps
from calib_jax.predictions._types import Predictions


def from_arrays(
    logits: ArrayLike,
    labels: ArrayLike | None = None,
    *,
    classes: Sequence[Any] | None = None,
    columns: Mapping[str, ArrayLike] | None = None,
) -> Predictions:
    """Make predictions from arrays or tensors in memory, as `read` does from a file.

    Args:
        logits: [N, C], or [K, N, C] for the members of an ensemble. Convert probabilities with `from_probs`.
        labels: [N], as positions from 0 or as names from `classes`.
        classes: the classes' names, in the order of the logits. The default is their positions.
        columns: further values [N] by name, such as patients, sites or weights. A DataFrame will do.

    Returns:
        `Predictions` for `fit`, `evaluate`, `compare`, `monitor` and `update`, with logits [N, C] or [K, N, C].

    Examples:
        >>> predictions = cj.predictions.from_arrays([[2.0, 0.0]] * 10, ["cat"] * 9 + ["dog"], classes=["cat", "dog"])
        >>> cj.predictions.evaluate(predictions).summary["before"]["accuracy"]
        0.9
    """
    logits = as_logits(logits, "..., N, C")
    if logits.ndim > 3:
        raise ValueError(f"logits must have shape [N, C] or, for K members, [K, N, C], got {logits.shape}.")
    logits = np.array(logits[0] if logits.ndim == 3 and len(logits) == 1 else logits, np.float32)
    rows, count = logits.shape[-2:]
    names = as_class_names(classes, count) or numbered(count)
    labels = None if labels is None else np.asarray(as_labels(label_positions(labels, classes), rows))
    raise_for_values(logits, labels)
    warn_if_probabilities(logits)
    return Predictions(
        logits=logits,
        labels=None if labels is None else labels.astype(np.int32),
        class_names=names,
        scores="logits",
        columns={str(name): _as_text(name, x, rows) for name, x in ({} if columns is None else columns).items()},
        score_columns=(),
        paths=(),
        notes=(f"Given {rows:,} rows of logits; {count} classes: {listed(names)}.",),
        finest_gaps=finest_gaps(logits.reshape(-1, rows, count)),
    )


def _as_text(name: str, values: ArrayLike, rows: int) -> np.ndarray:
    """As a file would hold them, with what is missing left blank."""
    values = np.asarray(without_tensor(values))
    if values.shape != (rows,):
        raise ValueError(f"columns[{name!r}] must have shape [{rows}], one value a row, got {values.shape}.")
    cells = values.astype(str)
    is_missing = np.isin(cells, ["nan", "None", "<NA>", "NaT"]) & (values.dtype.kind in "fOM")
    return np.where(is_missing, "", cells).astype(TEXT)
