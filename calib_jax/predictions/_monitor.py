"""Did a model keep its promises in use?"""

import numpy as np

from calib_jax._core.checks import check_range
from calib_jax._core.groups import group_codes
from calib_jax._core.words import option
from calib_jax.monitoring.monitor import Monitor
from calib_jax.predictions import _replay as replay
from calib_jax.predictions._evaluate.entry import cautions_about
from calib_jax.predictions._evaluate.result import Evaluation, about_the_model, positive_of, rules_in_words
from calib_jax.predictions._evaluate.subgroups import strata_for
from calib_jax.predictions._job.calibrated import Calibrated
from calib_jax.predictions._job.cases import Cases
from calib_jax.predictions._job.doubts import labels_are_predictions, labels_missing_by_score, rows_were_fitted_on
from calib_jax.predictions._read.dates import dates_of
from calib_jax.predictions._types import (
    Predictions,
    carried_over,
    check_read_for,
    column_text,
    groups_of,
    required_labels,
)
from calib_jax.predictions._zeros import with_floor_of

_MOST_HELD_BACK = 0.2  # of the labelled cases, without a word of doubt


def monitor(
    predictions: Predictions,
    model: Calibrated,
    *,
    date: str,
    group: str | None = None,
    label_delay: float | None = None,
    confidence: float = 0.95,
    seed: int = 0,
) -> Evaluation:
    """Replay a log of cases through a `Monitor`, in the order of their dates.

    Args:
        predictions: from `read(..., model=model, allow_unlabelled=True)`. Recent cases may lack their labels.
        model: a `Model`, or a `Pipeline` without views.
        date: the column that says when each case was seen, as in 2026-01-31 or 2026-01-31 14:30.
        group: the column that names each row's patient, who then counts once, at their first date. The default is
            the one that the model was fitted with.
        label_delay: the days within which labels arrive. Cases that close to the log's last date are not watched yet.
            By default that goes for the last stretch of the log in which labels are missing more often than before.
        confidence: the probability of never raising a false alarm.
        seed: fixes the order of cases with one date.

    Returns:
        An object to print, whose `.summary` is what `calib-jax monitor --json` prints. `report.write_html` takes it.

    Examples:
        >>> old = cj.predictions.from_arrays([[1.0, 0.0]] * 40, [0, 0, 0, 1] * 10)
        >>> model, _ = cj.predictions.fit(old, method="none")
        >>> days = np.datetime64("2026-01-01") + np.arange(100)
        >>> log = cj.predictions.from_arrays([[1.0, 0.0]] * 100, [1] * 100, columns={"day": days})
        >>> cj.predictions.monitor(log, model, date="day").summary["alarm"]
        True
    """
    check_read_for(model, predictions)
    predictions = with_floor_of(model, predictions)
    if label_delay is not None:
        check_range("label_delay", label_delay, 0, 1e5)
    labels, group = required_labels(predictions), group or carried_over(model, predictions, "group_column")
    dates = dates_of(predictions._origin, date, column_text(predictions, date), predictions.rows)
    codes = group_codes(groups_of(predictions, group), len(labels))
    calibrated, log_probs = model._outputs(predictions.logits)
    log = replay.Log(dates, calibrated, log_probs, labels, codes, strata_for(model, predictions))
    log = replay.in_time_order(log, seed)
    complete = replay.count_complete(log, label_delay)
    is_labelled = log.labels[:complete] >= 0
    watched, passed_over = log.take(np.flatnonzero(is_labelled)), log.take(np.flatnonzero(~is_labelled))
    positive = predictions.positive or positive_of(model) or (1,) * (len(predictions.class_names) == 2)
    start = Monitor.start(model, confidence=confidence, positive=positive)
    last, outcome = replay.replayed(start, watched, group is not None)
    doubts = []
    if len(watched.labels):
        labelled = Cases.of(predictions.logits[..., labels >= 0, :], labels[labels >= 0], None, None)
        doubts = [
            rows_were_fitted_on(model.fitted_on, labelled, calibrated[labels >= 0]),
            labels_missing_by_score(watched.log_probs, passed_over.log_probs, advice="Label a random sample."),
            labels_are_predictions(watched.log_probs, watched.labels),
        ]
    if label_delay is None and np.sum(log.labels[complete:] >= 0) > _MOST_HELD_BACK * np.sum(labels >= 0):
        doubts.append(
            f"{np.sum(log.labels[complete:] >= 0):,} labelled cases are held back, so a recent fault would go unseen. "
            f"If labels do not take that long, give the days that they take with {option('label_delay')}."
        )
    unwatched = {"without a label": len(passed_over.labels), "too recent to be watched": len(labels) - complete}
    summary = outcome | about_the_model(model)
    summary |= {
        "files": [path.name for path in predictions.paths],
        "rows": len(labels),
        "watched": len(watched.labels),
        "never_labelled": len(passed_over.labels),
        "waiting": len(labels) - complete,
        "waiting_from": replay.day(log.dates[complete]) if complete < len(labels) else None,
        "left_out": predictions.left_out | {reason: count for reason, count in unwatched.items() if count},
        "group": group,
        "confidence": confidence,
        "doubts": list(filter(None, doubts)),
        "cautions": list(filter(None, cautions_about(predictions, model, group))),
        "rates": replay.rates_over_time(last, watched, positive),
        "drift": replay.drift_over_time(model, log),
    }
    worded = replay.Replay(summary)
    words: dict = {"_text": str(worded), "_findings": worded._details(), "_notes": predictions.notes}
    return Evaluation(
        summary, {"after": log_probs}, labels, last, _verb="monitor", _rules=rules_in_words(model), **words
    )
