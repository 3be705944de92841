"""What is kept of a network's features at home, and matching a new site to that."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calib_jax._core.checks import all_within, as_labels, warn
from calib_jax._core.frozen import register
from calib_jax._core.identity import digest
from calib_jax._core.numerics import HUGE
from calib_jax._core.progress import progress_bar
from calib_jax._core.types import ArrayLike
from calib_jax.shift._features.networks import LIMIT, Batches, Matched, Network
from calib_jax.shift._features.site import Home, HomeTotals, Site, class_means, pooled_probs
from calib_jax.shift._shares import as_stated_shares

_FEWEST_IMAGES = 32


@register("feature_reference")
class FeatureReference:
    """What `fit_feature_reference` returns: averages by class, which `save` takes. It holds no image and no weights.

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
        Otherwise nothing changes. A decision's guarantee does not carry over either way, and a pipeline that has one
        warns when it is called with the result.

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
                versions = site.match(used / used.sum())
        predict = members.as_predict(versions)
        predict.shifted, predict.statistic, predict.shares = used is not None, found.statistic, used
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
    _warn_if_few(seen)
    homes = tuple(member.home(counts) for member in totals)
    return FeatureReference(homes, class_means(summed_probs, counts).astype(np.float32), counts.astype(np.int32))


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
