"""What stands for a folder of data in the keys of the cache."""

import functools
import hashlib
import sys
from collections.abc import Iterator
from pathlib import Path

import jax
from tqdm import tqdm

from experiments.common.files import read_json, write_json


@functools.cache
def fingerprint(folder: Path, out: Path) -> str:
    """Changes with any byte under `folder`.

    Release 0.1 keyed its caches by an outline of the files. So the first contents that `out` meets keep that
    outline as their name, and only other contents go by their own hash.
    """
    outline, contents = _outline(folder), _contents(folder)
    record = out / "data" / f"{outline}.json"
    if record.exists():
        return outline if read_json(record)["contents"] == contents else contents
    _warn_if_changed_since_the_cache(folder, out)
    if jax.process_index() == 0:
        write_json(record, {"folder": folder.name, "contents": contents})
    return outline


def _files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Through symbolic links, but not round a loop of them."""
    if (real := folder.resolve()) not in above:
        for path in sorted(folder.glob("[!.]*")):
            yield from _files(path, above | {real}) if path.is_dir() else [path] * path.is_file()


def _contents(folder: Path) -> str:
    checksum = hashlib.sha256()
    for file in tqdm(list(_files(folder)), f"Reading {folder.name}", delay=2, leave=False, disable=None):
        with open(file, "rb") as stream:
            checksum.update(bytes(file.relative_to(folder)) + hashlib.file_digest(stream, "sha256").digest())
    return checksum.hexdigest()[:16]


def _outline(folder: Path) -> str:
    """A hash of the name, size and both ends of each file."""
    checksum = hashlib.sha256()
    for file in sorted(folder.rglob("[!.]*")):
        if file.is_file():
            size, start = file.stat().st_size, 1 << (16 if file.suffix.lower() in (".jpg", ".jpeg", ".png") else 20)
            with open(file, "rb") as stream:
                checksum.update(f"{file.relative_to(folder)}:{size}".encode() + stream.read(start))
                stream.seek(max(size - 4096, 0))
                checksum.update(stream.read())
    return checksum.hexdigest()[:16]


def _warn_if_changed_since_the_cache(folder: Path, out: Path) -> None:
    first_record = min((path.stat().st_mtime for path in out.glob("data/*.json")), default=float("inf"))
    oldest = min((path.stat().st_mtime for path in out.glob("logits/*.npz")), default=float("inf"))
    if oldest < first_record and any(file.stat().st_mtime > oldest for file in _files(folder)):
        print(
            f"warning: {folder} has files that are newer than the logits in {out}, which release 0.1 cached without a "
            "full hash of the data. If the images have changed, choose another --out.",
            file=sys.stderr,
        )
