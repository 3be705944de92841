"""Sets stored as image files and a table of labels, such as the published skin lesion and retinopathy sets."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from calib_jax._core.atomic import PathLike
from calib_jax._core.formats import read_table
from calib_jax._core.tables import Table, as_names, as_text, listed, tidy_label
from calib_jax.data._decoding import image_files, streamed_files
from calib_jax.data._image_set import ImageSet, classes_of_split, given_classes, select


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
    bits: int | None = None,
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
        classes: the names in the order of their labels, for a table that may lack some class. A table such as
            `test.csv` takes them from a `train.csv` beside it by default.
        bits: how many bits the 16-bit images use, such as 12. It is needed if they use a quarter of the range or less.

    Returns:
        An `ImageSet` in the table's order, whose uint8 images [N, H, W, 3] are decoded when indexed.
    """
    rows = read_table(table, [image_column, label_column])
    labels = np.array([tidy_label(label) for label in column(rows, label_column).tolist()])
    if classes is None:
        names = classes_of_split(_in_order(labels), _training_classes(rows.path, label_column), table)
    else:
        names = given_classes(classes, _in_order(labels), table)
    groups = None if group_column is None else column(rows, group_column, allow_empty=True)
    sites = None if site_column is None else column(rows, site_column, allow_empty=True)
    return from_rows(rows, images, size, column(rows, image_column), labels, names, groups, sites, bits)


def _in_order(labels: np.ndarray) -> list[str]:
    names = sorted({tidy_label(label) for label in labels.tolist()})
    return sorted(names, key=int) if all(map(str.isdecimal, names)) else names


def _training_classes(path: Path, label_column: str) -> list[str]:
    training = path.with_name(re.sub(r"(?<![a-z])(test|val(id(ation)?)?)(?![a-z])", "train", path.name))
    if training == path or not training.is_file():
        return []
    table = read_table(training, [label_column])
    return _in_order(column(table, label_column)) if table.find(label_column) else []


def column(table: Table, name: str, allow_empty: bool = False) -> np.ndarray:
    """Its text. With `allow_empty` it holds names, as of patients, and a word such as NULL counts as empty."""
    found = table.find(name)
    if found is None:
        raise ValueError(f"{table.path} has no column {name!r}. Its columns are: {listed(table.columns)}.")
    cells = as_names(table.columns[found]) if allow_empty else np.strings.strip(as_text(table.columns[found]))
    if not allow_empty and (cells == "").any():
        raise ValueError(f"{table.where(int((cells == '').argmax()), found)} is empty. Fill it in or remove the row.")
    return np.array(cells.tolist())


def from_rows(
    table: Table,
    folder: PathLike | None,
    size: int | None,
    ids: np.ndarray,
    classes: np.ndarray,
    class_names: Sequence[str],
    groups: np.ndarray | None = None,
    sites: np.ndarray | None = None,
    bits: int | None = None,
) -> ImageSet:
    unique, counts = np.unique(ids, return_counts=True)
    if (counts > 1).any():
        raise ValueError(f"{table.path} lists {listed(unique[counts > 1], 3)} more than once. Keep one row an image.")
    label_of = {name: label for label, name in enumerate(class_names)}
    return ImageSet(
        streamed_files(_locate(ids, Path(folder or table.path.parent)), size, bits),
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


_COMMON_NAMES = {"mel": "melanoma", "nv": "nevus"}
_ISIC_2019_CLASSES = ("MEL", "NV", "BCC", "AK", "BKL", "DF", "VASC", "SCC", "UNK")
_ISIC_2019_SITES = {"BCN": "BCN20000", "HAM": "HAM10000", "MSK": "MSK"}


class _Lesions(NamedTuple):
    ids: np.ndarray
    diagnoses: np.ndarray
    groups: np.ndarray | None
    sites: np.ndarray | None = None
    biopsied: np.ndarray | None = None
    duplicates: Sequence[str] = ()


def load_skin_lesions(
    table: PathLike,
    images: PathLike | None = None,
    *,
    size: int | None = None,
    melanoma_vs_nevus: bool = True,
    biopsy_verified: bool = False,
    sites: Sequence[str] | None = None,
    ids: Sequence[str] | None = None,
) -> ImageSet:
    """HAM10000, ISIC 2019 or ISIC 2020, recognised by the table's columns. Only selected images must exist.

    Args:
        table: `HAM10000_metadata.csv`, `ISIC_2019_Training_GroundTruth.csv` or
            `ISIC_2020_Training_GroundTruth.csv`. Beside it, `ISIC_2019_Training_Metadata.csv` supplies
            lesions and sites, and `ISIC_2020_Training_Duplicates.csv` the repeated images to drop.
        images: the folder to search, at any depth. The default is the table's folder.
        size: crop each image to its central square and scale it to this side.
        melanoma_vs_nevus: keep those two diagnoses, as nevus (0) and melanoma (1). Otherwise keep all.
        biopsy_verified: keep diagnoses confirmed by histopathology. Only HAM10000 records this.
        sites: values of HAM10000's `dataset` column, or for ISIC 2019 "BCN20000", "HAM10000" and "MSK".
        ids: image ids to keep, for tables that record no site.

    Returns:
        An `ImageSet` whose uint8 images [N, H, W, 3] are decoded when indexed. Its `groups` are lesions, or for
        ISIC 2020 patients.
    """
    rows = read_table(table, ["image_id", "image", "image_name"])
    lesions = _recognise(rows)
    diagnoses = np.array([_COMMON_NAMES.get(name.lower(), name.lower()) for name in lesions.diagnoses])
    names = ["nevus", "melanoma"] if melanoma_vs_nevus else sorted(set(diagnoses.tolist()))
    keep = np.isin(diagnoses, names) & ~np.isin(lesions.ids, np.array(lesions.duplicates, str))
    if biopsy_verified:
        if lesions.biopsied is None:
            raise ValueError(f"{table} does not say which lesions were biopsied. Pass their image ids as ids.")
        keep &= lesions.biopsied
    if sites is not None:
        keep &= select("site", lesions.sites, sites)
    if ids is not None:
        keep &= select("id", lesions.ids, ids)
    if not keep.any():
        raise ValueError(f"No row of {table} matches the selection.")
    groups, places = (None if x is None else x[keep] for x in (lesions.groups, lesions.sites))
    return from_rows(rows, images, size, lesions.ids[keep], diagnoses[keep], names, groups, places)


def _recognise(table: Table) -> _Lesions:
    for marker, read in (("dx", _ham10000), ("MEL", _isic_2019), ("diagnosis", _isic_2020)):
        if table.find(marker) is not None:
            return read(table)
    raise ValueError(
        f"{table.path} is not a HAM10000, ISIC 2019 or ISIC 2020 table of diagnoses: its columns are "
        f"{listed(table.columns)}. For other layouts use load_table."
    )


def _ham10000(table: Table) -> _Lesions:
    sites = None if table.find("dataset") is None else np.strings.lower(column(table, "dataset"))
    biopsied = np.strings.lower(column(table, "dx_type")) == "histo"
    return _Lesions(column(table, "image_id"), column(table, "dx"), column(table, "lesion_id"), sites, biopsied)


def _isic_2019(table: Table) -> _Lesions:
    ids = column(table, "image")
    marked = np.stack([np.isin(column(table, name), ["1", "1.0", "1,0"]) for name in _ISIC_2019_CLASSES], axis=1)
    unclear = marked.sum(axis=1) != 1
    if unclear.any():
        raise ValueError(f"{table.path}, row {table.lines[unclear.argmax()]} must mark exactly one diagnosis with 1.")
    diagnoses = np.array(_ISIC_2019_CLASSES)[marked.argmax(axis=1)]
    path = table.path.with_name("ISIC_2019_Training_Metadata.csv")
    if not path.exists():
        raise FileNotFoundError(f"Put {path.name} beside {table.path}: it says which images show the same lesion.")
    metadata = read_table(path, ["image"])
    lesion_of = dict(zip(column(metadata, "image"), column(metadata, "lesion_id", allow_empty=True), strict=True))
    groups = np.array([lesion_of.get(name, "") for name in ids])
    return _Lesions(ids, diagnoses, groups, np.array([_ISIC_2019_SITES.get(name[:3], "unknown") for name in groups]))


def _isic_2020(table: Table) -> _Lesions:
    path = table.path.with_name("ISIC_2020_Training_Duplicates.csv")
    duplicates = column(read_table(path), "image_name_2").tolist() if path.exists() else []
    ids, diagnoses, patients = (column(table, name) for name in ("image_name", "diagnosis", "patient_id"))
    return _Lesions(ids, diagnoses, patients, duplicates=duplicates)


def load_retinopathy(
    table: PathLike, images: PathLike | None = None, *, size: int | None = None, binary: bool = True
) -> ImageSet:
    """The EyePACS diabetic retinopathy set, with a patient's two eyes as one group.

    Args:
        table: `trainLabels.csv`.
        images: the folder to search, at any depth. The default is the table's folder.
        size: crop each image to its central square and scale it to this side.
        binary: grades 2 and above against the rest, as in Rahaman and Thiery. Otherwise all five grades.

    Returns:
        An `ImageSet` whose uint8 images [N, H, W, 3] are decoded when indexed. Its `groups` are patients.
    """
    rows = read_table(table, ["image", "level"])
    ids, levels, grades = column(rows, "image"), column(rows, "level"), list("01234")
    bad = ~np.isin(levels, grades)
    if bad.any():
        raise ValueError(f"{rows.where(int(bad.argmax()), 'level')} must be a grade from 0 to 4.")
    dataset = from_rows(rows, images, size, ids, levels, grades, np.array([name.split("_")[0] for name in ids]))
    return dataset.relabel({"not referable": grades[:2], "referable": grades[2:]}) if binary else dataset
