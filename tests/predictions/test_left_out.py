"""Rows without a label or a score, and the columns of dates, weights and patients."""

import datetime

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from calib_jax._core.tables import TEXT
from calib_jax.predictions import read
from calib_jax.predictions._read.cells import dates_of, weights_of
from calib_jax.predictions._read.rows import repeated_cases
from calib_jax.predictions._types import dates_in
from support import probs

RNG = np.random.default_rng(1)
P = RNG.dirichlet([0.5] * 3, 60)
TRUTH = (RNG.random((60, 1)) > P.cumsum(axis=1)).sum(axis=1)
NAMES = np.array(["cat", "dog", "eel"])
FRAME = pd.DataFrame(P, columns=[f"p_{name}" for name in NAMES]).assign(id=range(100, 160), label=NAMES[TRUTH])


def cells(*texts):
    return np.array(texts, TEXT)


def with_gaps(frame=FRAME):
    frame = frame.astype(object)
    frame.loc[[3, 4], "label"] = ["", "NA"]
    frame.loc[[7, 8, 9], "label"] = ["pending", " Pending", "-1.0"]
    frame.loc[[4, 20], "p_dog"] = ""
    return frame


@pytest.mark.parametrize("scale", [1, 100])
def test_rows_left_out_are_counted_and_kept_aside(saved, scale):
    frame = FRAME.assign(**{f"p_{name}": P[:, c] * scale for c, name in enumerate(NAMES)})
    found = read(saved(with_gaps(frame)), drop_missing=True, drop_label=["pending", -1, "unseen"])
    assert found.left_out == {
        "with the label 'pending'": 2,
        "with the label '-1'": 1,
        "without a label": 2,
        "without a score": 1,
    }
    assert_array_equal(found.labels, np.delete(TRUTH, [3, 4, 7, 8, 9, 20]))
    assert_allclose(probs(found.unlabelled_logits), P[[3, 7, 8, 9]], atol=1e-6)
    assert_array_equal(found.rows, np.delete(np.arange(60), [3, 4, 7, 8, 9, 20]))
    assert found.unscored_rows.tolist() == [20] and found.unscored["id"].tolist() == ["120"]


def test_a_whole_file_leaves_nothing_out(saved):
    found = read(saved(FRAME), drop_missing=True)
    assert (found.left_out, found.unlabelled_logits, found.unscored_rows, found.unscored) == ({}, None, None, {})


def test_dropping_a_label_does_not_drop_blanks(saved):
    with pytest.raises(ValueError, match=r"row 5, column 'label' is empty.*drop_missing=True"):
        read(saved(with_gaps().assign(p_dog=P[:, 1])), drop_label=["pending", "-1"])


def test_a_row_of_totals_is_dropped_and_has_no_logits(saved):
    found = read(saved(FRAME.to_csv(index=False) + "20,20,20,total,\n"), drop_missing=True)
    assert found.scores == "probs" and found.left_out == {"without a label": 1} and found.unlabelled_logits is None


@pytest.mark.parametrize("with_ids", [True, False])
def test_members_lose_the_same_rows(saved, with_ids):
    first, second = FRAME.astype(object), FRAME.astype(object).iloc[:, ::-1]
    first.loc[2, "p_cat"] = second.loc[5, "p_eel"] = first.loc[9, "label"] = ""
    if with_ids:
        second = second[::-1]
    else:
        first, second = first.drop(columns="id"), second.drop(columns="id")
    found = read(saved(first), saved(second, "b.csv"), drop_missing=True)
    assert_allclose(probs(found.logits), [np.delete(P, [2, 5, 9], axis=0)] * 2, atol=1e-6)
    assert_allclose(probs(found.unlabelled_logits), [P[[9]]] * 2, atol=1e-6)
    assert found.unscored_rows.tolist() == [2, 5]


def test_unlabelled_rows_can_stay(saved):
    found = read(saved(with_gaps()), allow_unlabelled=True, drop_missing=True, drop_label=["pending", -1])
    expected = np.where(np.isin(np.arange(60), [3, 7, 8, 9]), -1, TRUTH)
    assert_array_equal(found.labels, np.delete(expected, [4, 20]))
    assert found.left_out == {"without a score": 2} and "no label 4" in found.notes[-1]


def test_no_row_need_have_a_label_yet(saved, tmp_path):
    np.savez(tmp_path / "a.npz", probs=P, labels=np.full(60, np.nan))
    for path in (saved(FRAME.assign(label="")), saved("risk,label\n0.2,\n0.7,\n", "b.csv"), tmp_path / "a.npz"):
        assert set(read(path, allow_unlabelled=True).labels) == {-1}


def test_doubts_use_the_labelled_rows(saved):
    labels = np.where(np.arange(60) < 15, "", P.argmax(axis=1).astype(str))
    close = pd.DataFrame(np.log(P) / 20, columns=["z_0", "z_1", "z_2"]).assign(label=labels)
    with pytest.raises(ValueError, match="own predictions"):
        read(saved(close), allow_unlabelled=True)


def test_dates():
    found = dates_of(cells("2024-02-29", "2024-03-01 14:30", "20240302", "2024-03-03T01:02:03.5"), str)
    expected = ["2024-02-29", "2024-03-01T14:30", "2024-03-02", "2024-03-03T01:02:03.5"]
    assert found.dtype == "datetime64[us]"
    assert_array_equal(found, np.array(expected, "datetime64[us]"))
    zoned = dates_of(cells("2024-01-01T00:30+02:00", "2023-12-31T22:30Z"), str)
    assert_array_equal(zoned, np.array(["2023-12-31T22:30"] * 2, "datetime64[us]"))


@pytest.mark.parametrize("cell", ["01/02/2024", "2023-02-29", "45321", "1701011200000", "", "2024-01-02T10:00Z"])
def test_a_doubtful_date_names_its_row(cell):
    row = 1 if cell.endswith("Z") else 2  # the first that lacks a zone
    with pytest.raises(ValueError, match=rf"a.csv, data row {row}, column 'day' .*2024-01-31"):
        dates_of(cells("2024-01-01", cell), lambda i: f"a.csv, data row {i + 1}, column 'day'")


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "zoned.parquet", "a.npz"])
def test_real_date_cells(tmp_path, name):
    days = pd.date_range("2024-01-30", periods=60, freq="7h", unit="ns")
    frame = FRAME.assign(day=days.tz_localize("UTC").tz_convert("Asia/Tokyo") if "zoned" in name else days)
    frame["born"] = datetime.date(1960, 2, 1)
    if name == "a.npz":
        np.savez(tmp_path / name, probs=P, day=days.to_numpy(), born=np.full(60, "1960-02-01", "datetime64[D]"))
    else:
        (frame.to_excel if name == "a.xlsx" else frame.to_parquet)(tmp_path / name)
    found = read(tmp_path / name)
    assert_array_equal(dates_in(found, "day"), days.to_numpy())
    assert (dates_in(found, "born") == np.datetime64("1960-02-01")).all()


def test_weights():
    assert weights_of(cells("0,5", "2", "0"), str).tolist() == [0.5, 2, 0]
    for cell in ("-1", "", "many", "inf", "nan", "0,25"):
        with pytest.raises(ValueError, match=r"^row 1 "):
            weights_of(cells("0.5", cell), "row {}".format)
    with pytest.raises(ValueError, match="every weight is 0"):
        weights_of(cells("0", "0.0"), str)


def test_repeated_cases():
    thirty = cells(*(str(row // 3) for row in range(90)))
    for name in ("patient_id", "PatientID", "Patient No.", "subject_id", "lesion_id", "rowIndex", "MRN", "tumour_id"):
        assert repeated_cases({"image_id": cells(*map(str, range(90))), name: thirty}) == (name, 30)
    for name in ("site", "site_id", "sex", "fold", "age", "patient_age", "class_id", "index", "valid"):
        assert repeated_cases({name: thirty}) is None
    assert repeated_cases({"lesion": cells(*NAMES[TRUTH]), "case": cells(*"01" * 30)}) is None
    assert repeated_cases({"patient_id": cells("a", "b", "", "", "NA")}) is None
    assert repeated_cases({"lesion_id": cells(*"aabbcd"), "patient": cells(*"xxyyzz")}) == ("patient", 3)
