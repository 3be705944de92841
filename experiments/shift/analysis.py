"""From cached logits to every table and figure."""

from collections import defaultdict
from collections.abc import Callable

from calib_jax._runtime.progress import progress_bar
from calib_jax.plots._figures import save_png
from experiments.common.cache import Run
from experiments.common.results import LABELS, column, mean_and_spread, write_table
from experiments.shift import comparisons, figures, hekler
from experiments.shift.hekler import CLEAN, Row
from experiments.shift.presets import Preset, Skin
from experiments.shift.stages import NetworkLogits


def analyse(run: Run, preset: Preset, readers: list[list[Callable[[], NetworkLogits]]]) -> None:
    rows = run.tables(preset, lambda: _rows(readers, preset, run.seed))
    scores = rows["scores"]
    corrupted = [row for row in scores if row["dataset"] != "skin" and row["set"] != CLEAN]
    tables = {
        "table1": _averaged([row for row in scores if row["set"] == CLEAN], "method", "tta"),
        "table2": rows["retention"],
        "figure2": sorted(
            _averaged(corrupted, "severity", "method", "tta", spread=False),
            key=lambda row: (row["dataset"], row["severity"]),
        ),
        "figure3": _averaged([row for row in corrupted if row["severity"]], "set", "method", "tta", spread=False),
        "figure4": _averaged([row for row in scores if row["dataset"] == "skin"], "set", "method", "tta"),
        "figure5": _averaged(rows["sizes"], "percent", "method", "tta", spread=False),
        "differences": rows["differences"],
    }
    for name, table in tables.items():
        write_table(run.results / f"{name}.csv", table)
    for number, draw in enumerate(
        (figures.by_severity, figures.by_corruption, figures.by_site, figures.by_validation_size), 2
    ):
        save_png(draw(tables[f"figure{number}"]), run.results / f"figure{number}.png")


def _rows(readers: list[list[Callable[[], NetworkLogits]]], preset: Preset, seed: int) -> dict[str, list[Row]]:
    rows: dict[str, list[Row]] = defaultdict(list)
    with progress_bar("Analysing", sum(map(len, readers))) as bar:
        for task, task_readers in zip(preset.tasks, readers, strict=True):
            for network, read in zip(task.networks, task_readers, strict=True):
                logits = read()
                for name, table in {
                    "scores": hekler.scores(task.data, logits, preset),
                    "retention": hekler.retention(logits) if isinstance(task.data, Skin) else (),
                    "sizes": hekler.validation_sizes(logits, preset, seed),
                    "differences": comparisons.differences(logits, preset, seed),
                }.items():
                    rows[name] += [
                        {"dataset": task.data.dataset, "network": network.architecture} | row for row in table
                    ]
                bar.update()
    return rows


def _averaged(rows: list[Row], *keys: str, spread: bool = True) -> list[Row]:
    """Each metric's mean over the rows that share a data set and `keys`: over networks, and what else is left."""
    keys, groups = ("dataset", *keys), defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    table = []
    for values, group in groups.items():
        summary = mean_and_spread({name: column(group, name) for name in LABELS if name in group[0]})
        table.append(
            dict(zip(keys, values, strict=True)) | {name: x for name, x in summary.items() if spread or name in LABELS}
        )
    return table
