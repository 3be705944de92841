"""What `calib-jax fit` saves: a calibrator, and what it needs to read later files the same way."""

from typing import Any

from calib_jax._core.checks import as_logits
from calib_jax._core.frozen import register, static
from calib_jax._core.types import Array, ArrayLike
from calib_jax.conformal import Sets
from calib_jax.referral import Certificate, Triage


@register("model")
class Model:
    """Call it on logits, [N, C] or for several members [K, N, C], to get calibrated log-probabilities.

    Attributes:
        calibrator: the fit itself.
        certificate: the referral threshold, if one was asked for.
        triage: likewise. It and the other decisions take the model's output.
        sets: the conformal sets, likewise.
        positive: the positions of the classes that must not be missed, if any were named.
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

    def __call__(self, logits: ArrayLike) -> Array:
        logits = as_logits(logits)
        if self.num_members > 1 and (logits.ndim < 3 or len(logits) != self.num_members):
            raise ValueError(f"logits must have shape [{self.num_members}, N, C], as when fitted, got {logits.shape}.")
        return self.calibrator(logits)
