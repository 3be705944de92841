"""Labelled logits on the host, with their patients and weights."""

import dataclasses
from typing import Any

import numpy as np

from calib_jax._core.checks import as_labels, as_numbers, raise_for_values
from calib_jax._core.groups import group_codes
from calib_jax._core.tensors import without_tensor
from calib_jax._core.types import ArrayLike
from calib_jax._core.weights import sampling_weights


@dataclasses.dataclass(frozen=True)
class Cases:
    """The one record of rows, which every fit, update and evaluation works on."""

    logits: np.ndarray  # [..., N, C], with any views and members in front
    labels: np.ndarray
    codes: np.ndarray  # of the groups, from 0
    weights: np.ndarray  # one over the chance of having been labelled, on any scale
    groups: np.ndarray | None  # as they were given
    strata: np.ndarray | None = None  # for sets that keep their promise within each
    rows: np.ndarray | None = None  # their positions among the rows that were given
    # What only a table knows:
    unlabelled: np.ndarray | None = None  # the logits of its rows without a label
    group_column: str | None = None
    weight_column: str | None = None
    notes: tuple[str, ...] = ()  # what the gate settled without being asked
    looks: int = 1  # the tables that are judged together, and share each test's level

    @classmethod
    def of(
        cls, logits: Any, labels: ArrayLike, groups: ArrayLike | None, weights: ArrayLike | None, strata: Any = None
    ) -> "Cases":
        """Checked, and without the rows of weight 0."""
        logits = np.asarray(as_numbers("logits", logits))
        logits = logits if logits.dtype in (np.float32, np.float64) else logits.astype(np.float32)
        count = logits.shape[-2]
        labels, codes = np.asarray(as_labels(labels, count)).astype(np.int64), group_codes(groups, count)
        weights = sampling_weights(weights, count)
        raise_for_values(logits, labels, weights)
        groups = None if groups is None else np.asarray(without_tensor(groups))
        weights = np.ones(count) if weights is None else weights
        cases = cls(logits, labels, codes, weights, groups, strata, np.arange(count))
        return cases if cases.weights.all() else cases.take(cases.weights > 0)

    @property
    def units(self) -> int:
        return int(self.codes.max()) + 1

    @property
    def is_weighted(self) -> bool:
        return bool(np.ptp(self.weights) > 0)

    def take(self, rows: np.ndarray) -> "Cases":
        codes = np.unique(self.codes[rows], return_inverse=True)[1]
        by_row = {name: vars(self)[name] for name in ("labels", "weights", "groups", "strata", "rows")}
        taken: dict[str, Any] = {name: x[rows] for name, x in by_row.items() if x is not None}
        return dataclasses.replace(self, logits=self.logits[..., rows, :], codes=codes, **taken)
