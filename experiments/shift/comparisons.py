"""Paired differences with bootstrap intervals: the paper's claim, and the questions that join the papers."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import calib_jax as cj
from calib_jax import ensembles
from experiments.common.results import MAIN_METRICS, log_probs_from, metrics_of, pool_named
from experiments.shift import hekler
from experiments.shift.presets import Preset
from experiments.shift.remedies import remedies
from experiments.shift.stages import NetworkLogits, Scored

Pipeline = Callable[[Scored], Any]  # to calibrated logits [sets, N, C]


class Question(NamedTuple):
    name: str
    baseline: str
    pipelines: dict[str, Pipeline]


def _on_each_set(function: Callable, logits: Any) -> np.ndarray:
    return np.stack([function(one_set) for one_set in np.asarray(logits)])


def _fitted_on(network: NetworkLogits, fit: Callable, before_fit: Pipeline, before_test: Pipeline) -> Pipeline:
    labels = network.validation.labels
    calibrator = fit(before_fit(network.validation)[0], labels, weights=np.ones(len(labels), np.float32))
    return lambda scored: np.stack([log_probs_from(calibrator, x, members=x.ndim > 2) for x in before_test(scored)])


def _ensemble(network: NetworkLogits, fit: Callable, members: int, views: int) -> Pipeline:
    """Views are pooled as logits. Disjoint groups of members count as further sets, so that none is lucky."""

    def group(first: int) -> Pipeline:
        def pooled(views: int, scored: Scored) -> Any:
            return ensembles.logit_pool(scored.logits[:, :views, first : first + members].swapaxes(0, 1))

        return _fitted_on(network, fit, functools.partial(pooled, 1), functools.partial(pooled, views))

    groups = [group(first) for first in range(0, network.test.logits.shape[2] - members + 1, members)]
    return lambda scored: np.concatenate([pipeline(scored) for pipeline in groups])


def questions(network: NetworkLogits, preset: Preset) -> Iterator[Question]:
    clean, tta = (functools.partial(hekler.first_member, tta=on) for on in (False, True))
    for method, fit in hekler.fits(preset).items():
        yield Question(
            "tta",
            method,
            {method: _fitted_on(network, fit, clean, clean), f"{method} + TTA": _fitted_on(network, fit, clean, tta)},
        )

    def on_first_member(remedy: Callable, scored: Scored) -> Any:
        return _on_each_set(remedy, scored.logits[:, :, :1])

    without_labels: dict[str, Pipeline] = {
        name: functools.partial(on_first_member, remedy) for name, remedy in remedies(network).items()
    }
    yield Question("remedies", "TS", without_labels)

    def pooled_by(name: str, scored: Scored) -> Any:
        views = scored.logits[:, :, 0].swapaxes(0, 1)
        return log_probs_from(pool_named(name, len(views)), views, members=True)

    pools = {"logits": "logit", "probabilities": "mean"} | {name: name for name in preset.pools}
    variants = {
        f"views as {kind}, fitted on {basis}": _fitted_on(
            network, cj.calibrators.fit_temperature, clean if basis == "clean" else pooled, pooled
        )
        for kind, pooled in ((kind, functools.partial(pooled_by, name)) for kind, name in pools.items())
        for basis in ("clean", "TTA")
    }
    yield Question("fitting", "views as logits, fitted on clean", variants)
    _, views, members, _, _ = network.test.logits.shape
    if members < 2:
        return
    after, before = ensembles.fit_pool_then_calibrate, ensembles.fit_calibrate_then_pool
    budget = min(views, members)
    splits = [(k, budget // k) for k in range(1, budget + 1) if budget % k == 0] + [(1, 1), (members, views)]
    yield Question(
        "budget",
        f"{budget} members x 1 views",
        {f"{k} members x {v} views": _ensemble(network, after, k, v) for k, v in splits},
    )
    for count, suffix in ((1, ""), (views, " + TTA")):
        orders = {f"pool-then-calibrate{suffix}": after, f"calibrate-then-pool{suffix}": before}
        yield Question(
            "order", next(iter(orders)), {name: _ensemble(network, fit, members, count) for name, fit in orders.items()}
        )


def differences(network: NetworkLogits, preset: Preset, seed: int) -> Iterator[dict[str, Any]]:
    """Each variant's metrics, as means over a set's corruptions, and their differences from the baseline.

    Images, or lesions, are resampled together across corruptions. The intervals leave out the variation
    between trained networks and between validation sets.
    """
    names = tuple(dict.fromkeys(MAIN_METRICS + preset.metrics))
    for question in questions(network, preset):
        for name, scored in hekler.test_sets(network).items():
            baseline = question.pipelines[question.baseline](scored)
            for variant, pipeline in question.pipelines.items():
                if variant == question.baseline:
                    continue
                estimate, low, high = cj.uncertainty.bootstrap(
                    _statistic(preset.num_bins, names),
                    *(baseline, pipeline(scored), scored.labels),
                    groups=scored.groups,
                    num_resamples=preset.resamples,
                    seed=seed,
                )
                row = {"question": question.name, "set": name, "baseline": question.baseline, "variant": variant}
                for metric in names:
                    value, difference = estimate[metric]
                    yield row | {
                        "metric": metric,
                        "value": value,
                        "difference": difference,
                        "low": low[metric][1],
                        "high": high[metric][1],
                    }


@functools.cache
def _statistic(num_bins: int, names: tuple[str, ...]) -> Callable:
    def value_and_difference(baseline: jax.Array, variant: jax.Array, labels: jax.Array, *, weights: jax.Array) -> Any:
        before, after = (metrics_of(logits, labels, num_bins, names, weights) for logits in (baseline, variant))
        return {name: jnp.stack([after[name].mean(), after[name].mean() - before[name].mean()]) for name in after}

    return value_and_difference
