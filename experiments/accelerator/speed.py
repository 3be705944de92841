"""Warm throughput of training, TTA and fitting, on random images."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import calib_jax as cj
from experiments.accelerator.enrolled import synthetic
from experiments.common.results import Row

_CLASSES = 10
# Of the logits' largest size. Accelerators round a network's products coarsely by default.
_ALLOWED = {"float32": 0.02, "bfloat16": 0.1}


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


def warm_seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    """The time of a second call, and its result."""
    jax.block_until_ready(work())
    start = time.perf_counter()
    result = jax.block_until_ready(work())
    return time.perf_counter() - start, result


def networks(cases: list[Case]) -> Iterator[Row]:
    """Each case also predicts with the weights of its architecture's first, and should get that one's logits."""
    first: dict[str, tuple[Any, np.ndarray]] = {}
    for case in cases:
        print(f"Timing {case}", flush=True)
        yield dataclasses.asdict(case) | _measured(case, first)


def _measured(case: Case, first: dict[str, tuple[Any, np.ndarray]]) -> Row:
    rng, key, count = np.random.default_rng(0), jax.random.key(0), 4 * case.batch_size
    images, labels = (
        rng.integers(256, size=(count, case.side, case.side, 3), dtype=np.uint8),
        np.arange(count) % _CLASSES,
    )
    recipe = cj.training.Recipe(epochs=case.steps // 4, batch_size=case.batch_size, learning_rate=0.01)
    options = {"num_members": case.members, "strategy": case.strategy, "progress": False}
    training, variables = warm_seconds(
        lambda: cj.training.train_ensemble(key, case.model, images, labels, recipe, **options)
    )
    variables, expected = first.get(case.architecture, (variables, None))
    predict = cj.parallel.ensemble_predictor(case.model.apply, variables, strategy=case.strategy)
    viewing, views = warm_seconds(
        lambda: cj.tta.view_logits(key, predict, images, batch_size=case.batch_size, progress=False)
    )
    logits = np.asarray(views[0])
    first.setdefault(case.architecture, (variables, logits))
    gap = 0.0 if expected is None else float(np.abs(logits - expected).max() / np.abs(expected).max())
    return {
        "training": case.members * recipe.epochs * count / training,
        "tta": case.members * len(views) * count / viewing,
        "gap": gap,
        "passed": bool(np.isfinite(views).all() and gap <= _ALLOWED[case.dtype]),
    }


def fits(names: list[str], rows: int, classes: int) -> Iterator[Row]:
    logits, labels = jax.device_put(synthetic(rows=rows, classes=classes))
    for name in names:
        seconds, _ = warm_seconds(lambda name=name: cj.calibrators.METHODS[name].fit(logits, labels))  # type: ignore[misc]
        yield {"method": name, "rows": rows, "classes": classes, "milliseconds": 1000 * seconds}
