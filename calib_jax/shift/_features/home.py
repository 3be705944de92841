"""Measuring a network's features on the validation set."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from calib_jax._core.checks import all_within
from calib_jax._core.frozen import register, static
from calib_jax._core.numerics import HUGE
from calib_jax._core.types import ArrayLike
from calib_jax.shift._features.networks import Network, Running

_FEWEST_LAYERS = 3
_SAME_WEIGHTS = 5e-3  # a cast to half precision changes an array's norm by less


@register("feature_moments")
class Home:
    """One member's features on the validation set, at each of its BatchNorm layers."""

    by_class: tuple[ArrayLike, ...]  # for each layer, the moments [C, 2, channels] of its input
    scatter: tuple[ArrayLike, ...]  # and their variance [2, channels] between the images of a class
    norms: ArrayLike  # of the network's arrays, by which it is recognised
    layers: tuple[str, ...] = static()
    num_early: int = static()  # the first layers, which serve for the test and for estimating shares

    def is_of(self, network: Network) -> bool:
        norms = np.sort(network.norms())
        is_alike = set(self.layers) <= set(network.running()) and norms.shape == np.shape(self.norms)
        return is_alike and np.allclose(norms, self.norms, rtol=_SAME_WEIGHTS, atol=1e-3)

    def _is_sound(self) -> bool:
        shapes = [np.shape(x)[1:] for x in self.by_class] == [np.shape(x) for x in self.scatter]
        sized = 0 < self.num_early <= len(self.layers) == len(self.by_class)
        return shapes and sized and all(all_within(x, -HUGE, HUGE) for x in (*self.by_class, *self.scatter))


class HomeTotals:
    """Sums over the batches of the validation set, from which a `Home` is made."""

    def __init__(self, network: Network, example: Any, classes: int) -> None:
        running = network.running()
        # No one set of statistics could suit a layer that is called twice.
        calls = collections.Counter(network.calls(example)) if running else collections.Counter()
        layers = [layer for layer, count in calls.items() if count == 1 and layer in running]
        if not layers:
            raise ValueError(
                "This network has no BatchNorm layer with running statistics of its own, so its features cannot be "
                "matched. Adapt its predictions instead, with shift.fit_reference or a pipeline's adapt."
            )
        self.network, self.layers = network, {layer: running[layer] for layer in layers}
        self.num_early = min(max(len(layers) // 4, _FEWEST_LAYERS), len(layers))
        self.sums = {layer: np.zeros((classes, 2, len(running[layer].mean))) for layer in layers}
        self.squares = {layer: np.zeros((2, len(running[layer].mean))) for layer in layers}

    def add(self, batch: Any, labels: np.ndarray, first_row: int) -> None:
        for layer, moments in finite_moments(self.network, batch, self.layers, first_row).items():
            np.add.at(self.sums[layer], labels, moments)
            self.squares[layer] += np.sum(moments**2, axis=0)

    def home(self, counts: np.ndarray) -> Home:
        by_class, scatter = [], []
        for layer in self.layers:
            means = class_means(self.sums[layer], counts)
            within = np.maximum(self.squares[layer] - np.tensordot(counts, means**2, 1), 0)
            by_class.append(means.astype(np.float32))
            scatter.append((within / max(counts.sum() - np.count_nonzero(counts), 1)).astype(np.float32))
        norms = np.sort(self.network.norms()).astype(np.float32)
        return Home(tuple(by_class), tuple(scatter), norms, tuple(self.layers), self.num_early)


def class_means(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """A class without images gets the mean of all."""
    counts = counts.reshape(-1, *[1] * (sums.ndim - 1))
    return np.where(counts > 0, sums / np.maximum(counts, 1), sums.sum(axis=0) / counts.sum())


def finite_moments(
    network: Network, batch: Any, layers: Mapping[str, Running], first_row: int
) -> dict[str, np.ndarray]:
    moments = {layer: x.astype(float) for layer, x in network.moments(batch, layers).items()}
    for layer in layers:
        is_finite = np.isfinite(moments[layer]).all(axis=(1, 2))
        if not is_finite.all():
            raise ValueError(
                f"Image {first_row + is_finite.argmin()} gives NaN or infinity at the layer {layer!r}. Check that "
                "image and its scale, or leave it out."
            )
    return moments
