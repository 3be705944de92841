"""What programs written against release 0.1 rely on. Never edit the samples or the lists here to make these pass."""

import argparse
import json
import operator
import re

import numpy as np
import pandas as pd
import public_names
import pytest

import calib_jax as cj
from calib_jax.cli._parser import build_parser
from experiments.common import flags as study_flags
from support import FITS, ROOT, members, succeeds, synthetic

SAMPLES = ROOT / "tests" / "samples"
MEMBERS, LABELS = members()


def parameters(signature):
    """The positional parameters in order, and the set of keyword-only ones, each with its default."""
    positional, keywords, starred = [], set(), False
    for parameter in re.findall(r"(?:[^,( ]|\(.*?\))+", signature[1:-1]):
        keywords.add(parameter) if starred else positional.append(parameter)
        starred |= parameter.startswith("*")
    return [name for name in positional if name != "*"], keywords


def test_names_and_keywords():
    for line in (SAMPLES / "released_0.1_names.txt").read_text().splitlines():
        name, bracket, rest = line.partition("(")
        value = operator.attrgetter(name)(cj)
        if bracket:
            (old, old_keywords), (new, new_keywords) = (
                parameters(bracket + rest),
                parameters(public_names.signature(value)),
            )
            assert new[: len(old)] == old and old_keywords <= new_keywords, name
            assert all("=" in added for added in {*new[len(old) :], *new_keywords - old_keywords}), name


def test_flags_and_choices():
    def flags(parser):
        return {flag for action in parser._actions for flag in action.option_strings}

    released = json.loads((SAMPLES / "released_0.1_choices.json").read_text())
    commands = next(a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction)).choices
    for command, old in released["flags"].items():
        assert set(old) <= flags(commands[command]), command
    assert set(released["study flags"]) <= flags(study_flags.build_parser(""))
    assert set(released["methods"]) <= set(cj.selection.METHODS)
    assert set(released["networks"]) <= set(cj.models.NAMES)
    assert set(released["corruptions"]) <= set(cj.corruptions.NAMES)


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


def test_the_documented_calibrator_of_the_first_release(tmp_path):
    example = SAMPLES / "released_0.1_calibrator.txt"
    # Twice, as in a notebook whose cell is run again.
    script = "import os, sys; os.chdir(sys.argv[2]); code = open(sys.argv[1]).read(); exec(code); exec(code)"
    printed = succeeds("-c", script, example, tmp_path).splitlines()[-1]
    confidence = 1 / (1 + np.exp(-4))
    share = confidence - 0.75
    assert np.exp(float(printed.strip("[]").split()[0])) == pytest.approx((1 - share) * confidence + share / 2)
