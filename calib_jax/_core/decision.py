"""The contract of a decision. Members with a leading underscore are hooks for the library's own classes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from calib_jax._core.audit import Audit, Promise, Units, audit_promises, without_a_promise
from calib_jax._core.checks import (
    as_labels,
    as_logits,
    as_weights,
    check_range,
    is_concrete,
    raise_for_values,
    warn,
)
from calib_jax._core.frozen import frozen
from calib_jax._core.guard import ROWS
from calib_jax._core.own_labels import doubt_about_labels
from calib_jax._core.types import Array, ArrayLike
from calib_jax._core.weights import group_codes
from calib_jax._core.words import numbered

PER_GROUP = "The promise is per patient, or per whatever else the groups are, such as lesions."
_TEXT = np.dtypes.StringDType()
Figures = dict[str, Any]  # as JSON has them
Limits = dict[str, dict[str, float]]  # such as {"rule out": {"below": 0.02}}


class Judged(NamedTuple):
    """What a decision made of labelled cases."""

    outcomes: np.ndarray  # [N], from `_outcomes`
    counted: np.ndarray  # [N, promises], from `misses`
    missed: np.ndarray
    codes: np.ndarray  # [N], of their groups
    weights: np.ndarray

    def mean(self, values: np.ndarray, among: Any = slice(None)) -> float | None:
        return float(np.average(values[among], weights=self.weights[among])) if len(values[among]) else None


@frozen
class Decision:
    """The base of every rule that makes a promise: a frozen pytree that can be audited, monitored and reported on.

    A subclass lists its arrays as fields, and writes `promises` and `misses`. With `decide` it also works in the
    scikit-learn estimator, and with `columns` it shows in the files that `predictions.write_calibrated` writes. If its
    promises are per patient, give it a static field `grouped` that is True.

    Attributes:
        doubts: sentences about the data that it was fitted on, which are printed with it.
        class_names: for its words, if whatever fitted it knew them.

    Examples:
        >>> class TrustsTheTopClass(cj.Decision):
        ...     def promises(self, class_names=()):
        ...         return [cj.Promise("accuracy", 0.9)]
        ...     def misses(self, logits, labels):
        ...         wrong = (logits.argmax(axis=-1) != labels)[:, None]
        ...         return jnp.ones_like(wrong), wrong
        >>> TrustsTheTopClass().audit([[2.0, 0.0]] * 100, [0] * 70 + [1] * 30).verdict
        'broken'
    """

    doubts: tuple[str, ...] = dataclasses.field(default=(), kw_only=True, metadata={"static": True})
    class_names: tuple[str, ...] = dataclasses.field(default=(), kw_only=True, metadata={"static": True})
    # Whether on one binary score it picks the same cases after any map that keeps their order.
    _needs_order_alone: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        frozen(cls)

    def promises(self, class_names: Sequence[str] = ()) -> Sequence[Promise]:
        """State what it promises. A subclass writes this.

        Args:
            class_names: for the wording. It is empty where the classes have no names.

        Returns:
            A list of `Promise`, in the order of the columns of `misses`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define promises(self, class_names=()).")

    def misses(self, logits: Array, labels: Array) -> tuple[Array, Array]:
        """Say which cases the decision failed. A `Monitor` calls this under `jit`, so write it with `jax.numpy`.

        Args:
            logits: [N, C].
            labels: [N].

        Returns:
            Two boolean arrays [N, promises]. The first says whether a promise is about that case, and the second
            whether the decision failed the case.
        """
        raise NotImplementedError(f"{type(self).__name__} must define misses(self, logits, labels).")

    def decide(self, logits: ArrayLike) -> Array:
        """Decide each case, given logits [..., C] from the same model and calibrator.

        Returns:
            For a triage, integers [...]: 0 to rule out, 1 to refer and 2 to rule in. For a certificate, booleans [...]
            that are True to accept. For sets, booleans [..., C].
        """
        raise NotImplementedError(f"{type(self).__name__} must define decide(self, logits).")

    def columns(self, logits: ArrayLike, class_names: Sequence[str] = ()) -> dict[str, np.ndarray]:
        """Say what it decides for logits [N, C], as `predictions.write_calibrated` writes it.

        Returns:
            The columns [N] of a table, by name. Unless a subclass writes this method, there are none.
        """
        return {}

    def describe(self, class_names: Sequence[str] = ()) -> str:
        """Put the decision into words, with `class_names` in place of the classes' positions.

        Returns:
            The rule and its promise as text, followed by a line for each of its `doubts`.
        """
        decision = jax.device_get(self)
        return "\n".join([decision._in_words(self._named(class_names)), *(f"Caution: {x}" for x in self.doubts)])

    def audit(
        self,
        logits: ArrayLike,
        labels: ArrayLike,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        confidence: float = 0.95,
        **options: Any,
    ) -> Audit:
        """Whether labelled cases that it was not fitted on bear out its promises. Not for use under `jit`.

        It is for one look at a fixed set of cases. To look again as labels arrive, use a `Monitor`.

        Args:
            logits: [N, C], from the same model and calibrator. N may be any leading shape.
            labels: [N].
            groups: [N] patient ids. A promise per patient is counted in patients, and has no verdict without them. One
                per case is still counted in cases, and its interval allows for a patient's cases being alike.
            weights: [N], one over each case's chance of having been labelled. Weight 0 leaves a row out.
            confidence: with which the intervals of all its promises hold together.
            options: what the decision needs to decide, such as `uncertainty`, `key` or `strata`.

        Returns:
            An `Audit`, whose `.verdict` is "met", "not shown" or "broken". It is "not shown" for labels that are the
            model's own predictions.
        """
        check_range("confidence", confidence, 0.5, 1 - 1e-9)
        logits = np.asarray(as_logits(logits, ROWS))
        shape, classes = logits.shape[:-1], logits.shape[-1]
        labels, weights = np.asarray(as_labels(labels, shape)), as_weights(weights, shape)
        raise_for_values(logits, labels, weights)
        weights = np.ones(labels.size) if weights is None else np.asarray(weights, float).ravel()
        per_patient = self._is_per_patient
        units = Units(group_codes(groups, shape), weights, per_patient, unnamed=per_patient and groups is None)
        if doubt := doubt_about_labels(logits, labels, weights, units.codes):
            unjudged = without_a_promise("patient" if per_patient else "case")
            return dataclasses.replace(unjudged, _sentence=f"Not shown. {doubt}")
        used = weights > 0
        logits = np.where(used[:, None], logits.reshape(-1, classes), np.zeros((), logits.dtype))
        counted, missed = self._checked_misses(logits, np.where(used, labels.ravel(), 0).astype(np.int32), **options)
        return self._audited(np.asarray(counted), np.asarray(missed), units, confidence)

    def __str__(self) -> str:
        return self._explained(()) if self._is_one_at_hand() else repr(self)

    def _explained(self, class_names: Sequence[str]) -> str:
        return "\n".join(filter(None, [self.describe(class_names), self._warning(self._named(class_names))]))

    # What it is. A user's class may have the fields `grouped`, `certified` and `num_classes`, and need not.

    @property
    def _kind(self) -> str:
        """Its name in an evaluation."""
        return type(self).__name__

    @property
    def _is_per_patient(self) -> bool:
        return bool(getattr(self, "grouped", False))

    @property
    def _is_certified(self) -> bool:
        return bool(getattr(self, "certified", True))

    @property
    def _classes(self) -> int:
        """How many it was fitted on, or 0 if it does not know."""
        return getattr(self, "num_classes", 0)

    @property
    def _positive(self) -> tuple[int, ...]:
        """The classes that it was told not to miss."""
        return ()

    @property
    def _strata(self) -> tuple[str, ...]:
        """The names of those within which it keeps its promise."""
        return ()

    @property
    def _holds_at_any_prevalence(self) -> bool:
        return False

    def _may_sacrifice(self, positive: Sequence[int]) -> bool:
        """Whether its promise is known to allow missing nearly all of these classes."""
        return False

    def _is_one_at_hand(self) -> bool:
        """Whether its values can be read as those of one decision: it is neither traced nor a batch."""
        return is_concrete(self)

    def _named(self, class_names: Sequence[str]) -> Sequence[str]:
        return tuple(class_names) or self.class_names or numbered(self._classes)

    # What it says of itself.

    def _in_words(self, names: Sequence[str]) -> str:
        return f"{type(self).__name__} promises: {'; '.join(map(str, self.promises(names)))}."

    def _warning(self, names: Sequence[str]) -> str | None:
        return None

    def _warning_on(self, log_probs: np.ndarray, labels: np.ndarray, names: Sequence[str], strata: Any) -> str | None:
        """What only the cases that it was fitted on can show."""
        return None

    def _warn(self, class_names: Sequence[str] = ()) -> None:
        message = jax.device_get(self)._warning(self._named(class_names)) if self._is_one_at_hand() else None
        if message:
            warn(message)

    def _claim_names(self, names: Sequence[str]) -> list[str]:
        """What it can say of a case, such as "rule out", if thresholds decide that. Saying nothing is always safe."""
        return []

    def _claims(self, log_probs: np.ndarray) -> np.ndarray:
        """Whether it makes each of them, [N, claims]."""
        raise NotImplementedError

    def _columns_of_claims(self, first: np.ndarray, second: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Its columns for two classes, given whether each of its two claims is made [N]."""
        raise NotImplementedError

    def _limits(self, names: Sequence[str]) -> tuple[Limits, str]:
        """Its claims' thresholds on the calibrated scale, rounded to the safe side, and a sentence that states them."""
        raise NotImplementedError

    # What it makes of cases.

    def _with_strata(self, strata: Any) -> dict[str, Any]:
        """The keywords that tell it each row's stratum, if it needs that, in a form that can enter `jit`."""
        return {}

    def _columns_referring(
        self, log_probs: np.ndarray, names: Sequence[str], referred: np.ndarray, strata: Any = None
    ) -> dict[str, np.ndarray]:
        """Its `columns`, with nothing decided for the rows that are `referred`, booleans [N]."""
        columns = {
            name: np.asarray(x) for name, x in self.columns(log_probs, names, **self._with_strata(strata)).items()
        }
        if not referred.any():
            return columns
        undecided = {name: self._undecided(names).get(name, "refer") for name in columns}
        return {
            name: np.where(referred, undecided[name], x.astype(_TEXT) if isinstance(undecided[name], str) else x)
            for name, x in columns.items()
        }

    def _undecided(self, names: Sequence[str]) -> dict[str, Any]:
        """The cells of a case of which nothing can be said, in the columns where that is not "refer"."""
        return {}

    def _outcomes(self, log_probs: np.ndarray, **options: Any) -> np.ndarray:
        """What its figures need to know of each case [N], besides its misses."""
        return np.zeros(len(log_probs), int)

    def _settings(self, names: Sequence[str]) -> Figures:
        """Without any, an evaluation has its audit and no further figures."""
        return {}

    def _figures(self, cases: Judged, confidence: float) -> Figures:
        """Shares are of cases, with any weights. Counts are of rows."""
        return {}

    def _figures_in_words(self, overall: Figures, by_class: Mapping[str, Figures]) -> list[str]:
        """`overall` has its settings too, and each class that occurs has its number of "rows" too."""
        return []

    def _checked_misses(self, logits: Any, labels: Any, **options: Any) -> tuple[Any, Any]:
        counted, missed = self.misses(logits, labels, **options)
        if np.ndim(counted) != 2 or len(counted) != len(labels) or np.shape(missed) != np.shape(counted):
            raise ValueError(
                f"{type(self).__name__}.misses must return two arrays [{len(labels)}, promises], "
                f"got {np.shape(counted)} and {np.shape(missed)}."
            )
        return counted != 0, missed != 0

    def _audited(
        self, counted: np.ndarray, missed: np.ndarray, units: Units, confidence: float, names: Sequence[str] = ()
    ) -> Audit:
        if not self._is_certified:
            return without_a_promise("patient" if units.per_patient else "case")
        promises = self.promises(self._named(names))
        if len(promises) != counted.shape[1]:
            raise ValueError(f"{type(self).__name__}.misses must have a column for each of its promises.")
        return audit_promises(promises, counted, missed, units, confidence)
