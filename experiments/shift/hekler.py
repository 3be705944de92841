"""Algorithm 1 with each calibrator: the numbers behind the paper's tables and figures.

A network that is an ensemble takes part through its first member.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import calib_jax as cj
from calib_jax import calibrators
from experiments import catalogue
from experiments.common.results import MAIN_METRICS, Row, log_probs_from, mean_and_spread, metrics_of
from experiments.shift.presets import Corrupted, Preset, Skin
from experiments.shift.stages import NetworkLogits, Scored

_UNCALIBRATED = calibrators.METHODS["none"].label
THRESHOLDS = np.arange(55, 100, 5) / 100
CLEAN = "clean"


def fits(preset: Preset) -> dict[str, Callable]:
    """By the label that the tables use."""
    labels = {name: method.label for name, method in calibrators.METHODS.items()}
    return {labels.get(name, name): catalogue.calibrators[name] for name in preset.calibrators}


def metric_names(data: Corrupted | Skin, preset: Preset) -> tuple[str, ...]:
    return MAIN_METRICS + (("balanced_accuracy", "auroc") if isinstance(data, Skin) else ()) + preset.metrics


def test_sets(network: NetworkLogits) -> dict[str, Scored]:
    return {CLEAN: network.test} | network.shifted


def first_member(scored: Scored, tta: bool) -> Any:
    """[sets, N, C]: the clean view, or the mean logits of all views."""
    views = scored.logits[:, :, 0].swapaxes(0, 1)
    return cj.ensembles.logit_pool(views) if tta else views[0]


def fitted(network: NetworkLogits, fit: Callable, chosen: np.ndarray | bool = True) -> Any:
    logits, labels = first_member(network.validation, tta=False)[0], network.validation.labels
    return functools.partial(log_probs_from, fit(logits, labels, weights=np.ones(len(labels), np.float32) * chosen))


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
    by_method = {method: fitted(network, fit) for method, fit in fits(preset).items()}
    for name, scored in sets.items():
        for tta in (False, True):
            logits = first_member(scored, tta)
            for method, calibrator in by_method.items():
                outputs = np.stack([calibrator(one_set) for one_set in logits])
                results = jax.device_get(
                    metrics_of(outputs, scored.labels, preset.num_bins, metric_names(data, preset))
                )
                results["ece_floor"] = [cj.uncertainty.ece_floor(z, num_bins=preset.num_bins) for z in outputs]
                for index, (place, severity) in enumerate(places[name]):
                    row = {"set": place, "severity": severity, "method": method, "tta": int(tta)}
                    yield row | {metric: values[index] for metric, values in results.items()}


def gains_by_severity(data: Corrupted, network: NetworkLogits, preset: Preset) -> Iterator[Row]:
    """What TTA changes in the Brier score, with the standard error over images, which all corruptions share."""
    scored = network.shifted["corrupted"]
    truth = np.eye(scored.logits.shape[-1])[scored.labels]
    for method, fit in fits(preset).items():
        calibrator = fitted(network, fit)
        before, after = (
            np.stack(
                [((np.exp(calibrator(one_set)) - truth) ** 2).sum(axis=1) for one_set in first_member(scored, tta)]
            )
            for tta in (False, True)
        )
        changes = (after - before).reshape(len(data.corruptions), len(data.severities), -1).mean(axis=0)
        for severity, change in zip(data.severities, changes, strict=True):
            error = change.std(ddof=1) / np.sqrt(len(change))
            yield {"severity": severity, "method": method, "brier_change": change.mean(), "brier_change_sd": error}


def retention(network: NetworkLogits) -> Iterator[Row]:
    """Table 2, for every external site."""
    for site, scored in network.shifted.items():
        for name, tta in (("none", False), ("temperature", False), ("temperature", True)):
            method = calibrators.METHODS[name]
            kept = cj.metrics.retention(
                fitted(network, method.fit)(first_member(scored, tta)[0]), scored.labels, THRESHOLDS
            )
            for threshold, count, accuracy in zip(THRESHOLDS, *jax.device_get(kept), strict=True):
                yield {
                    "set": site,
                    "method": method.label,
                    "tta": int(tta),
                    "threshold": f"{threshold:.2f}",
                    "kept": int(count),
                    "accuracy": accuracy,
                }


def validation_sizes(network: NetworkLogits, preset: Preset, seed: int) -> Iterator[Row]:
    """Figure 5: the in-distribution Brier score, over random parts of the validation set."""
    count, rng = len(network.validation.labels), np.random.default_rng(seed)
    ranks = [rng.permutation(count) for _ in range(preset.validation_draws)]
    tests = [first_member(network.test, tta)[0] for tta in (False, True)]
    for method, fit in fits(preset).items():
        for percent in range(10, 101, 10) if method != _UNCALIBRATED else ():
            drawn = [fitted(network, fit, rank < max(count * percent // 100, 1)) for rank in ranks]
            for tta, logits in enumerate(tests):
                brier = [cj.metrics.brier(calibrator(logits), network.test.labels) for calibrator in drawn]
                yield {"percent": percent, "method": method, "tta": tta} | mean_and_spread({"brier": brier})
