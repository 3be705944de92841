"""Reading one or several files of predictions."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from calib_jax._io.atomic import PathLike
from calib_jax._io.tables import listed
from calib_jax.predictions._arrays import is_numpy_file, read_arrays, read_labels
from calib_jax.predictions._cells import label_indices
from calib_jax.predictions._kinds import KINDS, finest_gaps, settle_kind, to_logits, with_zeros_raised
from calib_jax.predictions._members import class_order, row_order
from calib_jax.predictions._model import Model
from calib_jax.predictions._tables import read_delimited
from calib_jax.predictions._types import Hints, Predictions, Source


def read(
    *paths: PathLike,
    model: Model | None = None,
    scores: str | None = None,
    classes: Sequence[str] | None = None,
    ignore: Sequence[str] = (),
    label_column: str = "label",
    id_column: str | None = None,
    labels: PathLike | None = None,
    with_labels: bool = True,
) -> Predictions:
    """Read CSV, TSV, NPZ or NPY files of scores. Several files are members of an ensemble.

    Args:
        paths: the files, of up to 2 GiB each.
        model: read as this model's validation file was read, and refuse a file that contradicts it.
        scores: "logits" or "probs". The default is settled from the whole file.
        classes: the score columns, or class names for an array; (negative, positive) for a single score.
        ignore: columns that are not scores. They are carried through like the other columns.
        label_column: the column of labels, which are class names or positions from 0.
        id_column: matches the rows of several files. The default is a column named like an id.
        labels: a file of labels in the rows' order, for scores that come without them.
        with_labels: False leaves the labels unread, so that they may be blank.

    Raises:
        ValueError: naming the row and the column of anything that is wrong or ambiguous.
    """
    if not paths:
        raise TypeError("read needs at least one file.")
    if scores not in (None, *KINDS):
        raise ValueError(f"scores must be 'logits', 'probs' or None, got {scores!r}.")
    hints = Hints(
        label_column, None if classes is None else tuple(classes), (*ignore, *filter(None, [id_column])), scores, model
    )
    files = [Path(path) for path in paths]
    cells = None if labels is None else read_labels(Path(labels), label_column)
    sources = [
        read_arrays(path, hints, with_labels)
        if is_numpy_file(path)
        else read_delimited(path, hints, with_labels, cells)
        for path in files
    ]
    first, kinds = sources[0], [settle_kind(source, hints) for source in sources]
    if odd := [path for path, kind in zip(files, kinds, strict=True) if kind != kinds[0]]:
        raise ValueError(f"{first.path} holds {kinds[0]} but {odd[0]} does not. Members must hold one kind of score.")
    class_names = first.class_names if model is None else model.class_names
    logits, known = _joined(sources, kinds[0], class_names, id_column, "the model" if model else str(first.path))
    if model is not None and len(logits) != model.num_members:
        raise ValueError(f"The model was fitted on {model.num_members} members, but the input has {len(logits)}.")
    if cells is not None:
        if len(cells) != logits.shape[1]:
            raise ValueError(f"{labels} has {len(cells)} labels, but {first.path} has {logits.shape[1]} rows.")
        known = label_indices(cells, class_names, lambda row: f"{labels}, label {row + 1}")
    finest = finest_gaps(logits)
    if model is not None and model.finest_gaps:  # so that a zero means the same in every file that it can
        finest = tuple(map(min, finest, model.finest_gaps))
    if zeros := int(np.isneginf(logits).sum()):
        logits = with_zeros_raised(logits, finest)
    return Predictions(
        logits=logits[0] if len(logits) == 1 else logits,
        labels=known,
        class_names=class_names,
        scores=kinds[0],
        columns=first.columns,
        score_columns=first.score_columns,
        paths=(*files, *([] if labels is None else [Path(labels)])),
        notes=_notes(first, logits.shape, class_names, kinds[0], zeros),
        finest_gaps=finest,
    )


def _joined(
    sources: list[Source], kind: str, class_names: tuple[str, ...], id_column: str | None, owner: str
) -> tuple[np.ndarray, np.ndarray | None]:
    """All members' logits in one order of rows and classes, and the labels that they agree on."""
    members, known = [], None
    for source in sources:
        classes = class_order(source, class_names, owner)
        rows = np.arange(source.values.shape[1]) if source is sources[0] else row_order(source, sources[0], id_column)
        members.append(to_logits(source.values, kind)[:, rows][..., classes])
        if source.labels is not None:
            labels = np.argsort(classes)[source.labels[rows]]
            if known is not None and (differs := labels != known).any():
                raise ValueError(
                    f"{source.locate(0, int(rows[differs.argmax()]), None)} has another label than the same case in "
                    "an earlier file. Give the files an id column, or put their rows in one order."
                )
            known = labels
    return np.concatenate(members), known


def _notes(
    first: Source, shape: tuple[int, ...], class_names: tuple[str, ...], kind: str, zeros: int
) -> tuple[str, ...]:
    members = f" from {shape[0]} members" if shape[0] > 1 else ""
    notes = [
        f"Read {shape[1]:,} rows of {'probabilities' if kind == 'probs' else 'logits'}{members}; "
        f"{len(class_names)} classes: {listed(class_names)}."
    ]
    if first.values.shape[-1] == 1:
        notes.append(f"The single score stands for {first.class_names[1]!r}.")
    if first.columns:
        notes.append(f"Not scores: {listed(first.columns)}.")
    if zeros:
        notes.append(f"{zeros:,} zero probabilities were taken as rounded, and raised to a tiny number.")
    return tuple(notes)
