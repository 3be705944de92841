"""From cached logits to the tables. Views are pooled as logits, and members as probabilities."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

import calib_jax as cj
from experiments.baselines.presets import NAMES, Preset, Task
from experiments.baselines.stages import TaskLogits
from experiments.common.cache import Arrays, Run
from experiments.common.results import Row, Tables, metrics_of

_METRICS = ("accuracy", "nll", "ece", "failure_auroc")
_PREFIXES = {"clean": "", "corrupted": "corrupted_"}
_COMPARED = [prefix + name for prefix in _PREFIXES.values() for name in ("accuracy", "nll", "ece")]


@dataclasses.dataclass(frozen=True)
class Members:
    """One method's logits, of which a row of a table takes the first members and views."""

    arrays: Arrays
    preset: Preset

    @property
    def views(self) -> int:
        return self.arrays["clean"].shape[0]

    @property
    def count(self) -> int:
        return self.arrays["clean"].shape[1]

    def scores(self, stage: str, members: int, views: int) -> Row:
        """For the stage "raw" these are means over the members, each scored alone."""

        def logits(name: str) -> np.ndarray:
            return self.arrays[name][:views, :members].mean(axis=0)

        finish = _finisher(stage, logits("validation"), self.arrays["validation_labels"])
        names = tuple(dict.fromkeys(_METRICS + self.preset.metrics))
        predictions = {name: finish(logits(name)) for name in (*_PREFIXES, "unfamiliar")}
        scores: Row = {}
        for name, prefix in _PREFIXES.items():
            found = [
                metrics_of(x, self.arrays[f"{name}_labels"], self.preset.num_bins, names) for x in predictions[name]
            ]
            scores |= {prefix + metric: np.mean([each[metric] for each in jax.device_get(found)]) for metric in names}
        pairs = zip(predictions["clean"], predictions["unfamiliar"], strict=True)
        return scores | {"detection_auroc": np.mean([_detection(*pair) for pair in pairs])}


def _finisher(stage: str, validation: np.ndarray, labels: np.ndarray) -> Callable[[np.ndarray], Any]:
    """From members' logits to a list of predictions."""
    if stage == "raw":
        return list
    if stage == "pooled":
        return lambda logits: [cj.ensembles.mean_pool(logits)]
    fits = {
        "calibrated": cj.ensembles.fit_pool_then_calibrate,
        "calibrated first": cj.ensembles.fit_calibrate_then_pool,
    }
    fitted = fits[stage](validation, labels)
    return lambda logits: [fitted(logits)]


def _detection(familiar: Any, unfamiliar: Any) -> float:
    return float(cj.uncertainty.detection(*(cj.uncertainty.unfamiliarity(x) for x in (familiar, unfamiliar))).auroc)


def _doublings(most: int) -> list[int]:
    return sorted({2**power for power in range(most.bit_length())} | {most})


def _rows(task: Task, preset: Preset, logits: TaskLogits) -> Iterator[tuple[str, Row]]:
    """Each with the name of its table."""
    by_method = {method: Members(arrays, preset) for method, arrays in logits.items()}
    single = by_method["single"].scores("calibrated", 1, 1)
    for method, members in tqdm(by_method.items(), "Analysing", leave=False):
        scores, count = functools.cache(members.scores), members.count
        about = {"dataset": task.data.dataset, "method": NAMES[method]}

        def row(stage: str, used: int, views: int, method: str = method, about: Row = about) -> Row:
            runs = task.training_runs(method, used)
            passes = views * min(used, task.passes(method))
            return about | {"stage": stage, "members": used, "views": views, "training_runs": runs, "passes": passes}

        for views in (1, members.views):
            yield "table", row("raw", 1, views) | scores("raw", count, views)
            for stage in ("pooled", "calibrated"):
                yield "table", row(stage, count, views) | scores(stage, count, views)
        for used in _doublings(count) if task.passes(method) > 1 else [count]:
            for views in _doublings(members.views):
                yield "costs", row("calibrated", used, views) | scores("calibrated", used, views)
        if method != "single":
            yield "gains", about | _difference(scores("calibrated", count, 1), single)
        if count > 1:
            for views in (1, members.views):
                orders = (scores(stage, count, views) for stage in ("calibrated", "calibrated first"))
                yield "order", about | {"members": count, "views": views} | _difference(*orders)
        budget = min(task.passes(method), task.network.members, members.views)
        for views in (views for views in range(2, budget + 1) if budget % views == 0):
            splits = scores("calibrated", budget // views, views), scores("calibrated", budget, 1)
            yield (
                "budget",
                about | {"passes": budget, "members": budget // views, "views": views} | _difference(*splits),
            )


def _difference(variant: Row, baseline: Row) -> Row:
    return {name: variant[name] - baseline[name] for name in _COMPARED}


def all_tables(run: Run, preset: Preset, logits: list[TaskLogits]) -> Tables:
    """Three of the tables hold differences, which are paired within a seed.

    - gains: a calibrated method less one calibrated network.
    - order: pooling and then calibrating less the other way round.
    - budget: passes that are partly views less the same passes as members.
    """

    def compute() -> Tables:
        tables: Tables = {name: [] for name in ("table", "costs", "gains", "order", "budget")}
        for task, own in zip(preset.tasks, logits, strict=True):
            for name, row in _rows(task, preset, own):
                tables[name].append(row)
        return tables

    return run.tables(preset, compute)
