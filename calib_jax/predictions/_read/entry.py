"""Reading one or several files of predictions."""

import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from calib_jax._core.atomic import PathLike
from calib_jax._core.tables import find_name, listed
from calib_jax._core.words import option
from calib_jax.predictions._model import Model
from calib_jax.predictions._read.arrays import is_numpy_file, read_labels_arrays, read_scores_arrays
from calib_jax.predictions._read.cells import label_indices
from calib_jax.predictions._read.doubts import check_not_calibrated, check_reading, note_if_calibrated
from calib_jax.predictions._read.kinds import KINDS, are_scores, finest_gaps, settle_kind, to_logits, with_zeros_raised
from calib_jax.predictions._read.labels import LabelFile
from calib_jax.predictions._read.left_out import lacks_label, rows_left_out
from calib_jax.predictions._read.members import class_order, row_order, warn_of_repeated_cases, with_rows_as_members
from calib_jax.predictions._read.rest import any_of
from calib_jax.predictions._read.source import Hints, Source
from calib_jax.predictions._read.tables import read_labels_table, read_scores_table
from calib_jax.predictions._types import Predictions, classes_named
from calib_jax.predictions._zeros import with_floor_of


class _Unstated(str):
    """A default that can be told from the same word given on purpose."""


_LABEL = _Unstated("label")


def read(
    *paths: PathLike,
    model: Model | None = None,
    scores: str | None = None,
    classes: Sequence[str] | None = None,
    ignore: Sequence[str] = (),
    label_column: str = _LABEL,
    id_column: str | None = None,
    labels: PathLike | None = None,
    with_labels: bool = True,
    score_column: str | Sequence[str] = (),
    positive: str | Sequence[str] = (),
    labels_from: int | None = None,
    case: str | None = None,
    member_column: str | None = None,
    drop_missing: bool = False,
    sheet: str | None = None,
    uncalibrated: bool = False,
    drop_label: str | int | Sequence[str | int] = (),
    allow_unlabelled: bool = False,
) -> Predictions:
    """Read files of scores: CSV and its kin, Excel, Parquet, JSON lines, NPZ or NPY. Several are an ensemble's members.

    It infers only what a file proves, and checks that against the labels. `.notes` says what was read. Where a file
    is ambiguous, the error names the keyword that settles the doubt.

    Args:
        paths: the files, of up to 2 GiB each.
        model: read as this model's validation file was read, and refuse a file that contradicts it.
        scores: "logits", "probs", "percent", or "confidence" for the probability of a column of predicted classes.
            The default is settled from the whole file.
        classes: the score columns, or class names for an array; (negative, positive) for a single score.
        ignore: columns that are not scores. They are carried through like the other columns.
        label_column: the column or array of labels, which are class names or positions. If you give none, a name
            such as "y_true" serves too.
        id_column: matches the rows of several files. The default is a column named like an id.
        labels: a file of labels, or a one-hot table. It is joined by id, or without ids in the rows' order.
        with_labels: False leaves the labels unread, so that they may be blank.
        score_column: the column or array of scores. Several binary scores are members.
        positive: the class that must not be missed, or several. A single score is taken to stand for it.
        labels_from: 0 or 1, the number of the first class.
        case: with `member_column`, the columns that name each row's case and member, if a row is one member's.
        member_column: see `case`.
        drop_missing: leave out the rows that lack a label or a score, and count them in the notes.
        sheet: of a workbook with several.
        uncalibrated: read a file for `model` although it looks like the output of `write_calibrated`.
        drop_label: a label, or several, that marks a case of unknown class, such as -1 or "pending". Those rows are
            left out, and counted in the notes and in `.left_out`.
        allow_unlabelled: keep the rows whose label is blank or in `drop_label`, with -1 in `.labels`.

    Returns:
        `Predictions`, with logits [N, C] whatever kind of score the files held, or [K, N, C] for K members. Its labels
        [N] are positions in `.class_names`, or None if the file has none.

    Raises:
        ValueError: naming the row and the column of anything that is wrong or ambiguous.
    """
    if not paths:
        raise TypeError("read needs at least one file.")
    if scores not in (None, *KINDS):
        raise ValueError(f"scores must be one of {listed(KINDS)} or None, got {scores!r}.")
    if labels_from not in (None, 0, 1):
        raise ValueError(f"labels_from must be 0, 1 or None, got {labels_from!r}.")
    if (case is None) != (member_column is None):
        raise ValueError(
            f"{option('case')} and {option('member_column')} go together: "
            "one names each row's case, and one its member."
        )
    hints = Hints(
        label_column=None if label_column is _LABEL else label_column,
        score_columns=_as_names(score_column),
        classes=None if classes is None else tuple(classes),
        positive=_as_names(positive),
        ignore=(*ignore, *filter(None, [id_column, case, member_column, getattr(model, "coverage_by", None)])),
        id_column=id_column,
        scores=scores,
        sheet=sheet,
        labels_from=labels_from,
        drop_labels=_as_names(drop_label),
        model=model,
    )
    files, label_path = [Path(path) for path in paths], None if labels is None else Path(labels)
    sources = [_source(path, label_path, hints, with_labels, drop_missing) for path in files]
    for source in () if uncalibrated else sources:
        check_not_calibrated(source, hints)
    if model is None:
        sources[0] = note_if_calibrated(sources[0])
    if case is not None and member_column is not None:
        sources = [with_rows_as_members(source, case, member_column) for source in sources]
    sources[1:] = [source.take(row_order(source, sources[0], id_column or case)) for source in sources[1:]]
    predictions = _without_rows_left_out(sources, hints, drop_missing, allow_unlabelled)
    if model is not None:
        predictions = with_floor_of(model, predictions)
    if case is None:
        warn_of_repeated_cases(files[0], predictions.columns, hints.ignore)
    return dataclasses.replace(_with_positive(predictions, hints), paths=(*files, *filter(None, [label_path])))


def _with_positive(predictions: Predictions, hints: Hints) -> Predictions:
    """Record the positive classes, which default to the model's, and name them in the second note."""
    merged_name = any_of(hints.positive)  # a single score makes one class of several
    were_merged = len(hints.positive) > 1 and find_name(merged_name, predictions.class_names) is not None
    positive = classes_named(predictions, merged_name if were_merged else hints.positive)
    if not positive and hints.model:
        positive = hints.model.positive
    names = [predictions.class_names[c] for c in positive]
    note = f"Positive class: {listed(names)}." if names else f"Positive class: none was named ({option('positive')})."
    first, *others = predictions.notes
    return dataclasses.replace(predictions, positive=positive, notes=(first, note, *others))


def _as_names(names: str | int | Sequence[str | int]) -> tuple[str, ...]:
    return tuple(map(str, np.ravel(names)))


def _source(path: Path, label_path: Path | None, hints: Hints, with_labels: bool, drop_missing: bool) -> Source:
    def label_file(score_names: Collection[str]) -> LabelFile:
        assert label_path is not None
        if is_numpy_file(label_path):
            return read_labels_arrays(label_path, hints, score_names)
        return read_labels_table(label_path, hints, score_names)

    elsewhere = None if label_path is None else label_file
    with_labels = with_labels or bool(elsewhere)
    if is_numpy_file(path):
        return read_scores_arrays(path, hints, elsewhere, with_labels=with_labels)
    return read_scores_table(path, hints, elsewhere, with_labels=with_labels, allow_missing=drop_missing)


def _without_rows_left_out(
    sources: Sequence[Source], hints: Hints, drop_missing: bool, allow_unlabelled: bool
) -> Predictions:
    """The sources' rows are in one order. Those that are left out have no say in how the others are read."""
    out = rows_left_out(sources, drop_missing=drop_missing, allow_unlabelled=allow_unlabelled)
    kept = [source.take(out.kept) if out.counts else source for source in sources]
    settled = [settle_kind(source, hints) for source in kept]
    kept, kind = [source for source, _ in settled], settled[0][1]
    odd = [source.path for source, its_kind in settled if its_kind != kind]
    if odd:
        raise ValueError(f"{kept[0].path} holds {kind} but {odd[0]} does not. Members must hold one kind of score.")
    predictions = _joined([kept[0].noting(*out.notes), *kept[1:]], kind, hints, allow_unlabelled)
    if len(out.unlabelled):
        others = [source.take(out.unlabelled) for source in sources]
        predictions = dataclasses.replace(predictions, unlabelled_logits=_logits_alike(others, kept, predictions))
    if len(out.unscored):
        columns = sources[0].take(out.unscored).columns
        predictions = dataclasses.replace(predictions, unscored_rows=out.unscored, unscored=columns)
    return dataclasses.replace(predictions, left_out=out.counts, rows=out.kept if out.counts else None)


def _logits_alike(others: Sequence[Source], kept: Sequence[Source], predictions: Predictions) -> np.ndarray | None:
    """The logits of rows that were left out, read as the kept ones were. A row of totals, say, has none."""
    values = [x.values / (100 if like.declared == "percent" else 1) for x, like in zip(others, kept, strict=True)]
    usable = np.all([are_scores(x, predictions.scores) for x in values], axis=0)
    if not usable.any():
        return None
    members = [
        to_logits(x[:, usable], predictions.scores)[..., class_order(source, predictions.class_names, "")]
        for x, source in zip(values, others, strict=True)
    ]
    logits = np.concatenate(members)
    if not others[0].padded:
        logits = with_zeros_raised(logits, predictions.finest_gaps)
    return logits[0] if len(logits) == 1 else logits


def _joined(sources: Sequence[Source], kind: str, hints: Hints, allow_unlabelled: bool) -> Predictions:
    """Put all members' logits in one order of classes, with the labels that they agree on."""
    first, model = sources[0], hints.model
    top_only = first.layout == "confidence" and len(first.class_names) > 2
    if (model and model.top_only != top_only) or (top_only and len(sources) > 1):
        raise ValueError(
            f"{first.path}: predicted classes with their confidence cannot be pooled, nor share a model with scores "
            "for every class. Give one such file, and a model that was fitted on its like."
        )
    class_names = first.class_names if model is None or top_only else model.class_names
    members, lacking, known, notes = [], [], None, []
    for source in sources:
        classes = class_order(source, class_names, "the model" if model else str(first.path))
        logits = to_logits(source.values, kind)
        members.append(logits[..., classes])
        lacking.append(np.isneginf(source.values[..., classes]) if source.padded else np.zeros(logits.shape, bool))
        if source.labels is not None:
            indices, origin = _checked_labels(source, logits[0], hints, allow_unlabelled)
            labels = np.where(indices < 0, -1, np.argsort(classes)[indices]).astype(np.int32)
            known = labels if known is None else _merged_labels(known, labels, source)
            notes = [f"Labels: {origin}: {_counted(known, class_names)}."]
    logits = np.concatenate(members)
    if model is not None and len(logits) != model.num_members:
        raise ValueError(f"The model was fitted on {model.num_members} members, but the input has {len(logits)}.")
    finest = finest_gaps(logits)
    notes = _about(first, logits.shape, class_names, kind) + notes
    absent = np.concatenate(lacking)
    short = int(absent.any(axis=(0, 2)).sum())
    if short:
        notes.append(f"{short:,} rows have fewer options than the others. Those that they lack are impossible.")
    zeros = int(np.isneginf(logits).sum() - absent.sum())
    if zeros:
        logits = np.where(absent, logits, with_zeros_raised(logits, finest))
        notes.append(f"{zeros:,} zero probabilities were taken as rounded, and raised to a tiny number.")
    return Predictions(
        logits=logits[0] if len(logits) == 1 else logits,
        labels=known,
        class_names=class_names,
        scores=kind,
        columns=first.columns,
        score_columns=first.score_columns,
        paths=(),
        notes=tuple(notes),
        finest_gaps=finest,
        layout=first.layout,
        percent=first.declared == "percent",
    )


def _merged_labels(earlier: np.ndarray, labels: np.ndarray, source: Source) -> np.ndarray:
    """Each file may fill in labels that the other lacks, which are -1. Where both have one, they must agree."""
    differs = (labels != earlier) & (labels >= 0) & (earlier >= 0)
    if differs.any():
        raise ValueError(
            f"{source.locate(0, int(differs.argmax()), None)} has another label than the same case in "
            "an earlier file. Give the files an id column, or put their rows in one order."
        )
    return np.maximum(earlier, labels)


def _checked_labels(source: Source, logits: np.ndarray, hints: Hints, allow_unlabelled: bool) -> tuple[np.ndarray, str]:
    """Return each row's position among the source's classes, or -1 without a label, and the labels' origin in words."""
    assert source.labels is not None
    indices, origin = np.full(len(logits), -1), source.labels.origin
    rows = np.flatnonzero(~lacks_label(source)) if allow_unlabelled else np.arange(len(logits))
    if not len(rows):
        return indices, origin
    if len(rows) < len(logits):
        source, logits = source.take(rows), logits[rows]
    assert source.labels is not None
    reading = label_indices(source.labels, source.class_names, hints.labels_from)
    unscored = np.isneginf(source.values[0, np.arange(len(rows)), reading.indices]) if source.padded else np.False_
    if unscored.any():
        raise ValueError(
            f"{source.labels.locate(int(unscored.argmax()))} names an option that has no score. Correct it."
        )
    check_reading(source, logits, reading, hints)
    indices[rows] = reading.indices
    if reading.by_position:
        origin += f", numbered from {reading.first_number} in the classes' order"
    return indices, origin


def _counted(labels: np.ndarray, class_names: tuple[str, ...]) -> str:
    unlabelled, *counts = np.bincount(labels + 1, minlength=len(class_names) + 1)
    shown = [f"{name!r} {count:,}" for name, count in zip(class_names[:12], counts, strict=False)]
    return ", ".join(shown + ["..."] * (len(counts) > 12) + [f"no label {unlabelled:,}"] * bool(unlabelled))


def _about(first: Source, shape: tuple[int, ...], class_names: tuple[str, ...], kind: str) -> list[str]:
    members = f" from {shape[0]} members" if shape[0] > 1 else ""
    held = "percentages" if first.declared == "percent" else "probabilities" if kind == "probs" else "logits"
    single = f" The single score stands for {first.class_names[1]!r}." if first.values.shape[-1] == 1 else ""
    return [
        f"Read {shape[1]:,} rows of {held}{members}; {len(class_names)} classes: {listed(class_names)}.",
        f"Scores: {first.origin}.{single}",
        *([f"Not scores: {listed(first.columns)}."] if first.columns else []),
        *first.notes,
    ]
