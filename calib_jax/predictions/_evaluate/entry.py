"""Did calibration help, and were the promises kept?"""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from calib_jax._core.checks import check_count, warn
from calib_jax._core.weights import effective_size
from calib_jax._core.words import either, option
from calib_jax.ensembles import mean_pool
from calib_jax.predictions._evaluate.about import about_the_model, rules_in_words
from calib_jax.predictions._evaluate.figures import Question, figures_of
from calib_jax.predictions._evaluate.resampling import Sample
from calib_jax.predictions._evaluate.result import Evaluation, Summary
from calib_jax.predictions._evaluate.subgroups import by_band, by_value, strata_for
from calib_jax.predictions._evaluate.verdict import verdict_of
from calib_jax.predictions._job.calibrated import Calibrated
from calib_jax.predictions._job.cases import Cases
from calib_jax.predictions._job.doubts import labels_are_predictions, labels_missing_by_score, rows_were_fitted_on
from calib_jax.predictions._job.site import signs_of_drift, warn_of_drift
from calib_jax.predictions._types import (
    Predictions,
    carried_over,
    check_read_for,
    classes_named,
    groups_of,
    remedy_for_drift,
    repeated_patients,
    required_labels,
    weights_in,
)
from calib_jax.predictions._zeros import with_floor_of
from calib_jax.referral import Triage

THRESHOLDS = (0.05, 0.1, 0.2, 0.5)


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
) -> Evaluation:
    """Metrics before and after `model`, with paired bootstrap intervals, and an audit of each of its promises.

    Args:
        predictions: labelled test predictions, from `read` or `from_arrays`. Members count as their mean pool "before".
        model: a `Model`, or a `Pipeline` without views. Without one, only "before" is given.
        group: the column that names each row's patient, to resample whole patients. The default is the one that the
            model was fitted with.
        subgroup: a column to break the results down by, or several. Promises are audited in each subgroup too.
        num_bins: for ECE.
        seed: fixes the resamples: 1,000 of them, or 200 beyond 100,000 rows.
        positive: also judge the risk of this class, or of several together. The default is `read`'s or the model's.
        thresholds: the risks at or above which a case would be treated. The default is 5%, 10%, 20% and 50%.
        bands: columns of numbers to break the results down by, each with its edges, or None for the quartiles.
        weight_column: the column that holds one over each case's chance of having been labelled. The default is the
            one that the model was fitted with, if these rows have it.
        site: the column that names each row's site, to compare the sites and give the range to expect at a new one.

    Returns:
        An `Evaluation` to print, or to give to `report.write_html`. Its `.summary` holds every figure.
    """
    check_count("num_bins", num_bins)
    if model is not None:
        check_read_for(model, predictions)
        predictions = with_floor_of(model, predictions)
    group = group or carried_over(model, predictions, "group_column")
    weight_column = weight_column or carried_over(model, predictions, "weight_column")
    weights = weights_in(predictions, weight_column)
    inputs = predictions.logits if predictions._views is None else predictions._views
    cases = Cases.of(
        inputs, required_labels(predictions), groups_of(predictions, group), weights, strata_for(model, predictions)
    )
    kept = slice(None) if weights is None else weights > 0
    protected = classes_named(predictions, positive) or predictions.positive or positive_of(model)
    columns = [] if subgroup is None else np.ravel(subgroup).tolist()
    divisions = {name: by_value(predictions, name) for name in [*filter(None, [site]), *columns]}
    divisions |= {name: by_band(predictions, name, edges) for name, edges in (bands or {}).items()}
    question = Question(
        class_names=predictions.class_names,
        positive=protected,
        thresholds=checked_thresholds(thresholds, protected),
        decisions=model.decisions if model else (),
        divisions={name: division._replace(codes=division.codes[kept]) for name, division in divisions.items()},
        site=site,
        num_bins=num_bins,
        top_only=predictions.top_only,
        strata=cases.strata,
    )
    logits = {"before": pooled_logits(predictions)[kept]}
    summary: dict[str, Any] = about_the_cases(predictions, cases, group, weight_column) | {"num_bins": num_bins}
    summary["doubts"] = doubts_about(predictions, logits["before"], cases.labels, weight_column)
    if model is not None:
        calibrated, logits["after"] = model._outputs(cases.logits)
        summary["doubts"][:0] = filter(None, [rows_were_fitted_on(model.fitted_on, cases, calibrated)])
        summary |= about_the_model(model) | {"drift": signs_of_drift(model, calibrated, logits["after"], cases)}
        warn_of_drift(model, summary["drift"], remedy_for_drift(predictions))
    summary["cautions"] = cautions_about(predictions, model, group)
    figures, curves = figures_of(logits, cases.labels, Sample.of(cases.codes, cases.weights, seed), question)
    summary |= figures
    if divisions:
        last = (columns or list(divisions))[-1]
        summary |= {"subgroup": last, "by_subgroup": summary["subgroups"][last]}
    summary["verdict"] = verdict_of(summary)
    rules = rules_in_words(model) if model else ()
    return Evaluation(cast(Summary, summary), logits, cases.labels, predictions.notes, curves, cases.weights, rules)


def pooled_logits(predictions: Predictions) -> np.ndarray:
    return np.asarray(mean_pool(predictions.logits) if predictions.num_members > 1 else predictions.logits)


def positive_of(model: Calibrated | None) -> tuple[int, ...]:
    if model is None:
        return ()
    return model.positive or next((each.positive for each in model.decisions if isinstance(each, Triage)), ())


def checked_thresholds(thresholds: Sequence[float] | None, positive: tuple[int, ...]) -> np.ndarray:
    if thresholds is not None and not positive:
        raise ValueError(f"{option('thresholds')} takes risks of a class: name it with {option('positive')}.")
    values = np.unique(np.asarray(THRESHOLDS if thresholds is None else thresholds, float))
    if not len(values) or not ((values >= 0) & (values < 1)).all():
        raise ValueError(
            f"{option('thresholds')} takes fractions from 0 to below 1, such as 0.2 for 20%, got {values.tolist()}."
        )
    return values


def about_the_cases(
    predictions: Predictions, cases: Cases, group: str | None, weight_column: str | None
) -> dict[str, Any]:
    weightless = predictions.logits.shape[-2] - len(cases.labels)
    return {
        "files": [path.name for path in predictions.paths],
        "rows": len(cases.labels),
        "units": cases.units,
        "members": predictions.num_members,
        "scores": predictions.scores,
        "group": group,
        "weight_column": weight_column,
        "effective_rows": round(float(effective_size(cases.weights)), 6),
        "left_out": predictions.left_out | ({"with a weight of 0": weightless} if weightless else {}),
    }


def doubts_about(
    predictions: Predictions, logits: np.ndarray, labels: np.ndarray, weight_column: str | None
) -> list[str]:
    """Why these cases cannot show that all is well."""
    doubts = [
        None if weight_column else labels_missing_by_score(predictions.logits, predictions.unlabelled_logits),
        labels_are_predictions(logits, labels),
    ]
    return list(filter(None, doubts))


def cautions_about(predictions: Predictions, model: Calibrated | None, group: str | None) -> list[str]:
    """What a reader must know about how the figures were made."""
    cautions = [None if group else repeated_patients(predictions)]
    if model and not group and any(getattr(decision, "grouped", False) for decision in model.decisions):
        cautions.append("The promise is per patient, but no patients were named, so each row counts as another one.")
        how = either(command="--group", python="group=, or give a pipeline groups=")
        warn(f"{cautions[-1]} Name their column with {how}.")
    if predictions.num_members > 1:
        cautions.append(
            f"The scores of {predictions.num_members} models were averaged as the members of one ensemble, so no "
            "figure here is any one model's. "
            f"To compare two models, use {either(command='calib-jax compare', python='predictions.compare')}."
        )
    return list(filter(None, cautions))
