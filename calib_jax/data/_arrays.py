"""Sets stored as NumPy files."""

from pathlib import Path

import numpy as np

from calib_jax._core.checks import check_count
from calib_jax._io.atomic import PathLike
from calib_jax._io.npz import array_bytes, read_npy, read_npz
from calib_jax._io.tables import listed
from calib_jax.data._decoding import warn_if_dark
from calib_jax.data._image_set import ImageSet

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
