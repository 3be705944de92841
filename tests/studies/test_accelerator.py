import json

import jax
import numpy as np
import pytest

from experiments.accelerator import report
from experiments.accelerator.agreement import agreement, largest_gap
from experiments.accelerator.enrolled import Entry
from experiments.accelerator.estimates import size_of
from support import python, succeeds


@pytest.mark.slow
def test_the_reduced_run_names_the_hardware_and_claims_no_accelerator(tmp_path):
    refused = python("-m", "experiments.accelerator", "--out", tmp_path, JAX_PLATFORMS="cpu")
    assert refused.returncode == 2 and "--reduced" in refused.stderr
    succeeds("-m", "experiments.accelerator", "--reduced", "--out", tmp_path, JAX_PLATFORMS="cpu")
    results, page = json.loads((tmp_path / "report.json").read_text()), (tmp_path / "report.md").read_text()
    assert results["hardware"]["cpu"] in page and "No accelerator was used" in page and "All checks passed" in page
    assert 0 < results["networks"][1]["gap"] < 0.1 and all(row["training_hours"] > 0 for row in results["estimates"])
    results["agreement"][0]["passed"] = False
    assert "1 checks failed" in report.markdown(results)


def test_a_function_that_follows_the_precision_or_breaks_fails():
    def careless(logits, labels):
        return np.float32(jax.config.jax_default_matmul_precision == "bfloat16")

    rows = agreement([Entry("careless", careless), Entry("broken", lambda logits, labels: 1 / 0)])
    assert [row["passed"] for row in rows] == [False, False] and (rows[0]["default"], rows[0]["bfloat16"]) == (0, 1)
    assert np.isnan(largest_gap(np.array([np.nan, 1]), np.array([0.0, 1])))


@pytest.mark.parametrize(("name", "billions"), [("resnet34", 3.66), ("vgg16_bn", 15.47)])  # from torchvision's table
def test_multiplications_are_the_published_ones(name, billions):
    assert size_of(name, 224)[0] / 1e9 == pytest.approx(billions, abs=0.01)
