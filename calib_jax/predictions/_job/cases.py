"""Labelled logits with their patients and weights, and the record of them that a fit keeps, which holds no row."""

import dataclasses
import datetime
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from calib_jax._core.checks import as_labels, as_numbers, raise_for_values
from calib_jax._core.frozen import settings
from calib_jax._core.tensors import without_tensor
from calib_jax._core.types import ArrayLike
from calib_jax._core.weights import group_codes, sampling_weights
from calib_jax._core.words import class_called, isolated, numbered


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


_MOST_NAMED = 10
# A row adds 1 or -1 to a sum that it shares with others, which drown it. Only a hundred rows together stand out.
_ROWS_A_SUM, _MOST_SUMS = 8, 2048
_CLEAR, _LEAST_OVERLAP = 3.9, 0.03  # standard errors, and a share of the new cases
_DIGESTS, _FEWEST_FOR_A_DIGEST = 2**40, 10  # that of fewer rows could be searched for


@settings("fitted_on")
@dataclasses.dataclass(frozen=True, kw_only=True)
class FittedOn:
    """Printing it gives a sentence, and `as_json` the same as plain values."""

    rows: int
    groups: int | None
    class_counts: tuple[tuple[str, int], ...]
    date: str
    is_weighted: bool
    digest: int | None  # the sum of the rows' hashes, which knows all the same rows in any order
    tally: tuple[int, ...] = ()  # the sums, which know a large part of them
    repeats: float  # the share of rows that equal another, and so the chance that a new row does
    files: tuple[str, ...] = ()
    group_column: str | None = None
    weight_column: str | None = None
    left_out: tuple[tuple[str, int], ...] = ()
    step: str = "fitted"  # or, in those of `later`, "updated" or "certified"
    later: tuple["FittedOn", ...] = ()  # whose hashes are of the calibrator's output

    @classmethod
    def of(cls, cases: Cases, class_names: Sequence[str], **origin: Any) -> "FittedOn":
        classes, hashes = cases.logits.shape[-1], _row_hashes(cases)
        distinct, copies = np.unique(hashes, return_counts=True)
        counts = np.bincount(cases.labels, minlength=classes).tolist()
        sums = min(len(distinct) // _ROWS_A_SUM, _MOST_SUMS)
        return cls(
            rows=len(hashes),
            groups=None if cases.groups is None else cases.units,
            class_counts=tuple(
                (name, n) for name, n in zip(class_names or numbered(classes), counts, strict=True) if n
            ),
            date=datetime.date.today().isoformat(),
            is_weighted=cases.is_weighted,
            digest=int(hashes.sum()) % _DIGESTS if len(hashes) >= _FEWEST_FOR_A_DIGEST else None,
            tally=tuple(np.bincount(*_places(distinct, sums), sums).astype(int).tolist()) if sums else (),
            repeats=float(1 - np.sum(copies == 1) / len(hashes)),
            group_column=cases.group_column,
            weight_column=cases.weight_column,
            **origin,
        )

    def share_seen(self, cases: Cases) -> float:
        """About what share of these cases it was fitted on, or 0 unless that is clear. It is 1 for the very same."""
        hashes = _row_hashes(cases)
        totals = np.cumulative_sum(hashes, include_initial=True)
        if self.digest is not None and ((totals[self.rows :] - totals[: -self.rows]) % _DIGESTS == self.digest).any():
            return self.rows / len(hashes)  # a stretch of these rows is all of its own
        if not self.tally:
            return 0.0
        places, signs = _places(np.unique(hashes), len(self.tally))
        votes = signs * np.array(self.tally)[places]  # 1 on average for a row that was there, and 0 for a new one
        noise = (_CLEAR**2 + 2 * math.log(cases.looks)) ** 0.5 * np.linalg.norm(votes)
        is_clear = votes.sum() > 2 * self.repeats * len(votes) + max(noise, _LEAST_OVERLAP * len(votes))
        return min(float(votes.mean()), 0.99) if is_clear else 0.0

    def as_json(self) -> dict[str, Any]:
        values = {name: x for name, x in vars(self).items() if name not in ("digest", "tally", "repeats")}
        return (
            values
            | {name: dict(values[name]) for name in ("class_counts", "left_out")}
            | {"files": [*self.files], "later": [record.as_json() for record in self.later]}
        )

    def __str__(self) -> str:
        counts = ", ".join(f"{count:,} of {class_called(name)}" for name, count in self.class_counts)
        text = f"{self.rows:,} cases ({counts if len(self.class_counts) <= _MOST_NAMED else 'of many classes'})"
        if self.groups is not None:
            text += f" in {self.groups:,} groups" + (f" ({isolated(self.group_column)})" if self.group_column else "")
        text += f" from {', '.join(map(isolated, self.files))}" if self.files else ""
        text += f", with sampling weights, on {self.date}." if self.is_weighted else f", on {self.date}."
        left_out = " and ".join(f"{count:,} {reason}" for reason, count in self.left_out)
        text += f" Left out: {left_out}." if left_out else ""
        return " ".join([text, *(f"It was then {record.step} on {record}" for record in self.later)])


def _places(hashes: np.ndarray, sums: int) -> tuple[np.ndarray, np.ndarray]:
    """The sum that each row goes to, and its sign."""
    return ((hashes >> np.uint64(32)) % np.uint64(sums)).astype(int), 2 * (hashes & np.uint64(1)).astype(int) - 1


def _row_hashes(cases: Cases) -> np.ndarray:
    """Of each row's label and its highest and lowest first logit, without the bits that a batch size can change."""
    first = cases.logits.reshape(-1, *cases.logits.shape[-2:])[0]
    hashes = cases.labels.astype(np.uint64)
    for column in (first.max(axis=1), first.min(axis=1)):
        bits = (column.astype(np.float32) + 0).view(np.uint32) >> 3
        hashes = ((hashes << np.uint64(1)) + bits + (hashes << np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    return hashes
