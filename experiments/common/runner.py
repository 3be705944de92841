"""Running a study: its flags, its three stages, and a record of each."""

import argparse
import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from calib_jax._io.atomic import write_text
from experiments.common.cache import Run
from experiments.common.provenance import hardware, versions
from experiments.common.settings import plain

STAGES = ("train", "logits", "analyse")


def main(
    description: str,
    presets: Mapping[str, Any],
    train: Callable[[Run, Any], None],
    logits: Callable[[Run, Any], Any],
    analyse: Callable[[Run, Any, Any], None],
    argv: Sequence[str] | None = None,
) -> None:
    """Run a study: `train(run, preset)`, `logits(run, preset)`, then `analyse(run, preset, logits)`."""
    parser = _parser(description, list(presets))
    flags = parser.parse_args(argv)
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
    run, preset = Run(flags.data, flags.out, flags.seed), presets[flags.preset]
    run.results.mkdir(parents=True, exist_ok=True)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        # Compiling is much of the analysis, so keep it for the next run.
        jax.config.update("jax_compilation_cache_dir", str(run.out / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    record = {"preset": flags.preset, "seed": run.seed, "settings": plain(preset)}
    record |= {"versions": versions(), "hardware": hardware()}
    stages = {
        "train": lambda: train(run, preset),
        "logits": lambda: logits(run, preset),
        "analyse": lambda: _analyse(analyse, run, preset, logits(run, preset), record),
    }
    for stage in STAGES if flags.stage is None else [flags.stage]:
        print(f"Stage: {stage}", flush=True)
        wall, cpu = time.monotonic(), time.process_time()
        try:
            stages[stage]()
        except (OSError, ValueError, FloatingPointError) as error:
            parser.exit(1, f"error: {error}\n")
        if jax.process_index() == 0:
            spent = {
                "seconds": round(time.monotonic() - wall),
                "cpu_seconds": round(time.process_time() - cpu),
            }
            with open(run.out / "history.jsonl", "a") as history:
                print(json.dumps({"stage": stage} | spent | record), file=history)


def _analyse(analyse: Callable, run: Run, preset: Any, logits: Any, record: dict[str, Any]) -> None:
    if jax.process_index() == 0:
        analyse(run, preset, logits)
        write_text(run.results / "run.json", json.dumps(record, indent=1) + "\n")
        print(f"Tables and figures are in {run.results}")


def _parser(description: str, presets: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--preset", choices=presets, required=True)
    parser.add_argument("--data", type=Path, required=True, help="the folder of data sets")
    parser.add_argument("--out", type=Path, required=True, help="for checkpoints, logits and results; resumes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stage", choices=STAGES, help="stop after this stage, computing only what it lacks")
    hosts = parser.add_argument_group("several hosts, with --out on a shared file system")
    hosts.add_argument("--distributed", action="store_true", help="let JAX detect a Slurm, MPI or TPU cluster")
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    hosts.add_argument("--num-processes", type=int)
    hosts.add_argument("--process-id", type=int)
    return parser
