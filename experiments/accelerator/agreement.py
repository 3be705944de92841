"""Whether the default device gives the CPU's answers, also when matrix products are told to round coarsely."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from experiments.accelerator.enrolled import Entry
from experiments.accelerator.jobs import Job
from experiments.common.results import Row

PRECISIONS = (None, "bfloat16")


def agreement(entries: Sequence[Entry]) -> list[Job]:
    return [Job({"function": x.name, "allowed": x.tolerance}, functools.partial(_compared, x)) for x in entries]


def _answer(entry: Entry, device: Any, precision: str | None) -> np.ndarray:
    with jax.default_device(device), jax.default_matmul_precision(precision):
        return np.concatenate([np.ravel(x) for x in jax.tree.leaves(entry.answer(*entry.inputs()))])


def _compared(entry: Entry) -> Row:
    expected = _answer(entry, jax.devices("cpu")[0], None)
    gaps = {
        precision or "default": largest_gap(_answer(entry, jax.devices()[0], precision), expected)
        for precision in PRECISIONS
    }
    return gaps | {"passed": all(gap <= entry.tolerance for gap in gaps.values())}


def largest_gap(found: np.ndarray, expected: np.ndarray) -> float:
    """NaN if only one side is, which passes no limit. An empty bin is NaN on both."""
    same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    return float(np.abs(found[~same] - expected[~same]).max(initial=0))
