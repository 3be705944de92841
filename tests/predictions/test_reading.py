import csv

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

import calib_jax as cj
from calib_jax.predictions import read
from support import probs, synthetic

LOGITS, LABELS = synthetic(rows=40, classes=3, temperature=1)
NAMES = ["nevus", "mélanome", "other"]
P = probs(LOGITS)
CLEAN = pd.DataFrame(P, columns=NAMES).assign(label=np.array(NAMES)[LABELS])
RAW = pd.DataFrame(LOGITS, columns=NAMES).assign(label=LABELS)
IDS = [f"{i:03}" for i in range(40)]


def numbered(frame, pattern, start=0):
    return frame.rename(columns={name: pattern.format(i) for i, name in enumerate(NAMES, start)})


SAME = {
    "clean": CLEAN,
    "logits and positions": RAW,
    "byte-order mark": CLEAN.to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig"),
    "utf-16 tabs": CLEAN.to_csv(index=False, sep="\t").encode("utf-16"),
    "windows-1252": CLEAN.to_csv(index=False).encode("cp1252"),
    "semicolons and decimal commas": RAW.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": CLEAN.to_csv(index=False, decimal=","),
    "separator hint": "sep=;\n" + CLEAN.to_csv(index=False, sep=";"),
    "pandas index": RAW.set_index(np.arange(40) * 7 % 40).to_csv(),
    "pandas index twice": RAW.reset_index(names="Unnamed: 0").to_csv(),
    "R write.csv": RAW.set_index(np.arange(1, 41)).to_csv(quoting=csv.QUOTE_NONNUMERIC),
    "R write.table": RAW.to_csv(sep="\t", index_label=False),
    "R names and labels from 1": numbered(RAW, "V{}", 1).assign(label=LABELS + 1),
    "title and blank rows": "Run 3, final,,\n,,,\n\n" + CLEAN.to_csv(index=False).replace("\n", "\n\n") + ",,,\n",
    "empty last column": CLEAN.to_csv(index=False).replace("\n", ",\n"),
    "letter case and spaces": CLEAN.rename(columns=lambda name: f" {name.upper()} "),
    "classes named like ids": RAW.rename(columns={"nevus": "lesion", "other": "no"}),
    "float labels": RAW.assign(label=LABELS * 1.0),
    "prefixes": CLEAN.rename(columns={name: f"p_{name}" for name in NAMES}).assign(size=np.linspace(0, 1, 40)),
    "numbered out of order": numbered(RAW, "logit_{}").iloc[:, ::-1],
    "numeric id and metadata": RAW.assign(id=IDS, patient=np.arange(40) // 2, visits=np.arange(40) % 5, note="a, b"),
    "measurement beside probabilities": CLEAN.assign(bmi=np.linspace(18, 35, 40)),
    "percentages that sum to 100": CLEAN.assign(**{name: CLEAN[name] * 100 for name in NAMES}),
    "spaces": CLEAN.to_csv(index=False, sep=" "),
    "labels as numpy writes them": RAW.assign(label=[f"{label:.3e}" for label in LABELS]),
    "labels under another name": CLEAN.rename(columns={"label": "y_true"}),
    "percent signs": CLEAN.assign(**{name: CLEAN[name].map("{:.6%}".format) for name in NAMES}),
}


@pytest.mark.parametrize("name", SAME)
def test_however_it_was_saved(saved, name):
    result = read(saved(SAME[name]))
    assert_allclose(probs(result.logits), P, atol=1e-6)
    assert_array_equal(result.labels, LABELS)


def test_rounded_probabilities_stay_probabilities_with_finite_nll(saved):
    result = read(saved(CLEAN.round(1)))
    assert result.scores == "probs" and np.isfinite(result.logits).all() and "zero" in result.notes[-1]
    assert_allclose(probs(result.logits), P, atol=0.12)


def test_a_class_missing_from_the_labels_is_still_a_class(saved):
    for frame in (CLEAN, RAW.assign(label=CLEAN.label)):
        assert read(saved(frame[LABELS != 2])).class_names == tuple(NAMES)


@pytest.mark.parametrize(
    ("text", "options", "classes"),
    [
        ("score,label\n0.9,1\n0.2,0\n", {}, ("0", "1")),
        ("score;label\n0,9;TRUE\n0,2;FALSE\n", {}, ("false", "true")),
        ("age,logit,label\n40,2.1972246,yes\n61,-1.3862944,no\n", {}, ("no", "yes")),
        ("p_bad,label\n0.9,bad\n0.2,good\n", {}, ("good", "bad")),
        ("score,label\n0.9,mel\n0.2,nv\n", {"classes": ["nv", "mel"]}, ("nv", "mel")),
    ],
)
def test_a_single_binary_score(saved, text, options, classes):
    result = read(saved(text), **options)
    assert result.class_names == classes and result.labels.tolist() == [1, 0]
    assert_allclose(probs(result.logits)[:, 1], [0.9, 0.2], atol=1e-6)


def with_cell(frame, column, value):
    frame = frame.astype(object)
    frame.loc[5, column] = value
    return frame


REFUSED = {
    "row 7, column 'nevus' holds 'n/a'": with_cell(RAW, "nevus", "n/a"),
    "row 7, column 'other' is empty": with_cell(CLEAN, "other", ""),
    "row 7, column 'other' holds inf": with_cell(RAW, "other", "Inf"),
    "row 7, column 'other' holds 1.7": with_cell(CLEAN, "other", 1.7),
    "row 7, columns 'nevus' to 'other' sums to": with_cell(CLEAN, "other", 0.999),
    "row 7, column 'other' holds '1,234'": with_cell(RAW, "other", "1,234"),
    "row 7, column 'label' holds 'nevu'": with_cell(CLEAN, "label", "nevu"),
    "row 7, column 'label' holds '3'": with_cell(RAW, "label", 3),
    "row 3 has 5 cells": "a,b,label\n1,2,a\n1,2,b,3,4\n3,4,a\n",
    "whether column 'bmi'": RAW.assign(bmi=np.linspace(18, 35, 40)),
    "class names .* or positions": numbered(RAW, "V{}", 1)[LABELS > 0],
    "whether column 'flag'": RAW.assign(flag=0),
    "'NEGATIVE', 'POSITIVE'": "score,label\n0.9,mel\n0.2,nv\n",
    "more than one column": "a,b,label,Label\n1,2,a,a\n",
    "no data": "",
    "workbook": b"PK\x03\x04....",
}


@pytest.mark.parametrize("message", REFUSED)
def test_doubt_is_a_message(saved, message):
    with pytest.raises(ValueError, match=message):
        read(saved(REFUSED[message]))


def test_flags_settle_doubt(saved):
    path = saved(RAW.assign(bmi=np.linspace(18, 35, 40)).rename(columns={"label": "truth"}))
    for options in ({"ignore": ["bmi"]}, {"classes": NAMES}):
        assert_allclose(read(path, label_column="truth", **options).logits, LOGITS)
    assert_allclose(probs(read(saved(CLEAN), scores="logits").logits), probs(P), atol=1e-6)


def test_members_are_matched_by_id_and_class_name(saved):
    frame = CLEAN.assign(id=IDS)
    result = read(saved(frame), saved(frame.iloc[::-1, ::-1], "b.csv"))
    assert_allclose(probs(result.logits), [P, P], atol=1e-6)
    with pytest.raises(ValueError, match=r"'000'.*only one"):
        read(saved(frame), saved(frame[1:], "b.csv"))
    with pytest.raises(ValueError, match="another label"):
        read(saved(CLEAN), saved(CLEAN[::-1], "b.csv"))


def test_numpy_files(tmp_path):
    np.savez(tmp_path / "a.npz", probs=np.stack([P, P]), labels=CLEAN.label.to_numpy(str), class_names=NAMES, id=IDS)
    result = read(tmp_path / "a.npz")
    assert result.logits.shape == (2, 40, 3) and result.columns["id"][1] == "001"
    assert_array_equal(result.labels, LABELS)
    np.save(tmp_path / "z.npy", LOGITS)
    np.save(tmp_path / "y.npy", LABELS[:, None])
    assert_array_equal(read(tmp_path / "z.npy", labels=tmp_path / "y.npy").labels, LABELS)
    np.savez(tmp_path / "a.npz", logits=np.array([None]))
    with pytest.raises(ValueError, match="never unpickled"):
        read(tmp_path / "a.npz")


def test_oversized_files_are_refused_unread(tmp_path):
    for name, limit in (("big.csv", 1), ("big.npy", 2)):
        with open(tmp_path / name, "wb") as file:
            file.truncate(3 << 30)
        with pytest.raises(ValueError, match=f"limit of {limit} GiB"):
            read(tmp_path / name)


def test_a_model_fixes_the_reading_and_refuses_contradictions(saved, model_for):
    model = model_for(read(saved(RAW)))
    assert_allclose(read(saved(RAW[NAMES[::-1]].rename(columns=str.upper)), model=model).logits, LOGITS)
    for frame, message in (
        (CLEAN, "fitted on logits"),
        (RAW.drop(columns="other"), "lacks .* 'other'"),
        (RAW.assign(scar=LOGITS[:, 0]), "'scar' looks like a class"),
    ):
        with pytest.raises(ValueError, match=message):
            read(saved(frame), model=model)
    model = model_for(read(saved("z,label\n0.6,1\n-2,0\n")))
    assert_allclose(probs(read(saved("z\n0,6\n"), model=model).logits)[0, 1], 0.645656, atol=1e-6)


@pytest.mark.parametrize(("classes", "fitted"), [(2, False), (3, False), pytest.param(2, True, marks=pytest.mark.slow)])
def test_probabilities_of_0_and_1_stay_the_most_extreme(tmp_path, model_for, classes, fitted):
    p = np.array([0, 1e-12, 1e-7, 0.5, 0.999999, 0.9999999, 1])
    columns = {"prob": p} if classes == 2 else {"p_0": 1 - p, "p_1": p, "p_2": 0 * p}
    pd.DataFrame(columns).assign(label=[0, 0, 1, 0, 1, 0, 1]).to_csv(tmp_path / "a.csv", index=False)
    read = cj.predictions.read(tmp_path / "a.csv")
    logits = read.logits.astype(float)
    assert np.isfinite(logits).all() and (np.diff(logits[:, 1] - logsumexp(np.delete(logits, 1, 1), axis=1)) > 0).all()
    pd.read_csv(tmp_path / "a.csv")[-1:].to_csv(tmp_path / "alone.csv", index=False)
    model = cj.predictions.fit(read, method="none")[0] if fitted else model_for(read)
    assert cj.predictions.read(tmp_path / "alone.csv", model=model).logits.tolist() == read.logits[-1:].tolist()


@pytest.mark.parametrize(
    ("cell", "problem"), [("0,25", "one decimal mark"), ("NA", "holds 'NA'"), ("nan", "holds 'nan'"), ("0_2", "'0_2'")]
)
def test_an_odd_score_far_down_a_file_for_a_model_is_quoted(tmp_path, cell, problem):
    """A model's columns are kept as floats, chunk by chunk."""
    model = cj.predictions.Model(None, None, "none", ("0", "1"), "probs", 1, ("p",), ("id",))
    rows = ["id,p", *(f"{row:06},0.5" for row in range(30_000))]
    (path := tmp_path / "new.csv").write_text("\n".join([*rows, "last,0.25"]))
    read = cj.predictions.read(path, model=model, with_labels=False)
    assert read.columns["id"][7] == "000007" and np.exp(read.logits[-1, 1]) == pytest.approx(0.25)
    path.write_text("\n".join([*rows, f'last,"{cell}"']))
    with pytest.raises(ValueError, match=f"row 30002.*{problem}"):
        cj.predictions.read(path, model=model, with_labels=False)
