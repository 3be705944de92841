"""The steps of a match: the test, the estimate of the class shares, and the new statistics."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from calib_jax._core.checks import as_numbers, warn
from calib_jax._runtime.rows import count_rows, logits_in
from calib_jax.shift._features.home import Home, finite_moments
from calib_jax.shift._features.images import Batches
from calib_jax.shift._features.moments import departure, matched, nearest_shares
from calib_jax.shift._features.networks import Network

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
