"""How a figure varies between sites, and the range to expect at a new one, by a random-effects model.

The spread between sites is Paule and Mandel's (1982), and the range that of Higgins, Thompson and Spiegelhalter (2009).
Each figure is pooled on a scale on which it is about normal (Snell et al., 2018).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logit, ndtri, stdtrit

from calib_jax.predictions._evaluate.resampling import CONFIDENCE, plain

FEWEST_SITES, ENOUGH_SITES = 3, 5  # for any range, and for one to rely on
_UPPER = (1 + CONFIDENCE) / 2


class _Scale(NamedTuple):
    label: str
    forward: Callable[[Any], Any]
    back: Callable[[Any], Any]
    ideal: float | None = None


MEASURES = {
    "observed_to_expected": _Scale("Observed / expected", np.log, np.exp, 1),
    "slope": _Scale("Calibration slope", np.positive, np.positive, 1),
    "auroc": _Scale("AUROC", logit, expit),
    "accuracy": _Scale("Accuracy", logit, expit),
    "nll": _Scale("NLL", np.log, np.exp),
}


class Pooled(NamedTuple):
    mean: float
    error: float
    between: float  # the variance of the sites' true values


def random_effects(values: np.ndarray, variances: np.ndarray) -> Pooled:
    def fit(between: float) -> tuple[Pooled, float]:
        weights = 1 / (variances + between)
        mean = np.average(values, weights=weights)
        return Pooled(mean, weights.sum() ** -0.5, between), weights @ (values - mean) ** 2 - (len(values) - 1)

    if fit(0)[1] <= 0:
        return fit(0)[0]
    return fit(brentq(lambda between: fit(between)[1], 0, 2 * values.var(ddof=1)))[0]


def across_sites(column: str, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Each of `rows` is a site's name, its figures and their `intervals`."""
    pooled = {name: _across(name, rows) for name in MEASURES if name in rows[0]["intervals"]}
    return {"column": column, "sites": rows, "pooled": pooled, "note": _about(len(rows), pooled)}


def _across(name: str, rows: list[dict[str, Any]]) -> dict[str, Any]:
    scale = MEASURES[name]
    with np.errstate(all="ignore"):  # a figure at the end of its scale has no error to pool by
        values, lows, highs = scale.forward(np.array([[row[name], *row["intervals"][name]] for row in rows], float)).T
        errors = (highs - lows) / (2 * ndtri(_UPPER))
        usable = np.isfinite(values) & np.isfinite(errors) & (errors > 0)
    count = int(usable.sum())
    for row, error in zip(rows, np.where(usable, errors, np.nan), strict=True):
        row.setdefault("standard_errors", {})[name] = plain(error)
    found: dict[str, Any] = {"sites": count, "mean": None, "tau": None}
    found |= {"interval": [None, None], "new_site": [None, None]}
    if count < FEWEST_SITES:
        return found
    mean, error, between = random_effects(values[usable], errors[usable] ** 2)

    def around(reach: float) -> list[float | None]:
        with np.errstate(over="ignore"):
            return [plain(scale.back(end)) for end in (mean - reach, mean + reach)]

    return found | {
        "mean": float(scale.back(mean)),
        "tau": float(between**0.5),
        "interval": around(stdtrit(count - 1, _UPPER) * error),
        "new_site": around(stdtrit(count - 2, _UPPER) * np.sqrt(between + error**2)),
    }


def _about(sites: int, pooled: dict[str, Any]) -> str:
    usable = min(figures["sites"] for figures in pooled.values())
    text = ""
    if usable < sites:
        text = f"Of the {sites} sites, {sites - usable} lack the cases for some figure, and are left out of its range. "
    if usable < FEWEST_SITES:
        return f"{text}There are too few sites to say what to expect at a new one: that takes {FEWEST_SITES} at least."
    text += "The range is where the true figure of a new site like these should lie, 19 times in 20."
    if usable < ENOUGH_SITES:
        text += (
            f" With {usable} there are too few sites to rely on it: it is very wide, and takes {ENOUGH_SITES} or more."
        )
    return text
