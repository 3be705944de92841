"""Which classes pay for a low overall error rate."""

import math
from collections.abc import Sequence

import numpy as np

from calib_jax._core.types import ArrayLike
from calib_jax._core.words import class_called
from calib_jax._io.options import either

_MOST_NAMED = 5


def errors_by_class(accepted: ArrayLike, errors: ArrayLike, names: Sequence[str]) -> str:
    """The classes with the most errors for their accepted cases, in words."""
    accepted, errors = np.asarray(accepted), np.asarray(errors)
    shown = np.argsort(-errors / np.maximum(accepted, 1), kind="stable")[: 2 * _MOST_NAMED]
    listed = ", ".join(f"{class_called(names[c])} ({errors[c]:,} of {accepted[c]:,})" for c in shown)
    return f"Errors among accepted cases, by true class{' (the worst)' if len(shown) < len(names) else ''}: {listed}."


def sacrifice_warning(accepted: ArrayLike, errors: ArrayLike, names: Sequence[str], max_risk: float) -> str | None:
    """About the classes whose accepted cases are clearly wrong more than twice as often as the limit."""
    from scipy.special import bdtrc

    accepted, errors = np.asarray(accepted, int), np.asarray(errors, int)
    chance = bdtrc(errors - 1, accepted, min(2 * max_risk, (1 + max_risk) / 2))
    worst = [c for c in np.argsort(chance, kind="stable") if errors[c] and chance[c] < 0.05 / math.sqrt(len(names))]
    if not worst:
        return None
    listed = "; ".join(
        f"{errors[c]:,} of {accepted[c]:,} accepted cases of {class_called(names[c])}" for c in worst[:_MOST_NAMED]
    )
    more = f", as are many of {len(worst) - _MOST_NAMED} more classes" if len(worst) > _MOST_NAMED else ""
    return (
        f"The limit on errors is for all classes together, and some pay for it: {listed} are wrong{more}. "
        f"To protect a class, use {either(command='--positive with --min-sensitivity', python='certify_triage')}."
    )
