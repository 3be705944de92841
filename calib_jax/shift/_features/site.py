"""The steps of a match: measuring at home, the test, the estimate of the class shares, and the new statistics."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from calib_jax._core.checks import all_within, as_numbers, warn
from calib_jax._core.frozen import register, static
from calib_jax._core.numerics import HUGE
from calib_jax._core.rows import count_rows, logits_in
from calib_jax._core.types import ArrayLike
from calib_jax.shift._features.networks import Batches, Network, Running, departure, matched, nearest_shares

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


_MOST_ROUNDS = 12
_SETTLED = 0.02  # the shares have settled once a round moves no more of them than this
_UNSETTLED = 0.05


class Found(NamedTuple):
    statistic: float
    num_images: int


class Site:
    """A site's images, and the networks whose statistics are changed to suit them."""

    def __init__(
        self, homes: Sequence[Home], networks: Sequence[Network], batches: Batches, on_batch: Callable[[], Any]
    ) -> None:
        self.homes, self.networks, self.batches, self.on_batch = homes, networks, batches, on_batch
        self.unchanged = [network.copy() for network in networks]
        self.original = [network.running() for network in networks]

    def test(self, counts: np.ndarray) -> Found:
        """Compare the unchanged networks' early features with those at home, which had `counts` [C] images."""
        means, variances, by_class, scatter = [], [], [], []
        for member, home in enumerate(self.homes):
            count, mean, variance = self._measure(member, home.layers[: home.num_early])
            means.append(mean.ravel())
            variances.append(variance.ravel())
            by_class.append(np.concatenate(home.by_class[: home.num_early], axis=-1).reshape(len(counts), -1))
            scatter.append(np.concatenate(home.scatter[: home.num_early], axis=-1).ravel())
        at_home = np.hstack(by_class), counts, np.hstack(scatter)
        return Found(departure(*at_home, np.hstack(means), np.hstack(variances), count), count)

    def estimate_shares(self, counts: np.ndarray, mean_probs: np.ndarray) -> np.ndarray:
        """Alternate between matching the early layers, and reading the shares from the mean prediction.

        The second step is that of Lipton, Wang and Smola (2018). It needs a network that the shift no longer misleads.
        """
        shares, is_known = counts / counts.sum(), counts > 0
        for _ in range(_MOST_ROUNDS):
            self._match_layers(shares, early=True)
            before, shares = shares, np.zeros(len(counts))
            shares[is_known] = nearest_shares(mean_probs[is_known], self._mean_prediction())
            moved = np.abs(shares - before).sum() / 2
            if moved <= _SETTLED:
                break
        if moved > _UNSETTLED:
            warn("The estimate of the site's class shares did not settle, so the match may do harm. State the shares.")
        return shares

    def match(self, shares: np.ndarray) -> list[Sequence[Network]]:
        """Three versions of the networks: as they were, with their early layers matched, and with all matched."""
        self._match_layers(shares, early=True)
        partly = [network.copy() for network in self.networks]
        self._match_layers(shares, early=False)
        return [self.unchanged, partly, self.networks]

    def _match_layers(self, shares: np.ndarray, *, early: bool) -> None:
        """A layer's input depends on the statistics before it, so each layer takes a pass of its own."""
        for member, (home, network) in enumerate(zip(self.homes, self.networks, strict=True)):
            for position in range(home.num_early) if early else range(home.num_early, len(home.layers)):
                layer = home.layers[position]
                at_home = np.tensordot(shares, home.by_class[position], 1)
                _, at_site, _ = self._measure(member, [layer])
                network.set_running(layer, matched(self.original[member][layer], at_home, at_site))

    def _measure(self, member: int, layers: Sequence[str]) -> tuple[int, np.ndarray, np.ndarray]:
        """The number of images, and the mean and variance over them of the layers' moments, side by side."""
        running = {layer: self.original[member][layer] for layer in layers}
        count, sums, squares = 0, np.zeros(()), np.zeros(())
        for batch in self._inputs():
            found = finite_moments(self.networks[member], batch, running, count)
            moments = np.concatenate([found[layer] for layer in layers], axis=-1)
            count, sums, squares = count + len(moments), sums + moments.sum(axis=0), squares + (moments**2).sum(axis=0)
        return count, sums / count, np.maximum(squares - sums**2 / count, 0) / max(count - 1, 1)

    def _mean_prediction(self) -> np.ndarray:
        count, total = 0, np.zeros(())
        for batch in self._inputs():
            probs = pooled_probs(self.networks, batch, count)
            count, total = count + len(probs), total + probs.sum(axis=0)
        return total / count

    def _inputs(self) -> Iterator[Any]:
        for batch in self.batches:
            yield batch.inputs
            self.on_batch()


def pooled_probs(networks: Sequence[Network], batch: Any, first_row: int) -> np.ndarray:
    """The members' mean prediction [B, C]. A single logit a case is read as the log-odds of class 1."""
    rows, total = count_rows(batch), np.zeros(())
    for network in networks:
        logits = np.asarray(as_numbers("the model's output", logits_in(network.logits(batch))), float)
        if logits.shape in ((rows,), (rows, 1)):
            logits = np.column_stack([np.zeros(rows), logits])
        if logits.ndim != 2 or len(logits) != rows:
            raise ValueError(f"The model must return logits [{rows}, C] for {rows} images, got {list(logits.shape)}.")
        is_legal = np.isfinite(logits.max(axis=1))
        if not is_legal.all():
            raise ValueError(
                f"Image {first_row + is_legal.argmin()} gives NaN or infinity as its logits. Check that image and its "
                "scale, or leave it out."
            )
        total = total + softmax(logits, axis=1)
    return total / len(networks)
