"""What `predictions.Model` and `Pipeline` have in common, and the calibrator for a confidence alone."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import raise_for_values
from calib_jax._core.frozen import fields_of, parts, register, static
from calib_jax._core.guard import on_logits
from calib_jax._core.numerics import is_label, top_class, top_log_odds
from calib_jax._core.padding import padded_count
from calib_jax._core.types import Array, ArrayLike
from calib_jax._core.words import class_called, numbered
from calib_jax.base import Calibrator, Decision, field_values
from calib_jax.ensembles._pools import by_value, mean_pool
from calib_jax.predictions._job.cases import Cases, FittedOn
from calib_jax.shift import Adaptation, Reference
from calib_jax.storage import identify


@register("top_label")
class TopLabel(Calibrator):
    """A `.calibrator` of (wrong, right). The top class stays, and the others share what it leaves."""

    calibrator: Any
    least: float = static()  # the confidence below which another class would be on top

    def apply(self, logits: Array) -> Array:
        wrong, right = jnp.split(self.calibrator(_wrong_and_right(logits)), 2, axis=-1)
        wrong = jnp.minimum(wrong, jnp.log1p(-self.least)) - jnp.log(logits.shape[-1] - 1)
        return jnp.where(is_label(logits, top_class(logits)), jnp.maximum(right, jnp.log(self.least)), wrong)


def wrong_and_right(logits: ArrayLike) -> Array:
    """[N, 2]: the log-probabilities that the top class is wrong, and that it is right."""
    return on_logits(_wrong_and_right, logits)


def _wrong_and_right(logits: Array) -> Array:
    odds = top_log_odds(logits)
    return jax.nn.log_sigmoid(jnp.stack([-odds, odds], axis=-1))


_SCORES_AT_ONCE = 2**15  # few enough to stay in the CPU cache


class Calibrated:
    """A calibrator, then any adaptation, then decisions. Subclasses declare these as the fields that they store."""

    calibrator: Any
    method: str
    class_names: tuple[str, ...]
    positive: tuple[int, ...] = ()
    coverage_by: str | None = None
    view_weights: tuple[float, ...] = ()
    finest_gaps: tuple[float, ...] = ()
    decision_share: float  # of the rows that it was fitted on
    fitted_on: FittedOn | None
    adaptation: Adaptation | None
    reference: Reference | None  # of the calibrator's output on those rows
    site_reference: Reference | None  # the same at the site of the adaptation
    mean_probs: ArrayLike | None  # of the whole output, at the later of the two
    baseline_units: int  # the rows or groups behind that mean; 0 if it was stated

    @property
    def decisions(self) -> list[Any]:
        raise NotImplementedError

    @property
    def _promising(self) -> list[Decision]:
        """Those of its decisions that make a promise: `decision=` may return any object."""
        return [each for each in self.decisions if isinstance(each, Decision)]

    def _with_decisions(self, decisions: Sequence[Any]) -> Self:
        """With these in place of its own."""
        raise NotImplementedError

    def _calibrated(self, logits: ArrayLike) -> Array:
        """The calibrator's output, before any adaptation."""
        raise NotImplementedError

    def _watched(self, log_probs: np.ndarray) -> np.ndarray:
        """The part of the output that means something, for the tests of drift."""
        return log_probs

    def _share_called(self, position: int) -> str:
        """What a column of that part is."""
        return f"probability of {class_called(self._names(position + 1)[position])}"

    def _names(self, classes: int) -> tuple[str, ...]:
        return self.class_names or numbered(classes)

    def _adapted(self, calibrated: Any) -> Any:
        return calibrated if self.adaptation is None else self.adaptation(calibrated)

    def _outputs(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The output before and after any adaptation, on the host, in bounded memory."""
        calibrated = in_blocks(self._calibrated, logits)
        return calibrated, calibrated if self.adaptation is None else in_blocks(self.adaptation, calibrated)

    def _recording(self, step: str, calibrated: Cases | None) -> Self:
        """With these labelled cases, or none, on record for a later step. An update replaces all later steps."""
        if self.fitted_on is None:
            return self
        kept = [record for record in self.fitted_on.later if record.step == "updated" != step]
        added = [] if calibrated is None else [FittedOn.of(calibrated, self.class_names, step=step)]
        return dataclasses.replace(self, fitted_on=dataclasses.replace(self.fitted_on, later=(*kept, *added)))  # type: ignore[type-var]

    def _unusual_settings(self) -> list[Any]:
        """What changes results and is no array. Defaults are left out, so that a stored model keeps its fingerprint."""
        usual = {"pool": by_value(mean_pool), "keep_top_class": False}
        return [x for part in parts(self) for name, x in fields_of(part).items() if name in usual and x != usual[name]]

    def _fingerprint(self) -> str:
        """It differs between any two that give other results."""
        digest = hashlib.sha256(repr((self.class_names, self.view_weights)).encode())
        digest.update("".join(map(identify, self._unusual_settings())).encode())
        for leaf in field_values((self.calibrator, self.adaptation, self.decisions)):
            digest.update(np.asarray(leaf).tobytes() if np.asarray(leaf).dtype != object else b"")
        return digest.hexdigest()[:12]


def in_blocks(function: Callable[[np.ndarray], Array], logits: np.ndarray) -> np.ndarray:
    """`function` of logits [..., N, C], row by row. A calibrator's intermediates are several times its input."""
    rows = logits.shape[-2]
    at_once = padded_count(max(_SCORES_AT_ONCE * rows // logits.size, 1), 0)
    try:
        return np.concatenate([function(block) for block in np.array_split(logits, -(-rows // at_once), axis=-2)])
    except ValueError:
        raise_for_values(logits)  # which counts the rows from the first block's
        raise
