"""Orbax checkpoints, one folder a member, so that a run can resume on any number of devices."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

from calib_jax._io.atomic import PathLike, write_text

FORMAT_VERSION = 1


def digest(tree: Any) -> str:
    checksum = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        checksum.update(np.ascontiguousarray(leaf).tobytes())
    return checksum.hexdigest()[:16]


def describe(value: Any) -> str:
    """A repr that is the same in every process."""
    return " ".join(re.sub(r" at 0x[0-9a-f]+", "", repr(value)).split())


class Checkpoints:
    def __init__(self, folder: PathLike, settings: dict[str, Any]) -> None:
        self.folder = Path(folder).absolute()
        self.folder.mkdir(parents=True, exist_ok=True)
        record = self.folder / "run.json"
        if record.exists():
            self._check(record, settings)
        elif jax.process_index() == 0:
            write_text(record, json.dumps({"format_version": FORMAT_VERSION, "settings": settings}, indent=1))

    def _check(self, record: Path, settings: dict[str, Any]) -> None:
        try:
            stored = json.loads(record.read_text())
            version, old = stored["format_version"], stored["settings"]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{record} is damaged or not ours. Choose another checkpoint_dir.") from error
        if version > FORMAT_VERSION:
            raise ValueError(f"{self.folder} has checkpoint format {version}. Upgrade calib_jax to resume it.")
        # Only stored settings count, so that options added later do not shut out an older run.
        for name, value in old.items():
            if settings.get(name) != value:
                raise ValueError(
                    f"{self.folder} holds a run with another {name}: {value}, not {settings.get(name)}. "
                    "Choose another checkpoint_dir, or delete this one to start afresh."
                )

    def _manager(self, member: int) -> Any:
        import orbax.checkpoint as ocp

        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        return ocp.CheckpointManager(self.folder / f"member_{member}", options=options)

    def epochs_done(self, member: int) -> int:
        with self._manager(member) as manager:
            return manager.latest_step() or 0

    def save(self, member: int, epoch: int, state: Any) -> None:
        import orbax.checkpoint as ocp

        with self._manager(member) as manager:
            manager.save(epoch, args=ocp.args.StandardSave(state))

    def restore(self, member: int, shapes: Any) -> Any:
        import orbax.checkpoint as ocp

        template = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        with self._manager(member) as manager:
            return manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(template))
