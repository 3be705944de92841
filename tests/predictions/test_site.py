import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pytest import approx

import calib_jax as cj
from calib_jax.cli import main
from support import ROOT, allows, nll, probs, synthetic


def site(seed, prevalence=0.5, signal=1.0):
    """Log-odds that are right at a prevalence of a half and a full signal."""
    sick = 1 * (np.arange(1000) < 1000 * prevalence)
    odds = np.random.default_rng(seed).normal(signal * (4 * sick - 2), 2)
    return pd.DataFrame({"logit_mel": odds, "label": np.array(["nv", "mel"])[sick]})


@pytest.fixture
def model(saved):
    frame = site(0)
    frame.loc[500:, "logit_mel"] = -frame.logit_mel[:500].to_numpy()  # so that the mean risk is a half exactly
    found = cj.predictions.read(saved(frame, "val.csv"), positive="mel")
    return cj.predictions.fit(found, method="none", min_sensitivity=0.9)[0]


@pytest.mark.slow
def test_a_stated_prevalence_alone_is_bayes_rule(model):
    for prevalence in (0.1, {"mel": 0.1}, {"nv": 0.9}):
        updated = cj.predictions.update(model, prevalence=prevalence)
        assert_allclose(probs(updated(cj.from_binary_probs([0.2, 0.8])))[:, 1], [0.027027, 0.307692], atol=1e-4)
        assert model.decisions and not updated.decisions
    for prevalence in (10, 0, {"bcc": 0.1}, {"mel": 0.1, "nv": 0.1}):
        with pytest.raises(ValueError, match="prevalence="):
            cj.predictions.update(model, prevalence=prevalence)


@pytest.mark.slow
def test_fifty_labels_help_and_an_update_replaces_the_last(model, saved):
    few, rest = (cj.predictions.read(saved(x), model=model) for x in (site(1, 0.1)[::20], site(2, 0.1)))
    updated = cj.predictions.update(model, few)
    assert nll(updated(rest.logits), rest.labels) < 0.8 * nll(rest.logits, rest.labels)
    assert_allclose(cj.predictions.update(updated, few)(rest.logits), updated(rest.logits))


@pytest.mark.slow
def test_drift_is_named_until_the_model_is_updated(model, saved, tmp_path):
    def apply(model, frame):
        cj.predictions.write_calibrated(tmp_path / "out.csv", cj.predictions.read(saved(frame), model=model), model)

    for frame in (site(1, 0.1), site(1, signal=0.2)):
        with pytest.warns(cj.CalibrationWarning, match="have drifted from the validation set"):
            apply(model, frame)
    updated = cj.predictions.update(model, cj.predictions.read(saved(site(1, 0.1)), model=model))
    with warnings.catch_warnings(action="error", category=cj.CalibrationWarning):
        apply(model, site(2))
        apply(model, site(2)[:1].assign(logit_mel=2.0))
        apply(updated, site(2, 0.1))


@pytest.mark.slow
@allows("")
def test_an_update_that_knows_nothing_changes_nothing_and_hides_no_drift(model, saved, tmp_path):
    shifted = cj.predictions.read(saved(site(1, signal=0.2)), model=model, with_labels=False)
    for start in (model, cj.predictions.update(model, prevalence=0.1)):
        updated = cj.predictions.update(start, shifted)
        assert_allclose(updated(shifted.logits), start(shifted.logits), atol=1e-5)
        assert cj.predictions.write_calibrated(tmp_path / "out.csv", shifted, updated).drifted


@pytest.mark.slow
def test_the_command_updates_and_withdraws_the_certificate(model, saved, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    cj.save("old.npz", model)
    saved(site(1, 0.1), "new.csv")
    assert main(["update", "old.npz", "new.csv", "--prevalence", "mel=0.1", "-o", "new.npz"]) == 0
    assert "old certificate no longer holds" in capsys.readouterr().out
    assert main(["apply", "new.npz", "new.csv", "-o", "out.csv"]) == 0
    output = pd.read_csv("out.csv")
    assert output.p_mel.mean() == approx(0.1, abs=0.01) and "decision" not in output
    assert main(["update", "old.npz", "new.csv", "--no-labels", "-o", "new.npz"]) == 0
    assert "Nothing changes" in (printed := capsys.readouterr().out) and "mean probability" not in printed
    assert main(["update", "old.npz", "--prevalence", "mel=0.1", "-o", "new.npz"]) == 0
    assert main(["update", "new.npz", "new.csv", "--no-labels", "-o", "again.npz"]) == 0
    assert "earlier update stays" in (printed := capsys.readouterr().out) and "replaces" not in printed
    assert main(["update", "old.npz", "-o", "none.npz"]) == 1 and not (tmp_path / "none.npz").exists()


@pytest.mark.slow
def test_a_model_of_the_first_release_is_updated_from_labels(saved):
    old = cj.load(ROOT / "tests" / "samples" / "fitted_v1" / "model.npz")
    logits, labels = synthetic(temperature=8)
    found = cj.predictions.read(saved(pd.DataFrame(logits, columns=list("abcd")).assign(label=labels)), model=old)
    assert nll(cj.predictions.update(old, found)(logits), labels) < nll(old(logits), labels)
    with pytest.raises(ValueError, match="fit again"):
        cj.predictions.update(old, prevalence={"a": 0.1})
