"""From a multi-label file to a model, and from a model to calibrated columns."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from calib_jax._core.checks import warn
from calib_jax._core.groups import group_codes
from calib_jax._core.progress import progress_bar
from calib_jax._core.tables import TEXT, find_name, listed, name_key
from calib_jax._core.weights import weights_as_evidence
from calib_jax._core.words import isolated, setting
from calib_jax.multilabel._guard import Entries
from calib_jax.multilabel._scaling import findings_called, fit_named
from calib_jax.predictions._findings_model import FindingsModel, as_two_classes
from calib_jax.predictions._job.cases import Cases
from calib_jax.predictions._job.doubts import labels_are_predictions, labels_missing_by_score
from calib_jax.predictions._job.job import with_equal_chances
from calib_jax.predictions._job.record import FittedOn
from calib_jax.predictions._read.cells import is_missing, place_of, weights_of
from calib_jax.predictions._read.members import repeated_cases
from calib_jax.predictions._read.multi_label import Findings
from calib_jax.predictions._read.source import text_of
from calib_jax.referral import Triage, certify_triage


def cases_of(findings: Findings, group: str | None, weight_column: str | None) -> Cases:
    """Gather every row's patient and weight. The labels of these `Cases` are placeholders: each finding has its own."""
    rows, groups, weights = len(findings.odds), None, np.ones(len(findings.odds))
    if group is not None:
        groups = text_of(findings.path, findings.columns, group)
        missing = is_missing(groups)
        if missing.any():
            place = place_of(findings.path, group, int(missing.argmax()), None)
            raise ValueError(f"{place} names no group. Fill it in.")
    if weight_column is not None:
        weights = weights_of(findings.path, weight_column, text_of(findings.path, findings.columns, weight_column))
    return Cases(findings.odds, np.zeros(rows, int), group_codes(groups, rows), weights, groups)


def doubts_about(findings: Findings, group: str | None) -> list[str]:
    repeated = repeated_cases(findings.columns) if group is None else None
    if repeated is None:
        return []
    name, count = repeated
    return [
        f"The {len(findings.odds):,} rows have only {count:,} values of {name!r}, but each row counts as an "
        f"independent case, which claims more certainty than there is. "
        f"If those are patients, pass {setting(group=name)}."
    ]


def doubts_about_labels(findings: Findings, finding: int, *, is_weighted: bool) -> list[str]:
    logits, labels = as_two_classes(findings.odds[:, finding]), findings.labels[:, finding]
    known, unknown = labels >= 0, (labels < 0) & findings.scored[:, finding]
    doubts = [
        labels_are_predictions(logits[known], labels[known]),
        None if is_weighted else labels_missing_by_score(logits[known], logits[unknown], "Label a random sample."),
    ]
    return list(filter(None, doubts))


def fit_model(
    findings: Findings, goals: dict[str, float], *, group: str | None, weight_column: str | None, seed: int
) -> FindingsModel:
    """`goals` are the keywords of `certify_triage`, or empty for no triage."""
    cases, is_labelled = cases_of(findings, group, weight_column), findings.labels >= 0
    if not (is_labelled & (cases.weights > 0)[:, None]).any():
        raise ValueError(f"{findings.path} has no label left to fit on.")
    counts = weights_as_evidence(cases.weights)[:, None] * is_labelled
    calibrator = fit_named(Entries(findings.odds, findings.labels, counts), findings.names)
    record = FittedOn.of(cases, (), files=(findings.path.name,), group_column=group, weight_column=weight_column)
    positives = tuple(zip(findings.names, (findings.labels == 1).sum(axis=0).tolist(), strict=True))
    return FindingsModel(
        calibrator=calibrator,
        triages=_triages(findings, cases, goals, seed, doubts_about(findings, group)) if goals else (),
        names=findings.names,
        score_columns=findings.score_columns,
        scores=findings.scores,
        percent=findings.percent,
        finest_gaps=findings.finest_gaps,
        fitted_on=dataclasses.replace(record, class_counts=positives, left_out=tuple(findings.left_out.items())),
    )


def _triages(
    findings: Findings, cases: Cases, goals: dict[str, float], seed: int, doubts: Sequence[str]
) -> tuple[Triage, ...]:
    usable, triages = with_equal_chances(cases, seed), []
    codes = None if cases.groups is None else cases.codes
    with progress_bar("Certifying", len(findings.names)) as bar:
        for i, name in enumerate(findings.names):
            odds, labels = findings.exact_odds[:, i], findings.labels[:, i]
            rows = usable & (labels >= 0)
            if rows.any():
                triage = certify_triage(as_two_classes(odds), labels, positive=1, groups=codes, weights=rows, **goals)
            else:  # one negative case gives a triage that is not certified
                triage = certify_triage(as_two_classes(odds[:1]), [0], positive=1, **goals)
                triage = dataclasses.replace(triage, negatives=0 * triage.negatives, grouped=codes is not None)
            own = doubts_about_labels(findings, i, is_weighted=cases.is_weighted) if rows.any() else []
            triages.append(dataclasses.replace(triage, doubts=(*doubts, *(f"{isolated(name)}: {x}" for x in own))))
            bar.update()
    lacking = [name for name, triage in zip(findings.names, triages, strict=True) if not triage.certified]
    if lacking:
        warn(f"The triage is not certified for {findings_called(lacking)}, so every case is referred there.")
    return tuple(triages)


def calibrated_columns(findings: Findings, model: FindingsModel) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The risks [N, L], which are NaN without a score, and the columns that follow them."""
    risks = np.where(findings.scored, expit(np.asarray(model(findings.odds), float)), np.nan)
    names = np.array(model.names, object)
    added = {"prediction": np.array([" | ".join(names[row]) for row in risks >= 0.5], TEXT)}
    for name, triage, odds, scored in zip(
        model.names, model.triages, findings.exact_odds.T, findings.scored.T, strict=False
    ):
        added[f"decision_{name}"] = np.where(scored, triage.columns(as_two_classes(odds))["decision"], "refer")
    return risks, added


def check_not_calibrated(findings: Findings, model: FindingsModel) -> None:
    """Refuse a file that has the columns that `calibrated_columns` gives."""
    if find_name("prediction", list(findings.columns)) is None:
        return
    written = [name_key(f"p_{name}") for name in model.names]
    if list(map(name_key, findings.score_columns)) in ([], written) and findings.scores == "probs":
        raise ValueError(
            f"{findings.path} has the risks of {listed(model.names)} and a column 'prediction', as the output of apply "
            "does, so it may be calibrated already. "
            f"Give the raw scores, or if these are raw, pass {setting(uncalibrated=True)}."
        )
