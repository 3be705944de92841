"""The members of the Bayesian average, and what each expects before it has seen a label."""

from typing import NamedTuple

import numpy as np

from calib_jax.calibrators._bayesian_model import NUM_SLOPES

PIVOT = 3  # the piece of the curve whose slope is the overall level
_TAIL_SPREAD = 0.7
# The Fisher matrix has C^4 entries for a matrix and C^2 for biases, which limits the classes of each.
_MOST_MIXED, _MOST_BIASED = 10, 1024


class Prior(NamedTuple):
    """A member's prior weight, and its Gaussian priors. The fields from `level` on are standard deviations."""

    weight: float
    rescaled: bool  # whether it disregards the scale that the logits came in
    mean: float  # of every log-slope
    level: float  # of a change to all log-slopes alike
    tilt: float = 0.1  # of a change that grows with the distance from the pivot
    walk: float = 0.15  # of the step from one piece's log-slope to the next
    bias: float = 0.0  # of each class's bias
    own: float = 0.0  # of the matrix's diagonal
    mixing: float = 0.0  # of the whole matrix, times the square root of the number of classes

    def width(self, classes: int) -> int:
        """How many covariates its class terms multiply: 0 for a curve alone, 1 with biases, C + 1 with a matrix."""
        if self.mixing:
            return classes + 1
        return 1 if self.bias else 0

    def slope_spreads(self) -> np.ndarray:
        """[NUM_SLOPES, P]: what each of P standard normal parameters adds to each log-slope."""
        is_tail = np.arange(NUM_SLOPES) == NUM_SLOPES - 1
        # The tail starts wherever the validation rows end, so it follows the level, as the pivot does.
        from_pivot = np.where(is_tail, 0, np.arange(NUM_SLOPES) - PIVOT)
        # A step of the random walk moves one piece, and all that lie further out on its side of the pivot.
        moved_by_step = [from_pivot <= step if step < 0 else from_pivot >= step for step in from_pivot if step]
        level = np.full(NUM_SLOPES, self.level)
        walk = self.walk * np.stack(moved_by_step, axis=1)
        return np.column_stack([level, self.tilt * from_pivot, walk, _TAIL_SPREAD * is_tail])

    def class_spreads(self, classes: int, width: int) -> np.ndarray:
        """[C, width]: the standard deviation of each class term. It is 0 for the terms that this member lacks."""
        spreads = np.full((classes, width), self.bias)
        if width > 1:
            spreads[:, 1:] = np.sqrt(self.mixing**2 / classes + self.own**2 * np.eye(classes))
        return spreads


PILOT = Prior(weight=1.0, rescaled=True, mean=0.0, level=2.0)

_MILD = Prior(weight=1.0, rescaled=False, mean=-0.25, level=0.4)
_WILD = Prior(weight=0.2, rescaled=True, mean=-0.25, level=1.0, tilt=0.25, walk=0.35)
# These are in the order of their width, which the fit relies on.
_MEMBERS = {
    "calibrated": Prior(weight=2.0, rescaled=False, mean=0.0, level=0.12, tilt=0.0, walk=0.0),
    "typical": _MILD,
    "wild": _WILD,
    "biased": Prior(weight=0.5, rescaled=False, mean=-0.3, level=0.6, bias=0.6),
    "shifted": _WILD._replace(bias=2.0),
    "matrix": _MILD._replace(weight=0.5, bias=0.3, own=0.1, mixing=0.1),
    "wild matrix": _WILD._replace(weight=0.1, bias=1.0, own=0.25, mixing=0.5),
}


def members_for(classes: int, *, curves_only: bool) -> dict[str, Prior]:
    """The members that take part at this number of classes, by name, from the narrowest to the widest."""
    if curves_only or classes > _MOST_BIASED:
        widest = 0
    elif classes > _MOST_MIXED:
        widest = 1
    else:
        widest = classes + 1
    return {name: prior for name, prior in _MEMBERS.items() if prior.width(classes) <= widest}
