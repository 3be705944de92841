"""Running a study: three stages for each seed, a record of each, and the results over all seeds."""

import argparse
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax
from matplotlib.figure import Figure

from experiments.common.cache import Run
from experiments.common.drawing import save_figure
from experiments.common.files import write_json, write_text
from experiments.common.flags import STAGES, build_parser, preset_from
from experiments.common.provenance import hardware, versions
from experiments.common.results import Tables, over_seeds, write_table
from experiments.common.settings import plain

_OUTPUTS = ".outputs"


class Study(NamedTuple):
    description: str
    presets: Mapping[str, Any]
    train: Callable[[Run, Any], None]
    logits: Callable[[Run, Any], Any]
    tables: Callable[[Run, Any, Any], Tables]  # from the run, the preset and the logits
    figures: Callable[[Run, Any, Any, Tables], dict[str, Figure]]
    across_seeds: Callable[[Any, list[Any]], Tables] | None = None  # from the preset and every seed's logits
    seeds: Mapping[str, list[int]] = {}  # by preset, where --seeds is not given; otherwise 0
    announce: Callable[[Sequence[Run], Any], None] | None = None  # before the first stage


def main(study: Study, argv: Sequence[str] | None = None) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of a GPU's memory at once
    parser = build_parser(study.description)
    flags, overrides = parser.parse_known_args(argv)
    preset = preset_from(parser, flags, overrides, study.presets)
    flags.seeds = flags.seeds or study.seeds.get(flags.preset, [0])
    if not flags.data.is_dir():
        parser.error(f"--data must be a folder of data sets, got {flags.data}")
    if flags.distributed or flags.coordinator:
        jax.distributed.initialize(
            flags.coordinator,
            flags.num_processes,
            flags.process_id,
            cluster_detection_method=None if flags.distributed else "deactivate",
            coordinator_bind_address=flags.coordinator,
            shutdown_timeout_seconds=24 * 3600,  # the others wait while process 0 analyses
        )
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        # Compiling is much of the analysis, so keep it for the next run.
        jax.config.update("jax_compilation_cache_dir", str(flags.out / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    try:
        _run(study, preset, flags)
    except (OSError, ValueError, FloatingPointError) as error:
        parser.exit(1, f"error: {error}\n")


def _run(study: Study, preset: Any, flags: argparse.Namespace) -> None:
    results, runs = flags.out / "results", [Run(flags.data, flags.out, seed) for seed in flags.seeds]
    results.mkdir(parents=True, exist_ok=True)
    if not os.access(results, os.W_OK):
        raise PermissionError(f"{results} is read-only. Choose another --out.")
    record = {"preset": flags.preset, "seed": flags.seeds[0], "seeds": flags.seeds, "settings": plain(preset)}
    record |= {"versions": versions(), "hardware": hardware()}
    if study.announce:
        study.announce(runs, preset)
    for stage in STAGES if flags.stage is None else [flags.stage]:
        print(f"Stage: {stage}", flush=True)
        with _timed(flags.out / "history.jsonl", {"stage": stage} | record):
            found = [(study.train if stage == "train" else study.logits)(run, preset) for run in runs]
            if stage == "analyse" and jax.process_index() == 0:
                _analyse(study, preset, runs, found, results)
                write_json(results / "run.json", record)
                print(f"Tables and figures are in {results}")


def _analyse(study: Study, preset: Any, runs: list[Run], logits: list[Any], results: Path) -> None:
    by_seed = [study.tables(run, preset, each) for run, each in zip(runs, logits, strict=True)]
    folders = {results / f"seed_{run.seed}": tables for run, tables in zip(runs, by_seed, strict=True)}
    folders = {results: by_seed[0]} if len(runs) == 1 else folders | {results: over_seeds(by_seed)}
    if study.across_seeds:
        folders[results] |= study.across_seeds(preset, logits)
    figures = study.figures(runs[0], preset, logits[0], folders[results])
    _remove_earlier_outputs(results)
    written = []
    for folder, tables in folders.items():
        written += [write_table(folder / f"{name}.csv", rows) for name, rows in tables.items() if rows]
    for name, figure in figures.items():
        written += save_figure(figure, results / name)
    write_text(results / _OUTPUTS, "".join(f"{path.relative_to(results)}\n" for path in written))


def _remove_earlier_outputs(results: Path) -> None:
    """Or a table of other settings would stand beside this run's record."""
    if (listing := results / _OUTPUTS).exists():
        listed = set(listing.read_text().splitlines())
        for path in results.rglob("*"):
            if str(path.relative_to(results)) in listed:
                path.unlink()


@contextmanager
def _timed(history: Path, record: dict[str, Any]) -> Iterator[None]:
    wall, cpu = time.monotonic(), time.process_time()
    yield
    if jax.process_index() == 0:
        spent = {"seconds": round(time.monotonic() - wall), "cpu_seconds": round(time.process_time() - cpu)}
        with open(history, "a") as file:
            print(json.dumps(spent | record), file=file)
