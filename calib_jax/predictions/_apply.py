"""Writing calibrated predictions."""

import contextlib
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from calib_jax._core.atomic import Kind, PathLike, atomic_write, check_output, npz_starting_with
from calib_jax._core.checks import warn
from calib_jax._core.formats import write_table
from calib_jax._core.npz import packed_text
from calib_jax._core.tables import TEXT, name_key
from calib_jax._core.words import setting
from calib_jax.predictions._gate import carried_weight_column, codes_for_drift, strata_for, warn_of_grouping
from calib_jax.predictions._job.site import Drift, drift_in_words, drift_of, warn_of_drift
from calib_jax.predictions._model import Model
from calib_jax.predictions._types import Predictions, check_read_for, remedy_for_drift, weights_in, with_floor_of

_NPZ_NAMES = ("probs", "class_names", "file", "allow_pickle")  # the last two are arguments of np.savez
# Our header ends with the columns that we add. A user's own table may have some of them, such as "prediction".
_SURELY_OURS = (
    rb"[^\n]*?\b(p_[^,\t\n]*|input_prediction[^\n]*?)[,\t]prediction[,\t]confidence\r\n|"
    rb'[^\n]*?\bprediction([,\t]confidence[,\t](decision|set)\b|[,\t]"?decision_)(?![^\n]*[,\t]label)[^\n]*\r\n|'
    + npz_starting_with("class_names")
    + rb".*?prediction(_utf8)?\.npy"
)
CALIBRATED = Kind("a table of calibrated predictions", _SURELY_OURS + rb"|[^\n]*prediction")  # as far as it may be one


class Applied(NamedTuple):
    """What a model makes of a table's scored rows."""

    classes: tuple[str, ...]
    probs: np.ndarray  # [N, C]
    added: dict[str, np.ndarray]
    drift: Drift


class Written(dict[str, np.ndarray]):
    """Columns by name. `.drifted` says that no promise holds for the rows, and `.stopped` that none was decided."""

    drifted = stopped = False


def write_calibrated(
    path: PathLike,
    predictions: Predictions,
    model: Model,
    *,
    refer_missing: bool = False,
    despite_drift: bool = False,
) -> Written:
    """Write each row's other columns, `p_CLASS` for every class, `prediction` and `confidence`.

    A triage adds `decision`: "rule out", "refer" or "rule in". A certificate adds "accept" or "refer" there, or beside
    a triage as `referral`. Conformal sets add `set` and `set_size`. Text that a spreadsheet would run as a formula gets
    a leading apostrophe.

    If the predictions have drifted from those that the model was made for, every case is referred and every set holds
    every class. A change of prevalence alone does not stop a triage or sets by class, whose promises survive it.

    Args:
        path: its ending sets the format: .tsv, .npz (with `probs` and `class_names`), and otherwise CSV. Only an
            earlier output is replaced.
        predictions: from `read(..., model=model)` or `from_arrays`. They need no labels.
        model: from `fit` or `update`.
        refer_missing: keep the rows that `read` dropped for lack of a score, without probabilities and as referred.
            Otherwise they are left out, with a warning if the model makes decisions.
        despite_drift: decide after drift too, without any guarantee.

    Returns:
        A dict of the columns [N] that follow the probabilities: `prediction`, `confidence` and those of the decisions.
        Its attribute `.drifted` says whether such drift was seen, and `.stopped` whether it stopped the decisions.
    """
    check_output(path, predictions.paths, CALIBRATED)
    check_suffix(path)
    classes, probs, added, drift = applied(predictions, model, despite_drift=despite_drift)
    columns = predictions.columns
    warn_of_grouping(model, predictions)
    if drift.stops and model.decisions:
        warn(f"{drift_in_words(model, drift.signs)} {after_drift(despite_drift)}")
    else:
        warn_of_drift(model, drift.signs, remedy_for_drift(predictions))
    if predictions.unscored_rows is not None and refer_missing:
        unknown = {"prediction": "", "confidence": np.nan}
        unknown |= {name: x for decision in model._promising for name, x in decision._undecided(classes).items()}
        columns, probs, added = _with_unscored(predictions, probs, added, unknown)
    elif predictions.unscored_rows is not None and model.decisions:
        warn(
            "Cases without a score get no decision, and are missing from the output: "
            f"{len(predictions.unscored_rows):,}. To keep them as referred, pass {setting(refer_missing=True)}."
        )
    write_columns(path, columns, classes, None if predictions.top_only else probs, added)
    written = Written(added)
    written.drifted, written.stopped = drift.stops, drift.stops and not despite_drift
    return written


def after_drift(despite_drift: bool) -> str:
    if despite_drift:
        return "The cases are decided all the same, and no promise holds for them."
    return (
        "No promise holds for these cases, so every one is referred. For a guarantee, fit again on labelled cases like "
        f"them. To decide without one, pass {setting(despite_drift=True)}."
    )


def applied(predictions: Predictions, model: Model, *, despite_drift: bool = False) -> Applied:
    """It writes nothing, and does not warn of drift."""
    check_read_for(model, predictions)
    predictions = with_floor_of(model, predictions)
    calibrated, log_probs = model._outputs(predictions.logits)
    classes = predictions.class_names if predictions.top_only else model.class_names or predictions.class_names
    drift, strata = _drift(model, predictions, calibrated, log_probs), strata_for(model, predictions)
    probs = np.exp(log_probs, dtype=float)
    probs /= probs.sum(axis=1, keepdims=True)  # float32 rounds a log-probability near 0, but not the others
    added = {"prediction": np.array(classes, TEXT)[probs.argmax(axis=1)], "confidence": probs.max(axis=1)}
    referred = np.full(len(probs), drift.stops and not despite_drift)
    decided: dict[str, np.ndarray] = {}
    for decision in model._promising:
        for name, cells in decision._columns_referring(log_probs, classes, referred, strata).items():
            # A second "decision" is called "referral", and other repeats get a number.
            choices = [name, *["referral"] * (name == "decision"), f"{name}_{len(decided) + 1}"]
            decided[next(choice for choice in choices if choice not in decided)] = cells
    return Applied(classes, probs, added | decided, drift)


def _drift(model: Model, predictions: Predictions, calibrated: np.ndarray, log_probs: np.ndarray) -> Drift:
    """A table with the model's column of weights may hold all cases or a weighted sample. Either may be sound."""
    codes, column = codes_for_drift(model, predictions), carried_weight_column(model, predictions)
    drift = drift_of(model, calibrated, log_probs, codes, looks=predictions._looks)
    if drift.signs and column is not None:
        with contextlib.suppress(ValueError):  # blanks show that it is no sample
            weighted = drift_of(
                model, calibrated, log_probs, codes, weights_in(predictions, column), predictions._looks
            )
            return min(drift, weighted, key=lambda each: (each.stops, len(each.signs)))
    return drift


def check_suffix(path: PathLike) -> None:
    suffix = Path(path).suffix.lower()
    if suffix in (".npy", ".xlsx", ".xls", ".json", ".parquet", ".gz"):
        raise ValueError(f"Cannot write {suffix} files. End the output's name with .csv, .tsv or .npz.")


def write_columns(
    path: PathLike,
    columns: dict[str, np.ndarray],
    classes: tuple[str, ...],
    probs: np.ndarray | None,
    added: dict[str, np.ndarray],
) -> None:
    """The input's `columns`, renamed where they clash, then any probabilities [N, C], and then the `added` columns."""
    suffix = Path(path).suffix.lower()
    by_class = {} if probs is None else {f"p_{name}": column for name, column in zip(classes, probs.T, strict=True)}
    reserved = _NPZ_NAMES if suffix == ".npz" else by_class
    taken = {name_key(name) for name in (*reserved, *added)}
    carried = {}
    for name, cells in columns.items():
        while name_key(name) in taken or name in carried:
            name = f"input_{name}"
        carried[name] = cells
    check_output(path, kind=_ending_with([*(list(by_class)[-1:] or carried), *added]))
    with atomic_write(path) as file:
        if suffix == ".npz":
            arrays = {"class_names": np.array(classes)}  # first, and then `added`: an output is known by them
            for name, cells in (added | carried).items():
                arrays |= packed_text(name, cells.tolist()) if cells.dtype == TEXT else {name: cells}
            np.savez(file, allow_pickle=False, **arrays, **({} if probs is None else {"probs": probs}))
        else:
            write_table(file, carried | by_class | added, "\t" if suffix == ".tsv" else ",")


def _ending_with(columns: list[str]) -> Kind:
    """Any table that is surely ours, or whose header ends as the one that is to be written does."""
    ending = r"""["']*[,\t]["']*""".join(re.escape(name.replace('"', '""')) for name in columns)
    return CALIBRATED._replace(start=_SURELY_OURS + rb"|[^\n]*?" + ending.encode() + rb'"?\r\n')


def _with_unscored(
    predictions: Predictions, probs: np.ndarray, added: dict[str, np.ndarray], unknown: dict[str, Any]
) -> tuple[dict[str, np.ndarray], np.ndarray, dict[str, np.ndarray]]:
    """With the rows that lack a score back in their places. `unknown` has their cells that are not "refer"."""
    assert predictions.unscored_rows is not None
    places = predictions.unscored_rows - np.arange(len(predictions.unscored_rows))

    def merged(cells: np.ndarray, others: Any) -> np.ndarray:
        return np.insert(cells.astype(object), places, others).astype(TEXT if cells.dtype.kind in "TU" else cells.dtype)

    return (
        {name: merged(cells, predictions.unscored[name].astype(object)) for name, cells in predictions.columns.items()},
        np.insert(probs, places, np.nan, axis=0),
        {
            name: merged(cells, unknown[name]) if name in unknown else merged(cells.astype(TEXT), "refer")
            for name, cells in added.items()
        },
    )
