"""What matching needs of a network, whichever framework it is written in."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

_LEAST_VARIANCE = 1e-5  # as BatchNorm adds


class Running(NamedTuple):
    """A BatchNorm layer's stored statistics, each [channels]."""

    mean: Any
    variance: Any

    @property
    def deviation(self) -> Any:
        return (self.variance + _LEAST_VARIANCE) ** 0.5


class Network(Protocol):
    """A private copy of one network, in evaluation mode. Its BatchNorm layers have names."""

    def copy(self) -> "Network": ...

    def running(self) -> dict[str, Running]: ...

    def set_running(self, layer: str, running: Running) -> None: ...

    def norms(self) -> list[float]:
        """Of each array of floats, in any order."""

    def calls(self, batch: Any) -> list[str]:
        """The layers, in the order in which they run."""

    def moments(self, batch: Any, layers: Mapping[str, Running]) -> dict[str, np.ndarray]:
        """`moments_of` each layer's input, as [B, 2, channels]. The network runs no further than it must."""

    def logits(self, batch: Any) -> Any: ...


def moments_of(inputs: Any, rows: int, running: Running) -> tuple[Any, Any]:
    """Each image's mean and mean square by channel, of a JAX array or a tensor whose channels come last.

    They are in the units of the running statistics, where a variance loses no digits to a large mean.
    """
    standard = (inputs.reshape(rows, -1, inputs.shape[-1]) - running.mean[None, None]) / running.deviation[None, None]
    return standard.mean(1), (standard * standard).mean(1)
