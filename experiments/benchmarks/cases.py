"""The work to time and its inputs. This needs NumPy alone, because the peers' environment imports it too."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Contender(NamedTuple):
    run: Callable[..., Any]  # takes the inputs, and returns once the work is done
    answer: Callable[[Any], Any]  # turns that result into numbers to compare; not timed


@dataclasses.dataclass(frozen=True)
class Case:
    title: str
    work: str
    shape: tuple[int, ...]
    peers: tuple[str, ...]
    tolerance: float = 1e-6  # for the answers
    scales: bool = True  # whether to run it at ten times the size as well

    def inputs(self, scale: int = 1) -> tuple[np.ndarray, ...]:
        rng, shape = np.random.default_rng(0), (scale * self.shape[0], *self.shape[1:])
        if self.work in ("views", "members", "inference", "training"):
            return (rng.random(shape, np.float32),)
        if self.work == "quick":  # noise, over a faint pattern for each class
            labels = rng.integers(10, size=shape[0], dtype=np.int32)
            return 0.8 * rng.random(shape, np.float32) + 0.2 * rng.random((10, *shape[1:]), np.float32)[labels], labels
        # Over-confident logits with about three in four right; method C's members add noise of their own.
        rows = (shape[0], shape[2]) if self.work == "joint" else shape[:-1]
        labels = rng.integers(shape[-1], size=rows, dtype=np.int32)
        logits = rng.standard_normal((*rows, shape[-1]), np.float32)
        logits.reshape(-1, shape[-1])[np.arange(labels.size), labels.ravel()] += np.sqrt(2 * np.log(shape[-1])) + 0.2
        logits *= 4
        return (logits[:, None] + rng.standard_normal(shape, np.float32) if self.work == "joint" else logits), labels


def mean_nll(logits: np.ndarray, labels: np.ndarray, temperature: Any) -> Any:
    """In float64, a thousand rows at a time, to judge every contender's temperature alike."""
    total = np.zeros(logits.shape[:-2])
    for start in range(0, labels.shape[-1], 1000):
        z = logits[..., start : start + 1000, :] / np.asarray(temperature, float)[..., None, None]
        z -= z.max(axis=-1, keepdims=True)
        picked = np.take_along_axis(z, labels[..., start : start + 1000, None], -1)[..., 0]
        total += (np.log(np.exp(z).sum(axis=-1)) - picked).sum(axis=-1)
    return total / labels.shape[-1]


def set_summary(score: str, sets: np.ndarray, labels: np.ndarray) -> list[float]:
    """Coverage, and for LAC, which is not randomised, the mean size."""
    return [sets[np.arange(len(labels)), labels].mean(), sets.sum(axis=1).mean() if score == "lac" else 0]


_SOLVERS = ("torch", "sklearn", "probmetrics")
CASES = {
    "ts_10": Case("TS fit, 10k x 10", "temperature", (10_000, 10), _SOLVERS),
    "ts_100": Case("TS fit, 10k x 100", "temperature", (10_000, 100), _SOLVERS),
    "ts_1000": Case("TS fit, 25k x 1,000", "temperature", (25_000, 1000), _SOLVERS),
    "ts_many": Case("1,500 TS fits on 50 x 10", "temperatures", (1500, 50, 10), ("sklearn",)),
    # The peer stops at the paper's grid, whose temperatures are 7% apart.
    "joint": Case("Method C, 50 draws x 30 members", "joint", (50, 30, 50, 10), ("torch",), 0.04),
    # Two different methods, so their NLLs are only near each other.
    "bayesian_50": Case("Bayesian fit beside SMS, 50 x 10", "bayesian", (50, 10), ("probmetrics",), 0.2),
    "bayesian_200": Case("Bayesian fit beside SMS, 200 x 10", "bayesian", (200, 10), ("probmetrics",), 0.2),
    "bayesian_2000": Case("Bayesian fit beside SMS, 2,000 x 10", "bayesian", (2000, 10), ("probmetrics",), 0.2),
    "bayesian_100": Case("Bayesian fit beside SMS, 2,000 x 100", "bayesian", (2000, 100), ("probmetrics",), 0.2),
    "sms": Case("SMS fit, 2,000 x 10", "sms", (2000, 10), ("probmetrics",), 2e-3),
    "venn_abers": Case("Venn-Abers fit, 10k x 2", "venn_abers", (10_000, 2), ("authors",), 1e-4),
    # relplot gives half weight to confidences at 1, so agreement is judged against the float64 reference.
    "smooth_ece": Case("Smooth ECE, 100k x 10", "smooth_ece", (100_000, 10), ("relplot", "float64"), 1e-4),
    "lac": Case("LAC sets, fit and apply, 50k x 1,000", "lac", (50_000, 1000), ("mapie",), 1e-3, False),
    # Both are randomised, with other draws, so their coverages agree to about three standard errors.
    "aps": Case("APS sets, fit and apply, 50k x 1,000", "aps", (50_000, 1000), ("mapie",), 6e-3, False),
    "raps": Case("RAPS sets, fit and apply, 50k x 1,000", "raps", (50_000, 1000), ("mapie",), 6e-3, False),
    "ets": Case("ETS fit, 10k x 10", "ets", (10_000, 10), ()),
    "ir": Case("IR fit, 10k x 100", "isotonic", (10_000, 100), ("sklearn",), 1e-4),
    "irm": Case("IRM fit, 10k x 100", "shared_isotonic", (10_000, 100), ("sklearn",), 1e-4),
    # torchmetrics drifts in float32, so agreement is judged against the float64 reference.
    "ece_10": Case("ECE, 1M x 10", "ece", (1_000_000, 10), ("torchmetrics", "float64")),
    "ece_1000": Case("ECE, 50k x 1,000", "ece", (50_000, 1000), ("torchmetrics", "float64")),
    # The draws differ, so only the views' mean brightness can agree, to about three standard errors.
    "views_32": Case("TTA views, 256 at 32 px", "views", (256, 32, 32, 3), ("kornia",), 0.015),
    "views_224": Case("TTA views, 32 at 224 px", "views", (32, 224, 224, 3), ("kornia",), 0.04),
    "members": Case("4 members x 5 views, 256 images", "members", (256, 32, 32, 3), ("plain",), 1e-4),
    "inference": Case("ResNet-18 inference, 64 at 64 px", "inference", (64, 64, 64, 3), ("torch",), 1e-3, False),
    "training": Case("ResNet-18 training, 4 x 64 at 64 px", "training", (256, 64, 64, 3), ("torch",), 2e-3, False),
    # The draws differ, so the answer is only whether both sides learn the made-up classes equally well.
    "quick": Case("quick_cnn training, 2 epochs of 10k", "quick", (10_000, 32, 32, 3), ("torch",), 0.05, False),
}
