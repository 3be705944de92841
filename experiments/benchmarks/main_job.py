"""What views gain and cost on the CIFAR-10 demo's networks. It also writes corrupted logits for `new_site`."""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import calib_jax as cj
from calib_jax.cli import _demo

_KEY, _BATCH = jax.random.key(0), 100
_TEST_IMAGES, _CORRUPTED_IMAGES, _TIMED_IMAGES = 4000, 2000, 1000
_CORRUPTIONS = ("gaussian_noise", "defocus_blur", "motion_blur", "fog", "contrast", "pixelate")
_SEVERITIES = (3, 5)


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


def _corrupted_logits(predict: Callable, validation: cj.data.ImageSet, test: cj.data.ImageSet, path: Path) -> None:
    def logits(images: Any) -> np.ndarray:
        return np.asarray(cj.tta.view_logits(_KEY, predict, images, views=(), batch_size=_BATCH))[0, 0]

    clean, labels = test.images[:_CORRUPTED_IMAGES], test.labels[:_CORRUPTED_IMAGES]
    shifted = [logits(_demo.shifted(_KEY, clean, [name], level)) for name in _CORRUPTIONS for level in _SEVERITIES]
    arrays: dict[str, Any] = {"val": logits(validation.images), "val_labels": validation.labels, "labels": labels}
    np.savez(path, clean=logits(clean), shifted=shifted, **arrays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds CIFAR-10 as train.npz and test.npz")
    parser.add_argument("--out", type=Path, required=True, help="for checkpoints and logits; resumes")
    parser.add_argument("--only-time", action="store_true", help="measure the time alone")
    flags = parser.parse_args()
    setup = _demo.from_folder(flags.data, seed=0)
    trained = functools.partial(_demo.trained, setup, epochs=80, seed=0, checkpoint_dir=flags.out / "checkpoints")
    parts, first = (setup.validation, setup.test.take(slice(_TEST_IMAGES))), trained(members=1)
    if not flags.only_time:
        print("| Views | NLL with TS alone | Change, with its paired 95% interval | Relative |")
        _default_views(trained(members=5), *parts)
        _algorithm_1(first, *parts)
        _corrupted_logits(first, *parts, flags.out / "cifar10_demo_member.npz")
    _time_over_forward_passes(first, *parts)


if __name__ == "__main__":
    main()
