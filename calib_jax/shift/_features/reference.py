"""Matching a network's features to a new site: what is kept of them at home, the test, and the new statistics."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from calib_jax._core.calling import logits_in
from calib_jax._core.checks import all_within, as_labels, as_numbers, warn
from calib_jax._core.frozen import register, static
from calib_jax._core.identity import digest
from calib_jax._core.numerics import HUGE
from calib_jax._core.progress import progress_bar
from calib_jax._core.rows import count_rows
from calib_jax._core.types import ArrayLike
from calib_jax.shift._features.networks import (
    LIMIT,
    Batches,
    Matched,
    Network,
    Running,
    departure,
    matched,
    nearest_shares,
)
from calib_jax.shift._mixture import FEWEST_CASES
from calib_jax.shift._shares import as_stated_shares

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
            means = self.sums[layer] / np.maximum(counts, 1)[:, None, None]
            within = np.maximum(self.squares[layer] - np.tensordot(counts, means**2, 1), 0)
            by_class.append(without_rare_classes(means, counts))
            scatter.append((within / max(counts.sum() - np.count_nonzero(counts), 1)).astype(np.float32))
        norms = np.sort(self.network.norms()).astype(np.float32)
        return Home(tuple(by_class), tuple(scatter), norms, tuple(self.layers), self.num_early)


def without_rare_classes(means: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Class means [C, ...], with a stand-in for each that has too few images to hide them.

    That is the mean of the rare classes if they have enough images together, and otherwise that of the others.
    """
    is_rare = counts < FEWEST_CASES
    shares = counts * (is_rare if counts[is_rare].sum() >= FEWEST_CASES else ~is_rare)
    stand_in = np.tensordot(shares / max(shares.sum(), 1), means, 1)
    return np.where(is_rare.reshape(-1, *[1] * (means.ndim - 1)), stand_in, means).astype(np.float32)


def mean_probs_without_rare_classes(mean_probs: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """[C, C]. A rare class is taken to get as much probability as the others get, and the rest to be spread evenly."""
    own, is_own = without_rare_classes(np.diag(mean_probs), counts)[:, None], np.eye(len(counts), dtype=bool)
    guesses = np.where(is_own, own, (1 - own) / (len(counts) - 1))
    return np.where(counts[:, None] < FEWEST_CASES, guesses, mean_probs).astype(np.float32)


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
# A class is taken to crowd out the others if it gains this part of their share at home, and this share of all.
_CROWDING, _LEAST_GAIN = 0.5, 0.25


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

    def estimate_shares(self, counts: np.ndarray, mean_probs: np.ndarray) -> np.ndarray | None:
        """Alternate between matching the early layers, and reading the shares from the mean prediction.

        The second step is that of Lipton, Wang and Smola (2018). It needs a network that the shift no longer misleads.
        There is a warning and no estimate where a match at it could do harm.
        """
        shares = at_home = counts / counts.sum()
        is_known = counts > 0
        for _ in range(_MOST_ROUNDS):
            self._match_layers(shares, early=True)
            before, shares = shares, np.zeros(len(counts))
            shares[is_known] = nearest_shares(mean_probs[is_known], self._mean_prediction())
            moved = np.abs(shares - before).sum() / 2
            if moved <= _SETTLED:
                break
        if moved > _UNSETTLED:
            reason = "the estimate of its class shares did not settle"
        elif (shares - at_home > np.maximum(_CROWDING * (1 - at_home), _LEAST_GAIN)).any():
            reason = f"{shares.max():.0%} of its images seem to be of one class, which the shift itself may have caused"
        else:
            return shares
        warn(
            f"The site has shifted, but {reason}. A match could do harm, so the network is unchanged. To match it, "
            "state the site's class shares with shares=."
        )
        return None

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


_FEWEST_IMAGES = 32


@register("feature_reference")
class FeatureReference:
    """What `fit_feature_reference` returns: averages by class, which `save` takes.

    It holds no image, no average of fewer than five, and no weights.

    Attributes:
        counts: [C], the validation images of each class.
    """

    homes: tuple[Home, ...]
    mean_probs: ArrayLike  # [C, C], the mean prediction for each class
    counts: ArrayLike

    def match(
        self,
        model: Any,
        variables: Any,
        new_images: Any,
        *,
        shares: ArrayLike | None = None,
        batch_size: int = 64,
        progress: bool = True,
    ) -> Matched:
        """Adapt a copy of the network to a new site's images, which need no labels.

        If a test finds that the images differ by more than their class shares, the BatchNorm layers get new running
        statistics. Under them, the site's features look as the validation set's would at the site's class shares.
        Otherwise nothing changes. Nor does it if the shares must be estimated, and the estimate is very skewed or does
        not settle: a warning then says so. A decision's guarantee does not carry over to the result.

        Args:
            model: as given to `fit_feature_reference`. It is not changed.
            variables: likewise.
            new_images: a random sample of the site's, prepared like the validation images; fewer than 32 get a
                warning. They are read many times, so what a generator yields is kept in memory.
            shares: the site's class shares [C], if you know them. That is safer and quicker than the
                default, which estimates them. They guide the match only, and add no bias to the predictions.
            batch_size: images in each forward pass. The result does not depend on it.
            progress: show a bar on long runs.

        Returns:
            A `Matched`: `predict(batch)` gives logits [B, C], or [K, B, C] for an ensemble. Give it to the pipeline
            or the calibrator that was fitted at home. After a shift it takes three forward passes a member.
        """
        counts = np.asarray(self.counts, float)
        stated = None if shares is None else np.asarray(as_stated_shares(shares, len(counts)), float)
        members, batches = _open(model, variables, new_images, batch_size, again=True)
        self._check_networks(members.networks)
        with progress_bar("Matching features", None, progress) as bar:
            site = Site(self.homes, members.networks, batches, bar.update)
            found, used, versions = site.test(counts), None, [members.networks]
            _warn_if_few(found.num_images)
            if found.statistic > LIMIT:
                used = site.estimate_shares(counts, np.asarray(self.mean_probs)) if stated is None else stated
                versions = [site.unchanged] if used is None else site.match(used / used.sum())
        predict = members.as_predict(versions)
        predict.shifted, predict.statistic, predict.shares = found.statistic > LIMIT, found.statistic, used
        predict._num_images = found.num_images
        # Rounded, so that the same images get the same mark on another machine.
        predict._match_digest = digest([found.num_images, np.float16(found.statistic), stated])
        return predict

    def _check_networks(self, networks: Sequence[Network]) -> None:
        if len(networks) != len(self.homes):
            raise ValueError(f"This reference was fitted on {len(self.homes)} members, got {len(networks)}.")
        if not all(home.is_of(network) for home, network in zip(self.homes, networks, strict=True)):
            raise ValueError(
                "This reference was fitted on another network. Pass that one as it was at home, with any members in "
                "the same order, or fit a reference for this one."
            )

    def _without_cases(self) -> "FeatureReference":
        """For one from a file that took the mean of every class, however rare."""
        counts = np.asarray(self.counts)
        if not ((counts > 0) & (counts < FEWEST_CASES)).any():
            return self
        by_class = (tuple(without_rare_classes(np.asarray(x), counts) for x in home.by_class) for home in self.homes)
        homes = tuple(dataclasses.replace(home, by_class=x) for home, x in zip(self.homes, by_class, strict=True))
        mean_probs = mean_probs_without_rare_classes(np.asarray(self.mean_probs), counts)
        return FeatureReference(homes, mean_probs, self.counts)

    def _is_sound(self) -> bool:
        classes = len(np.asarray(self.counts))
        sized = np.shape(self.mean_probs) == (classes, classes) and len(self.homes) > 0
        by_class = all(len(np.asarray(x)) == classes for home in self.homes for x in home.by_class)
        return sized and by_class and all_within(self.mean_probs, 0, 1.001) and all_within(self.counts, 0, HUGE)


def fit_feature_reference(
    model: Any,
    variables: Any,
    images: Any,
    labels: ArrayLike | None = None,
    *,
    batch_size: int = 64,
    progress: bool = True,
) -> FeatureReference:
    """Summarise a network's features on the validation set, to `match` it to other sites without their labels.

    The network needs BatchNorm layers. Their running statistics suit the site that it was trained at, and setting them
    anew wins back accuracy that no calibrator can (Schneider et al., 2020; Nado et al., 2020). Not for use under `jit`.

    Args:
        model: a Linen, NNX or PyTorch module from a batch to logits [B, C], or a list of them for an ensemble.
        variables: a Linen module's, with its "batch_stats". For NNX and PyTorch, None. The stacked members that
            `training.train_ensemble` returns are an ensemble too.
        images: the validation images, as an array, a tensor, a data set's streamed `images`, a DataLoader or another
            iterable of batches. The model gets them as they are, except that an array of uint8
            [N, H, W, channels] becomes floats in [0, 1].
        labels: [N] class indices. Batches of (images, labels) need none.
        batch_size: images in each forward pass. A loader keeps its own.
        progress: show a bar on long runs.

    Returns:
        A `FeatureReference`.

    Examples:
        >>> images, labels = np.random.default_rng(0).random((64, 8, 8, 3), np.float32), np.arange(64) % 2
        >>> model = cj.models.create("small_cnn", 2)
        >>> variables = jax.jit(model.init)(jax.random.key(0), images)
        >>> features = cj.shift.fit_feature_reference(model, variables, images, labels)
        >>> features.match(model, variables, images).shifted
        False
    """
    members, batches = _open(model, variables, images, batch_size, again=False)
    given = None if labels is None else _lined_up(labels, batches)
    totals: list[HomeTotals] = []
    seen = 0
    with progress_bar("Measuring features", batches.count, progress) as bar:
        for inputs, own_labels in batches:
            probs = pooled_probs(members.networks, inputs, seen)
            rows, classes = probs.shape
            truth = _checked(own_labels if given is None else given[seen : seen + rows], probs, seen)
            if not totals:
                totals = [HomeTotals(network, inputs, classes) for network in members.networks]
                counts, summed_probs = np.zeros(classes), np.zeros((classes, classes))
            for member in totals:
                member.add(inputs, truth, seen)
            np.add.at(counts, truth, 1)
            np.add.at(summed_probs, truth, probs)
            seen += rows
            bar.update(rows)
    if given is not None:
        as_labels(given, seen)
    if counts.sum() < FEWEST_CASES:
        raise ValueError(
            f"A reference holds averages of {FEWEST_CASES} images or more, got {seen}. Use 100 if you can."
        )
    _warn_if_few(seen)
    homes = tuple(member.home(counts) for member in totals)
    mean_probs = mean_probs_without_rare_classes(summed_probs / np.maximum(counts, 1)[:, None], counts)
    return FeatureReference(homes, mean_probs, counts.astype(np.int32))


def _open(model: Any, variables: Any, images: Any, batch_size: int, *, again: bool) -> tuple[Any, Batches]:
    from calib_jax.shift._features.frameworks import members  # Flax is slow to import, and logits do without it

    found = members(model, variables)
    return found, Batches(images, batch_size, as_tensors=found.is_pytorch, again=again)


def _lined_up(labels: ArrayLike, batches: Batches) -> np.ndarray:
    if not batches.is_in_order:
        raise ValueError(
            "This loader draws its rows in an order of its own, so labels cannot be lined up with them. "
            "Leave labels out, and pass a loader whose batches are (images, labels)."
        )
    return np.asarray(as_labels(labels, batches.count or len(labels)))  # type: ignore[arg-type]


def _checked(labels: np.ndarray | None, probs: np.ndarray, first_row: int) -> np.ndarray:
    if labels is None:
        raise TypeError("Pass labels, or a loader whose batches are (images, labels).")
    if len(labels) < len(probs):
        raise ValueError(f"labels must have one class index for each image, but end after {first_row + len(labels)}.")
    labels = np.asarray(as_labels(labels, len(probs)), int)
    is_known = (labels >= 0) & (labels < probs.shape[1])
    if not is_known.all():
        row = is_known.argmin()
        raise ValueError(f"labels must lie in 0..{probs.shape[1] - 1}, but row {first_row + row} is {labels[row]}.")
    return labels


def _warn_if_few(count: int) -> None:
    if count < _FEWEST_IMAGES:
        warn(
            f"{count} images are too few to match features reliably, because the test may miss a shift. "
            f"Use {_FEWEST_IMAGES} at least, and 100 if you can."
        )
