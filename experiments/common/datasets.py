"""Finding the studies' data sets under --data."""

import functools
import hashlib
from pathlib import Path

import calib_jax as cj
from experiments import catalogue
from experiments.common.cache import Run
from experiments.common.fingerprints import fingerprint

_TFDS_NAMES = {
    "cifar10": ("cifar10", "test"),
    "cifar100": ("cifar100", "test"),
    "imagenette": ("imagenette/320px-v2", "validation"),
}


def identity(run: Run, name: str, size: int | None = None) -> str:
    """What a cache key needs to know about a data set."""
    if name in catalogue.datasets:
        return _hash_of_images(run.data, name, size)
    return fingerprint(run.data / name, run.out) if (run.data / name).is_dir() else f"tfds:{name}"


@functools.cache
def _hash_of_images(data: Path, name: str, size: int | None) -> str:
    """A user's loader may read anything, so only what it returns can tell whether it has changed."""
    checksum = hashlib.sha256()
    for side in train_and_test(data, name, size, seed=0):
        groups = None if side.groups is None else side.groups.tolist()
        checksum.update(repr((side.images.shape, side.class_names, groups)).encode())
        for images, labels in side.batches(256):
            checksum.update(images.tobytes() + labels.tobytes())
    return checksum.hexdigest()[:16]


def train_and_test(data: Path, name: str, size: int | None, seed: int) -> tuple[cj.data.ImageSet, ...]:
    """A set's two sides, from a user's loader, from `data/name`, or else from TFDS under `data/tfds`."""
    if name in catalogue.datasets:
        return _from_a_user(data, name, size)
    folder = data / name
    if (folder / "train.npz").exists():
        return tuple(cj.data.load_npz(folder / f"{side}.npz") for side in ("train", "test"))
    if (folder / "trainLabels.csv").exists():
        return cj.data.split(cj.data.load_retinopathy(folder / "trainLabels.csv", size=size), (0.7, 0.3), seed=seed)
    if (folder / "train").is_dir():
        train = cj.data.load_folder(folder / "train", size=size)
        return train, cj.data.load_folder(folder / "val", size=size, classes=train.class_names)
    if name not in _TFDS_NAMES or not (data / "tfds").is_dir():
        raise FileNotFoundError(
            f"{folder} does not hold {name}. docs/data.md gives the layout of --data, or use --extend."
        )
    tfds_name, test = _TFDS_NAMES[name]
    return tuple(cj.data.load_tfds(tfds_name, side, data_dir=data / "tfds", size=size) for side in ("train", test))


def _from_a_user(data: Path, name: str, size: int | None) -> tuple[cj.data.ImageSet, ...]:
    sides = catalogue.datasets[name](data, size)
    if not isinstance(sides, tuple | list) or [type(side) for side in sides] != [cj.data.ImageSet] * 2:
        raise ValueError(f"The loader of {name!r} must return (train, test), two of cj.data.ImageSet.")
    if sides[0].class_names != sides[1].class_names:
        raise ValueError(f"The two sides of {name!r} must have the same class names, in the same order.")
    train, test = (set() if side.groups is None else set(side.groups.tolist()) for side in sides)
    if shared := train & test:
        raise ValueError(f"The group {min(shared)!r} is on both sides of {name!r}. Split by group, with cj.data.split.")
    return tuple(sides)
