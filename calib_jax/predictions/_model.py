"""What `calib-jax fit` saves: a calibrator, and what it needs to read later files the same way."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import as_logits
from calib_jax._core.frozen import register, static
from calib_jax._core.types import Array, ArrayLike
from calib_jax.conformal import Sets
from calib_jax.predictions._job.calibrated import Calibrated, wrong_and_right
from calib_jax.predictions._job.cases import Cases, FittedOn
from calib_jax.predictions._job.job import Decide, as_deciders, with_new_decisions
from calib_jax.referral import Certificate, Triage
from calib_jax.shift import Adaptation, Reference

_OWN_FIELDS = {Triage: "triage", Certificate: "certificate", Sets: "sets"}


@register("model")
class Model(Calibrated):
    """Call it on logits, [N, C] or for several members [K, N, C], to get calibrated log-probabilities.

    Attributes:
        calibrator: the fit itself.
        certificate: the referral threshold, if one was asked for.
        triage: likewise. It and the other decisions take the model's output.
        sets: the conformal sets, likewise.
        decisions: a list of those three where it has them, and of any others.
        fitted_on: a record of the cases, to print; None if an earlier release saved the model.
        positive: the positions of the classes that must not be missed, if any were named.
        adaptation: what `update` added after the calibrator, if anything.
        method: the calibrator's name.
        class_names: in the order of the logits.
        scores: "logits" or "probs": what the validation file held.
        coverage_by: the column whose values are the strata of its sets, if any.
        keeps_impossible: whether a logit of -inf stays so, as it does if that file's rows had different options.
    """

    calibrator: Any
    certificate: Certificate | None
    method: str = static()
    class_names: tuple[str, ...] = static()
    scores: str = static()
    num_members: int = static()
    score_columns: tuple[str, ...] = static()  # one for a binary score; none if the file had no names
    other_columns: tuple[str, ...] = static()
    finest_gaps: tuple[float, ...] = static(default=())  # below which its validation file held only zeros
    triage: Triage | None = None
    sets: Sets | None = None
    positive: tuple[int, ...] = static(default=())
    decision_share: float = static(default=0.5)  # of the validation rows
    layout: str = static(default="")  # of its validation file: see Source
    percent: bool = static(default=False)
    adaptation: Adaptation | None = None
    reference: Reference | None = None
    site_reference: Reference | None = None
    mean_probs: ArrayLike | None = None
    baseline_units: int = static(default=0)
    other_decisions: tuple[Any, ...] = ()
    fitted_on: FittedOn | None = None
    coverage_by: str | None = static(default=None)
    keeps_impossible: bool = static(default=False)

    @property
    def decisions(self) -> list[Any]:
        ours = (getattr(self, name) for name in _OWN_FIELDS.values())
        return [*(decision for decision in ours if decision is not None), *self.other_decisions]

    @property
    def top_only(self) -> bool:
        return self.layout == "confidence" and len(self.class_names) > 2

    def __call__(self, logits: ArrayLike) -> Array:
        return self._adapted(self._calibrated(logits))

    def with_decision(
        self,
        decision: Decide | Sequence[Decide],
        logits: ArrayLike,
        labels: ArrayLike,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        seed: int = 0,
    ) -> "Model":
        """Fit new decisions on cases other than those that the model was fitted or updated on.

        Args:
            decision: `decision(log_probs, labels)`, such as `partial(referral.certify, max_risk=0.05)`, or a list.
            logits: [N, C], or [K, N, C] for members, before calibration.
            labels: [N] positions in `class_names`.
            groups: [N] patient ids.
            weights: [N], one over each case's chance of having been labelled.
            seed: fixes which cases of a weighted sample are kept.

        Returns:
            A new `Model` with the same calibrator, and these decisions in place of its own.
        """
        cases = Cases.of(as_logits(logits, "..., N, C"), labels, groups, weights)
        return with_new_decisions(self, as_deciders(decision), cases, seed)

    def export(self, *, platforms: Sequence[str] | None = None) -> jax.export.Exported:
        """Export the calibration as one JAX program, as `Pipeline.export` does.

        Returns:
            A `jax.export.Exported` from float32 logits [N, C] or [K, N, C] to log-probabilities [N, C], for any N.
        """
        members = (self.num_members,) if self.num_members > 1 else ()
        logits = jax.ShapeDtypeStruct((*members, *jax.export.symbolic_shape("batch"), len(self.class_names)), "float32")
        return jax.export.export(jax.jit(lambda logits: self(logits)), platforms=platforms)(logits)

    def _with_decisions(self, decisions: Sequence[Any]) -> Self:
        fields: dict[str, Any] = dict.fromkeys(_OWN_FIELDS.values())
        others = []
        for decision in decisions:
            name = _OWN_FIELDS.get(type(decision))
            if name is not None and fields[name] is None:
                fields[name] = decision
            else:
                others.append(decision)
        return dataclasses.replace(self, other_decisions=tuple(others), **fields)

    def _calibrated(self, logits: ArrayLike) -> Array:
        logits = as_logits(logits)
        if self.num_members > 1 and (logits.ndim < 3 or len(logits) != self.num_members):
            raise ValueError(f"logits must have shape [{self.num_members}, N, C], as when fitted, got {logits.shape}.")
        if not self.keeps_impossible:
            return self.calibrator(logits)
        return _without_impossible(self.calibrator(logits), logits)

    def _watched(self, log_probs: np.ndarray) -> np.ndarray:
        return np.asarray(wrong_and_right(log_probs)) if self.top_only else log_probs

    def _share_called(self, position: int) -> str:
        return "confidence" if self.top_only else super()._share_called(position)


@jax.jit
def _without_impossible(log_probs: Array, logits: Array) -> Array:
    impossible = jnp.isneginf(logits).all(axis=tuple(range(logits.ndim - log_probs.ndim)))
    return jax.nn.log_softmax(jnp.where(impossible, -jnp.inf, log_probs))
