"""Did calibration help, and were the promises kept?"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from calib_jax._core.checks import check_count, check_range
from calib_jax._core.words import either, in_columns, option, setting
from calib_jax.ensembles import mean_pool
from calib_jax.predictions._evaluate import words
from calib_jax.predictions._evaluate.figures import Division, Figures, Question, figures_as_json, figures_of
from calib_jax.predictions._evaluate.result import (
    Evaluation,
    Origin,
    about_the_model,
    as_json,
    knows_the_patients,
    positive_of,
    rules_in_words,
)
from calib_jax.predictions._evaluate.verdict import verdict_of
from calib_jax.predictions._gate import cases_of
from calib_jax.predictions._job.calibrated import Calibrated
from calib_jax.predictions._job.gate import check_for_figures, faults_of
from calib_jax.predictions._job.site import signs_of_drift, warn_of_drift
from calib_jax.predictions._types import (
    Predictions,
    check_read_for,
    classes_named,
    names_in,
    numbers_in,
    place,
    remedy_for_drift,
    with_floor_of,
)

THRESHOLDS = (0.05, 0.1, 0.2, 0.5)
_MOST_SUBGROUPS = 200


def evaluate(
    predictions: Predictions,
    model: Calibrated | None = None,
    *,
    group: str | None = None,
    subgroup: str | Sequence[str] | None = None,
    num_bins: int = 15,
    seed: int = 0,
    positive: str | Sequence[str] | None = None,
    thresholds: Sequence[float] | None = None,
    bands: Mapping[str, Sequence[float] | None] | None = None,
    weight_column: str | None = None,
    site: str | None = None,
    confidence: float = 0.95,
) -> Evaluation:
    """Metrics before and after `model`, with paired bootstrap intervals, and an audit of each of its promises.

    Args:
        predictions: labelled test predictions, from `read` or `from_arrays`. Members count as their mean pool "before".
        model: a `Model`, or a `Pipeline` without views. Without one, only "before" is given.
        group: the column that names each row's patient, to resample whole patients. The default is the one that the
            model was fitted with, or else an id that repeats. A promise per patient gets no verdict without it.
        subgroup: a column to break the results down by, or several. Promises are audited in each subgroup too.
        num_bins: for ECE.
        seed: fixes the resamples: 1,000 of them, or 200 beyond 100,000 rows.
        positive: also judge the risk of this class, or of several together. The default is `read`'s or the model's.
        thresholds: the risks at or above which a case would be treated. The default is 5%, 10%, 20% and 50%.
        bands: columns of numbers to break the results down by, each with its edges, or None for the quartiles.
        weight_column: the column that holds one over each case's chance of having been labelled. The default is the
            one that the model was fitted with, if these rows have it.
        site: the column that names each row's site, to compare the sites and give the range to expect at a new one.
        confidence: with which the audits hold together, and a red verdict is no chance. Brackets stay at 95%.

    Returns:
        An `Evaluation` to print, or to give to `report.write_html`. Its `.summary` holds every figure.
    """
    return evaluation_of(**locals())


def evaluation_of(
    predictions: Predictions,
    model: Calibrated | None = None,
    *,
    group: str | None = None,
    subgroup: str | Sequence[str] | None = None,
    num_bins: int = 15,
    seed: int = 0,
    positive: str | Sequence[str] | None = None,
    thresholds: Sequence[float] | None = None,
    bands: Mapping[str, Sequence[float] | None] | None = None,
    weight_column: str | None = None,
    site: str | None = None,
    confidence: float = 0.95,
    top_class: bool = True,
    risks: bool = True,
) -> Evaluation:
    """`evaluate`, which can leave out the intervals of the `top_class` or the `risks`, where there are many tables."""
    check_range("confidence", confidence, 0.5, 1 - 1e-9)
    check_count("num_bins", num_bins)
    if model is not None:
        check_read_for(model, predictions)
        predictions = with_floor_of(model, predictions)
    cases = cases_of(predictions, model, group=group, weight_column=weight_column)
    check_for_figures(cases)
    logits, calibrated, drift = {"before": pooled_logits(predictions)[cases.rows]}, None, []
    if model is not None:
        calibrated, logits["after"] = model._outputs(cases.logits)
        drift = signs_of_drift(model, calibrated, logits["after"], cases)
        warn_of_drift(model, drift, remedy_for_drift(predictions))
    origin = Origin.of(predictions, cases, faults_of(cases, model.fitted_on if model else None, calibrated))
    protected = classes_named(predictions, positive) or predictions.positive or (positive_of(model) if model else ())
    columns = [] if subgroup is None else np.ravel(subgroup).tolist()
    divisions = {name: _by_value(predictions, name) for name in [*filter(None, [site]), *columns]}
    divisions |= {name: _by_band(predictions, name, edges) for name, edges in (bands or {}).items()}
    question = Question(
        class_names=predictions.class_names,
        positive=protected if risks else (),
        thresholds=checked_thresholds(thresholds, protected),
        decisions=model._promising if model else (),
        divisions={name: division._replace(codes=division.codes[cases.rows]) for name, division in divisions.items()},
        site=site,
        num_bins=num_bins,
        top_only=predictions.top_only,
        top_class=top_class,
        confidence=confidence,
        seed=seed,
        patients=origin.unit if model and knows_the_patients(model, predictions, cases) else None,
        in_doubt=bool(origin.doubts),
    )
    figures = figures_of(logits, cases, question)
    evaluation = _in_words(figures, origin, model, drift, logits, cases.labels, predictions.notes)
    if divisions:
        evaluation.summary["subgroup"] = (columns or list(divisions))[-1]
    return evaluation


def _in_words(
    figures: Figures,
    origin: Origin,
    model: Calibrated | None,
    drift: list[str],
    logits: dict[str, np.ndarray],
    labels: np.ndarray,
    notes: tuple[str, ...],
) -> Evaluation:
    about: dict[str, Any] = about_the_model(model) | {"drift": drift} if model else {}
    verdict = verdict_of(figures, origin.doubts, about.get("doubts_when_fitted", ()))
    summary = as_json(origin) | about | figures_as_json(figures) | {"verdict": None}
    if verdict:
        findings = [finding._asdict() for finding in verdict]
        summary["verdict"] = {"answer": verdict[0].answer, "headline": verdict[0].text, "findings": findings}
    if figures.sites:
        summary["sites"]["note"] = words.about_the_sites(figures)
    text, table, lines = words.as_text(figures, origin, verdict, drift), [], []
    if figures.top_class is not None:
        table = words.metric_table(figures.top_class)
        lines = [words.whether_it_helped(figures.top_class, about["method"], origin)] if model else []
        lines += words.what_was_decided(figures)
        lines.append(words.about_the_method(figures.top_class, origin, bool(figures.whole.risks)))
        text = "\n".join([text, "", in_columns(table), *lines]).lstrip("\n")
    parts = {None: figures.whole} | {(column, part.name): part for column, part in figures.named_subgroups}
    return Evaluation(
        summary,
        logits,
        labels,
        _verb="evaluate",
        _text=text,
        _table=table,
        _findings=lines,
        _notes=notes,
        _rules=rules_in_words(model) if model else (),
        _figures=(figures, origin),
        _curves={key: {side: risks._curves for side, risks in part.risks.items()} for key, part in parts.items()},
    )


def pooled_logits(predictions: Predictions) -> np.ndarray:
    return np.asarray(mean_pool(predictions.logits) if predictions.num_members > 1 else predictions.logits)


def checked_thresholds(thresholds: Sequence[float] | None, positive: tuple[int, ...]) -> np.ndarray:
    if thresholds is not None and not positive:
        raise ValueError(f"{option('thresholds')} takes risks of a class: name it with {option('positive')}.")
    values = np.unique(np.asarray(THRESHOLDS if thresholds is None else thresholds, float))
    if not len(values) or not ((values >= 0) & (values < 1)).all():
        raise ValueError(
            f"{option('thresholds')} takes fractions from 0 to below 1, such as 0.2 for 20%, got {values.tolist()}."
        )
    return values


def _by_value(predictions: Predictions, column: str) -> Division:
    names, codes = np.unique(names_in(predictions, column), return_inverse=True)
    if len(names) > _MOST_SUBGROUPS:
        as_bands = either(command=setting(bands=column), python=setting(bands={column: None}))
        raise ValueError(
            f"Column {column!r} has {len(names):,} values. A subgroup column may have {_MOST_SUBGROUPS} at most. "
            f"If they are numbers, use {as_bands}."
        )
    return Division(names.tolist(), codes)


def _by_band(predictions: Predictions, column: str, edges: Sequence[float] | None) -> Division:
    """A value on an edge goes above it. Without edges, they are the quartiles."""
    cells, values = names_in(predictions, column), numbers_in(predictions, column)
    bad = np.isnan(values) & (cells != "")
    if bad.any() or np.isnan(values).all():
        raise ValueError(
            f"{place(predictions, column, int(bad.argmax()))} holds {cells[bad.argmax()]!r}, "
            f"but {option('bands')} needs numbers. Correct it, or use {option('subgroup')}."
        )
    if edges is None or not len(edges):
        edges = np.nanquantile(values, [0.25, 0.5, 0.75], method="higher").tolist()
    cuts = np.unique(np.asarray(edges, float))
    if not np.isfinite(cuts).all():
        raise ValueError(f"{option('bands')} needs finite edges for {column!r}, got {edges}.")
    inner = (f"{low:.10g} to under {high:.10g}" for low, high in itertools.pairwise(cuts))
    names = [f"under {cuts[0]:.10g}", *inner, f"{cuts[-1]:.10g} and over", ""]
    return Division(names, np.where(np.isnan(values), len(cuts) + 1, np.searchsorted(cuts, values, "right")))
