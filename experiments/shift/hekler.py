"""Algorithm 1 with each calibrator: the numbers behind the paper's tables and figures.

A network that is an ensemble takes part through its first member.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import calib_jax as cj
from calib_jax import calibrators
from experiments.common.results import MAIN_METRICS, metrics_of
from experiments.shift.presets import Corrupted, Preset, Skin
from experiments.shift.stages import NetworkLogits, Scored

Row = dict[str, Any]
_METHODS = ("none", "temperature", "ensemble-temperature", "isotonic", "multiclass-isotonic")
FITS = {calibrators.METHODS[name].label: calibrators.METHODS[name].fit for name in _METHODS}
THRESHOLDS = np.arange(55, 100, 5) / 100
CLEAN = "clean"


def metric_names(data: Corrupted | Skin) -> tuple[str, ...]:
    return (*MAIN_METRICS, "balanced_accuracy", "auroc") if isinstance(data, Skin) else MAIN_METRICS


def test_sets(network: NetworkLogits) -> dict[str, Scored]:
    return {CLEAN: network.test} | network.shifted


def first_member(scored: Scored, tta: bool) -> Any:
    """[sets, N, C]: the clean view, or the mean logits of all views."""
    views = scored.logits[:, :, 0].swapaxes(0, 1)
    return cj.ensembles.logit_pool(views) if tta else views[0]


def fitted(network: NetworkLogits, method: str, weights: Any = None) -> Any:
    return FITS[method](first_member(network.validation, tta=False)[0], network.validation.labels, weights=weights)


def scores(data: Corrupted | Skin, network: NetworkLogits, preset: Preset) -> Iterator[Row]:
    """A row for each method, with and without TTA, on each test set."""
    sets = test_sets(network)
    places: dict[str, list[tuple[str, int]]] = {name: [(name, 0)] for name in sets}
    if isinstance(data, Corrupted):
        places["corrupted"] = [(name, severity) for name in data.corruptions for severity in data.severities]
        # ECE grows as a set shrinks, so severity 0 has as many images as the corrupted sets.
        size = len(sets["corrupted"].labels)
        sets["uncorrupted"] = Scored(
            network.test.logits[..., :size, :], network.test.labels[:size], network.test.groups[:size]
        )
        places["uncorrupted"] = [("uncorrupted", 0)]
    fits = {method: fitted(network, method) for method in FITS}
    for name, scored in sets.items():
        for tta in (False, True):
            logits = first_member(scored, tta)
            for method, calibrator in fits.items():
                results = jax.device_get(
                    metrics_of(calibrator(logits), scored.labels, preset.num_bins, metric_names(data))
                )
                for index, (place, severity) in enumerate(places[name]):
                    row = {"set": place, "severity": severity, "method": method, "tta": int(tta)}
                    yield row | {metric: values[index] for metric, values in results.items()}


def retention(network: NetworkLogits) -> Iterator[Row]:
    """Table 2, for every external site."""
    for site, scored in network.shifted.items():
        for method, tta in (("uncalibrated", False), ("TS", False), ("TS", True)):
            kept = cj.metrics.retention(
                fitted(network, method)(first_member(scored, tta)[0]), scored.labels, THRESHOLDS
            )
            for threshold, count, accuracy in zip(THRESHOLDS, *jax.device_get(kept), strict=True):
                yield {
                    "set": site,
                    "method": method,
                    "tta": int(tta),
                    "threshold": f"{threshold:.2f}",
                    "kept": int(count),
                    "accuracy": accuracy,
                }


def validation_sizes(network: NetworkLogits, preset: Preset, seed: int) -> Iterator[Row]:
    """Figure 5: the in-distribution Brier score, as the mean over random parts of the validation set."""
    count, rng = len(network.validation.labels), np.random.default_rng(seed)
    ranks = np.stack([rng.permutation(count) for _ in range(preset.validation_draws)])
    for method in list(FITS)[1:]:
        for percent in range(10, 101, 10):
            fits = jax.vmap(functools.partial(fitted, network, method))(ranks < max(count * percent // 100, 1))
            for tta in (False, True):
                brier = _mean_brier(fits, first_member(network.test, tta)[0], network.test.labels)
                yield {"percent": percent, "method": method, "tta": int(tta), "brier": float(brier)}


@jax.jit
def _mean_brier(fits: Any, logits: jax.Array, labels: jax.Array) -> jax.Array:
    return jax.lax.map(lambda fit: cj.metrics.brier(fit(logits), labels), fits).mean()
