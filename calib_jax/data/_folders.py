"""Sets with a folder a class."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from calib_jax._core.checks import warn
from calib_jax._io.atomic import PathLike
from calib_jax._io.tables import listed
from calib_jax.data._decoding import image_files, is_stray, streamed_files
from calib_jax.data._image_set import ImageSet, given_classes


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
