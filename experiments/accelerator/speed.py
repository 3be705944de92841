"""Warm throughput of training, TTA and fitting, on random images and logits."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import calib_jax as cj
from experiments.accelerator.enrolled import synthetic
from experiments.accelerator.jobs import Job, warm_seconds
from experiments.common.results import Row

_CLASSES = 10
_BATCHES = 4
# Of the logits' largest size. Accelerators round a network's products coarsely by default.
ALLOWED_GAP = {"float32": 0.02, "bfloat16": 0.1}


@dataclasses.dataclass(frozen=True)
class Case:
    architecture: str
    side: int
    batch_size: int
    steps: int
    members: int = 1
    strategy: Any = "loop"
    dtype: str = "float32"

    @property
    def model(self) -> Any:
        return cj.models.create(self.architecture, _CLASSES, dtype=self.dtype)

    @property
    def recipe(self) -> cj.training.Recipe:
        return cj.training.Recipe(
            mixup=1.0, epochs=self.steps // _BATCHES, batch_size=self.batch_size, learning_rate=0.01
        )

    @functools.cached_property
    def data(self) -> tuple[np.ndarray, np.ndarray]:
        count = _BATCHES * self.batch_size
        images = np.random.default_rng(0).integers(256, size=(count, self.side, self.side, 3), dtype=np.uint8)
        return images, np.arange(count) % _CLASSES

    def train(self) -> Any:
        options = {"num_members": self.members, "strategy": self.strategy, "progress": False}
        return cj.training.train_ensemble(jax.random.key(0), self.model, *self.data, self.recipe, **options)


def relative_gap(found: Any, expected: Any) -> float:
    found, expected = np.asarray(found, float), np.asarray(expected, float)
    return float(np.abs(found - expected).max() / np.abs(expected).max())


class _Baseline(NamedTuple):
    """What an architecture's first case gave. The later ones predict with its weights, and are compared with it."""

    variables: Any
    logits: np.ndarray
    speeds: Row


def networks(cases: Sequence[Case]) -> list[Job]:
    baselines: dict[str, _Baseline] = {}
    return [Job(dataclasses.asdict(case), functools.partial(_measured, case, baselines)) for case in cases]


def _measured(case: Case, baselines: dict[str, _Baseline]) -> Row:
    key, images = jax.random.key(0), case.data[0]
    training, variables = warm_seconds(case.train)
    if case.architecture in baselines:
        variables = baselines[case.architecture].variables
    predict = cj.parallel.ensemble_predictor(case.model.apply, variables, strategy=case.strategy)
    viewing, views = warm_seconds(
        lambda: cj.tta.view_logits(key, predict, images, batch_size=case.batch_size, progress=False)
    )
    seen = case.members * len(images)
    speeds = {"training": case.recipe.epochs * seen / training, "tta": len(views) * seen / viewing}
    baseline = baselines.setdefault(case.architecture, _Baseline(variables, np.asarray(views[0]), speeds))
    ratios = {f"{name}_ratio": speed / baseline.speeds[name] for name, speed in speeds.items()}
    gap = relative_gap(views[0], baseline.logits)
    return speeds | ratios | {"gap": gap, "passed": bool(np.isfinite(views).all() and gap <= ALLOWED_GAP[case.dtype])}


def fits(names: Sequence[str], rows: int, classes: int) -> list[Job]:
    def timed(name: str) -> Row:
        logits, labels = jax.device_put(synthetic(rows=rows, classes=classes))
        return {"milliseconds": 1000 * warm_seconds(lambda: cj.calibrators.METHODS[name].fit(logits, labels))[0]}

    return [Job({"method": name, "rows": rows, "classes": classes}, functools.partial(timed, name)) for name in names]
