"""Training a network at each home, and caching its logits at each site: as it is, on views, and adapted."""

import dataclasses
import functools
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
    sites: dict[sets.Site, Arrays]  # as `_at_site` gives them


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
    return TaskLogits(
        validation,
        {
            site: run.cached(
                f"{_name(task)}-{site.name}", [*key, *site], functools.partial(_at_site, run, task, site, preset)
            )
            for site in sets.sites(task.data)
        },
    )


@functools.partial(jax.jit, static_argnums=(0, 3))
def _forward(model: Any, variables: Any, images: Any, reestimate: bool = False) -> jax.Array:
    """In training mode, BatchNorm uses the statistics of the batch itself. That is plain re-estimation."""
    return model.apply(variables, images, train=reestimate, mutable=["batch_stats"])[0]


def predictions(run: Run, model: Any, variables: Any, images: Any, **views: Any) -> np.ndarray:
    """[1 + views, N, C]."""
    predict, views = functools.partial(_forward, model, variables), {"num_augmentations": 0, **views}
    return np.asarray(cj.tta.view_logits(run.key("views"), predict, images, batch_size=BATCH, **views))


def _labelled(dataset: cj.data.ImageSet) -> dict[str, Any]:
    return {"labels": dataset.labels, "groups": np.arange(len(dataset)) if dataset.groups is None else dataset.groups}


def _on_validation(run: Run, task: Task) -> dict[str, Any]:
    validation = sets.sides(run, task.data).validation
    return {"logits": predictions(run, *trained(run, task), validation.images)[0], **_labelled(validation)}


def _at_site(run: Run, task: Task, site: sets.Site, preset: Preset) -> dict[str, Any]:
    print(f"  logits: {_name(task)} at {site.name}, {site.shares}", flush=True)
    (model, variables), dataset = trained(run, task), sets.images_at(run, task, site)
    policy = preset.policy
    if policy.interpolation == "cubic" and policy.resize is None:  # as in training
        policy = dataclasses.replace(policy, resize=task.network.resize)
    views = predictions(
        run, model, variables, dataset.images, num_augmentations=preset.num_augmentations, augment=policy
    )
    true_shares = np.bincount(dataset.labels, minlength=len(dataset.class_names)) / len(dataset)
    found = {"views": views, "reestimated": _forward(model, variables, dataset.images / np.float32(255), True)}
    for name, shares in {"matched": None, "stated": true_shares}.items():
        match = reference(run, task).match(model, variables, dataset.images, shares=shares, batch_size=BATCH)
        found[name] = predictions(run, model, match.variables, dataset.images)[0] if match.shifted else views[0]
    return found | {"fired": match.shifted, **_labelled(dataset)}
