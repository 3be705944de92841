"""What `calib-jax fit` saves: a calibrator, and what it needs to read later files the same way."""

from typing import Any

from calib_jax._core.checks import as_logits
from calib_jax._core.frozen import register, static
from calib_jax._core.types import Array, ArrayLike
from calib_jax.conformal import Sets
from calib_jax.referral import Certificate, Triage
from calib_jax.shift import Adaptation, Reference


@register("model")
class Model:
    """Call it on logits, [N, C] or for several members [K, N, C], to get calibrated log-probabilities.

    Attributes:
        calibrator: the fit itself.
        certificate: the referral threshold, if one was asked for.
        triage: likewise. It and the other decisions take the model's output.
        sets: the conformal sets, likewise.
        positive: the positions of the classes that must not be missed, if any were named.
        adaptation: what `update` added after the calibrator, if anything.
        method: the calibrator's name.
        class_names: in the order of the logits.
        scores: "logits" or "probs": what the validation file held.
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
    reference: Reference | None = None  # of the calibrator's output on the validation set
    site_reference: Reference | None = None  # the same at the site of the adaptation
    mean_probs: ArrayLike | None = None  # of the model's output, at the later of the two
    baseline_units: int = static(default=0)  # the rows or groups behind that mean; 0 if it was stated

    @property
    def decisions(self) -> list[Any]:
        return [decision for decision in (self.triage, self.certificate, self.sets) if decision is not None]

    @property
    def top_only(self) -> bool:
        return self.layout == "confidence" and len(self.class_names) > 2

    def __call__(self, logits: ArrayLike) -> Array:
        return self._adapted(self._calibrated(logits))

    def _calibrated(self, logits: ArrayLike) -> Array:
        logits = as_logits(logits)
        if self.num_members > 1 and (logits.ndim < 3 or len(logits) != self.num_members):
            raise ValueError(f"logits must have shape [{self.num_members}, N, C], as when fitted, got {logits.shape}.")
        return self.calibrator(logits)

    def _adapted(self, calibrated: Array) -> Array:
        return calibrated if self.adaptation is None else self.adaptation(calibrated)
