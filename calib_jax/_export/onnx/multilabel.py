"""Findings as a graph. Each entry of the scores [N, L] stands alone, so a bad one spoils only itself."""

import functools
import math
import operator

import numpy as np

from calib_jax._core.tables import name_key
from calib_jax._export.onnx import numerics as nx
from calib_jax._export.onnx.decisions import moved
from calib_jax._export.onnx.graph import Tensor, where
from calib_jax.multilabel import SharedScaling
from calib_jax.predictions._findings_model import FindingsModel
from calib_jax.predictions._read.names import LOGARITHM

_HALF_A_FLOAT32 = 2.0**-24


def risks(fitted: SharedScaling, odds: Tensor) -> Tensor:
    z = odds.at_least(-float(fitted.reach)).at_most(float(fitted.reach))
    members = zip(fitted.weights.tolist(), fitted.slopes, fitted.intercepts, strict=True)
    terms = (weight * nx.log_sigmoid(z * slope + intercept).exp() for weight, slope, intercept in members)
    return where(odds.is_nan(), np.nan, functools.reduce(operator.add, terms))


def exact_odds(model: FindingsModel, scores: Tensor, nudge: int = 0) -> Tensor:
    """NaN for a bad score. A `nudge` of 1 or -1 gives the most or the least that a float32 may be a rounding of."""
    if model.scores == "logits":
        return scores
    if any(LOGARITHM.fullmatch(name_key(name)) for name in model.score_columns):
        raise ValueError("A graph cannot read logarithms of probabilities. Fit the model on probabilities or logits.")
    p = scores / 100 if model.percent else scores
    nudged = where(p < 1, p * (1 + nudge * _HALF_A_FLOAT32), p).at_most(1)
    return where((p >= 0) & (p <= 1 + 1e-6), nudged.log() - (1 - nudged).log(), np.nan)


def with_zeros_raised(model: FindingsModel, odds: Tensor) -> Tensor:
    near_one, near_zero = (gap - math.log(2) for gap in model.finest_gaps)
    return where(odds.equals(-np.inf), near_zero, where(odds.equals(np.inf), -near_one, odds))


def triage(model: FindingsModel, scores: Tensor, margin: float) -> Tensor:
    """0, 1 or 2, as for a single score. NaN passes neither threshold, and so is referred."""
    low = [moved(each.low, -margin) for each in model.triages]
    high = [moved(each.high, margin) for each in model.triages]
    most, least = (exact_odds(model, scores, nudge) for nudge in (1, -1))
    ruled_out, ruled_in = ~most.is_nan() & (nx.finite(most) < low), ~least.is_nan() & (nx.finite(least) > high)
    return 1 - ruled_out.astype(np.int32) + ruled_in.astype(np.int32)
