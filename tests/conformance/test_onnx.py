"""Everything that works row by row leaves the process as an ONNX graph, and every stored kind is accounted for."""

import dataclasses
import functools

import numpy as np
import pytest
from enrolled import ENTRIES
from graphs import Exported, awkward, spoilt
from numpy.testing import assert_allclose, assert_array_equal

import calib_jax as cj
from calib_jax._core.frozen import KINDS, class_of, is_builtin
from calib_jax._export.description import DESCRIBERS
from calib_jax._export.onnx import calibrators, decisions
from experiments.accelerator.enrolled import REQUIRED
from support import ROOT

SAMPLES = ROOT / "tests" / "samples"
# A user's classes bring their own graphs (tests/shipping), and a decomposition gives no probabilities.
ROW_BY_ROW = [x for x in ENTRIES if not x.name.startswith("own_") and x.name != "decompose"]
ROW_BY_ROW = [x for x in ROW_BY_ROW if x.function.__module__.split(".")[:2] != ["calib_jax", "metrics"]]
# These wrap their fits in functions, so tests/shipping/test_other_labels.py exports them.
ROW_BY_ROW = [x for x in ROW_BY_ROW if x.name not in ("multilabel_fit", "conformal_strata")]
# What each builder has been written for. A new field may change what a fit does, so teach its builder first.
COMMON = {"status", "num_classes", "grouped", "doubts", "class_names"}
FIELDS = {
    "adaptation": "sharpness bias shifted method refusal",
    "affine": "scale bias floor on_log_probs",
    "bayesian": "weights slopes class_terms scales deepest pilot_slopes centre members",
    "calibrate_then_pool": "calibrators pool num_members",
    "certificate": "log_odds by_uncertainty certified threshold coverage risk_bound units needed_units least_units "
    "max_risk confidence class_accepted class_errors exact_threshold",
    "chain": "steps",
    "conformal_sets": "thresholds score penalty free_classes keep_top_class randomised alpha units class_units "
    "strata empty_share full_share impossible_depth",
    "ensemble_temperature": "temperature mixture",
    "histogram": "frequency smoothing",
    "isotonic": "start end value offsets smoothing shared tilt",
    "joint": "temperature pool num_members",
    "multilabel_sets": "threshold units max_missed",
    "pool": "name trim",
    "pool_then_calibrate": "calibrator pool num_members",
    "sigmoid": "a b c certain",
    "structured_matrix": "temperature smoothing scale bias",
    "temperature": "temperature",
    "top_label": "calibrator least",
    "triage": "low high positive certified ruled_out ruled_in positives negatives min_sensitivity min_specificity "
    "confidence",
    "venn_abers": "levels lower upper certain",
}


def check(fitted, use, logits):
    graph = Exported(fitted)
    expected, found = np.asarray(use(logits)), graph.first(logits)
    if expected.dtype.kind == "f":
        assert_allclose(found, np.exp(expected), atol=1e-5, rtol=0)
    else:
        assert found.dtype == expected.dtype
        assert_array_equal(found, expected)
    for rows in (slice(0), slice(7, 8), slice(3, 40)):
        assert_allclose(graph.first(logits[..., rows, :]), found[rows], atol=1e-7)
    with_bad_rows = graph.first(spoilt(logits))
    assert_array_equal(np.delete(with_bad_rows, [1, 2, 3], axis=0), np.delete(found, [1, 2, 3], axis=0))
    referred = np.nan if found.dtype.kind == "f" else found.dtype != bool or found.ndim == 2
    assert_array_equal(with_bad_rows[1:4], np.full_like(found[1:4], referred))


@pytest.mark.slow
@pytest.mark.parametrize("entry", ROW_BY_ROW, ids=lambda entry: entry.name)
def test_the_graph_gives_the_librarys_answer(entry):
    logits, labels = entry.inputs()
    if (use := entry.by_row(logits, labels)) is None:
        assert "labels" in entry.parameters  # a summary of all rows
        return
    if isinstance(use, functools.partial):  # a pool
        options = {name: value for name, value in REQUIRED.items() if name in entry.parameters}
        fitted = functools.partial(entry.function, **options) if options else entry.function
    else:
        fitted = getattr(use, "__self__", use)
    check(fitted, use, logits)  # whose rows lie on the steps and the thresholds
    check(fitted, use, awkward(entry.inputs(1)[0]))


@pytest.mark.parametrize(
    "name",
    [
        *("fitted_v2/temperature", "fitted_v2/triage", "fitted_v2/sets", "fitted_v2/top_label", "fitted_v2/joint"),
        *(pytest.param(f"fitted_v1/{x}", marks=pytest.mark.slow) for x in ("multiclass_isotonic", "chain", "platt")),
    ],
)
def test_stored_fits_export(name):
    fitted = cj.load(SAMPLES / f"{name}.npz")
    members = np.load(SAMPLES / "fitted_v2" / "expected.npz")["logits"]
    logits = awkward(np.resize(members.swapaxes(0, 1), (120, *members.shape[::2])).swapaxes(0, 1))
    check(fitted, getattr(fitted, "decide", fitted), logits if name.endswith("joint") else logits[0])


def test_every_calibrator_and_decision_has_a_builder_that_knows_its_fields():
    class_of("none of ours")  # which imports every kind
    builders = calibrators.BUILDERS | decisions.BUILDERS
    for kind, cls in KINDS.items():
        if is_builtin(cls) and (issubclass(cls, cj.Calibrator | cj.Decision) or kind in FIELDS):
            assert cls in builders, f"{kind} needs a builder in calib_jax/_export/onnx"
            fields = {field.name for field in dataclasses.fields(cls)} - COMMON
            assert fields == set(FIELDS[kind].split()), kind
    assert DESCRIBERS.keys() == calibrators.BUILDERS.keys()
