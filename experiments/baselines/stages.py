"""Training each method's network, and caching its members' logits for every view of every set."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import calib_jax as cj
from experiments import catalogue
from experiments.baselines.presets import Preset, Task
from experiments.baselines.sets import scored_sets, source
from experiments.common import networks
from experiments.common.cache import Arrays, Run
from experiments.common.networks import view_logits
from experiments.shift import sets

# By method: logits [views, K, N, C] under the name of each set, and its labels under NAME_labels.
TaskLogits = dict[str, Arrays]


def _trained(run: Run, task: Task, method: str) -> tuple[Any, Any]:
    name = f"{task.data.dataset}-{'ensemble' if method in ('single', 'laplace') else method}"
    origin, train = sets.source(run, task.data), sets.sides(run, task.data).train
    if method != "student":
        return networks.trained(run, name, origin, task.network_of(method), train)
    origin = [origin, task.network.identity]
    return networks.trained(run, name, origin, task.network_of(method), train, _lessons(run, task))


def _lessons(run: Run, task: Task) -> tuple[np.ndarray, np.ndarray]:
    """The student's images, and the probabilities that the pooled and calibrated ensemble gives them.

    The teacher is nearly sure of its training images, so half are blends of two of those.
    """
    (train, validation, _), teacher = sets.sides(run, task.data), _predictor(run, task, "ensemble")
    plain = np.asarray(train.images, np.float32) / (255 if train.images.dtype == np.uint8 else 1)
    blends, _ = cj.augment.mixup(run.key("blends"), plain, np.eye(len(train.class_names))[train.labels], alpha=1.0)
    images = np.concatenate([plain, blends])

    def taught() -> dict:
        fit = cj.ensembles.fit_pool_then_calibrate(view_logits(run, teacher, validation.images)[0], validation.labels)
        return {"probabilities": np.exp(fit(view_logits(run, teacher, images)[0]))}

    # Cached, so that a run which resumes on another device finds the same targets as its checkpoint had.
    settings = [sets.source(run, task.data), task.network.identity]
    return images, run.cached(f"{task.data.dataset}-teacher", settings, taught)["probabilities"]


def _predictor(run: Run, task: Task, method: str) -> Callable:
    """`predict(images) -> [K, B, C]`."""
    model, stacked = _trained(run, task, method)
    if method not in ("dropout", "laplace", "batch-ensemble"):
        predict = cj.parallel.ensemble_predictor(model, stacked, members_at_once=task.network.members_at_once)
        # Where the analysis takes fewer members, it takes the first, and the last snapshot is the best.
        return (lambda images: predict(images)[::-1]) if method == "snapshots" else predict
    variables = jax.tree.map(lambda x: x[0], stacked)
    if method == "dropout":
        return cj.posterior.dropout_predictor(run.key(method), model, variables, task.samples)
    if method == "batch-ensemble":
        return functools.partial(jax.jit(functools.partial(model.apply, method="members")), variables)
    features, head = (
        functools.partial(cj.models.features, model, variables, progress=False),
        variables["params"]["head"],
    )
    laplace = cj.posterior.fit_laplace(
        features(sets.sides(run, task.data).train.images), head["kernel"], head.get("bias")
    )
    sample = functools.partial(laplace.sample, run.key(method), num_samples=task.laplace_samples)
    return jax.jit(lambda images: sample(features(images)))


def train(run: Run, preset: Preset) -> None:
    for task in preset.tasks:
        scored_sets(run, task)  # which finds missing data before the training, and not after
        for method in preset.methods:
            _trained(run, task, method)


def logits(run: Run, preset: Preset) -> list[TaskLogits]:
    return [_task_logits(run, task, preset) for task in preset.tasks]


def _task_logits(run: Run, task: Task, preset: Preset) -> TaskLogits:
    views = catalogue.views[preset.views]

    def compute(method: str) -> dict:
        predict, arrays = _predictor(run, task, method), {}
        for name, scored in scored_sets(run, task).items():
            arrays[name] = view_logits(run, predict, scored["images"], name, views=views)
            arrays[f"{name}_labels"] = scored["labels"]
        return arrays

    def cached(method: str) -> Arrays:
        if method == "single" and "ensemble" in preset.methods:
            return {name: x[:, :1] if x.ndim == 4 else x for name, x in cached("ensemble").items()}
        own = {"dropout": task.samples, "laplace": task.laplace_samples, "student": task.network.identity}.get(method)
        settings = [source(run, task), task.network_of(method).identity, own, views]
        return run.cached(f"{task.data.dataset}-{method}", settings, functools.partial(compute, method))

    return {method: cached(method) for method in preset.methods}
