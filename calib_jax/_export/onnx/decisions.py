"""The decisions, as claims [N, M] that are never made for a bad row: rule out, rule in, accept, leave a class out.

No other runtime repeats XLA's rounding, and a promise rests on the validation rows that lie just on the safe side of a
threshold. So behind a calibrator each threshold moves towards that side by a `margin`, as a share of its log-odds.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from calib_jax._core.numerics import HUGE
from calib_jax._export.onnx import numerics as nx
from calib_jax._export.onnx.graph import Tensor, side_by_side, where
from calib_jax._export.onnx.scores import exact_odds
from calib_jax.conformal import Sets
from calib_jax.multilabel import RecallSets
from calib_jax.predictions._cutoffs import Cutoff
from calib_jax.predictions._findings import FindingsModel
from calib_jax.referral import Certificate, Triage


def moved(cut: Any, margin: float) -> float:
    return float(cut) + margin * max(abs(float(cut)), 1) if np.isfinite(cut) else float(cut)


def _triage(triage: Triage, log_probs: Tensor, margin: float) -> Tensor:
    odds = nx.log_odds_of(log_probs, np.isin(np.arange(triage.num_classes), triage.positive))
    return side_by_side(odds < moved(triage.low, -margin), odds > moved(triage.high, margin))


def _certificate(certificate: Certificate, log_probs: Tensor, margin: float) -> Tensor:
    if not certificate.by_uncertainty:
        return nx.top_log_odds(log_probs) > moved(certificate.log_odds, margin)
    uncertainty = log_probs.graph.input("uncertainty", np.float32, ["N"]).unsqueeze(-1).astype(np.float64)
    return (nx.finite(-uncertainty) > certificate.log_odds) & ~uncertainty.is_nan()


def _sets(sets: Sets, log_probs: Tensor, margin: float) -> Tensor:
    depths = -nx.finite(nx.below_top(log_probs))
    if sets.score == "lac":
        rest = where(nx.is_top_class(log_probs), 0, nx.flushed((-depths).exp())).sum()
        scores = (depths + nx.log1p(rest).rounded()).rounded()
        scores -= margin * _sensitivity(scores)
    else:
        scores = _adaptive_scores(sets, depths, max(margin, nx.ROUNDING))
    thresholds = np.asarray(sets.thresholds, np.float32)
    limits = thresholds + 8 * nx.ROUNDING * np.abs(thresholds)
    if sets.score != "lac" and sets.class_units is not None:  # an impossible class ranks last
        scores = where(depths < sets.impossible_depth, scores, HUGE)
    left_out = scores > (_for_each_stratum(limits, log_probs) if sets.strata else limits)
    return left_out & (depths > 0) if sets.keep_top_class else left_out


def _for_each_stratum(limits: np.ndarray, rows: Tensor) -> Tensor:
    """The limits of each row's stratum, whose position is an input. One out of range gets every class."""
    stratum = rows.graph.input("stratum", np.int64, ["N"])
    position = where((stratum >= 0) & (stratum < len(limits)), stratum, len(limits))
    return rows.alike(np.vstack([limits, np.full_like(limits[:1], np.inf)])).take(position)


def _unflagged(sets: RecallSets, odds: Tensor, margin: float) -> Tensor:
    return nx.finite(odds) < moved(sets.threshold, -margin)


def _sensitivity(x: Tensor) -> Tensor:
    """How far a small probability, or a large surprise, moves with a relative change of its log-odds."""
    return x * (-x.at_least(1e-300).log()).at_least(1)


def _adaptive_scores(sets: Sets, depths: Tensor, margin: float) -> Tensor:
    """Randomised sets take no draw, and are the largest that any could make them."""
    ordered, classes = depths.sorted(-1), sets.num_classes
    probs = nx.flushed(nx.softmax(-ordered))
    from_here_on = probs.op("CumSum", 1, reverse=1).op("Pad", [0, 0, 0, 1])

    def count(precedes: Callable[[Tensor], Tensor]) -> Tensor:
        none = (depths < 0).astype(np.int64)
        return nx.last_that_passes(lambda n: precedes(_pick(ordered, n - 1)), none, classes, classes + 1)

    rank = count(lambda other: other <= depths)
    deeper = _pick(from_here_on, count(lambda other: other < depths) if sets.randomised else rank).rounded()
    scores = -deeper - margin * _sensitivity(deeper)
    if sets.score == "aps":
        return scores
    return scores + (float(np.float32(sets.penalty)) * (rank - sets.free_classes).at_least(0).astype(float)).rounded()


def _pick(values: Tensor, columns: Tensor) -> Tensor:
    return values.op("GatherElements", columns, axis=-1)


def by_cutoffs(found: list[Cutoff | None], scores: Tensor) -> Tensor:
    """Claims from raw scores [N, 1], made only if they hold for every number that the input may be a rounding of."""

    def claim(cutoff: Cutoff | None) -> Tensor:
        if cutoff is None:
            return scores > np.inf
        return scores < cutoff.edge if cutoff.below else scores > math.nextafter(cutoff.edge, -math.inf)

    return side_by_side(*map(claim, found))


def triage_of_findings(model: FindingsModel, scores: Tensor, margin: float) -> Tensor:
    """0, 1 or 2, as for a single score. NaN passes neither threshold, and so is referred."""
    low = [moved(each.low, -margin) for each in model.triages]
    high = [moved(each.high, margin) for each in model.triages]
    most, least = (exact_odds(model, scores, nudge) for nudge in (1, -1))
    ruled_out, ruled_in = ~most.is_nan() & (nx.finite(most) < low), ~least.is_nan() & (nx.finite(least) > high)
    return 1 - ruled_out.astype(np.int32) + ruled_in.astype(np.int32)


def _outcome(claims: Tensor) -> Tensor:
    ruled_out, ruled_in = (claims.take(side, -1).astype(np.int32) for side in range(2))
    return 1 - ruled_out + ruled_in


class Builder(NamedTuple):
    claims: Callable[[Any, Tensor, float], Tensor]
    answer: Callable[[Tensor], Tensor]  # of the claims
    output: str
    meaning: str
    for_each_class: bool = False


BUILDERS: dict[type, Builder] = {
    Triage: Builder(_triage, _outcome, "triage", "0 to rule out, 1 to refer, 2 to rule in"),
    Certificate: Builder(_certificate, lambda x: x.any().squeeze(-1), "accepted", "true to accept, false to refer"),
    Sets: Builder(_sets, lambda x: ~x, "set", "whether each class is in the set", for_each_class=True),
    RecallSets: Builder(_unflagged, lambda x: ~x, "set", "whether each finding is flagged", for_each_class=True),
}
