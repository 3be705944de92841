"""The images of each task: training, validation, test, and the shifted sets."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import calib_jax as cj
from experiments.common import datasets
from experiments.common.cache import Run
from experiments.shift.presets import Corrupted, Skin

SITES = {
    "vienna": {"Queensland": "rosendahl", "Slides": "vienna_dias"},
    "isic": {"New York": "new_york", "Sydney": "sydney"},
}
_RELEASED = {"cifar10": "CIFAR-10-C", "cifar100": "CIFAR-100-C"}


class Sides(NamedTuple):
    train: cj.data.ImageSet
    validation: cj.data.ImageSet
    test: cj.data.ImageSet


def source(run: Run, data: Corrupted | Skin) -> list:
    """What the training, validation and test images depend on."""
    if isinstance(data, Corrupted):
        return [datasets.identity(run, data.dataset), data.train_size, data.test_size]
    folders = ["ham10000"] if data.source == "vienna" else ["ham10000", "isic2019", "isic2020"]
    return [[datasets.identity(run, folder) for folder in folders], data]


def corruption_source(run: Run, data: Corrupted) -> list:
    return [datasets.identity(run, _RELEASED[data.dataset]), data.corrupted_size]


def _at_most(run: Run, dataset: cj.data.ImageSet, size: int | None) -> cj.data.ImageSet:
    return dataset if size is None else cj.data.balanced_subset(dataset, size, seed=run.seed)


@functools.lru_cache(maxsize=1)
def sides(run: Run, data: Corrupted | Skin) -> Sides:
    if isinstance(data, Skin):
        parts = cj.data.split(_at_most(run, _home_lesions(run, data), data.most_images), data.shares, seed=run.seed)
    else:
        available, test = datasets.train_and_test(run.data, data.dataset, None, run.seed)
        train, validation = cj.data.split(_at_most(run, available, data.train_size), (0.8, 0.2), seed=run.seed)
        parts = (train, validation, _at_most(run, test, data.test_size))
    return Sides(*(part.in_memory() for part in parts))


def _home_lesions(run: Run, data: Skin) -> cj.data.ImageSet:
    ham = run.data / "ham10000" / "HAM10000_metadata.csv"
    if data.source == "vienna":
        return cj.data.load_skin_lesions(ham, size=data.image_size, sites=["vidir_modern"])
    # ISIC 2019 holds the images of both sets, but only HAM10000's own table says which were biopsied.
    folder = run.data / "isic2019"
    biopsied = cj.data.load_skin_lesions(ham, folder, size=data.image_size, biopsy_verified=True).ids
    both = cj.data.load_skin_lesions(
        folder / "ISIC_2019_Training_GroundTruth.csv", size=data.image_size, sites=["HAM10000", "BCN20000"]
    )
    return both.take((both.sites == "BCN20000") | np.isin(np.asarray(both.ids), np.asarray(biopsied)))


def external_site(run: Run, data: Skin, site: str) -> cj.data.ImageSet:
    name = SITES[data.source][site]
    if data.source == "vienna":
        dataset = cj.data.load_skin_lesions(
            run.data / "ham10000" / "HAM10000_metadata.csv", size=data.image_size, sites=[name]
        )
    else:
        folder = run.data / "isic2020"
        ids = (folder / f"{name}.txt").read_text(encoding="utf-8-sig").split()
        dataset = cj.data.load_skin_lesions(
            folder / "ISIC_2020_Training_GroundTruth.csv", size=data.image_size, ids=ids
        )
    return _at_most(run, dataset, data.most_images)


def corrupted_set(run: Run, data: Corrupted, name: str, severity: int) -> cj.data.ImageSet:
    """The released set if --data holds it, and otherwise our corruption of the first test images."""
    first = slice(data.corrupted_size)
    if (released := run.data / _RELEASED[data.dataset]).is_dir():
        return cj.data.load_corrupted(released, name, severity).take(first)
    clean = sides(run, data).test.take(first)
    return dataclasses.replace(
        clean, images=np.asarray(_corrupt_all(run.key(name, severity), clean.images, name, severity))
    )


@functools.partial(jax.jit, static_argnums=(2, 3))
def _corrupt_all(key: jax.Array, images: jax.Array, name: str, severity: int) -> jax.Array:
    def one(index: jax.Array, image: jax.Array) -> jax.Array:
        return cj.corruptions.corrupt(jax.random.fold_in(key, index), image, name, severity)

    return jnp.round(jax.vmap(one)(jnp.arange(len(images)), images) * 255).astype(jnp.uint8)
