"""The pages. Their sections are the files in templates/.

The curves of several findings are drawn in the template, which stays quick for many findings.
"""

import datetime
import importlib.metadata
from typing import Any, NamedTuple

import jinja2
import numpy as np

from calib_jax._core.atomic import PAGE, PathLike, write_text
from calib_jax._core.words import isolated, percent, rounded_up, threshold
from calib_jax.predictions._evaluate import words
from calib_jax.predictions._evaluate.result import Evaluation
from calib_jax.predictions._evaluate.risks import Curves
from calib_jax.report import _pictures


def write_html(path: PathLike, evaluation: Evaluation, *, title: str = "Calibration report") -> None:
    """Write the result of `predictions.evaluate`, `compare` or `monitor` as one file, for the screen and for A4.

    An evaluation opens with its worst finding, and says what the model is and who the cases were. Then come the audit
    of each promise, the risks of any positive class, any sites and subgroups, and the metrics of the top class.
    It returns nothing, and replaces no file but an HTML page.
    """
    if not isinstance(evaluation, Evaluation):
        raise TypeError(f"Pass what predictions.evaluate, compare or monitor gave, got {type(evaluation).__name__}.")
    page = _templates().get_template(f"{evaluation._verb}.html")
    values = {"title": title, "result": evaluation, "summary": evaluation.summary}
    values |= {"version": importlib.metadata.version("calib_jax"), "today": datetime.date.today().isoformat()}
    write_text(path, page.render(values, pictures=_pictures, words=words, sketch_of=_sketch), PAGE)


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("calib_jax.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"shown": _shown, "percent": percent, "with_interval": words.with_interval}
    templates.filters |= {"isolated": isolated, "threshold": threshold, "rounded_up": rounded_up}
    return templates


def _shown(value: Any, style: str = ",") -> str:
    return "n/a" if value is None else format(value, style)


_EVERY = 5  # of a curve's points


class Sketch(NamedTuple):
    """Points are SVG's, on a square of 100 that reaches from a risk of 0 to `reach`."""

    reach: float
    lines: dict[str, str]  # by side
    band: str
    dots: list[list[float]]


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
