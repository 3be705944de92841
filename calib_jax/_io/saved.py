"""Saving fitted objects as one .npz file: a JSON header that describes the structure, and its arrays."""

import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._fitted import KINDS
from calib_jax._io.atomic import PathLike, atomic_write
from calib_jax._io.npz import array_bytes, read_npz

FORMAT_VERSION = 1
_MAX_BYTES = 8 * 1024**3


def save(path: PathLike, fitted: Any) -> None:
    """Write anything that calib_jax fits to exactly `path`, as an .npz file without pickles.

    An existing file is replaced only once the new one is complete.

    Example:
        >>> cj.save("calibrator.npz", cj.calibrators.fit_temperature([[4.0, 0.0]] * 4, [0, 0, 0, 1]))
        >>> print(f"{cj.load('calibrator.npz').temperature:.3f}")
        3.641
    """
    if type(fitted) not in KINDS.values():
        raise TypeError(f"fitted must be the result of a calib_jax fit, got {type(fitted).__name__}.")
    arrays: dict[str, np.ndarray] = {}
    structure = json.dumps(_describe(fitted, arrays))
    with atomic_write(path) as file:
        np.savez_compressed(file, allow_pickle=False, format_version=FORMAT_VERSION, structure=structure, **arrays)


def load(path: PathLike) -> Any:
    """Read what `save` or `calib-jax fit` wrote, with this or any earlier release."""
    sizes = array_bytes(path)
    if not {"format_version", "structure"} <= set(sizes) or sum(sizes.values()) > _MAX_BYTES:
        raise ValueError(f"{path} is not a saved calib_jax model. Make one with calib_jax.save or calib-jax fit.")
    arrays = read_npz(path)
    try:
        if (version := int(arrays["format_version"])) <= FORMAT_VERSION:
            return _rebuild(json.loads(str(arrays["structure"])), arrays)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is damaged, or from a newer calib_jax ({error!r}). Upgrade, or fit it again."
        ) from error
    raise ValueError(
        f"{path} has format version {version}, newer than this release's {FORMAT_VERSION}. Upgrade calib_jax."
    )


def _describe(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        name = f"array_{len(arrays)}"
        arrays[name] = np.asarray(value)
        return {"array": name}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple):
        return [_describe(item, arrays) for item in value]
    if isinstance(value, dict):
        return {"dict": {name: _describe(item, arrays) for name, item in value.items()}}
    for kind, cls in KINDS.items():
        if type(value) is cls:
            return {"kind": kind, "fields": _describe(vars(value), arrays)["dict"]}
    raise TypeError(
        f"Cannot save {value!r}: a file holds no code, so only calib_jax's own pools and calibrators can be saved. "
        "Apply your own pool yourself, and save the inner calibrator."
    )


def _rebuild(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(node, list):
        return tuple(_rebuild(item, arrays) for item in node)
    if not isinstance(node, dict):
        return node
    if "array" in node:
        return jnp.asarray(arrays[node["array"]])
    if "dict" in node:
        return {name: _rebuild(item, arrays) for name, item in node["dict"].items()}
    return KINDS[node["kind"]](**_rebuild({"dict": node["fields"]}, arrays))
