"""What matching needs of a network and its images, whichever the framework, and what it returns.

The moments of a layer's input are [..., 2, channels]: a mean and a mean square.
"""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from calib_jax._core import rows
from calib_jax._core.calling import as_arrays
from calib_jax._core.compiling import compiled
from calib_jax._core.solvers.simplex import nearest_mixture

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


# A mean of squared standard scores exceeds 3.84 at most 5% of the time, however they are correlated (Székely and
# Bakirov, 2003).
LIMIT = 4.0
_NEGLIGIBLE = 1e-6  # a variance, in the units of the running one
_MOST_RESCALING = 1e3  # of a variance, for channels that are all but dead at one of the two sites


def matched(running: Running, home: np.ndarray, site: np.ndarray) -> Running:
    """The statistics under which the site's input is normalised as the home's was. Equal moments change nothing."""
    ratio = np.clip(_variance(site) / _variance(home), 1 / _MOST_RESCALING, _MOST_RESCALING)
    mean = running.mean + running.deviation * (site[0] - np.sqrt(ratio) * home[0])
    return Running(mean.astype(np.float32), (running.variance * ratio).astype(np.float32))


def _variance(moments: np.ndarray) -> np.ndarray:
    return np.maximum(moments[1] - moments[0] ** 2, 0) + _NEGLIGIBLE


def nearest_shares(by_class: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """The shares [C] at which the classes' means [C, D] mix most nearly to `mean` [D], by least squares."""
    shares = np.asarray(compiled(nearest_mixture, by_class.astype(np.float32), mean.astype(np.float32)), float)
    return shares / shares.sum()


def departure(
    by_class: np.ndarray, counts: np.ndarray, scatter: np.ndarray, mean: np.ndarray, variance: np.ndarray, images: int
) -> float:
    """How far a site's `mean` [D] lies from every mixture of the classes: its mean squared standard score.

    `scatter` is the variance between a class's images at home, and `variance` that between the site's. The larger
    counts, because a site may consist of a class that varies more than most.
    """
    deviation = np.sqrt(np.maximum(scatter, variance) + _NEGLIGIBLE**2)
    centre = counts @ by_class / counts.sum()
    by_class, mean = (by_class - centre) / deviation, (mean - centre) / deviation
    shares = nearest_shares(by_class, mean)
    sampling = 1 / images + np.sum(shares**2 / np.maximum(counts, 1))  # of the site, and of the validation set
    return float(np.mean((mean - shares @ by_class) ** 2) / sampling)


class Matched:
    """A network whose statistics suit a new site, to call as `predict(batch)`. Printing it says what was done.

    It gives logits [B, C], or [K, B, C] for an ensemble. For PyTorch it is a `torch.nn.Module`. After a shift, the
    logits are the mean of three networks': the original, one with its early layers matched, and one with all matched.
    That limits the harm of wrong class shares. `model` and `variables` hold the last alone, for a single forward pass.

    Attributes:
        shifted: whether the test found a shift. If not, this is the network as it was.
        statistic: the test's, which is about 1 or less without a shift. The test fires above 4.
        shares: [C], the class shares that were stated or estimated, or None if the network was left as it was. An
            estimate serves the match, and is too rough to be read as a prevalence.
        model: the fully matched copy of an NNX or PyTorch model, or the Linen module.
        variables: a Linen module's fully matched variables, in the form in which they were given, or None.
    """

    shifted: bool
    statistic: float
    shares: np.ndarray | None
    model: Any
    variables: Any
    _num_images: int
    _match_digest: str  # by which a pipeline knows that its decision was fitted elsewhere

    if TYPE_CHECKING:

        def __call__(self, batch: Any) -> Any: ...

    def __str__(self) -> str:
        found = f"in {self._num_images:,} images (statistic {self.statistic:.1f})"
        if self.shifted and self.shares is None:
            return (
                f"The test found a shift {found}, but the class shares could not be estimated safely, so the network "
                "is unchanged. State them with shares=."
            )
        if self.shares is None:
            return f"The test found no shift {found}, so the network is unchanged."
        return (
            f"The test found a shift {found}, so the network's features were matched to them. "
            f"The largest class share was taken to be {self.shares.max():.0%}."
        )


class Batches(rows.Batches):
    """With `again`, what a generator gives is kept for the later passes."""

    def __init__(self, images: Any, batch_size: int, *, as_tensors: bool, again: bool) -> None:
        super().__init__(images, batch_size)
        self.inputs = list(images) if again and isinstance(images, Iterator) else self.inputs
        self.as_tensors = as_tensors

    def __iter__(self) -> Iterator[rows.Batch]:
        for inputs, labels in super().__iter__():
            inputs = np.stack(inputs) if isinstance(inputs, list) else inputs
            yield rows.Batch(inputs if self.as_tensors else as_arrays(inputs), labels)
