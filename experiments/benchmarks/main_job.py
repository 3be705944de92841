"""What views gain and cost on five small CIFAR-10 networks."""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import calib_jax as cj

_KEY, _BATCH = jax.random.key(0), 100
_TRAIN_IMAGES, _VALIDATION_IMAGES, _TEST_IMAGES, _TIMED_IMAGES = 950, 500, 4000, 1000


def _trained(train: cj.data.ImageSet, out: Path, members: int) -> Callable:
    """The ensemble, as `predict`. It resumes from the checkpoints under `out`."""
    model, key = cj.models.create("small_cnn", len(train.class_names)), jax.random.split(_KEY, 3)[0]
    recipe = cj.training.Recipe(mixup=1.0, epochs=80, augment=cj.augment.RahamanPolicy(pad=4, cutout=8))
    variables = cj.training.train_ensemble(
        key, model, train.images, train.labels, recipe, num_members=members, checkpoint_dir=out / "checkpoints"
    )
    return cj.parallel.ensemble_predictor(model.apply, variables)


def _change(before: Any, after: Any, labels: Any, *, weights: Any) -> Any:
    return cj.metrics.nll(after, labels, weights=weights) - cj.metrics.nll(before, labels, weights=weights)


def _row(name: str, before: Any, after: Any, labels: np.ndarray) -> str:
    change, low, high = cj.uncertainty.bootstrap(_change, before, after, labels)
    plain = cj.metrics.nll(before, labels)
    return f"| {name} | {plain:.3f} | {change:+.3f} [{low:+.3f}, {high:+.3f}] | {change / plain:+.1%} |"


def _default_views(predict: Callable, validation: cj.data.ImageSet, test: cj.data.ImageSet) -> None:
    views = cj.augment.flips_and_shifts()
    seen, new = (
        np.asarray(cj.tta.view_logits(_KEY, predict, part.images, views=views, batch_size=_BATCH))
        for part in (validation, test)
    )
    members = {f"member {k}": slice(k, k + 1) for k in range(seen.shape[1])} | {"ensemble": slice(None)}
    with_temperature = functools.partial(cj.fit_pipeline, None, fit=cj.calibrators.fit_temperature)
    for name, chosen in members.items():
        plain, with_views = (
            with_temperature(seen[:count, chosen], validation.labels)(None, new[:count, chosen])
            for count in (1, len(seen))
        )
        print(_row(f"Default views, {name}", plain, with_views, test.labels), flush=True)


def _algorithm_1(predict: Callable, validation: cj.data.ImageSet, test: cj.data.ImageSet) -> None:
    logits = functools.partial(cj.tta.view_logits, _KEY, predict, batch_size=_BATCH)
    calibrator = cj.calibrators.fit_temperature(logits(validation.images, views=())[0, 0], validation.labels)
    for policy in (cj.augment.HeklerPolicy(), cj.augment.HeklerPolicy(interpolation="bilinear")):
        views = logits(test.images, augment=policy)[:, 0]
        pair = calibrator(views[0]), calibrator(cj.ensembles.logit_pool(views))
        print(_row(f"Algorithm 1, {policy.interpolation}, member 0", *pair, test.labels), flush=True)


def _time_over_forward_passes(predict: Callable, validation: cj.data.ImageSet, test: cj.data.ImageSet) -> None:
    pipeline, images = cj.fit_pipeline(predict, validation.images, validation.labels), test.images[:_TIMED_IMAGES]
    batches = [jax.device_put(part / np.float32(255)) for part in np.split(images, len(images) // _BATCH)]

    def seconds(work: Callable[[], Any]) -> float:
        start = time.perf_counter()
        jax.block_until_ready(work())
        return time.perf_counter() - start

    ratios = [
        seconds(lambda: pipeline(predict, images, batch_size=_BATCH))
        / seconds(lambda: [predict(batch) for batch in batches * pipeline.num_passes])
        for _ in range(8)
    ][1:]
    print(f"Time over {pipeline.num_passes} passes: {np.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds CIFAR-10 as train.npz and test.npz")
    parser.add_argument("--out", type=Path, required=True, help="for checkpoints; resumes")
    parser.add_argument("--only-time", action="store_true", help="measure the time alone")
    flags = parser.parse_args()
    chosen = cj.data.balanced_subset(cj.data.load_npz(flags.data / "train.npz"), _TRAIN_IMAGES + _VALIDATION_IMAGES)
    train, validation = cj.data.split(chosen, (_TRAIN_IMAGES, _VALIDATION_IMAGES))
    test, trained = cj.data.load_npz(flags.data / "test.npz"), functools.partial(_trained, train, flags.out)
    parts, first = (validation, test.take(slice(_TEST_IMAGES))), trained(members=1)
    if not flags.only_time:
        print("| Views | NLL with TS alone | Change, with its paired 95% interval | Relative |")
        _default_views(trained(members=5), *parts)
        _algorithm_1(first, *parts)
    _time_over_forward_passes(first, *parts)


if __name__ == "__main__":
    main()
