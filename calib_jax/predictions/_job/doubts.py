"""Reasons, in the data themselves, to doubt a guarantee or a figure. Each gives a sentence, or None."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from calib_jax._core.words import class_called
from calib_jax.predictions._job.cases import Cases
from calib_jax.predictions._job.record import FittedOn

_CLOSE_CALL = 0.4  # in logits: 60 to 40
_FEWEST_CLOSE_CALLS, _NO_LUCK = 5, 1e-3
_CLEAR, _WORTH_SAYING = 1e-3, 0.1  # a p-value, and a gap between two cumulative shares
_WEIGHT_THEM = (
    "Label a random sample, or pass --weight-column with a column that holds one over each case's chance of having "
    "been labelled."
)


def labels_are_predictions(log_probs: np.ndarray, labels: np.ndarray) -> str | None:
    """True labels fall on both sides of a cut-off among the cases that lie close to it."""
    if log_probs.shape[1] == 2:
        odds = np.diff(log_probs.clip(-1e4)).ravel()
        is_step = min(luck_of_a_step(odds, labels == 1), luck_of_a_step(-odds, labels == 1)) < _NO_LUCK
    elif is_step := bool((log_probs.argmax(axis=1) == labels).all()):
        runner_up, top = np.partition(log_probs, -2, axis=1)[:, -2:].T
        is_step = np.sum(top - runner_up < _CLOSE_CALL) >= _FEWEST_CLOSE_CALLS
    if not is_step:
        return None
    return (
        "The scores give every label exactly, even in close calls, so the labels look like the model's own "
        "predictions. If they are, nothing here says how it does on the true outcomes."
    )


def luck_of_a_step(odds: np.ndarray, hits: np.ndarray) -> float:
    """If no hit scores below a miss, the chance that true labels would fall so; otherwise 1."""
    if hits.all() or not hits.any() or (top_miss := odds[~hits].max()) > (lowest_hit := odds[hits].min()):
        return 1.0
    cut = (top_miss + lowest_hit) / 2  # rounding can put both labels on it, and such rows say nothing
    below, above = (min(int(np.sum((gap > 0) & (gap < _CLOSE_CALL))), 100) for gap in (cut - odds, odds - cut))
    return 1 / math.comb(below + above, above)


def labels_missing_by_score(
    labelled: np.ndarray, unlabelled: np.ndarray | None, advice: str = _WEIGHT_THEM
) -> str | None:
    """Both are logits [..., N, C]. Their confidence and their last class's score are compared."""
    if unlabelled is None or not unlabelled.size:
        return None
    from scipy.special import log_softmax
    from scipy.stats import ks_2samp

    def scores(logits: np.ndarray) -> np.ndarray:
        log_probs = log_softmax(logits.reshape(-1, *logits.shape[-2:])[0].astype(float), axis=1)
        predicted = log_probs.argmax(axis=1)
        return np.stack([log_probs.max(axis=1), log_probs[:, -1], predicted])

    test = ks_2samp(scores(labelled), scores(unlabelled), axis=1, method="asymp")
    if not ((test.pvalue < _CLEAR) & (test.statistic > _WORTH_SAYING)).any():
        return None
    return (
        f"The {unlabelled.shape[-2]:,} rows without a label score differently from those with one, so the labelled "
        f"cases are no random sample, and no figure or guarantee from them holds for all cases. {advice}"
    )


def rows_were_fitted_on(record: FittedOn | None, cases: Cases, calibrated: np.ndarray) -> str | None:
    """`calibrated` is the calibrator's output for the cases."""
    if record is None:
        return None
    shares = {later.step: later.share_seen(dataclasses.replace(cases, logits=calibrated)) for later in record.later}
    step, share = max(({record.step: record.share_seen(cases)} | shares).items(), key=lambda item: item[1])
    if not share:
        return None
    which = "These cases are" if share > 0.95 else f"About {share:.0%} of these cases are"
    return (
        f"{which} among those that the model was {step} on, so they flatter it and cannot show whether it holds. "
        "Use cases that it has not seen."
    )


def class_left_uncovered(classes: Mapping[str, tuple[float, int]], target: float) -> str | None:
    """About the class that sets clearly fail most, given each one's coverage and rows."""
    failed = [(share, name) for name, (share, rows) in classes.items() if share < target - 0.1 - 1.5 / rows**0.5]
    if not failed:
        return None
    share, name = min(failed)
    return (
        f"Only {share:.1%} of the cases of {class_called(name)} are in their set. "
        "To protect each class, use --coverage-by-class (in Python, by_class=True)."
    )
