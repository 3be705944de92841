"""Predictions from one or several files, or from arrays."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from calib_jax._core.atomic import PathLike
from calib_jax._core.checks import as_labels, as_logits, raise_for_values, raise_if_probabilities
from calib_jax._core.tables import TEXT, listed
from calib_jax._core.tensors import without_tensor
from calib_jax._core.types import ArrayLike
from calib_jax._core.words import numbered, option
from calib_jax.predictions._model import Model
from calib_jax.predictions._read.cells import as_class_names, is_missing, label_indices, label_positions
from calib_jax.predictions._read.doubts import check_not_calibrated, check_reading, note_if_calibrated
from calib_jax.predictions._read.files import opened, source_of
from calib_jax.predictions._read.kinds import are_scores, finest_gaps, settle_kind, to_logits, with_zeros_raised
from calib_jax.predictions._read.rows import class_order, lined_up, merged_labels
from calib_jax.predictions._read.source import Hints, Source
from calib_jax.predictions._types import Predictions, classes_named, with_floor_of


def read(
    *paths: PathLike,
    model: Model | None = None,
    scores: str | None = None,
    classes: Sequence[str] | None = None,
    ignore: str | Sequence[str] = (),
    label_column: str | None = None,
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
        paths: the files. The manual's page on files gives the limits of size.
        model: read as this model's validation file was read, and refuse a file that contradicts it.
        scores: "logits", "probs", "percent", or "confidence" for the probability of a column of predicted classes.
            The default is settled from the whole file.
        classes: the score columns, or class names for an array; (negative, positive) for a single score.
        ignore: columns that are not scores. They are carried through like the other columns.
        label_column: the column or array of labels, which are class names or positions. The default is "label",
            or a name such as "y_true".
        id_column: matches the rows of several files. The default is a column named like an id.
        labels: a file of labels, or a one-hot table. It is joined by id, or without ids in the rows' order.
        with_labels: False leaves the labels unread, so that they may be blank.
        score_column: the column or array of scores. Several binary scores are members.
        positive: the class that must not be missed, or several. A single score is taken to stand for it.
        labels_from: 0 or 1, the number of the first class.
        case: with `member_column`, the columns that name each row's case and member, if a row is one member's.
            Usual names, such as "id" and "model", are found without them.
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
    hints = Hints.of(
        model=model,
        scores=scores,
        classes=classes,
        ignore=ignore,
        label_column=label_column,
        id_column=id_column,
        labels=labels,
        with_labels=with_labels,
        score_column=score_column,
        positive=positive,
        labels_from=labels_from,
        case=case,
        member_column=member_column,
        drop_missing=drop_missing,
        sheet=sheet,
        uncalibrated=uncalibrated,
        drop_label=drop_label,
        allow_unlabelled=allow_unlabelled,
    )
    if model is not None and model.coverage_by:
        hints = dataclasses.replace(hints, ignore=(*hints.ignore, model.coverage_by))
    files, label_file = tuple(map(Path, paths)), opened(hints.labels, hints, "labels") if hints.labels else None
    sources = [source_of(path, label_file, hints) for path in files]
    for source in () if uncalibrated else sources:
        check_not_calibrated(source, hints)
    if model is None:
        sources[0] = note_if_calibrated(sources[0])
    predictions = _without_rows_left_out(lined_up(sources, hints, model.num_members if model else None), hints)
    if model is not None:
        predictions = with_floor_of(model, predictions)
    return dataclasses.replace(_with_positive(predictions, hints), paths=(*files, *filter(None, [hints.labels])))


def from_arrays(
    logits: ArrayLike,
    labels: ArrayLike | None = None,
    *,
    classes: Sequence[Any] | None = None,
    columns: Mapping[str, ArrayLike] | None = None,
) -> Predictions:
    """Make predictions from arrays or tensors in memory, as `read` does from a file.

    Args:
        logits: [N, C], or [K, N, C] for the members of an ensemble. Convert probabilities with `from_probs`.
        labels: [N], as positions from 0 or as names from `classes`.
        classes: the classes' names, in the order of the logits. The default is their positions.
        columns: further values [N] by name, such as patients, sites or weights. A DataFrame will do.

    Returns:
        `Predictions` for `fit`, `evaluate`, `compare`, `monitor` and `update`, with logits [N, C] or [K, N, C].

    Examples:
        >>> predictions = cj.predictions.from_arrays([[2.0, 0.0]] * 10, ["cat"] * 9 + ["dog"], classes=["cat", "dog"])
        >>> cj.predictions.evaluate(predictions).summary["before"]["accuracy"]
        0.9
    """
    logits = as_logits(logits, "..., N, C")
    if logits.ndim > 3:
        raise ValueError(f"logits must have shape [N, C] or, for K members, [K, N, C], got {logits.shape}.")
    logits = np.array(logits[0] if logits.ndim == 3 and len(logits) == 1 else logits, np.float32)
    rows, count = logits.shape[-2:]
    names = as_class_names(classes, count) or numbered(count)
    labels = None if labels is None else np.asarray(as_labels(label_positions(labels, classes), rows))
    raise_for_values(logits, labels)
    raise_if_probabilities(logits)
    return Predictions(
        logits=logits,
        labels=None if labels is None else labels.astype(np.int32),
        class_names=names,
        scores="logits",
        columns={str(name): _as_text(name, x, rows) for name, x in ({} if columns is None else columns).items()},
        score_columns=(),
        paths=(),
        notes=(f"Given {rows:,} rows of logits; {count} classes: {listed(names)}.",),
        finest_gaps=finest_gaps(logits.reshape(-1, rows, count)),
    )


def _as_text(name: str, values: ArrayLike, rows: int) -> np.ndarray:
    """As a file would hold them, with what is missing left blank."""
    values = np.asarray(without_tensor(values))
    if values.shape != (rows,):
        raise ValueError(f"columns[{name!r}] must have shape [{rows}], one value a row, got {values.shape}.")
    cells = values.astype(str)
    is_missing = np.isin(cells, ["nan", "None", "<NA>", "NaT"]) & (values.dtype.kind in "fOM")
    return np.where(is_missing, "", cells).astype(TEXT)


def _with_positive(predictions: Predictions, hints: Hints) -> Predictions:
    """Record the positive classes, which default to the model's, and name them in the second note."""
    positive = classes_named(predictions, hints.positive)
    if not positive and hints.model:
        positive = hints.model.positive
    names = [predictions.class_names[c] for c in positive]
    note = f"Positive class: {listed(names)}." if names else f"Positive class: none was named ({option('positive')})."
    first, *others = predictions.notes
    return dataclasses.replace(predictions, positive=positive, notes=(first, note, *others))


class _LeftOut(NamedTuple):
    kept: np.ndarray  # these three are positions of rows
    unlabelled: np.ndarray  # that do have scores
    unscored: np.ndarray
    counts: dict[str, int]  # by reason, where there are any
    notes: list[str]


def _lacks_label(source: Source) -> np.ndarray:
    if source.labels is None:
        return np.zeros(source.values.shape[1], bool)
    return is_missing(source.labels.cells, source.class_names)


def _rows_left_out(sources: Sequence[Source], hints: Hints) -> _LeftOut:
    """The sources' rows are in one order, and what any of them lacks is left out of all."""
    rows = sources[0].values.shape[1]
    reasons: dict[str, np.ndarray] = {}
    no_score = np.zeros(rows, bool)
    if not hints.allow_unlabelled:
        for labels in filter(None, (source.labels for source in sources)):
            for value, marks in labels.dropped.items():
                reason = f"with the label {value!r}"
                reasons[reason] = marks | reasons.get(reason, False)
        if hints.drop_missing:
            reasons["without a label"] = np.any([_lacks_label(source) for source in sources], axis=0)
    if hints.drop_missing:
        no_score = np.any([np.isnan(source.values).any(axis=(0, 2)) for source in sources], axis=0)
        reasons["without a score"] = no_score

    dropped = np.zeros(rows, bool)
    for reason, marks in reasons.items():  # a row counts once, for its first reason
        reasons[reason], dropped = marks & ~dropped, dropped | marks
    counts = {reason: int(marks.sum()) for reason, marks in reasons.items()}
    parts = [f"{count:,} {reason}" for reason, count in counts.items()]
    why = " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
    if dropped.all():
        raise ValueError(f"{sources[0].path} has no row with both a score and a label: it has {why}.")
    return _LeftOut(
        kept=np.flatnonzero(~dropped),
        unlabelled=np.flatnonzero(dropped & ~no_score),
        unscored=np.flatnonzero(reasons.get("without a score", no_score)),
        counts={reason: count for reason, count in counts.items() if count},
        notes=[f"Dropped {dropped.sum():,} of {rows:,} rows: {why}."] if reasons else [],
    )


def _without_rows_left_out(sources: Sequence[Source], hints: Hints) -> Predictions:
    """The sources' rows are in one order. Those that are left out have no say in how the others are read."""
    out = _rows_left_out(sources, hints)
    kept = [source.take(out.kept) if out.counts else source for source in sources]
    settled = [settle_kind(source, hints) for source in kept]
    kept, kind = [source for source, _ in settled], settled[0][1]
    odd = [source.path for source, its_kind in settled if its_kind != kind]
    if odd:
        raise ValueError(f"{kept[0].path} holds {kind} but {odd[0]} does not. Members must hold one kind of score.")
    predictions = _joined([kept[0].noting(*out.notes), *kept[1:]], kind, hints)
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


def _joined(sources: Sequence[Source], kind: str, hints: Hints) -> Predictions:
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
            indices, origin = _checked_labels(source, logits[0], hints)
            labels = np.where(indices < 0, -1, np.argsort(classes)[indices]).astype(np.int32)
            known = merged_labels(known, labels, source)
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
        _decimal_commas=first.decimal_commas,
    )


def _checked_labels(source: Source, logits: np.ndarray, hints: Hints) -> tuple[np.ndarray, str]:
    """Return each row's position among the source's classes, or -1 without a label, and the labels' origin in words."""
    assert source.labels is not None
    indices, origin = np.full(len(logits), -1), source.labels.origin
    rows = np.flatnonzero(~_lacks_label(source)) if hints.allow_unlabelled else np.arange(len(logits))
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
