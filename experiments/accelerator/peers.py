"""Our work beside PyTorch's on the same device, and views beside plain forward passes."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import calib_jax as cj
from experiments.accelerator.enrolled import synthetic
from experiments.accelerator.jobs import Job, warm_seconds
from experiments.accelerator.speed import ALLOWED_GAP, Case, relative_gap
from experiments.common.results import Row

_ALPHA = 0.1
_ALLOWED_GAP = 2e-3  # between two answers from the same logits
# On a GPU, the least speed that we aim at, as a multiple of the other side's.
_GOAL_FOR_LOGITS, _GOAL_FOR_NETWORKS, _GOAL_FOR_VIEWS = 3.0, 1.0, 1 / 1.1


def find_pytorch() -> tuple[Any, str]:
    """PyTorch on the kind of device that JAX uses, or None, and a sentence that says which."""
    if importlib.util.find_spec("torch") is None:
        return None, "PyTorch is not installed, so only our side was timed."
    import torch

    from experiments.accelerator.in_pytorch import PyTorch

    backend = jax.default_backend()
    if backend != "cpu" and not (backend == "gpu" and torch.cuda.is_available()):
        return None, f"PyTorch {torch.__version__} cannot use this {backend.upper()}, so only our side was timed."
    device = "cpu" if backend == "cpu" else "cuda"
    return PyTorch(device), f"PyTorch {torch.__version__} ran on the device `{device}`."


@dataclasses.dataclass(frozen=True)
class Contest:
    """Each method gives one row. Both sides start with their inputs on the device, except in training."""

    pytorch: Any
    rows: int
    classes: int
    case: Case  # of one `rahaman_cnn`, which is the network that PyTorch's side has

    def jobs(self) -> list[Job]:
        logits, images = f"{self.rows:,} x {self.classes} logits", f"{len(self.case.data[1]):,} images"
        steps = f"{self.case.steps} steps of {self.case.batch_size} images"
        works: list[tuple[str, str, Callable[[], Row]]] = [
            ("temperature scaling", logits, self._temperature),
            ("ECE", logits, self._ece),
            ("LAC sets", logits, functools.partial(self._sets, "lac")),
            ("APS sets", logits, functools.partial(self._sets, "aps")),
            ("training", steps, self._training),
            ("five fixed views", images, self._views),
            ("five fixed views", images, functools.partial(self._beside_passes, views=cj.augment.flips_and_shifts())),
            ("five random views", images, self._beside_passes),
        ]
        return [Job({"work": work, "size": size}, measure) for work, size, measure in works]

    @functools.cached_property
    def _labelled(self) -> tuple[np.ndarray, np.ndarray]:
        return synthetic(rows=self.rows, classes=self.classes)

    @functools.cached_property
    def _variables(self) -> Any:
        return jax.tree.map(lambda x: np.asarray(x)[0], self.case.train())

    @functools.cached_property
    def _predict(self) -> Callable[[Any], jax.Array]:
        return functools.partial(jax.jit(self.case.model.apply), jax.device_put(self._variables))

    def _temperature(self) -> Row:
        z, y = jax.device_put(self._labelled)
        theirs = self.pytorch and self.pytorch.temperature(*self._labelled)
        return _raced(lambda: float(cj.calibrators.fit_temperature(z, y).temperature), theirs, _GOAL_FOR_LOGITS)

    def _ece(self) -> Row:
        z, y = jax.device_put(self._labelled)
        theirs = self.pytorch and self.pytorch.ece(*self._labelled)
        return _raced(lambda: float(cj.metrics.ece(z, y)), theirs, _GOAL_FOR_LOGITS)

    def _sets(self, score: str) -> Row:
        z, y = jax.device_put(self._labelled)
        theirs = self.pytorch and self.pytorch.sets(*self._labelled, score, _ALPHA)
        return _raced(lambda: cj.conformal.fit(z, y, alpha=_ALPHA, score=score)(z), theirs, _GOAL_FOR_LOGITS)

    def _training(self) -> Row:
        theirs = self.pytorch and self.pytorch.training(self._variables, *self.case.data, self.case.recipe)
        return _raced(self.case.train, theirs, _GOAL_FOR_NETWORKS, allowed=None)

    def _our_views(self, **options: Any) -> Callable[[], jax.Array]:
        key, images = jax.random.key(0), jax.device_put(self.case.data[0])
        options |= {"batch_size": self.case.batch_size, "progress": False}
        return lambda: cj.tta.view_logits(key, self._predict, images, **options)

    def _views(self) -> Row:
        views = cj.augment.flips_and_shifts()
        theirs = self.pytorch and self.pytorch.views(self._variables, self.case.data[0], views, self.case.batch_size)
        return _raced(self._our_views(views=views), theirs, _GOAL_FOR_NETWORKS, allowed=ALLOWED_GAP["float32"])

    def _beside_passes(self, **options: Any) -> Row:
        images = self.case.data[0] / np.float32(255)
        batches = jax.device_put(np.split(images, len(images) // self.case.batch_size))

        def passes() -> list[jax.Array]:
            return [self._predict(batch) for batch in batches for _ in range(5)]

        return _raced(self._our_views(**options), passes, _GOAL_FOR_VIEWS, allowed=None, other="five forward passes")


def _raced(
    ours: Callable[[], Any],
    theirs: Callable[[], Any] | None,
    goal: float,
    *,
    allowed: float | None = _ALLOWED_GAP,
    other: str = "PyTorch",
) -> Row:
    """Both sides' times. Their answers must agree to within the share `allowed`, unless that is None."""
    our_seconds, our_answer = warm_seconds(ours)
    row: Row = {"our_ms": 1000 * our_seconds}
    if theirs is None:
        return row
    their_seconds, their_answer = warm_seconds(theirs)
    row |= {"beside": other, "their_ms": 1000 * their_seconds, "speed_ratio": their_seconds / our_seconds}
    if jax.default_backend() == "gpu":
        row |= {"goal": goal, "goal_met": row["speed_ratio"] >= goal}
    if allowed is None:
        return row
    gap = _gap(np.asarray(our_answer), np.asarray(their_answer.cpu() if hasattr(their_answer, "cpu") else their_answer))
    return row | {"gap": gap, "passed": gap <= allowed}


def _gap(ours: np.ndarray, theirs: np.ndarray) -> float:
    """For sets, the classes that only one side has, as a share of those that PyTorch's side has."""
    return float((ours != theirs).sum() / theirs.sum()) if ours.dtype == bool else relative_gap(ours, theirs)
