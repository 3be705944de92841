"""Reading one or several files of predictions."""

import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from calib_jax._io.atomic import PathLike
from calib_jax._io.tables import listed
from calib_jax._tables.arrays import is_numpy_file, read_labels_arrays, read_scores_arrays
from calib_jax._tables.cells import is_missing, label_indices
from calib_jax._tables.doubts import check_not_calibrated, check_reading
from calib_jax._tables.kinds import KINDS, finest_gaps, settle_kind, to_logits, with_zeros_raised
from calib_jax._tables.labels import LabelFile
from calib_jax._tables.members import class_order, row_order, warn_of_repeated_cases, with_rows_as_members
from calib_jax._tables.source import Hints, Source
from calib_jax._tables.tables import read_labels_table, read_scores_table
from calib_jax.predictions._model import Model
from calib_jax.predictions._types import Predictions, classes_named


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
) -> Predictions:
    """Read files of scores: CSV and its kin, Excel, Parquet, JSON lines, NPZ or NPY. Several are an ensemble's members.

    It infers only what a file proves, and checks that against the labels. `.notes` says what was read. Errors name the
    command's flags, each of which is a keyword here.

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
        raise ValueError("--case and --member-column go together: one names each row's case, and one its member.")
    hints = Hints(
        label_column=None if label_column is _LABEL else label_column,
        score_columns=_as_names(score_column),
        classes=None if classes is None else tuple(classes),
        positive=_as_names(positive),
        ignore=(*ignore, *filter(None, [id_column, case, member_column])),
        id_column=id_column,
        scores=scores,
        sheet=sheet,
        labels_from=labels_from,
        model=model,
    )
    files, label_path = [Path(path) for path in paths], None if labels is None else Path(labels)
    sources = [_source(path, label_path, hints, with_labels, drop_missing) for path in files]
    for source in () if uncalibrated else sources:
        check_not_calibrated(source, hints)
    sources, kinds = zip(*(settle_kind(source, hints) for source in sources), strict=True)  # type: ignore[assignment]
    if odd := [path for path, kind in zip(files, kinds, strict=True) if kind != kinds[0]]:
        raise ValueError(f"{files[0]} holds {kinds[0]} but {odd[0]} does not. Members must hold one kind of score.")
    if case is not None and member_column is not None:
        sources = [with_rows_as_members(source, case, member_column) for source in sources]
    else:
        warn_of_repeated_cases(sources[0], hints.ignore)
    predictions = _joined(sources, kinds[0], hints, id_column or case)
    protected = classes_named(predictions, hints.positive) or (model.positive if model else ())
    names = [predictions.class_names[c] for c in protected]
    note = f"Positive class: {listed(names)}." if names else "Positive class: none was named (--positive)."
    notes = (predictions.notes[0], note, *predictions.notes[1:])
    return dataclasses.replace(
        predictions, paths=(*files, *filter(None, [label_path])), positive=protected, notes=notes
    )


def _as_names(names: str | Sequence[str]) -> tuple[str, ...]:
    return tuple(map(str, np.ravel(names)))


def _source(path: Path, label_path: Path | None, hints: Hints, with_labels: bool, drop_missing: bool) -> Source:
    def label_file(score_names: Collection[str]) -> LabelFile:
        assert label_path is not None
        if is_numpy_file(label_path):
            return read_labels_arrays(label_path, hints)
        return read_labels_table(label_path, hints, score_names)

    elsewhere = None if label_path is None else label_file
    if is_numpy_file(path):
        source = read_scores_arrays(path, hints, elsewhere, with_labels=with_labels or bool(elsewhere))
    else:
        source = read_scores_table(
            path, hints, elsewhere, with_labels=with_labels or bool(elsewhere), allow_missing=drop_missing
        )
    if not drop_missing:
        return source
    no_score = np.isnan(source.values).any(axis=(0, 2))
    no_label = is_missing(source.labels.cells, source.class_names) if source.labels else np.zeros_like(no_score)
    if (dropped := no_score | no_label).all():
        raise ValueError(f"{path} has no row with both a score and a label.")
    return source.take(np.flatnonzero(~dropped)).noting(
        f"Dropped {dropped.sum():,} of {len(dropped):,} rows: {no_label.sum():,} without a label and "
        f"{(no_score & ~no_label).sum():,} without a score."
    )


def _joined(sources: Sequence[Source], kind: str, hints: Hints, id_column: str | None) -> Predictions:
    """All members' logits in one order of rows and classes, and the labels that they agree on."""
    first, model, members, known, notes = sources[0], hints.model, [], None, []
    top_only = first.layout == "confidence" and len(first.class_names) > 2
    if top_only != (model.top_only if model else top_only) or (top_only and len(sources) > 1):
        raise ValueError(
            f"{first.path}: predicted classes with their confidence cannot be pooled, nor share a model with scores "
            "for every class. Give one such file, and a model that was fitted on its like."
        )
    class_names = first.class_names if model is None or top_only else model.class_names
    for source in sources:
        classes = class_order(source, class_names, "the model" if model else str(first.path))
        rows = np.arange(source.values.shape[1]) if source is first else row_order(source, first, id_column)
        logits = to_logits(source.values, kind)
        members.append(logits[:, rows][..., classes])
        if source.labels is not None:
            reading = label_indices(source.labels, source.class_names, hints.labels_from)
            check_reading(source, logits[0], reading, hints)
            labels = np.argsort(classes)[reading.indices[rows]]
            if known is not None and (differs := labels != known).any():
                raise ValueError(
                    f"{source.locate(0, int(rows[differs.argmax()]), None)} has another label than the same case in "
                    "an earlier file. Give the files an id column, or put their rows in one order."
                )
            counts = zip(class_names, np.bincount(labels, minlength=len(class_names)), strict=True)
            shown = ", ".join(f"{name!r} {count:,}" for name, count in list(counts)[:12]) + ", ..." * (
                len(classes) > 12
            )
            numbered = f", numbered from {reading.first_number} in the classes' order" if reading.by_position else ""
            known, notes = labels.astype(np.int32), [f"Labels: {source.labels.origin}{numbered}: {shown}."]
    logits = np.concatenate(members)
    if model is not None and len(logits) != model.num_members:
        raise ValueError(f"The model was fitted on {model.num_members} members, but the input has {len(logits)}.")
    finest = finest_gaps(logits)
    if model is not None and model.finest_gaps:  # so that a zero means the same in every file that it can
        finest = tuple(map(min, finest, model.finest_gaps))
    notes = _about(first, logits.shape, class_names, kind) + notes
    if zeros := int(np.isneginf(logits).sum()):
        logits = with_zeros_raised(logits, finest)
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
