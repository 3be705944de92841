import dataclasses
import json
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from sklearn.metrics import roc_auc_score

from experiments.baselines import analysis, estimate, presets
from experiments.baselines.sets import scored_sets
from experiments.common import cache
from experiments.common.results import over_seeds, where
from experiments.ensembles import tables
from experiments.ensembles.methods import Ensemble
from support import members, nll, probs, succeeds

SMOKE = presets.PRESETS["smoke"]


def best_temperature(logits, labels):
    return optimize.minimize_scalar(lambda t: nll(logits / t, labels), bounds=(0.05, 20)).x


@pytest.mark.slow
def test_the_smoke_preset_runs_every_method(shared, tmp_path):
    command = ["-m", "experiments.baselines", "--preset", "smoke", "--data", shared, "--out", tmp_path]
    succeeds(*command)
    results = tmp_path / "results"
    table = pd.read_csv(results / "table.csv")
    assert set(table.method) == set(presets.NAMES.values()) and np.isfinite(table[["nll", "corrupted_nll"]]).all(
        axis=None
    )
    assert {path.stem for path in results.glob("*.png")} == {"costs", "order", "budget"}
    assert json.loads((results / "run.json").read_text())["seeds"] == [0]
    for method in ("dropout", "laplace", "swag", "snapshots", "batch-ensemble", "ensemble"):
        logits = cache.read_cache(next(tmp_path.glob(f"logits/cifar10-{method}-*")))["clean"]
        assert logits.shape == (2, 2, 20, 10) and np.ptp(logits, axis=0).any() and np.ptp(logits, axis=1).any()


@pytest.mark.release
def test_the_estimate_comes_before_the_training_and_seeds_give_intervals(shared, tmp_path):
    flags = ["--preset", "smoke", "--estimate", "--methods", "single", "ensemble", "--seeds", "0", "1"]
    printed = succeeds("-m", "experiments.baselines", *flags, "--data", shared, "--out", tmp_path)
    assert re.search(r"Estimate: \d+ minutes for 2 seeds.*\nStage: train", printed)
    gains = pd.read_csv(tmp_path / "results" / "gains.csv")
    assert (gains.nll_low < gains.nll).all() and (gains.nll < gains.nll_high).all()


@pytest.mark.slow
def test_the_estimate_counts_the_images_that_are_scored(shared, tmp_path):
    run, (task,) = cache.Run(shared, tmp_path, 0), SMOKE.tasks
    scored = sum(len(each["images"]) for each in scored_sets(run, task).values())
    # Two members and five other runs; two passes for five methods, and one for Laplace and the student; two views.
    assert estimate.images_of(run, task, SMOKE) == (7 * 2 * 80, 12 * 2 * scored)


@pytest.mark.slow
def test_the_tables_hold_what_scipy_finds(tmp_path):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=200)
    arrays = {
        name: np.float32(strength * np.eye(3)[labels] + rng.normal(size=(200, 3)) + rng.normal(size=(2, 2, 200, 3)))
        for name, strength in {"validation": 2, "clean": 2, "corrupted": 1, "unfamiliar": 0}.items()
    }
    arrays |= {f"{name}_labels": labels for name in arrays}
    logits = {"single": {name: x[:, :1] if x.ndim == 4 else x for name, x in arrays.items()}, "ensemble": arrays}
    found = analysis.all_tables(cache.Run(tmp_path, tmp_path, 0), SMOKE, [logits])

    def calibrated(name, count, views, first=False):
        own, held_out = (arrays[side][:views, :count].mean(axis=0, dtype=float) for side in (name, "validation"))
        if first:
            return np.log(
                np.mean([probs(x / best_temperature(z, labels)) for x, z in zip(own, held_out, strict=True)], 0)
            )
        own, held_out = (np.log(probs(x).mean(axis=0)) for x in (own, held_out))
        return own / best_temperature(held_out, labels)

    (row,) = where(found["table"], method="Deep ensemble", stage="calibrated", views=2)
    entropy = [stats.entropy(probs(calibrated(name, 2, 2)), axis=1) for name in ("clean", "unfamiliar")]
    assert (row["training_runs"], row["passes"]) == (2, 4)
    assert_allclose(row["corrupted_nll"], nll(calibrated("corrupted", 2, 2), labels), atol=1e-4)
    assert_allclose(row["detection_auroc"], roc_auc_score(np.arange(400) >= 200, np.concatenate(entropy)), atol=1e-3)
    (raw,) = where(found["table"], method="Deep ensemble", stage="raw", views=1)
    assert_allclose([raw["nll"], raw["passes"]], [np.mean([nll(x, labels) for x in arrays["clean"][0]]), 1], atol=1e-4)
    ensemble, single, first, views = (
        nll(calibrated("clean", *x), labels) for x in [(2, 1), (1, 1), (2, 1, True), (1, 2)]
    )
    differences = [found[name][0]["nll"] for name in ("gains", "order", "budget")]
    assert_allclose(differences, [ensemble - single, ensemble - first, views - ensemble], atol=1e-4)


def test_intervals_over_seeds_are_students():
    values = [0.5, 0.7, 0.65]
    (row,) = over_seeds([{"table": [{"method": "a", "nll": x, "low": 0, "members_low": 0}]} for x in values])["table"]
    assert_allclose([row["nll_low"], row["nll_high"]], stats.ttest_1samp(values, 0).confidence_interval())
    assert not {"low", "members_low"} & set(row)


def test_what_cannot_be_trained_is_refused_before_the_start():
    (task,) = SMOKE.tasks
    with pytest.raises(ValueError, match="multiple of snapshots"):
        presets.Preset((dataclasses.replace(task, network=dataclasses.replace(task.network, members=3)),))
    with pytest.raises(ValueError, match="include single"):
        presets.Preset((task,), methods=("swag",))


@pytest.mark.slow
def test_mixups_gain_has_an_interval_over_images_and_one_over_members():
    logits, labels = members()
    arms = {
        alpha: Ensemble({"pool": x, "pool_labels": labels, "test": x, "test_labels": labels}, np.arange(50)[None], 15)
        for alpha, x in ((0, logits), (1, logits / 2))
    }
    (row,) = where(list(tables.mixup_gains(arms)), setup="single", metric="nll")
    without, mixed = ([nll(x, labels) for x in arm.test] for arm in arms.values())
    assert_allclose(row["difference"], np.mean(mixed) - np.mean(without), atol=1e-5)
    assert row["low"] < row["difference"] < row["high"]
    expected = stats.ttest_ind(mixed, without, equal_var=False).confidence_interval()
    assert_allclose([row["members_low"], row["members_high"]], expected, atol=1e-4)
