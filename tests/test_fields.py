"""The documented fields of what the library returns and loads."""

import json
import operator

import numpy as np
import pandas as pd
import pytest

import calib_jax as cj
from support import FITS, ROOT, members, synthetic

SAMPLES = ROOT / "tests" / "samples"
MEMBERS, LABELS = members()
pytestmark = pytest.mark.slow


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
    for part in summary["by_class"]:
        assert {"name", "rows", "coverage", "risk"} <= set(part) and metrics <= set(part["before"]) & set(part["after"])
