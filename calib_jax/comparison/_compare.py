"""The experiment: draw a validation set, fit every method on it, and score the other rows."""

import collections
import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import (
    SUM_TOLERANCE,
    CalibrationWarning,
    all_within,
    as_labels,
    as_logits,
    check_count,
    check_range,
    raise_for_values,
    raise_if_probabilities,
    warn,
)
from calib_jax._core.compiling import snapshot
from calib_jax._core.progress import progress_bar
from calib_jax._core.status import Status, status_of
from calib_jax._core.types import Array, ArrayLike
from calib_jax._core.weights import FEWEST_UNITS, assign_folds, group_codes
from calib_jax.comparison._result import Comparison, Row, Scores, paired_change
from calib_jax.metrics import METRICS

_SCORES_AT_ONCE = 4_000_000
_PARTS = 10  # of the jackknife


class _Test(NamedTuple):
    logits: dict[str, np.ndarray]  # by method
    labels: np.ndarray
    scored: dict[int, np.ndarray]  # for each size, the rows [draws, N] that each draw is scored on
    kept: np.ndarray  # [1 + parts, N]: all rows, then all but each part


def _predictions(
    name: str, fit: Any, logits: np.ndarray, labels: np.ndarray, draws: np.ndarray, tests: Sequence[np.ndarray]
) -> Iterator[list[np.ndarray]]:
    """For each row of `draws`, the log-probabilities [N, C] that a fit on those rows gives each of `tests`."""
    unconverged, gave_probabilities = 0, False
    for number, fitted in enumerate(_fits(fit, logits, labels, draws)):
        outputs = []
        for test in tests:
            output = _output(fitted, test)
            if output.shape != test.shape[-2:]:
                raise ValueError(f"{name!r} must give log-probabilities {list(test.shape[-2:])}, got {output.shape}.")
            if output.any() and all_within(output, 0, 1 + SUM_TOLERANCE):  # which need not sum to 1
                output, gave_probabilities = _log(output), True
            with named(f"the output of {name!r}, draw {number} of {draws.shape[1]} rows"):
                raise_for_values(output)
            outputs.append(output.astype(np.float32))
        unconverged += bool(np.any(status_of(fitted) == Status.NOT_CONVERGED.value))
        yield outputs
    if gave_probabilities:
        warn(f"{name!r} gave probabilities where log-probabilities were expected, so their logarithm was scored.")
    if unconverged:
        warn(f"{name!r} did not converge on {unconverged} of {len(draws)} draws of {draws.shape[1]} rows.")


@contextlib.contextmanager
def named(place: str) -> Iterator[None]:
    """Say where a mistake lies."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"In {place}: {error}") from error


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
    tests: Mapping[str, tuple] | None = None,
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
        logits: [N, C], or [K, N, C] for fits that take members. Methods with networks of their own each have theirs,
            in a dict with the names of `fits`.
        labels: [N].
        sizes: numbers of validation rows.
        draws: validation sets of each size.
        metrics: names from `metrics.METRICS`, or by name a JAX function `metric(logits, labels, *, weights)`.
        baseline: the name of the fit that the others are compared with. The default is the first.
        groups: [N] patient ids. Whole patients are drawn, and none is both fitted and scored.
        tests: by name, further `(logits, labels)` or `(logits, labels, groups)` to score each fit on, such as shifted
            sets. One with the very same labels is taken for the same cases in another form, so each draw's fitted rows
            are left out of it. Where both sides have groups, the fitted groups are left out instead.
        confidence: the intervals' level.
        seed: fixes the draws.
        progress: show a bar on long runs.

    Returns:
        A `Comparison`, with a row for each test set, size, method and metric.

    Examples:
        >>> fits = {"none": cj.calibrators.fit_identity, "TS": cj.calibrators.fit_temperature}
        >>> result = cj.compare(fits, [[4.0, 0.0]] * 400, [0, 0, 0, 1] * 100, sizes=[50], metrics=["nll"])
        >>> result.rows[1].method, result.rows[1].high < 0
        ('TS', True)
    """
    baseline, functions = checked_baseline(fits, baseline), metric_functions(metrics)
    check_count("draws", draws, least=2)
    check_range("confidence", confidence, 0.5, 1 - 1e-9)
    has_own_networks = isinstance(logits, Mapping)
    logits, labels = checked_rows(logits, labels, fits)
    codes = group_codes(groups, len(labels))
    if np.ndim(sizes) != 1 or not len(sizes):
        raise TypeError(f"sizes must be a sequence of row counts, such as (50, 200), got {sizes!r}.")
    splits = {size: _splits(codes, size, draws, seed) for size in sizes}
    rest = _Test(logits, labels, {size: x for size, (_, x) in splits.items()}, _jackknife(codes, seed + draws))
    sets: dict[str | None, _Test] = {None: rest}
    for name, parts in named_sets("tests", tests).items() if tests is not None else ():
        with named(f"tests[{name!r}]"):
            if has_own_networks and not isinstance(parts[0], Mapping):
                raise TypeError("The methods have logits of their own, so they need them here too, in a dict by name.")
            sets[str(name)] = _further_test(parts, rest, groups, seed + draws)
    scores = _all_scores(fits, sets, {size: x for size, (x, _) in splits.items()}, functions, progress)
    rows = []
    for (test, size, method, metric), x in scores.items():
        change = paired_change(x, scores[test, size, baseline, metric], confidence)
        rows.append(Row(size, method, metric, float(x[:, 0].mean()), *change, x[:, 0], test))
    return Comparison(tuple(rows), baseline, confidence, scores)


def checked_rows(logits: Any, labels: ArrayLike, methods: Iterable[str]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each method's logits, and the labels."""
    if not isinstance(logits, Mapping):
        return dict.fromkeys(methods, _checked_logits(logits, labels)), np.asarray(labels, np.int32)
    if logits.keys() != set(methods):
        raise ValueError(f"A dict of logits needs the names of the fits, {list(methods)}, got {list(logits)}.")
    own = {}
    for method in methods:
        with named(f"logits[{method!r}]"):
            own[method] = _checked_logits(logits[method], labels)
    if len(classes := {x.shape[-1] for x in own.values()}) > 1:
        raise ValueError(f"All logits must have the same number of classes, got {sorted(classes)}.")
    return own, np.asarray(labels, np.int32)


def _checked_logits(logits: ArrayLike, labels: ArrayLike) -> np.ndarray:
    logits = np.asarray(as_logits(logits, "K, N, C" if np.ndim(logits) == 3 else "N, C"))
    raise_for_values(logits, as_labels(labels, logits.shape[-2]))
    raise_if_probabilities(logits)
    return logits


def named_sets(argument: str, sets: Any) -> dict[str, tuple]:
    """Each as (logits, labels, groups)."""
    if not isinstance(sets, Mapping) or not all(
        isinstance(x, tuple | list) and len(x) in (2, 3) for x in sets.values()
    ):
        raise TypeError(f"{argument} must be a dict from names to (logits, labels) or (logits, labels, groups).")
    return {name: (*parts, None)[:3] for name, parts in sets.items()}


def _jackknife(codes: np.ndarray, seed: int) -> np.ndarray:
    parts = assign_folds(codes, _PARTS, seed)
    return np.arange(-1, parts.max() + 1)[:, None] != parts


def _further_test(parts: tuple, rest: _Test, fitted_groups: ArrayLike | None, seed: int) -> _Test:
    """A fit is never scored on a case that it has seen, be that in another form."""
    (logits, labels), groups = checked_rows(parts[0], parts[1], rest.logits), parts[2]
    for own, fitted in zip(logits.values(), rest.logits.values(), strict=True):
        if own[..., 0, :].shape != fitted[..., 0, :].shape:
            expected = ", ".join(map(str, [*fitted.shape[:-2], "N", fitted.shape[-1]]))
            raise ValueError(f"logits must have shape [{expected}], as those that are fitted do, got {own.shape}.")
    if (groups is None or fitted_groups is None) and np.array_equal(labels, rest.labels):
        kept = rest.kept if groups is None else _jackknife(group_codes(groups, len(labels)), seed)
        return rest._replace(logits=logits, kept=kept)
    codes = group_codes(groups, len(labels))
    scored = {size: np.ones((len(x), len(labels)), bool) for size, x in rest.scored.items()}
    if groups is not None and fitted_groups is not None:
        fitted_groups = np.asarray(fitted_groups)
        scored = {
            size: np.array([~np.isin(groups, fitted_groups[~row]) for row in x]) for size, x in rest.scored.items()
        }
    if (left := min(len(np.unique(codes[row])) for x in scored.values() for row in x)) < FEWEST_UNITS:
        raise ValueError(f"Only {left} rows or groups are left to test on, and it takes {FEWEST_UNITS}.")
    return _Test(logits, labels, scored, _jackknife(codes, seed))


def _all_scores(
    fits: Mapping[str, Any],
    sets: dict[str | None, _Test],
    validation: dict[int, np.ndarray],
    functions: Mapping[str, Callable[..., Array]],
    progress: bool,
) -> Scores:
    def scorer(test: _Test) -> Callable[..., Array]:
        example = np.zeros(next(iter(test.logits.values())).shape[-2:], np.float32)
        return snapshot(functools.partial(_scores, functions), example, test.labels, test.kept)

    scorers = {name: scorer(test) for name, test in sets.items()}
    found = collections.defaultdict(list)
    with progress_bar("Comparing", len(fits) * sum(map(len, validation.values())), progress) as bar:
        for (size, rows), (method, fit) in itertools.product(validation.items(), fits.items()):
            tested = [test.logits[method] for test in sets.values()]
            for draw, outputs in enumerate(_predictions(method, fit, tested[0], sets[None].labels, rows, tested)):
                for (name, test), output in zip(sets.items(), outputs, strict=True):
                    by_part = np.asarray(scorers[name](output, test.labels, test.kept & test.scored[size][draw]), float)
                    for metric, values in zip(functions, by_part.T, strict=True):
                        found[name, int(size), method, metric].append(values)
                bar.update()
    return {key: np.array(found[key]) for name in sets for key in found if key[0] == name}


def checked_baseline(fits: Mapping[str, Any], baseline: str | None) -> str:
    if not (isinstance(fits, Mapping) and fits and all(callable(x) or hasattr(x, "fit") for x in fits.values())):
        raise TypeError(f'fits must map names to fits, as in {{"TS": cj.calibrators.fit_temperature}}, got {fits!r}.')
    if baseline is not None and baseline not in fits:
        raise ValueError(f"baseline must be one of the names in fits, {list(fits)}, got {baseline!r}.")
    return next(iter(fits)) if baseline is None else baseline


def metric_functions(metrics: Sequence[str] | Mapping[str, Callable[..., Array]]) -> dict[str, Callable[..., Array]]:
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
