"""The gate: what in labelled cases would void a promise. Every door passes through it; docs/gate.md has the rules."""

import dataclasses
import math

import numpy as np
from scipy.special import log_softmax

from calib_jax._core.own_labels import labels_are_predictions
from calib_jax._core.words import either, option
from calib_jax.predictions._job.cases import Cases, FittedOn

LEVEL = 1e-3  # of each statistical test, so that together they stop under 1 in 100 sound samples
_LEAST_GAP, _LEAST_EFFECT = 0.1, 0.01  # between cumulative shares: of labelled and other rows, and of labelled and all
_NEIGHBOURS, _MOST_COPIES_JUDGED, _LEAST_COPIES = 10, 2, 0.1


def faults_of(cases: Cases, record: FittedOn | None = None, calibrated: np.ndarray | None = None) -> list[str]:
    """Why these cases can neither earn a promise nor bear one out, each with the way on.

    Args:
        cases: with the logits as the model gave them.
        record: of the model that is to be certified or judged on them, if it exists already.
        calibrated: that model's calibrator's output for the cases.
    """
    faults = [
        None if calibrated is None else rows_were_fitted_on(record, cases, calibrated),
        labels_missing_by_score(cases),
        labels_are_the_scores(cases),
        rows_are_copies(cases),
    ]
    return list(filter(None, faults))


def check_for_a_promise(cases: Cases, record: FittedOn | None = None, calibrated: np.ndarray | None = None) -> None:
    if faults := faults_of(cases, record, calibrated):
        raise ValueError(" ".join(["No promise can be made on these cases.", *faults]))


def check_for_figures(cases: Cases) -> None:
    """The other faults leave the figures true of these rows. This one makes them pass for those of the whole table."""
    if fault := labels_missing_by_score(cases):
        raise ValueError(fault)


def check_classes_vary(cases: Cases, class_names: tuple[str, ...], way_on: str) -> None:
    if np.ptp(cases.labels) == 0:
        raise ValueError(
            f"Every label is {class_names[cases.labels[0]]!r}, so the model would learn to predict nothing else. "
            f"{way_on}"
        )


def rows_were_fitted_on(record: FittedOn | None, cases: Cases, calibrated: np.ndarray) -> str | None:
    """`calibrated` is the calibrator's output for the cases."""
    if record is None:
        return None
    shares = {later.step: later.share_seen(dataclasses.replace(cases, logits=calibrated)) for later in record.later}
    step, share = max(({record.step: record.share_seen(cases)} | shares).items(), key=lambda item: item[1])
    if not share:
        return None
    return (
        f"{'These cases are' if share == 1 else 'Many of these cases are'} among those that the model was {step} on, "
        "so they flatter it and cannot show whether it holds. Use cases that it has not seen."
    )


def labels_are_the_scores(cases: Cases) -> str | None:
    rows = np.unique(cases.codes, return_index=True)[1]  # a patient's other rows would count as further luck
    logits = _pooled(cases.logits)
    doubt = labels_are_predictions(logits, cases.labels, cases.looks)
    return doubt and labels_are_predictions(logits[rows], cases.labels[rows], cases.looks)


def labels_missing_by_score(cases: Cases) -> str | None:
    """Whether the labelled rows score unlike all rows, both as they are and by their weights."""
    if cases.unlabelled is None:
        return None
    labelled, others = _scores(cases.logits), _scores(cases.unlabelled)
    for weights in (np.ones(len(cases.labels)), cases.weights):
        luck = min(_luck_of_a_gap(*each, weights, cases.units) for each in zip(labelled, others, strict=True))
        if luck * len(labelled) > LEVEL / cases.looks:
            return None
    way_on = f"or pass {option('weight_column')} with a column that holds"
    if cases.weight_column is not None:
        way_on = f"or correct the weights in {cases.weight_column!r}, which do not undo that. Each must be"
    return (
        f"The {others.shape[1]:,} rows without a label score differently from those with one, so the labelled "
        f"cases are no random sample, and no figure or guarantee from them holds for all cases. Label a random sample, "
        f"{way_on} one over each case's chance of having been labelled."
    )


def _luck_of_a_gap(labelled: np.ndarray, others: np.ndarray, weights: np.ndarray, units: int) -> float:
    """Kolmogorov's test of the weighted scores against all, if each row was labelled with one over its weight."""
    everyone, order = np.sort(np.concatenate([labelled, others])), np.argsort(labelled)
    weights = weights[order] * len(everyone) / weights.sum()
    below = np.searchsorted(labelled[order], everyone, "right")
    share = np.searchsorted(everyone, everyone, "right") / len(everyone)
    gap = np.abs(np.cumulative_sum(weights, include_initial=True)[below] / len(everyone) - share).max()
    if gap < max(_LEAST_GAP * len(others) / len(everyone), _LEAST_EFFECT):
        return 1.0
    variance = (weights.max() - 1) / len(everyone) / 4  # at most
    return 2 * math.exp(-(gap**2) / (2 * variance) * units / len(labelled))  # at worst a patient's rows are copies


def rows_are_copies(cases: Cases) -> str | None:
    """Equal scores come from rounding or from copies. Only copies agree in their label more than neighbours do."""
    if cases.groups is not None:
        return None
    last, confidence, predicted = _scores(cases.logits)
    order = np.lexsort((last, confidence, predicted))
    labels, rows = cases.labels[order], _first(cases.logits)[order]
    starts = np.flatnonzero(np.append(True, (rows[1:] != rows[:-1]).any(axis=1)))
    copies, firsts = np.diff(starts, append=len(labels)) - 1, labels[starts]
    if not (np.bincount(firsts, copies) > _LEAST_COPIES * np.bincount(labels)[: firsts.max() + 1]).any():
        return None
    # Neighbours count only within a predicted class. Its most confident rows have none that are as sure as they.
    side = predicted[order][starts]
    tied = np.flatnonzero((copies > 0) & np.append(side[1:] == side[:-1], False))
    near = tied[:, None] + np.r_[-_NEIGHBOURS // 2 : 0, 1 : _NEIGHBOURS // 2 + 1][None]
    within = near.clip(0, len(firsts) - 1)
    alike = (firsts[within] == firsts[tied, None]) | (side[within] != side[tied, None]) | (within != near)
    by_chance = ((alike.sum(axis=1) + 1) / (_NEIGHBOURS + 1)) ** np.minimum(copies[tied], _MOST_COPIES_JUDGED)
    agree = (np.minimum.reduceat(labels, starts) == np.maximum.reduceat(labels, starts))[tied]
    # The odds of "nine in ten ties are copies" against "none is".
    if np.log(0.1 + 0.9 * agree / by_chance).sum() < math.log(cases.looks / LEVEL):
        return None
    return (
        f"{copies.sum():,} of the {len(labels):,} rows repeat another row's scores and label, as after oversampling, "
        "and a copy is no further evidence. Give each case once, or say which rows belong together with "
        f"{either(command='--group', python='group= (for arrays, groups=)')}."
    )


def _first(logits: np.ndarray) -> np.ndarray:
    """[N, C] of the first view and member."""
    return logits.reshape(-1, *logits.shape[-2:])[0]


def _pooled(logits: np.ndarray) -> np.ndarray:
    """[N, C] of the members' mean pool, on the first view."""
    members = logits[0] if logits.ndim == 4 else logits
    return _first(members) if members.ndim == 2 or len(members) == 1 else np.logaddexp.reduce(log_softmax(members, -1))


def _scores(logits: np.ndarray) -> np.ndarray:
    """[3, N]: the last class's lead over the others, the top class's lead, and the top class."""
    first = _first(logits)
    runner_up, top = np.partition(first, -2, axis=1)[:, -2:].T
    last = first[:, -1] - np.where(first[:, -1] == top, runner_up, top)
    return np.stack([last, top - runner_up, first.argmax(axis=1)])
