"""What both analyses use: metrics over leading axes, and tables on disk."""

import csv
import functools
import io
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import calib_jax as cj
from calib_jax._io.atomic import write_text

LABELS = {name: metric.label for name, metric in cj.metrics.METRICS.items()}
MAIN_METRICS = ("accuracy", "ece", "nll", "brier")
Scores = dict[str, np.ndarray]


def metric(name: str, num_bins: int) -> Callable:
    entry = cj.metrics.METRICS[name]
    return functools.partial(entry.function, num_bins=num_bins) if entry.binned else entry.function


@functools.partial(jax.jit, static_argnames=("num_bins", "names"))
def metrics_of(
    logits: Any, labels: Any, num_bins: int, names: tuple[str, ...] = MAIN_METRICS, weights: Any = None
) -> Any:
    """Metrics of logits [..., N, C], with the shape of the leading axes."""
    if logits.ndim > 2:
        return jax.lax.map(lambda part: metrics_of(part, labels, num_bins, names, weights), logits)
    return {name: metric(name, num_bins)(logits, labels, weights=weights) for name in names}


def mean_and_spread(scores: Mapping[str, Any]) -> dict[str, float]:
    """Each metric's mean, and its standard deviation under NAME_sd."""
    summary: dict[str, float] = {}
    for name, values in scores.items():
        summary |= {
            name: float(np.mean(values)),
            f"{name}_sd": float(np.std(values, ddof=1)) if np.size(values) > 1 else np.nan,
        }
    return summary


def write_table(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    def cell(value: Any) -> Any:
        if isinstance(value, str | int):
            return value
        return "" if np.isnan(value) else f"{float(value):.4f}"

    writer = csv.DictWriter(
        text := io.StringIO(), list(dict.fromkeys(name for row in rows for name in row)), lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows({name: cell(value) for name, value in row.items()} for row in rows)
    write_text(path, text.getvalue())


def where(rows: Sequence[Mapping[str, Any]], **wanted: Any) -> list[Mapping[str, Any]]:
    return [row for row in rows if all(row[name] == value for name, value in wanted.items())]


def column(rows: Sequence[Mapping[str, Any]], name: str) -> np.ndarray:
    return np.array([row[name] for row in rows])


def distinct(rows: Sequence[Mapping[str, Any]], name: str) -> list[Any]:
    return list(dict.fromkeys(row[name] for row in rows))
