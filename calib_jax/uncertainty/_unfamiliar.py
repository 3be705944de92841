"""The parts of an ensemble's uncertainty, and scores for inputs unlike the training set."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from calib_jax._core.checks import all_within, as_logits, as_row_scores, is_concrete, warn
from calib_jax._core.compiling import compiled
from calib_jax._core.guard import on_logits, spoilt_unless
from calib_jax._core.numerics import finite, is_label, materialised, top_class, top_log_odds
from calib_jax._core.sharding import with_automatic_axes
from calib_jax._core.types import Array, ArrayLike

_SCORES = ("confidence", "entropy", "energy", "disagreement")


class Decomposition(NamedTuple):
    total: Array
    aleatoric: Array
    epistemic: Array


class Detection(NamedTuple):
    auroc: Array
    fpr_at_95_tpr: Array
    aupr: Array


def decompose(logits: ArrayLike) -> Decomposition:
    """Split the uncertainty of members [K, N, C] into parts, in nats.

    Returns:
        Three arrays [N]. `.total` is the entropy of their mean probabilities, and `.aleatoric` the mean of their own
        entropies. `.epistemic` is the rest, the mutual information of member and class: it is 0 where they agree.

    Examples:
        >>> parts = cj.uncertainty.decompose([[[0.0, 0.0], [9.0, -9.0]], [[0.0, 0.0], [-9.0, 9.0]]])
        >>> print(parts.aleatoric.round(2), parts.epistemic.round(2))
        [0.69 0.  ] [0.   0.69]

    References:
        Depeweg, Hernández-Lobato, Doshi-Velez and Udluft, Decomposition of uncertainty in Bayesian deep learning, 2018.
    """
    return on_logits(_decompose, as_logits(logits, "K, ..., N, C"), members=True)


def unfamiliarity(logits: ArrayLike, *, score: str = "entropy", members: bool = False) -> Array:
    """A score for each row that tends to be higher for inputs unlike the training set.

    Args:
        logits: [..., C], or with `members` [K, ..., C].
        score: "confidence" is minus the top class's log-odds, which ranks as 1 - confidence and does not round to 0.
            "entropy" is in nats. "energy" is -logsumexp, which needs the network's own logits: that of
            log-probabilities, such as a calibrator's, is always 0. "disagreement" is `decompose`'s `.epistemic`.
        members: the first axis holds them. Their probabilities, or their energies, are averaged.

    Returns:
        Scores [...], one for each row.

    Examples:
        >>> print(cj.uncertainty.unfamiliarity([[0.0, 0.0], [9.0, -9.0]]).round(2))
        [0.69 0.  ]

    References:
        Hendrycks and Gimpel, A baseline for detecting misclassified and out-of-distribution examples, 2017.
        Liu, Wang, Owens and Li, Energy-based out-of-distribution detection, 2020.
    """
    if score not in _SCORES:
        raise ValueError(f"score must be one of {', '.join(_SCORES)}, got {score!r}.")
    if score == "disagreement" and not members:
        raise ValueError("Disagreement is between members: pass logits [K, N, C] and members=True.")
    logits = as_logits(logits, "K, ..., C" if members else "..., C")
    scores = on_logits(_unfamiliarity, logits if members else logits[None], members=True, score=score)
    if score == "energy" and is_concrete(scores) and all_within(scores, -1e-4, 1e-4):
        warn("Every energy is 0, because these are log-probabilities. Pass the network's own logits.")
    return scores


def detection(familiar: ArrayLike, unfamiliar: ArrayLike) -> Detection:
    """How well a score, higher for the unfamiliar, tells two sets of inputs apart. They may have any shapes.

    Returns:
        Three numbers. `.auroc` counts ties as half. `.fpr_at_95_tpr` is the share of the unfamiliar inputs that get
        through the lowest threshold that lets 95% of the familiar ones through. `.aupr` is the area under the
        precision-recall curve, as the average precision with the unfamiliar inputs as the positives. A useless score
        has their share of all inputs as its `.aupr`.

    Examples:
        >>> found = cj.uncertainty.detection([0.1, 0.2, 0.3, 0.4], [0.35, 0.9])
        >>> float(found.auroc), float(found.fpr_at_95_tpr), round(float(found.aupr), 3)
        (0.875, 0.5, 0.833)
    """
    scores = [as_row_scores("familiar", familiar), as_row_scores("unfamiliar", unfamiliar)]
    if is_concrete(scores) and max(x.itemsize for x in scores) > 4:  # float32 would tie what these tell apart
        ranks = np.unique(np.concatenate([np.ravel(x) for x in scores]), return_inverse=True)[1]
        scores = np.split(ranks.astype(np.int32), [scores[0].size])
    return compiled(_detection, *scores)


def _log_probs(logits: Array) -> Array:
    """Finite, and accurate also for a top class whose probability rounds to 1."""
    top = is_label(logits, top_class(logits))
    gaps = finite(logits - materialised(jnp.where(top, logits, 0).sum(axis=-1, keepdims=True)))
    return gaps - materialised(jnp.log1p(jnp.where(top, 0, jnp.exp(gaps)).sum(axis=-1, keepdims=True)))


def _pooled(log_probs: Array) -> Array:
    return _log_probs(materialised(jax.nn.logsumexp(log_probs, axis=0)))


def _entropy(log_probs: Array) -> Array:
    return -jnp.sum(jnp.exp(log_probs) * log_probs, axis=-1)


def _decompose(logits: Array) -> Decomposition:
    log_probs = _log_probs(logits)
    total, aleatoric = _entropy(_pooled(log_probs)), _entropy(log_probs).mean(axis=0)
    return Decomposition(total, aleatoric, jnp.maximum(total - aleatoric, 0))


def _unfamiliarity(logits: Array, *, score: str) -> Array:
    if score == "energy":
        return -jax.nn.logsumexp(logits, axis=-1).mean(axis=0)
    if score == "confidence":
        return -top_log_odds(materialised(_pooled(_log_probs(logits))))
    return _decompose(logits).total if score == "entropy" else _decompose(logits).epistemic


def _detection(familiar: Array, unfamiliar: Array) -> Detection:
    def measure(familiar: Array, unfamiliar: Array) -> Detection:
        known, new = jnp.sort(familiar.ravel()), jnp.sort(unfamiliar.ravel())
        dtype = jnp.promote_types(jnp.result_type(known, new), jnp.float32)
        below = sum(jnp.searchsorted(known, new, side).astype(dtype) for side in ("left", "right"))
        through = new <= known[math.ceil(0.95 * len(known) - 1e-9) - 1]
        caught, false_alarms = (len(x) - jnp.searchsorted(x, new, "left").astype(dtype) for x in (new, known))
        precision = caught / (caught + false_alarms)  # with each unfamiliar input's score as the threshold
        found = Detection(jnp.mean(below) / (2 * len(known)), through.astype(dtype).mean(), precision.mean())
        return spoilt_unless(~(jnp.isnan(known).any() | jnp.isnan(new).any()), found)

    return with_automatic_axes(measure, familiar, unfamiliar)
