"""Deciding which columns of a table hold scores, and for which classes. In doubt, the user is asked."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from calib_jax._core.tables import Table, find_names, finder, listed, name_key
from calib_jax._core.words import option, setting
from calib_jax.predictions._read import names as called
from calib_jax.predictions._read.cells import binary_names, is_numeric, numbers, with_positive_last
from calib_jax.predictions._read.kinds import SLACK
from calib_jax.predictions._read.names import split_name, without_percent
from calib_jax.predictions._read.source import Hints


class Layout(NamedTuple):
    positions: list[int]
    class_names: tuple[str, ...]  # none if they are unknown for a single score
    are_members: bool = False
    side_is_assumed: bool = False


class ColumnFinder:
    def __init__(self, table: Table, taken: Sequence[str | None], labels: list[str], hints: Hints) -> None:
        self.table, self.labels, self.hints, self.find_label = table, labels, hints, finder(labels)
        self.header, self.cells = list(table.columns), list(table.columns.values())
        others = {name_key(name) for name in taken if name is not None}
        self.free = [i for i, name in enumerate(self.header) if name_key(name) not in others]
        self.values = functools.cache(lambda i: numbers(self.cells[i]))

    def layout(self) -> Layout:
        model, classes = self.hints.model, self.hints.classes
        if self.hints.score_columns:
            return self._as_told(self.hints.score_columns)
        positions = self._match(model.score_columns) if model is not None and model.layout else []
        if positions:
            return self._single(positions)
        if model is not None and model.score_columns and classes is None:
            return self._as_in_model(model.score_columns, model.class_names, model.other_columns)
        positions = [] if classes is None else self._match(classes)
        if classes is not None and positions:
            chosen = self._named(positions)
            return chosen if len(positions) == 1 else Layout(positions, self._spelled_as_labels(positions, classes))
        positions = self._detect()
        if classes is not None and len(positions) > 1:
            raise ValueError(
                f"{self.table.path} lacks a column for some of {listed(classes)}. It has: {self._names(self.free)}."
            )
        return self._named(positions)

    def _as_told(self, names: Sequence[str]) -> Layout:
        """Several columns are members if they are binary scores that rise together, and otherwise classes."""
        positions = find_names(names, self.header)
        if len(positions) < len(names):
            raise ValueError(
                f"{self.table.path} has no column for some of {listed(names)}. It has: {listed(self.header)}."
            )
        if len(positions) > 1:
            values = np.nan_to_num(np.stack([self.values(i) for i in positions[:1000]]), posinf=0, neginf=0)
            centred = values - values.mean(axis=1, keepdims=True)
            model = self.hints.model
            are_classes = len(self.labels) > 2 or self._sum_to_one(positions) or all(map(self._is_label, positions))
            if model:
                are_members = model.num_members == len(positions)
            else:
                are_members = not (are_classes or (centred @ centred.T).min() <= 0)
            if not are_members:
                return self._named(positions)
        return self._single(positions)

    def _ask(self, doubt: str) -> ValueError:
        return ValueError(
            f"{self.table.path}{doubt}. Name a single score with {option('score_column')}, the classes' columns with "
            f"{option('classes')}, or the others with {option('ignore')}."
        )

    def _names(self, positions: Sequence[int]) -> str:
        return listed([self.header[i] for i in positions])

    def _match(self, names: Sequence[str]) -> list[int]:
        """Find a column for every one of `names`, with or without a common prefix. If any is lacking, give none."""
        for positions, spelled in [(self.free, False), *((family, True) for family in self._families(self.free))]:
            headers = [split_name(self.header[i])[1] if spelled else self.header[i] for i in positions]
            found = [positions[i] for i in find_names(names, headers)]
            if len(set(found)) == len(names):
                return found
        return []

    def _families(self, positions: Sequence[int]) -> list[list[int]]:
        """Columns that share a prefix, with the wanted kind of score first."""
        families = defaultdict(list)
        for i in positions:
            prefix, rest = split_name(self.header[i])
            if prefix or rest.removeprefix("-").isdecimal():
                families[prefix].append(i)
        wanted = self.hints.scores or (self.hints.model.scores if self.hints.model else "logits")
        return [families[prefix] for prefix in sorted(families, key=lambda prefix: prefix[:1] != wanted[0])]

    def _as_in_model(self, columns: tuple[str, ...], class_names: tuple[str, ...], others: tuple[str, ...]) -> Layout:
        positions = self._match(columns) or self._match(class_names)
        if not positions:
            find = finder(self.header)
            missing = [name for name in columns if find(name) is None]
            raise ValueError(
                f"{self.table.path} lacks the model's score columns {listed(missing)}. It has: "
                f"{self._names(self.free)}."
            )
        prefix, scores, find_other = split_name(self.header[positions[0]])[0], set(positions), finder(others)
        for i in self._candidates() if len(positions) > 1 else ():
            name = self.header[i]
            unknown = i not in scores and find_other(name) is None
            if unknown and split_name(name)[0] == prefix and (prefix or name.isdecimal() or not self._whole(i)):
                raise ValueError(
                    f"{self.table.path}, column {name!r} looks like a class that the model does not know "
                    f"({listed(class_names)}). If it is not a score, pass {setting(ignore=[name])}."
                )
        return Layout(positions, class_names)

    def _candidates(self) -> list[int]:
        def could_be_score(i: int) -> bool:
            if self.find_label(self.header[i]) is not None:
                return True
            key = name_key(self.header[i])
            if called.is_metadata(self.header[i]) or self._is_reserved(i) or not is_numeric(self.cells[i]):
                return False
            # "lesion" or "no" can be a class as well as an id: fractions tell them apart.
            if (called.INDEX.fullmatch(key) or called.ID.fullmatch(key)) and self._whole(i):
                return False
            counts_rows = len(self.values(i)) > 3 and (np.diff(self.values(i)) == 1).all()
            return not counts_rows

        return [i for i in self.free if could_be_score(i)]

    def _key(self, i: int) -> str:
        return name_key(without_percent(self.header[i]))

    def _is_reserved(self, i: int) -> bool:
        """Whether it is named like a summary of the other columns. It is the score only if those hold none."""
        return bool(called.PREDICTION.fullmatch(self._key(i))) or self._key(i) == "confidence"

    def _is_label(self, i: int) -> bool:
        name = self.header[i]
        return any(self.find_label(spelling) is not None for spelling in (name, split_name(name)[1]))

    def _whole(self, i: int) -> bool:
        return bool((np.nan_to_num(self.values(i)) % 1 == 0).all())

    def _in_unit_range(self, i: int) -> bool:
        return not ((self.values(i) < -SLACK) | (self.values(i) > 1 + SLACK)).any()

    def _sum_to_one(self, positions: Sequence[int]) -> bool:
        return len(positions) > 1 and bool(np.nanmean(np.abs(sum(map(self.values, positions)) - 1) < 0.03) > 0.9)

    def _detect(self) -> list[int]:
        """Find the scores without a hint.

        The evidence, from the strongest: a family of columns such as p_cat and p_dog, a lone column called "score" or
        the like, another name that suggests a score, and last whatever does not look like a measurement.
        """
        candidates = self._candidates()
        named = {i for i in candidates if self._is_label(i)}
        families = [family for family in self._families(candidates) if len(family) > 1]
        families = [family for family in families if len(named) < 2 or len(named.intersection(family)) > 1]
        families = [family for family in families if not all(map(self._whole, family))] or families
        lone = [i for i in candidates if called.LONE_SCORE.fullmatch(self._key(i))]
        has_lone_score = len(lone) == 1 and len(named) < 2
        if families and not (has_lone_score and len(self.labels) == 2):
            kinds = sorted(split_name(self.header[family[0]])[0][:1] for family in families)
            if len(families) > 1 and kinds != ["l", "p"]:  # logits beside their probabilities are no rivals
                raise self._ask(f" has several sets of score columns: {self._names([f[0] for f in families])}")
            return families[0]
        if has_lone_score and len(self.labels) <= 2:
            return lone
        has_classes = len(named) > 1 or self._sum_to_one([i for i in candidates if self._in_unit_range(i)])
        single = [] if has_classes else self._named_as_a_score(candidates, named)
        if single:
            return single
        if not candidates:
            raise self._ask(f" has no columns of scores among {listed(self.header)}")
        found = self._without_metadata(candidates, named)
        if len(found) == 1 and set(found) != named and self._may_be_a_measurement(found[0]):
            raise self._ask(f": column {self._names(found)} may be a measurement, not a score")
        return found

    def _may_be_a_measurement(self, i: int) -> bool:
        if self.hints.scores or called.ANY_SCORE.fullmatch(self._key(i)) or called.PERCENT.search(self.header[i]):
            return False
        return self._whole(i) or not (self._in_unit_range(i) or (self.values(i) < 0).any())

    def _named_as_a_score(self, candidates: list[int], named: set[int]) -> list[int]:
        """A column such as "y_pred" or "confidence", where no other could be a class's."""
        fractional = [i for i in self.free if is_numeric(self.cells[i]) and not self._whole(i)]
        found = [
            i
            for i in fractional
            if called.ANY_SCORE.fullmatch(self._key(i)) or called.CONFIDENCE.fullmatch(self._key(i))
        ]
        rivals = sorted(set(candidates) & set(fractional) - set(found))
        if named or any(self._in_unit_range(i) or (self.values(i) < 0).any() for i in rivals):
            if len(rivals) == 1 and found and not named and not any(self._key(i) == "confidence" for i in found):
                raise self._ask(f": any of {self._names(found + rivals)} could be the score")
            return []
        found = [i for i in found if not called.CONFIDENCE.fullmatch(self._key(i))] or found
        if len(found) > 1:
            raise self._ask(f": any of {self._names(found)} could be the score")
        return found

    def _without_metadata(self, candidates: list[int], named: set[int]) -> list[int]:
        """Tell plainly named class columns from measurements such as a size or a dose."""
        fractions = [i for i in candidates if self._in_unit_range(i)]
        for chosen in ([i for i in fractions if i in named or not self._whole(i)], fractions, sorted(named)):
            if named <= set(chosen) and self._sum_to_one(chosen):
                return chosen
        if not all(map(self._whole, candidates)):
            candidates = [i for i in candidates if i in named or not self._whole(i) or not self.values(i).any()]
        if len(candidates) == 1:
            return candidates
        # A class that no label names must look like the other logits: between them, or sometimes negative.
        doubtful = [i for i in candidates if i not in named and not (self.values(i) < 0).any()]
        are_all_alike = len(doubtful) == len(candidates) and len(set(map(self._in_unit_range, candidates))) == 1
        is_too_short_to_tell = len(self.table.lines) < 20 and len(candidates) == len(self.labels)
        if named:
            between = range(min(named), max(named))
            doubtful = [i for i in doubtful if i not in between]
        elif are_all_alike or is_too_short_to_tell:
            doubtful = []
        if doubtful:
            raise self._ask(f": cannot tell whether column {self._names(doubtful)} holds a class's scores")
        return candidates

    def _named(self, positions: list[int]) -> Layout:
        headers = [self.header[i] for i in positions]
        if len(positions) == 1:
            return self._single(positions)
        prefixes, rests = zip(*map(split_name, headers), strict=True)
        names = self._spelled_as_labels(
            positions, rests if len(set(prefixes)) == 1 else list(map(without_percent, headers))
        )
        if len(set(names)) < len(names):
            raise self._ask(f" has two score columns for one class among {listed(headers)}")
        if all(name.isdecimal() for name in names):  # so that p10 does not come before p2
            order = sorted(range(len(names)), key=lambda i: int(names[i]))
            return Layout([positions[i] for i in order], tuple(str(int(names[i])) for i in order))
        return Layout(positions, names)

    def _spelled_as_labels(self, positions: list[int], names: Sequence[str]) -> tuple[str, ...]:
        """Whole headers where the labels use them ("class_1"), and otherwise `names`."""
        headers = [self.header[i] for i in positions]
        for spelling in (headers, [split_name(header)[1] for header in headers]):
            if self.labels and len(find_names(self.labels, spelling)) == len(self.labels):
                return tuple(spelling)
        return tuple(names)

    def _single(self, positions: list[int]) -> Layout:
        """One binary score, or one for each member."""
        layout, column = Layout(positions, (), are_members=len(positions) > 1), self.header[positions[0]]
        known = self.hints.classes or (self.hints.model and self.hints.model.class_names)
        if known:
            return layout._replace(class_names=known)
        labels = list({name_key(label): label for label in self.labels}.values())
        # Beside "labels_0", "logits_0" is the score of a finding, not of the class 0.
        is_finding = called.finding_of(column) == called.finding_of(self.hints.label_column or "") != ""
        for name in () if is_finding else (without_percent(column), split_name(column)[1]):
            sides = with_positive_last(labels, [name])
            if sides and len(positions) == 1:
                return layout._replace(class_names=sides)
        pair = binary_names(labels)
        if pair:  # a name such as "p_benign" does not say which number that is
            assumed = not called.ANY_SCORE.fullmatch(self._key(positions[0])) or pair == ("1", "2")
            return layout._replace(class_names=pair, side_is_assumed=assumed)
        return layout._replace(class_names=with_positive_last(labels, self.hints.positive), side_is_assumed=True)
