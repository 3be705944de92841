"""Reading a multi-label file: a score for each finding, and a label for each score."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from calib_jax._core.formats import read_table
from calib_jax._core.tables import TEXT, as_text, find_name, listed, name_key
from calib_jax._core.words import option, setting
from calib_jax.predictions._read import arrays, names
from calib_jax.predictions._read.cells import check_scores, is_fractional, is_missing, is_numeric, numbers, tidy_label
from calib_jax.predictions._read.kinds import (
    finest_gaps,
    settle_kind,
    to_logits,
    with_logarithm_undone,
    with_zeros_raised,
)
from calib_jax.predictions._read.labels import LabelFile
from calib_jax.predictions._read.source import Hints, Labels, Source
from calib_jax.predictions._read.tables import columns_by_name
from calib_jax.predictions._types import Predictions

Columns = dict[str, np.ndarray]
_SIDES = dict.fromkeys(("0", "false", "no", "negative"), 0) | dict.fromkeys(("1", "true", "yes", "positive"), 1)
_NO_FINDING = re.compile(r"sex|gender|(is_)?(fe)?male|no_findings?|normal|healthy")


@dataclasses.dataclass(frozen=True)
class Findings:
    path: Path
    names: tuple[str, ...]
    odds: np.ndarray  # [N, L], with 0 where there is no score
    exact_odds: np.ndarray  # likewise, but infinite for a probability of 0 or 1, which `odds` take as rounded
    scored: np.ndarray  # [N, L]
    labels: np.ndarray  # [N, L]: 0, 1, or -1 where the label or its score is missing
    columns: Columns  # besides the scores, as text
    score_columns: tuple[str, ...]
    scores: str
    percent: bool
    finest_gaps: tuple[float, ...]
    left_out: dict[str, int]  # labels, by reason
    notes: tuple[str, ...]
    allow_unlabelled: bool = False
    has_labels: bool = True

    @property
    def paths(self) -> tuple[Path, ...]:
        return (self.path,)

    def table(self, name: str) -> Predictions:
        """One finding as the classes absent and present, without the rows that lack its score or its label."""
        i = self.names.index(name)
        logits, labels, scored = to_logits(self.odds[:, i, None], "logits"), self.labels[:, i], self.scored[:, i]
        unlabelled = scored & (labels < 0) & (self.has_labels and not self.allow_unlabelled)
        kept, counts = scored & ~unlabelled, {"without a label": unlabelled.sum(), "without a score": (~scored).sum()}
        return Predictions(
            logits=logits[kept],
            labels=labels[kept].astype(np.int32) if self.has_labels else None,
            class_names=("absent", "present"),
            scores=self.scores,
            columns={column: cells[kept] for column, cells in self.columns.items()},
            score_columns=self.score_columns[i : i + 1],
            paths=self.paths,
            notes=(),
            finest_gaps=self.finest_gaps,
            positive=(1,),
            layout="single",
            percent=self.percent,
            left_out={reason: int(count) for reason, count in counts.items() if count},
            unlabelled_logits=logits[unlabelled] if unlabelled.any() else None,
            unscored_rows=None if scored.all() else np.flatnonzero(~scored),
            unscored={} if scored.all() else {column: cells[~scored] for column, cells in self.columns.items()},
            rows=None if kept.all() else np.flatnonzero(kept),
        )


def read_multi_label(
    *paths: Path,
    model: Any = None,
    scores: str | None = None,
    classes: Sequence[str] | None = None,
    ignore: Sequence[str] = (),
    label_column: str | None = None,
    id_column: str | None = None,
    labels: Path | None = None,
    with_labels: bool = True,
    score_column: Sequence[str] = (),
    case: str | None = None,
    member_column: str | None = None,
    drop_missing: bool = False,
    sheet: str | None = None,
    uncalibrated: bool = False,
    drop_label: Sequence[str] = (),
    allow_unlabelled: bool = False,
) -> Findings:
    """Read files with several findings a case. The keywords are those of `read`."""
    if len(paths) > 1 or case or member_column or scores == "confidence":
        raise ValueError("Several findings are read from one file, of logits, probabilities or percentages.")
    others = (*ignore, *filter(None, [id_column]))
    named = tuple(classes) if classes else None
    hints = Hints(
        label_column, tuple(score_column), named, (), others, id_column, scores, sheet, None, tuple(drop_label), model
    )
    found = read_findings(
        paths[0], labels, hints, with_labels=with_labels, drop_missing=drop_missing or allow_unlabelled
    )
    return dataclasses.replace(found, allow_unlabelled=allow_unlabelled, has_labels=with_labels)


class _File(NamedTuple):
    path: Path
    columns: Columns
    matrices: Columns  # [N, L], of a NumPy file
    names: tuple[str, ...]  # of their columns, if it stores any
    row_called: Callable[[int], str]


class _Scores(NamedTuple):
    names: tuple[str, ...]
    headers: tuple[str, ...]  # none for an array
    values: np.ndarray  # [N, L]
    array: str | None


def read_findings(
    path: Path, label_path: Path | None, hints: Hints, *, with_labels: bool, drop_missing: bool
) -> Findings:
    """`hints.model` is a `FindingsModel`, in whose order the findings then come."""
    file, scores = _read_scores(path, hints, drop_missing)
    twice = [name for name, count in Counter(map(name_key, scores.names)).items() if count > 1]
    if twice:
        raise ValueError(
            f"{path} has several scores for {listed(twice)}. Name one for each with {option('score_column')}."
        )
    columns = {name: cells for name, cells in file.columns.items() if name not in scores.headers}
    labels, left_out, origin = np.full(scores.values.shape, -1, np.int8), dict[str, int](), ""
    if with_labels:
        label_file = file._replace(columns=columns) if label_path is None else _opened(label_path, hints, "labels")
        cells, origin = _paired_labels(label_file, scores, hints)
        labels, left_out = _as_sides(cells, label_file, hints, drop_missing)
        if label_path is not None:
            labels, others, how = _joined(
                labels, label_file, file._replace(columns=columns), len(scores.values), hints, drop_missing
            )
            columns, origin = others | columns, f"{origin} of {how}"
            left_out = {"labels that are missing or dropped": int((labels < 0).sum())}
    if labels.shape != scores.values.shape:
        raise ValueError(f"{path} has {len(labels):,} rows of labels for {len(scores.values):,} rows of scores.")
    scored = ~np.isnan(scores.values)
    left_out["labels without a score"] = int(((labels >= 0) & ~scored).sum())
    logits, kind, percent = _as_logits(file, scores, hints)
    # A model keeps the floor of its validation file, so that a zero means the same whatever the other rows hold.
    finest = finest_gaps(logits) if hints.model is None else hints.model.finest_gaps
    odds, exact_odds = (np.diff(x)[..., 0].T for x in (with_zeros_raised(logits, finest), logits))
    held = "percentages" if percent else "probabilities" if kind == "probs" else "logits"
    notes = [
        f"Read {len(odds):,} rows of {held}; {len(scores.names)} findings: {listed(scores.names)}.",
        f"Scores: {f'columns {listed(scores.headers)}' if scores.headers else f'array {scores.array!r}'}.",
        *[f"Labels: {origin}."] * with_labels,
        *(f"Left out {count:,} {reason}." for reason, count in left_out.items() if count),
    ]
    order = _order_of_model(path, scores.names, hints)
    return Findings(
        path=path,
        names=hints.model.names if hints.model else scores.names,
        odds=np.where(scored, odds, 0)[:, order],
        exact_odds=np.where(scored, exact_odds, 0)[:, order],
        scored=scored[:, order],
        labels=np.where(scored, labels, -1)[:, order],
        columns=columns,
        score_columns=scores.headers and tuple(scores.headers[i] for i in order),
        scores=kind,
        percent=percent,
        finest_gaps=finest,
        left_out={reason: count for reason, count in left_out.items() if count},
        notes=tuple(notes),
    )


def _opened(path: Path, hints: Hints, unnamed: str) -> _File:
    if not arrays.is_numpy_file(path):
        table = read_table(path, (), hints.sheet)
        return _File(path, columns_by_name(table, hints), {}, (), lambda row: f"{path}, row {table.lines[row]}")
    found = arrays.load_arrays(path, unnamed)
    stored = next((found.pop(key) for key in list(found) if key.lower() in ("class_names", "names")), np.array([]))
    matrices = {name: x for name, x in found.items() if x.ndim == 2 and x.size and x.dtype.kind in "biuf"}
    if not matrices:
        raise ValueError(f"{path} must hold an array of numbers [N, L], with a column for each finding.")
    columns = arrays.columns_among(found, max(map(len, matrices.values())))
    return _File(path, columns, matrices, tuple(stored.astype(str).ravel().tolist()), lambda row: f"{path}, row {row}")


def _read_scores(path: Path, hints: Hints, drop_missing: bool) -> tuple[_File, _Scores]:
    if arrays.is_numpy_file(path):
        return _scores_in_arrays(_opened(path, hints, "scores"), hints, drop_missing)
    table = read_table(path, hints.score_columns or (hints.model.score_columns if hints.model else ()), hints.sheet)
    columns = columns_by_name(table, hints)
    headers, values = _score_columns(path, columns, hints), []
    for position in map(list(columns).index, headers):
        values.append(numbers(table.columns[position]))
        check_scores(table, position, values[-1], drop_missing)
    file = _File(path, columns, {}, (), lambda row: f"{path}, row {table.lines[row]}")
    return file, _Scores(tuple(map(_as_spelled, headers)), headers, np.stack(values, axis=1), None)


def _scores_in_arrays(file: _File, hints: Hints, drop_missing: bool) -> tuple[_File, _Scores]:
    key, *others = arrays.score_arrays(file.path, file.matrices, hints)
    values = file.matrices.pop(key).astype(float)
    count = values.shape[1]
    given = hints.classes or file.names or (hints.model.names if hints.model else tuple(map(str, range(count))))
    if others or len(given) != count:
        raise ValueError(f"{file.path} must have one array of scores, with a column for each of {listed(given)}.")
    bad = np.argwhere(np.isnan(values))
    if bad.size and not drop_missing:
        raise ValueError(
            f"{file.row_called(bad[0, 0])}, column {bad[0, 1]} of {key!r} is NaN. "
            f"Correct it or pass {setting(drop_missing=True)}."
        )
    return file, _Scores(tuple(given), (), values, key)


def _words(column: str) -> str:
    """The column's name key, in which the number of "prob3" or "label3" is a word of its own."""
    return re.sub(r"^(logits?|probs?|scores?|labels?|targets?|[pyz])(\d+)$", r"\1_\2", name_key(column))


def _finding(column: str) -> str:
    return names.finding_of(re.sub(r"(^|_)(log|ln)(2|10)?_(?=p(rob\w*)?(_|$)|odds)(odds)?", r"\1", _words(column)))


def _as_spelled(column: str) -> str:
    """The finding, with the column's own letter case and spacing."""
    match = re.search(r"[ _.-]+".join(map(re.escape, _finding(column).split("_"))), column, re.IGNORECASE)
    return (match[0] if match else _finding(column)) or column


def _is_named_as_a_score(column: str) -> bool:
    return any(map(names.ANY_SCORE.fullmatch, _words(column).split("_")))


def _in_play(columns: Columns, hints: Hints) -> list[str]:
    """The columns that nothing marks as other than a finding's."""
    ignored, other = set(map(name_key, hints.ignore)), (names.METADATA, names.ID, names.INDEX, _NO_FINDING)
    keys = {name: name_key(name) for name in columns}
    return [name for name, key in keys.items() if key not in ignored and not any(x.fullmatch(key) for x in other)]


def _score_columns(path: Path, columns: Columns, hints: Hints) -> tuple[str, ...]:
    known = list(columns)
    wanted = hints.score_columns or (hints.model.score_columns if hints.model else ())
    positions = [find_name(name, known) for name in wanted]
    if wanted and None not in positions:
        return tuple(known[position] for position in positions if position is not None)
    if hints.score_columns:
        raise ValueError(f"{path} lacks some of {listed(hints.score_columns)}. It has: {listed(known)}.")
    in_play = [name for name in _in_play(columns, hints) if _finding(name) and is_numeric(columns[name])]
    fractional = [name for name in in_play if is_fractional(columns[name])]
    named = [name for name in fractional if _is_named_as_a_score(name)]
    # A finding's scores can all be whole numbers, as when they were rounded to 0. Their name then tells.
    prefixes = {_words(name).replace(_finding(name), "") for name in named}
    found = [name for name in in_play if _words(name).replace(_finding(name), "") in prefixes]
    found = [name for name in found if _is_named_as_a_score(name)] or fractional
    if not found:
        raise ValueError(f"{path} has no columns of scores such as 'p_edema'. Name them with {option('score_column')}.")
    return tuple(found)


def _paired_labels(file: _File, scores: _Scores, hints: Hints) -> tuple[Columns, str]:
    """Each finding's labels under the name of their place, in the order of the scores; and their origin in words."""
    if file.matrices or arrays.is_numpy_file(file.path):
        return _labels_by_position(file, scores, hints)
    if hints.label_column is not None:
        raise ValueError(f"Findings are paired with their labels by name. Leave out {option('label_column')}.")
    by_finding, ignored = defaultdict(list), set(map(name_key, hints.ignore))
    for name in file.columns:
        if name_key(name) not in ignored and not _is_named_as_a_score(name):
            by_finding[_finding(name)].append(name)
    partners = [by_finding.get(_finding(name), []) if _finding(name) else [] for name in scores.names]
    rivals = next((each for each in partners if len(each) > 1), None)
    if rivals:
        raise ValueError(
            f"{file.path}: any of {listed(rivals)} could be one finding's labels. "
            f"Name the others with {option('ignore')}."
        )
    paired = [each[0] for each in partners if each]
    lone_scores = [name for name, each in zip(scores.headers or scores.names, partners, strict=True) if not each]
    was_chosen = hints.score_columns or hints.model
    others = [name for name in _in_play(file.columns, hints) if name not in paired and not _is_named_as_a_score(name)]
    lone_labels = [name for name in others if _holds_marks(file.columns[name])]
    if lone_scores or (lone_labels and not was_chosen):
        raise _unpaired(file.path, lone_scores, lone_labels, scores, bool(paired))
    return {f"column {name!r}": file.columns[name] for name in paired}, f"columns {listed(paired)}"


def _unpaired(
    path: Path, lone_scores: list[str], lone_labels: list[str], scores: _Scores, any_pair: bool
) -> ValueError:
    faults = [f"no labels for the scores {listed(lone_scores)}"] * bool(lone_scores)
    faults += [f"no scores for the labels {listed(lone_labels)}"] * bool(lone_labels)
    advice = f"A score such as 'p_edema' needs a column such as 'edema', in this file or in that of {option('labels')}."
    if not scores.headers:
        advice = f"Name the array's columns with {option('classes')}."
    elif any_pair and not (lone_scores and lone_labels):
        advice += f" If they are no findings, pass {setting(ignore=lone_scores + lone_labels)}."
    return ValueError(f"{path} has {', and '.join(faults)}. {advice}")


def _holds_marks(cells: np.ndarray) -> bool:
    sample = cells[:: max(len(cells) // 2000, 1)]
    words = {name_key(tidy_label(cell)) for cell in set(sample[~is_missing(sample)].tolist())} - {"-1"}
    return bool(words) and words <= _SIDES.keys()


def _labels_by_position(file: _File, scores: _Scores, hints: Hints) -> tuple[Columns, str]:
    known = list(file.matrices)
    if hints.label_column is not None:
        found = [name for name in known if name_key(name) == name_key(hints.label_column)]
    else:
        found = [name for name in known if name.lower() == "labels" or names.TRUTH.fullmatch(name_key(name))] or known
    if len(found) != 1:
        raise ValueError(
            f"{file.path} needs an array 'labels' [N, L]. "
            f"Name another with {option('label_column')}, or a file of them with {option('labels')}."
        )
    labels = file.matrices[found[0]]
    if labels.shape[1] != len(scores.names):
        raise ValueError(f"{file.path}: {found[0]!r} has shape {labels.shape}, but the scores {scores.values.shape}.")
    order = list(range(labels.shape[1]))
    if file.names and not hints.classes and scores.names != tuple(map(str, order)):
        order = _positions(file.path, scores.names, file.names)
    return {f"column {i} of {found[0]!r}": labels[:, i] for i in order}, f"array {found[0]!r}"


def _as_sides(cells: Columns, file: _File, hints: Hints, drop_missing: bool) -> tuple[np.ndarray, dict[str, int]]:
    """[N, L] of 0, 1 and -1 for none, and how many were left out for each reason."""
    distinct = {place: np.unique(column, return_inverse=True) for place, column in cells.items()}
    texts = {place: as_text(values).tolist() for place, (values, _) in distinct.items()}
    words = {text: name_key(tidy_label(text)) for each in texts.values() for text in each}
    dropped = {name_key(tidy_label(label)) for label in hints.drop_labels}
    # -1 marks doubt, as in CheXpert, unless it is the only other value in the whole file.
    sides = _SIDES | ({"-1": 0} if set(words.values()) == {"-1", "1"} else {})
    left_out: dict[str, int] = defaultdict(int)
    labels = []
    for place, (_, position) in distinct.items():
        codes = []
        for i, (text, count) in enumerate(zip(texts[place], np.bincount(position).tolist(), strict=True)):
            is_blank = bool(is_missing(np.array([text], TEXT))[0])
            if words[text] in dropped or (is_blank and drop_missing):
                left_out["labels that are missing" if is_blank else f"labels of {tidy_label(text)!r}"] += count
                codes.append(-1)
            elif words[text] in sides:
                codes.append(sides[words[text]])
            else:
                raise _no_label(f"{file.row_called(int((position == i).argmax()))}, {place}", text, is_blank)
        labels.append(np.array(codes, np.int8)[position])
    return np.stack(labels, axis=1), dict(left_out)


def _no_label(place: str, text: str, is_blank: bool) -> ValueError:
    if is_blank:
        return ValueError(
            f"{place} has no label. If that means absent, write 0. If it means unknown, pass "
            f"{setting(drop_missing=True)}, which keeps the row's other findings."
        )
    is_fraction = numbers(np.array([text], TEXT))[0] % 1 > 0
    advice = "" if is_fraction else f" If it means unknown, pass {setting(drop_label=tidy_label(text))}."
    return ValueError(f"{place} holds {text[:40]!r}, but a finding's label is 0 or 1, or no or yes.{advice}")


def _joined(
    labels: np.ndarray, theirs: _File, ours: _File, rows: int, hints: Hints, drop_missing: bool
) -> tuple[np.ndarray, Columns, str]:
    """The labels and the other columns of their file, in the order of the scores' rows, and how they were joined."""
    numbering = Labels(np.arange(len(labels)).astype(TEXT), theirs.row_called, str(theirs.path))
    found, others = LabelFile(theirs.path, numbering, theirs.columns).joined(ours.path, ours.columns, rows, hints)
    absent = found.cells == ""
    if absent.any() and not drop_missing:
        raise ValueError(
            f"{found.locate(int(absent.argmax()))} is missing. Add it, or pass {setting(drop_missing=True)}."
        )
    positions = np.where(absent, "0", found.cells).astype(int)
    return np.where(absent[:, None], -1, labels[positions]), others, found.origin


def _as_logits(file: _File, scores: _Scores, hints: Hints) -> tuple[np.ndarray, str, bool]:
    """[L, N, 2]. Findings are read as the members of one binary score are: all logits, or all probabilities."""
    known = scores.values[~np.isnan(scores.values)]
    if not known.size:
        raise ValueError(f"{file.path} holds no score.")
    headers = scores.headers or [f"{scores.array}_{i}" for i in range(len(scores.names))]
    is_percent = all(map(names.PERCENT.search, headers))
    has_signs = any((np.strings.find(file.columns[name][:50], "%") >= 0).any() for name in scores.headers)
    says_probs = has_signs or all(re.search(r"(^|_)prob", name_key(name)) for name in headers)
    source = Source(
        file.path,
        np.where(np.isnan(scores.values), known[0], scores.values).T[..., None],
        ("absent", "present"),
        tuple(headers),
        None,
        {},
        lambda finding, row, _: f"{file.row_called(row)}, column {headers[finding]!r}",
        origin="",
        declared="percent" if is_percent and not has_signs else "probs" if says_probs else None,
    )
    source, kind = settle_kind(with_logarithm_undone(source, headers, hints), hints)
    return to_logits(source.values, kind), kind, source.declared == "percent"


def _order_of_model(path: Path, found: Sequence[str], hints: Hints) -> list[int]:
    return list(range(len(found))) if hints.model is None else _positions(path, hints.model.names, found)


def _positions(path: Path, wanted: Sequence[str], found: Sequence[str]) -> list[int]:
    positions = {name: find_name(name, found) for name in wanted}
    lacking = [name for name, position in positions.items() if position is None]
    if lacking:
        raise ValueError(f"{path} lacks the findings {listed(lacking)}. It has: {listed(found)}.")
    return [position for position in positions.values() if position is not None]
