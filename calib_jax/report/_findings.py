"""The page for several findings. Its curves are drawn in the template, which stays quick for many findings."""

from typing import NamedTuple

import numpy as np

from calib_jax._core.atomic import PathLike
from calib_jax.predictions._evaluate.result import Evaluation
from calib_jax.predictions._evaluate.risks import Curves
from calib_jax.report._page import write_template

_EVERY = 5  # of a curve's points


class Sketch(NamedTuple):
    """Points are SVG's, on a square of 100 that reaches from a risk of 0 to `reach`."""

    reach: float
    lines: dict[str, str]  # by side
    band: str
    dots: list[list[float]]


def write_page(path: PathLike, evaluation: Evaluation, *, title: str) -> None:
    write_template(path, "findings.html", evaluation, title, {"sketch_of": _sketch})


def _sketch(sides: dict[str, Curves]) -> Sketch:
    last = list(sides.values())[-1]
    highest = max(last.tenths.max(), *((last.smooth.risk.max(), last.smooth.observed.max()) if last.smooth else (0,)))
    reach = min(np.ceil(105 * highest + 1e-9) / 100, 1)

    def placed(risk: np.ndarray, observed: np.ndarray) -> np.ndarray:
        return np.stack([100 * risk / reach, 100 - 100 * observed / reach], axis=1).round(1)

    def points(risk: np.ndarray, observed: np.ndarray) -> str:
        kept = np.append(np.arange(0, len(risk), _EVERY), len(risk) - 1)
        return " ".join(f"{x:g},{y:g}" for x, y in placed(risk[kept], observed[kept]))

    lines = {side: points(x.smooth.risk, x.smooth.observed) for side, x in sides.items() if x.smooth}
    band = ""
    if last.smooth and last.smooth.band:
        low, high = last.smooth.band
        band = f"{points(last.smooth.risk, low)} {points(last.smooth.risk[::-1], high[::-1])}"
    return Sketch(float(reach), lines, band, placed(*last.tenths).tolist())
