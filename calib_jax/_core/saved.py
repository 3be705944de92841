"""Saving fitted objects as one .npz file, with a JSON header for the structure, and opening every earlier version."""

import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.atomic import SAVED, PathLike, atomic_write, check_output
from calib_jax._core.frozen import KINDS, class_of, fields_of, is_builtin
from calib_jax._core.npz import array_bytes, read_npz
from calib_jax._core.status import Status, status_if, status_of, unsound_part, worst
from calib_jax._core.words import either
from calib_jax.base import within_limits


def from_version_1(kind: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had the flags `at_bound` and `converged` in place of a status, which has the shape of a batch."""
    fields = dict(fields)
    if kind in ("temperature", "ensemble_temperature", "joint"):
        fields["status"] = status_if(fields.pop("at_bound"), Status.AT_BOUND)
    elif kind in ("affine", "sigmoid"):
        fields["status"] = status_if(~fields.pop("converged"), Status.NOT_CONVERGED)
    elif kind in ("isotonic", "histogram"):
        fields["status"] = jnp.zeros_like(fields["smoothing"], jnp.int32)
    elif kind == "chain":
        fields["status"] = worst(Status.CONVERGED.value, *map(status_of, fields["steps"]))
        fields["steps"] = _batched(fields["steps"], fields["status"].shape)
    elif kind == "pool_then_calibrate":
        fields["status"] = worst(status_of(fields["calibrator"]))
    elif kind == "calibrate_then_pool":
        fields["calibrators"] = _batched(fields["calibrators"], (fields["num_members"],))
        fields["status"] = worst(jnp.atleast_1d(status_of(fields["calibrators"])), axis=(0, -1))
    return fields


def _batched(fits: Any, shape: tuple[int, ...]) -> Any:
    """An identity had no array that could show the shape of its batch."""
    return jax.tree.map(lambda x: x if jnp.ndim(x) else jnp.broadcast_to(x, shape), fits)


def from_version_3(kind: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Up to version 3 a record held hashes that gave single rows away. What knows the whole set of rows is kept."""
    if kind != "fitted_on":
        return fields
    digest = fields["digest"] % 2**40 if fields["rows"] >= 10 else None
    return {name: x for name, x in fields.items() if name != "sketch"} | {"digest": digest}


_WITH_CLASS_MEANS = ("shift_reference", "feature_reference")  # which up to version 3 were those of single cases too
FORMAT_VERSION = 4
_MAX_BYTES = 8 * 1024**3


class _UnknownKindError(Exception):
    pass


def save(path: PathLike, fitted: Any) -> None:
    """Write anything that calib_jax fits, or a class of yours under `register`, to exactly `path`.

    The file is an .npz without pickles. An earlier one is replaced only once the new one is complete, and a file of
    another kind never is.

    Examples:
        >>> cj.save("calibrator.npz", cj.calibrators.fit_temperature([[4.0, 0.0]] * 4, [0, 0, 0, 1]))
        >>> print(f"{cj.load('calibrator.npz').temperature:.3f}")
        3.641
    """
    if type(fitted) not in KINDS.values():
        raise TypeError(
            f"fitted must be the result of a calib_jax fit, got {type(fitted).__name__}. "
            'To save a class of your own, put @calib_jax.register("mylab.name") above it.'
        )
    fitted = within_limits(fitted)
    arrays: dict[str, np.ndarray] = {}
    structure = json.dumps(_describe(fitted, arrays))
    part = unsound_part(fitted)
    if part is not None:
        raise ValueError(f"This {part} holds impossible values, as after bad input under jit. Fit it again.")
    check_output(path, kind=SAVED)
    with atomic_write(path) as file:
        np.savez_compressed(file, allow_pickle=False, format_version=FORMAT_VERSION, structure=structure, **arrays)


def load(path: PathLike) -> Any:
    """Read what `save` or `calib-jax fit` wrote, with this or any earlier release.

    It runs no code from the file and imports none, so import your own registered classes first.

    Returns:
        The object that was saved, such as a calibrator, a pipeline or a `predictions.Model`, with JAX arrays.
    """
    sizes = array_bytes(path)
    if not {"format_version", "structure"} <= set(sizes) or sum(sizes.values()) > _MAX_BYTES:
        maker = either(command="calib-jax fit", python="calib_jax.save")
        raise ValueError(f"{path} is not a saved calib_jax model, or is damaged. Make one with {maker}.")
    arrays = read_npz(path)
    try:
        version = int(arrays["format_version"])
        if version <= FORMAT_VERSION:
            fitted = _rebuild(json.loads(str(arrays["structure"])), arrays, version)
            if type(fitted) not in KINDS.values() or unsound_part(fitted):
                raise ValueError(f"its {unsound_part(fitted) or 'header'} holds impossible values")
            return fitted
    except _UnknownKindError as error:
        raise ValueError(f"{path} {error}") from None
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or from a newer calib_jax: {error}. Upgrade, or fit it again.") from error
    raise ValueError(
        f"{path} has format version {version}, newer than this release's {FORMAT_VERSION}. Upgrade calib_jax."
    )


def _describe(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(value, jax.Array | np.ndarray | np.generic) and value.dtype.kind in "biufc":
        name = f"array_{len(arrays)}"
        arrays[name] = np.asarray(value)
        return {"array": name}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value) in (tuple, list):
        items = [_describe(item, arrays) for item in value]
        return items if type(value) is tuple else {"list": items}
    if type(value) is dict and all(isinstance(name, str) for name in value):
        return {"dict": {name: _describe(item, arrays) for name, item in value.items()}}
    for kind, cls in KINDS.items():
        if type(value) is cls:
            origin = {} if is_builtin(cls) else {"module": cls.__module__}
            return {"kind": kind, "fields": _describe(fields_of(value), arrays)["dict"]} | origin
    raise TypeError(
        f"Cannot save {value!r}: a file holds no code, only NumPy's numbers, text, tuples, lists, dicts by name, and "
        "classes under @calib_jax.register. Make your own pool or calibrator such a class."
    )


def _rebuild(node: Any, arrays: dict[str, np.ndarray], version: int) -> Any:
    if isinstance(node, list):
        return tuple(_rebuild(item, arrays, version) for item in node)
    if not isinstance(node, dict):
        return node
    if "array" in node:
        return jax.device_put(arrays[node["array"]])
    if "list" in node:
        return list(_rebuild(node["list"], arrays, version))
    if "dict" in node:
        return {name: _rebuild(item, arrays, version) for name, item in node["dict"].items()}
    kind = node["kind"]
    cls = class_of(kind)
    if cls is None:
        raise _UnknownKindError(_how_to_register(kind, node.get("module")))
    fields = _rebuild({"dict": node["fields"]}, arrays, version)
    fields = from_version_1(kind, fields) if version == 1 else fields
    if version > 3:
        return cls(**fields)
    part = cls(**from_version_3(kind, fields))
    return part._without_cases() if kind in _WITH_CLASS_MEANS and not unsound_part(part) else part


def _how_to_register(kind: str, module: str | None) -> str:
    if module is None:
        advice = "Import the module that registers it, or upgrade calib_jax if it is one of ours"
    elif module == "__main__":
        advice = "It was defined in a script or a notebook: run or import that definition"
    else:
        advice = f"Run `import {module}`"
    return f"holds a {kind!r}, which is not registered. {advice}, then load it again."
