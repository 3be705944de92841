"""The experiment: draw a validation set, fit every method on it, and score the other rows."""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import (
    CalibrationWarning,
    as_labels,
    as_logits,
    check_count,
    check_range,
    raise_for_values,
    warn,
)
from calib_jax._core.compiling import snapshot
from calib_jax._core.groups import FEWEST_UNITS, assign_folds, group_codes
from calib_jax._core.progress import progress_bar
from calib_jax._core.status import Status, status_of
from calib_jax._core.types import Array, ArrayLike
from calib_jax.comparison._result import Comparison, Row
from calib_jax.metrics import METRICS

_SCORES_AT_ONCE = 4_000_000


def predictions(name: str, fit: Any, logits: np.ndarray, labels: np.ndarray, draws: np.ndarray) -> Iterator[np.ndarray]:
    """For each row of `draws`, the log-probabilities [N, C] that a fit on those rows gives all rows."""
    unconverged, gave_probabilities = 0, False
    for number, fitted in enumerate(_fits(fit, logits, labels, draws)):
        output = _output(fitted, logits)
        if output.shape != logits.shape[-2:]:
            raise ValueError(f"{name!r} must give log-probabilities {list(logits.shape[-2:])}, got {output.shape}.")
        if (output >= 0).all() and np.allclose(output.sum(axis=1), 1, atol=1e-3):
            output, gave_probabilities = _log(output), True
        try:
            raise_for_values(output)
        except ValueError as error:
            raise ValueError(f"In the output of {name!r}, draw {number} of {draws.shape[1]} rows: {error}") from error
        unconverged += bool(np.any(status_of(fitted) == Status.NOT_CONVERGED.value))
        yield output
    if gave_probabilities:
        warn(f"{name!r} gave probabilities where log-probabilities were expected, so their logarithm was scored.")
    if unconverged:
        warn(f"{name!r} did not converge on {unconverged} of {len(draws)} draws of {draws.shape[1]} rows.")


def _fits(fit: Any, logits: np.ndarray, labels: np.ndarray, draws: np.ndarray) -> Iterator[Any]:
    if hasattr(fit, "fit"):
        from sklearn.base import clone

        return (clone(fit, safe=False).fit(logits[rows], labels[rows]) for rows in draws)
    together = _vmapped(fit, logits, labels, draws)
    return (_quietly(fit, logits[..., rows, :], labels[rows]) for rows in draws) if together is None else together


def _vmapped(fit: Any, logits: np.ndarray, labels: np.ndarray, draws: np.ndarray) -> Iterator[Any] | None:
    if draws.size * logits[..., 0, :].size > _SCORES_AT_ONCE:
        return None
    inputs = np.moveaxis(logits[..., draws, :], -3, 0), labels[draws]
    try:
        fits = jax.device_get(snapshot(jax.vmap(fit), *inputs)(*inputs))
    except Exception:  # code that cannot be traced fails in many ways, and a real fault shows again in turn
        return None
    return (jax.tree.map(lambda x, draw=draw: x[draw], fits) for draw in range(len(draws)))


def _quietly(fit: Any, logits: np.ndarray, labels: np.ndarray) -> Any:
    with warnings.catch_warnings(action="ignore", category=CalibrationWarning):
        return fit(logits, labels)


def _output(fitted: Any, logits: np.ndarray) -> np.ndarray:
    if not hasattr(fitted, "predict_proba"):
        return np.asarray(fitted(logits))
    probs = np.zeros(logits.shape[-2:])  # a class that the draw lacks has no column
    probs[:, getattr(fitted, "classes_", slice(None))] = fitted.predict_proba(logits)
    return _log(probs)


def _log(probs: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(probs)


_PARTS = 10  # of the jackknife


def compare(
    fits: Mapping[str, Any],
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    sizes: Sequence[int] = (50, 200),
    draws: int = 20,
    metrics: Sequence[str] | Mapping[str, Callable[..., Array]] = ("nll", "brier", "ece", "accuracy"),
    baseline: str | None = None,
    groups: ArrayLike | None = None,
    confidence: float = 0.95,
    seed: int = 0,
    progress: bool = True,
) -> Comparison:
    """Fit each method on the same random validation sets, and score it on the other rows. Not for use under `jit`.

    Draw d fits on the first rows of `np.random.default_rng(seed + d).permutation(N)`. Each change from the baseline has
    a paired interval. It covers the luck of the draws and, by a jackknife, that of having these rows and not others,
    so more draws cannot shrink it to nothing.

    Args:
        fits: by name, a `fit(logits, labels)` that returns a function from logits to log-probabilities. It is vmapped
            over the draws if JAX can trace it. A scikit-learn classifier, or a fit that returns one, works too.
        logits: [N, C], or [K, N, C] for fits that take members.
        labels: [N].
        sizes: numbers of validation rows.
        draws: validation sets of each size.
        metrics: names from `metrics.METRICS`, or by name a JAX function `metric(logits, labels, *, weights)`.
        baseline: the name of the fit that the others are compared with. The default is the first.
        groups: [N] patient ids. Whole patients are drawn, and none is both fitted and scored.
        confidence: the intervals' level.
        seed: fixes the draws.
        progress: show a bar on long runs.

    Examples:
        >>> fits = {"none": cj.calibrators.fit_identity, "TS": cj.calibrators.fit_temperature}
        >>> result = cj.compare(fits, [[4.0, 0.0]] * 400, [0, 0, 0, 1] * 100, sizes=[50], metrics=["nll"])
        >>> result.rows[1].method, result.rows[1].high < 0
        ('TS', True)
    """
    baseline, functions = _checked_baseline(fits, baseline), _metric_functions(metrics)
    check_count("draws", draws, least=2)
    check_range("confidence", confidence, 0.5, 1 - 1e-9)
    logits = np.asarray(as_logits(logits, "K, N, C" if np.ndim(logits) == 3 else "N, C"))
    labels = np.asarray(as_labels(labels, logits.shape[-2]))
    raise_for_values(logits, labels)
    labels, codes = labels.astype(np.int32), group_codes(groups, len(labels))
    if np.ndim(sizes) != 1 or not len(sizes):
        raise TypeError(f"sizes must be a sequence of row counts, such as (50, 200), got {sizes!r}.")
    splits = {size: _splits(codes, size, draws, seed) for size in sizes}
    parts = assign_folds(codes, _PARTS, seed + draws)
    kept = np.arange(-1, parts.max() + 1)[:, None] != parts  # all rows, then all but each part
    example = np.zeros(logits.shape[-2:], np.float32), labels, kept
    score = snapshot(functools.partial(_scores, functions), *example)
    scores = {}  # [draws, 1 + parts] for each size, method and metric
    with progress_bar("Comparing", len(splits) * len(fits) * draws, progress) as bar:
        for size, (validation, test) in splits.items():
            for method, fit in fits.items():
                found = []
                for draw, output in enumerate(predictions(method, fit, logits, labels, validation)):
                    found.append(np.asarray(score(output.astype(np.float32), labels, kept & test[draw]), float))
                    bar.update()
                for metric, values in zip(functions, np.moveaxis(np.array(found), -1, 0), strict=True):
                    scores[int(size), method, metric] = values
    rows = (
        Row(
            size,
            method,
            metric,
            float(x[:, 0].mean()),
            *_change(x, scores[size, baseline, metric], confidence),
            x[:, 0],
        )
        for (size, method, metric), x in scores.items()
    )
    return Comparison(tuple(rows), baseline, confidence)


def _checked_baseline(fits: Mapping[str, Any], baseline: str | None) -> str:
    if not (isinstance(fits, Mapping) and fits and all(callable(x) or hasattr(x, "fit") for x in fits.values())):
        raise TypeError(f'fits must map names to fits, as in {{"TS": cj.calibrators.fit_temperature}}, got {fits!r}.')
    if baseline is not None and baseline not in fits:
        raise ValueError(f"baseline must be one of the names in fits, {list(fits)}, got {baseline!r}.")
    return next(iter(fits)) if baseline is None else baseline


def _metric_functions(metrics: Sequence[str] | Mapping[str, Callable[..., Array]]) -> dict[str, Callable[..., Array]]:
    names = [metrics] if isinstance(metrics, str) else list(metrics)
    if not names or not (isinstance(metrics, Mapping) or all(name in METRICS for name in names)):
        raise ValueError(f"metrics must be among {', '.join(METRICS)}, or a dict of functions, got {metrics!r}.")
    return dict(metrics) if isinstance(metrics, Mapping) else {name: METRICS[name].function for name in names}


def _splits(codes: np.ndarray, size: int, draws: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The validation rows [draws, size], and which rows [draws, N] belong to none of their groups."""
    check_count("Each of sizes", size)
    validation, test = [], []
    for draw in range(draws):
        rank = np.argsort(np.random.default_rng(seed + draw).permutation(codes.max() + 1))[codes]
        validation.append(np.argsort(rank, kind="stable")[:size])
        test.append(rank > rank[validation[-1][-1]])
        if (left := codes.max() - rank[validation[-1][-1]]) < FEWEST_UNITS:
            raise ValueError(
                f"A validation set of {size:,} rows leaves {left} of the {codes.max() + 1:,} rows or groups "
                "to test on. Use smaller sizes."
            )
    return np.array(validation), np.array(test)


def _scores(functions: Mapping[str, Callable[..., Array]], log_probs: Array, labels: Array, masks: Array) -> Array:
    def on_rows(mask: Array) -> Array:
        return jnp.stack([metric(log_probs, labels, weights=mask.astype(float)) for metric in functions.values()])

    return jax.lax.map(on_rows, masks)


def _change(scores: np.ndarray, baseline: np.ndarray, confidence: float) -> tuple[float, float, float]:
    """The mean paired difference, and Welch's interval from its two sources of noise."""
    from scipy.special import stdtrit

    with np.errstate(invalid="ignore"):  # an infinite NLL has no interval
        differences = scores - baseline
        by_draw, without_part = differences[:, 0], differences[:, 1:].mean(axis=0)
        freedom = np.array([len(by_draw), len(without_part)]) - 1
        variances = np.array([by_draw.var() / freedom[0], without_part.var() * freedom[1]])
        degrees = variances.sum() ** 2 / np.sum(variances**2 / freedom) if variances.any() else 1
        reach, change = stdtrit(degrees, (1 + confidence) / 2) * np.sqrt(variances.sum()), by_draw.mean()
        return float(change), float(change - reach), float(change + reach)
