"""The graph that a user's own calibrator, pool or decision brings along."""

import os
from typing import Any

import jax
import numpy as np
import onnx

from calib_jax._core.frozen import is_builtin, parts
from calib_jax._shipping.onnx.graph import OPSET, Graph
from calib_jax.base import Calibrator

_TOLERANCE = 1e-4


def own_graph(part: Any, gives: str) -> onnx.GraphProto:
    name = getattr(part, "__name__", type(part).__name__)
    if isinstance(part, str | os.PathLike):
        raise TypeError(f"fitted must be a fit, not the path {part!r}. Open a stored one with calib_jax.load.")
    if is_builtin(type(part)):
        raise TypeError(f"A {name} cannot be exported. Give a calibrator, a pool, a decision, a model or a pipeline.")
    wanted = f"an onnx.GraphProto of opset {OPSET}, with one input for the logits and one output for the {gives}"
    if not hasattr(part, "to_onnx"):
        where = f"Make {name} a class with" if hasattr(part, "__name__") else f"Add to {name}"
        raise TypeError(f"{name} has no ONNX builder. {where} a method to_onnx(self) that returns {wanted}.")
    graph = part.to_onnx()
    if not isinstance(graph, onnx.GraphProto) or (len(graph.input), len(graph.output)) != (1, 1):
        raise TypeError(f"{name}.to_onnx must return {wanted}.")
    return graph


def check_own_calibrators(fitted: Any, classes: int | None) -> None:
    """Each one's graph against its `apply`, on random logits, wherever their shape is known."""
    for part in parts(fitted):
        if is_builtin(type(part)) or not isinstance(part, Calibrator) or part._takes_members or np.ndim(part.status):
            continue
        takes_any = not any(map(np.ndim, jax.tree.leaves(part)))
        count = getattr(part, "num_classes", None) or classes or 3 * takes_any
        if count:
            _check(part, np.random.default_rng(0).normal(0, 3, (64, count)).astype(np.float32))


def _check(calibrator: Calibrator, logits: np.ndarray) -> None:
    from onnx.reference import ReferenceEvaluator  # which is slow to import

    graph = Graph()
    log_probs = graph.inline(own_graph(calibrator, "log-probabilities"), graph.input("x", np.float32, logits.shape))
    graph.output("y", log_probs.exp(), logits.shape)
    (probs,) = ReferenceEvaluator(graph.model()).run(None, {"x": logits})  # type: ignore[misc]
    gap = np.abs(probs - np.exp(calibrator(logits))).max()
    if not gap <= _TOLERANCE:
        raise ValueError(
            f"{type(calibrator).__name__}.to_onnx gives other probabilities than its apply, by up to {gap:.2g}. "
            "Its output must be the same log-probabilities."
        )
