"""A model's thresholds on the raw scale of its file's single binary score.

A decision is taken apart into claims, such as "rule out" or "accept as class 1". Not making a claim is always the safe
side. A claim has a cut-off if the scores for which it is made reach from one end of the scale to one point.
"""

import dataclasses
import decimal
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit

from calib_jax._core.frozen import is_builtin
from calib_jax._core.tables import name_key
from calib_jax.predictions._job.calibrated import Calibrated
from calib_jax.predictions._model import Model
from calib_jax.predictions._read import names
from calib_jax.predictions._read.kinds import to_logits, with_zeros_raised
from calib_jax.predictions._types import finest_gaps_of

_DIGITS = 6
_AT_ONCE = 2048  # scores, so that one compilation serves every call
_STEPS_BACK = 8  # of a search, because rounding makes a claim flicker just before it ends
_FLICKER = 2e-3  # the widest such stretch, as a share of the log-odds


class AmbiguousCutoffError(ValueError):
    pass


def has_single_score(model: Model) -> bool:
    """Whether each member gave one number a case, which stands for the second of two classes."""
    named = len(model.score_columns) == 1 or model.layout in ("members", "single")
    return named and len(model.class_names) == 2 and model.layout != "confidence"


def kind_of_score(model: Model) -> str:
    return "log-odds" if model.scores == "logits" else "percentage" if model.percent else "probability"


def base_of_logarithm(model: Model) -> float | None:
    """If the reader took the one column of scores for the logarithm of a probability."""
    matches = [names.LOGARITHM.fullmatch(name_key(name)) for name in model.score_columns]
    is_one_column = has_single_score(model) or model.layout == "confidence"
    if not (is_one_column and model.scores == "probs" and matches and all(matches)):
        return None
    return next((float(match["base"]) for match in matches if match and match["base"]), math.e)


@dataclasses.dataclass(frozen=True)
class RawScale:
    """The single score of a model without members, in the units of its file."""

    model: Model

    @classmethod
    def of(cls, model: Any) -> "RawScale | None":
        return cls(model) if isinstance(model, Model) and has_single_score(model) and model.num_members == 1 else None

    @property
    def name(self) -> str:
        if not self.model.score_columns:
            return f"the raw {kind_of_score(self.model)}"
        if base_of_logarithm(self.model):
            return f"the raw probability (of which {self.model.score_columns[0]!r} is the logarithm)"
        return f"the raw score {self.model.score_columns[0]!r}"

    @property
    def certainty(self) -> float:
        """The highest score that there is."""
        return math.inf if self.model.scores == "logits" else 100.0 if self.model.percent else 1.0

    @property
    def extremes(self) -> np.ndarray:
        """The scores of probability 0 and 1. They are read as rounded ones, so their neighbours can lie beyond them."""
        return np.array([-math.inf if self.model.scores == "logits" else 0, self.certainty])

    def grid(self) -> np.ndarray:
        """Ascending scores between the extremes, close enough to show every rise and fall of the map."""
        log_odds = np.concatenate([np.linspace(-36, 36, 2880), logit(np.linspace(0, 1, 2050)[1:-1])])
        if self.model.scores == "logits":
            widest = max(100, -min(finest_gaps_of(self.model)))
            sizes = np.geomspace(1e-6, 10.0 ** math.ceil(math.log10(10 * widest)), 600)
            return np.unique([*log_odds, *sizes, *-sizes])
        ordinary = self.certainty * expit(log_odds)
        return np.unique([*np.geomspace(1e-300, ordinary.min(), 1200)[:-1], *ordinary, np.nextafter(self.certainty, 0)])

    def log_odds(self, scores: Any) -> Any:
        return scores if self.model.scores == "logits" else logit(scores / self.certainty)

    def through(self, function: Callable[[np.ndarray], Any], scores: np.ndarray) -> np.ndarray:
        """`function` of the model's output, for scores that are read as a file's would be."""
        logits = to_logits(scores[:, None] / (100 if self.model.percent else 1), self.model.scores)
        logits = with_zeros_raised(logits, finest_gaps_of(self.model))
        blocks = np.resize(logits, (-(-len(scores) // _AT_ONCE), _AT_ONCE, 2))
        return np.concatenate([function(np.asarray(self.model(block))) for block in blocks])[: len(scores)]


def rounded(score: float, *, down: bool, certainty: float = 1) -> float:
    """Round to six digits, counted from 0 or from `certainty`, whichever is nearer. For log-odds that is infinite."""
    if score == 0 or math.isinf(score):
        return score
    least = 1e-3 if math.isinf(certainty) else 1e-9 * score
    size = max(min(abs(score), certainty - score), least)
    step = decimal.Decimal(10) ** (math.floor(math.log10(size)) + 1 - _DIGITS)
    return float(decimal.Decimal(score).quantize(step, decimal.ROUND_FLOOR if down else decimal.ROUND_CEILING))


class Cutoff(NamedTuple):
    """A claim is made for scores below an edge, or else for those at or above it."""

    below: bool
    edge: float  # as exactly as floats allow
    stated: float | None  # rounded to the safe side; None if the rule would be wrong for an extreme score

    def holds(self, scores: np.ndarray) -> np.ndarray:
        if self.stated is None:
            return np.zeros(len(scores), bool)
        return scores < self.stated if self.below else scores >= self.stated

    def __str__(self) -> str:
        if self.stated == math.inf:
            return "at every score"
        return f"{'below' if self.below else 'at or above'} {self.stated!r}"


def has_claims(decision: Any) -> bool:
    """A user's subclass may decide in another way than its thresholds say."""
    return is_builtin(type(decision)) and bool(decision._claim_names(("0", "1")))


def cutoffs(scale: RawScale, decision: Any) -> list[Cutoff | None]:
    """One for each of the decision's two claims, or None for a claim that is never made."""

    def made(scores: np.ndarray) -> np.ndarray:
        return scale.through(decision._claims, scores)

    grid, found = scale.grid(), list[Cutoff | None]()
    on_grid, on_extremes = made(grid), made(scale.extremes)
    for claim, name in enumerate(decision._claim_names(scale.model.class_names)):
        if not on_grid[:, claim].any():
            found.append(None)
            continue
        below = bool(on_grid[0, claim])
        inwards = slice(None, None, 1 if below else -1)
        scores, holds = grid[inwards], on_grid[inwards, claim]
        if holds.all():
            edge = math.inf
        else:
            _check_unambiguous(scale, name, scores, holds)
            end = int(holds.argmin())
            edge = _first_failure(made, claim, scores[end - 1], scores[end])
            edge = edge if below else math.nextafter(edge, math.inf)
        cutoff = Cutoff(below, edge, rounded(edge, down=below, certainty=scale.certainty))
        overreaches = cutoff.holds(scale.extremes) & ~on_extremes[:, claim]
        found.append(cutoff._replace(stated=None) if overreaches.any() else cutoff)
    return found


def _check_unambiguous(scale: RawScale, claim: str, scores: np.ndarray, holds: np.ndarray) -> None:
    """`scores` run inwards from the end of the scale at which the claim should be made."""
    failure, last = scores[holds.argmin()], scores[holds][-1]
    if not holds[holds.argmin() :].any():
        return
    if holds[0] and math.isclose(scale.log_odds(last), scale.log_odds(failure), rel_tol=_FLICKER, abs_tol=_FLICKER):
        return
    raise AmbiguousCutoffError(
        f"No single cut-off on {scale.name} says when to {claim}, because the calibrated risk both rises and falls "
        f"with it: the model does so at {last:.6g}, but not at {failure:.6g}."
    )


def _first_failure(made: Callable[[np.ndarray], np.ndarray], claim: int, inside: float, outside: float) -> float:
    """The first score on the way from `inside` to `outside` for which the claim is not made."""
    while True:
        scores = np.linspace(inside, outside, _AT_ONCE)
        first = int(made(scores)[:, claim].argmin())
        if abs(outside - inside) <= _AT_ONCE // 2 * math.ulp(outside):  # every float between them was tried
            return float(scores[first])
        inside, outside = scores[max(first - _STEPS_BACK, 0)], scores[first]


def cutoffs_in_words(scale: RawScale, decision: Any, found: list[Cutoff | None]) -> str | None:
    claims = zip(decision._claim_names(scale.model.class_names), found, strict=True)
    stated = [(name, cutoff) for name, cutoff in claims if cutoff is not None and cutoff.stated is not None]
    if not stated:
        return None
    rules = " and ".join(f"{name} {cutoff}" for name, cutoff in sorted(stated, key=lambda claim: not claim[1].below))
    rest = "" if decision._undecided(()) else ", and refer the rest"  # sets leave the rest in
    return f"On {scale.name}, {rules}{rest}."


def raw_cutoffs(model: Calibrated) -> list[str]:
    """A sentence for each decision that has cut-offs on the raw score, which are rounded to the safe side.

    There are none without a single binary score, nor if the map makes any of them ambiguous.
    """
    scale = RawScale.of(model)
    if scale is None:
        return []
    decisions = filter(has_claims, model.decisions)
    try:
        return list(filter(None, [cutoffs_in_words(scale, each, cutoffs(scale, each)) for each in decisions]))
    except AmbiguousCutoffError:
        return []
