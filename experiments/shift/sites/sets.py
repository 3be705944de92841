"""The images of each home, and of the sites that its network meets."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np

import calib_jax as cj
from experiments.common import datasets
from experiments.common.cache import Run
from experiments.shift import sets
from experiments.shift.presets import Corrupted
from experiments.shift.sites.presets import HOSPITALS, Hospital, Task

CLEAN = "clean"
LARGEST_SHARES = {"even": 0.0, "half in one class": 0.5, "one class": 1.0}
_CLEAN_DRAWS = 2


class Site(NamedTuple):
    name: str  # a hospital, a corruption, or CLEAN
    shares: str = "as they come"  # or a key of LARGEST_SHARES
    severity: int = 0
    draw: int = 0


def source(run: Run, data: Corrupted | Hospital) -> list:
    """What the training and validation images depend on."""
    return sets.source(run, data) if isinstance(data, Corrupted) else [datasets.identity(run, "ham10000"), data]


@functools.lru_cache(maxsize=1)
def sides(run: Run, data: Corrupted | Hospital) -> sets.Sides:
    if isinstance(data, Corrupted):
        return sets.sides(run, data)
    home = _some(run, _hospital(run, data, data.home), data.most_images)
    return sets.Sides(*(part.in_memory() for part in cj.data.split(home, (3, 1, 1), seed=run.seed)))


def sites(data: Corrupted | Hospital) -> list[Site]:
    if isinstance(data, Hospital):
        return [Site(name) for name in HOSPITALS]
    clean = [Site(CLEAN, shares, 0, draw) for shares in LARGEST_SHARES for draw in range(_CLEAN_DRAWS)]
    return clean + [
        Site(name, shares, severity)
        for shares in LARGEST_SHARES
        for name in data.corruptions
        for severity in data.severities
    ]


def images_at(run: Run, task: Task, site: Site) -> cj.data.ImageSet:
    """At its own home, a network meets the test side. Each image has a group: its lesion, or itself."""
    data, test = task.data, sides(run, task.data).test
    if isinstance(data, Hospital):
        return _some(
            run, test if site.name == data.home else _hospital(run, data, site.name), task.site_size
        ).in_memory()
    return drawn(run, test, site, task.site_size)


def drawn(run: Run, clean: cj.data.ImageSet, site: Site, size: int) -> cj.data.ImageSet:
    """`size` images at the site's class shares, under its corruption. The large class is drawn too."""
    rng = np.random.default_rng(jax.random.key_data(run.key(*site)).tolist())
    order, large = rng.permutation(len(clean)), round(size * LARGEST_SHARES[site.shares])
    is_large = clean.labels[order] == rng.integers(len(clean.class_names))
    rows = np.concatenate([order[is_large][:large], order[~is_large][: size - large]]) if large else order[:size]
    rows = rng.permutation(rows)
    images = np.asarray(clean.images[rows])
    if site.name != CLEAN:
        images = np.asarray(sets.corrupt_all(run.key(site.name), images, site.name, site.severity))
    return dataclasses.replace(clean.take(rows), images=images, groups=rows)


def _hospital(run: Run, data: Hospital, name: str) -> cj.data.ImageSet:
    table = run.data / "ham10000" / "HAM10000_metadata.csv"
    return cj.data.load_skin_lesions(table, size=data.image_size, sites=[HOSPITALS[name]])


def _some(run: Run, dataset: cj.data.ImageSet, most: int | None) -> cj.data.ImageSet:
    """A random draw, which keeps the set's own class shares."""
    return dataset.take(np.random.default_rng(run.seed).permutation(len(dataset))[:most])
