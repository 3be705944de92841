"""Sets stored as NumPy files, or with a folder a class."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from calib_jax._core.atomic import PathLike
from calib_jax._core.checks import check_count
from calib_jax._core.npz import array_bytes, read_npy, read_npz
from calib_jax._core.tables import check_limit, listed
from calib_jax.data._decoding import image_files, in_eight_bits, is_stray, streamed_files
from calib_jax.data._image_set import ImageSet, classes_of_split, given_classes

MAX_BYTES = 2**33
TFDS_NAMES = {"elastic_transform": "elastic", "glass_blur": "frosted_glass_blur"}  # of corruptions
_KEYS = {
    "images": ("image", "images"),
    "labels": ("label", "labels"),
    "class_names": ("class_names",),
    "groups": ("group", "groups"),
    "sites": ("site", "sites"),
}


def load_npz(path: PathLike, *, bits: int | None = None) -> ImageSet:
    """Read an .npz file with `image` ([N, H, W, channels] or grey [N, H, W]) and `label`.

    `class_names`, `group` and `site` are optional, and plural names work too. Images are uint8, uint16,
    or floats in [0, 1].

    Args:
        path: the file, of up to 8 GiB unpacked.
        bits: how many of 16 bits the images use, such as 12. It is needed if they use a quarter of the range or less.

    Returns:
        An `ImageSet` with images [N, H, W, channels] in memory. Those of 16 bits are rounded to uint8.
    """
    check_limit(path, sum(array_bytes(path).values()), MAX_BYTES, "bytes")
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
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    try:
        images = in_eight_bits(images, 16, bits) if images.dtype == np.uint16 else images
        names = found.pop("class_names").astype(str) if "class_names" in found else range(int(labels.max()) + 1)
        return ImageSet(images, labels, tuple(map(str, names)), **found)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from error


def load_corrupted(folder: PathLike, name: str, severity: int) -> ImageSet:
    """One set of the released CIFAR-10-C or CIFAR-100-C (Hendrycks and Dietterich), mapped from disk.

    Args:
        folder: holds `labels.npy` and a `NAME.npy` for each corruption, with severities 1 to 5 stacked.
        name: one of `corruptions.NAMES`, or its name in TFDS.
        severity: 1 to 5.

    Returns:
        An `ImageSet` with that severity's images [N, 32, 32, 3]. Its classes are named by their numbers.
    """
    check_count("severity", severity)
    if severity > 5:
        raise ValueError(f"severity must be 1 to 5, got {severity}.")
    released = {theirs: ours for ours, theirs in TFDS_NAMES.items()}.get(name, name)
    path = Path(folder) / f"{released}.npy"
    images, labels = read_npy(path), read_npy(path.with_name("labels.npy"))
    count = len(images) // 5
    if len(images) % 5 or len(labels) not in (count, len(images)):
        raise ValueError(f"{path} must stack five severities, but has {len(images)} images for {len(labels)} labels.")
    rows = slice((severity - 1) * count, severity * count)
    names = tuple(map(str, range(int(labels.max()) + 1)))
    return ImageSet(images[rows], labels if len(labels) == count else labels[rows], names)


def load_folder(
    folder: PathLike, *, size: int | None = None, classes: Sequence[str] | None = None, bits: int | None = None
) -> ImageSet:
    """Images under `folder/CLASS/`, as in Imagenette's `train` and `val`.

    Args:
        folder: holds one folder for each class.
        size: crop each image to its central square and scale it to this side. Needed when sizes differ.
        classes: the names in the order of their labels, such as the training set's `class_names`. A class may
            then lack images. The default is the folders in name order: those of a folder `train` beside this one,
            if there is one.
        bits: how many bits the 16-bit images use, such as 12. It is needed if they use a quarter of the range or less.

    Returns:
        An `ImageSet` whose uint8 images [N, H, W, 3] are decoded when indexed. Its `ids` are their paths in `folder`.
    """
    root = Path(folder)
    found = _folder_names(root)
    if "train" in found and {"val", "valid", "validation", "test"} & set(found):
        raise ValueError(f"{root} holds splits, not classes. Pass one of them, such as {root / 'train'}.")
    names = _default_classes(root, found) if classes is None else given_classes(classes, found, root)
    files = [list(image_files(root / name)) if name in found else [] for name in names]
    paths = [path for some in files for path in some]
    empty = [root / name for name, some in zip(names, files, strict=True) if not some and name in found]
    if not paths or (classes is None and empty):
        raise ValueError(f"{[*empty, root][0]} holds no images. Add some, remove it, or list every class in classes=.")
    return ImageSet(
        streamed_files(paths, size, bits),
        np.repeat(np.arange(len(names)), [len(some) for some in files]),
        names,
        ids=np.array([path.relative_to(root).as_posix() for path in paths]),
    )


def _folder_names(root: Path) -> tuple[str, ...]:
    return tuple(path.name for path in sorted(root.iterdir()) if path.is_dir() and not is_stray(path.name))


def _default_classes(root: Path, found: tuple[str, ...]) -> tuple[str, ...]:
    """A split takes its labels from the training split, since it may lack a class."""
    beside = [root.absolute().with_name(name) for name in ("train", "training", "Train", "Training")]
    names = classes_of_split(found, next((_folder_names(path) for path in beside if path.is_dir()), ()), root)
    if len(names) < 2:
        raise ValueError(
            f"{root} must hold a folder for each of at least two classes, found {len(names)}. "
            "If it lacks some, list them all in classes=."
        )
    return names
