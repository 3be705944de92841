"""Joins by id, columns of names and amounts, several findings, and the limits of size."""

import gzip
import io
import json
import tracemalloc
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax

from calib_jax._core import formats, tables
from calib_jax.predictions import read
from calib_jax.predictions._read.multi_label import read_multi_label
from calib_jax.predictions._types import dates_in, groups_of, names_in, numbers_in, weights_in
from support import probs

RNG = np.random.default_rng(5)
ODDS = RNG.normal(-0.5, 2, (60, 2))
HAS = 1 * (RNG.random((60, 2)) < expit(ODDS))
RISK, SICK = expit(ODDS[:, 0]), HAS[:, 0]
NUMBERS, SHUFFLE = 7 * np.arange(60) + 1003, RNG.permutation(60)
FRAME = pd.DataFrame({"prob": RISK, "label": SICK})


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(name, name) for name in ("ID", "PatientID", "Accession No.", "mrn", "key", "SOPInstanceUID", "Laufnummer")]
    + [("image_ids", "isic_id"), ("fname", "Patient (ID)"), ("study_no", "StudyNumber")],
)
@pytest.mark.parametrize("spelling", ["{}", "{:07}", "{:.1f}", "{:,}"])
def test_ids_under_any_usual_name_join_labels_and_members(saved, ours, theirs, spelling):
    scores = saved(pd.DataFrame({ours: NUMBERS, "prob": RISK}))
    other = FRAME.assign(**{theirs: list(map(spelling.format, NUMBERS))}).iloc[SHUFFLE]
    assert_array_equal(read(scores, labels=saved(other.drop(columns="prob"), "b.csv")).labels, SICK)
    assert_allclose(probs(read(scores, saved(other, "b.csv")).logits)[..., 1], [RISK] * 2, atol=1e-6)


def test_ids_join_across_formats(saved, tmp_path):
    np.savez(tmp_path / "a.npz", probs=RISK, ids=NUMBERS[:, None].astype(float))
    np.savez(tmp_path / "b.npz", labels=SICK[SHUFFLE], filenames=[f"x/{i}.png".encode() for i in NUMBERS[SHUFFLE]])
    lines = saved(FRAME[["label"]].assign(id=NUMBERS)[::-1].to_json(orient="records", lines=True), "c.jsonl")
    for labels in (tmp_path / "b.npz", lines):
        assert_array_equal(read(tmp_path / "a.npz", labels=labels).labels, SICK)


@pytest.mark.parametrize(
    ("ours", "theirs", "beside"),
    [
        ("id", "id", {}),
        ("image", "case_no", {"index": range(60)}),
        ("Kennung", "Kennung", {}),
        ("image_id", "image_id", {"patient": np.arange(60) // 3}),
    ],
)
def test_ids_that_share_nothing_stop(saved, ours, theirs, beside):
    scores = saved(FRAME[["prob"]].assign(**beside, **{ours: [f"a{i}" for i in NUMBERS]}))
    other = FRAME.assign(**beside, **{theirs: [f"b{i}" for i in NUMBERS]})
    with pytest.raises(ValueError, match="no id in common"):
        read(scores, labels=saved(other.drop(columns="prob"), "b.csv"))
    with pytest.raises(ValueError, match="no id in common"):
        read(scores, saved(other, "b.csv"))
    assert_array_equal(read(scores, labels=saved(other.drop(columns=["prob", theirs]), "b.csv")).labels, SICK)


def test_ids_that_count_from_different_numbers_stop(saved):
    scores = saved(FRAME[["prob"]].assign(id=range(60)))
    with pytest.raises(ValueError, match=r"counts 'id' from 0, but .* from 1"):
        read(scores, labels=saved(FRAME[["label"]].assign(id=range(1, 61)), "b.csv"), drop_missing=True)
    from_r = saved(FRAME[["label"]].set_axis(range(1, 61)).to_csv(), "b.csv")
    assert_array_equal(read(saved(FRAME[["prob"]].to_csv()), labels=from_r).labels, SICK)


def with_column(saved, *texts, **saving):
    return read(saved(FRAME.assign(x=np.resize(texts, 60)).to_csv(index=False, **saving)), score_column="prob")


@pytest.mark.parametrize(
    ("texts", "decimal", "expected"),
    [
        (("1,250", "900"), ".", [1250, 900]),
        (("1,250.5", "45,000"), ".", [1250.5, 45000]),
        (("1,000,000", "45,000"), ".", [1e6, 45000]),
        (("1\xa0250,5", "900"), ",", [1250.5, 900]),
        (("1'250", "45'000"), ".", [1250, 45000]),
        (("1.250,5", "45.000"), ",", [1250.5, 45000]),
        (("1.250", "900"), ",", [1250, 900]),
        (("1.250", "45.000"), ".", [1.25, 45]),
        (("1,250", "0,500"), ",", [1.25, 0.5]),
        (("1,250", "45,000"), ".", None),
        (("1,250", "45,000"), ",", None),
        (("1.250", "45.000"), ",", None),
    ],
)
def test_thousands_are_the_number_or_stop(saved, texts, decimal, expected):
    found = with_column(saved, *texts, sep=";", decimal=decimal)
    for column_as in (weights_in, numbers_in):
        if expected is None:
            with pytest.raises(ValueError, match=r"data row 1, column 'x' .* could be 1250 or 1\.25"):
                column_as(found, "x")
        else:
            assert column_as(found, "x")[:2].tolist() == expected


def test_blank_and_equal_names(saved):
    found = with_column(saved, "1", "1.0", "NULL", " ", "Zu\u0308rich", "Zürich", "ZÜRICH", "1,000", "n/a", "01")
    assert names_in(found, "x")[:10].tolist() == ["1", "1", "", "", *["Zürich"] * 3, "1000", "", "01"]
    with pytest.raises(ValueError, match="data row 3, column 'x' names no group"):
        groups_of(found, "x")


def test_dates_with_the_year_first(saved):
    found = with_column(saved, "2024/01/02", "2024-1-2", "2024.01.02", "2024/1/2 0:00", "20240102")
    assert (dates_in(found, "x") == np.datetime64("2024-01-02")).all()
    with pytest.raises(ValueError, match="'2024-13-01'"):
        dates_in(with_column(saved, "2024-13-01"), "x")


@pytest.mark.parametrize("classes", [1, 3, pytest.param(1500, marks=pytest.mark.slow)])
def test_probabilities_a_little_over_one(saved, classes):
    logits = RNG.normal(0, 9, (60, max(classes, 2)))
    logits[0, -1] = 99
    p, labels = softmax(logits, axis=1), (logits + 3 * RNG.gumbel(size=logits.shape)).argmax(axis=1)
    frame = (
        pd.DataFrame(p[:, -classes:] + 1e-5).add_prefix("p_") if classes > 1 else pd.DataFrame({"p": p[:, 1] + 1e-5})
    )
    found = read(saved(frame.assign(label=labels)), labels_from=0)
    assert found.scores == "probs"
    assert_allclose(probs(found.logits), p, atol=1.1e-5 * (classes + 1))


def test_probabilities_that_are_called_logits(tmp_path):
    np.savez(tmp_path / "a.npz", logits=RISK, labels=SICK)
    with pytest.raises(ValueError, match=r"all lie between 0 and 1.*scores='probs'"):
        read(tmp_path / "a.npz")
    assert_allclose(probs(read(tmp_path / "a.npz", scores="probs").logits)[:, 1], RISK, atol=1e-6)


def test_a_string_is_one_name(saved):
    frame = pd.DataFrame({"a": 0 * RISK - 1.5, "b": ODDS[:, 0], "noise": ODDS[:, 1], "label": np.where(SICK, "b", "a")})
    assert read(saved(frame), ignore="noise").class_names == ("a", "b")
    with pytest.raises(ValueError, match="'ab'"):
        read(saved(frame), classes="ab")


def test_swapped_names_stop(saved):
    path = saved(pd.DataFrame({"p_mel": 1 - RISK, "p_nv": RISK, "label": np.where(SICK, "mel", "nv")}))
    with pytest.raises(ValueError, match=r"may be swapped.*classes=\['mel', 'nv'\]"):
        read(path)
    assert_array_equal(read(path, classes=["mel", "nv"]).labels, 1 - SICK)


def test_names_in_an_array_are_matched_by_name(tmp_path):
    p = np.stack([1 - RISK, RISK], axis=1)
    np.savez(tmp_path / "a.npz", probs=p, classes=["nv", "mel"])
    np.savez(tmp_path / "b.npz", labels=1 - SICK, class_names=["mel", "nv"])
    found = read(tmp_path / "a.npz", labels=tmp_path / "b.npz", classes=["mel", "nv"])
    assert_allclose(probs(found.logits), p[:, ::-1], atol=1e-6)
    assert_array_equal(found.labels, 1 - SICK)
    assert_array_equal(read(tmp_path / "a.npz", labels=tmp_path / "b.npz").labels, SICK)


FINDINGS = pd.DataFrame({"id": NUMBERS, "p_a": RISK, "logit_b": ODDS[:, 1], "b": HAS[:, 1], "a": SICK})


def test_each_finding_has_its_own_kind_of_score(saved):
    found = read_multi_label(saved(FINDINGS))
    assert found.scores == ("probs", "logits")
    assert_allclose(found.odds, ODDS, atol=1e-5)
    assert_array_equal(found.labels, HAS)


@pytest.mark.parametrize("key", ["class_names", "names", "classes"])
@pytest.mark.parametrize("classes", [None, ["b", "a"]])
def test_findings_in_arrays_keep_their_names(tmp_path, key, classes):
    np.savez(tmp_path / "a.npz", logits=ODDS, labels=HAS, **{key: ["a", "b"]})
    np.savez(tmp_path / "b.npz", labels=HAS[:, ::-1], **{key: ["b", "a"]})
    for labels in (None, tmp_path / "b.npz"):
        table = read_multi_label(tmp_path / "a.npz", classes=classes, labels=labels).table("a")
        assert_allclose(probs(table.logits)[:, 1], RISK, atol=1e-6)
        assert_array_equal(table.labels, SICK)


def test_a_finding_is_read_as_its_own_file_would_be(saved):
    first, second = FINDINGS.astype(object), FINDINGS.assign(p_a=RISK**2).iloc[SHUFFLE, ::-1]
    first.loc[3, "p_a"] = first.loc[5, "a"] = second.loc[5, "a"] = np.nan
    paths = saved(first), saved(second, "b.csv")
    ours = read_multi_label(*paths, drop_missing=True).table("a")
    alone = read(*paths, score_column="p_a", label_column="a", drop_missing=True)
    assert ours.logits.shape == (2, 58, 2) and ours.left_out == alone.left_out
    for field in ("logits", "labels", "rows", "unlabelled_logits", "unscored_rows"):
        assert_allclose(getattr(ours, field), getattr(alone, field), atol=1e-5)
    rows = saved(pd.concat([FINDINGS.assign(model="x"), FINDINGS.assign(model="y")[::-1]]))
    assert_allclose(read_multi_label(rows).odds, [ODDS] * 2, atol=1e-5)


def far_cell(path):
    book = openpyxl.Workbook()
    book.active.append(["prob", "label"])
    book.active["XFD1048576"] = "x"
    book.save(path)


def lying_header(path):
    header = {"descr": "|i1", "fortran_order": False, "shape": (10**6, 1000)}
    with zipfile.ZipFile(path, "w") as archive, archive.open("logits.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, header)


BEYOND = {
    "wide.csv": (lambda path: path.write_text(("1," * 30_000 + "label\n") * 5), "25,000 columns"),
    "long.csv.gz": (lambda path: path.write_bytes(gzip.compress(b"1\n" * 10_000_002, 1)), "10,000,000 rows"),
    "ragged.csv": (lambda path: path.write_text(("a," * 19_999 + "label\n") * 2 + "1\n" * 9000), "60,000,000 cells"),
    "far.xlsx": (far_cell, "cell XFD1048576"),
    "keys.jsonl": (lambda path: path.write_text("\n".join(json.dumps({i: 1}) for i in range(9000))), "keys in common"),
    "large.npz": (lying_header, "250,000,000 values"),
    "long.parquet": (lambda path: pd.DataFrame({"p": np.zeros(10_000_001, bool)}).to_parquet(path), "10,000,000 rows"),
}


@pytest.mark.parametrize("name", BEYOND)
def test_a_file_beyond_a_limit_is_refused_in_little_memory(tmp_path, name):
    write, limit = BEYOND[name]
    write(tmp_path / name)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=limit):
            read(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 1e8
    finally:
        tracemalloc.stop()


def test_written_text_stays_text():
    texts = ["=1+1", " @x", "-2+3", "\tx", "-0.5", "+1", 'a "b", c\nd', "é", ""]
    formats.write_table(
        file := io.BytesIO(), {"=h": np.array(texts, tables.TEXT), "p": np.resize([np.nan, 0.1], 9)}, ","
    )
    frame = pd.read_csv(io.BytesIO(file.getvalue()), dtype=str, keep_default_na=False)
    assert file.getvalue().startswith(b"\xef\xbb\xbf") and frame.p[:2].tolist() == ["", "0.1"]
    assert frame["'=h"].tolist() == [f"'{text}" for text in texts[:4]] + texts[4:]
