"""From cached logits to every table and figure."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from matplotlib.figure import Figure
from tqdm import tqdm

from experiments import catalogue
from experiments.common.cache import Run
from experiments.common.results import MAIN_METRICS, Row, Tables
from experiments.ensembles import figures, tables
from experiments.ensembles.methods import Ensemble, validation_draws
from experiments.ensembles.presets import Preset, arm_name
from experiments.ensembles.stages import TaskLogits


class Arms(NamedTuple):
    by_mixup: dict[float, Ensemble]
    unaugmented: Ensemble | None


def arms_by_dataset(run: Run, preset: Preset, logits: list[TaskLogits]) -> dict[str, Arms]:
    found = {}
    for task, cached in zip(preset.tasks, logits, strict=True):
        labels = cached.arms[arm_name(1)]["pool_labels"]
        draws = validation_draws(labels, task.split.validation_size, preset.draws, run.seed)
        named = {
            arm: Ensemble(arrays, draws, preset.num_bins, MAIN_METRICS + preset.metrics)
            for arm, arrays in cached.arms.items()
        }
        by_mixup = {alpha: named[arm_name(alpha)] for alpha in sorted([1, *task.other_mixups])}
        found[task.split.dataset] = Arms(by_mixup, named.get("unaugmented"))
    return found


def all_tables(run: Run, preset: Preset, logits: list[TaskLogits]) -> Tables:
    arms, fits = (
        arms_by_dataset(run, preset, logits),
        {name: catalogue.calibrators[name] for name in preset.calibrators},
    )
    main, lead = {name: each.by_mixup[1] for name, each in arms.items()}, next(iter(arms.values()))
    pending: dict[str, Iterator[Row]] = {
        "table1": chain(*(tables.methods(name, main[name], preset.pools) for name in arms)),
        "calibrators": chain(*(tables.other_calibrators(name, main[name], fits) for name in arms)),
        "floor": chain(*(tables.ece_floors(name, main[name]) for name in arms)),
        "table2": tables.ablation(*lead),
        "confidence": chain(*(tables.confidence(name, arms[name].by_mixup) for name in arms)),
        "figure7": tables.by_size(lead.by_mixup[1]),
    }
    if logits[0].distance is not None:
        pending["figure2"] = tables.by_distance(lead.by_mixup, logits[0].distance)
    if 0 in lead.by_mixup:
        pending["figure6"] = tables.mixup_ratios(lead.by_mixup)
        pending["mixup"] = tables.mixup_gains(lead.by_mixup)
    return run.tables(
        [preset, fits], lambda: {name: list(rows) for name, rows in tqdm(pending.items(), "Analysing", leave=False)}
    )


def all_figures(run: Run, preset: Preset, logits: list[TaskLogits], rows: Tables) -> dict[str, Figure]:
    arms = arms_by_dataset(run, preset, logits)
    main, (name, lead) = {name: each.by_mixup[1] for name, each in arms.items()}, next(iter(arms.items()))
    without_mixup = {f"{name}, no mixup": lead.by_mixup[0]} if 0 in lead.by_mixup else {}
    drawn = {
        "figure1": figures.members_and_pool(without_mixup | {f"{name}, mixup 1": main[name] for name in main}),
        "figure4": figures.own_and_shared_temperatures(main),
        "figure5": figures.methods(rows["table1"]),
        "figure7": figures.by_size(rows["figure7"]),
    }
    if several := {name: each.by_mixup for name, each in arms.items() if len(each.by_mixup) > 1}:
        drawn["figure3"] = figures.single_networks(several)
    optional = {"figure2": figures.by_distance, "figure6": figures.mixup_ratios}
    return drawn | {name: draw(rows[name]) for name, draw in optional.items() if name in rows}
