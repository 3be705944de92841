"""Writing an ONNX graph as array arithmetic, and taking in the graph that a user's own class brings along.

Graphs compute in float64 and round to float32 where the library holds a result. Their error is then the library's own,
and does not depend on a runtime's approximations or on a row's place in its batch.
"""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper

from calib_jax._core.frozen import is_builtin, parts
from calib_jax.base import Calibrator

OPSET, IR_VERSION = 18, 8
Shape = Sequence[int | str]


class Graph:
    def __init__(self) -> None:
        self.proto = onnx.GraphProto(name="calib_jax")
        self._constants: dict[tuple, Tensor] = {}

    def input(self, name: str, dtype: Any, shape: Shape) -> "Tensor":
        if name not in [each.name for each in self.proto.input]:
            self.proto.input.append(_declared(name, dtype, shape))
        return Tensor(self, name, np.dtype(dtype))

    def output(self, name: str, value: "Tensor", shape: Shape) -> None:
        self.proto.node.append(helper.make_node("Identity", [value.name], [name], name=self.new_name("output")))
        self.proto.output.append(_declared(name, value.dtype, shape))

    def constant(self, value: Any, dtype: Any = None) -> "Tensor":
        array = np.asarray(value, dtype)
        if dtype is None and array.dtype != bool:
            array = array.astype(np.float64 if array.dtype.kind == "f" else np.int64)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = Tensor(self, self.new_name("constant"), array.dtype)
            self.proto.initializer.append(numpy_helper.from_array(array, self._constants[key].name))
        return self._constants[key]

    def node(self, kind: str, *inputs: Any, dtype: Any, outputs: int = 1, **attributes: Any) -> "Tensor":
        """The operator's first output. Inputs that are no tensors become constants."""
        names = [(x if isinstance(x, Tensor) else self.constant(x)).name for x in inputs]
        name = self.new_name(kind)
        results = [name, *(f"{name}_{number}" for number in range(1, outputs))]
        self.proto.node.append(helper.make_node(kind, names, results, name=name, **attributes))
        return Tensor(self, name, np.dtype(dtype))

    def inline(self, other: onnx.GraphProto, value: "Tensor") -> "Tensor":
        """What a graph of one input and one output makes of `value`."""
        other = onnx.compose.add_prefix_graph(other, f"{self.new_name('own')}/")
        takes, gives = (
            helper.tensor_dtype_to_np_dtype(x[0].type.tensor_type.elem_type) for x in (other.input, other.output)
        )
        self.proto.node.append(helper.make_node("Identity", [value.astype(takes).name], [other.input[0].name]))
        self.proto.node.extend(other.node)
        self.proto.initializer.extend(other.initializer)
        return Tensor(self, other.output[0].name, gives)

    def model(self, **fields: Any) -> onnx.ModelProto:
        used = {name for node in self.proto.node for name in node.input}
        for unused in [x for x in self.proto.initializer if x.name not in used and "/constant_" in x.name]:
            self.proto.initializer.remove(unused)  # or ONNX Runtime warns
        return helper.make_model(
            self.proto, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION, **fields
        )

    def new_name(self, kind: str) -> str:
        """One that a network's own graph will not have."""
        return f"calib_jax/{kind}_{len(self.proto.node) + len(self.proto.initializer)}"


def _declared(name: str, dtype: Any, shape: Shape) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def _operator(kind: str, *, swapped: bool = False, dtype: Any = None) -> Any:
    def apply(tensor: "Tensor", other: Any) -> "Tensor":
        operands = (tensor, tensor.alike(other))
        return tensor.graph.node(
            kind, *operands[:: -1 if swapped else 1], dtype=tensor.dtype if dtype is None else dtype
        )

    return apply


def _function(kind: str) -> Any:
    return lambda tensor: tensor.op(kind)


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """A value in a graph. Reductions keep their axis, which is the last unless another is given."""

    graph: Graph
    name: str
    dtype: np.dtype

    __array_ufunc__ = None  # so that a NumPy array on the left leaves the operator to us
    __add__ = __radd__ = _operator("Add")
    __mul__ = __rmul__ = _operator("Mul")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", swapped=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", swapped=True)
    __and__, __or__, __matmul__ = _operator("And"), _operator("Or"), _operator("MatMul")
    __lt__, __le__ = _operator("Less", dtype=bool), _operator("LessOrEqual", dtype=bool)
    __gt__, __ge__ = _operator("Greater", dtype=bool), _operator("GreaterOrEqual", dtype=bool)
    equals = _operator("Equal", dtype=bool)
    at_least, at_most = _operator("Max"), _operator("Min")
    __neg__, __invert__, __abs__ = _function("Neg"), _function("Not"), _function("Abs")
    exp, log = _function("Exp"), _function("Log")

    def op(self, kind: str, *others: Any, dtype: Any = None, **attributes: Any) -> "Tensor":
        return self.graph.node(kind, self, *others, dtype=self.dtype if dtype is None else dtype, **attributes)

    def alike(self, other: Any) -> "Tensor":
        return other if isinstance(other, Tensor) else self.graph.constant(other, self.dtype)

    def astype(self, dtype: Any) -> "Tensor":
        if self.dtype == dtype:
            return self
        return self.op("Cast", dtype=dtype, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def rounded(self) -> "Tensor":
        """To the nearest float32."""
        return self.astype(np.float32).astype(np.float64)

    def is_nan(self) -> "Tensor":
        return self.op("IsNaN", dtype=bool)

    def sum(self, axis: int = -1) -> "Tensor":
        return self.astype(np.float64)._reduced("ReduceSum", axis)

    def max(self, axis: int = -1) -> "Tensor":
        return self._reduced("ReduceMax", axis)

    def min(self, axis: int = -1) -> "Tensor":
        return self._reduced("ReduceMin", axis)

    def any(self, axis: int = -1) -> "Tensor":
        return self.sum(axis) > 0

    def _reduced(self, kind: str, axis: int) -> "Tensor":
        return self.op(kind, [axis])

    def size(self, axis: int) -> "Tensor":
        """Of shape [1]."""
        return self.op("Shape", dtype=np.int64).take([axis])

    def take(self, indices: Any, axis: int = 0) -> "Tensor":
        return self.op("Gather", indices, axis=axis)

    def squeeze(self, axis: int) -> "Tensor":
        return self.op("Squeeze", [axis])

    def unsqueeze(self, axis: int) -> "Tensor":
        return self.op("Unsqueeze", [axis])

    def sorted(self, axis: int) -> "Tensor":
        return self.op("TopK", self.size(axis), outputs=2, axis=axis, largest=0)


def where(condition: Tensor, a: Any, b: Any) -> Tensor:
    """Two plain numbers count as floats."""
    dtype = next((x.dtype for x in (a, b) if isinstance(x, Tensor)), np.dtype(np.float64))
    a, b = (x if isinstance(x, Tensor) else condition.graph.constant(x, dtype) for x in (a, b))
    if dtype.kind == "b":  # which ONNX Runtime's Where lacks
        return (condition & a) | (~condition & b)
    return condition.graph.node("Where", condition, a, b, dtype=dtype)


def side_by_side(*tensors: Tensor) -> Tensor:
    return tensors[0].op("Concat", *tensors[1:], axis=-1)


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
