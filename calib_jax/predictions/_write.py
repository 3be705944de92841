"""Writing calibrated predictions."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from calib_jax._core.padding import padded_count
from calib_jax._core.types import Array
from calib_jax._io.atomic import PathLike, atomic_write, check_output
from calib_jax._io.npz import packed_text
from calib_jax._io.tables import TEXT, name_key
from calib_jax._tables.writing import write_table
from calib_jax.predictions._decisions import decision_columns
from calib_jax.predictions._model import Model
from calib_jax.predictions._site import warn_of_drift
from calib_jax.predictions._types import Predictions

_SCORES_AT_ONCE = 2**15  # few enough to stay in the CPU cache
_NPZ_NAMES = ("probs", "class_names", "file", "allow_pickle")  # the last two are arguments of np.savez


def write_calibrated(path: PathLike, predictions: Predictions, model: Model) -> dict[str, np.ndarray]:
    """Write each row's other columns, `p_CLASS` for every class, `prediction` and `confidence`.

    A triage adds `decision`: "rule out", "refer" or "rule in". A certificate adds "accept" or "refer" there, or beside
    a triage as `referral`. Conformal sets add `set` and `set_size`. The format follows the name: .tsv,
    .npz (with `probs` and `class_names`), and otherwise CSV. Text that a spreadsheet would run as a
    formula gets a leading apostrophe. It warns if the predictions have drifted from those that the model was made for.
    Returns the added columns after the probabilities.
    """
    check_output(path, predictions.paths)
    suffix = Path(path).suffix.lower()
    if suffix in (".npy", ".xlsx", ".xls", ".json", ".parquet", ".gz"):
        raise ValueError(f"Cannot write {suffix} files. End the output's name with .csv, .tsv or .npz.")
    calibrated = _in_blocks(model._calibrated, predictions.logits)
    log_probs = calibrated if model.adaptation is None else _in_blocks(model.adaptation, calibrated)
    classes = predictions.class_names if model.top_only else model.class_names
    warn_of_drift(model, calibrated, log_probs)
    probs = np.exp(log_probs, dtype=float)
    probs /= probs.sum(axis=1, keepdims=True)  # float32 rounds a log-probability near 0, but not the others
    added = {"prediction": np.array(classes, TEXT)[probs.argmax(axis=1)], "confidence": probs.max(axis=1)}
    added |= decision_columns(model, log_probs)
    by_class = {} if model.top_only else {f"p_{name}": column for name, column in zip(classes, probs.T, strict=True)}
    reserved = _NPZ_NAMES if suffix == ".npz" else by_class
    taken = {name_key(name) for name in (*reserved, *added)}
    carried = {}
    for name, cells in predictions.columns.items():
        while name_key(name) in taken or name in carried:
            name = f"input_{name}"
        carried[name] = cells
    with atomic_write(path) as file:
        if suffix == ".npz":
            arrays = {"class_names": np.array(classes)} | ({} if model.top_only else {"probs": probs})
            for name, cells in (carried | added).items():
                arrays |= packed_text(name, cells.tolist()) if cells.dtype == TEXT else {name: cells}
            np.savez(file, allow_pickle=False, **arrays)
        else:
            write_table(file, carried | by_class | added, "\t" if suffix == ".tsv" else ",")
    return added


def _in_blocks(function: Callable[[np.ndarray], Array], logits: np.ndarray) -> np.ndarray:
    """A calibrator's intermediates are several times its input."""
    rows = logits.shape[-2]
    at_once = padded_count(max(_SCORES_AT_ONCE * rows // logits.size, 1), 0)
    blocks = np.array_split(logits, -(-rows // at_once), axis=-2)
    return np.concatenate([function(block) for block in blocks])
