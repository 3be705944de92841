"""Writing calibrated predictions."""

import io
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from calib_jax._core.padding import padded_count
from calib_jax._core.types import Array
from calib_jax._io.atomic import PathLike, atomic_write, check_output
from calib_jax._io.npz import packed_text
from calib_jax._io.tables import TEXT, name_key
from calib_jax.predictions._decisions import decision_columns
from calib_jax.predictions._model import Model
from calib_jax.predictions._site import warn_of_drift
from calib_jax.predictions._types import Predictions

_ROWS_AT_ONCE = 2000
_SCORES_AT_ONCE = 2**15  # few enough to stay in the CPU cache
_NPZ_NAMES = ("probs", "class_names", "file", "allow_pickle")  # the last two are arguments of np.savez
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_WORTH_A_LOOK = re.compile(r'["\r\n\t,]|\0[\s=+\-@]')  # in cells that each follow a \0
_PLAIN_NUMBER = re.compile(r"\s*[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?\s*")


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
            _write_table(file, carried | by_class | added, "\t" if suffix == ".tsv" else ",")
    return added


def _in_blocks(function: Callable[[np.ndarray], Array], logits: np.ndarray) -> np.ndarray:
    """A calibrator's intermediates are several times its input."""
    rows = logits.shape[-2]
    at_once = padded_count(max(_SCORES_AT_ONCE * rows // logits.size, 1), 0)
    blocks = np.array_split(logits, -(-rows // at_once), axis=-2)
    return np.concatenate([function(block) for block in blocks])


def _as_cells(texts: list[str], delimiter: str) -> list[str]:
    """Texts that a spreadsheet will neither run as formulas nor split."""
    needs_quotes = re.compile(f'["\r\n{delimiter}]').search

    def cell(text: str) -> str:
        if _FORMULA.match(text) and not _PLAIN_NUMBER.fullmatch(text):
            text = f"'{text}"
        return '"' + text.replace('"', '""') + '"' if needs_quotes(text) else text

    if not _WORTH_A_LOOK.search("\0".join(["", *texts])):
        return texts
    cells = {text: cell(text) for text in set(texts)}
    return [cells[text] for text in texts]


def _write_table(file: BinaryIO, columns: dict[str, np.ndarray], delimiter: str) -> None:
    texts = itertools.chain(columns, *(cells for cells in columns.values() if cells.dtype == TEXT))
    # Excel needs a byte-order mark to read anything beyond ASCII.
    encoding = "utf-8" if all(map(str.isascii, texts)) else "utf-8-sig"
    stream = io.TextIOWrapper(file, encoding, newline="")
    stream.write(delimiter.join(_as_cells(list(columns), delimiter)) + "\r\n")
    # One format for a whole row is twice as fast as the csv module on formatted numbers.
    row = delimiter.join("%.8g" if cells.dtype.kind == "f" else "%s" for cells in columns.values()) + "\r\n"
    for start in range(0, len(columns["prediction"]), _ROWS_AT_ONCE):
        chunk = (cells[start : start + _ROWS_AT_ONCE] for cells in columns.values())
        parts = [part.tolist() if part.dtype.kind in "fi" else _as_cells(part.tolist(), delimiter) for part in chunk]
        stream.write("".join(map(row.__mod__, zip(*parts, strict=True))))
    stream.detach()
