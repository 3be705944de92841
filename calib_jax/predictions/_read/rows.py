"""Which rows belong together: those of two files, those of an ensemble's members, and those of one patient."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from calib_jax._core.tables import TEXT, as_names, find_name, find_names, listed, name_key
from calib_jax._core.words import option, setting
from calib_jax.predictions._read import names
from calib_jax.predictions._read.cells import is_fractional, numbers
from calib_jax.predictions._read.source import Columns, Hints, Labels, Source, text_of

_ENOUGH = 20  # with fewer values, an id of something unknown may be a site's, and a numbering may be chance
_MOST_KEYS = 10
_NO_KEY = re.compile(r"labels?|(.*_)?(date|time|timestamp|datetime|created|at)(_.*)?")


class Rows(NamedTuple):
    path: Path
    columns: Columns
    total: int
    places: np.ndarray | None = None  # among the file's data rows, if some of those were left out

    def cell(self, ids: list[str], row: int, column: str) -> str:
        place = row if self.places is None else self.places[row]
        return f"{self.path}, data row {place + 1}, column {column!r} holds {ids[row][:40]!r}"


class Ids(NamedTuple):
    """The column by which two files are joined."""

    name: str  # in the other file
    ours: list[str]
    theirs: list[str]


def shared_ids(ours: Rows, theirs: Rows, id_column: str | None, ignore: Sequence[str] = ()) -> Ids | None:
    """Find the ids that join two files. None means that at most one of them has any, so that their order must do."""
    sides = _keys(ours, theirs, id_column, ignore), _keys(theirs, ours, id_column, ignore)
    is_named = id_column is None or any(find_name(id_column, side) is not None for side in sides)
    if id_column is not None and not (all(sides) and is_named):
        raise ValueError(
            f"{ours.path} and {theirs.path} must both have the column {id_column!r} of {option('id_column')}."
        )
    pairs, strangers = [], []
    for own, other in itertools.product(*sides):
        ids = Ids(other, *_comparable(sides[0][own], sides[1][other]))
        wanted, present, same_name = set(ids.ours) - {""}, set(ids.theirs) - {""}, name_key(own) == name_key(other)
        both = [] if id_column else [(own, ids.ours), (other, ids.theirs)]  # the caller's word ends these doubts
        may_count = any(_may_count_rows(*side, same_name) for side in both)
        may_be_chance = (may_count or not same_name) and any(_is_anonymous(*side) for side in both)
        if wanted & present and (wanted == present or not may_be_chance or (wanted < present and not may_count)):
            pairs.append(((not may_count, len(wanted & present), same_name), ids))
        elif not wanted & present and not may_be_chance and _are_ids(own, ids.ours) and _are_ids(other, ids.theirs):
            strangers.append((same_name, own, other, ids))
    (is_id, count, _), best = max(pairs, key=lambda pair: pair[0], default=((False, 0, False), None))
    # Neither a row's number nor a repeated patient makes up for ids that disagree.
    is_weak = not is_id or (count < ours.total and any(x[0] and len(set(x[3].ours)) > count for x in strangers))
    if strangers and is_weak:
        _, own, other, ids = max(strangers, key=lambda stranger: stranger[0])
        raise ValueError(
            f"{ours.path} and {theirs.path} have no id in common: {own!r} starts with {ids.ours[0][:40]!r}, and "
            f"{other!r} with {ids.theirs[0][:40]!r}. Check that the files belong together, and spell the ids one way. "
            "To join in the rows' order, remove that column from one of them."
        )
    if best is None or best.ours == best.theirs:
        return best if is_id else None
    if ours.total == theirs.total and _is_a_count(best.ours) and _is_a_count(best.theirs):
        raise ValueError(
            f"{ours.path} counts {best.name!r} from {best.ours[0]}, but {theirs.path} from {best.theirs[0]}. Give the "
            "cases the same ids in both. To join in the rows' order, remove that column from one of them."
        )
    if is_id:
        return best
    raise ValueError(
        f"{ours.path} and {theirs.path} number their rows in different ways, and the numbers may not be ids. "
        f"To join by them, pass {setting(id_column=best.name)}. To join in the rows' order, remove that column."
    )


def _keys(own: Rows, other: Rows, id_column: str | None, ignore: Sequence[str]) -> dict[str, list[str]]:
    """The columns of a file by which it might be joined: named as ids, or with a word or number for each row."""
    if id_column is not None and find_name(id_column, own.columns) is not None:
        return {id_column: as_names(text_of(own.path, own.columns, id_column)).tolist()}
    ignored, shared = set(map(name_key, ignore)), set(map(name_key, other.columns))
    named, unnamed = [], []
    for name, cells in own.columns.items():
        key = name_key(name)
        if cells.dtype != TEXT or _may_be_scores(cells) or names.NOT_A_CASE.fullmatch(names.id_key(name)):
            continue
        if _is_named_as_id(name) or names.INDEX.fullmatch(key):
            named.append(name)
        elif key not in ignored and not any(x.fullmatch(key) for x in (_NO_KEY, names.TRUTH, names.PREDICTED_CLASS)):
            values = numbers(as_names(cells[:100]))
            may_join = np.isnan(values).all() or ((key in shared or own.total >= _ENOUGH) and (values % 1 == 0).all())
            unnamed += [name] * bool(may_join and len(set(cells.tolist())) == own.total > 2)
    return {name: as_names(own.columns[name]).tolist() for name in (named + unnamed)[:_MOST_KEYS]}


def _may_be_scores(cells: np.ndarray) -> bool:
    """A class can be called "lesion" or "id". Ids such as 12.3 or 1,003 are never small."""
    return is_fractional(cells) and bool((numbers(cells[:2000]) < 1).any())


def _is_named_as_id(name: str) -> bool:
    return any(pattern.fullmatch(names.id_key(name)) for pattern in (names.ID, names.PERSON, names.CASE))


def _is_a_count(ids: list[str]) -> bool:
    return ids[0] in ("0", "1") and all(id_ == str(row) for row, id_ in enumerate(ids, int(ids[0])))


def _may_count_rows(name: str, ids: list[str], same_name: bool) -> bool:
    """Whether the numbers may be only the rows' places in this file, or in the table that it was taken from."""
    if names.INDEX.fullmatch(name_key(name)):
        return _is_a_count(ids) or (not same_name and all(map(str.isdecimal, ids)))
    return not same_name and _is_a_count(sorted(ids, key=lambda id_: (len(id_), id_)))


def _is_anonymous(name: str, ids: list[str]) -> bool:
    """Whether they are numbers that nothing calls ids, and which may therefore meet another file's by chance."""
    return not _is_named_as_id(name) and all(map(str.isdecimal, ids[:100]))


def _are_ids(name: str, ids: list[str]) -> bool:
    if _is_named_as_id(name):
        return len(set(ids)) > min(_ENOUGH, len(ids) / 2)
    return len(set(ids)) >= _ENOUGH and not any(" " in id_ for id_ in ids[:100])


def _comparable(a: list[str], b: list[str]) -> tuple[list[str], list[str]]:
    """Two files' ids. Folders, image suffixes, case and leading zeros are left out if that matches more of them."""

    def bare(id_: str) -> str:
        id_ = re.sub(r"(?i)^.*[/\\]|\.(jpe?g|png|tiff?|dcm|bmp|webp|svs|npy|nii(\.gz)?)$", "", id_).casefold()
        return id_.lstrip("0") or id_[:1] if id_.isdecimal() else id_

    if set(a) <= set(b):
        return a, b
    loose = list(map(bare, a)), list(map(bare, b))
    merges = any(len(set(x)) < len(set(y)) for x, y in zip(loose, (a, b), strict=True))
    return (a, b) if merges or len(set(loose[0]) & set(loose[1])) <= len(set(a) & set(b)) else loose


def same_cases(first: Rows, other: Rows, id_column: str | None, ignore: Sequence[str] = ()) -> np.ndarray | None:
    """For each row of `first`, its position in another file of just the same cases; or None if there are no ids."""
    ids = shared_ids(first, other, id_column, ignore)
    if ids is None or ids.ours == ids.theirs:
        return None if ids is None else np.arange(first.total)
    for own, file in ((ids.ours, first), (ids.theirs, other)):
        if (odd := _positions(own, own) != np.arange(len(own))).any():
            raise ValueError(
                f"{file.cell(own, int(odd.argmax()), ids.name)}: it repeats ids or lacks some, so the files' rows "
                f"cannot be matched. Name a column that is unique to a case with {option('id_column')}."
            )
    for own, theirs, file, rival in ((ids.ours, ids.theirs, first, other), (ids.theirs, ids.ours, other, first)):
        if (odd := _positions(own, theirs) < 0).any():
            raise ValueError(
                f"{file.cell(own, int(odd.argmax()), ids.name)}, but {rival.path} has no such case. Some ids are in "
                "only one of the files, and both must hold the same cases."
            )
    return _positions(ids.ours, ids.theirs)


def _positions(wanted: list[str], present: list[str]) -> np.ndarray:
    position = {id_: row for row, id_ in enumerate(present) if id_}
    return np.array([position.get(id_, -1) for id_ in wanted])


def joined_labels(labels: Labels, theirs: Rows, ours: Rows, hints: Hints) -> tuple[Labels, Columns]:
    """The labels and the other columns of a file of labels, in the order of the scores' rows."""
    ids = shared_ids(ours, theirs, hints.id_column, hints.ignore)
    if ids is None:
        if theirs.total != ours.total:
            raise ValueError(
                f"{theirs.path} has {theirs.total} labels, but {ours.path} has {ours.total} rows. To join them by an "
                f"id, give its column one name in both files, and name it with {option('id_column')}."
            )
        return dataclasses.replace(labels, origin=f"{labels.origin}, in the rows' order"), theirs.columns
    others = {name: cells for name, cells in theirs.columns.items() if name_key(name) != name_key(ids.name)}
    origin = f"{labels.origin}, joined by {ids.name!r}"
    if ids.ours == ids.theirs:
        return dataclasses.replace(labels, origin=origin), others
    last, found = _positions(ids.theirs, ids.theirs), _positions(ids.ours, ids.theirs)
    differs = (labels.cells != labels.cells[last]).reshape(len(last), -1).any(axis=1) & (last >= 0)
    if differs.any():
        raise ValueError(
            f"{theirs.path}, column {ids.name!r} gives {ids.theirs[differs.argmax()]!r} several labels. "
            f"Name a column that is unique to a case with {option('id_column')}."
        )

    def locate(row: int) -> str:
        return labels.locate(found[row]) if found[row] >= 0 else f"{theirs.path} lacks {ids.ours[row]!r}, so its label"

    def ordered(cells: np.ndarray) -> np.ndarray:
        cells = cells[found]
        cells[found < 0] = "" if cells.dtype == TEXT else -1
        return cells

    joined = Labels(ordered(labels.cells), locate, origin, unmatched=int(found.argmin()) if found.min() < 0 else None)
    return joined, {name: ordered(cells) for name, cells in others.items()}


def lined_up(sources: Sequence[Source], hints: Hints, num_members: int | None) -> list[Source]:
    """The sources with a row for each case, in the order of the first. `num_members` is that of any model."""
    first, *others = (_with_a_row_a_case(source, hints, num_members not in (1, len(sources))) for source in sources)
    ordered = [first]
    for source in others:
        ours, theirs = (Rows(x.path, x.columns, x.values.shape[1]) for x in (first, source))
        order = same_cases(ours, theirs, hints.id_column or hints.case, hints.ignore)
        if order is None and ours.total != theirs.total:
            raise ValueError(
                f"{source.path} has {theirs.total} rows but {first.path} has {ours.total}. "
                "Members must score the same cases."
            )
        ordered.append(source if order is None else source.take(order))
    return ordered


def _with_a_row_a_case(source: Source, hints: Hints, may_have_members: bool) -> Source:
    """Pool the rows of a case where each is one member's: as told, or where every case has a row for each member."""
    if hints.case is not None and hints.member_column is not None:
        return _with_rows_as_members(source, hints.case, hints.member_column)
    if not may_have_members or len(source.values) > 1:
        return source
    for member in (name for name in source.columns if names.MEMBER.fullmatch(names.id_key(name))):
        members = np.unique(as_names(source.columns[member]), return_inverse=True)[1]
        counts = np.bincount(members)
        if find_name(member, hints.ignore) is not None or len(counts) < 2 or np.ptp(counts):
            continue
        rows = np.argsort(members, kind="stable").reshape(len(counts), -1)
        ids = [name for name in source.columns if _is_named_as_id(name) or names.INDEX.fullmatch(name_key(name))]
        for case in sorted(set(ids) - {member}, key=lambda name: (not _is_named_as_id(name), name)):
            cases = [set(each.tolist()) - {""} for each in as_names(source.columns[case])[rows]]
            is_counter = not _is_named_as_id(case) and "fold" in name_key(member)  # it starts again in each fold
            if not is_counter and 1 < len(cases[0]) == counts[0] and all(each == cases[0] for each in cases):
                return _with_rows_as_members(source, case, member)
        labels = None if source.labels is None else source.labels.cells[rows]
        are_alike = labels is not None and (labels == labels[0]).all() and (labels[0] != labels[0, 0]).any()
        if are_alike and counts[0] >= _ENOUGH and "fold" not in name_key(member) and not repeated_cases(source.columns):
            raise ValueError(
                f"{source.path} seems to have a row for each member: every value of {member!r} has the same labels. "
                f"Add a column that names each case. If the rows are different cases, pass {setting(ignore=[member])}."
            )
    return source


def _with_rows_as_members(source: Source, case: str, member: str) -> Source:
    """Cases stay in the order of their first rows, and members go by name. Columns that differ by member are lost."""
    cases, members = (as_names(text_of(source.path, source.columns, name)).tolist() for name in (case, member))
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
        differs = (source.labels.cells[rows] != source.labels.cells[rows[:1]]).reshape(*rows.shape, -1).any(axis=-1)
        if differs.any():
            raise ValueError(
                f"{source.labels.locate(int(rows[differs][0]))} differs from the same case's other rows. Correct it. "
                f"If {member!r} does not name members of an ensemble, pass {setting(ignore=[member])}."
            )
    pooled = source.take(rows[0])
    return dataclasses.replace(
        pooled,
        values=source.values[0][rows],
        columns={name: x for name, x in pooled.columns.items() if (source.columns[name][rows] == x[None]).all()},
        locate=lambda member, row, column: source.locate(0, int(rows[member, row]), column),
    ).noting(f"The rows of one {case!r} are one case. Its members, by {member!r}: {listed(member_number)}.")


def class_order(source: Source, class_names: tuple[str, ...], owner: str) -> list[int]:
    """For each of `class_names`, its position in the source."""
    order = find_names(class_names, source.class_names)
    if not len(set(order)) == len(class_names) == len(source.class_names):
        raise ValueError(
            f"{source.path} has the {len(source.class_names)} classes {listed(source.class_names)}, "
            f"but {owner} has the {len(class_names)} classes {listed(class_names)}."
        )
    return order


def merged_labels(earlier: np.ndarray | None, labels: np.ndarray, source: Source) -> np.ndarray:
    """Each file may fill in labels that the other lacks, which are -1. Where both have one, they must agree."""
    if earlier is None:
        return labels
    differs = np.argwhere((labels != earlier) & (labels >= 0) & (earlier >= 0))
    if len(differs):
        raise ValueError(
            f"{source.locate(0, int(differs[0, 0]), None)} has another label than the same case in "
            "an earlier file. Give the files an id column, or put their rows in one order."
        )
    return np.maximum(earlier, labels)


def repeated_cases(columns: Columns) -> tuple[str, int] | None:
    """The column that looks most like an id of patients or cases and repeats, and how many it names."""
    found = []
    for name, cells in columns.items():
        key = names.id_key(name)
        is_person, is_case = names.PERSON.fullmatch(key), names.CASE.fullmatch(key) or key == "id"
        is_id = bool(re.fullmatch(r".*(id|uid|identifier)", key)) and (is_person or is_case or names.ID.fullmatch(key))
        if not (is_person or is_case or is_id or key == "group") or names.NOT_A_CASE.fullmatch(key):
            continue
        texts = as_names(cells).tolist()
        ids = set(texts) - {""}
        # A plain "lesion", "subject" or "sample" may hold a diagnosis, a topic, 0 and 1, or a count of visits.
        is_numbered = len(ids) > 2 and all(re.search(r"\d", id_) for id_ in ids) and not is_fractional(cells)
        is_varied = len(ids) >= min(_ENOUGH, len(texts) / 10)
        if is_person:
            is_likely = bool(is_id) or len(ids) > 2
        elif is_case:
            is_likely = bool(is_id) or (is_varied and (is_numbered or bool(re.search("name|path|url", key))))
        else:
            is_likely = len(ids) >= _ENOUGH and (bool(is_id) or is_numbered)
        count = len(ids) + texts.count("")
        if is_likely and count < len(texts):
            found.append((not is_person, not is_case, count, name))
    if not found:
        return None
    *_, count, name = min(found)  # people before cases, and then the fewest values
    return name, count
