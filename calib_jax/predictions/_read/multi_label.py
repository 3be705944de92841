"""Reading multi-label files: a score for each finding, and a label for each score."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from calib_jax._core.atomic import PathLike
from calib_jax._core.tables import MISSING, Table, as_text, find_name, find_names, finder, listed, name_key, tidy_label
from calib_jax._core.words import numbered, option, setting
from calib_jax.predictions._read import files, names
from calib_jax.predictions._read.cells import distinct_labels, is_fractional, is_numeric, is_share, numbers
from calib_jax.predictions._read.doubts import calibrated_twice
from calib_jax.predictions._read.kinds import (
    finest_gaps,
    settle_kind,
    to_logits,
    with_logarithm_undone,
    with_zeros_raised,
)
from calib_jax.predictions._read.rows import lined_up, merged_labels
from calib_jax.predictions._read.single import rest_of
from calib_jax.predictions._read.source import Columns, Hints, Labels, Source
from calib_jax.predictions._types import Predictions

_SIDES = dict.fromkeys(("0", "false", "no", "negative"), 0) | dict.fromkeys(("1", "true", "yes", "positive"), 1)
_NO_FINDING = re.compile(r"sex|gender|(is_)?(fe)?male|no_findings?|normal|healthy")
_HELD = {("logits", False): "logits", ("probs", False): "probabilities", ("probs", True): "percentages"}


@dataclasses.dataclass(frozen=True)
class Findings:
    paths: tuple[Path, ...]
    names: tuple[str, ...]
    odds: np.ndarray  # [N, L], or [K, N, L] for members, with 0 where there is no score
    exact_odds: np.ndarray  # likewise, but infinite for a probability of 0 or 1, which `odds` take as rounded
    scored: np.ndarray  # [N, L]
    labels: np.ndarray  # [N, L]: 0, 1, or -1 where the label or its score is missing
    columns: Columns  # besides the scores and the labels, as text
    score_columns: tuple[str, ...]
    kinds: tuple[tuple[str, bool], ...]  # each finding's "logits" or "probs", and whether they were percentages
    finest_gaps: tuple[float, ...]
    left_out: dict[str, int]  # labels, by reason
    notes: tuple[str, ...]
    has_labels: bool
    allow_unlabelled: bool
    decimal_commas: bool

    @property
    def scores(self) -> Any:
        """As a model stores it: one value, or a tuple with one for each finding if they differ."""
        return _one_or_each([kind for kind, _ in self.kinds])

    @property
    def percent(self) -> Any:
        return _one_or_each([is_percent for _, is_percent in self.kinds])

    def table(self, name: str) -> Predictions:
        """One finding against its absence, without the rows that lack its score or its label."""
        i = self.names.index(name)
        logits = to_logits(self.odds[..., i, None], "logits")
        logits = with_zeros_raised(logits, self.finest_gaps) if self.finest_gaps else logits
        labels, scored = self.labels[:, i], self.scored[:, i]
        unlabelled = scored & (labels < 0) & (self.has_labels and not self.allow_unlabelled)
        kept, counts = scored & ~unlabelled, {"without a label": unlabelled.sum(), "without a score": (~scored).sum()}
        return Predictions(
            logits=logits[..., kept, :],
            labels=labels[kept].astype(np.int32) if self.has_labels else None,
            class_names=(rest_of(name), name),
            scores=self.kinds[i][0],
            columns=self.columns if kept.all() else {column: x[kept] for column, x in self.columns.items()},
            score_columns=self.score_columns[i : i + 1],
            paths=self.paths,
            notes=(),
            finest_gaps=self.finest_gaps,
            positive=(1,),
            layout="single",
            percent=self.kinds[i][1],
            left_out={reason: int(count) for reason, count in counts.items() if count},
            unlabelled_logits=logits[..., unlabelled, :] if unlabelled.any() else None,
            unscored_rows=None if scored.all() else np.flatnonzero(~scored),
            unscored={} if scored.all() else {column: x[~scored] for column, x in self.columns.items()},
            rows=None if kept.all() else np.flatnonzero(kept),
            _decimal_commas=self.decimal_commas,
            _looks=len(self.names),
        )


def _one_or_each(values: list) -> Any:
    return values[0] if len(set(values)) == 1 else tuple(values)


def read_multi_label(*paths: PathLike, **keywords: Any) -> Findings:
    """Read files with several findings a case. The keywords are those of `read`, and `model` is a `FindingsModel`."""
    hints = Hints.of(**keywords)
    if hints.positive or hints.labels_from is not None or hints.scores == "confidence":
        raise ValueError(
            f"{option('positive')}, {option('labels_from')} and {setting(scores='confidence')} are for one class a "
            "case. Leave them out: each finding has a score, and labels of 0 and 1."
        )
    model, label_file = hints.model, files.opened(hints.labels, hints, "labels") if hints.labels else None
    sources = [_source(Path(path), label_file, hints) for path in paths]
    first, *others = lined_up(sources, hints, model.num_members if model else None)
    findings = model.names if model else first.class_names
    sources = [_with_findings(source, findings) for source in (first, *others)]
    first, members = sources[0], [_as_logits(source, hints) for source in sources]
    logits, kinds = np.concatenate([logits for logits, _ in members]), members[0][1]
    if any([kind for kind, _ in its] != [kind for kind, _ in kinds] for _, its in members):
        raise ValueError(f"The scores of {listed(paths)} differ in kind. Members must hold one kind of score.")
    as_written = list(map(name_key, first.score_columns)) in ([], [name_key(f"p_{name}") for name in findings])
    is_output = as_written and kinds[0][0] == "probs" and find_name("prediction", first.columns) is not None
    if model and is_output and not hints.uncalibrated:
        raise calibrated_twice(first.path)
    scored = ~np.any([np.isnan(source.values).any(axis=0) for source in sources], axis=0)
    labels = np.full(scored.shape, -1, np.int8)
    for source in sources:
        labels = labels if source.labels is None else merged_labels(labels, source.labels.cells, source)
    left_out = {"labels that are missing or dropped": (labels < 0).sum() * hints.with_labels}
    left_out["labels without a score"] = ((labels >= 0) & ~scored).sum()
    # A model keeps the floor of its validation file, so that a zero means the same whatever the other rows hold.
    finest = model.finest_gaps if model else finest_gaps(logits.reshape(1, -1, 2))
    odds, exact = (np.where(scored, np.diff(x)[..., 0], 0) for x in (with_zeros_raised(logits, finest), logits))
    held = " and ".join(dict.fromkeys(_HELD[kind] for kind in kinds)) + f" from {len(odds)} members" * (len(odds) > 1)
    return Findings(
        paths=(*map(Path, paths), *filter(None, [hints.labels])),
        names=findings,
        odds=odds[0] if len(odds) == 1 else odds,
        exact_odds=exact[0] if len(exact) == 1 else exact,
        scored=scored,
        labels=np.where(scored, labels, -1),
        columns=first.columns,
        score_columns=first.score_columns,
        kinds=kinds,
        finest_gaps=finest,
        left_out={reason: int(count) for reason, count in left_out.items() if count},
        notes=(
            f"Read {len(scored):,} rows of {held}; {len(findings)} findings: {listed(findings)}.",
            f"Scores: {first.origin}.",
            *([f"Labels: {first.labels.origin}."] if first.labels else []),
            *first.notes,
            *(f"Left out {count:,} {reason}." for reason, count in left_out.items() if count),
        ),
        has_labels=hints.with_labels,
        allow_unlabelled=hints.allow_unlabelled,
        decimal_commas=first.decimal_commas,
    )


def _source(path: Path, label_file: Table | None, hints: Hints) -> Source:
    """A file whose "classes" are its findings: scores [K, N, L], and labels [N, L]."""
    table = files.opened(path, hints, "scores")
    if table.arrays:
        source = files.source_from_arrays(table, files.score_arrays(path, table.arrays, hints), hints)
        found = source.class_names or (hints.model.names if hints.model else numbered(source.values.shape[-1]))
        if len(found) != source.values.shape[-1]:
            raise ValueError(f"{path} must have an array of scores with a column for each of {listed(found)}.")
        bad = np.argwhere(np.isnan(source.values))
        if len(bad) and not hints.drop_missing:
            raise ValueError(f"{source.locate(*bad[0])} is NaN. Correct it or pass {setting(drop_missing=True)}.")
    else:
        scores = {name: numbers(table.columns[name]) for name in _score_columns(table, hints)}
        source, found = files.source_from_columns(table, scores, hints), tuple(map(_as_spelled, scores))
    twice = [name for name, count in Counter(map(name_key, found)).items() if count > 1]
    if twice:
        raise ValueError(
            f"{path} has several scores for {listed(twice)}. Name one for each with {option('score_column')}."
        )
    source = dataclasses.replace(source, class_names=found)
    if hints.classes and not table.arrays:
        source = _with_findings(source, hints.classes)
    if not hints.with_labels:
        return source
    file = label_file or dataclasses.replace(table, columns=source.columns)
    cells, origin = (_by_position if files.is_numpy_file(file.path) else _by_name)(file, source, hints)
    labels = Labels(_as_sides(cells, file, hints), lambda row: f"{file.path}, row {file.lines[row]}", origin)
    if label_file is None:
        others = {name: x for name, x in source.columns.items() if name not in cells}
        return dataclasses.replace(source, labels=labels, columns=others)
    labels = dataclasses.replace(labels, origin=f"{origin} of {file.path}")
    rows, extra = files.with_labels_of(file, labels, cells, table, hints)
    if rows.unmatched is not None and not (hints.drop_missing or hints.allow_unlabelled):
        raise ValueError(f"{rows.locate(rows.unmatched)} is missing. Add it, or pass {setting(drop_missing=True)}.")
    return dataclasses.replace(source, labels=rows, columns=extra | source.columns)


def _with_findings(source: Source, wanted: Sequence[str]) -> Source:
    """Just the findings `wanted`, in that order."""
    order = _positions(source.path, wanted, source.class_names)
    return dataclasses.replace(
        source,
        values=source.values[..., order],
        class_names=tuple(wanted),
        score_columns=source.score_columns and tuple(source.score_columns[i] for i in order),
        labels=source.labels and dataclasses.replace(source.labels, cells=source.labels.cells[:, order]),
        locate=lambda member, row, column: source.locate(member, row, None if column is None else order[column]),
    )


def _positions(path: Path, wanted: Sequence[str], found: Sequence[str]) -> list[int]:
    find = finder(found)
    lacking = [name for name in wanted if find(name) is None]
    if lacking:
        raise ValueError(f"{path} lacks the findings {listed(lacking)}. It has: {listed(found)}.")
    return find_names(wanted, found)


def _as_spelled(column: str) -> str:
    """The finding, with the column's own letter case and spacing."""
    match = re.search(r"[ _.-]+".join(map(re.escape, names.finding_of(column).split("_"))), column, re.IGNORECASE)
    return (match[0] if match else names.finding_of(column)) or column


def _is_named_as_a_score(column: str) -> bool:
    return any(map(names.ANY_SCORE.fullmatch, names.words_of(column).split("_")))


def _prefix(column: str) -> str:
    return names.words_of(column).replace(names.finding_of(column), "")


def _in_play(columns: Columns, hints: Hints) -> list[str]:
    """The columns that nothing marks as other than a finding's."""
    ignored, other = set(map(name_key, hints.ignore)), (names.ID, names.INDEX, _NO_FINDING)
    keys = {name: name_key(name) for name in columns if not names.is_metadata(name)}
    return [name for name, key in keys.items() if key not in ignored and not any(x.fullmatch(key) for x in other)]


def _score_columns(table: Table, hints: Hints) -> list[str]:
    columns, known = table.columns, list(table.columns)
    wanted = hints.score_columns or (hints.model.score_columns if hints.model else ())
    positions = find_names(wanted, known)
    if wanted and len(positions) == len(wanted):
        return [known[position] for position in positions]
    if hints.score_columns:
        raise ValueError(f"{table.path} lacks some of {listed(hints.score_columns)}. It has: {listed(known)}.")
    in_play = [name for name in _in_play(columns, hints) if names.finding_of(name) and is_numeric(columns[name])]
    fractional = [name for name in in_play if is_fractional(columns[name])]
    # A finding's scores can all be whole numbers, as when they were rounded to 0. Their name then tells.
    prefixes = {_prefix(name) for name in fractional if _is_named_as_a_score(name)}
    found = [name for name in in_play if _prefix(name) in prefixes and _is_named_as_a_score(name)] or fractional
    if not found:
        raise ValueError(
            f"{table.path} has no columns of scores such as 'p_edema'. Name them with {option('score_column')}."
        )
    return found


def _by_name(file: Table, scores: Source, hints: Hints) -> tuple[Columns, str]:
    """Each finding's column of labels, in the order of the scores; and their origin in words."""
    if hints.label_column is not None:
        raise ValueError(f"Findings are paired with their labels by name. Leave out {option('label_column')}.")
    by_finding, ignored = defaultdict(list), set(map(name_key, hints.ignore))
    for name in file.columns:
        if name_key(name) not in ignored and not _is_named_as_a_score(name) and names.finding_of(name):
            by_finding[names.finding_of(name)].append(name)
    partners = [by_finding[names.finding_of(name)] for name in scores.class_names]
    rivals = next((each for each in partners if len(each) > 1 or file.repeated.intersection(each)), None)
    if rivals:
        raise ValueError(
            f"{file.path}: several columns ({listed(rivals)}) could be one finding's labels. "
            f"Remove the others, or name them with {option('ignore')}."
        )
    paired = {each[0]: file.columns[each[0]] for each in partners if each}
    lone_scores = [
        name for name, each in zip(scores.score_columns or scores.class_names, partners, strict=True) if not each
    ]
    others = [name for name in _in_play(file.columns, hints) if name not in paired and not _is_named_as_a_score(name)]
    lone_labels = [name for name in others if _holds_marks(file.columns[name])]
    if not lone_scores and (not lone_labels or hints.score_columns or hints.classes or hints.model):
        return paired, f"columns {listed(paired)}"
    faults = [f"no labels for the scores {listed(lone_scores)}"] * bool(lone_scores)
    faults += [f"no scores for the labels {listed(lone_labels)}"] * bool(lone_labels)
    advice = f"A score such as 'p_edema' needs a column such as 'edema', in this file or in that of {option('labels')}."
    if scores.array:
        advice = f"Name the array's columns with {option('classes')}."
    elif paired and not (lone_scores and lone_labels):
        advice += f" If they are no findings, pass {setting(ignore=lone_scores + lone_labels)}."
    raise ValueError(f"{file.path} has {', and '.join(faults)}. {advice}")


def _holds_marks(cells: np.ndarray) -> bool:
    words = set(map(name_key, distinct_labels(as_text(cells[:: max(len(cells) // 2000, 1)])))) - {"-1"}
    return bool(words) and words <= _SIDES.keys()


def _by_position(file: Table, scores: Source, hints: Hints) -> tuple[Columns, str]:
    """Likewise from an array [N, L]. Where its file names the findings, those names count."""
    scored = scores.array if file.path == scores.path else None
    known = [name for name, x in file.arrays.items() if x.ndim == 2 and x.dtype.kind in "biuf" and name != scored]
    if hints.label_column is not None:
        found = [name for name in known if name_key(name) == name_key(hints.label_column)]
    else:
        found = [name for name in known if name.lower() == "labels" or names.TRUTH.fullmatch(name_key(name))] or known
    if len(found) != 1:
        raise ValueError(
            f"{file.path} needs an array 'labels' [N, L]. "
            f"Name another with {option('label_column')}, or a file of them with {option('labels')}."
        )
    labels, count = file.arrays[found[0]], len(scores.class_names)
    order = find_names(scores.class_names, file.class_names)
    if len(order) < count or labels.shape[1] != len(file.class_names):
        if file.class_names and not scored and scores.class_names != numbered(count):
            _positions(file.path, scores.class_names, file.class_names)
        order = list(range(labels.shape[1]))
    if (len(labels), len(order)) != (len(file.lines), count):
        raise ValueError(
            f"{file.path}: {found[0]!r} has shape {labels.shape}, but the scores {scores.values.shape[1:]}."
        )
    return {f"{found[0]}_{i}": labels[:, i] for i in order}, f"array {found[0]!r}"


def _as_sides(cells: Columns, file: Table, hints: Hints) -> np.ndarray:
    """[N, L] of 0, 1 and -1 for none."""
    distinct = {name: np.unique(column, return_inverse=True) for name, column in cells.items()}
    texts = {name: list(map(tidy_label, as_text(values).tolist())) for name, (values, _) in distinct.items()}
    dropped = {name_key(tidy_label(label)) for label in hints.drop_labels}
    # -1 marks doubt, as in CheXpert, unless it is the only other value in the whole file.
    sides = _SIDES | ({"-1": 0} if {text for each in texts.values() for text in each} == {"-1", "1"} else {})
    sides |= dict.fromkeys(dropped, -1)
    may_be_blank = hints.drop_missing or hints.allow_unlabelled
    labels = []
    for name, (_, position) in distinct.items():
        codes = [-1 if may_be_blank and text in MISSING else sides.get(name_key(text)) for text in texts[name]]
        if None in codes:
            odd = codes.index(None)
            raise _no_label(file.where(int((position == odd).argmax()), name), texts[name][odd])
        labels.append(np.array(codes, np.int8)[position])
    return np.stack(labels, axis=1)


def _no_label(place: str, text: str) -> ValueError:
    if text in MISSING:
        return ValueError(
            f"{place} has no label. If that means absent, write 0. If it means unknown, pass "
            f"{setting(drop_missing=True)}, which keeps the row's other findings."
        )
    advice = "" if is_share(text) else f" If it means unknown, pass {setting(drop_label=text)}."
    return ValueError(f"{place} holds {text[:40]!r}, but a finding's label is 0 or 1, or no or yes.{advice}")


def _as_logits(source: Source, hints: Hints) -> tuple[np.ndarray, tuple[tuple[str, bool], ...]]:
    """[K, N, L, 2], and each finding's kind. Findings whose names are alike, as p_a and p_b, hold one kind of score."""
    headers = source.score_columns or (source.array or "",) * len(source.class_names)
    families = defaultdict(list)
    for i, name in enumerate(headers):
        fitted = hints.model and [
            x[i] if isinstance(x, tuple) else x for x in (hints.model.scores, hints.model.percent)
        ]
        families[_prefix(name), bool(names.PERCENT.search(name)), *(fitted or ())].append(i)
    logits, kinds = np.empty((*source.values.shape, 2), np.float32), dict[int, tuple[str, bool]]()
    for (_, is_percent, *fitted), family in families.items():
        like = dataclasses.replace(hints.model, scores=fitted[0], percent=fitted[1]) if fitted else None
        its_hints, own = dataclasses.replace(hints, model=like), [headers[i] for i in family]
        says_probs = all(re.search(r"(^|_)prob", name_key(name)) for name in own)
        declared = source.declared or ("percent" if is_percent else "probs" if says_probs else None)
        single = with_logarithm_undone(_as_members(source, family, declared), own, its_hints)
        single, kind = settle_kind(single, its_hints)
        by_finding = to_logits(single.values, kind).reshape(len(family), *source.values.shape[:2], 2)
        logits[:, :, family] = np.moveaxis(by_finding, 0, 2)
        kinds |= dict.fromkeys(family, (kind, single.declared == "percent"))
    return logits, tuple(kinds[i] for i in range(len(headers)))


def _as_members(source: Source, family: list[int], declared: str | None) -> Source:
    """Some findings as the members of one binary score. A missing score takes the value of another."""
    values, count = np.moveaxis(source.values[..., family], 2, 0), len(source.values)
    known = values[~np.isnan(values)]
    if not known.size:
        raise ValueError(f"{source.path} holds no score for {listed([source.class_names[i] for i in family])}.")
    return dataclasses.replace(
        source,
        values=np.where(np.isnan(values), known[0], values).reshape(-1, values.shape[-1], 1),
        locate=lambda member, row, _: source.locate(member % count, row, family[member // count]),
        declared=declared,
    )
