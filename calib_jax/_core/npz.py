"""Reading NumPy files without unpickling, with errors that name the cause."""

import itertools
import math
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from calib_jax._core.atomic import PathLike
from calib_jax._core.tables import MAX_ROWS, TEXT, check_limit

MAX_BYTES, MAX_VALUES = 2**31, 250_000_000
_MOST_PADDING = 8  # times the text itself


@contextmanager
def _explained(path: PathLike) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, IsADirectoryError, PermissionError, MemoryError):
        raise
    except Exception as error:  # a flipped bit can end in almost any error of zipfile, its codecs or NumPy
        if "object" in str(error).lower() and "pickled" not in str(error):
            raise ValueError(
                f"{path} holds Python objects, which are never unpickled. "
                "Save numbers as numbers and text with `.astype(str)`."
            ) from error
        raise ValueError(f"{path} is cut off, damaged or not a NumPy file. Save or copy it again.") from error


def array_bytes(path: PathLike) -> dict[str, int]:
    """The unpacked size of each array of an .npz file, read from its directory alone."""
    with _explained(path), zipfile.ZipFile(path) as archive:
        return {entry.filename.removesuffix(".npy"): entry.file_size for entry in archive.infolist()}


def read_npz(path: PathLike, only: Collection[str] | None = None) -> dict[str, np.ndarray]:
    """The arrays of an .npz file; `only` selects among them by lower-case name."""
    names = [name for name in array_bytes(path) if only is None or name.lower() in only]
    with _explained(path), zipfile.ZipFile(path) as archive:
        entries = {entry.removesuffix(".npy"): entry for entry in archive.namelist()}
        return {name: _whole_array(archive, entries[name]) for name in names}


def _whole_array(archive: zipfile.ZipFile, entry: str) -> np.ndarray:
    with archive.open(entry) as file:
        if not entry.endswith(".npy"):  # such as a note that an archiver added
            return np.asarray(file.read())
        array = np.lib.format.read_array(file, allow_pickle=False)
        file.read()  # the checksum is compared only at the end, which a damaged header would stop short of
    return array


def read_npy(path: PathLike) -> np.ndarray:
    """An .npy file, mapped from disk."""
    with _explained(path):
        return np.lib.format.open_memmap(path, mode="r")


def read_arrays(path: Path, unnamed: str) -> dict[str, np.ndarray]:
    """The arrays of an .npz file, or that of an .npy file under the name `unnamed`, if they are within the limits."""
    is_packed = path.suffix.lower() == ".npz"
    check_limit(path, sum(array_bytes(path).values()) if is_packed else path.stat().st_size, MAX_BYTES, "bytes")
    for name, shape in (_shapes(path) if is_packed else {unnamed: read_npy(path).shape}).items():
        if not name.endswith(("_utf8", "_offsets")):
            check_limit(path, max(shape, default=0), MAX_ROWS, "rows")
            check_limit(path, math.prod(shape), MAX_VALUES, "values in an array")
    return _with_text_unpacked(read_npz(path)) if is_packed else {unnamed: read_npy(path)}


def _shapes(path: Path) -> dict[str, tuple[int, ...]]:
    shapes, npy = {}, np.lib.format
    with _explained(path), zipfile.ZipFile(path) as archive:
        for entry in (name for name in archive.namelist() if name.endswith(".npy")):
            with archive.open(entry) as file:
                read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
                shapes[entry.removesuffix(".npy")] = read_header(file)[0]
    return shapes


def packed_text(name: str, cells: list[str]) -> dict[str, np.ndarray]:
    """NumPy pads every cell to the longest. Where that would swell the file, the cells go end to end instead."""
    lengths = np.array(list(map(len, cells)))
    if lengths.max() * len(cells) <= _MOST_PADDING * (lengths.sum() + len(cells)) + 2**16:
        return {name: np.array(cells)}
    encoded = [cell.encode() for cell in cells]
    return {
        f"{name}_utf8": np.frombuffer(b"".join(encoded), np.uint8),
        f"{name}_offsets": np.cumsum([0, *map(len, encoded)]),
    }


def _with_text_unpacked(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    for name in [key.removesuffix("_utf8") for key in arrays if key.endswith("_utf8")]:
        if f"{name}_offsets" in arrays and name not in arrays:
            data, offsets = arrays.pop(f"{name}_utf8").tobytes(), arrays.pop(f"{name}_offsets")
            arrays[name] = np.array([data[a:b].decode() for a, b in itertools.pairwise(offsets)], TEXT)
    return arrays
