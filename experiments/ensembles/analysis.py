"""From cached logits to every table and figure."""

from collections.abc import Iterator, Mapping

from calib_jax._runtime.progress import progress_bar
from calib_jax.plots._figures import save_png
from experiments.common.cache import Run
from experiments.common.results import write_table
from experiments.ensembles import figures, tables
from experiments.ensembles.methods import Ensemble, validation_draws
from experiments.ensembles.presets import Preset, arm_name
from experiments.ensembles.stages import TaskLogits


def analyse(run: Run, preset: Preset, logits: list[TaskLogits]) -> None:
    arms, by_mixup = {}, {}
    for task, cached in zip(preset.tasks, logits, strict=True):
        name = task.split.dataset
        draws = validation_draws(
            cached.arms[arm_name(1)]["pool_labels"], task.split.validation_size, preset.draws, run.seed
        )
        arms[name] = {arm: Ensemble(arrays, draws, preset.num_bins) for arm, arrays in cached.arms.items()}
        by_mixup[name] = {alpha: arms[name][arm_name(alpha)] for alpha in sorted([1, *task.other_mixups])}
    main = {name: ensembles[1] for name, ensembles in by_mixup.items()}
    lead, distance = preset.tasks[0].split.dataset, logits[0].distance
    if distance is None:
        raise ValueError("The first task of a preset needs an embedding, for Figure 2.")
    pending = {
        "table1": (row for name in main for row in tables.methods(name, main[name])),
        "table2": tables.ablation(by_mixup[lead], arms[lead]["unaugmented"]),
        "confidence": (row for name in main for row in tables.confidence(name, by_mixup[name])),
        "figure2": tables.by_distance(by_mixup[lead], distance),
        "figure6": tables.mixup_ratios(by_mixup[lead]),
        "figure7": tables.by_size(main[lead]),
    }
    rows = run.tables(preset, lambda: _computed(pending))
    for name, table in rows.items():
        write_table(run.results / f"{name}.csv", table)
    drawn = [
        figures.members_and_pool(
            {f"{lead}, no mixup": by_mixup[lead][0]} | {f"{name}, mixup 1": main[name] for name in main}
        ),
        figures.by_distance(rows["figure2"], distance),
        figures.single_networks({name: ensembles for name, ensembles in by_mixup.items() if len(ensembles) > 1}),
        figures.own_and_shared_temperatures(main),
        figures.methods(rows["table1"]),
        figures.mixup_ratios(rows["figure6"]),
        figures.by_size(rows["figure7"]),
    ]
    for number, figure in enumerate(drawn, 1):
        save_png(figure, run.results / f"figure{number}.png")


def _computed(pending: Mapping[str, Iterator[tables.Row]]) -> dict[str, list[tables.Row]]:
    rows = {}
    with progress_bar("Analysing", len(pending)) as bar:
        for name, table in pending.items():
            rows[name] = list(table)
            bar.update()
    return rows
