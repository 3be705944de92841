"""What the studies share: flags, three stages, a cache keyed by settings, and a record of each run."""

import argparse
import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import os
import platform
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

import calib_jax
import experiments
from calib_jax._io.atomic import atomic_write, write_text
from calib_jax._io.npz import read_npz

CACHE_FORMAT = 1
STAGES = ("train", "logits", "analyse")
Arrays = dict[str, np.ndarray]


def plain(value: Any) -> Any:
    """Settings as JSON values."""
    if dataclasses.is_dataclass(value):
        return {"type": type(value).__name__} | {name: plain(x) for name, x in vars(value).items()}
    if isinstance(value, Mapping):
        return {name: plain(x) for name, x in value.items()}
    return [plain(x) for x in value] if isinstance(value, tuple | list) else value


@functools.cache
def fingerprint(path: Path) -> str:
    """A hash of the name, size and both ends of every file under `path`: quick even for a large set."""
    checksum = hashlib.sha256()
    for file in sorted(path.rglob("[!.]*")):
        if file.is_file():
            size, start = file.stat().st_size, 1 << (16 if file.suffix.lower() in (".jpg", ".jpeg", ".png") else 20)
            with open(file, "rb") as stream:
                checksum.update(f"{file.relative_to(path)}:{size}".encode() + stream.read(start))
                stream.seek(max(size - 4096, 0))
                checksum.update(stream.read())
    return checksum.hexdigest()[:16]


def _code() -> str:
    """A hash of our source, less the figures, so that restyling a plot recomputes nothing."""
    files = [
        file for root in (calib_jax.__file__, experiments.__file__) for file in sorted(Path(root).parent.rglob("*.py"))
    ]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files if file.name != "figures.py")).hexdigest()


def hardware() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": names[0] if names else platform.processor(),
        "cores": os.cpu_count(),
        "devices": [device.device_kind for device in jax.devices()],
        "processes": jax.process_count(),
    }


def versions(*extra: str) -> dict[str, str]:
    packages = ("calib_jax", "jax", "flax", "optax", "numpy", *extra)
    return {"python": platform.python_version()} | {name: importlib.metadata.version(name) for name in packages}


@dataclasses.dataclass(frozen=True)
class Run:
    data: Path
    out: Path
    seed: int
    logit_files: set[str] = dataclasses.field(default_factory=set, compare=False)  # those this run has asked for

    @property
    def results(self) -> Path:
        return self.out / "results"

    def path(self, kind: str, name: str, settings: Any) -> Path:
        """A place that belongs to these settings alone, so that a changed setting finds nothing stale."""
        text = json.dumps([self.seed, plain(settings)], sort_keys=True)
        return self.out / kind / f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:12]}"

    def cached(self, name: str, settings: Any, compute: Callable[[], Mapping[str, Any]]) -> Arrays:
        path = Path(f"{self.path('logits', name, settings)}.npz")
        self.logit_files.add(path.name)
        if path.exists():
            return read_cache(path)
        arrays = {key: np.asarray(x) for key, x in compute().items()}
        if jax.process_index() == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as file:
                np.savez(file, allow_pickle=False, format_version=CACHE_FORMAT, **arrays)
        if jax.process_count() > 1:  # or another process might miss the file and compute it again, alone
            multihost_utils.sync_global_devices(name)
        return arrays

    def tables(self, settings: Any, compute: Callable[[], Any]) -> Any:
        """Rows of numbers, kept for as long as the settings, the logits and the code behind them stay the same."""
        path = Path(f"{self.path('tables', 'rows', [settings, sorted(self.logit_files), _code(), versions()])}.json")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path, json.dumps(compute(), default=float))
        return json.loads(path.read_text())

    def key(self, *names: Any) -> jax.Array:
        """A random key for each purpose, fixed by the run's seed."""
        number = int.from_bytes(hashlib.sha256(repr(names).encode()).digest()[:3])
        return jax.random.fold_in(jax.random.key(self.seed), number)


def read_cache(path: Path) -> Arrays:
    arrays = read_npz(path)
    if (version := arrays.pop("format_version")) > CACHE_FORMAT:
        raise ValueError(f"{path} has cache format {version}. Upgrade calib_jax, or choose another --out.")
    return arrays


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
