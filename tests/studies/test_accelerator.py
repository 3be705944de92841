import dataclasses
import importlib.util
import json

import jax
import numpy as np
import pytest

from experiments.accelerator import report, sizes
from experiments.accelerator.agreement import agreement, largest_gap
from experiments.accelerator.enrolled import Entry
from experiments.accelerator.estimates import estimates, size_of
from experiments.accelerator.jobs import Job, rows_of
from experiments.ensembles.presets import PRESETS
from support import python, succeeds


def run(folder, *flags):
    succeeds("-m", "experiments.accelerator", "--reduced", "--out", folder, *flags, JAX_PLATFORMS="cpu")
    return json.loads((folder / "report.json").read_text()), (folder / "report.md").read_text()


@pytest.mark.release
def test_the_reduced_run_names_the_hardware_and_claims_no_accelerator(tmp_path):
    refused = python("-m", "experiments.accelerator", "--out", tmp_path, JAX_PLATFORMS="cpu")
    assert refused.returncode == 2 and "--reduced" in refused.stderr
    results, page = run(tmp_path, "--minutes", "60")
    assert results["hardware"]["cpu"] in page and "No accelerator was used" in page and "All checks passed" in page
    assert results["networks"][1]["gap"] < 1e-3 and [row["training_hours"] > 0 for row in results["estimates"]] == [
        1,
        1,
    ]
    compared = [row["gap"] < 2e-3 for row in results["peers"] if "gap" in row]
    assert compared == [True] * (5 if importlib.util.find_spec("torch") else 0) and "goal_met" not in page
    results["agreement"][0]["passed"] = False
    assert "1 checks failed" in report.markdown(results)


def test_a_run_that_is_cut_short_keeps_its_rows_and_claims_no_success(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    jobs = [Job({"method": "first"}, lambda: {"milliseconds": 2.5}), Job({"method": "second"}, interrupt)]
    with pytest.raises(KeyboardInterrupt):
        report.Report(tmp_path, reduced=True).add("fits", rows_of(jobs))
    page = (tmp_path / "report.md").read_text()
    assert "| first | 2.5 |" in page and "has not finished" in page and "passed" not in page

    late = report.Report(tmp_path, reduced=True)
    late.add("fits", rows_of(jobs, deadline=-np.inf))
    late.finish()
    assert "2 rows were skipped" in (tmp_path / "report.md").read_text() and list(estimates([])) == []


def test_the_mixup_run_is_the_papers_task_with_and_without_it():
    (task,), paper = sizes.FULL.mixup.tasks, PRESETS["paper"].tasks[0]
    expected = {name: dataclasses.replace(paper.arms()[name], members=10) for name in ("mixup1", "mixup0")}
    assert task.split == paper.split and task.arms() == expected


@pytest.mark.release
def test_the_runs_on_data_end_with_the_ratios_of_mixup(tmp_path, shared):
    results, _ = run(tmp_path, "--only", "quick", "mixup", "--data", shared)
    rows, (quick,) = results["mixup"], results["quick"]
    assert quick["images"] == 40 and 0 <= quick["with_views"] <= 1 and "goal_met" not in quick
    with_mixup, without = (row["nll"] for row in rows[:-1] if "calibrate" in row["setup"])
    assert rows[-1]["nll"] == pytest.approx(with_mixup / without, rel=0.02)


def test_a_function_that_follows_the_precision_or_breaks_fails():
    def careless(logits, labels):
        return np.float32(jax.config.jax_default_matmul_precision == "bfloat16")

    rows = list(rows_of(agreement([Entry("careless", careless), Entry("broken", lambda logits, labels: 1 / 0)])))
    assert [row["passed"] for row in rows] == [False, False] and (rows[0]["default"], rows[0]["bfloat16"]) == (0, 1)
    assert np.isnan(largest_gap(np.array([np.nan, 1]), np.array([0.0, 1])))


@pytest.mark.parametrize(("name", "billions"), [("resnet34", 3.66), ("vgg16_bn", 15.47)])  # from torchvision's table
def test_multiplications_are_the_published_ones(name, billions):
    assert size_of(name, 224)[0] / 1e9 == pytest.approx(billions, abs=0.01)
