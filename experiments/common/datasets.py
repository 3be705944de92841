"""Finding the studies' data sets under --data."""

from pathlib import Path

import calib_jax as cj
from experiments.common.cache import Run
from experiments.common.provenance import fingerprint

_TFDS_NAMES = {
    "cifar10": ("cifar10", "test"),
    "cifar100": ("cifar100", "test"),
    "imagenette": ("imagenette/320px-v2", "validation"),
}


def identity(run: Run, name: str) -> str:
    """What a cache key needs to know about a data set."""
    return fingerprint(run.data / name) if (run.data / name).is_dir() else f"tfds:{name}"


def train_and_test(data: Path, name: str, size: int | None, seed: int) -> tuple[cj.data.ImageSet, ...]:
    """A set's two sides, from `data/name` if that exists and otherwise from TFDS under `data/tfds`."""
    folder = data / name
    if (folder / "train.npz").exists():
        return tuple(cj.data.load_npz(folder / f"{side}.npz") for side in ("train", "test"))
    if (folder / "trainLabels.csv").exists():
        return cj.data.split(cj.data.load_retinopathy(folder / "trainLabels.csv", size=size), (0.7, 0.3), seed=seed)
    if (folder / "train").is_dir():
        train = cj.data.load_folder(folder / "train", size=size)
        return train, cj.data.load_folder(folder / "val", size=size, classes=train.class_names)
    if name not in _TFDS_NAMES or not (data / "tfds").is_dir():
        raise FileNotFoundError(f"{folder} does not hold {name}. docs/data.md gives the layout of --data.")
    tfds_name, test = _TFDS_NAMES[name]
    return tuple(cj.data.load_tfds(tfds_name, side, data_dir=data / "tfds", size=size) for side in ("train", test))
