"""What the analyses use: metrics over leading axes, and tables on disk."""

import csv
import functools
import io
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import calib_jax as cj
from experiments import catalogue
from experiments.common.files import write_text

LABELS = {name: metric.label for name, metric in cj.metrics.METRICS.items()}
MAIN_METRICS = ("accuracy", "ece", "nll", "brier")
Scores = dict[str, np.ndarray]
Row = dict[str, Any]
Tables = dict[str, list[Row]]
# The columns that say what a row is about. The others hold measurements.
_KEYS = {"dataset", "network", "set", "severity", "method", "pool", "members", "mixup", "tta", "setup", "rows"}
_KEYS |= {"quantile", "threshold", "percent", "question", "baseline", "variant", "metric", "shares", "draw"}
_KEYS |= {"stage", "views", "passes", "training_runs"}
_SPREADS = ("_sd", "_low", "_high")


def metric(name: str, num_bins: int) -> Callable:
    is_binned = name in cj.metrics.METRICS and cj.metrics.METRICS[name].binned
    return functools.partial(catalogue.metrics[name], num_bins=num_bins) if is_binned else catalogue.metrics[name]


def check_metrics(names: Sequence[str]) -> None:
    catalogue.metrics.check(*names)
    if taken := [name for name in names if name in _KEYS | {"low", "high", "seeds"} or name.endswith(_SPREADS)]:
        raise ValueError(f"The tables use the column {taken[0]!r} already. Give that metric another name.")


def pool_named(name: str, members: int) -> Callable:
    if name == "trimmed":  # the paper states no trim; a comment in its code has K // 6
        return functools.partial(cj.ensembles.trimmed_pool, trim=min(max(members // 6, 1), (members - 1) // 2))
    return catalogue.pools[name]


def log_probs_from(function: Callable, logits: Any, *, members: bool = False) -> np.ndarray:
    """What a calibrator gives, or with `members` a pool. One of the user's may give probabilities."""
    output, shape = np.asarray(function(logits)), np.shape(logits)[members:]
    most = (len(logits) if members else 1) + 1e-3  # a maximum or a sum of probabilities does not add up to 1
    if output.any() and ((output >= 0) & (output <= most)).all():
        with np.errstate(divide="ignore", invalid="ignore"):
            output = np.log(output / output.sum(axis=-1, keepdims=True))
    if output.shape != shape or not np.isfinite(output.max(axis=-1)).all():
        raise ValueError(f"{function!r} must give log-probabilities {list(shape)} without NaN, got {output.shape}.")
    return output


@functools.partial(jax.jit, static_argnames=("num_bins", "names"))
def metrics_of(
    logits: Any, labels: Any, num_bins: int, names: tuple[str, ...] = MAIN_METRICS, weights: Any = None
) -> Any:
    """Metrics of logits [..., N, C], with the shape of the leading axes."""
    if logits.ndim > 2:
        return jax.lax.map(lambda part: metrics_of(part, labels, num_bins, names, weights), logits)
    weights = jnp.ones(len(labels)) if weights is None else weights.astype(float)
    scores = {name: metric(name, num_bins)(logits, labels, weights=weights) for name in names}
    if wrong := [name for name in names if jnp.shape(scores[name])]:
        raise ValueError(f"The metric {wrong[0]!r} must give one number, got shape {jnp.shape(scores[wrong[0]])}.")
    return scores


def mean_and_spread(scores: Mapping[str, Any]) -> dict[str, float]:
    """Each metric's mean, and its standard deviation under NAME_sd."""
    summary: dict[str, float] = {}
    for name, values in scores.items():
        summary |= {
            name: float(np.mean(values)),
            f"{name}_sd": float(np.std(values, ddof=1)) if np.size(values) > 1 else np.nan,
        }
    return summary


def grouped(rows: Sequence[Row], keys: Sequence[str]) -> Iterator[tuple[Row, Scores]]:
    """For each combination of `keys`, the measurements of the rows that share it."""
    groups = defaultdict(list)
    for row in rows:
        groups[tuple((key, row[key]) for key in keys)].append(row)
    for key, group in groups.items():
        yield dict(key), {name: column(group, name) for name in group[0] if name not in _KEYS}


def over_seeds(by_seed: Sequence[Tables]) -> Tables:
    """Each measurement's mean, its standard deviation between seeds as NAME_seed_sd, and Student's 95% interval."""

    def merged(rows: list[Row]) -> Iterator[Row]:
        for row, values in grouped(rows, [name for name in rows[0] if name in _KEYS]):
            for name, x in values.items():
                if name.rpartition("_")[2] not in ("low", "high"):  # the mean of intervals is no interval
                    row |= {"seeds": len(x), name: x.mean()}
                    if not name.endswith("_sd"):
                        row[f"{name}_seed_sd"] = deviation = x.std(ddof=1) if len(x) > 1 else np.nan
                        reach = stats.t.ppf(0.975, len(x) - 1) * deviation / np.sqrt(len(x))
                        row |= {f"{name}_low": x.mean() - reach, f"{name}_high": x.mean() + reach}
            yield row

    together = {name: [row for tables in by_seed for row in tables[name]] for name in by_seed[0]}
    return {name: list(merged(rows)) if rows else [] for name, rows in together.items()}


def write_table(path: Path, rows: Sequence[Row]) -> Path:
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
    return path


def where(rows: Sequence[Row], **wanted: Any) -> list[Row]:
    return [row for row in rows if all(row[name] == value for name, value in wanted.items())]


def column(rows: Sequence[Row], name: str) -> np.ndarray:
    return np.array([row[name] for row in rows])


def distinct(rows: Sequence[Row], name: str) -> list[Any]:
    return list(dict.fromkeys(row[name] for row in rows))
