"""Each calibrator in words, and as a formula where it has one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from calib_jax import calibrators, ensembles
from calib_jax.ensembles._pools import NamedPool
from calib_jax.predictions._job.top_label import TopLabel
from calib_jax.shift import Adaptation


class Step(NamedTuple):
    """`formula` takes the logits z, whose softmax is p, to calibrated probabilities.

    `binary` does so for the second of two classes, with its coefficients written in. There p is that class's
    probability, x its log-odds, and z0 and z1 the logits.
    """

    method: str
    formula: str | None = None
    coefficients: dict[str, Any] | None = None
    binary: str | None = None


def steps_of(fitted: Any) -> list[Step]:
    if type(fitted) in DESCRIBERS:
        return DESCRIBERS[type(fitted)](fitted)
    return [Step(f"a method of the user's own ({getattr(fitted, '__name__', type(fitted).__name__)})")]


def _sum(*terms: tuple[Any, str]) -> str:
    parts = [f"{float(factor):.7g}{f' * {term}' if term else ''}" for factor, term in terms if factor]
    return " + ".join(parts).replace("+ -", "- ") or "0"


def _logistic(*terms: tuple[Any, str]) -> str:
    return f"1 / (1 + exp(-({_sum(*terms)})))"


def _tempered(temperature: Any) -> str:
    return f"1 / (1 + exp(-x / {float(temperature):.7g}))"


def _temperature(fitted: Any) -> list[Step]:
    method, temperature = "temperature scaling (Guo et al., 2017)", fitted.temperature
    return [Step(method, "softmax(z / T)", {"T": temperature}, _tempered(temperature))]


def _ensemble_temperature(fitted: calibrators.EnsembleTemperatureScaling) -> list[Step]:
    w, method = fitted.mixture, "ensemble temperature scaling (Zhang, Kailkhura and Han, 2020)"
    binary = _sum((w[0], _tempered(fitted.temperature)), (w[1], "p"), (w[2] / 2, ""))
    formula = f"w[0] * softmax(z / T) + w[1] * p + w[2] / {fitted.num_classes}"
    return [Step(method, formula, {"T": fitted.temperature, "w": w}, binary)]


def _sigmoid(fitted: calibrators.SigmoidScaling) -> list[Step]:
    a, b, c = fitted.a, fitted.b, fitted.c
    # Two classes pose the same problem twice, so that normalising changes nothing.
    mirrored = len(a) == 2 and np.allclose([a[0], b[0], c[0]], [b[1], a[1], -c[1]], rtol=1e-3, atol=1e-4)
    if np.array_equal(a, b):
        binary = _logistic((a[1], "x"), (c[1], "")) if mirrored else None
        formula = "normalised(sigmoid(a * ln(p / (1 - p)) + c))"
        return [Step("Platt scaling (Platt, 1999)", formula, {"a": a, "c": c}, binary)]
    binary = _logistic((a[1], "ln(p)"), (-b[1], "ln(1 - p)"), (c[1], "")) if mirrored else None
    formula = "normalised(sigmoid(a * ln(p) - b * ln(1 - p) + c))"
    return [Step("beta calibration (Kull, Silva Filho and Flach, 2017)", formula, {"a": a, "b": b, "c": c}, binary)]


def _linear(fitted: Any, features: tuple[str, str]) -> str:
    matrix = np.diag(fitted.scale) if np.ndim(fitted.scale) == 1 else fitted.scale
    slopes = matrix[:2, 1] - matrix[:2, 0]
    return _logistic((slopes[1], features[1]), (slopes[0], features[0]), (fitted.bias[1] - fitted.bias[0], ""))


def _affine(fitted: calibrators.AffineScaling) -> list[Step]:
    coefficients = {"W": fitted.scale, "b": fitted.bias}
    if fitted.on_log_probs:
        binary = _linear(fitted, ("ln(1 - p)", "ln(p)"))
        return [Step("Dirichlet calibration (Kull et al., 2019)", "softmax(ln(p) @ W + b)", coefficients, binary)]
    name, times = ("vector", "*") if np.ndim(fitted.scale) == 1 else ("matrix", "@")
    method = f"{name} scaling (Guo et al., 2017)"
    return [Step(method, f"softmax(z {times} W + b)", coefficients, _linear(fitted, ("z0", "z1")))]


def _structured_matrix(fitted: calibrators.StructuredMatrixScaling) -> list[Step]:
    method = "structured matrix scaling (Berta, Holzmüller, Jordan and Bach, 2026)"
    formula = f"softmax(ln((1 - s) * softmax(z / T) + s / {fitted.num_classes}) @ W + b)"
    return [
        Step(method, formula, {"T": fitted.temperature, "s": fitted.smoothing, "W": fitted.scale, "b": fitted.bias})
    ]


def _isotonic(fitted: calibrators.IsotonicRegression) -> list[Step]:
    if fitted.shared:
        return [Step("isotonic regression with one map for all classes (Zhang, Kailkhura and Han, 2020)")]
    return [Step("isotonic regression (Zadrozny and Elkan, 2002)")]


def _histogram(fitted: calibrators.HistogramBinning) -> list[Step]:
    return [Step(f"histogram binning with {fitted.frequency.shape[1]} bins (Zadrozny and Elkan, 2001)")]


def _bayesian(fitted: calibrators.BayesianAverage) -> list[Step]:
    count = np.count_nonzero(fitted.weights.sum(axis=1))
    return [Step(f"Bayesian model averaging (Hoeting et al., 1999) of parametric maps, {count} of which got weight")]


def _adaptation(fitted: Adaptation) -> list[Step]:
    if fitted._changes_nothing:
        return []
    basis = fitted.method if fitted.method in ("labels", "share matching") else f"the {fitted.method} of the classes"
    binary = _logistic((fitted.sharpness, "x"), (fitted.bias[1] - fitted.bias[0], ""))
    coefficients = {"s": fitted.sharpness, "b": fitted.bias}
    return [Step(f"an update for a new site, based on {basis}", "softmax(s * z + b)", coefficients, binary)]


def _pool(pool: NamedPool) -> list[Step]:
    how = {"logit": "mean logit", "trimmed": f"mean probability without the {pool.trim} highest and lowest"}
    return [Step(f"pooling the members by their {how.get(pool.name, f'{pool.name} probability')}")]


def _calibrate_then_pool(fitted: ensembles.CalibrateThenPool) -> list[Step]:
    members = [steps_of(jax.tree.map(lambda x, k=k: x[k], fitted.calibrators)) for k in range(fitted.num_members)]
    each = [
        Step(
            f"{same[0].method} for each member",
            same[0].formula,
            {name: np.stack([(x.coefficients or {})[name] for x in same]) for name in same[0].coefficients or {}},
        )
        for same in zip(*members, strict=True)
    ]
    return each + steps_of(fitted.pool)


def _joint(fitted: ensembles.JointScaling) -> list[Step]:
    method = "scaling all members by one temperature (Rahaman and Thiery, 2021)"
    return [_temperature(fitted)[0]._replace(method=method), *steps_of(fitted.pool)]


def _top_label(fitted: TopLabel) -> list[Step]:
    return [step._replace(method=f"{step.method} of the confidence") for step in steps_of(fitted.calibrator)]


DESCRIBERS: dict[type, Callable[[Any], list[Step]]] = {
    calibrators.TemperatureScaling: _temperature,
    calibrators.EnsembleTemperatureScaling: _ensemble_temperature,
    calibrators.AffineScaling: _affine,
    calibrators.StructuredMatrixScaling: _structured_matrix,
    calibrators.SigmoidScaling: _sigmoid,
    calibrators.HistogramBinning: _histogram,
    calibrators.IsotonicRegression: _isotonic,
    calibrators.VennAbers: lambda _: [Step("a Venn-Abers predictor (Vovk, Petej and Fedorova, 2015)")],
    calibrators.BayesianAverage: _bayesian,
    calibrators.Chain: lambda chain: [step for part in chain.steps for step in steps_of(part)],
    Adaptation: _adaptation,
    TopLabel: _top_label,
    ensembles.CalibrateThenPool: _calibrate_then_pool,
    ensembles.JointScaling: _joint,
    ensembles.PoolThenCalibrate: lambda fitted: steps_of(fitted.pool) + steps_of(fitted.calibrator),
    NamedPool: _pool,
}
