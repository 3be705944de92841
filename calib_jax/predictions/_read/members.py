"""Lining several files, or the rows of one, up as members of an ensemble."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from calib_jax._core.checks import warn
from calib_jax._core.tables import find_name, find_names, listed, name_key
from calib_jax._core.words import option, setting
from calib_jax.predictions._read import names
from calib_jax.predictions._read.cells import is_missing
from calib_jax.predictions._read.labels import numbering_both
from calib_jax.predictions._read.source import Source, text_of

_FEWEST_UNNAMED_CASES = 20  # an id of something unknown, with fewer values, is more likely a site's


def class_order(source: Source, class_names: tuple[str, ...], owner: str) -> list[int]:
    """For each of `class_names`, its position in the source."""
    order = find_names(class_names, source.class_names)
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
                f"Name a unique column with {option('id_column')}."
            )
    odd = sorted(set(wanted) ^ set(present))
    if odd:
        raise ValueError(
            f"The ids {listed(odd, 5)} of column {name!r} are in only one of {first.path} and {source.path}."
        )
    position = {id_: row for row, id_ in enumerate(present)}
    return np.array([position[id_] for id_ in wanted])


def _ids(source: Source, name: str) -> list[str]:
    return text_of(source.path, source.columns, name).tolist()


def _shared_id(first: Source, other: Source) -> str | None:
    shared = [name for name in first.columns if find_name(name, list(other.columns)) is not None]
    ids = [name for name in shared if names.ID.fullmatch(name_key(name).removesuffix("s"))]
    unique = [name for name in ids if len(set(_ids(first, name))) == first.values.shape[1]]
    # A row counter says less than a repeated patient id, which at least shows when the order differs.
    counters = [name for name in shared if names.INDEX.fullmatch(name_key(name))]
    others = numbering_both(first.columns, other.columns)
    others = [name for name in others if set(_ids(first, name)) == set(_ids(other, name))]
    return next(iter(unique + ids + counters + others), None)


def with_rows_as_members(source: Source, case: str, member: str) -> Source:
    """Cases stay in the order of their first rows, and members go by name. Columns that differ by member are lost."""
    cases, members = _ids(source, case), _ids(source, member)
    if "" in cases or "" in members or len(source.values) > 1:
        raise ValueError(
            f"{source.path}: every row must name its case ({case!r}) and hold one member's ({member!r}) scores."
        )
    case_number = {name: number for number, name in enumerate(dict.fromkeys(cases))}
    member_number = {name: number for number, name in enumerate(sorted(set(members)))}
    cells = np.array(
        [member_number[m] * len(case_number) + case_number[c] for c, m in zip(cases, members, strict=True)]
    )
    if len(member_number) * len(case_number) != len(cells) or len(np.unique(cells)) < len(cells):
        counts = np.bincount(cells % len(case_number))
        distinct = np.bincount(np.unique(cells) % len(case_number))
        odd = int(np.argmax((counts != len(member_number)) | (distinct != counts)))
        raise ValueError(
            f"{source.path}: case {list(case_number)[odd]!r} has {counts[odd]} rows of {distinct[odd]} members, but "
            f"every case needs one row for each of {listed(member_number)}."
        )
    rows = np.argsort(cells).reshape(len(member_number), -1)
    if source.labels is not None:
        differs = source.labels.cells[rows] != source.labels.cells[rows[:1]]
        if differs.any():
            raise ValueError(f"{source.labels.locate(int(rows[differs][0]))} differs from the same case's other rows.")
    pooled = source.take(rows[0])
    return dataclasses.replace(
        pooled,
        values=source.values[0][rows],
        columns={name: x for name, x in pooled.columns.items() if (source.columns[name][rows] == x[None]).all()},
        locate=lambda member, row, column: source.locate(0, int(rows[member, row]), column),
    ).noting(f"The members, by {member!r}: {listed(member_number)}.")


def repeated_cases(columns: Mapping[str, np.ndarray]) -> tuple[str, int] | None:
    """The column that looks most like an id of patients or cases and repeats, and how many it names."""
    found = []
    for name, cells in columns.items():
        key = name_key(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))
        is_person, is_case = names.PERSON.fullmatch(key), names.CASE.fullmatch(key)
        is_id = re.fullmatch(r"(.*_)?(id|uid|uuid)", key) and not names.NOT_A_CASE.fullmatch(key)
        if not (is_person or is_case or is_id):
            continue
        missing = is_missing(cells)
        ids = set(np.strings.strip(cells[~missing]).tolist())
        # A plain "lesion", "subject" or "case" may hold a diagnosis, a topic, or 0 and 1.
        is_numbered = len(ids) > 2 and all(re.search(r"\d", id_) for id_ in ids)
        if is_person:
            is_likely = bool(is_id) or len(ids) > 2
        else:
            is_likely = (is_id or is_numbered) if is_case or key == "id" else len(ids) >= _FEWEST_UNNAMED_CASES
        count = len(ids) + int(missing.sum())
        if is_likely and count < len(cells):
            found.append((not is_person, not is_case, count, name))
    if not found:
        return None
    *_, count, name = min(found)  # people before cases, and then the fewest values
    return name, count


def warn_of_repeated_cases(path: Path, columns: dict[str, np.ndarray], ignored: tuple[str, ...]) -> None:
    def called(pattern: re.Pattern) -> list[str]:
        return [name for name in columns if pattern.fullmatch(name_key(name))]

    def ids(name: str) -> list[str]:
        return text_of(path, columns, name).tolist()

    def count_cases(cells: list[str]) -> int:
        return len(set(cells) - {""}) + cells.count("")  # each blank is a case of its own

    rows = max(map(len, columns.values()), default=0)
    distinct = {name: count_cases(ids(name)) for name in called(names.ID)}
    count = max(distinct.values(), default=rows)
    if count == rows:
        return
    case = max(distinct, key=distinct.__getitem__)
    for member in called(names.MEMBER):
        if member != case and len(set(zip(ids(case), ids(member), strict=True))) == rows:
            return warn(
                f"{path} seems to have a row for each member: {rows:,} rows, but {count:,} values of {case!r}. "
                f"They now count as separate cases. To pool them, pass {setting(case=case, member_column=member)}."
            )
    if names.CASE_ID.fullmatch(name_key(case)) and find_name(case, ignored) is None:
        warn(
            f"{path} has {rows:,} rows but {count:,} values of {case!r}, and each row counts as a case. Keep "
            f"them together with {setting(group=case)} when you fit or evaluate, or pool members with "
            f"{option('case')} and {option('member_column')}."
        )
