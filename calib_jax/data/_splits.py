"""Seeded subsets and splits."""

from collections.abc import Sequence

import numpy as np

from calib_jax._core.checks import check_count
from calib_jax.data._image_set import ImageSet


def balanced_subset(dataset: ImageSet, size: int, *, seed: int = 0) -> ImageSet:
    """Draw a subset with equally many images of each class.

    Returns:
        An `ImageSet` of `size` random images in random order, whose class counts differ by at most one.
    """
    check_count("size", size)
    rng = np.random.default_rng(seed)
    classes = len(dataset.class_names)
    counts = size // classes + (rng.permutation(classes) < size % classes)
    chosen = []
    for label, count in enumerate(counts):
        rows = np.flatnonzero(dataset.labels == label)
        if len(rows) < count:
            raise ValueError(
                f"A balanced subset of {size} needs {count} images of class {dataset.class_names[label]!r}, "
                f"but there are {len(rows)}. Ask for fewer."
            )
        chosen.append(rng.permutation(rows)[:count])
    return dataset.take(rng.permutation(np.concatenate(chosen)))


def split(dataset: ImageSet, shares: Sequence[float], *, seed: int = 0) -> tuple[ImageSet, ...]:
    """Disjoint random parts with the same class mix, in which no group lies on two sides.

    Args:
        dataset: the set to split.
        shares: the parts' relative sizes, such as (0.8, 0.2) or (950, 50). Whole groups can make a part
            miss its size by a group.
        seed: fixes the split.

    Returns:
        A tuple with an `ImageSet` for each of `shares`, in random order within each.

    Examples:
        >>> dataset = cj.data.ImageSet(np.zeros((10, 8, 8, 3), np.uint8), np.arange(10) % 2, ("a", "b"))
        >>> [len(part) for part in cj.data.split(dataset, (0.8, 0.2))]
        [8, 2]
    """
    fractions = np.asarray(shares, float)
    if fractions.ndim != 1 or len(fractions) < 2 or not (np.isfinite(fractions) & (fractions > 0)).all():
        raise ValueError(f"shares must be two or more positive numbers, such as (0.8, 0.2), got {shares}.")
    fractions = fractions / fractions.sum()
    groups = np.arange(len(dataset)) if dataset.groups is None else dataset.groups
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    # A group counts towards its rarest class, which is the hardest to spread evenly.
    rarity = np.argsort(np.argsort(np.bincount(dataset.labels), kind="stable"))[dataset.labels]
    stratum = np.full(len(sizes), rarity.max())
    np.minimum.at(stratum, group_of, rarity)
    rng = np.random.default_rng(seed)
    part_of, filled = np.empty(len(sizes), int), np.zeros(len(fractions))
    for group in np.lexsort((rng.permutation(len(sizes)), stratum)):
        part_of[group] = np.argmax(fractions * (filled.sum() + sizes[group]) - filled)
        filled[part_of[group]] += sizes[group]
    if not filled.all():
        raise ValueError(f"{len(sizes)} groups of images are too few to fill every part of the split {shares}.")
    return tuple(dataset.take(rng.permutation(np.flatnonzero(part_of[group_of] == i))) for i in range(len(filled)))
