"""Writing calibrated predictions."""

from pathlib import Path
from typing import Any

import numpy as np

from calib_jax._core.atomic import PathLike, atomic_write, check_output
from calib_jax._core.checks import warn
from calib_jax._core.npz import packed_text
from calib_jax._core.tables import TEXT, name_key
from calib_jax._core.words import setting
from calib_jax.base import Decision
from calib_jax.predictions._evaluate.subgroups import strata_for
from calib_jax.predictions._job.site import signs_of_drift, warn_of_drift
from calib_jax.predictions._model import Model
from calib_jax.predictions._read.writing import write_table
from calib_jax.predictions._types import Predictions, check_read_for, remedy_for_drift
from calib_jax.predictions._zeros import with_floor_of

_NPZ_NAMES = ("probs", "class_names", "file", "allow_pickle")  # the last two are arguments of np.savez


def write_calibrated(
    path: PathLike, predictions: Predictions, model: Model, *, refer_missing: bool = False
) -> dict[str, np.ndarray]:
    """Write each row's other columns, `p_CLASS` for every class, `prediction` and `confidence`.

    A triage adds `decision`: "rule out", "refer" or "rule in". A certificate adds "accept" or "refer" there, or beside
    a triage as `referral`. Conformal sets add `set` and `set_size`.

    Text that a spreadsheet would run as a formula gets a leading apostrophe. There is a warning if the predictions have
    drifted from those that the model was made for.

    Args:
        path: its ending sets the format: .tsv, .npz (with `probs` and `class_names`), and otherwise CSV.
        predictions: from `read(..., model=model)` or `from_arrays`. They need no labels.
        model: from `fit` or `update`.
        refer_missing: keep the rows that `read` dropped for lack of a score, without probabilities and as referred.
            Otherwise they are left out, with a warning if the model makes decisions.

    Returns:
        The columns [N] that follow the probabilities, by name: `prediction`, `confidence` and those of the decisions.
    """
    check_output(path, predictions.paths)
    check_suffix(path)
    check_read_for(model, predictions)
    predictions = with_floor_of(model, predictions)
    calibrated, log_probs = model._outputs(predictions.logits)
    classes = predictions.class_names if predictions.top_only else model.class_names or predictions.class_names
    warn_of_drift(model, signs_of_drift(model, calibrated, log_probs), remedy_for_drift(predictions))
    probs = np.exp(log_probs, dtype=float)
    probs /= probs.sum(axis=1, keepdims=True)  # float32 rounds a log-probability near 0, but not the others
    added = {"prediction": np.array(classes, TEXT)[probs.argmax(axis=1)], "confidence": probs.max(axis=1)}
    added |= _decision_columns(model, log_probs, classes, strata_for(model, predictions))
    columns = predictions.columns
    if predictions.unscored_rows is not None and refer_missing:
        columns, probs, added = _with_unscored(predictions, probs, added, classes)
    elif predictions.unscored_rows is not None and model.decisions:
        warn(
            "Cases without a score get no decision, and are missing from the output: "
            f"{len(predictions.unscored_rows):,}. To keep them as referred, pass {setting(refer_missing=True)}."
        )
    write_columns(path, columns, classes, None if predictions.top_only else probs, added)
    return added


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
    with atomic_write(path) as file:
        if suffix == ".npz":
            arrays = {"class_names": np.array(classes)} | ({} if probs is None else {"probs": probs})
            for name, cells in (carried | added).items():
                arrays |= packed_text(name, cells.tolist()) if cells.dtype == TEXT else {name: cells}
            np.savez(file, allow_pickle=False, **arrays)
        else:
            write_table(file, carried | by_class | added, "\t" if suffix == ".tsv" else ",")


def _decision_columns(
    model: Model, log_probs: np.ndarray, classes: tuple[str, ...], strata: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Gather the decisions' columns. A second "decision" is called "referral", and other repeats get a number."""
    columns: dict[str, np.ndarray] = {}
    for decision in (each for each in model.decisions if isinstance(each, Decision)):
        for name, cells in decision.columns(log_probs, classes, **decision._with_strata(strata)).items():
            choices = [name, *["referral"] * (name == "decision"), f"{name}_{len(columns) + 1}"]
            columns[next(choice for choice in choices if choice not in columns)] = np.asarray(cells)
    return columns


def _with_unscored(
    predictions: Predictions, probs: np.ndarray, added: dict[str, np.ndarray], classes: tuple[str, ...]
) -> tuple[dict[str, np.ndarray], np.ndarray, dict[str, np.ndarray]]:
    """With the rows that lack a score back in their places. Nothing is known of them, so their set has every class."""
    assert predictions.unscored_rows is not None
    places = predictions.unscored_rows - np.arange(len(predictions.unscored_rows))
    unknown = {"prediction": "", "confidence": np.nan, "set": " | ".join(classes), "set_size": len(classes)}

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
