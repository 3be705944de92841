"""Every fit, metric, pool and decision, found from the public names, in one form. The tests use them too."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import calib_jax as cj

MODULES = (cj.calibrators, cj.metrics, cj.ensembles, cj.referral, cj.shift)
NOT_PURE = ("fit_feature_reference", "fit_temperature_streamed")  # Python loops over batches
# A value for each argument that has no default.
REQUIRED: dict[str, Any] = {"trim": 1, "thresholds": np.array([0.3, 0.7], np.float32), "max_risk": 0.9}
REQUIRED |= {"positive": 1, "min_sensitivity": 0.2, "min_specificity": 0.1, "alpha": 0.2}
# What a result can do with new logits.
ROW_METHODS = ("__call__", "accepts", "decide")
# Their solver stops where float32 no longer sees the loss fall, which another order of sums moves.
LOOSE = ("fit_vector", "fit_matrix", "fit_dirichlet", "fit_structured_matrix")
Inputs = tuple[np.ndarray, np.ndarray]


def synthetic(seed: int = 0, rows: int = 120, classes: int = 4, temperature: float = 2.0) -> Inputs:
    """Logits that are over-confident by `temperature`, and their labels."""
    rng = np.random.default_rng(seed)
    truth = 1.5 * rng.normal(size=(rows, classes))
    labels = (truth + rng.gumbel(size=truth.shape)).argmax(axis=1)
    return (temperature * truth).astype(np.float32), labels.astype(np.int32)


def members(seed: int = 0, count: int = 5, **options: Any) -> Inputs:
    logits, labels = synthetic(seed, **options)
    noise = np.random.default_rng(seed + 1).normal(size=(count, *logits.shape))
    return (logits + noise).astype(np.float32), labels


@dataclasses.dataclass(frozen=True)
class Entry:
    name: str
    function: Callable
    takes_members: bool = False

    @property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def inputs(self, seed: int = 0, rows: int = 120, classes: int = 4) -> Inputs:
        return members(seed, 3, rows=rows, classes=classes) if self.takes_members else synthetic(seed, rows, classes)

    def call(self, logits: Any, labels: Any, **options: Any) -> Any:
        required = {name: value for name, value in REQUIRED.items() if name in self.parameters}
        if "weights" in self.parameters:  # with them, other calls' compilations serve here too
            required["weights"] = np.ones(labels.shape, np.float32)
        return self.function(logits, *([labels] if "labels" in self.parameters else []), **required | options)

    def by_row(self, logits: Any, labels: Any, **options: Any) -> Callable | None:
        """What it offers that works row by row, as a function of logits, or None."""
        if "labels" not in self.parameters and "weights" not in self.parameters:
            return functools.partial(self.call, labels=None)
        result = self.call(logits, labels, **options)
        if isinstance(result, cj.shift.Reference):  # at a site that has shifted beyond doubt
            classes = logits.shape[-1]
            shifted = 0.3 * logits + 4.0 * (np.arange(classes) == 0).reshape((1,) * (logits.ndim - 1) + (-1,))
            return result.adapt(shifted, shares=np.full(classes, 1 / classes))
        return next((getattr(result, name) for name in ROW_METHODS if hasattr(result, name)), None)

    def answer(self, logits: Any, labels: Any, **options: Any) -> Any:
        """Floats to compare: the result, or what it makes of other rows."""
        if (use := self.by_row(logits, labels, **options)) is None:
            result = self.call(logits, labels, **options)
        else:
            result = use(0.9 * logits + 0.1 * logits[..., ::-1])
            result = jnp.exp(result) if jnp.issubdtype(result.dtype, jnp.floating) else result
        return jax.tree.map(lambda x: x.astype(logits.dtype), result)

    @property
    def tolerance(self) -> float:
        return 5e-3 if self.name in LOOSE else 2e-4


def totals(logits: Any, labels: Any, *, weights: Any = None) -> Any:
    return cj.metrics.Totals.empty(logits.shape[-1]).update(logits, labels, weights=weights).compute()


def in_pairs(decide: Callable, **options: Any) -> Callable:
    """With groups of two rows."""
    return lambda logits, labels: decide(
        logits, labels, groups=np.arange(labels.size).reshape(labels.shape) // 2, **options
    )


def as_findings(logits: Any, labels: Any) -> jax.Array:
    """Labels of 0 and 1 in the shape of the logits: every second finding, from the first or the second."""
    return labels[..., None] % 2 == (np.arange(logits.shape[-1]) % 2).reshape((1,) * labels.ndim + (-1,))


def multilabel_fit(logits: Any, labels: Any, *, weights: Any = None) -> Callable:
    fitted = cj.multilabel.fit(logits, as_findings(logits, labels), weights=weights)
    return lambda logits: jax.nn.log_sigmoid(fitted(logits))


def multilabel_sets(logits: Any, labels: Any) -> Any:
    rows = (-1, logits.shape[-1])
    return cj.multilabel.fit_sets(logits.reshape(rows), as_findings(logits, labels).reshape(rows), max_missed=0.3)


def within_strata(logits: Any, labels: Any) -> Callable:
    """The strata are traced wherever the logits are."""
    sets = cj.conformal.fit(logits, labels, alpha=0.2, strata=1 * (logits[..., 0] > 0), num_strata=2)
    return lambda logits: sets(logits, strata=1 * (logits[..., 0] > 0))


def on_soft_labels(function: Callable) -> Callable:
    def call(logits: Any, labels: Any, *, weights: Any = None) -> Any:
        shares = 0.8 * jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype) + 0.2 / logits.shape[-1]
        return function(logits, shares, weights=weights)

    return call


def decomposed(logits: Any) -> jax.Array:
    return jnp.stack(
        [*cj.uncertainty.decompose(logits), cj.uncertainty.unfamiliarity(logits, score="confidence", members=True)], -1
    )


ENTRIES = [
    Entry(name, function, takes_members=module is cj.ensembles)
    for module in MODULES
    for name in module.__all__
    if inspect.isfunction(function := getattr(module, name)) and name not in NOT_PURE
]
ENTRIES += [
    Entry("totals", totals),
    Entry("certify_groups", in_pairs(cj.referral.certify, max_risk=0.9)),
    Entry("certify_triage_groups", in_pairs(cj.referral.certify_triage, positive=0, min_sensitivity=0.2)),
    Entry("conformal", cj.conformal.fit),
    Entry("conformal_aps", functools.partial(cj.conformal.fit, score="aps")),
    Entry("conformal_raps_groups", in_pairs(cj.conformal.fit, alpha=0.2, score="raps", by_class=True)),
    Entry("conformal_strata", within_strata),
    Entry("conformal_multilabel_sets", multilabel_sets),
    Entry("multilabel_fit", multilabel_fit),
    Entry("soft_temperature", on_soft_labels(cj.calibrators.fit_temperature)),
    Entry("decompose", decomposed, takes_members=True),
]
