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
from calib_jax._core.atomic import PAGE, SAVED, Kind, check_output
from calib_jax._core.tables import find_name
from calib_jax._core.words import option
from calib_jax.cli._parser import ALARM, MAX_ERROR, NOT_CHECKED
from calib_jax.conformal._sets import empty_and_full_in_words
from calib_jax.predictions import Evaluation, Model, Predictions
from calib_jax.predictions._apply import CALIBRATED, check_suffix
from calib_jax.predictions._cutoffs import AmbiguousCutoffError, raw_cutoffs
from calib_jax.predictions._evaluate.findings import evaluate_findings, monitor_findings
from calib_jax.predictions._findings import FindingsModel, fit_findings, promise_in_words, write_findings
from calib_jax.predictions._gate import carried_weight_column
from calib_jax.predictions._read.multi_label import read_multi_label
from calib_jax.predictions._types import classes_named

# The flags that are keywords of `predictions.read`.
_READING = (
    *("scores", "score_column", "classes", "positive", "label_column", "labels", "labels_from", "id_column"),
    *("case", "member_column", "drop_missing", "drop_label", "sheet", "uncalibrated"),
)
# The flags for one class a case, with their defaults.
_NOT_FOR_FINDINGS = dict.fromkeys(("positive", "labels_from", "max_risk", "coverage", "coverage_by"))
_NOT_FOR_FINDINGS |= {"method": "auto", "coverage_by_class": False, "keep_top_class": False, "bins": 15}
_NO_LUCK = 1e-3


def demo(flags: argparse.Namespace) -> None:
    from calib_jax.cli import _demo  # only now, because it loads the networks

    _demo.main(flags)


def check(flags: argparse.Namespace) -> None:
    _read(flags, _load(flags))


def fit(flags: argparse.Namespace) -> None:
    _check_output(flags, flags.output, SAVED)
    options = _keywords(flags, "min_sensitivity", "min_specificity", "confidence", "group", "weight_column", "seed")
    predictions = _read(flags, None, flags.group, flags.weight_column, flags.coverage_by)
    if flags.multi_label:
        model: Any = fit_findings(predictions, **options)
        cj.save(flags.output, model)
        print(model)
    else:
        options |= _keywords(flags, "method", "max_risk", "coverage", "coverage_by_class", "coverage_by")
        model, selection = cj.predictions.fit(predictions, keep_top_class=flags.keep_top_class, **options)
        cj.save(flags.output, model)
        print(selection)
        _print_decisions(model)
    print(f"Wrote {flags.output}, whose fingerprint is {model._fingerprint()}.")


def _print_decisions(model: Model) -> None:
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


def evaluate(flags: argparse.Namespace) -> None:
    _check_output(flags, flags.html, PAGE)
    model, lists = _load(flags), {text: text.split(",") for text in flags.subgroup}
    named = flags.group, flags.weight_column, flags.site, *lists, *itertools.chain(*lists.values()), *dict(flags.bands)
    predictions = _read(flags, model, *named)
    # A column's own name may hold a comma.
    subgroups = [
        names if find_name(text, list(predictions.columns)) is None else [text] for text, names in lists.items()
    ]
    evaluation = (evaluate_findings if flags.multi_label else cj.predictions.evaluate)(
        predictions,
        model,
        subgroup=[name.strip() for names in subgroups for name in names],
        num_bins=flags.bins,
        bands=dict(flags.bands),
        **_keywords(flags, "group", "weight_column", "site", "thresholds", "seed"),
    )
    _report(flags, evaluation, f"Calibration report: {flags.files[0].name}")


def compare(flags: argparse.Namespace) -> None:
    flags.files = [flags.old, flags.new]
    _check_output(flags, flags.html, PAGE)
    old, new = (_read(flags, None, flags.group, flags.weight_column, files=[path]) for path in flags.files)
    options = _keywords(flags, "id_column", "group", "weight_column", "thresholds", "seed")
    _report(flags, cj.predictions.compare(old, new, **options), f"{flags.new.name} against {flags.old.name}")


def monitor(flags: argparse.Namespace) -> int:
    _check_output(flags, flags.html, PAGE)
    model = _load(flags)
    predictions = _read(flags, model, flags.group, flags.weight_column, flags.date, allow_unlabelled=True)
    options = _keywords(flags, "date", "group", "weight_column", "label_delay", "confidence", "seed")
    replay = (monitor_findings if flags.multi_label else cj.predictions.monitor)(predictions, model, **options)
    _report(flags, replay, f"Monitoring report: {flags.files[0].name}")
    return ALARM if replay.summary["alarm"] else 0 if replay.summary["checked"] else NOT_CHECKED


def _report(flags: argparse.Namespace, result: Evaluation, title: str) -> None:
    if flags.html:
        cj.report.write_html(flags.html, result, title=title)
        print(f"Wrote {flags.html}", file=sys.stderr)
    print(json.dumps(result.summary, indent=2, allow_nan=False) if flags.json else f"\n{result}")


def apply(flags: argparse.Namespace) -> int:
    _check_output(flags, flags.output, CALIBRATED)
    check_suffix(flags.output)
    flags.drop_missing |= flags.refer_missing
    model = _load(flags)
    predictions = _read(flags, model, with_labels=False)
    if flags.multi_label:
        added = write_findings(flags.output, predictions, model, despite_drift=flags.despite_drift)
        promises = promise_in_words(model)
        if unscored := np.sum(~predictions.scored):
            print(f"{unscored:,} scores are missing. Their risks are blank, and any triage refers them.")
    else:
        options = _keywords(flags, "refer_missing", "despite_drift")
        added = cj.predictions.write_calibrated(flags.output, predictions, model, **options)
        promises = [decision._explained(model.class_names) for decision in model._promising]
    for column, cells in added.items():
        if column == "referral" or column.startswith("decision"):
            counts = ", ".join(f"{name} {count:,}" for name, count in zip(*np.unique_counts(cells), strict=True))
            print(f"{np.sum(cells == 'refer'):,} of {len(cells):,} cases are referred ({column}: {counts}).")
    for sentence in ["The predictions have drifted, so no promise holds."] if promises and added.drifted else promises:
        print(sentence)
    if "set_size" in added:
        empty, full = (float(np.mean(added["set_size"] == size)) for size in (0, len(model.class_names)))
        print(f"In this file: {empty_and_full_in_words(empty, full) or 'hardly any set is empty or full.'}")
    print(f"Wrote {flags.output}")
    return ALARM if added.stopped else 0


def update(flags: argparse.Namespace) -> None:
    _check_output(flags, flags.output, SAVED)
    old, prevalence = _load(flags), flags.prevalence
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
        predictions = _usable_with(prevalence, old, predictions, predictions.labels)
    model = cj.predictions.update(old, predictions, **_keywords(flags, "prevalence", "group", "seed", "weight_column"))
    cj.save(flags.output, model)
    if prevalence is None and predictions is not None and predictions.labels is None:
        stays = "Nothing changes, and the earlier update stays. To replace it, give --prevalence or 50 labelled cases."
        print(stays if model.adaptation and not model.adaptation._changes_nothing else model.adaptation)
    else:
        _print_update(old, model, predictions)
        is_weighted = bool(predictions and (flags.weight_column or carried_weight_column(old, predictions)))
        print(_what_an_update_assumes(predictions, prevalence is not None, is_weighted))
    print(
        (
            "The old certificate no longer holds, so this model makes no decisions."
            if old.decisions
            else "No certificate from the old site holds here."
        )
        + " For a guarantee, run calib-jax fit on labelled cases of this site."
    )
    print(f"Wrote {flags.output}")


def _print_update(old: Model, model: Model, predictions: Predictions | None) -> None:
    if old.adaptation is not None and not old.adaptation._changes_nothing:
        print("This replaces the model's earlier update.")
    print(model.adaptation)
    for c in (old.positive or range(len(old.class_names)))[:10] if old.mean_probs is not None else ():
        was, now = (np.asarray(each.mean_probs)[c] for each in (old, model))
        here = f"is {now:.1%} here" if predictions else "is not known here without the site's predictions"
        print(f"The mean probability of {old.class_names[c]} {here}, and was {was:.1%} at the old site.")


def _usable_with(prevalence: Any, old: Model, predictions: Predictions, labels: np.ndarray) -> Predictions | None:
    """Labels can be weighted to a prevalence only if every row and every class has some."""
    absent = np.setdiff1d(np.arange(len(old.class_names)), labels)
    if labels.min() >= 0 and not absent.size:
        return predictions
    print("The labels are not used, because some row lacks one or some class has none.")
    shares = np.asarray(cj.predictions.update(old, prevalence=prevalence).mean_probs, float)
    if labels.min() >= 0 and (1 - shares[absent].sum()) ** len(labels) < _NO_LUCK:
        print("Nor are the scores: a random sample of so many cases would hold the missing classes.")
        return None
    return dataclasses.replace(predictions, labels=None)


def _what_an_update_assumes(predictions: Predictions | None, stated: bool, weighted: bool) -> str:
    if predictions is None:
        return "This takes the site to differ in its prevalence alone."
    if predictions.labels is None:
        return "This takes the file's cases for a random sample of the site's."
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
    check_output(flags.output, kind=table.TABLE)
    check_output(tests, [flags.model], table.TESTS)
    model = cj.load(flags.model)
    try:
        found = table.tabulate(model, max_error)
    except AmbiguousCutoffError as error:
        raise ValueError(f"{error} Fit again with --method platt, or export it with -o model.onnx.") from error
    except table.NoTableError as error:
        raise ValueError(f"{error} Export this one with -o model.onnx.") from error
    table.write(flags.output, found)
    print(*found.notes(), f"Wrote {flags.output} ({len(found.risks):,} rows), and test cases in {tests}", sep="\n")


def _keywords(flags: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: vars(flags)[name] for name in names}


def _check_output(flags: argparse.Namespace, path: Path | None, kind: Kind) -> None:
    """Before the work starts, so that none is wasted."""
    inputs = [*flags.files, *(vars(flags).get(name) for name in ("model", "labels"))]
    if path is not None:
        check_output(path, filter(None, inputs), kind)


def _load(flags: argparse.Namespace) -> Any:
    """A `Model`, with --multi-label a `FindingsModel`, or None if the command names none."""
    if flags.model is None:
        return None
    model, path = cj.load(flags.model), flags.model
    if isinstance(model, FindingsModel if flags.multi_label else Model):
        return model
    if isinstance(model, FindingsModel):
        raise ValueError(
            f"{path} is a multi-label model. check, evaluate, apply and monitor take it, with --multi-label."
        )
    if isinstance(model, Model):
        raise ValueError(f"{path} was not made by calib-jax fit --multi-label. Leave that flag out, or fit with it.")
    raise ValueError(
        f"{path} holds a {type(model).__name__}, not a model for files with their class names. "
        "Use calib_jax.load on it, or make a model with calib-jax fit."
    )


def _read(
    flags: argparse.Namespace, model: Any, *other_columns: str | None, files: Sequence[Path] = (), **options: Any
) -> Any:
    """`Predictions`, or with --multi-label `Findings`."""
    given = vars(flags)
    for name, default in _NOT_FOR_FINDINGS.items():
        if flags.multi_label and given.get(name, default) != default:
            raise ValueError(
                f"{option(name)} does not go with --multi-label. Leave it out, or read one finding at a time with "
                "--score-column and --label-column."
            )
    options |= {name: value for name, value in given.items() if name in _READING and value is not None}
    read: Any = read_multi_label if flags.multi_label else cj.predictions.read
    predictions = read(
        *(files or flags.files), model=model, ignore=[*flags.ignore, *filter(None, other_columns)], **options
    )
    print("\n".join(predictions.notes), file=sys.stderr if given.get("json") else sys.stdout, flush=True)
    return predictions
