"""The one interface to a labelled set of images, and its seeded subsets and splits."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from calib_jax._core.batches import read_ahead
from calib_jax._core.checks import as_labels, check_count, check_shape, raise_for_values
from calib_jax._core.images import Images, check_images
from calib_jax._core.progress import progress_bar
from calib_jax._core.tables import listed

_PER_IMAGE = ("groups", "sites", "ids")


class StreamedImages:
    """Acts as a uint8 array [N, H, W, channels] whose images are decoded only when indexed."""

    dtype = np.dtype(np.uint8)

    def __init__(self, read: Callable[[Any], np.ndarray], sources: np.ndarray) -> None:
        self.read, self.sources = read, sources
        self.shape = (len(sources), *read(sources[0]).shape)

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, indices: Any) -> np.ndarray:
        if isinstance(indices, int | np.integer):
            return self._one(self.sources[indices])
        with ThreadPoolExecutor() as workers:  # Pillow releases the GIL while it decodes
            return np.array(list(workers.map(self._one, self.sources[indices])), np.uint8)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def _one(self, source: Any) -> np.ndarray:
        image = self.read(source)
        if image.shape != self.shape[1:]:
            raise ValueError(
                f"Image {source} has shape {image.shape} but the first has {self.shape[1:]}. "
                "Pass size to bring all images to one size."
            )
        return image


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ImageSet:
    """Images with their labels. Methods return new sets.

    Attributes:
        images: [N, H, W, channels]. Sets read from image files or TFDS decode on indexing, so they need
            not fit in memory; training and `tta.view_logits` take them as they are.
        labels: [N] indices into `class_names`.
        groups: the patient or lesion of each image, which `split` keeps on one side.
        sites: where each image was taken.
        ids: each image's name in its source.

    Examples:
        >>> dataset = cj.data.ImageSet(np.zeros((4, 8, 8, 3), np.uint8), np.array([0, 1, 2, 2]), ("a", "b", "c"))
        >>> dataset.relabel({"low": ["a"], "high": ["c"]}).labels.tolist()
        [0, 1, 1]
    """

    images: Images
    labels: np.ndarray
    class_names: tuple[str, ...]
    groups: np.ndarray | None = None
    sites: np.ndarray | None = None
    ids: np.ndarray | None = None

    def __post_init__(self) -> None:
        check_images(self.images)
        count = self.images.shape[0]
        labels = np.asarray(as_labels(self.labels, count))
        raise_for_values(np.zeros((1, len(self.class_names))), labels)
        object.__setattr__(self, "labels", labels.astype(np.int32))
        object.__setattr__(self, "class_names", tuple(map(str, self.class_names)))
        for name in _PER_IMAGE:
            if getattr(self, name) is not None:
                object.__setattr__(self, name, np.asarray(getattr(self, name)))
                check_shape(name, getattr(self, name), (count,), f"[{count}], one entry an image")

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"ImageSet(images {tuple(self.images.shape)}, classes {listed(self.class_names)})"

    def take(self, indices: Any) -> "ImageSet":
        """Select images by positions, by a mask [N] or by a slice.

        Returns:
            An `ImageSet` of those images, with the same classes.
        """
        rows = np.arange(len(self))[indices]
        if rows.size == 0:
            raise ValueError("The selection leaves no images.")
        images: Images
        if isinstance(self.images, StreamedImages):
            images = StreamedImages(self.images.read, self.images.sources[rows])
        else:
            images = self.images[rows]
        extras = {name: getattr(self, name)[rows] for name in _PER_IMAGE if getattr(self, name) is not None}
        return ImageSet(images, self.labels[rows], self.class_names, **extras)

    def at_sites(self, *sites: str) -> "ImageSet":
        """Select images by their site.

        Returns:
            An `ImageSet` of the images that were taken at any of `sites`.
        """
        return self.take(select("site", self.sites, sites))

    def relabel(self, classes: Mapping[str, Sequence[str]]) -> "ImageSet":
        """Merge, rename and order classes. Each new name lists its old ones.

        Returns:
            An `ImageSet` with the new classes. Images of a class that is not listed are dropped.
        """
        new_label = np.full(len(self.class_names), -1)
        for label, old_names in enumerate(classes.values()):
            new_label[select("class", np.array(self.class_names), old_names)] = label
        kept = self.take(new_label[self.labels] >= 0)
        return dataclasses.replace(kept, labels=new_label[kept.labels], class_names=tuple(classes))

    def batches(self, batch_size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Go through the set in order, while the next batches are decoded in the background.

        Returns:
            An iterator of images [batch_size, H, W, channels] with their labels [batch_size]. The last may be shorter.
        """
        check_count("batch_size", batch_size)
        rows = (slice(start, start + batch_size) for start in range(0, len(self), batch_size))
        return read_ahead(lambda part: (np.asarray(self.images[part]), self.labels[part]), rows)

    def in_memory(self) -> "ImageSet":
        """Decode every image once. That is worth it before training, if the set fits in memory.

        Returns:
            The same `ImageSet`, with its images [N, H, W, channels] as a NumPy array.
        """
        images = np.empty(self.images.shape, self.images.dtype)
        with progress_bar("Decoding", len(self)) as bar:
            for start, (batch, _) in zip(range(0, len(self), 256), self.batches(256), strict=True):
                images[start : start + 256] = batch
                bar.update(len(batch))
        return dataclasses.replace(self, images=images)


def select(kind: str, values: np.ndarray | None, wanted: Sequence[str]) -> np.ndarray:
    """A mask of the `values` that are wanted. A wanted name that never occurs is an error."""
    if values is None:
        raise ValueError(f"This set does not record the {kind} of its images. Select them by a list of ids instead.")
    chosen = {wanted} if isinstance(wanted, str) else set(wanted)
    missing = chosen - set(values.tolist())
    if missing:
        raise ValueError(f"No image has the {kind} {listed(sorted(missing))}. There are: {listed(np.unique(values))}.")
    return np.array([value in chosen for value in values.tolist()])


def given_classes(classes: Sequence[str], found: Collection[str], source: object) -> tuple[str, ...]:
    """The class names that a caller gave, once it is clear that they cover those `found`."""
    names = tuple(map(str, classes))
    if isinstance(classes, str) or len(set(names)) < max(len(names), 2):
        raise ValueError(f"classes must be a list of two or more different names, got {classes!r}.")
    unknown = [name for name in found if name not in names]
    if unknown:
        raise ValueError(f"{source} has {listed(unknown)}, which classes= does not list: {listed(names)}.")
    return names


def classes_of_split(found: Sequence[str], training: Sequence[str], source: object) -> tuple[str, ...]:
    """The classes of a split that no caller has named: those of the `training` split beside it, if it shares any."""
    if set(found) & set(training) and not set(found) <= set(training):
        raise ValueError(
            f"{source} has {listed(sorted(set(found) - set(training)))}, which the training set beside it lacks, so "
            f"their labels would differ. Load both with classes={[*training, *sorted(set(found) - set(training))]}."
        )
    names = tuple(training if set(found) & set(training) else found)
    numbers = [int(name) for name in names if name.isdecimal()]
    if len(numbers) == len(names) > 1 and min(numbers) <= 1 and (np.diff(numbers) != 1).any():
        is_plain = list(map(str, numbers)) == list(names)
        in_order = f"range({min(numbers)}, {max(numbers) + 1})" if is_plain else sorted(names, key=int)
        raise ValueError(
            f"The classes of {source} are the numbers {listed(names)}, and their places in this list would be their "
            f"labels. For labels in the numbers' order, pass classes={in_order}. "
            "Or list the names in the order that you want."
        )
    return names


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
