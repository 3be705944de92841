"""Sets stored as NumPy files, or with a folder a class."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from calib_jax._core.atomic import PathLike
from calib_jax._core.checks import check_count, warn
from calib_jax._core.npz import array_bytes, read_npy, read_npz
from calib_jax._core.tables import listed
from calib_jax.data._decoding import image_files, is_stray, streamed_files, warn_if_dark
from calib_jax.data._image_set import ImageSet, given_classes

_KEYS = {
    "images": ("image", "images"),
    "labels": ("label", "labels"),
    "class_names": ("class_names",),
    "groups": ("group", "groups"),
    "sites": ("site", "sites"),
}


def load_npz(path: PathLike) -> ImageSet:
    """Read an .npz file with `image` ([N, H, W, channels] or grey [N, H, W]) and `label`.

    `class_names`, `group` and `site` are optional, and plural names work too. Images are uint8, uint16,
    or floats in [0, 1].

    Returns:
        An `ImageSet` with images [N, H, W, channels] in memory. Those of 16 bits are rounded to uint8.
    """
    stored = {name.lower(): x for name, x in read_npz(path, [k for keys in _KEYS.values() for k in keys]).items()}
    found = {field: stored[key] for field, keys in _KEYS.items() for key in keys if key in stored}
    if not {"images", "labels"} <= set(found):
        raise ValueError(f"{path} must hold the arrays 'image' and 'label', but has: {listed(array_bytes(path))}.")
    images, labels = found.pop("images"), found.pop("labels")
    images = images[..., None] if images.ndim == 3 else images
    if images.ndim == 4 and images.shape[-1] not in (1, 3):
        raise ValueError(
            f"{path}: images must have 1 or 3 channels on the last axis, got shape {images.shape}. "
            "For [N, channels, H, W], save images.transpose(0, 2, 3, 1)."
        )
    if images.dtype == np.uint16:
        warn_if_dark(images.max(initial=0) / 65535, path)
        images = np.round(images / 257).astype(np.uint8)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    try:
        names = found.pop("class_names").astype(str) if "class_names" in found else range(int(labels.max()) + 1)
        return ImageSet(images, labels, tuple(map(str, names)), **found)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from error


def load_corrupted(folder: PathLike, name: str, severity: int) -> ImageSet:
    """One set of the released CIFAR-10-C or CIFAR-100-C (Hendrycks and Dietterich), mapped from disk.

    Args:
        folder: holds `labels.npy` and a `NAME.npy` for each corruption, with severities 1 to 5 stacked.
        name: one of `corruptions.NAMES`.
        severity: 1 to 5.

    Returns:
        An `ImageSet` with that severity's images [N, 32, 32, 3]. Its classes are named by their numbers.
    """
    check_count("severity", severity)
    if severity > 5:
        raise ValueError(f"severity must be 1 to 5, got {severity}.")
    path = Path(folder) / f"{name}.npy"
    images, labels = read_npy(path), read_npy(path.with_name("labels.npy"))
    count = len(images) // 5
    if len(images) % 5 or len(labels) not in (count, len(images)):
        raise ValueError(f"{path} must stack five severities, but has {len(images)} images for {len(labels)} labels.")
    rows = slice((severity - 1) * count, severity * count)
    names = tuple(map(str, range(int(labels.max()) + 1)))
    return ImageSet(images[rows], labels if len(labels) == count else labels[rows], names)


def load_folder(folder: PathLike, *, size: int | None = None, classes: Sequence[str] | None = None) -> ImageSet:
    """Images under `folder/CLASS/`, as in Imagenette's `train` and `val`.

    Args:
        folder: holds one folder for each class.
        size: crop each image to its central square and scale it to this side. Needed when sizes differ.
        classes: the names in the order of their labels, such as the training set's `class_names`. A class may
            then lack images. The default is the folders in name order, in which "10" comes before "2".

    Returns:
        An `ImageSet` whose uint8 images [N, H, W, 3] are decoded when indexed. Its `ids` are their paths in `folder`.
    """
    root = Path(folder)
    found = _folder_names(root)
    if "train" in found and {"val", "valid", "validation", "test"} & set(found):
        raise ValueError(f"{root} holds splits, not classes. Pass one of them, such as {root / 'train'}.")
    names = _in_name_order(root, found) if classes is None else given_classes(classes, found, root)
    files = [list(image_files(root / name)) if name in found else [] for name in names]
    paths = [path for some in files for path in some]
    if not paths or (classes is None and [] in files):
        empty = root / names[files.index([])]
        raise ValueError(f"{empty} holds no images. Add some, remove the folder, or list every class in classes=.")
    return ImageSet(
        streamed_files(paths, size),
        np.repeat(np.arange(len(names)), [len(some) for some in files]),
        names,
        ids=np.array([path.relative_to(root).as_posix() for path in paths]),
    )


def _folder_names(root: Path) -> tuple[str, ...]:
    return tuple(path.name for path in sorted(root.iterdir()) if path.is_dir() and not is_stray(path.name))


def _in_name_order(root: Path, names: tuple[str, ...]) -> tuple[str, ...]:
    if len(names) < 2:
        raise ValueError(
            f"{root} must hold a folder for each of at least two classes, found {len(names)}. "
            "If it lacks some, list them all in classes=."
        )
    training = root.absolute().with_name("train")
    by_number = sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    misplaced = [name for name, expected in zip(names, by_number, strict=True) if name != expected]
    if misplaced:
        warn(
            f"The folders of {root} are in name order, so {misplaced[0]!r} gets the label {names.index(misplaced[0])}. "
            f"Pass classes= to choose the order, such as [{listed(by_number)}]."
        )
    others = _folder_names(training) if training.is_dir() else ()
    if len(others) > 1 and others != names:
        warn(f"{root} has other classes than {training}, so their labels differ. Pass classes={list(others)}.")
    return names
