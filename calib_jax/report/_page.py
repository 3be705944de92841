"""The pages. Their sections are the files in templates/."""

import datetime
import importlib.metadata
from typing import Any

import jinja2

from calib_jax._core.atomic import PAGE, PathLike, write_text
from calib_jax._core.words import isolated, percent, rounded_up, threshold
from calib_jax.predictions._evaluate import words
from calib_jax.predictions._evaluate.result import Evaluation
from calib_jax.report import _pictures


def write_html(path: PathLike, evaluation: Evaluation, *, title: str = "Calibration report") -> None:
    """Write the result of `predictions.evaluate`, `compare` or `monitor` as one file, for the screen and for A4.

    An evaluation opens with its worst finding, and says what the model is and who the cases were. Then come the audit
    of each promise, the risks of any positive class, any sites and subgroups, and the metrics of the top class.
    It returns nothing, and replaces no file but an HTML page.
    """
    if not isinstance(evaluation, Evaluation):
        raise TypeError(f"Pass what predictions.evaluate, compare or monitor gave, got {type(evaluation).__name__}.")
    write_template(path, f"{evaluation._verb}.html", evaluation, title, {"pictures": _pictures, "words": words})


def write_template(path: PathLike, template: str, result: Any, title: str, values: dict[str, Any]) -> None:
    values = values | {"title": title, "result": result, "summary": result.summary}
    values |= {"version": importlib.metadata.version("calib_jax"), "today": datetime.date.today().isoformat()}
    write_text(path, _templates().get_template(template).render(values), PAGE)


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
