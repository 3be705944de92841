"""The images of each task: training, validation, test, and the shifted sets."""

import csv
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
_AUTHORS_SPLIT = "isic2019/skin_TrainValidSplit.csv"
_IS_VALIDATION = {"true": True, "1": True, "false": False, "0": False}
NOISE_LEVELS = (0.0, *np.geomspace(0.02, 0.6, 9).tolist())  # deviations, for images in [0, 1]
MOST_PERTURBED = 400


class Sides(NamedTuple):
    train: cj.data.ImageSet
    validation: cj.data.ImageSet
    test: cj.data.ImageSet


def source(run: Run, data: Corrupted | Skin) -> list:
    """What the training, validation and test images depend on."""
    if isinstance(data, Corrupted):
        return [datasets.identity(run, data.dataset), data.train_size, data.test_size]
    folders = ["ham10000"] if data.source == "vienna" else ["ham10000", "isic2019", "isic2020"]
    # Networks that were trained and tested by the authors' list as it stands had lesions on two sides.
    return [[datasets.identity(run, folder) for folder in folders], data] + _has_list(run, data) * ["lesions apart"]


def _has_list(run: Run, data: Corrupted | Skin) -> bool:
    return isinstance(data, Skin) and data.source == "isic" and (run.data / _AUTHORS_SPLIT).exists()


def _released_name(data: Corrupted) -> str:
    return _RELEASED.get(data.dataset, f"{data.dataset}-C")


def corruption_source(run: Run, data: Corrupted) -> list:
    return [datasets.identity(run, _released_name(data)), data.corrupted_size]


def _at_most(run: Run, dataset: cj.data.ImageSet, size: int | None) -> cj.data.ImageSet:
    return dataset if size is None else cj.data.balanced_subset(dataset, size, seed=run.seed)


@functools.lru_cache(maxsize=1)
def sides(run: Run, data: Corrupted | Skin) -> Sides:
    if isinstance(data, Skin) and _has_list(run, data):
        parts = tuple(_at_most(run, part, data.most_images) for part in _authors_sides(run, data))
    elif isinstance(data, Skin):
        parts = cj.data.split(_at_most(run, _home_lesions(run, data), data.most_images), data.shares, seed=run.seed)
    else:
        available, test = datasets.train_and_test(run.data, data.dataset, None, run.seed)
        train, validation = cj.data.split(_at_most(run, available, data.train_size), (0.8, 0.2), seed=run.seed)
        parts = (train, validation, _at_most(run, test, data.test_size))
    return Sides(*(part.in_memory() for part in parts))


def _authors_sides(run: Run, data: Skin) -> Sides:
    """The authors list their training and validation images. The test set is a balanced draw from the rest.

    Their list parts the images of some lesions. Each lesion stays on the first side that has it, and leaves the others.
    """
    path, lesions = run.data / _AUTHORS_SPLIT, _home_lesions(run, data)
    try:
        rows = csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines())
        side_of = {row["image_id"].removesuffix(".jpg"): _IS_VALIDATION[str(row["valid"]).lower()] for row in rows}
    except KeyError as error:
        raise ValueError(f"{path} needs the columns image_id and valid, with True or False in the second.") from error
    ids = np.asarray(lesions.ids).tolist()
    if unknown := sorted(side_of.keys() - ids):
        raise ValueError(f"{path} lists {unknown[0]}, which is not among the biopsied images.")
    sides = np.array([side_of.get(name, 2) for name in ids], int)  # 0 to train, 1 to validate, and 2 for the rest
    groups = np.asarray(ids if lesions.groups is None else lesions.groups)
    train, validation, rest = (
        lesions.take((sides == side) & ~np.isin(groups, groups[sides < side])) for side in range(3)
    )
    return Sides(train, validation, _at_most(run, rest, min(int(data.shares[2]), 2 * np.bincount(rest.labels).min())))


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


def perturbed_set(run: Run, data: Corrupted | Skin, deviation: float) -> cj.data.ImageSet:
    """Some validation images under Gaussian noise (Tomani et al., 2021)."""
    validation, rng = sides(run, data).validation, np.random.default_rng(run.seed)
    clean = validation.take(rng.permutation(len(validation))[:MOST_PERTURBED])
    images = np.asarray(clean.images, np.float32) / (255 if clean.images.dtype == np.uint8 else 1)
    return dataclasses.replace(
        clean, images=(images + deviation * rng.standard_normal(images.shape, np.float32)).clip(0, 1)
    )


def corrupted_set(
    run: Run, data: Corrupted, name: str, severity: int, rows: np.ndarray | None = None
) -> cj.data.ImageSet:
    """The released set if --data holds it, and otherwise our corruption of the test images: `rows`, or the first."""
    first = slice(data.corrupted_size) if rows is None else rows
    if (released := run.data / _released_name(data)).is_dir():
        return cj.data.load_corrupted(released, name, severity).take(first)
    clean = sides(run, data).test.take(first)
    return dataclasses.replace(
        clean, images=np.asarray(corrupt_all(run.key(name, severity), clean.images, name, severity))
    )


@functools.partial(jax.jit, static_argnums=(2, 3))
def corrupt_all(key: jax.Array, images: jax.Array, name: str, severity: int) -> jax.Array:
    def one(index: jax.Array, image: jax.Array) -> jax.Array:
        return cj.corruptions.corrupt(jax.random.fold_in(key, index), image, name, severity)

    return jnp.round(jax.vmap(one)(jnp.arange(len(images)), images) * 255).astype(jnp.uint8)
