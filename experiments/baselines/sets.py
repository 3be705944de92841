"""The images on which every method is calibrated and scored."""

import functools
import itertools

import numpy as np

import calib_jax as cj
from experiments.baselines.presets import Task
from experiments.common import datasets
from experiments.common.cache import Arrays, Run
from experiments.shift import sets


def source(run: Run, task: Task) -> list:
    """What those images depend on."""
    unfamiliar = [datasets.identity(run, task.unfamiliar), task.unfamiliar_size]
    return [sets.source(run, task.data), sets.corruption_source(run, task.data), task.data, unfamiliar]


@functools.lru_cache(maxsize=1)
def scored_sets(run: Run, task: Task) -> dict[str, Arrays]:
    """Images and labels, by the name of the set."""
    _, validation, test = sets.sides(run, task.data)
    _, others = datasets.train_and_test(run.data, task.unfamiliar, None, run.seed)
    if others.images.shape[1:] != test.images.shape[1:]:
        raise ValueError(
            f"The images of {task.unfamiliar} have the shape {others.images.shape[1:]}, and those of "
            f"{task.data.dataset} {test.images.shape[1:]}. Choose unfamiliar images of the same shape."
        )
    others = others.take(np.random.default_rng(run.seed).permutation(len(others))[: task.unfamiliar_size])
    parts = {"validation": [validation], "clean": [test], "corrupted": _corrupted(run, task), "unfamiliar": [others]}
    return {
        name: {side: np.concatenate([getattr(x.in_memory(), side) for x in own]) for side in ("images", "labels")}
        for name, own in parts.items()
    }


def _corrupted(run: Run, task: Task) -> list[cj.data.ImageSet]:
    """Each corruption gets images of its own, which tells more for the passes than the same few images would."""
    kinds = list(itertools.product(task.data.corruptions, task.data.severities))
    rows = np.random.default_rng(run.seed).permutation(len(sets.sides(run, task.data).test))[: task.data.corrupted_size]
    if len(rows) < len(kinds):
        raise ValueError(f"{len(rows)} test images are too few for {len(kinds)} corruptions and severities.")
    shares = rows[: len(rows) - len(rows) % len(kinds)].reshape(len(kinds), -1)
    return [sets.corrupted_set(run, task.data, *kind, np.sort(own)) for kind, own in zip(kinds, shares, strict=True)]
