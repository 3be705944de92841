"""The samples of format versions 3 and 4. Never regenerate them: they stand for what users have stored."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import calib_jax as cj
from calib_jax._core.frozen import KINDS, is_builtin, parts
from support import ROOT

SAMPLES = ROOT / "tests" / "samples"
EXPECTED = dict(np.load(SAMPLES / "fitted_v3" / "expected.npz"))


def loaded(name):
    return cj.load(SAMPLES / "fitted_v3" / f"{name}.npz")


def test_every_kind_has_a_sample():
    files = [path for path in SAMPLES.glob("fitted_v*/*.npz") if path.stem != "expected"]
    seen = {type(part) for path in files for part in parts(cj.load(path))}
    assert seen == set(filter(is_builtin, KINDS.values()))


@pytest.mark.slow
def test_a_model_and_a_pipeline_keep_their_decisions_and_their_record():
    model, pipeline, logits = loaded("model"), loaded("pipeline"), EXPECTED["logits"]
    assert_allclose([model(logits), pipeline(None, logits)], [EXPECTED["log_probs"]] * 2, atol=1e-5)
    for fitted in (model, pipeline):
        triage, sets = fitted.decisions
        assert_array_equal(triage.decide(EXPECTED["log_probs"]), EXPECTED["decided"])
        assert sets.class_units.sum() == 60 and fitted.class_names == ("a", "b")
        assert str(fitted.fitted_on).startswith("120 cases (")
    assert "'patient'" in model.triage.doubts[0]
    again = cj.predictions.from_arrays(logits, EXPECTED["labels"], classes=["a", "b"])
    assert "fitted on" in cj.predictions.evaluate(again, model).summary["doubts"][0]


@pytest.mark.slow
def test_a_monitor_resumes():
    resumed = loaded("monitor").update(EXPECTED["log_probs"], EXPECTED["labels"])
    assert resumed.seen == 240
    assert_allclose(resumed.evidence, EXPECTED["evidence"], rtol=1e-4)


@pytest.mark.slow
def test_a_monitor_of_version_4_resumes_after_missing_labels():
    resumed = cj.load(SAMPLES / "fitted_v4" / "monitor.npz").update(EXPECTED["log_probs"], EXPECTED["labels"])
    assert resumed.seen == 360 and resumed.checked
    assert_allclose(
        resumed.evidence, [0.00637893, 0.00632499, 0.00634362, 0.00493077, 0.00500691, 0.00531786, 0.0050369], rtol=1e-3
    )


@pytest.mark.slow
def test_version_4_keeps_its_results_and_knows_its_rows_and_its_network():
    names, expected = ("model", "pipeline", "laplace", "distance"), np.load(SAMPLES / "fitted_v4" / "expected.npz")
    model, pipeline, laplace, distance = (cj.load(SAMPLES / "fitted_v4" / f"{name}.npz") for name in names)
    features, kernel, few = expected["features"], expected["kernel"], expected["features"][:120]
    assert_allclose([model(few @ kernel), pipeline(lambda x: x @ kernel, few)], [expected["log_probs"]] * 2, atol=1e-5)
    assert_array_equal(model.triage.decide(expected["log_probs"]), expected["decided"])
    assert_allclose(laplace(few), expected["laplace"], atol=1e-4)
    assert_allclose(distance(few), expected["distance"], rtol=1e-4)
    assert [model._fingerprint(), pipeline._fingerprint()] == expected["fingerprints"].tolist()
    with pytest.raises(ValueError, match="another network"):
        pipeline(lambda x: x @ kernel[::-1], few)
    with pytest.raises(ValueError, match="was fitted on"):
        model.with_decision(cj.referral.certify, features[::2] @ kernel, expected["labels"][::2])
