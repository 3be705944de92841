"""How far one fit can fall short of a promise that holds on average over fits."""

import numpy as np

_BAD_LUCK = 0.01  # the share of fits that lie so low that an audit could call them broken


def conformal_slack(allowed: float, units: np.ndarray) -> list[float]:
    """For promises fitted on so many `units` each. The misses of one fit follow a beta distribution (Vovk, 2012)."""
    from scipy.special import betaincinv

    left_out = np.maximum(np.floor(allowed * (units + 1) + 1e-9), 1)
    worst = betaincinv(left_out, np.maximum(units + 1 - left_out, 1), 1 - _BAD_LUCK / len(units))
    return np.maximum(worst - allowed, 0).tolist()
