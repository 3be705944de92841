"""A file that could be misread stops with the flag that settles it, and that flag gives the right result."""

import gzip

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx
from scipy.special import expit, logit

import calib_jax as cj
from calib_jax.predictions import read
from support import nll, probs, synthetic

RNG = np.random.default_rng(0)
RISK = expit(RNG.normal(-0.3, 2, 200))
SICK = 1 * (RNG.random(200) < RISK)
GUESS, IDS = 1 * (RISK > 0.5), [f"{i:04}" for i in range(200)]
CLEAN = pd.DataFrame({"id": IDS, "prob": RISK, "label": SICK})


def table(**columns):
    return pd.DataFrame({"id": IDS} | columns)


def assert_is_the_clean_file(found, positive="1"):
    c = found.class_names.index(positive)
    assert_allclose(probs(found.logits)[:, c], RISK, atol=1e-6)
    assert_array_equal(found.labels == c, SICK)


PROVEN = {
    "a score beside a covariate": table(y_pred=RISK, sex=np.arange(200) % 2, label=SICK),
    "the predicted class beside a risk": table(pred=GUESS, probability=RISK, target=SICK),
    "the predicted class and its probability": table(pred=GUESS, probability=np.maximum(RISK, 1 - RISK), label=SICK),
    "percent in the header": table(**{"Risk (%)": 100 * RISK}, label=SICK),
}


@pytest.mark.parametrize("name", PROVEN)
def test_what_a_file_proves_needs_no_flag(saved, name):
    assert_is_the_clean_file(read(saved(PROVEN[name])))


@pytest.mark.parametrize(
    ("frame", "doubt", "flags", "positive"),
    [
        (table(mel=RISK, nv=1 - RISK, label=SICK), r"classes=\['nv', 'mel'\]", {"classes": ["nv", "mel"]}, "mel"),
        (table(p_benign=1 - RISK, label=SICK), "worse than chance", {"classes": ["1", "0"]}, "1"),
        (table(label=GUESS, prob=RISK, biopsy=SICK), "own predictions", {"label_column": "biopsy"}, "1"),
        (table(logit_a=logit(RISK), logit_b=logit(RISK) + RNG.normal(size=200), label=SICK), "members",
         {"score_column": "logit_a"}, "1"),
        (table(risk=100 * RISK, label=SICK), "percentages", {"scores": "percent"}, "1"),
    ],
)  # fmt: skip
def test_a_doubt_stops_and_its_flag_settles_it(saved, frame, doubt, flags, positive):
    with pytest.raises(ValueError, match=doubt):
        read(saved(frame))
    assert_is_the_clean_file(read(saved(frame), **flags), positive)


def test_numbered_labels_in_another_order_than_the_columns(saved):
    logits, labels = synthetic(rows=600, classes=3)
    path = saved(pd.DataFrame(probs(logits)[:, [2, 0, 1]], columns=["c", "a", "b"]).assign(label=labels))
    with pytest.raises(ValueError, match=r"classes=\['a', 'b', 'c'\]"):
        read(path)
    assert nll((found := read(path, classes=list("abc"))).logits, found.labels) == approx(nll(logits, labels))


@pytest.mark.parametrize(
    "truth",
    [table(label=SICK), table(diagnosis=SICK, site="A"), table(**{"0": 1 - SICK, "1": SICK})],
    ids=["plain", "named", "one-hot"],
)
def test_labels_are_joined_by_id(saved, truth):
    options = {"label_column": "diagnosis"} if "diagnosis" in truth else {}
    scores = saved(table(p_0=1 - RISK, p_1=RISK))
    assert_is_the_clean_file(read(scores, labels=saved(truth.sample(frac=1, random_state=0), "b.csv"), **options))
    with pytest.raises(ValueError, match="0000"):
        read(scores, labels=saved(truth[1:], "b.csv"), **options)


def test_a_row_for_each_member(saved):
    path = saved(pd.concat([CLEAN.assign(model="a"), CLEAN.assign(model="b", prob=RISK**2)[::-1]]))
    for found in (read(path), read(path, case="id", member_column="model")):
        assert_allclose(probs(found.logits)[..., 1], [RISK, RISK**2], atol=1e-6)
        assert_array_equal(found.labels, SICK)
    path = saved(pd.concat([CLEAN.assign(seed=1), CLEAN.assign(seed=2, prob=RISK**2)]).drop(columns="id"))
    with pytest.raises(ValueError, match=r"a row for each member.*ignore=\['seed'\]"):
        read(path)
    assert read(path, ignore="seed").logits.shape == (400, 2)


def test_folds_of_different_cases_are_no_members(saved):
    frame = CLEAN.assign(fold=np.arange(200) // 50).set_axis(np.arange(200) % 50)
    assert_is_the_clean_file(read(saved(frame.to_csv())))


def test_missing_rows_are_dropped_only_on_request_and_counted(saved):
    path = saved(CLEAN.to_csv(index=False) + "a,0.5,\nb,0.5,NA\nc,,1\n")
    with pytest.raises(ValueError, match="drop_missing=True"):
        read(path)
    assert_is_the_clean_file(found := read(path, drop_missing=True))
    assert any("Dropped 3 of 203 rows" in note for note in found.notes)


FORMATS = {
    "a.xlsx": lambda path: CLEAN.to_excel(path, index=False),
    "a.parquet": CLEAN.to_parquet,
    "a.csv.gz": lambda path: CLEAN.to_csv(path, index=False),
    "a.jsonl": lambda path: CLEAN.to_json(path, orient="records", lines=True),
    "a.jsonl.gz": lambda path: CLEAN.to_json(path, orient="records", lines=True),
    "a.npz": lambda path: np.savez(path, y_prob=RISK, y_true=SICK, id=IDS),
}


@pytest.mark.parametrize("name", FORMATS)
def test_other_formats_read_alike_and_a_cut_one_is_named(tmp_path, name):
    FORMATS[name](path := tmp_path / name)
    assert_is_the_clean_file(found := read(path))
    assert list(found.columns["id"]) == IDS
    path.write_bytes(path.read_bytes()[:-25])
    with pytest.raises(ValueError, match=name):
        read(path)


def test_sheets_and_arrays_are_chosen_by_name(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as book:
        CLEAN[::-1].to_excel(book, sheet_name="old", index=False)
        CLEAN.to_excel(book, sheet_name="new", index=False)
    with pytest.raises(ValueError, match="sheet="):
        read(path)
    assert_is_the_clean_file(read(path, sheet="new"))
    np.savez(path := tmp_path / "a.npz", first=RISK**2, second=RISK, biopsy=SICK)
    with pytest.raises(ValueError, match="score_column="):
        read(path)
    assert_is_the_clean_file(read(path, score_column="second", label_column="biopsy"))


def test_gzip_is_known_by_its_bytes(saved):
    assert_is_the_clean_file(read(saved(gzip.compress(CLEAN.to_csv(index=False).encode("utf-16")))))


@pytest.mark.parametrize("name", ["out.csv", "out.npz"])
def test_the_output_is_not_calibrated_twice(saved, tmp_path, model_for, name):
    model = model_for(found := read(saved(CLEAN)))
    cj.predictions.write_calibrated(tmp_path / name, found, model)
    with pytest.raises(ValueError, match="calibrated twice"):
        read(tmp_path / name, model=model)
    assert any("columns that write_calibrated writes" in note for note in read(tmp_path / name).notes)


def test_one_long_cell_does_not_widen_every_row(saved, tmp_path, model_for):
    found = read(saved(pd.concat([CLEAN] * 20).assign(id=range(4000), note=["é" * 5000] + ["short"] * 3999)))
    cj.predictions.write_calibrated(tmp_path / "out.npz", found, model_for(found))
    assert sum(array.nbytes for array in np.load(tmp_path / "out.npz").values()) < 1e6
    assert list(read(tmp_path / "out.npz").columns["note"][:2]) == ["é" * 5000, "short"]


@pytest.mark.slow
def test_a_confidence_alone_is_calibrated_and_gives_no_figure_that_needs_the_other_classes(saved):
    logits, labels = synthetic(rows=600)
    names, top = np.array(list("abcd")), probs(logits).max(axis=1)
    found = read(saved(pd.DataFrame({"pred": names[logits.argmax(1)], "confidence": top, "label": names[labels]})))
    model, _ = cj.predictions.fit(found)
    before, after = map(cj.predictions.evaluate(found, model).summary.get, ("before", "after"))
    assert before["ece"] == approx(float(cj.metrics.ece(logits, labels)), abs=1e-5) and after["ece"] < before["ece"] / 2
    assert before["accuracy"] == after["accuracy"] == approx((logits.argmax(1) == labels).mean())
    assert before["nll"] is None and before["brier"] is None
    for refused in (lambda: cj.predictions.fit(found, coverage=0.9), lambda: cj.predictions.update(model, found)):
        with pytest.raises(ValueError, match="only"):
            refused()


@pytest.mark.parametrize(
    ("name", "doubt", "flags", "accuracy"),
    [
        ("named_columns_numbered_labels", "worse than chance", {"classes": ["nv", "mel"]}, 1),
        ("label_is_the_prediction", "label_column=", {"label_column": "groundtruth"}, 0.75),
        ("score_beside_covariate", None, {}, 1),
        ("y_pred_only", None, {}, 0.75),
        ("probability_of_predicted_class", None, {}, 0.75),
        ("score_of_negative_class", r"classes=\['1', '0'\]", {"classes": ["1", "0"]}, 1),
        ("two_models", "score_column=", {"score_column": "logit_vit"}, 1),
        ("labels_from_one", "labels_from=", {"labels_from": 1}, 1),
        ("submission", None, {"labels": "truth_other_order"}, 0.75),
        ("submission_by_class", None, {"labels": "truth_one_hot"}, 0.75),
    ],
)
def test_files_that_were_once_misread(shared, name, doubt, flags, accuracy):
    folder = shared.parent / "cases"
    if doubt:
        with pytest.raises(ValueError, match=doubt):
            read(folder / f"{name}.csv")
    found = read(folder / f"{name}.csv", **{k: folder / f"{v}.csv" if k == "labels" else v for k, v in flags.items()})
    assert (found.logits.argmax(axis=1) == found.labels).mean() == approx(accuracy)
