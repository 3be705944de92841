"""How many images does a match need? Run as `python -m experiments.shift.sites.sizes DATA OUT`, on the study's OUT."""

import argparse
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import calib_jax as cj
from experiments.common.cache import Run
from experiments.shift.presets import Corrupted
from experiments.shift.sites import sets, stages
from experiments.shift.sites.presets import PRESETS, Task

SIZES = (8, 16, 32, 64, 128)
_SCORED = 200


def changes(run: Run, task: Task, corrupted: Corrupted) -> Iterator[list[tuple[bool, float]]]:
    """For each corruption and size: whether the test fired, and the change in NLL on other images of the site."""
    sides, network = sets.sides(run, task.data), stages.trained(run, task)
    at_home = stages.predictions(run, stages.as_predict(*network), sides.validation.images)[0]
    calibrator = cj.calibrators.fit_temperature(at_home, sides.validation.labels)

    def nll(predict: Callable, scored: cj.data.ImageSet) -> float:
        logits = stages.predictions(run, predict, scored.images)[0]
        return float(cj.metrics.nll(calibrator(logits), scored.labels))

    for name in corrupted.corruptions:
        images = sets.drawn(run, sides.test, sets.Site(name, "even", corrupted.severities[0]), _SCORED + SIZES[-1])
        scored, seen = images.take(slice(_SCORED)), images.images[_SCORED:]
        alone = nll(stages.as_predict(*network), scored)
        matches = [stages.reference(run, task).match(*network, seen[:size], batch_size=SIZES[0]) for size in SIZES]
        yield [(x.shifted, nll(x, scored) / alone - 1 if x.shifted else 0.0) for x in matches]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--networks", nargs="+", default=["small_cnn"], choices=["small_cnn", "resnet18"])
    flags = parser.parse_args()
    warnings.simplefilter("ignore", cj.CalibrationWarning)
    run = Run(flags.data, flags.out, flags.seed)
    print("network, images, sets where the test fired, mean change in NLL, worst change")
    for task in PRESETS["cpu"].tasks:
        if isinstance(task.data, Corrupted) and task.network.architecture in flags.networks:
            for size, (fired, change) in zip(
                SIZES, np.transpose([*changes(run, task, task.data)], (1, 2, 0)), strict=True
            ):
                cells = f"{fired.sum():.0f} of {len(fired)}", f"{change.mean():+.1%}", f"{change.max():+.1%}"
                print(task.network.architecture, size, *cells, sep=", ", flush=True)


if __name__ == "__main__":
    main()
