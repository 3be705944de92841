"""Finding the true labels: beside the scores, or in a file of their own."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from calib_jax._core.checks import warn
from calib_jax._core.tables import TEXT, find_name, listed, name_key
from calib_jax._core.words import option, setting
from calib_jax.predictions._read import names
from calib_jax.predictions._read.cells import distinct_labels, is_fractional, numbers
from calib_jax.predictions._read.source import Hints, Labels, text_of

Columns = Mapping[str, np.ndarray]


def label_column(path: Path, columns: Columns, hints: Hints, *, required: bool) -> str | None:
    """Find the column of true labels. `required` is False where the labels lie elsewhere or will not be used."""
    keys = {name: name_key(name) for name in columns}
    if hints.label_column is not None:
        position = find_name(hints.label_column, list(columns))
        if position is not None:
            return list(columns)[position]
        if hints.label_column != "label":
            if required:
                raise ValueError(f"{path} has no column {hints.label_column!r}. It has: {listed(columns)}.")
            return None
    plain = next((name for wanted in ("label", "labels") for name in columns if keys[name] == wanted), None)
    if not required:
        return plain
    taken = {name_key(name) for name in (*hints.ignore, *hints.score_columns, *(hints.classes or ()))}

    def called(pattern: re.Pattern) -> list[str]:
        found = [name for name in columns if pattern.fullmatch(keys[name]) and keys[name] not in taken]
        return [name for name in found if not is_fractional(columns[name])]

    if plain is not None:
        known = set(distinct_labels(columns[plain]))
        rivals = [name for name in called(names.TRUTH) if known & set(distinct_labels(columns[name]))]
        found = [plain, *(name for name in rivals if not _same_labels(columns[name], columns[plain]))]
    else:
        found = called(names.TRUTH) or called(names.MAYBE_TRUTH)
    if len(found) > 1 and not all(_same_labels(columns[name], columns[found[0]]) for name in found):
        raise ValueError(
            f"{path}: any of {listed(found)} could hold the true labels, and they differ; 'label' is often a model's "
            f"prediction. Name the true ones with {option('label_column')}."
        )
    return next(iter(found), None)


def _same_labels(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether they divide the rows alike, as a class's number and its name do, and are not one another's reverse."""
    pairs = set(zip(a.tolist(), b.tolist(), strict=True))
    alike = len(pairs) == len({x for x, _ in pairs}) == len({y for _, y in pairs})
    shared = set(distinct_labels(a)) & set(distinct_labels(b))
    return alike and all(len(distinct_labels(np.array(pair))) <= 1 or not shared for pair in pairs)


@dataclasses.dataclass(frozen=True)
class LabelFile:
    path: Path
    labels: Labels
    columns: dict[str, np.ndarray]  # besides the labels

    def joined(self, path: Path, columns: Columns, rows: int, hints: Hints) -> tuple[Labels, dict[str, np.ndarray]]:
        """Its labels and its other columns, in the order of the scores in `path`."""
        keys = self._keys(path, columns, hints)
        if keys is None:
            if len(self.labels.cells) != rows:
                raise ValueError(
                    f"{self.path} has {len(self.labels.cells)} labels, but {path} has {rows} rows. To join them by an "
                    f"id, give its column one name in both files, and name it with {option('id_column')}."
                )
            return dataclasses.replace(self.labels, origin=f"{self.labels.origin}, in the rows' order"), self.columns
        name, wanted, present = keys
        others = {other: cells for other, cells in self.columns.items() if other != name}
        origin = f"{self.labels.origin}, joined by {name!r}"
        if wanted == present:
            return dataclasses.replace(self.labels, origin=origin), others
        position = {id_: row for row, id_ in enumerate(present)}
        differs = self.labels.cells != self.labels.cells[[position[id_] for id_ in present]]
        if differs.any():
            raise ValueError(
                f"{self.path}, column {name!r} gives {present[differs.argmax()]!r} several labels. "
                f"Name a column that is unique to a case with {option('id_column')}."
            )
        found = np.array([position.get(id_, -1) if id_ else -1 for id_ in wanted])

        def locate(row: int) -> str:
            return (
                self.labels.locate(found[row])
                if found[row] >= 0
                else f"{self.path} lacks {wanted[row]!r}, so its label"
            )

        def ordered(cells: np.ndarray) -> np.ndarray:
            return np.append(cells, np.array("", TEXT))[found]

        return Labels(ordered(self.labels.cells), locate, origin), {key: ordered(x) for key, x in others.items()}

    def _keys(self, path: Path, columns: Columns, hints: Hints) -> tuple[str, list[str], list[str]] | None:
        """Return the name of this file's id column, the scores' ids and its own, or None to join by position."""
        sides = _possible_keys(columns, self.columns, hints), _possible_keys(self.columns, columns, hints)
        if hints.id_column is not None and (not all(sides) or [hints.id_column] not in sides):
            raise ValueError(
                f"{path} and {self.path} must both have the column {hints.id_column!r} of {option('id_column')}."
            )
        pairs = []  # each with its rank: real ids first, then the most ids in common, then a shared name
        for ours in sides[0]:
            for theirs in sides[1]:
                wanted, present = _comparable(
                    text_of(path, dict(columns), ours), text_of(self.path, self.columns, theirs)
                )
                same_name = name_key(ours) == name_key(theirs)
                is_counter = any(names.INDEX.fullmatch(name_key(x)) for x in (ours, theirs)) and hints.id_column is None
                is_counter &= all(id_.isdecimal() for id_ in wanted)
                shared = len(set(wanted) & set(present))
                if shared and (same_name or not is_counter or set(wanted) == set(present)):
                    pairs.append(((not is_counter, shared, same_name), (theirs, wanted, present)))
        if not pairs:
            named = [[name for name in side if names.ID.fullmatch(name_key(name))] for side in sides]
            if hints.id_column is not None:
                raise ValueError(f"{path} and {self.path} have no id in common in the column {hints.id_column!r}.")
            if all(named):
                warn(
                    f"The ids of {path} ({listed(named[0])}) and {self.path} ({listed(named[1])}) have nothing in "
                    "common, so labels were taken in the rows' order."
                )
            return None
        (is_id, _, same_name), (name, wanted, present) = max(pairs, key=lambda pair: pair[0])
        if is_id and (same_name or hints.id_column or not all(id_.isdecimal() for id_ in wanted)):
            return name, wanted, present
        if wanted == present or (not is_id and set(wanted) != set(present)):
            return None
        raise ValueError(
            f"{path} and {self.path} number their rows in different orders, and the numbers may not be ids. To join by "
            f"them, pass {setting(id_column=name)}. To join in the rows' order, remove that column."
        )


def _possible_keys(own: Columns, other: Columns, hints: Hints) -> list[str]:
    """The columns of one file by which it might be joined to the other."""
    if hints.id_column is not None:
        return _ids(own) if find_name(hints.id_column, list(own)) is None else [hints.id_column]
    ids = [name for name in _ids(own) if find_name(name, hints.ignore) is None or names.ID.fullmatch(name_key(name))]
    return ids + numbering_both(own, other)


def _ids(columns: Columns) -> list[str]:
    """Columns that are named like an id or a row number, or that hold a different word in every row."""

    def is_id(name: str, cells: np.ndarray) -> bool:
        key = name_key(name)
        if names.ID.fullmatch(key) or names.ID.fullmatch(key.removesuffix("s")) or names.INDEX.fullmatch(key):
            return not is_fractional(cells)
        return bool(np.isnan(numbers(cells[:20])).all()) and len(set(cells.tolist())) == len(cells) > 2

    return [name for name, cells in columns.items() if is_id(name, cells)]


def numbering_both(ours: Columns, theirs: Columns) -> list[str]:
    """Columns of any name that give every row of both files a whole number of its own, as an id does."""

    def is_numbering(cells: np.ndarray) -> bool:
        return bool((numbers(cells[:100]) % 1 == 0).all()) and len(set(cells.tolist())) == len(cells) > 2

    return [name for name in ours if name in theirs and is_numbering(ours[name]) and is_numbering(theirs[name])]


def _comparable(a: np.ndarray, b: np.ndarray) -> tuple[list[str], list[str]]:
    """Two files' ids. Folders, image suffixes, case and leading zeros are left out if that matches more of them."""

    def bare(id_: str) -> str:
        id_ = re.sub(r"(?i)^.*[/\\]|\.(jpe?g|png|tiff?|dcm|bmp|0)$", "", id_).casefold()
        return str(int(id_)) if id_.isdecimal() else id_

    exact = a.tolist(), b.tolist()
    if set(exact[0]) <= set(exact[1]):
        return exact
    loose = list(map(bare, exact[0])), list(map(bare, exact[1]))
    merges = any(len(set(x)) < len(set(y)) for x, y in zip(loose, exact, strict=True))
    return exact if merges or len(set(loose[0]) & set(loose[1])) <= len(set(exact[0]) & set(exact[1])) else loose


def one_hot(columns: Columns, score_names: Collection[str]) -> tuple[np.ndarray, list[str]] | None:
    """The name of each row's class, and the columns that it came from, if some have a single 1 in every row."""
    marks = {
        name: numbers(np.strings.replace(np.strings.replace(np.strings.lower(x), "true", "1"), "false", "0"))
        for name, x in columns.items()
    }
    binary = [name for name, x in marks.items() if np.isin(x, (0, 1)).all()]
    known = [spelling for name in score_names for spelling in (name, names.split_name(name)[1])]
    for chosen in ([name for name in binary if find_name(name, known) is not None], binary):
        table = np.transpose([marks[name] for name in chosen])
        if len(chosen) > 1 and (table.sum(axis=1) == 1).all():
            stems = [re.sub(r"(?i)^(label|true|target|y|is|class)s?_", "", name) for name in chosen]
            classes = chosen if find_name(chosen[0], known) is not None or len(set(stems)) < len(stems) else stems
            return np.array(classes, TEXT)[table.argmax(axis=1)], chosen
    return None
