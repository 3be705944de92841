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

from calib_jax._core.atomic import PathLike, check_output, write_text
from calib_jax._core.checks import warn
from calib_jax._core.identity import describe, digest, hidden_digest, matches

FORMAT_VERSION = 1
_REMOTE_NEEDS = "A remote path needs its credentials, and gcsfs installed."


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
            return
        import orbax.checkpoint as ocp

        # Orbax reaches a bucket by another route than run.json took, so only a trial shows that it can.
        with _explained(f"Cannot write to {self.folder}", _REMOTE_NEEDS), _manager(self.folder / "trial") as manager:
            step = (manager.latest_step() or 0) + 1
            manager.save(step, args=ocp.args.StandardSave({"trial": np.ones(1)}))
            manager.delete(step)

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
            "To resume it, state the setting that it had. Otherwise choose another checkpoint_dir, or delete this one."
        )

    def _folder_of(self, member: int) -> epath.Path:
        return self.folder / f"member_{member}"

    def epochs_done(self, member: int) -> int:
        folder = self._folder_of(member)
        with _explained(f"Cannot read {folder}"), _manager(folder) as manager:
            return manager.latest_step() or 0

    def save(self, member: int, epoch: int, state: Any) -> None:
        import orbax.checkpoint as ocp

        # Orbax checks only the small arrays, which it keeps among its own records.
        contents = {"checksum": digest(state), "dtypes": [x.dtype.name for x in jax.tree.leaves(state)]}
        folder, advice = self._folder_of(member), "Once there is room, the same call resumes from the last checkpoint."
        with _explained(f"Cannot write to {folder}", advice), _manager(folder) as manager:
            manager.save(epoch, args=ocp.args.StandardSave(state), custom_metadata=contents)

    def restore(self, member: int, shapes: Any) -> Any:
        import orbax.checkpoint as ocp

        folder, (leaves, structure) = self._folder_of(member), jax.tree.flatten(shapes)
        problem, advice = f"{folder} is cut off or damaged", "Delete it to train that member again."
        with _explained(problem, advice), _manager(folder) as manager:
            epoch = manager.latest_step()
            contents = manager.metadata(epoch).custom_metadata or {}  # releases 0.1 and 0.2 wrote none
            dtypes = contents.get("dtypes", [x.dtype for x in leaves])  # a step can widen one, as from bfloat16
            zeros = [np.zeros(x.shape, dtype) for x, dtype in zip(leaves, dtypes, strict=True)]
            state = manager.restore(epoch, args=ocp.args.StandardRestore(jax.tree.unflatten(structure, zeros)))
            if contents and contents["checksum"] != digest(state):
                raise ValueError("its checksum does not match")
        return state


def _manager(folder: epath.Path) -> Any:
    import orbax.checkpoint as ocp

    options = ocp.CheckpointManagerOptions(
        max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
    )
    return ocp.CheckpointManager(folder, options=options, item_handlers=ocp.StandardCheckpointHandler())


def _is_remote(folder: PathLike) -> bool:
    # pathlib turns "gs://bucket" into "gs:/bucket".
    scheme = re.match(r"\w{2,}://?", os.fspath(folder))
    if scheme and scheme[0] != "gs://":
        raise ValueError(
            f"checkpoint_dir must be local, or text that starts with gs://, got {folder!r}. Orbax writes to no other "
            "store, such as S3: give a local folder, and copy it there."
        )
    return scheme is not None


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
