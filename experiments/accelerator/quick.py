"""`quick_cnn` at full width on CIFAR-10, against the goal of 94% in under 10 seconds a member."""

from collections.abc import Iterator
from pathlib import Path

import jax

import calib_jax as cj
from experiments.accelerator.jobs import warm_seconds
from experiments.common import datasets
from experiments.common.networks import Network
from experiments.common.results import Row

_GOAL_ACCURACY, _GOAL_SECONDS, _ALL_IMAGES = 0.94, 10, 50_000


def quick_training(data: Path, network: Network, most_images: int | None) -> Iterator[Row]:
    train, test = (x.take(slice(most_images)).in_memory() for x in datasets.train_and_test(data, "cifar10", None, 0))
    key, model, images = jax.random.key(0), network.model(len(train.class_names)), jax.device_put(train.images)
    seconds, variables = warm_seconds(
        lambda: cj.training.train_ensemble(key, model, images, train.labels, network.recipe, progress=False)
    )
    predict, views = cj.parallel.ensemble_predictor(model, variables), cj.augment.flips_and_shifts()
    logits = cj.tta.view_logits(key, predict, test.images, views=views, progress=False)[:, 0]
    accuracy, with_views = (float(cj.metrics.accuracy(x, test.labels)) for x in (logits[0], logits.mean(axis=0)))
    row = {"images": len(train), "epochs": network.recipe.epochs, "dtype": network.dtype, "seconds": seconds}
    row |= {"accuracy": accuracy, "with_views": with_views}
    if jax.default_backend() == "gpu" and len(train) == _ALL_IMAGES:
        row["goal_met"] = with_views >= _GOAL_ACCURACY and seconds < _GOAL_SECONDS
    yield row
