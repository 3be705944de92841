"""Sets stored as image files and a table of labels."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from calib_jax._io.atomic import PathLike
from calib_jax._io.formats import read_table
from calib_jax._io.tables import Table, listed
from calib_jax.data._decoding import image_files, streamed_files
from calib_jax.data._image_set import ImageSet, given_classes


def load_table(
    table: PathLike,
    images: PathLike | None = None,
    *,
    image_column: str = "image",
    label_column: str = "label",
    group_column: str | None = None,
    site_column: str | None = None,
    size: int | None = None,
    classes: Sequence[str] | None = None,
) -> ImageSet:
    """Images listed in a CSV or TSV file. Classes are in name order, or numeric order if all are integers.

    Args:
        table: the file, with a row for each image.
        images: the folder to search, at any depth. The default is the table's folder.
        image_column: holds each image's file name, with or without its ending, or its path in `images`.
        label_column: holds each image's class.
        group_column: holds the patient or lesion. An image with an empty cell is a group of its own.
        site_column: holds the site.
        size: crop each image to its central square and scale it to this side.
        classes: the names in the order of their labels, for a table that may lack some class.

    Returns:
        An `ImageSet` in the table's order, whose uint8 images [N, H, W, 3] are decoded when indexed.
    """
    rows = read_table(table, [image_column, label_column])
    labels = column(rows, label_column)
    names = sorted(set(labels.tolist()))
    if all(name.isdecimal() for name in names):
        names.sort(key=int)
    if classes is not None:
        names = list(given_classes(classes, names, table))
    groups = None if group_column is None else column(rows, group_column, allow_empty=True)
    sites = None if site_column is None else column(rows, site_column, allow_empty=True)
    return from_rows(rows, images, size, column(rows, image_column), labels, names, groups, sites)


def column(table: Table, name: str, allow_empty: bool = False) -> np.ndarray:
    return np.array(table.text(name, allow_empty=allow_empty).tolist())


def from_rows(
    table: Table,
    folder: PathLike | None,
    size: int | None,
    ids: np.ndarray,
    classes: np.ndarray,
    class_names: Sequence[str],
    groups: np.ndarray | None = None,
    sites: np.ndarray | None = None,
) -> ImageSet:
    unique, counts = np.unique(ids, return_counts=True)
    if (counts > 1).any():
        raise ValueError(f"{table.path} lists {listed(unique[counts > 1], 3)} more than once. Keep one row an image.")
    label_of = {name: label for label, name in enumerate(class_names)}
    return ImageSet(
        streamed_files(_locate(ids, Path(folder or table.path.parent)), size),
        np.array([label_of[name] for name in classes]),
        tuple(class_names),
        groups=None if groups is None else np.where(groups == "", ids, groups),
        sites=sites,
        ids=ids,
    )


def _locate(ids: np.ndarray, folder: Path) -> list[Path]:
    by_name = defaultdict(list)
    for path in image_files(folder):
        relative = path.relative_to(folder)
        for name in {path.name, path.stem, relative.as_posix(), relative.with_suffix("").as_posix()}:
            by_name[name.casefold()].append(path)
    matches = [by_name[name.replace("\\", "/").removeprefix("./").casefold()] for name in ids]
    missing = [name for name, found in zip(ids, matches, strict=True) if not found]
    if missing:
        raise FileNotFoundError(f"{len(missing)} of the table's images are not under {folder}: {listed(missing, 5)}.")
    for name, found in zip(ids, matches, strict=True):
        # Some published archives hold every image twice.
        if len(found) > 1 and len({path.read_bytes() for path in found}) > 1:
            raise ValueError(f"Different files match the image {str(name)!r}: {listed(found)}. Pass a narrower folder.")
    return [found[0] for found in matches]
