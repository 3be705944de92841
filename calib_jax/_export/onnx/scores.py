"""From a graph's input to legal logits, as the library checks them and a file's reader converts them."""

import math
from typing import NamedTuple

import numpy as np

from calib_jax._core.numerics import HUGE
from calib_jax._core.tables import name_key
from calib_jax._export.onnx import numerics as nx
from calib_jax._export.onnx.graph import Tensor, side_by_side, where
from calib_jax.predictions._cutoffs import base_of_logarithm, has_single_score
from calib_jax.predictions._findings import FindingsModel
from calib_jax.predictions._model import Model
from calib_jax.predictions._read.kinds import SLACK
from calib_jax.predictions._read.names import LOGARITHM
from calib_jax.predictions._types import finest_gaps_of

HALF_A_FLOAT32 = 2.0**-24


class Checked(NamedTuple):
    """Logits or log-probabilities [..., N, C], which are harmless zeros in the rows that are `bad` [N, 1]."""

    values: Tensor
    bad: Tensor

    def then(self, values: Tensor) -> "Checked":
        """The next step's result, where a user's own graph may have spoilt further rows."""
        return checked(values, also_bad=self.bad)

    def spoilt(self) -> Tensor:
        return where(self.bad, np.nan, self.values)


def checked(logits: Tensor, leading_axes: int = 0, also_bad: Tensor | None = None) -> Checked:
    """A row is bad if any of its views or members holds NaN or +inf, or -inf alone."""
    bad = (~(logits < np.inf)).any() | ~(logits > -np.inf).any()
    for _ in range(leading_axes):
        bad = bad.any(0).squeeze(0)
    bad = bad if also_bad is None else bad | also_bad
    return Checked(where(bad, 0, logits), bad)


def has_one_column(model: Model) -> bool:
    return has_single_score(model) or model.layout == "confidence"


def from_file(model: Model, scores: Tensor, predicted: Tensor | None) -> Checked:
    """As the reader takes scores [..., N, columns]. A confidence comes with its `predicted` class [N, 1]."""
    classes, scores = len(model.class_names), scores / 100 if model.percent else scores
    is_absent = scores.equals(-np.inf)  # an option that a row lacks, if the model knows of such
    if model.keeps_impossible and model.scores == "probs":
        scores = where(is_absent, 0, scores)
    base = base_of_logarithm(model)
    if base:
        scores = (scores * math.log(base)).exp()
    if predicted is not None:
        logits = _from_confidence(scores, predicted, classes)
    elif model.scores == "logits":
        logits = nx.log_sigmoid(side_by_side(-scores, scores)) if has_single_score(model) else scores
    elif has_single_score(model):
        logits = side_by_side(1 - scores, scores).at_least(0).at_most(1).log()
    else:
        rounded_sum = min(max(0.005 * classes, 0.01), 0.3) + 1e-6  # of probabilities with two decimals
        probs = scores.at_least(0)
        logits = where(abs(scores.sum() - 1) <= rounded_sum, (probs / probs.sum()).log(), np.nan)
    highest = HUGE if model.scores == "logits" else 1 + SLACK
    legal = ~scores.is_nan() if model.scores == "logits" else scores >= -SLACK
    if not (model.scores == "logits" and has_single_score(model)):  # an infinite log-odds is a certainty
        legal &= scores <= highest
    logits = where(legal, where(logits < -HUGE, -np.inf, logits.rounded()), np.nan)
    logits, bad = checked(logits, leading_axes=int(model.num_members > 1))
    floor = logits.max() + (np.array(finest_gaps_of(model)) - math.log(classes)).astype(np.float32)
    is_zero = logits.equals(-np.inf) & ~is_absent if model.keeps_impossible else logits.equals(-np.inf)
    return Checked(where(is_zero, floor.rounded(), logits), bad)


def _from_confidence(confidence: Tensor, predicted: Tensor, classes: int) -> Tensor:
    """The predicted class gets its confidence, and the others share the rest."""
    is_predicted = predicted.equals(np.arange(classes))
    possible = is_predicted.any() & (confidence >= 1 / classes - 0.006)
    confidence = confidence.at_least(1 / classes + 1e-6).at_most(1)
    return where(possible, where(is_predicted, confidence, (1 - confidence) / (classes - 1)).log(), np.nan)


def exact_odds(model: FindingsModel, scores: Tensor, nudge: int = 0) -> Tensor:
    """Of findings [N, L], with NaN for a bad score, which spoils only itself.

    A `nudge` of 1 or -1 gives the most or the least that a float32 may be a rounding of.
    """
    kinds = np.array(model.kinds)
    if (kinds == "logits").all():
        return scores
    if any(LOGARITHM.fullmatch(name_key(name)) for name in model.score_columns):
        raise ValueError("A graph cannot read logarithms of probabilities. Fit the model on probabilities or logits.")
    p = scores / np.where(kinds == "percent", 100, 1)
    nudged = where(p < 1, p * (1 + nudge * HALF_A_FLOAT32), p).at_least(0).at_most(1)
    odds = where((p >= -SLACK) & (p <= 1 + SLACK), nudged.log() - (1 - nudged).log(), np.nan)
    return where(scores.graph.constant(kinds == "logits"), scores, odds)


def with_zeros_raised(model: FindingsModel, odds: Tensor) -> Tensor:
    near_one, near_zero = (gap - math.log(2) for gap in model.finest_gaps)
    return where(odds.equals(-np.inf), near_zero, where(odds.equals(np.inf), -near_one, odds))
