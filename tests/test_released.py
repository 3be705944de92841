"""What programs written against earlier releases rely on. Never edit the samples or the lists here to pass these."""

import argparse
import dataclasses
import json
import operator
import re

import numpy as np
import pandas as pd
import public_names
import pytest
from released import full_summary, key_paths

import calib_jax as cj
from calib_jax.cli._parser import build_parser
from experiments.common import flags as study_flags
from support import FITS, ROOT, members, synthetic

SAMPLES = ROOT / "tests" / "samples"
MEMBERS, LABELS = members()
EACH_RELEASE = pytest.mark.parametrize("release", ["0.1", "0.2"])


def parameters(signature):
    """The positional parameters in order, and the set of keyword-only ones, each with its default."""
    positional, keywords, starred = [], set(), False
    for parameter in re.findall(r"(?:[^,( ]|\(.*?\))+", signature[1:-1]):
        keywords.add(parameter) if starred else positional.append(parameter)
        starred |= parameter.startswith("*")
    return [name for name in positional if name != "*"], keywords


def choices(release):
    return json.loads((SAMPLES / f"released_{release}_choices.json").read_text())


@EACH_RELEASE
def test_names_and_keywords(release):
    for line in (SAMPLES / f"released_{release}_names.txt").read_text().splitlines():
        name, bracket, rest = line.partition("(")
        value = operator.attrgetter(name)(cj)
        if bracket:
            (old, old_keywords), (new, new_keywords) = (
                parameters(bracket + rest),
                parameters(public_names.signature(value)),
            )
            # A parameter that had no default may gain one.
            kept = [now.partition("=")[0] if "=" not in was else now for was, now in zip(old, new, strict=False)]
            assert kept == old and old_keywords <= new_keywords, name
            assert all("=" in added for added in {*new[len(old) :], *new_keywords - old_keywords}), name


@EACH_RELEASE
def test_flags_and_choices(release):
    def flags(parser):
        return {flag for action in parser._actions for flag in action.option_strings}

    released = choices(release)
    commands = next(a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction)).choices
    for command, old in released["flags"].items():
        assert set(old) <= flags(commands[command]), command
    assert set(released["study flags"]) <= flags(study_flags.build_parser(""))
    assert set(released["methods"]) <= set(cj.selection.METHODS)
    assert set(released["networks"]) <= set(cj.models.NAMES)
    assert set(released["corruptions"]) <= set(cj.corruptions.NAMES)
    assert set(released.get("metrics", ())) <= set(cj.metrics.METRICS)


def test_fields_of_the_public_classes():
    for name, fields in choices("0.2")["fields"].items():
        cls = operator.attrgetter(name)(cj)
        declared = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
        assert set(fields) <= {*declared, *dir(cls)}, name


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::calib_jax.CalibrationWarning")
def test_every_key_of_the_json(tmp_path):
    assert set(choices("0.2")["json keys"]) <= key_paths(full_summary(tmp_path))


@pytest.mark.parametrize(
    ("sample", "fields"),
    {
        "temperature": "temperature at_bound num_classes",
        "ensemble_temperature": "temperature mixture at_bound",
        "vector": "scale bias converged",
        "beta": "a b c converged",
        "isotonic": "smoothing",
        "histogram": "frequency smoothing",
        "chain": "steps",
        "joint": "temperature at_bound pool",
        "calibrate_then_pool": "calibrators pool",
        "pool_then_calibrate": "calibrator pool",
        "model": "calibrator method class_names scores num_members certificate.certified certificate.threshold "
        "certificate.coverage certificate.risk_bound certificate.units certificate.least_units "
        "certificate.needed_units certificate.max_risk certificate.confidence",
    }.items(),
    ids=lambda value: value.split()[0],
)
def test_fields_of_fits(sample, fields):
    loaded = cj.load(SAMPLES / "fitted_v1" / f"{sample}.npz")
    assert all(operator.attrgetter(field)(loaded) is not None for field in fields.split())
    if sample in FITS:
        assert type(FITS[sample](MEMBERS[0], LABELS)) is type(loaded)


def test_tuples_unpack_in_order():
    arguments = MEMBERS[0], LABELS
    assert cj.metrics.reliability(*arguments)._fields == ("count", "confidence", "accuracy")
    assert cj.metrics.retention(*arguments, [0.5])._fields == ("count", "accuracy")
    assert cj.metrics.risk_coverage(*arguments)._fields == ("coverage", "risk", "confidence")
    assert cj.uncertainty.bootstrap(cj.metrics.nll, *arguments)._fields == ("estimate", "low", "high")


@pytest.mark.slow
def test_fields_of_predictions_and_keys_of_the_summary(tmp_path):
    logits, labels = synthetic(rows=120, classes=2)
    pd.DataFrame(logits, columns=["a", "b"]).assign(label=labels, site="A").to_csv(tmp_path / "a.csv", index=False)
    read = cj.predictions.read(tmp_path / "a.csv")
    assert {"logits", "labels", "class_names", "scores", "columns", "score_columns", "paths", "notes"} <= set(
        vars(read)
    )
    model, selection = cj.predictions.fit(read, max_risk=0.4)
    assert selection.name == model.method and selection.fitted is model.calibrator
    assert selection.candidates[0]._fields == ("name", "nll", "gain", "standard_error")
    summary = json.loads(json.dumps(cj.predictions.evaluate(read, model, subgroup="site").summary, allow_nan=False))
    metrics = {"accuracy", "balanced_accuracy", "nll", "brier", "ece"}
    assert {"rows", "members", "scores", "group", "num_bins", "method", "subgroup"} <= set(summary)
    assert {"certified", "threshold", "max_risk", "coverage", "risk"} <= set(summary["referral"])
    for side in ("before", "after", "change"):
        assert metrics | ({"ece_floor"} if side != "change" else set()) <= set(summary[side])
        assert np.isfinite([summary["intervals"][side][metric] for metric in metrics]).all()
    for part in summary["by_class"] + summary["by_subgroup"]:
        assert {"name", "rows", "coverage", "risk"} <= set(part) and metrics <= set(part["before"]) & set(part["after"])
