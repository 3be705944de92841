"""Writing an ONNX file."""

import importlib.util
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from calib_jax._core.atomic import Kind, PathLike, atomic_write, check_output
from calib_jax._core.checks import is_concrete
from calib_jax._core.status import status_of, unsound_part
from calib_jax._export.description import class_names_of, num_classes_of, own_class_names
from calib_jax.base import Decision, within_limits
from calib_jax.ensembles._pools import by_value

# A file starts with its version and its producer. A network's own graph is not ours to replace.
GRAPH = Kind("an ONNX graph from calib_jax", rb"\x08.\x12\x09calib_jax")


def export_onnx(
    path: PathLike, fitted: Any, *, class_names: Sequence[str] | None = None, dtype: Any = np.float32
) -> None:
    """Write a fit as an ONNX file, which runs without JAX or this library. It needs `calib_jax[onnx]`.

    The graph's input is "logits" [N, C], for any N. Members and a pipeline's views are leading axes, and a model takes
    the scores as its file had them. The first output is "probabilities", unless `fitted` is a bare decision. Each
    decision adds "triage", "accepted" or "set". A row with a bad score gets NaN, and is referred. The metadata holds
    the class names and the promise. docs/shipping.md has the details.

    Args:
        path: the file to write. It replaces only an earlier export, and only once the new one is complete.
        fitted: a calibrator, a pool such as `ensembles.mean_pool`, an adaptation, a decision, a model or a pipeline.
        class_names: for the metadata, if `fitted` has none of its own.
        dtype: of the input, float32 or float64. The second keeps the digits of a model's probabilities near 1.

    Raises:
        TypeError: for a class of your own without a method `to_onnx`. The message says what that must return.

    Examples:
        >>> import onnxruntime
        >>> cj.export_onnx("calibrator.onnx", cj.calibrators.fit_temperature([[4.0, 0.0]] * 4, [0, 0, 0, 1]))
        >>> session = onnxruntime.InferenceSession("calibrator.onnx")
        >>> print(session.run(["probabilities"], {"logits": np.float32([[4.0, 0.0]])})[0].round(2))
        [[0.75 0.25]]
    """
    write_onnx(path, fitted, class_names, dtype)


def write_onnx(path: PathLike, fitted: Any, class_names: Sequence[str] | None, dtype: Any) -> dict[str, Any]:
    """Returns the file's metadata."""
    if importlib.util.find_spec("onnx") is None:
        raise ModuleNotFoundError("Writing ONNX needs the onnx package: pip install 'calib_jax[onnx]'.", name="onnx")
    from calib_jax._export.onnx.assembly import Assembly

    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, got {np.dtype(dtype)}.")
    check_output(path, kind=GRAPH)
    fitted = _on_the_host(by_value(fitted) if callable(fitted) else fitted)
    names = _names(fitted, class_names)
    assembly = Assembly(names, num_classes_of(fitted) or len(names), dtype)
    model = assembly.build(fitted)
    with atomic_write(path) as file:
        file.write(model.SerializeToString())
    return assembly.metadata


def _on_the_host(fitted: Any) -> Any:
    if not is_concrete(fitted):
        raise TypeError("fitted must hold values, so export it outside jit.")
    fitted = within_limits(fitted)
    part = unsound_part(fitted)
    if part is not None:
        raise ValueError(f"This {part} holds impossible values, as after bad input under jit. Fit it again.")
    if (isinstance(fitted, Decision) and not fitted._is_one_at_hand()) or np.ndim(status_of(fitted)):
        raise ValueError("fitted is a batch of fits, as vmap makes. Pick one: jax.tree.map(lambda x: x[0], fitted).")
    return jax.device_get(fitted)


def _names(fitted: Any, given: Sequence[str] | None) -> tuple[str, ...]:
    if given is None:
        return class_names_of(fitted)
    names, own = tuple(map(str, given)), own_class_names(fitted)
    if own and names != own:
        raise ValueError(f"fitted has the class names {list(own)} already. Leave class_names out.")
    if isinstance(given, str) or len(set(names)) != len(names) or num_classes_of(fitted) not in (None, len(names)):
        raise ValueError(f"class_names must be a list with a different name for each class, got {given!r}.")
    return names
