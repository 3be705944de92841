"""From cached logits to every table and figure."""

from collections import defaultdict
from collections.abc import Callable

from matplotlib.figure import Figure
from tqdm import tqdm

from experiments.common.cache import Run
from experiments.common.networks import Network
from experiments.common.results import Row, Tables, grouped, mean_and_spread
from experiments.shift import comparisons, figures, hekler
from experiments.shift.hekler import CLEAN
from experiments.shift.presets import Preset, Skin, Task
from experiments.shift.stages import NetworkLogits

Readers = list[list[Callable[[], NetworkLogits]]]


def all_tables(run: Run, preset: Preset, readers: Readers) -> Tables:
    rows = run.tables([preset, hekler.fits(preset)], lambda: _rows(readers, preset, run.seed))
    families = {
        (task.data.dataset, each.architecture): _family(task, each) for task in preset.tasks for each in task.networks
    }

    def averaged(rows: list[Row], *keys: str, spread: bool = False) -> list[Row]:
        """Means over like networks, and over whatever else `keys` leave out."""
        renamed = [row | {"network": families[row["dataset"], row["network"]]} for row in rows]
        return [
            key | (mean_and_spread(values) if spread else {name: x.mean() for name, x in values.items()})
            for key, values in grouped(renamed, ("dataset", "network", *keys))
        ]

    scores = rows["scores"]
    corrupted = [row for row in scores if row["dataset"] != "skin" and row["set"] != CLEAN]
    return {
        "table1": averaged([row for row in scores if row["set"] == CLEAN], "method", "tta", spread=True),
        "table2": rows["retention"],
        "figure2": averaged(sorted(corrupted, key=lambda row: row["severity"]), "severity", "method", "tta"),
        "figure3": averaged([row for row in corrupted if row["severity"]], "set", "method", "tta"),
        "figure4": averaged([row for row in scores if row["dataset"] == "skin"], "set", "method", "tta", spread=True),
        "figure5": averaged(rows["sizes"], "percent", "method", "tta"),
        "gains": averaged(rows["gains"], "severity", "method"),
        "differences": rows["differences"],
    }


def all_figures(_run: Run, _preset: Preset, _readers: Readers, tables: Tables) -> dict[str, Figure]:
    drawings: dict[str, Callable[[list[Row]], Figure]] = {
        "figure2": lambda rows: figures.by_severity(rows, tables["gains"]),
        "figure3": figures.by_corruption,
        "figure4": figures.by_site,
        "figure5": figures.by_validation_size,
    }
    return {name: draw(tables[name]) for name, draw in drawings.items() if tables[name]}


def _family(task: Task, network: Network) -> str:
    """Networks are alike if they are trained alike, as the paper's nine are."""
    alike = [each for each in task.networks if (each.recipe, each.pretrained) == (network.recipe, network.pretrained)]
    return network.architecture if len(alike) == 1 else f"{alike[0].architecture} and {len(alike) - 1} more"


def _rows(readers: Readers, preset: Preset, seed: int) -> Tables:
    rows: Tables = defaultdict(list)
    with tqdm(desc="Analysing", total=sum(map(len, readers)), leave=False) as bar:
        for task, task_readers in zip(preset.tasks, readers, strict=True):
            for network, read in zip(task.networks, task_readers, strict=True):
                logits, data = read(), task.data
                for name, table in {
                    "scores": hekler.scores(data, logits, preset),
                    "retention": hekler.retention(logits) if isinstance(data, Skin) else (),
                    "gains": () if isinstance(data, Skin) else hekler.gains_by_severity(data, logits, preset),
                    "sizes": hekler.validation_sizes(logits, preset, seed),
                    "differences": comparisons.differences(logits, preset, seed),
                }.items():
                    rows[name] += [{"dataset": data.dataset, "network": network.architecture} | row for row in table]
                bar.update()
    return rows
