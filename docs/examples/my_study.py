"""A data set, two networks, a calibrator, a pool, a metric and views of your own. docs/guides/studies.md runs it."""

from functools import partial
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx
from sklearn.datasets import load_digits

import calib_jax as cj
from experiments import catalogue


@catalogue.datasets.named("digits")
def digits(data: Path, size: int | None) -> tuple[cj.data.ImageSet, ...]:
    found = load_digits()
    images = cj.data.ImageSet((found.images[..., None] * 15).astype("uint8"), found.target, found.target_names)
    return cj.data.split(images, (0.7, 0.3), seed=0)


@catalogue.networks.named("perceptron")
class Perceptron(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = False) -> jax.Array:
        return nn.Dense(self.num_classes)(nn.relu(nn.Dense(64)(images.reshape(len(images), -1))))


@catalogue.networks.named("linear")
class Linear(nnx.Module):
    def __init__(self, num_classes: int, rngs: nnx.Rngs) -> None:
        self.layer = nnx.Linear(8 * 8, num_classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.layer(images.reshape(len(images), -1))


@catalogue.pools.named("cautious")
def cautious(logits: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(jax.nn.log_softmax(logits).min(axis=0))


@catalogue.metrics.named("top2")
def top2(logits: jax.Array, labels: jax.Array, *, weights: jax.Array) -> jax.Array:
    return jnp.average((jax.lax.top_k(logits, 2)[1] == labels[:, None]).any(axis=1), weights=weights)


steps: list[cj.Fit] = [cj.calibrators.fit_temperature, cj.calibrators.fit_histogram]
catalogue.calibrators.add("scaled-bins", partial(cj.calibrators.fit_chain, fits=steps))
catalogue.views.add("lighting", [lambda key, image: image**0.8, lambda key, image: image**1.25])
