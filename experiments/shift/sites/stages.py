"""Training a network at each home, and caching its logits at each site: as it is, on views, and adapted."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import calib_jax as cj
from experiments.common import networks
from experiments.common.cache import Arrays, Run
from experiments.shift.sites import sets
from experiments.shift.sites.presets import Hospital, Preset, Task

BATCH = 50


class TaskLogits(NamedTuple):
    validation: Arrays  # logits [N, C], labels and groups
    sites: dict[sets.Site, Arrays]  # as `_unmatched` and `_matched` give them


def home_name(task: Task) -> str:
    return task.data.home if isinstance(task.data, Hospital) else task.data.dataset


def _name(task: Task) -> str:
    return f"{home_name(task)}-{task.network.architecture}"


@functools.lru_cache(maxsize=1)
def trained(run: Run, task: Task) -> tuple[Any, Any]:
    """The Linen module and its variables."""
    train_side = sets.sides(run, task.data).train
    model, members = networks.trained(run, _name(task), sets.source(run, task.data), task.network, train_side)
    return model, jax.tree.map(lambda stacked: stacked[0], members)


@functools.lru_cache(maxsize=1)
def reference(run: Run, task: Task) -> cj.shift.FeatureReference:
    validation = sets.sides(run, task.data).validation
    return cj.shift.fit_feature_reference(*trained(run, task), validation.images, validation.labels, batch_size=BATCH)


def train(run: Run, preset: Preset) -> None:
    for task in preset.tasks:
        trained(run, task)


def logits(run: Run, preset: Preset) -> list[TaskLogits]:
    return [_task_logits(run, task, preset) for task in preset.tasks]


def _task_logits(run: Run, task: Task, preset: Preset) -> TaskLogits:
    key = [sets.source(run, task.data), task.network.identity]
    validation = run.cached(f"{_name(task)}-validation", key, functools.partial(_on_validation, run, task))
    key += [task.site_size, preset.policy, preset.num_augmentations]

    def at(site: sets.Site) -> Arrays:
        name, images = f"{_name(task)}-{site.name}", functools.cache(lambda: sets.images_at(run, task, site))
        plain = run.cached(name, [*key, *site], lambda: _unmatched(run, task, images(), preset))
        return plain | run.cached(
            f"{name}-matched", [*key, *site, preset.match_size], lambda: _matched(run, task, images(), preset, plain)
        )

    return TaskLogits(validation, {site: at(site) for site in sets.sites(task.data)})


@functools.partial(jax.jit, static_argnums=(0, 3))
def _forward(model: Any, variables: Any, images: Any, reestimate: bool = False) -> jax.Array:
    """In training mode, BatchNorm uses the statistics of the batch itself. That is plain re-estimation."""
    return model.apply(variables, images, train=reestimate, mutable=["batch_stats"])[0]


def predictions(run: Run, predict: Callable, images: Any, **views: Any) -> np.ndarray:
    """[1 + views, N, C]."""
    views = {"num_augmentations": 0, **views}
    return np.asarray(cj.tta.view_logits(run.key("views"), predict, images, batch_size=BATCH, **views))


def as_predict(model: Any, variables: Any) -> Callable:
    return functools.partial(_forward, model, variables)


def _labelled(dataset: cj.data.ImageSet) -> dict[str, Any]:
    return {"labels": dataset.labels, "groups": np.arange(len(dataset)) if dataset.groups is None else dataset.groups}


def _on_validation(run: Run, task: Task) -> dict[str, Any]:
    validation = sets.sides(run, task.data).validation
    return {"logits": predictions(run, as_predict(*trained(run, task)), validation.images)[0], **_labelled(validation)}


def _unmatched(run: Run, task: Task, dataset: cj.data.ImageSet, preset: Preset) -> dict[str, Any]:
    network, policy = trained(run, task), preset.policy
    if policy.interpolation == "cubic" and policy.resize is None:  # as in training
        policy = dataclasses.replace(policy, resize=task.network.resize)
    options = {"num_augmentations": preset.num_augmentations, "augment": policy}
    return {
        "views": predictions(run, as_predict(*network), dataset.images, **options),
        "reestimated": _forward(*network, np.asarray(dataset.images) / np.float32(255), True),
        **_labelled(dataset),
    }


def _matched(run: Run, task: Task, dataset: cj.data.ImageSet, preset: Preset, plain: Arrays) -> dict[str, Any]:
    print(f"  matching {_name(task)}", flush=True)
    model, variables = trained(run, task)
    with warnings.catch_warnings(action="ignore", category=cj.CalibrationWarning):  # withholding a match is a result
        match = reference(run, task).match(model, variables, dataset.images[: preset.match_size], batch_size=BATCH)
    is_matched = match.shares is not None
    both: dict[str, Callable] = {"matched": match, "one_pass": as_predict(model, match.variables)}
    found = {
        name: predictions(run, predict, dataset.images)[0] if is_matched else plain["views"][0]
        for name, predict in both.items()
    }
    return found | {
        "fired": match.shifted,
        "statistic": match.statistic,
        "shares": match.shares if is_matched else [],
    }
