"""What each command calls and prints."""

import argparse
import dataclasses
import itertools
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import calib_jax as cj
from calib_jax._core.atomic import check_output
from calib_jax._core.tables import find_name
from calib_jax.base import Decision
from calib_jax.cli._parser import ALARM, MAX_ERROR
from calib_jax.conformal._sets import empty_and_full_in_words
from calib_jax.predictions._cutoffs import AmbiguousCutoffError, raw_cutoffs
from calib_jax.predictions._findings_model import FindingsModel
from calib_jax.predictions._model import Model
from calib_jax.predictions._types import classes_named

# The flags that are keywords of `predictions.read`.
_READING = (
    *("scores", "score_column", "classes", "positive", "label_column", "labels", "labels_from", "id_column"),
    *("case", "member_column", "drop_missing", "drop_label", "sheet", "uncalibrated"),
)


def demo(flags: argparse.Namespace) -> None:
    from calib_jax.cli import _demo  # only now, because it loads the networks

    _demo.main(flags)


def check(flags: argparse.Namespace) -> None:
    _read(flags, None if flags.model is None else _load(flags.model))


def fit(flags: argparse.Namespace) -> None:
    check_output(flags.output, filter(None, [*flags.files, flags.labels]))
    predictions = _read(flags, None, flags.group, flags.weight_column, flags.coverage_by)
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
        coverage_by=flags.coverage_by,
        keep_top_class=flags.keep_top_class,
        weight_column=flags.weight_column,
    )
    cj.save(flags.output, model)
    print(selection)
    if model.decisions and model.fitted_on and model.fitted_on.is_weighted:
        print(
            f"A guarantee needs cases that all had the same chance of being labelled. The file was thinned to such "
            f"cases at random, and {model.decision_share:.1%} of it fitted the decision."
        )
    elif model.decisions and model.decision_share < 1:
        print(f"A random {model.decision_share:.0%} of the file fitted the decision, and the rest the calibrator.")
    for decision in model.decisions:
        print(decision.describe(model.class_names))
        if not decision._is_certified and model.decision_share < 1:
            print(f"That counts this part alone: the whole file needs {1 / model.decision_share:.2f} times as many.")
    for sentence in raw_cutoffs(model):
        print(sentence)
    print(f"Wrote {flags.output}, whose fingerprint is {model._fingerprint()}.")


def evaluate(flags: argparse.Namespace) -> None:
    _check_page(flags, *flags.files, flags.model)
    model = None if flags.model is None else _load(flags.model)
    lists = {text: text.split(",") for text in flags.subgroup}
    named = flags.group, flags.weight_column, flags.site, *lists, *itertools.chain(*lists.values()), *dict(flags.bands)
    predictions = _read(flags, model, *named)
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
        weight_column=flags.weight_column,
        site=flags.site,
    )
    _report(flags, evaluation, f"Calibration report: {flags.files[0].name}")


def compare(flags: argparse.Namespace) -> None:
    _check_page(flags, flags.old, flags.new)
    old, new = (_read(flags, None, flags.group, flags.weight_column, files=[path]) for path in (flags.old, flags.new))
    options = {name: getattr(flags, name) for name in ("id_column", "group", "weight_column", "thresholds", "seed")}
    _report(flags, cj.predictions.compare(old, new, **options), f"{flags.new.name} against {flags.old.name}")


def monitor(flags: argparse.Namespace) -> int:
    _check_page(flags, *flags.files, flags.model)
    model = _load(flags.model)
    predictions = _read(flags, model, flags.group, flags.date, allow_unlabelled=True)
    options = {name: getattr(flags, name) for name in ("date", "group", "label_delay", "confidence", "seed")}
    replay = cj.predictions.monitor(predictions, model, **options)
    _report(flags, replay, f"Monitoring report: {flags.files[0].name}")
    return ALARM if replay.summary["alarm"] else 0


def _check_page(flags: argparse.Namespace, *inputs: Path | None) -> None:
    if flags.html:
        check_output(flags.html, filter(None, [*inputs, flags.labels]))


def _report(flags: argparse.Namespace, result: Any, title: str) -> None:
    if flags.html:
        cj.report.write_html(flags.html, result, title=title)
        print(f"Wrote {flags.html}", file=sys.stderr)
    print(json.dumps(result.summary, indent=2, allow_nan=False) if flags.json else f"\n{result}")


def apply(flags: argparse.Namespace) -> None:
    check_output(flags.output, [*flags.files, flags.model])
    model = _load(flags.model)
    flags.drop_missing |= flags.refer_missing
    predictions = _read(flags, model, with_labels=False)
    added = cj.predictions.write_calibrated(flags.output, predictions, model, refer_missing=flags.refer_missing)
    for column in (name for name in ("decision", "referral") if name in added):
        counts = ", ".join(f"{name} {count:,}" for name, count in zip(*np.unique_counts(added[column]), strict=True))
        print(
            f"{np.sum(added[column] == 'refer'):,} of {len(added[column]):,} cases are referred ({column}: {counts})."
        )
    for decision in (each for each in model.decisions if isinstance(each, Decision)):
        print(decision._explained(model.class_names))
    if "set_size" in added:
        empty, full = (float(np.mean(added["set_size"] == size)) for size in (0, len(model.class_names)))
        print(f"In this file: {empty_and_full_in_words(empty, full) or 'hardly any set is empty or full.'}")
    print(f"Wrote {flags.output}")


def update(flags: argparse.Namespace) -> None:
    check_output(flags.output, filter(None, [*flags.files, flags.labels, flags.model]))
    old, prevalence = _load(flags.model), flags.prevalence
    if flags.positive:
        old = dataclasses.replace(old, positive=classes_named(old, flags.positive))
    if flags.labels and flags.no_labels:
        raise ValueError("An update uses --labels or else --no-labels. Leave one out.")
    predictions = None
    if flags.files:
        how: dict[str, Any] = {
            "with_labels": not flags.no_labels,
            "allow_unlabelled": prevalence is not None and not flags.drop_missing,
        }
        predictions = _read(flags, old, flags.group, flags.weight_column, **how)
    if predictions is not None and predictions.labels is not None and prevalence is not None:
        classes = np.unique(predictions.labels)
        if classes[0] < 0 or len(classes) < len(old.class_names):
            print("The labels are not used, because some row lacks one or some class has none.")
            predictions = dataclasses.replace(predictions, labels=None)
    options = {name: getattr(flags, name) for name in ("prevalence", "group", "seed", "weight_column")}
    model = cj.predictions.update(old, predictions, **options)
    cj.save(flags.output, model)
    if old.adaptation is not None:
        print("This replaces the model's earlier update.")
    print(model.adaptation)
    for c in (old.positive or range(len(old.class_names)))[:10] if old.mean_probs is not None else ():
        was, now = (np.asarray(each.mean_probs)[c] for each in (old, model))
        here = f"is {now:.1%} here" if predictions else "is not known here without the site's predictions"
        print(f"The mean probability of {old.class_names[c]} {here}, and was {was:.1%} at the old site.")
    print(_what_an_update_assumes(predictions, prevalence is not None, flags.weight_column is not None))
    print(
        (
            "The old certificate no longer holds, so this model makes no decisions."
            if old.decisions
            else "No certificate from the old site holds here."
        )
        + " For a guarantee, run calib-jax fit on labelled cases of this site."
    )
    print(f"Wrote {flags.output}")


def _what_an_update_assumes(predictions: "cj.predictions.Predictions | None", stated: bool, weighted: bool) -> str:
    if predictions is None:
        return "This takes the site to differ in its prevalence alone."
    if predictions.labels is None:
        if stated:
            return "This takes the file's cases for a random sample of the site's."
        return "Without labels a change of prevalence is not corrected. State it with --prevalence, or label 50 cases."
    if stated:
        return "The labelled cases were weighted to the stated prevalence, so they may have been picked by outcome."
    sample = "weighted" if weighted else "random"
    return f"This takes the labelled cases for a {sample} sample of the site's, and learns its prevalence from them."


def show(flags: argparse.Namespace) -> None:
    from calib_jax._export.description import describe, in_words

    description = describe(cj.load(flags.model))
    print(json.dumps(description, indent=2, allow_nan=False) if flags.json else in_words(description))


def export(flags: argparse.Namespace) -> None:
    check_output(flags.output, [flags.model])
    suffix = flags.output.suffix.lower()
    if suffix not in (".onnx", ".csv"):
        raise ValueError(f"Cannot write {flags.output}. End the name with .onnx for a graph, or with .csv for a table.")
    if flags.float64 if suffix == ".csv" else flags.max_error is not None:
        raise ValueError("--max-error is for a .csv table, and --float64 for an .onnx graph. Leave the other out.")
    (_export_table if suffix == ".csv" else _export_graph)(flags)


def _export_graph(flags: argparse.Namespace) -> None:
    from calib_jax._export.export import write_onnx

    try:
        about = write_onnx(flags.output, cj.load(flags.model), None, "float64" if flags.float64 else "float32")
    except ModuleNotFoundError as error:
        raise ValueError(str(error)) from error
    print(f"Input logits {about['input']}.")
    for name, meaning in about["outputs"].items():
        print(f"Output {name}: {meaning}.")
    print(f"Promise: {about['promise']}\nWrote {flags.output}")


def _export_table(flags: argparse.Namespace) -> None:
    from calib_jax._export import table

    max_error = MAX_ERROR if flags.max_error is None else flags.max_error
    if not 1e-5 <= max_error <= 0.1:
        raise ValueError(f"--max-error is a fraction from 0.00001 to 0.1, got {max_error}.")
    tests = table.tests_path(flags.output)
    check_output(tests, [flags.model])
    model = cj.load(flags.model)
    try:
        found = table.tabulate(model, max_error)
    except AmbiguousCutoffError as error:
        raise ValueError(f"{error} Fit again with --method platt, or export it with -o model.onnx.") from error
    except table.NoTableError as error:
        raise ValueError(f"{error} Export this one with -o model.onnx.") from error
    table.write(flags.output, found)
    print(*found.notes(), f"Wrote {flags.output} ({len(found.risks):,} rows), and test cases in {tests}", sep="\n")


def _load(path: Path) -> Model:
    model = cj.load(path)
    if isinstance(model, FindingsModel):
        raise ValueError(f"{path} is a multi-label model. check, evaluate and apply take it, with --multi-label.")
    if not isinstance(model, Model):
        raise ValueError(
            f"{path} holds a {type(model).__name__}, not a model for files with their class names. "
            "Use calib_jax.load on it, or make a model with calib-jax fit."
        )
    return model


def _read(
    flags: argparse.Namespace,
    model: Model | None,
    *other_columns: str | None,
    files: Sequence[Path] = (),
    **options: Any,
) -> "cj.predictions.Predictions":
    stated = {name: value for name, value in vars(flags).items() if name in _READING and value is not None}
    ignore = [*flags.ignore, *filter(None, other_columns)]
    predictions = cj.predictions.read(*(files or flags.files), model=model, ignore=ignore, **stated, **options)
    print("\n".join(predictions.notes), file=sys.stderr if getattr(flags, "json", False) else sys.stdout, flush=True)
    return predictions
