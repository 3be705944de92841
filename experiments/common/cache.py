"""A run's folder, in which everything is stored under a hash of its settings."""

import dataclasses
import hashlib
import json
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

import calib_jax as cj
from experiments import catalogue
from experiments.common import sources
from experiments.common.files import read_json, write_json
from experiments.common.provenance import code_digest, versions
from experiments.common.settings import identifying

CACHE_FORMAT = 1
Arrays = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Run:
    data: Path
    out: Path
    seed: int
    logit_files: set[str] = dataclasses.field(default_factory=set, compare=False)  # those this run has asked for

    def path(self, kind: str, name: str, settings: Any) -> Path:
        """A place that belongs to these settings alone, so that a changed setting finds nothing stale."""
        text = json.dumps([self.seed, identifying(settings)], sort_keys=True)
        return self.out / kind / f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:12]}"

    def cached(self, name: str, settings: Any, compute: Callable[[], Mapping[str, Any]]) -> Arrays:
        path = Path(f"{self.path('logits', name, settings)}.npz")
        self.logit_files.add(path.name)
        if path.exists():
            return read_cache(path)
        arrays = {key: np.asarray(x) for key, x in compute().items()}
        if jax.process_index() == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            with cj.storage.atomic_write(path) as file:
                np.savez(file, allow_pickle=False, format_version=CACHE_FORMAT, **arrays)
        if jax.process_count() > 1:  # or another process might miss the file and compute it again, alone
            multihost_utils.sync_global_devices(name)
        return arrays

    def tables(self, settings: Any, compute: Callable[[], Any]) -> Any:
        """Rows of numbers, kept for as long as the settings, the logits and the code behind them stay the same."""
        code = [code_digest(), versions(), sources.digests(catalogue.extensions)]
        path = Path(f"{self.path('tables', 'rows', [settings, sorted(self.logit_files), code])}.json")
        if not path.exists():
            write_json(path, compute())
        return read_json(path)

    def key(self, *names: Any) -> jax.Array:
        """A random key for each purpose, fixed by the run's seed."""
        number = int.from_bytes(hashlib.sha256(repr(names).encode()).digest()[:3])
        return jax.random.fold_in(jax.random.key(self.seed), number)


def read_cache(path: Path) -> Arrays:
    try:
        with open(path, "rb") as file:
            arrays = dict(np.load(file, allow_pickle=False))
        version = arrays.pop("format_version")
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is cut off or damaged. Delete it, and it is computed again.") from error
    if version > CACHE_FORMAT:
        raise ValueError(f"{path} has cache format {version}. Upgrade calib_jax, or choose another --out.")
    return arrays
