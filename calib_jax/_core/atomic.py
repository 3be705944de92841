"""Writing a file so that readers see the old one or the whole new one, and no other file is lost."""

import contextlib
import hashlib
import os
import re
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

PathLike = str | os.PathLike[str]
_ABANDONED_AFTER = 3600  # seconds without a write
_START = 2**24  # bytes, which hold the header of a very wide table


class Kind(NamedTuple):
    """A kind of output, known by a pattern that the start of such a file matches. A file's name proves nothing."""

    called: str
    start: bytes

    def describes(self, path: Path) -> bool:
        with open(path, "rb") as file:
            return re.match(self.start, file.read(_START), re.DOTALL) is not None


def npz_starting_with(array: str) -> bytes:
    """A ZIP file gives its first entry's name after 30 bytes."""
    return rb"PK\x03\x04.{26}" + array.encode() + rb"\.npy"


SAVED = Kind("a saved model", npz_starting_with("format_version") + rb".*?structure\.npy")
PAGE = Kind("an HTML page", rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html)")
PICTURE = Kind("a picture", rb"\x89PNG|\xff\xd8\xff|%PDF|%!PS|II\*\x00|RIFF....WEBP|<\?xml.{0,500}<svg")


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


def write_text(path: PathLike, text: str, kind: Kind | None = None) -> None:
    check_output(path, kind=kind)
    with atomic_write(path) as file:
        file.write(text.encode())


def check_output(path: PathLike, inputs: Iterable[PathLike] = (), kind: Kind | None = None) -> None:
    """Raise unless `path` can be written without replacing one of `inputs`, or a file of another `kind`."""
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
    if kind is not None and target.exists() and target.stat().st_size and not kind.describes(target):
        raise FileExistsError(
            f"Cannot write {path}: that file exists and is not {kind.called}, so it would be lost. "
            "Choose another name for the output, or delete the file first."
        )
