import dataclasses
import json
import re
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import top_k_accuracy_score

from calib_jax.augment import CropAndFlip
from calib_jax.data import ImageSet
from calib_jax.training import Recipe, train_ensemble
from experiments.common import cache
from experiments.common.results import log_probs_from
from experiments.ensembles import presets as ensemble_presets
from experiments.ensembles import stages
from experiments.ensembles.methods import Ensemble, validation_draws
from experiments.shift import presets as shift_presets
from experiments.shift import sets
from experiments.shift.sites import presets as site_presets
from support import ROOT, import_nnx, members, nll, probs, succeeds, with_a_new_field


def run_smoke(study, shared, out, *flags):
    command = ["-m", f"experiments.{study}", "--preset", "smoke", "--data", shared, "--out", out, *flags]
    succeeds(*command)
    assert "small_cnn" not in succeeds(*command, "--stage", "logits")  # nothing was trained or even loaded
    results = out / "results"
    assert {path.stem for path in results.glob("*.png")} == {path.stem for path in results.glob("*.pdf")}
    assert {"settings", "seed", "versions", "hardware"} <= set(json.loads((results / "run.json").read_text()))
    table = pd.read_csv(results / "table1.csv")
    assert table.dataset.nunique() == 2 and np.isfinite(table.nll).all()
    return table, sorted(int(path.stem.removeprefix("figure")) for path in results.glob("*.png"))


def run_with_own_parts(study, tmp_path, flags):
    """A small run on the digits, from a copy of the manual's example outside the repository."""
    import_nnx()
    own = shutil.copy(ROOT / "docs" / "examples" / "my_study.py", tmp_path)
    command = f"--preset smoke --only 0 --pools cautious --metrics top2 {flags}".split()
    succeeds("-m", f"experiments.{study}", *command, "--extend", own, "--data", tmp_path, "--out", tmp_path)
    return lambda name: pd.read_csv(tmp_path / "results" / f"{name}.csv")


@pytest.mark.slow
def test_a_users_nnx_network_pool_calibrator_and_metric_enter_the_ensemble_study(tmp_path):
    task = (
        "--tasks.0.split.dataset digits --tasks.0.network.architecture linear --tasks.0.embedding.architecture linear"
    )
    read = run_with_own_parts("ensembles", tmp_path, f"{task} --calibrators scaled-bins")
    assert read("calibrators").method.tolist() == ["scaled-bins"] and np.isfinite(read("calibrators").nll).all()
    table = read("table1").query("method == 'A' and pool == 'cautious'")
    arrays = cache.read_cache(next(tmp_path.glob("logits/digits-mixup1-*")))
    pooled, labels = np.log(probs(arrays["test"])).min(axis=0), arrays["test_labels"]
    assert np.ptp(arrays["test"], axis=0).min() > 0  # each member has a start of its own
    assert_allclose(table[["nll", "top2"]], [[nll(pooled, labels), top_k_accuracy_score(labels, pooled)]], atol=1e-4)


@pytest.mark.release
def test_a_users_nnx_network_pool_and_metric_enter_the_shift_study(tmp_path):
    task = "--tasks.0.data.dataset digits --tasks.0.networks.0.architecture linear --calibrators temperature"
    read = run_with_own_parts("shift", tmp_path, task)
    assert (read("table1").top2 >= read("table1").accuracy).all()
    assert len(read("differences").query("metric == 'top2' and variant == 'views as cautious, fitted on TTA'")) == 2


@pytest.mark.release
def test_the_ensemble_study_runs_every_stage(shared, tmp_path):
    table, figures = run_smoke("ensembles", shared, tmp_path, "--calibrators", "temperature")
    assert figures == list(range(1, 8))
    by_name = pd.read_csv(tmp_path / "results" / "calibrators.csv")
    assert_allclose(by_name.nll, table.query("method == 'D' and pool == 'mean'").nll, atol=2e-4)


@pytest.mark.release
def test_the_shift_study_runs_with_a_users_parts_and_two_seeds(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    documented = re.search(r"--extend docs/[^`]*", (ROOT / "docs" / "guides" / "studies.md").read_text())[0].replace(
        "\\\n", ""
    )
    table, figures = run_smoke("shift", shared, tmp_path, *documented.split())
    assert figures == list(range(2, 6)) and set(table.method) == {"TS", "scaled-bins"}
    assert set(zip(table.dataset, table.network, strict=True)) == {("digits", "perceptron"), ("skin", "small_cnn")}
    assert len(cache.read_cache(next(tmp_path.glob("logits/digits-*-test-*")))["logits"][0]) == 3  # two views
    each = [pd.read_csv(tmp_path / "results" / f"seed_{seed}" / "table1.csv").nll for seed in (0, 1)]
    assert_allclose([table.nll, table.nll_seed_sd], [np.mean(each, axis=0), np.std(each, axis=0, ddof=1)], atol=2e-4)


@pytest.mark.release
def test_the_study_of_sites_compares_every_remedy_with_leaving_alone(shared, tmp_path):
    succeeds("-m", "experiments.shift.sites", "--preset", "smoke", "--data", shared, "--out", tmp_path, "--only", "1")
    summary, sites = (pd.read_csv(tmp_path / "results" / f"{name}.csv") for name in ("summary", "sites"))
    nll = sites.pivot(index="set", columns="method", values="nll")
    changes = summary.pivot(index="set", columns="method", values="nll_change_percent")
    assert nll.shape == (3, 6) and (tmp_path / "results" / "summary.png").exists()
    assert_allclose(changes, 100 * (nll.div(nll.TS, axis=0) - 1), atol=0.1)
    assert changes["feature matching"]["Vienna"] == 0  # which is home


def test_a_users_pool_and_calibrator_may_give_probabilities_that_do_not_sum_to_1():
    logits, labels = members()
    arrays = {"pool": logits, "pool_labels": labels, "test": logits, "test_labels": labels}
    highest = log_probs_from(lambda x: probs(x).max(axis=0), logits, members=True)
    assert_allclose(highest, np.log(probs(np.log(probs(logits).max(axis=0)))), atol=1e-5)
    ensemble = Ensemble(arrays, np.arange(100).reshape(2, 50), 15, ("nll",))
    scores = ensemble.scores_with(lambda logits, labels, *, weights: lambda new: probs(new / 2) / 3)
    assert_allclose(scores["nll"], nll(np.log(probs(logits).mean(axis=0)) / 2, labels), rtol=1e-5)


def test_the_cache_follows_settings_seed_and_data(tmp_path):
    run, calls = cache.Run(tmp_path, tmp_path, 0), []
    network = ensemble_presets.PRESETS["cpu"].tasks[0].network
    longer = dataclasses.replace(network, recipe=dataclasses.replace(network.recipe, epochs=7))

    def cached(run, settings):
        return int(run.cached("x", settings, lambda: calls.append(1) or {"call": len(calls)})["call"])

    assert [
        cached(run, network),
        cached(run, longer),
        cached(run, network),
        cached(dataclasses.replace(run, seed=1), network),
    ] == [1, 2, 1, 3]


def test_tables_follow_settings_logits_and_code(tmp_path, monkeypatch):
    calls = []

    def tables(settings="a", logits="x"):
        run = cache.Run(tmp_path, tmp_path, 0)
        run.cached("network", logits, lambda: {"logits": 0})
        return run.tables(settings, lambda: calls.append(1) or np.float32(len(calls)))

    assert [tables(), tables(settings="b"), tables(logits="y"), tables()] == [1, 2, 3, 1]
    monkeypatch.setattr(cache, "code_digest", lambda: "edited")
    assert tables() == 4


def test_cache_format_1_opens():
    assert cache.read_cache(ROOT / "tests" / "samples" / "logits_cache_v1.npz")["logits"].tolist() == [[1, 2]]


@pytest.mark.slow
def test_no_image_or_lesion_is_on_two_sides(shared, tmp_path):
    run = cache.Run(shared, tmp_path, 0)
    parts = stages.sides(run, ensemble_presets.PRESETS["cpu"].tasks[0].split)
    assert [len(part) for part in parts] == [950, 500, 10_000]
    assert len({image.tobytes() for part in parts for image in part.images}) == 11_450
    draws = validation_draws(parts.pool.labels, 50, 3, seed=0)
    assert all(len(set(draw)) == 50 and (np.bincount(parts.pool.labels[draw]) == 5).all() for draw in draws)
    lesions = [set(part.groups) for part in sets.sides(run, shift_presets.Skin("vienna", 8))]
    assert sum(map(len, lesions)) == len(set.union(*lesions))


def test_released_corrupted_sets_are_read_when_given(tmp_path):
    (tmp_path / "CIFAR-10-C").mkdir()
    np.save(tmp_path / "CIFAR-10-C" / "fog.npy", np.arange(10, dtype=np.uint8).reshape(10, 1, 1, 1))
    np.save(tmp_path / "CIFAR-10-C" / "labels.npy", np.arange(10) % 2)
    released = sets.corrupted_set(cache.Run(tmp_path, tmp_path, 0), shift_presets.Corrupted("cifar10"), "fog", 2)
    assert released.images.ravel().tolist() == [2, 3]


def test_paper_skin_sets_come_from_the_published_layouts(tmp_path):
    from PIL import Image

    diagnoses = "image,MEL,NV,BCC,AK,BKL,DF,VASC,SCC,UNK\n" + "".join(f"{name},1,0,0,0,0,0,0,0,0\n" for name in "abcd")
    for name, text in {
        "ham10000/HAM10000_metadata.csv": "lesion_id,image_id,dx,dx_type\nHAM_1,a,mel,histo\nHAM_2,b,mel,consensus\n",
        "isic2019/ISIC_2019_Training_GroundTruth.csv": diagnoses,
        "isic2019/ISIC_2019_Training_Metadata.csv": "image,lesion_id\na,HAM_1\nb,HAM_2\nc,BCN_1\nd,MSK4_1\n",
        "isic2020/ISIC_2020_Training_GroundTruth.csv": "image_name,patient_id,diagnosis\na,p,nevus\nb,q,melanoma\n",
        "isic2020/sydney.txt": "b\n",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        for image in "abcd":
            Image.new("RGB", (4, 4)).save((tmp_path / name).with_name(f"{image}.jpg"))
    run, skin = cache.Run(tmp_path, tmp_path, 0), shift_presets.PRESETS["paper"].tasks[2].data
    assert sets._home_lesions(run, skin).ids.tolist() == ["a", "c"]
    assert sets.external_site(run, skin, "Sydney").labels.tolist() == [1]
    (tmp_path / "isic2019" / "skin_TrainValidSplit.csv").write_text("image_id,label,valid,dataset\nb,mel,True,HAM\n")
    with pytest.raises(ValueError, match="lists b, which is not among the biopsied"):
        sets.sides(run, skin)


def test_the_authors_skin_split_is_followed_but_keeps_each_lesion_on_one_side(tmp_path, monkeypatch):
    lesions = ImageSet(
        np.zeros((12, 1, 1, 3), np.uint8),
        np.arange(12) % 2,
        ("nv", "mel"),
        ids=list("abcdefghijkl"),
        groups=list("ABCDEFGHIABD"),
    )
    monkeypatch.setattr(sets, "_home_lesions", lambda *_: lesions)
    (tmp_path / "isic2019").mkdir()
    listed = "image_id,label,valid,dataset\na,0,False,x\nb,1,True,x\nc,0,True,x\nd,1,False,x\nl,1,True,x\n"
    (tmp_path / "isic2019" / "skin_TrainValidSplit.csv").write_text(listed)
    train, validation, test = sets.sides(cache.Run(tmp_path, tmp_path, 0), shift_presets.PRESETS["paper"].tasks[2].data)
    assert ["".join(side.ids) for side in (train, validation)] == ["ad", "bc"]
    assert set(test.ids) < set("efghi") and np.bincount(test.labels).tolist() == [2, 2]


PAPER = ensemble_presets.PRESETS["paper"].tasks


@pytest.mark.parametrize(
    ("network", "side"),
    [(PAPER[0].network, 32), (PAPER[2].network, 224), (shift_presets.PRESETS["paper"].tasks[0].networks[0], 32)],
    ids=["rahaman_cnn", "resnet34", "fine-tuning"],
)
@pytest.mark.release
def test_the_networks_of_the_paper_presets_train(network, side):
    assert {task.network for task in PAPER} == {PAPER[0].network, PAPER[2].network} and PAPER[0].network.members == 30
    recipe = dataclasses.replace(network.recipe, epochs=1, batch_size=2)
    images = np.random.default_rng(0).integers(256, size=(2, side, side, 3), dtype=np.uint8)
    variables = train_ensemble(jax.random.key(0), network.model(10), images, [0, 1], recipe, progress=False)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(variables))


@pytest.mark.parametrize(
    ("preset", "key"),
    [
        (ensemble_presets.PRESETS["cpu"], "75cb878762a0"),
        (ensemble_presets.PRESETS["smoke"], "8cfbc5ca61f1"),
        (ensemble_presets.mixup_alone(ensemble_presets.PRESETS["paper"], members=30), "940fdb9a14ff"),
        (shift_presets.PRESETS["paper"], "b465772a5c59"),
        (shift_presets.PRESETS["cpu"], "ce27f37ae0ad"),
        (site_presets.PRESETS["cpu"], "18d9fc4940c7"),
        (site_presets.PRESETS["smoke"], "8fb8f7232c59"),
        (shift_presets.PRESETS["smoke"], "97732566cd1d"),
    ],
)
def test_stored_logits_keep_their_keys(tmp_path, preset, key):
    assert cache.Run(tmp_path, tmp_path, 0).path("logits", "x", preset.tasks).name == f"x-{key}"


def test_keys_survive_a_new_field_and_tell_closures_apart(tmp_path):
    def key(recipe):
        return cache.Run(tmp_path, tmp_path, 0).path("logits", "x", recipe)

    def dimming(factor):
        return Recipe(augment=lambda _, image: factor * image)

    recipe, policy = with_a_new_field(Recipe), with_a_new_field(CropAndFlip)
    assert key(Recipe()) == key(recipe(augment=policy())) and key(dimming(0.5)) == key(dimming(0.5))
    others = [Recipe(), recipe(added=1), Recipe(augment=policy(added=1)), dimming(0.5), dimming(0.6)]
    assert len(set(map(key, others))) == 5
