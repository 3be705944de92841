"""What `evaluate`, `compare` and `monitor` return, and what they all say of the cases and the model."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from calib_jax._core.tables import find_name
from calib_jax._core.weights import effective_size
from calib_jax._core.words import either
from calib_jax.monitoring.monitor import Monitor
from calib_jax.predictions._cutoffs import raw_cutoffs
from calib_jax.predictions._evaluate.resampling import Estimate
from calib_jax.predictions._job.calibrated import Calibrated
from calib_jax.predictions._job.cases import Cases
from calib_jax.predictions._types import Predictions, required_labels

_UNITS = ("lesion", "slide", "visit", "patient", "subject", "participant")


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """What `evaluate`, `compare` and `monitor` return. Print it, or give it to `report.write_html`.

    Attributes:
        summary: every figure, as plain JSON values. It is what the command prints with `--json`.
        logits: the logits [N, C] that were judged, under "before" and with a model "after". From `compare` they are
            under "old" and "new".
        labels: [N].
        monitor: from `monitor`, the `Monitor` after the last case, and otherwise None.
    """

    summary: dict[str, Any] = dataclasses.field(repr=False)
    logits: dict[str, np.ndarray] = dataclasses.field(repr=False)
    labels: np.ndarray = dataclasses.field(repr=False)
    monitor: Monitor | None = dataclasses.field(default=None, repr=False)
    _: dataclasses.KW_ONLY
    _verb: str  # that made it, which names its page
    _text: str
    _table: Sequence[list[str]] = ()
    _findings: Sequence[str] = ()
    _notes: tuple[str, ...] = ()  # from reading
    _rules: tuple[str, ...] = ()  # the decisions, in words
    _figures: Any = dataclasses.field(default=None, repr=False)  # typed, as the verb made them
    _curves: dict[Any, Any] = dataclasses.field(default_factory=dict, repr=False)

    def table(self) -> list[list[str]]:
        """Lay out the metrics with their intervals.

        Returns:
            Rows of text cells: a header, and a row for each metric. From `monitor` there are none.
        """
        return list(self._table)

    def findings(self) -> list[str]:
        """Say whether calibration helped and what each decision did with the cases, or what else the verb found.

        Returns:
            Lines of text. The last says how the figures were measured.
        """
        return list(self._findings)

    def __str__(self) -> str:
        return self._text


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where the cases came from, and what a reader must know of them."""

    files: list[str]
    rows: int
    units: int
    members: int
    scores: str
    group: str | None
    weight_column: str | None
    effective_rows: float
    left_out: dict[str, int]
    doubts: list[str]  # why they cannot show that all is well
    cautions: list[str]  # about how the figures were made

    @classmethod
    def of(cls, predictions: Predictions, cases: Cases, doubts: Sequence[str]) -> "Origin":
        unlabelled = int(np.sum(required_labels(predictions) < 0)) - int(np.sum(cases.labels < 0))
        weightless = predictions.logits.shape[-2] - len(cases.labels) - unlabelled
        left_out = {"without a label": unlabelled, "with a weight of 0": weightless}
        averaged = predictions.num_members > 1 and (
            f"The scores of {predictions.num_members} models were averaged as the members of one ensemble, so no "
            "figure here is any one model's. "
            f"To compare two models, use {either(command='calib-jax compare', python='predictions.compare')}."
        )
        return cls(
            files=[path.name for path in predictions.paths],
            rows=len(cases.labels),
            units=cases.units,
            members=predictions.num_members,
            scores=predictions.scores,
            group=cases.group_column,
            weight_column=cases.weight_column,
            effective_rows=round(float(effective_size(cases.weights)), 6),
            left_out=predictions.left_out | {reason: count for reason, count in left_out.items() if count},
            doubts=list(doubts),
            cautions=[*cases.notes, averaged] if averaged else list(cases.notes),
        )

    @property
    def unit(self) -> str:
        """What a group is, as far as its column's name says."""
        return next((noun for noun in _UNITS if noun in (self.group or "").casefold()), "group")


def as_json(figures: Any) -> Any:
    """Typed figures as plain values. An `Estimate` gives its value, and its ends under "intervals" beside it."""
    if dataclasses.is_dataclass(figures):
        figures = {name: x for name, x in vars(figures).items() if not name.startswith("_")}
    if isinstance(figures, dict):
        intervals = {name: as_json(x[1:]) for name, x in figures.items() if isinstance(x, Estimate)}
        values = {name: as_json(x.value if name in intervals else x) for name, x in figures.items()}
        return values | ({"intervals": intervals} if intervals else {})
    if isinstance(figures, list | tuple):
        return [as_json(each) for each in figures]
    return None if isinstance(figures, float) and not math.isfinite(figures) else figures


def positive_of(model: Calibrated) -> tuple[int, ...]:
    return next(filter(None, [model.positive, *(each._positive for each in model._promising)]), ())


def knows_the_patients(model: Calibrated, predictions: Predictions, cases: Cases) -> bool:
    """Whether the groups are those of the model's promises. Another id may name lesions, not patients."""
    own, columns = model.fitted_on and model.fitted_on.group_column, list(predictions.columns)
    if not own or cases.group_column is None:
        return cases.group_column is not None
    if (position := find_name(own, columns)) is not None:
        return position == find_name(cases.group_column, columns)
    return not cases.notes  # so it was named, and not merely found to repeat


def about_the_model(model: Calibrated) -> dict[str, Any]:
    method, record = model.method or type(model.calibrator).__name__, model.fitted_on
    return {
        "method": method + ("" if model.adaptation is None else ", updated for a new site"),
        "model": {
            "fingerprint": model._fingerprint(),
            "fitted_on": None if record is None else record.as_json() | {"text": str(record)},
        },
        "doubts_when_fitted": list(dict.fromkeys(doubt for each in model._promising for doubt in each.doubts)),
    }


def rules_in_words(model: Calibrated) -> tuple[str, ...]:
    """Each decision's rule and promise."""
    return (*(decision.describe(model.class_names) for decision in model._promising), *raw_cutoffs(model))
