"""Training the study's networks and caching their logits."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np

import calib_jax as cj
from experiments.common import datasets
from experiments.common.cache import Arrays, Run
from experiments.common.networks import Network, trained_predictor, view_logits
from experiments.ensembles.presets import Preset, Split, Task

_EMBEDDING_SIZE = 128
_UNLABELLED_A_TRAINING_IMAGE = 50  # bounds SimCLR's data for tiny presets


class Sides(NamedTuple):
    train: cj.data.ImageSet
    pool: cj.data.ImageSet
    test: cj.data.ImageSet


class TaskLogits(NamedTuple):
    """Each arm holds logits [K, N, C] under "train", "pool" and "test", and labels under "train_labels" etc."""

    arms: dict[str, Arrays]
    distance: np.ndarray | None


@functools.lru_cache(maxsize=1)
def sides(run: Run, split: Split) -> Sides:
    """Training images, the pool for validation draws and test images, with no image or patient in two."""
    available, test = datasets.train_and_test(run.data, split.dataset, split.image_size, run.seed)
    chosen = cj.data.balanced_subset(available, split.train_size + split.pool_size, seed=run.seed)
    train, pool = cj.data.split(chosen, (split.train_size, split.pool_size), seed=run.seed)
    if split.test_size is not None:
        test = cj.data.balanced_subset(test, split.test_size, seed=run.seed)
    return Sides(train.in_memory(), pool.in_memory(), test.in_memory())


def _centre(images: Any, side: int | None) -> Any:
    if side is None:
        return images
    top, left = ((length - side) // 2 for length in images.shape[1:3])
    if min(top, left) < 0:
        raise ValueError(f"crop is {side}, but the images have shape {images.shape[1:]}.")
    return images[:, top : top + side, left : left + side]


def _source(run: Run, task: Task) -> list:
    return [datasets.identity(run, task.split.dataset, task.split.image_size), task.split]


def _ensemble(run: Run, task: Task, arm: str, network: Network) -> Callable:
    return trained_predictor(
        run, f"{task.split.dataset}-{arm}", _source(run, task), network, sides(run, task.split).train
    )


def _embedder(run: Run, task: Task, network: Network) -> Callable:
    split, model = task.split, network.model(_EMBEDDING_SIZE)
    print(f"{split.dataset}: SimCLR embedding", flush=True)
    available, _ = datasets.train_and_test(run.data, split.dataset, split.image_size, run.seed)
    rows = np.random.default_rng(run.seed).permutation(len(available))[
        : _UNLABELLED_A_TRAINING_IMAGE * split.train_size
    ]
    variables = cj.training.train_embedding(
        run.key("embedding"),
        model,
        available.take(rows).in_memory().images,
        network.recipe,
        checkpoint_dir=run.path("checkpoints", f"{split.dataset}-embedding", [_source(run, task), network.identity]),
        mesh=cj.parallel.make_mesh(),
    )
    stacked = jax.tree.map(lambda x: x[None], variables)
    members = (model, stacked) if isinstance(model, nn.Module) else (stacked, None)
    return cj.parallel.ensemble_predictor(*members, mesh=cj.parallel.make_mesh())


def train(run: Run, preset: Preset) -> None:
    for task in preset.tasks:
        for arm, network in task.arms().items():
            _ensemble(run, task, arm, network)
        if task.embedding is not None:
            _embedder(run, task, task.embedding)


def logits(run: Run, preset: Preset) -> list[TaskLogits]:
    return [_task_logits(run, task) for task in preset.tasks]


def _task_logits(run: Run, task: Task) -> TaskLogits:
    def cached(name: str, network: Network, compute: Callable) -> Arrays:
        settings = [_source(run, task), network.identity]
        return run.cached(f"{task.split.dataset}-{name}", settings, lambda: compute(name, network))

    def arm_logits(arm: str, network: Network) -> Arrays:
        predict = _ensemble(run, task, arm, network)
        arrays: Arrays = {}
        for side, dataset in sides(run, task.split)._asdict().items():
            images = _centre(dataset.images, task.split.crop)
            arrays |= {side: view_logits(run, predict, images)[0], f"{side}_labels": dataset.labels}
        return arrays

    def distances(_: str, network: Network) -> dict:
        embed, (train, _pool, test) = _embedder(run, task, network), sides(run, task.split)
        embedded = (view_logits(run, embed, side.images)[0, 0] for side in (test, train))
        return {"distance": cj.training.nearest_distance(*embedded)}

    arms = {arm: cached(arm, network, arm_logits) for arm, network in task.arms().items()}
    return TaskLogits(
        arms, None if task.embedding is None else cached("distance", task.embedding, distances)["distance"]
    )
