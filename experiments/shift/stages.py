"""Training the study's networks and caching their logits for every view of every set."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import calib_jax as cj
from experiments import catalogue
from experiments.common.cache import Run
from experiments.common.networks import Network, trained_predictor, view_logits
from experiments.shift import sets
from experiments.shift.presets import Corrupted, Preset, Skin


class Scored(NamedTuple):
    logits: np.ndarray  # [sets, 1 + T, K, N, C]: the sets are corruptions of the same images, or just one
    labels: np.ndarray
    groups: np.ndarray


class NetworkLogits(NamedTuple):
    validation: Scored
    test: Scored
    shifted: dict[str, Scored]  # by site, or "corrupted" with every severity of each corruption in turn
    perturbed: Scored  # validation images under each level of noise, without views


@functools.lru_cache(maxsize=1)
def _predictor(run: Run, data: Corrupted | Skin, network: Network) -> Callable:
    name = f"{data.dataset}-{network.architecture}"
    return trained_predictor(run, name, sets.source(run, data), network, sets.sides(run, data).train)


def train(run: Run, preset: Preset) -> None:
    for task in preset.tasks:
        for network in task.networks:
            _predictor(run, task.data, network)


def logits(run: Run, preset: Preset) -> list[list[Callable[[], NetworkLogits]]]:
    """Fill the cache, and return a reader for each task's networks: together they may not fit in memory."""
    readers: list[list[Callable[[], NetworkLogits]]] = [
        [functools.partial(_network_logits, run, task.data, network, preset) for network in task.networks]
        for task in preset.tasks
    ]
    for task_readers in readers:
        for read in task_readers:
            read()
    return readers


def _network_logits(run: Run, data: Corrupted | Skin, network: Network, preset: Preset) -> NetworkLogits:
    if preset.views is None:
        policy = preset.policy
        if policy.interpolation == "cubic" and policy.resize is None:  # as in training
            policy = dataclasses.replace(policy, resize=network.resize)
        options = {"num_augmentations": preset.num_augmentations, "augment": policy}
    else:
        options = {"num_augmentations": 0, "views": catalogue.views[preset.views]}

    def scored(
        name: str, load: Callable[[], cj.data.ImageSet], settings: object = None, views: dict = options
    ) -> Scored:
        def compute() -> dict:
            dataset, predict = load(), _predictor(run, data, network)
            print(f"  logits: {name}", flush=True)
            groups = np.arange(len(dataset)) if dataset.groups is None else dataset.groups
            return {
                "logits": view_logits(run, predict, dataset.images, name, **views)[None],
                "labels": dataset.labels,
                "groups": groups,
            }

        key = [sets.source(run, data), network.identity, *views.values(), settings]
        return Scored(**run.cached(f"{data.dataset}-{network.architecture}-{name}", key, compute))

    validation = scored("validation", lambda: sets.sides(run, data).validation)
    test = scored("test", lambda: sets.sides(run, data).test)
    noisy = [
        scored(f"noise{level:.3f}", functools.partial(sets.perturbed_set, run, data, level), sets.MOST_PERTURBED, {})
        for level in sets.NOISE_LEVELS
    ]
    if isinstance(data, Skin):
        sites = sets.SITES[data.source]
        shifted = {site: scored(sites[site], functools.partial(sets.external_site, run, data, site)) for site in sites}
        return NetworkLogits(validation, test, shifted, _joined(noisy))
    parts = [
        scored(
            f"{name}{severity}",
            functools.partial(sets.corrupted_set, run, data, name, severity),
            sets.corruption_source(run, data),
        )
        for name in data.corruptions
        for severity in data.severities
    ]
    return NetworkLogits(validation, test, {"corrupted": _joined(parts)}, _joined(noisy))


def _joined(parts: list[Scored]) -> Scored:
    return parts[0]._replace(logits=np.concatenate([part.logits for part in parts]))
