"""What each command calls and prints."""

import argparse
import dataclasses
import itertools
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import calib_jax as cj
from calib_jax._io.atomic import check_output
from calib_jax.predictions._model import Model
from calib_jax.predictions._risks.words import verdict_on
from calib_jax.predictions._types import classes_named, find_name

# The flags that are keywords of `predictions.read`.
_READING = (
    *("scores", "score_column", "classes", "positive", "label_column", "labels", "labels_from", "id_column"),
    *("case", "member_column", "drop_missing", "sheet", "uncalibrated"),
)


def demo(flags: argparse.Namespace) -> None:
    from calib_jax.cli import _demo

    setup = _demo.digits(flags.seed) if flags.data is None else _demo.from_folder(flags.data, flags.seed)
    print(
        f"Training {flags.members} networks with mixup on {len(setup.train)} images; testing on {len(setup.test):,}.",
        flush=True,
    )
    outcome = _demo.run(setup, flags.out, flags.members, flags.epochs, flags.seed)
    print(f"\n1. Fit, on {len(setup.validation)} clean images.\n{outcome.pipeline}\n\n2. Predict.")
    cells = [[f"{x:.3f}" if isinstance(x, float) else x for x in row.values()] for row in outcome.rows]
    _print_table([["Test set", "Method", "Accuracy", "ECE", "NLL", "Brier"], *cells], text_columns=2)
    print(f"Single model: the mean over members. Shifted: {', '.join(_demo.SHIFTS)} at severity {_demo.SEVERITY}.")
    print("\n3. Adapt, without labels.")
    for name, adapted in outcome.adapted.items():
        print(f"{name.capitalize()}: {adapted.adaptation}")
    print("\n4. Decide, with the pipeline as fitted. An adapted one drops its certificate, which was for clean images.")
    for name, (share, errors) in outcome.accepted.items():
        print(
            f"{name.capitalize()}: "
            + (f"{share:.0%} accepted, with {errors:.1%} errors." if share else "all referred.")
        )
    print(
        f"\n5. Save. Wrote pipeline.npz, calibrator.npz (without views), results.csv and reliability.png in {flags.out}"
    )


def check(flags: argparse.Namespace) -> None:
    _read(flags, None if flags.model is None else _load(flags.model))


def fit(flags: argparse.Namespace) -> None:
    check_output(flags.output, filter(None, [*flags.files, flags.labels]))
    predictions = _read(flags, None, flags.group)
    model, selection = cj.predictions.fit(
        predictions,
        method=flags.method,
        max_risk=flags.max_risk,
        confidence=flags.confidence,
        group=flags.group,
        seed=flags.seed,
        min_sensitivity=flags.min_sensitivity,
        min_specificity=flags.min_specificity,
        coverage=flags.coverage,
        coverage_by_class=flags.coverage_by_class,
    )
    cj.save(flags.output, model)
    print(selection)
    if model.decisions and model.decision_share < 1:
        print(f"A random {model.decision_share:.0%} of the file fitted the decision, and the rest the calibrator.")
    for decision in jax.device_get(model.decisions):
        print(decision._in_words(model.class_names))
        if not getattr(decision, "certified", True) and model.decision_share < 1:
            print(f"That counts this part alone: the whole file needs {1 / model.decision_share:.2f} times as many.")
    print(f"Wrote {flags.output}")


def evaluate(flags: argparse.Namespace) -> None:
    if flags.html:
        check_output(flags.html, filter(None, [*flags.files, flags.labels, flags.model]))
    model = None if flags.model is None else _load(flags.model)
    lists = {text: text.split(",") for text in flags.subgroup}
    predictions = _read(flags, model, flags.group, *lists, *itertools.chain(*lists.values()), *dict(flags.bands))
    # A column's own name may hold a comma.
    subgroups = [
        names if find_name(text, list(predictions.columns)) is None else [text] for text, names in lists.items()
    ]
    evaluation = cj.predictions.evaluate(
        predictions,
        model,
        group=flags.group,
        subgroup=[name.strip() for names in subgroups for name in names],
        num_bins=flags.bins,
        seed=flags.seed,
        thresholds=flags.thresholds,
        bands=dict(flags.bands),
    )
    if flags.html:
        cj.report.write_html(flags.html, evaluation, title=f"Calibration report: {flags.files[0].name}")
        print(f"Wrote {flags.html}", file=sys.stderr if flags.json else sys.stdout)
    if flags.json:
        print(json.dumps(evaluation.summary, indent=2, allow_nan=False))
        return
    if "positive" in evaluation.summary:
        verdict = verdict_on(evaluation.summary)
        print("", verdict.headline, " ".join(verdict.direction), " ".join(verdict.consequences), "", sep="\n")
        _print_table(evaluation._risk_table())
        print()
    _print_table(evaluation.table())
    print("\n".join(evaluation.findings()))


def apply(flags: argparse.Namespace) -> None:
    check_output(flags.output, [*flags.files, flags.model])
    model = _load(flags.model)
    added = cj.predictions.write_calibrated(flags.output, _read(flags, model, with_labels=False), model)
    for column in (name for name in ("decision", "referral") if name in added):
        counts = ", ".join(f"{name} {count:,}" for name, count in zip(*np.unique_counts(added[column]), strict=True))
        print(
            f"{np.sum(added[column] == 'refer'):,} of {len(added[column]):,} cases are referred ({column}: {counts})."
        )
    for decision in jax.device_get(model.decisions):
        print("\n".join(filter(None, [decision._in_words(model.class_names), decision._warning(model.class_names)])))
    print(f"Wrote {flags.output}")


def update(flags: argparse.Namespace) -> None:
    check_output(flags.output, filter(None, [*flags.files, flags.labels, flags.model]))
    old, prevalence = _load(flags.model), flags.prevalence
    if flags.positive:
        old = dataclasses.replace(old, positive=classes_named(old, flags.positive))
    with_labels = prevalence is None and not flags.no_labels
    if flags.labels and not with_labels:
        raise ValueError("An update uses --labels or else --prevalence or --no-labels. Leave one out.")
    predictions = _read(flags, old, flags.group, with_labels=with_labels) if flags.files else None
    model = cj.predictions.update(old, predictions, prevalence=prevalence, group=flags.group, seed=flags.seed)
    cj.save(flags.output, model)
    if old.adaptation is not None:
        print("This replaces the model's earlier update.")
    print(model.adaptation)
    for c in (old.positive or range(len(old.class_names)))[:10] if old.mean_probs is not None else ():
        was, now = (np.asarray(each.mean_probs)[c] for each in (old, model))
        print(f"The mean probability of {old.class_names[c]} is {now:.1%} here, and was {was:.1%} at the old site.")
    if prevalence is None and predictions is not None and predictions.labels is None:
        print("Without labels a change of prevalence is not corrected. State it with --prevalence, or label 50 cases.")
    elif prevalence is None:
        print("This takes the labelled cases for a random sample of the site's, and learns its prevalence from them.")
    print(
        (
            "The old certificate no longer holds, so this model makes no decisions."
            if old.decisions
            else "No certificate from the old site holds here."
        )
        + " For a guarantee, run calib-jax fit on labelled cases of this site."
    )
    print(f"Wrote {flags.output}")


def _load(path: Path) -> Model:
    model = cj.load(path)
    if not isinstance(model, Model):
        raise ValueError(
            f"{path} holds a calibrator without class names. "
            "Use calib_jax.load on it, or make a model with calib-jax fit."
        )
    return model


def _read(
    flags: argparse.Namespace, model: Model | None, *other_columns: str | None, **options: Any
) -> "cj.predictions.Predictions":
    stated = {name: value for name in _READING if (value := getattr(flags, name, None)) is not None}
    ignore = [*flags.ignore, *filter(None, other_columns)]
    predictions = cj.predictions.read(*flags.files, model=model, ignore=ignore, **stated, **options)
    print("\n".join(predictions.notes), file=sys.stderr if getattr(flags, "json", False) else sys.stdout, flush=True)
    return predictions


def _print_table(rows: Sequence[Sequence[str]], text_columns: int = 1) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i]) for i, cell in enumerate(row))
        print("  ".join(cells).rstrip())
