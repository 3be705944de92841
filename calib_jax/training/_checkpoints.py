"""Orbax checkpoints, one folder a member, so that a run can resume on any number of devices."""

import contextlib
import json
import os
import re
import textwrap
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath

from calib_jax._core.checks import warn
from calib_jax._io.atomic import PathLike, check_output, write_text
from calib_jax._io.identity import describe, hidden_digest, matches

FORMAT_VERSION = 1
_SCHEMES = ("gs", "s3")  # those that both etils and Orbax know
_REMOTE_NEEDS = "A remote path needs its credentials, and gcsfs or s3fs installed."


class Checkpoints:
    """`settings` are by name. Those in `at_default` may be absent from a run that an earlier release began."""

    def __init__(self, folder: PathLike, settings: dict[str, Any], at_default: Collection[str]) -> None:
        self.remote = _is_remote(folder)
        self.folder = epath.Path(folder if self.remote else Path(folder).absolute())
        record = self.folder / "run.json"
        with _explained(f"Cannot keep checkpoints in {self.folder}", _REMOTE_NEEDS * self.remote):
            self.folder.mkdir(parents=True, exist_ok=True)
            resumes = record.exists()
        if resumes:
            self._check(record, settings, at_default)
        elif jax.process_index() == 0:
            written = {name: _as_text(name, value) for name, value in settings.items()}
            content = {"format_version": FORMAT_VERSION, "settings": written, "hidden": _hidden(settings)}
            # An object store shows a file only once it is whole.
            (type(record).write_text if self.remote else write_text)(record, json.dumps(content, indent=1))

    def check_writable(self) -> None:
        if not self.remote:
            check_output(self.folder / "run.json")

    def _check(self, record: epath.Path, settings: dict[str, Any], at_default: Collection[str]) -> None:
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

    def _folder_of(self, member: int) -> epath.Path:
        return self.folder / f"member_{member}"

    def _manager(self, member: int) -> Any:
        import orbax.checkpoint as ocp

        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        return ocp.CheckpointManager(self._folder_of(member), options=options)

    def epochs_done(self, member: int) -> int:
        with _explained(f"Cannot read {self._folder_of(member)}"), self._manager(member) as manager:
            return manager.latest_step() or 0

    def save(self, member: int, epoch: int, state: Any) -> None:
        import orbax.checkpoint as ocp

        advice = "Once there is room, the same call resumes from the last checkpoint."
        with _explained(f"Cannot write to {self._folder_of(member)}", advice), self._manager(member) as manager:
            manager.save(epoch, args=ocp.args.StandardSave(state))

    def restore(self, member: int, shapes: Any) -> Any:
        import orbax.checkpoint as ocp

        template = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        problem, advice = f"{self._folder_of(member)} is cut off or damaged", "Delete it to train that member again."
        with _explained(problem, advice), self._manager(member) as manager:
            return manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(template))


def _is_remote(folder: PathLike) -> bool:
    # pathlib turns "gs://bucket" into "gs:/bucket".
    if (found := re.match(r"(\w{2,}):/(/?)", os.fspath(folder))) and not (found[1] in _SCHEMES and found[2]):
        raise ValueError(f"checkpoint_dir must be local, or text that starts with gs:// or s3://, got {folder!r}.")
    return found is not None


@contextlib.contextmanager
def _explained(problem: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Orbax, TensorStore and each remote file system have errors of their own
        cause = getattr(error, "strerror", None) or textwrap.shorten(str(error), 120) or type(error).__name__
        raise OSError(f"{problem} ({cause}). {advice}".strip()) from error


def _as_text(name: str, value: Any) -> str:
    """A field, such as "recipe.epochs", by its description. The other settings are text already."""
    return describe(value) if "." in name else value


def _hidden(settings: dict[str, Any]) -> dict[str, str]:
    return {name: found for name, value in settings.items() if (found := hidden_digest(value))}
