"""The report's page. Its sections are the files in templates/."""

import importlib.metadata
from typing import Any

import jinja2

from calib_jax._core.words import percent
from calib_jax._io.atomic import PathLike, write_text
from calib_jax.predictions._decisions import decisions_in_words
from calib_jax.predictions._evaluation import LABELS, Evaluation
from calib_jax.predictions._risks.words import verdict_on, with_interval
from calib_jax.report import _pictures


def write_html(path: PathLike, evaluation: Evaluation, *, title: str = "Calibration report") -> None:
    """Write the result of `predictions.evaluate` as one file, for the screen and for A4.

    With a positive class it opens with a verdict on that class's risks, and shows their calibration curve, ROC curve,
    thresholds and decision curve, also by subgroup. It always has the metrics of the top class, and tables by class.
    """
    summary = evaluation.summary
    *findings, method = evaluation.findings()
    decisions = decisions_in_words(summary)
    page = _templates().get_template("report.html")
    text = page.render(
        title=title,
        summary=summary,
        evaluation=evaluation,
        sides=list(evaluation.logits),
        side=list(evaluation.logits)[-1],
        verdict=verdict_on(summary) if "positive" in summary else None,
        findings=[line for line in findings if line not in decisions],
        decisions=decisions,
        method=method,
        labels=LABELS,
        pictures=_pictures,
        version=importlib.metadata.version("calib_jax"),
    )
    write_text(path, text)


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("calib_jax.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"shown": _shown, "percent": percent, "with_interval": with_interval}
    return templates


def _shown(value: Any, style: str = ",") -> str:
    return "n/a" if value is None else format(value, style)
