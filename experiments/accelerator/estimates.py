"""The time and disk that the `paper` presets need, scaled by arithmetic from one measured network."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from flax.traverse_util import flatten_dict

import calib_jax as cj
from experiments.common.networks import Network
from experiments.common.results import Row
from experiments.ensembles import presets as ensembles
from experiments.shift import presets as shift
from experiments.shift import sets

# The published sizes: classes, training images and test images.
_DATA = {
    "cifar10": (10, 50_000, 10_000),
    "cifar100": (100, 50_000, 10_000),
    "imagenette": (10, 9_469, 3_925),
    "imagewoof": (10, 9_025, 3_929),
    "retinopathy": (2, 24_588, 10_538),
}
_SKIN_AT_OTHER_SITES = 5_777  # all of ISIC 2020's melanomas and nevi, which bounds the two sites


class Job(NamedTuple):
    network: Network
    side: int
    classes: int
    trained_on: int  # images in each epoch
    predicted: int  # images and views


def _ensemble_jobs() -> Iterator[Job]:
    for task in ensembles.PRESETS["paper"].tasks:
        split, (classes, available, test) = task.split, _DATA[task.split.dataset]
        predicted = split.train_size + split.pool_size + (split.test_size or test)
        for network in task.arms().values():
            yield Job(network, split.image_size or 32, classes, split.train_size, predicted)
        if task.embedding is not None:  # two views of each image
            yield Job(task.embedding, split.image_size or 32, classes, 2 * available, predicted)


def _shift_jobs() -> Iterator[Job]:
    preset = shift.PRESETS["paper"]
    for task in preset.tasks:
        if isinstance(data := task.data, shift.Skin):
            side, classes, train = data.image_size, 2, int(data.shares[0])
            scored = int(sum(data.shares[1:])) + _SKIN_AT_OTHER_SITES
        else:
            side, (classes, available, test) = 32, _DATA[data.dataset]
            train, scored = (
                available * 4 // 5,
                available // 5 + test * (1 + len(data.corruptions) * len(data.severities)),
            )
        predicted = scored * (1 + preset.num_augmentations) + len(sets.NOISE_LEVELS) * sets.MOST_PERTURBED
        yield from (Job(network, side, classes, train, predicted) for network in task.networks)


@functools.cache
def size_of(architecture: str, side: int) -> tuple[int, int]:
    """The multiplications in one image's forward pass, and the bytes of the weights."""
    model, image = cj.models.create(architecture, 10), jax.ShapeDtypeStruct((1, side, side, 3), np.float32)
    run = functools.partial(model.init_with_output, capture_intermediates=True, mutable=True)
    _, variables = jax.eval_shape(run, jax.random.key(0), image)
    outputs = flatten_dict(variables.pop("intermediates"))
    # Each output of a convolution or a dense layer takes one multiplication for each weight that feeds it.
    operations = sum(
        outputs[*layer, "__call__"][0].size * math.prod(weights.shape[:-1])
        for (*layer, name), weights in flatten_dict(variables["params"]).items()
        if name == "kernel"
    )
    return operations, sum(4 * leaf.size for leaf in jax.tree.leaves(variables))


def estimates(measured: list[Row]) -> Iterator[Row]:
    """Each network is scaled from the float32 case that is nearest to it in operations, run one member at a time."""
    cases = [row for row in measured if row["dtype"] == "float32" and row["strategy"] == "loop" and "tta" in row]
    if not cases:
        return
    for study, jobs in (("ensembles", _ensemble_jobs()), ("shift", _shift_jobs())):
        seconds, stored = np.zeros(2), np.zeros(2)
        for network, side, classes, trained_on, predicted in jobs:
            operations, weights = size_of(network.architecture, network.resize or side)
            ratios = [operations / size_of(row["architecture"], row["side"])[0] for row in cases]
            nearest = int(np.abs(np.log(ratios)).argmin())
            images = network.members * np.array([network.recipe.epochs * trained_on, predicted])
            seconds += images * ratios[nearest] / [cases[nearest]["training"], cases[nearest]["tta"]]
            copies = 2 if network.recipe.optimizer == "sgd" else 3  # the optimiser's state is stored too
            stored += network.members * np.array([copies * weights, 4 * classes * predicted])
        names = ("training_hours", "logits_hours", "checkpoints_gb", "logits_gb")
        yield {"study": study} | dict(zip(names, [*seconds / 3600, *stored / 1e9], strict=True))
