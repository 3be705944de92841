"""What a stored model makes of a probability of 0 or 1 does not depend on the other rows of the file."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx

import calib_jax as cj
from calib_jax.cli import main
from calib_jax.predictions import read
from calib_jax.predictions._job.calibrated import wrong_and_right

# The validation rows, the rows with zeros, and a neighbour with finer scores than the validation file had.
FILES = {
    "one score": ("risk,label\n0.2,0\n0.7,1\n1e-7,0\n", "risk\n0\n1\n", "1e-30\n0.999999999999\n"),
    "three classes": ("a,b,c,label\n.2,.7,.1,b\n.6,.1,.3,a\n.1,.1,.8,c\n", "a,b,c\n0,.4,.6\n1,0,0\n", "1e-30,.5,.5\n"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("stores_its_floor", [True, False])
def test_a_zero_is_read_alike_beside_finer_scores(saved, model_for, name, stores_its_floor):
    validation, zeros, finer = FILES[name]
    model = model_for(read(saved(validation)))
    model = model if stores_its_floor else dataclasses.replace(model, finest_gaps=())
    alone, beside = (read(saved(text), model=model, with_labels=False) for text in (zeros, zeros + finer))
    assert_array_equal(beside.logits[:2], alone.logits)
    least = 1e-7 if name == "one score" and stores_its_floor else 1e-5
    assert np.exp(np.min(alone.logits[0]) - np.max(alone.logits[0])) == approx(least / len(model.class_names), 1e-4)
    assert "smaller than" in beside.notes[-1] and "smaller than" not in alone.notes[-1]


def test_a_file_that_was_read_without_the_model_gets_its_floor_too(saved, model_for, tmp_path):
    validation, zeros, finer = FILES["one score"]
    model = model_for(read(saved(validation)))
    found = read(saved(zeros + finer), classes=["0", "1"], with_labels=False)
    cj.predictions.write_calibrated(tmp_path / "out.npz", found, model)
    assert_allclose(np.load(tmp_path / "out.npz")["probs"][:3, 1], [5e-8, 1 - 5e-6, 1e-30], rtol=1e-5)


def test_a_confidence_of_one_is_read_alike_beside_a_new_class(saved, model_for):
    header = "prediction,confidence"
    model = model_for(read(saved(f"{header},label\na,.9,a\nb,.6,c\nc,.7,b\n")))
    alone, beside = (read(saved(f"{header}\na,1\n{more}"), model=model, with_labels=False) for more in ("", "d,.8\n"))
    assert_allclose(wrong_and_right(beside.logits)[0], wrong_and_right(alone.logits)[0], atol=1e-5)


@pytest.mark.slow
def test_a_finding_of_zero_is_calibrated_alike_beside_finer_scores(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved("p_edema,p_mass,edema,mass\n" + ".2,.7,0,1\n.6,.1,1,0\n.4,.3,1,1\n.7,.6,0,0\n" * 10, "val.csv")
    assert main(["fit", "val.csv", "--multi-label", "-o", "model.npz"]) == 0
    risks = []
    for more in ("", "1e-30,0.999999999999\n"):
        saved(f"p_edema,p_mass\n0,1\n{more}", "new.csv")
        assert main(["apply", "model.npz", "new.csv", "--multi-label", "-o", "out.npz"]) == 0
        risks.append(np.load("out.npz")["probs"][0])
    assert_array_equal(*risks)
