"""How long a preset will take on this machine, from a few timed steps."""

import dataclasses
import time
from collections.abc import Sequence

import jax

import calib_jax as cj
from experiments import catalogue
from experiments.baselines.presets import Preset, Task
from experiments.common import datasets
from experiments.common.cache import Run
from experiments.common.networks import view_logits
from experiments.shift import sets

_TIMED_BATCHES = 4


def announce(runs: Sequence[Run], preset: Preset) -> None:
    if preset.estimate:
        print("Timing a few steps, to estimate the whole.", flush=True)
        minutes = len(runs) * sum(_seconds(runs[0], task, preset) for task in preset.tasks) / 60
        print(
            f"Estimate: {minutes:,.0f} minutes for {len(runs)} seeds on {jax.devices()[0].device_kind}. Compiling and "
            "the analysis come on top, and what is in the cache is not done again.",
            flush=True,
        )


def images_of(run: Run, task: Task, preset: Preset) -> tuple[int, int]:
    """How many one seed trains on, and how many it passes through a network to score them."""
    train, validation, test = map(len, sets.sides(run, task.data))
    others = len(datasets.train_and_test(run.data, task.unfamiliar, None, run.seed)[1])
    scored = (
        validation + test + min(task.data.corrupted_size or test, test) + min(task.unfamiliar_size or others, others)
    )
    shared = task.network.members if {"ensemble", "student"} & set(preset.methods) else 1
    runs = shared + len(set(preset.methods) - {"single", "laplace", "ensemble"})
    passes = sum(map(task.passes, preset.methods)) - ("ensemble" in preset.methods)  # whose first member is `single`
    return runs * task.network.recipe.epochs * train, passes * (1 + len(catalogue.views[preset.views])) * scored


def _seconds(run: Run, task: Task, preset: Preset) -> float:
    recipe, ends = dataclasses.replace(task.network.recipe, epochs=3), []
    some = sets.sides(run, task.data).train.take(slice(_TIMED_BATCHES * recipe.batch_size))
    model = task.network.model(len(some.class_names))
    # The first epoch compiles, and the last recomputes BatchNorm's statistics.
    trained = cj.training.train_ensemble(
        run.key("estimate"), model, some.images, some.labels, recipe,
        on_epoch=lambda *_: ends.append(time.perf_counter()), progress=False,
    )  # fmt: skip
    predict = cj.parallel.ensemble_predictor(*((model, trained) if isinstance(trained, dict) else (trained,)))
    for _ in range(2):
        jax.block_until_ready(view_logits(run, predict, some.images, progress=False))
        ends.append(time.perf_counter())
    trained_on, passed = images_of(run, task, preset)
    return (trained_on * (ends[1] - ends[0]) + passed * (ends[-1] - ends[-2])) / len(some)
