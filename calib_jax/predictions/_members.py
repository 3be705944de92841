"""Lining several files up as members of one ensemble."""

import numpy as np

from calib_jax._io.tables import listed, name_key
from calib_jax.predictions._columns import ID_NAME, INDEX_NAME
from calib_jax.predictions._types import Source, find_name


def class_order(source: Source, class_names: tuple[str, ...], owner: str) -> list[int]:
    """For each of `class_names`, its position in the source."""
    order = [i for name in class_names if (i := find_name(name, source.class_names)) is not None]
    if not len(set(order)) == len(class_names) == len(source.class_names):
        raise ValueError(
            f"{source.path} has the {len(source.class_names)} classes {listed(source.class_names)}, "
            f"but {owner} has the {len(class_names)} classes {listed(class_names)}."
        )
    return order


def row_order(source: Source, first: Source, id_column: str | None) -> np.ndarray:
    """For each row of the first file, its position in `source`: by id where both have one, else by position."""
    name = id_column or _shared_id(first, source)
    if name is None:
        if source.values.shape[1] != first.values.shape[1]:
            raise ValueError(
                f"{source.path} has {source.values.shape[1]} rows but {first.path} has {first.values.shape[1]}. "
                "Members must score the same cases."
            )
        return np.arange(first.values.shape[1])
    wanted, present = _ids(first, name), _ids(source, name)
    if wanted == present:
        return np.arange(len(wanted))
    for ids, file in ((wanted, first), (present, source)):
        if len(set(ids)) < len(ids):
            raise ValueError(
                f"{file.path}, column {name!r} repeats ids, so the files' rows cannot be matched. "
                "Name a unique column with --id-column."
            )
    if odd := sorted(set(wanted) ^ set(present)):
        raise ValueError(
            f"The ids {listed(odd, 5)} of column {name!r} are in only one of {first.path} and {source.path}."
        )
    position = {id_: row for row, id_ in enumerate(present)}
    return np.array([position[id_] for id_ in wanted])


def _ids(source: Source, name: str) -> list[str]:
    names = list(source.columns)
    if (position := find_name(name, names)) is None:
        raise ValueError(f"{source.path} has no column {name!r}. Besides the scores it has: {listed(names)}.")
    return np.strings.strip(source.columns[names[position]]).tolist()


def _shared_id(first: Source, other: Source) -> str | None:
    shared = [name for name in first.columns if find_name(name, list(other.columns)) is not None]
    ids = [name for name in shared if ID_NAME.fullmatch(name_key(name).removesuffix("s"))]
    unique = [name for name in ids if len(set(_ids(first, name))) == first.values.shape[1]]
    # A row counter says less than a repeated patient id, which at least shows when the order differs.
    return next(iter(unique + ids + [name for name in shared if INDEX_NAME.fullmatch(name_key(name))]), None)
