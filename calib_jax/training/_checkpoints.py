"""Orbax checkpoints, one folder a member, so that a run can resume on any number of devices."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np

from calib_jax._core.checks import warn
from calib_jax._io.atomic import PathLike, write_text
from calib_jax._io.identity import describe, hidden_digest, matches

FORMAT_VERSION = 1


class Checkpoints:
    """`settings` are by name. Those in `at_default` may be absent from a run that an earlier release began."""

    def __init__(self, folder: PathLike, settings: dict[str, Any], at_default: Collection[str]) -> None:
        self.folder = Path(folder).absolute()
        self.folder.mkdir(parents=True, exist_ok=True)
        record = self.folder / "run.json"
        if record.exists():
            self._check(record, settings, at_default)
        elif jax.process_index() == 0:
            written = {name: _as_text(name, value) for name, value in settings.items()}
            content = {"format_version": FORMAT_VERSION, "settings": written, "hidden": _hidden(settings)}
            write_text(record, json.dumps(content, indent=1))

    def _check(self, record: Path, settings: dict[str, Any], at_default: Collection[str]) -> None:
        try:
            stored = json.loads(record.read_text())
            version, old = stored["format_version"], stored["settings"]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{record} is damaged or not ours. Choose another checkpoint_dir.") from error
        if version > FORMAT_VERSION:
            raise ValueError(f"{self.folder} has checkpoint format {version}. Upgrade calib_jax to resume it.")
        for name in {**old, **settings}:
            now = _as_text(name, settings[name]) if name in settings else "none"
            if not (now == old[name] or matches(old[name], settings.get(name)) if name in old else name in at_default):
                raise self._another(f"{name}: {old.get(name, 'its default')}, not {now}")
        for name, now in _hidden(settings).items():
            if name in old and "hidden" not in stored:
                warn(f"{self.folder} knows the functions in {name} by name alone. Make sure that they are the same.")
            elif name in old and stored["hidden"].get(name) != now:
                raise self._another(f"{name}: a function in it, or something that it reads, has changed")

    def _another(self, what: str) -> ValueError:
        return ValueError(
            f"{self.folder} holds a run with another {what}. "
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


def _as_text(name: str, value: Any) -> str:
    """A field, such as "recipe.epochs", by its description. The other settings are text already."""
    return describe(value) if "." in name else value


def _hidden(settings: dict[str, Any]) -> dict[str, str]:
    return {name: found for name, value in settings.items() if (found := hidden_digest(value))}
