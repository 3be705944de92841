"""Noticing labels that are the model's own predictions, from which any promise could be certified.

True labels fall on both sides of a cut-off among the cases that lie close to it. How close is judged by the scores' own
spread as well as by their scale, so that a model that is right and under-confident passes.
"""

from typing import Any

import jax
import numpy as np

from calib_jax._core.backend import summarised
from calib_jax._core.checks import as_numbers, is_concrete
from calib_jax._core.numerics import HUGE

_NO_LUCK = 1e-3
_NO_CONTEST = 30.0  # a gap in the logits; wider ones would only swell the variance
_FIRST_ROWS = 256  # which nearly always hold a mistake, and so spare a pass over the rest


def labels_are_predictions(log_probs: np.ndarray, labels: np.ndarray, looks: int = 1) -> str | None:
    """A sentence if so, for logits [N, C]. The chance of a false alarm is shared between so many `looks`."""
    log_probs = log_probs.clip(-HUGE)
    if log_probs.shape[1] == 2:
        odds = np.diff(log_probs.astype(float)).ravel()
        luck = min(luck_of_a_step(odds, labels == 1), luck_of_a_step(-odds, labels == 1))
    elif (log_probs.argmax(axis=1) == labels).all():
        runner_up, top = np.partition(log_probs, -2, axis=1)[:, -2:].T.astype(float)
        luck = _luck_of_no_mistake(top - runner_up)
    else:
        return None
    if luck >= _NO_LUCK / looks:
        return None
    return (
        "The scores give every label exactly, even in close calls, so the labels look like the model's own "
        "predictions. If they are, nothing here says how it does on the true outcomes."
    )


def luck_of_a_step(odds: np.ndarray, hits: np.ndarray) -> float:
    """If no hit scores below a miss, the chance that true labels would fall so; otherwise 1."""
    if hits.all() or not hits.any() or (top_miss := odds[~hits].max()) > (lowest_hit := odds[hits].min()):
        return 1.0
    cut = (top_miss + lowest_hit) / 2
    return _luck_of_no_mistake(odds[hits] - cut, cut - odds[~hits])


def _luck_of_no_mistake(*sides: np.ndarray) -> float:
    """For cases that lie by these gaps on the right sides of a cut-off.

    Normal scores with a mean gap m and a variance v are right with log-odds of 2 m / v times their gap. The steepest
    such slope counts, and never less than the 1 that the model itself claims.
    """
    # Rounding can put both labels on the cut-off, and such rows say nothing.
    sides = tuple(gaps[(gaps > 0) & (gaps < _NO_CONTEST)] for gaps in sides)
    if not all(map(len, sides)):
        return 1.0
    gaps = np.concatenate(sides)
    within = sum(side.var() * len(side) for side in sides) / len(gaps)
    slopes = [2 * gaps.mean() / (gaps.var() + 1e-30), 2 * np.mean([side.mean() for side in sides]) / (within + 1e-30)]
    return float(np.exp(-np.logaddexp(0, -max(1, *slopes) * gaps).sum()))


def doubt_about_labels(logits: Any, labels: Any, weights: Any, codes: Any) -> str | None:
    """`labels_are_predictions` for checked arrays of any leading shape, with a row of each group. Not if traced."""
    labels, weights = (x if x is None else as_numbers("labels", x) for x in (labels, weights))
    arrays = [x for x in (logits, labels, weights, codes) if x is not None]
    if not is_concrete(arrays) or any(isinstance(x, jax.Array) and not x.is_fully_addressable for x in arrays):
        return None

    def rows(count: int | None) -> tuple[np.ndarray, np.ndarray]:
        scores = summarised(lambda x: x.reshape(-1, x.shape[-1])[:count], logits).astype(float)
        truth = summarised(lambda x: x.ravel()[:count], labels)
        used, group = (x if x is None else summarised(lambda x: x.ravel()[:count], x) for x in (weights, codes))
        kept = np.arange(len(scores)) if used is None else np.flatnonzero(used > 0)
        if count is None and group is not None:
            kept = kept[np.unique(group[kept], return_index=True)[1]]
        return scores[kept], truth[kept]

    return None if _has_a_mistake(*rows(_FIRST_ROWS)) else labels_are_predictions(*rows(None))


def _has_a_mistake(logits: np.ndarray, labels: np.ndarray) -> bool:
    """With two classes, at every cut-off."""
    if logits.shape[1] > 2:
        return bool((logits.argmax(axis=1) != labels).any())
    odds = np.diff(logits.clip(-HUGE)).ravel()
    first, second = odds[labels == 0], odds[labels == 1]
    return bool(len(first) and len(second) and first.max() > second.min() and second.max() > first.min())


def check_true_labels(logits: Any, labels: Any, weights: Any, codes: Any) -> None:
    if doubt := doubt_about_labels(logits, labels, weights, codes):
        raise ValueError(f"{doubt} So nothing can be promised. Pass the true outcomes as labels.")
