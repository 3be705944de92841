"""Writing a file so that readers see the old one or the whole new one."""

import contextlib
import hashlib
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]
_ABANDONED_AFTER = 3600  # seconds without a write


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Open a binary scratch file beside `path` that replaces it only if the block succeeds.

    Returns:
        A context manager that gives the open file.

    Examples:
        >>> with cj.storage.atomic_write("logits.npy") as file:
        ...     np.save(file, np.zeros(3))
    """
    check_output(path)
    target = Path(path).resolve()
    # A hash, because the name itself may be as long as a name can be.
    prefix = f".{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]}"
    _remove_abandoned(target.parent.glob(f"{prefix}.*.part"))
    scratch = target.with_name(f"{prefix}.{uuid.uuid4().hex[:8]}.part")
    try:
        with open(scratch, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            scratch.chmod(target.stat().st_mode)
        scratch.replace(target)
    except OSError as error:
        if error.filename not in (None, str(scratch)):  # about another file, which the block opened
            raise
        raise type(error)(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def _remove_abandoned(scratches: Iterable[Path]) -> None:
    """What a killed writer left. A younger file may belong to a living one."""
    for scratch in scratches:
        with contextlib.suppress(OSError):
            if time.time() - scratch.stat().st_mtime > _ABANDONED_AFTER:
                scratch.unlink()


def write_text(path: PathLike, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def check_output(path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """Raise unless `path` can be written without replacing any of `inputs`, under whatever name."""
    if "://" in os.fspath(path):
        raise ValueError(f"Cannot write {path}: it is not a local path. Write a local file, and copy that.")
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder or a device. Give a file name.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: its folder does not exist. Create it first.")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"Cannot write {path}: its folder is read-only. Choose another.")
    if target.exists() and any(Path(other).exists() and target.samefile(other) for other in inputs):
        raise ValueError(f"Cannot write {path}: it is one of the inputs. Choose another name for the output.")
