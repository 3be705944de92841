"""What each command calls and prints with --multi-label."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

import calib_jax as cj
from calib_jax._core.atomic import check_output
from calib_jax._core.tables import find_name
from calib_jax.predictions import _findings_job as _job
from calib_jax.predictions._apply import check_suffix, write_columns
from calib_jax.predictions._evaluate.entry import checked_thresholds
from calib_jax.predictions._evaluate.findings import evaluate_findings
from calib_jax.predictions._findings_model import FindingsModel, promise_in_words
from calib_jax.predictions._fit import check_requests
from calib_jax.predictions._read.multi_label import Findings, read_findings
from calib_jax.predictions._read.source import Hints

# Flags for one class a case, with their defaults.
_NOT_FOR_FINDINGS = dict.fromkeys(
    ("positive", "max_risk", "coverage", "coverage_by", "site", "labels_from", "case", "member_column")
) | {"method": "auto", "coverage_by_class": False, "keep_top_class": False, "subgroup": [], "bands": [], "bins": 15}


def check(flags: argparse.Namespace) -> None:
    _read(flags, None if flags.model is None else _load(flags.model))


def fit(flags: argparse.Namespace) -> None:
    check_output(flags.output, filter(None, [*flags.files, flags.labels]))
    goals = {"min_sensitivity": flags.min_sensitivity, "min_specificity": flags.min_specificity}
    check_requests(goals, flags.confidence, (1,), {})
    goals = {} if flags.min_sensitivity is None else goals | {"confidence": flags.confidence}
    findings = _read(flags, None, flags.group, flags.weight_column)
    model = _job.fit_model(findings, goals, group=flags.group, weight_column=flags.weight_column, seed=flags.seed)
    cj.save(flags.output, model)
    print(model)
    print(f"Wrote {flags.output}, whose fingerprint is {model._fingerprint()}.")


def evaluate(flags: argparse.Namespace) -> None:
    if flags.html:
        check_output(flags.html, filter(None, [*flags.files, flags.model, flags.labels]))
    model, thresholds = None if flags.model is None else _load(flags.model), checked_thresholds(flags.thresholds, (1,))
    findings = _read(flags, model, flags.group, flags.weight_column)
    evaluation = evaluate_findings(
        findings,
        model,
        group=flags.group or _carried_over(model, findings, "group_column"),
        weight_column=flags.weight_column or _carried_over(model, findings, "weight_column"),
        thresholds=thresholds,
        seed=flags.seed,
    )
    if flags.html:
        from calib_jax.report._findings import write_page

        write_page(flags.html, evaluation, f"Calibration report: {flags.files[0].name}")
        print(f"Wrote {flags.html}", file=sys.stderr)
    print(json.dumps(evaluation.summary, indent=2, allow_nan=False) if flags.json else f"\n{evaluation}")


def apply(flags: argparse.Namespace) -> None:
    check_output(flags.output, [*flags.files, flags.model])
    check_suffix(flags.output)
    model = _load(flags.model)
    flags.drop_missing |= flags.refer_missing
    findings = _read(flags, model, with_labels=False)
    risks, added = _job.calibrated_columns(findings, model)
    write_columns(flags.output, findings.columns, model.names, risks, added)
    unscored = int((~findings.scored).sum())
    if unscored:
        print(f"{unscored:,} scores are missing. Their risks are blank, and any triage refers them.")
    for name in (name for name in added if name != "prediction"):
        counts = zip(*np.unique_counts(added[name]), strict=True)
        print(f"{name}: {', '.join(f'{outcome} {count:,}' for outcome, count in counts)}")
    print(*promise_in_words(model), f"Wrote {flags.output}", sep="\n")


def _carried_over(model: FindingsModel | None, findings: Findings, setting: str) -> str | None:
    name = None if model is None else getattr(model.fitted_on, setting)
    return name if name is not None and find_name(name, list(findings.columns)) is not None else None


def _load(path: Path) -> FindingsModel:
    model = cj.load(path)
    if not isinstance(model, FindingsModel):
        raise ValueError(f"{path} was not made by calib-jax fit --multi-label. Leave that flag out, or fit with it.")
    return model


def _read(
    flags: argparse.Namespace, model: FindingsModel | None, *other_columns: str | None, with_labels: bool = True
) -> Findings:
    for name, default in _NOT_FOR_FINDINGS.items():
        if getattr(flags, name, default) != default:
            raise ValueError(
                f"--{name.replace('_', '-')} does not go with --multi-label. Leave it out, or read one finding at a "
                "time with --score-column and --label-column."
            )
    if len(flags.files) > 1 or flags.scores == "confidence":
        raise ValueError("--multi-label reads one file, of logits, probabilities or percentages. Pool members first.")
    hints = Hints(
        label_column=flags.label_column,
        score_columns=tuple(flags.score_column or ()),
        classes=tuple(flags.classes) if flags.classes else None,
        positive=(),
        ignore=(*flags.ignore, *filter(None, [flags.id_column, *other_columns])),
        id_column=flags.id_column,
        scores=flags.scores,
        sheet=flags.sheet,
        labels_from=None,
        drop_labels=tuple(getattr(flags, "drop_label", None) or ()),
        model=model,
    )
    labels = getattr(flags, "labels", None)
    findings = read_findings(flags.files[0], labels, hints, with_labels=with_labels, drop_missing=flags.drop_missing)
    if model is not None and not flags.uncalibrated:
        _job.check_not_calibrated(findings, model)
    print("\n".join(findings.notes), file=sys.stderr if getattr(flags, "json", False) else sys.stdout, flush=True)
    return findings
