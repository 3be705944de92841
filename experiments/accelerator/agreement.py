"""Whether the default device gives the CPU's answers, also when matrix products are told to round coarsely."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from experiments.accelerator.enrolled import Entry
from experiments.common.results import Row

PRECISIONS = (None, "bfloat16")


def agreement(entries: Sequence[Entry]) -> list[Row]:
    # Nearly all of the time is compiling, which threads can share.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as workers:
        return list(tqdm(workers.map(_compared, entries), "Agreement", len(entries), leave=False))


def _answer(entry: Entry, device: Any, precision: str | None) -> np.ndarray:
    with jax.default_device(device), jax.default_matmul_precision(precision):
        return np.concatenate([np.ravel(x) for x in jax.tree.leaves(entry.answer(*entry.inputs()))])


def _compared(entry: Entry) -> Row:
    row: Row = {"function": entry.name, "allowed": entry.tolerance}
    try:
        expected = _answer(entry, jax.devices("cpu")[0], None)
        gaps = {
            precision or "default": largest_gap(_answer(entry, jax.devices()[0], precision), expected)
            for precision in PRECISIONS
        }
    except Exception as error:  # one function that cannot run should not cost the report on the others
        return row | {"passed": False, "error": f"{type(error).__name__}: {error}".splitlines()[0]}
    return row | gaps | {"passed": all(gap <= entry.tolerance for gap in gaps.values())}


def largest_gap(found: np.ndarray, expected: np.ndarray) -> float:
    """NaN if only one side is, which passes no limit. An empty bin is NaN on both."""
    same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    return float(np.abs(found[~same] - expected[~same]).max(initial=0))
