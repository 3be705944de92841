"""Sets with a folder a class."""

from pathlib import Path

import numpy as np

from calib_jax._io.atomic import PathLike
from calib_jax.data._decoding import image_files, is_stray, streamed_files
from calib_jax.data._image_set import ImageSet


def load_folder(folder: PathLike, *, size: int | None = None) -> ImageSet:
    """Images under `folder/CLASS/`, as in Imagenette's `train` and `val`. Classes are in name order.

    Args:
        folder: holds one folder for each class.
        size: crop each image to its central square and scale it to this side. Needed when sizes differ.
    """
    root = Path(folder)
    classes = [path for path in sorted(root.iterdir()) if path.is_dir() and not is_stray(path.name)]
    names = tuple(path.name for path in classes)
    if len(classes) < 2:
        raise ValueError(f"{root} must hold a folder for each of at least two classes, found {len(classes)}.")
    if "train" in names and {"val", "valid", "validation", "test"} & set(names):
        raise ValueError(f"{root} holds splits, not classes. Pass one of them, such as {root / 'train'}.")
    files = [list(image_files(path)) for path in classes]
    for path, found in zip(classes, files, strict=True):
        if not found:
            raise ValueError(f"{path} holds no images. Add some or remove the folder.")
    paths = [path for found in files for path in found]
    return ImageSet(
        streamed_files(paths, size),
        np.repeat(np.arange(len(classes)), [len(found) for found in files]),
        names,
        ids=np.array([path.relative_to(root).as_posix() for path in paths]),
    )
