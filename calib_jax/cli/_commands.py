"""What each command calls and prints."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import calib_jax as cj
from calib_jax._core.words import Decision
from calib_jax._io.atomic import check_output
from calib_jax.predictions._model import Model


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


def fit(flags: argparse.Namespace) -> None:
    check_output(flags.output, filter(None, [*flags.files, flags.labels]))
    predictions = _read(flags, None, flags.group, labels=flags.labels)
    model, selection = cj.predictions.fit(
        predictions,
        method=flags.method,
        max_risk=flags.max_risk,
        confidence=flags.confidence,
        group=flags.group,
        seed=flags.seed,
        positive=flags.positive,
        min_sensitivity=flags.min_sensitivity,
        min_specificity=flags.min_specificity,
        coverage=flags.coverage,
        coverage_by_class=flags.coverage_by_class,
    )
    cj.save(flags.output, model)
    print(selection)
    if (decisions := _decisions(model)) and model.decision_share < 1:
        print(f"A random {model.decision_share:.0%} of the file fitted the decision, and the rest the calibrator.")
    for decision in decisions:
        print(decision._in_words(model.class_names))
        if not getattr(decision, "certified", True) and model.decision_share < 1:
            print(f"That counts this part alone: the whole file needs {1 / model.decision_share:.2f} times as many.")
    print(f"Wrote {flags.output}")


def evaluate(flags: argparse.Namespace) -> None:
    if flags.html:
        check_output(flags.html, filter(None, [*flags.files, flags.labels, flags.model]))
    model = None if flags.model is None else _load(flags.model)
    predictions = _read(flags, model, flags.group, flags.subgroup, labels=flags.labels)
    evaluation = cj.predictions.evaluate(
        predictions, model, group=flags.group, subgroup=flags.subgroup, num_bins=flags.bins, seed=flags.seed
    )
    if flags.html:
        cj.report.write_html(flags.html, evaluation, title=f"Calibration report: {flags.files[0].name}")
        print(f"Wrote {flags.html}", file=sys.stderr if flags.json else sys.stdout)
    if flags.json:
        print(json.dumps(evaluation.summary, indent=2, allow_nan=False))
    else:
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
    for decision in _decisions(model):
        print("\n".join(filter(None, [decision._in_words(model.class_names), decision._warning(model.class_names)])))
    print(f"Wrote {flags.output}")


def _decisions(model: Model) -> list[Decision]:
    return [decision for decision in (model.triage, model.certificate, model.sets) if decision is not None]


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
    predictions = cj.predictions.read(
        *flags.files,
        model=model,
        scores=flags.scores,
        classes=flags.classes,
        ignore=[*flags.ignore, *filter(None, other_columns)],
        label_column=flags.label_column,
        id_column=flags.id_column,
        **options,
    )
    print("\n".join(predictions.notes), file=sys.stderr if getattr(flags, "json", False) else sys.stdout, flush=True)
    return predictions


def _print_table(rows: Sequence[Sequence[str]], text_columns: int = 1) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i]) for i, cell in enumerate(row))
        print("  ".join(cells).rstrip())
