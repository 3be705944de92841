"""Small networks trained with mixup on 950 CIFAR-10 images, which two benchmarks share."""

from collections.abc import Callable
from pathlib import Path

import jax

import calib_jax as cj

_TRAIN, _VALIDATION = 950, 500


def sides(folder: Path) -> tuple[cj.data.ImageSet, ...]:
    """The images to train, to validate and to test on."""
    chosen = cj.data.balanced_subset(cj.data.load_npz(folder / "train.npz"), _TRAIN + _VALIDATION)
    return *cj.data.split(chosen, (_TRAIN, _VALIDATION)), cj.data.load_npz(folder / "test.npz")


def trained(train: cj.data.ImageSet, out: Path, members: int) -> Callable:
    """The ensemble, as `predict`. It resumes from the checkpoints under `out`."""
    model, key = cj.models.create("small_cnn", len(train.class_names)), jax.random.split(jax.random.key(0), 3)[0]
    recipe = cj.training.Recipe(mixup=1.0, epochs=80, augment=cj.augment.RahamanPolicy(pad=4, cutout=8))
    variables = cj.training.train_ensemble(
        key, model, train.images, train.labels, recipe, num_members=members, checkpoint_dir=out / "checkpoints"
    )
    return cj.parallel.ensemble_predictor(model.apply, variables)
