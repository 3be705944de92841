"""Does matching features help a ViT, which has no BatchNorm? Run as `python -m experiments.shift.sites.vit DATA`.

The correction goes on the tokens that leave the embedding and each of the first three blocks. It is given the site's
true class shares, which is its best case. All images come from CIFAR-10's training side.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from sklearn.linear_model import LogisticRegression

import calib_jax as cj
from experiments.shift.sets import corrupt_all

MODEL = cj.models.create("vit_b16", 10, resize=96)
PLACES = ("embeddings", "encoder.layer.0", "encoder.layer.1", "encoder.layer.2")
CORRUPTIONS = ("gaussian_noise", "defocus_blur", "fog", "contrast", "pixelate")
BATCH = 150


@jax.jit
def features(variables: Any, images: Any, home: Any = None) -> tuple[jax.Array, jax.Array]:
    """What the head gets [B, width], and each image's moments [B, places, 2, width]. With `home`, they are matched."""
    moments, last = [], []

    def intercept(call: Callable, args: Any, kwargs: Any, context: Any) -> Any:
        output, name = call(*args, **kwargs), context.module.name
        if context.method_name == "__call__" and name == "backbone":
            last.append(output)
        if context.method_name != "__call__" or name not in PLACES:
            return output
        patches = output[:, 1:]  # the first token is the summary
        moments.append(jnp.stack([patches.mean(axis=1), (patches**2).mean(axis=1)], axis=1))
        if home is None:
            return output
        mean, square = home[PLACES.index(name)]
        return output.at[:, 1:].set(mean + jnp.sqrt(square - mean**2) * jax.nn.standardize(patches, axis=(0, 1)))

    with nn.intercept_methods(intercept):
        MODEL.apply(variables, images)
    return last[0], jnp.stack(moments, axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds cifar10/train.npz")
    images = cj.data.balanced_subset(cj.data.load_npz(parser.parse_args().data / "cifar10/train.npz"), 7 * BATCH)
    train, validation, site = cj.data.split(images, (4, 2, 1))
    run = functools.partial(features, cj.models.load_pretrained(MODEL))

    def over(dataset: cj.data.ImageSet) -> list[np.ndarray]:
        return [np.concatenate(parts) for parts in zip(*(run(x) for x, _ in dataset.batches(BATCH)), strict=True)]

    head = LogisticRegression(max_iter=1000).fit(over(train)[0], train.labels).decision_function
    at_home, moments = over(validation)
    calibrator = cj.calibrators.fit_temperature(head(at_home), validation.labels)
    print("site, NLL left alone, NLL matched, accuracy left alone, accuracy matched")
    for name in ("clean", *CORRUPTIONS):
        seen = site.images if name == "clean" else corrupt_all(jax.random.key(0), site.images, name, 4)
        both = [calibrator(head(run(seen, home)[0])) for home in (None, moments.mean(axis=0))]
        scores = [metric(z, site.labels) for metric in (cj.metrics.nll, cj.metrics.accuracy) for z in both]
        print(name, *(f"{score:.3f}" for score in scores), sep=", ", flush=True)


if __name__ == "__main__":
    main()
