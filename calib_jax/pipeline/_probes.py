"""Two trials of a model: whether a row depends on its batch, and whether it is the network that it was."""

import contextlib
import json
import warnings
import zlib
from typing import Any

import jax
import numpy as np

from calib_jax._core.calling import has_four_axes, is_torch, scaled
from calib_jax._core.checks import is_concrete
from calib_jax._core.rows import count_rows, map_parts, take
from calib_jax._core.tensors import is_tensor, tensor_like
from calib_jax.pipeline._inputs import Inputs

_TOLERANCE = 0.02  # of the gaps between logits: more than other hardware's rounding, and less than any retraining
_HALF_PRECISION = 2**-5  # of the logits themselves, where they have 16 bits: a few steps of bfloat16
_MOST_KEPT = 256  # logits of each made-up row
_ROWS = 4
_TEXTS = ("It was good.", "No, that is not what we wanted at all.", "Who came here in 2020?", "The pain is worse now")


def check_rows_alone(inputs: Inputs) -> None:
    """Refuse a model whose answer changes with the rest of its batch. The shape stays, so nothing more compiles."""
    batch = inputs.first_batch()
    count = count_rows(batch)
    rows = np.resize([count // 2, 0], count)
    together = inputs.logits_of(batch)
    if np.isfinite(together.max(axis=-1)).all() and not _agree(together[:, rows], inputs.logits_of(take(batch, rows))):
        raise ValueError(
            "The model's logits for a case change with the other cases in its batch, or from call to call, so no "
            "calibration would carry over. Pass the module itself, which then runs in evaluation mode, or switch off "
            "dropout and batch statistics inside predict, as with model.eval() or train=False. Normalise with fixed "
            "numbers, and mask any padding."
        )


def fingerprint(inputs: Inputs) -> str:
    """The model's answers to a few made-up rows, as text. It holds no case, and is empty if the model takes none."""
    layout: dict[str, Any] = {}
    logits = _answers(inputs, layout)
    return "" if logits is None else json.dumps({"layout": layout, "logits": _kept(logits).tolist()})


def is_another_network(inputs: Inputs, known: str) -> bool:
    """Whether the model answers otherwise than the one whose `fingerprint` is `known`. False if that cannot be told."""
    if not known:
        return False
    stored = json.loads(known)
    logits = _answers(inputs, stored["layout"])
    if logits is None:
        return False
    now, then = _kept(logits), np.array(stored["logits"], np.float32)
    rows = min(now.shape[1], then.shape[1])
    return now.shape[::2] != then.shape[::2] or not _agree(then[:, :rows], now[:, :rows])


def _kept(logits: np.ndarray) -> np.ndarray:
    return logits[:, :_ROWS, : max(_MOST_KEPT // len(logits), 2)].astype(np.float32)


def _answers(inputs: Inputs, layout: dict[str, Any]) -> np.ndarray | None:
    """Logits for made-up rows. An empty `layout` is filled with the kind and shape of each part; any other is kept."""
    batch, is_new = inputs.first_batch(), not layout
    count = count_rows(batch) if is_concrete(batch) else _ROWS

    def made_up(name: str, part: Any) -> Any:
        kind, shape = _described(part)
        known, shape = layout.setdefault(name, (kind, shape)) if is_new else layout[name]
        if known != kind:
            raise TypeError("The inputs are of another kind.")
        return _made_up(name, part, kind, shape)

    at_once = contextlib.nullcontext() if is_concrete(batch) else jax.ensure_compile_time_eval()
    # A model may well refuse made-up rows, as one does that takes the names of files.
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), at_once:
        if inputs.images is not None or (has_four_axes(batch) and not is_torch(inputs.predict)):
            batch = scaled(batch)
        return inputs.logits_of(take(map_parts(made_up, batch), np.arange(count) % _ROWS))
    return None


def _described(part: Any) -> tuple[str, tuple[int, ...]]:
    if hasattr(part, "columns"):
        return "frame", ()
    if isinstance(part, list) or hasattr(part, "iloc") or str(part.dtype).startswith(("object", "<U")):
        item = np.asarray(next(iter(part)))
        return "text" if item.dtype.kind == "U" else "floats" if item.dtype.kind == "f" else "integers", item.shape
    return "floats" if "float" in str(part.dtype) else "integers", tuple(part.shape[1:])


def _made_up(name: str, part: Any, kind: str, shape: tuple[int, ...]) -> Any:
    """Rows in the container of `part`. Integers are 0 or 1, which suit any token, category or mask."""
    if kind == "frame":
        frame = part.iloc[[0] * _ROWS].reset_index(drop=True)
        for column, dtype in frame.dtypes.items():
            frame[column] = 1 * (_random(str(column), ()) < 0.5) if dtype.kind in "biuf" else _TEXTS
        return frame.astype(part.dtypes)  # in which a category that it does not know is missing
    values = _random(name, shape)
    values = np.resize(_TEXTS, values.shape) if kind == "text" else values if kind == "floats" else 1 * (values < 0.5)
    if isinstance(part, list):
        return list(values) if isinstance(part[0], np.ndarray) else values.tolist()
    if is_tensor(part):
        return tensor_like(part, values)
    if hasattr(part, "iloc") or hasattr(part, "tocsr"):
        return type(part)(values)
    return values if kind == "text" else values.astype(part.dtype)


def _random(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """NumPy promises that this generator's numbers never change, and stored fingerprints rely on it."""
    return np.random.RandomState(zlib.crc32(name.encode())).random_sample((_ROWS, *shape))


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether logits [K, B, C] give the same probabilities, up to rounding."""
    both = np.array([first, second], np.float32)
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(both.max(axis=-1, keepdims=True) - both, nan=-1, posinf=1e4).clip(max=1e4)
    usual = gaps[0].clip(0, 20).sum() / max(np.count_nonzero(gaps[0]), 1)
    slack = _TOLERANCE * (usual + abs(gaps[0])) + 1e-5
    if not (both.view(np.uint32) & 0x1FFF).any(axis=(1, 2, 3)).all():
        slack = slack + _HALF_PRECISION * np.abs(np.nan_to_num(both.max(axis=-1), posinf=0, neginf=0)).max()
    return bool((abs(gaps[0] - gaps[1]) <= slack).all())
