"""What is particular to Parquet, workbooks and JSON."""

import decimal
import json

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx
from scipy.special import expit, softmax

import calib_jax as cj
from calib_jax.predictions import read
from support import probs

RNG = np.random.default_rng(3)
RISK = expit(RNG.normal(0, 2, 80))
SICK = 1 * (RNG.random(80) < RISK)
FRAME = pd.DataFrame({"prob": RISK, "label": SICK})


def assert_is_the_frame(found):
    assert_allclose(probs(found.logits)[..., 1], np.broadcast_to(RISK, found.logits.shape[:-1]), atol=1e-6)
    assert_array_equal(found.labels, SICK)


@pytest.mark.parametrize("name", ["id", "accession"])
@pytest.mark.parametrize("ids", [range(80), range(1000, 1160, 2), range(80, 0, -1)], ids=str)
def test_an_index_that_parquet_keeps_in_its_metadata(saved, tmp_path, name, ids):
    frame = FRAME.set_index(pd.RangeIndex(ids, name=name))
    frame[["prob"]].to_parquet(scores := tmp_path / "a.parquet")
    frame[["label"]].to_parquet(labels := tmp_path / "b.parquet")
    assert pyarrow.parquet.read_schema(scores).names == ["prob"]
    shuffled = frame.reset_index().sample(frac=1, random_state=0)
    assert_is_the_frame(read(scores, labels=saved(shuffled[[name, "label"]])))
    assert_is_the_frame(read(scores, saved(shuffled)))
    found = read(saved(shuffled[[name, "prob"]]), labels=labels)
    assert_array_equal(found.labels, shuffled.label)


def test_an_unnamed_index_that_holds_the_ids_is_not_passed_over(saved, tmp_path):
    frame = FRAME.set_index(pd.RangeIndex(500, 580))
    frame[["prob"]].to_parquet(scores := tmp_path / "a.parquet")
    labels = saved(frame.reset_index(names="id")[["id", "label"]][::-1])
    with pytest.raises(ValueError, match="id_column='id'"):
        read(scores, labels=labels)
    assert_is_the_frame(read(scores, labels=labels, id_column="id"))


def test_parquet_types(tmp_path):
    columns = {
        "prob": pyarrow.array([decimal.Decimal(f"{x:.18f}") for x in RISK], pyarrow.decimal128(38, 18)),
        "label": pyarrow.array(map(decimal.Decimal, SICK.tolist()), pyarrow.decimal128(38, 18)),
        "site": pyarrow.array(["Zürich".encode()] * 80),
        "until": pyarrow.array([3_000_000] * 80, pyarrow.date32()),
        "stamp": pyarrow.array([2**58] * 80, pyarrow.timestamp("us")),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    assert_is_the_frame(found := read(tmp_path / "a.parquet"))
    assert (found.columns["site"][0], found.columns["until"][0]) == ("Zürich", str(np.datetime64(3_000_000, "D")))


@pytest.mark.parametrize("state", ["hidden", "veryHidden", "visible"])
def test_a_hidden_sheet_is_read_only_by_name(tmp_path, state):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx", engine="openpyxl") as book:
        FRAME.astype(str).to_excel(book, sheet_name="new", index=False)
        FRAME[:30].to_excel(book, sheet_name="old", index=False)
        book.sheets["old"].sheet_state = state
    if state == "visible":
        with pytest.raises(ValueError, match="sheet="):
            read(path)
    else:
        assert_is_the_frame(read(path))
    assert len(read(path, sheet="old").labels) == 30


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
@pytest.mark.parametrize("index", [range(80), [f"c{row}" for row in range(80)]], ids=["counted", "named"])
@pytest.mark.parametrize("indent", [0, 2])
def test_every_layout_of_pandas_json(saved, orient, index, indent):
    assert_is_the_frame(read(saved(FRAME.set_axis(index).to_json(orient=orient, indent=indent), "a.json")))


def test_json_of_lists_of_one_column_and_of_one_case(saved):
    assert_is_the_frame(read(saved(json.dumps(FRAME.to_dict("list")), "a.json")))
    with pytest.raises(ValueError, match="row 2, column 'label' is empty"):
        read(saved('{"prob": {"0": 0.2, "1": 0.9}, "label": {"0": 0}}', "a.json"))
    assert read(saved(FRAME[["prob"]].to_json(), "a.json")).logits.shape == (80, 2)
    for text in ('{"probs": {"cat": 0.2, "dog": 0.8}}', '{"probs": [0.2, 0.8]}', '{"id": 1, "probs": [0.2, 0.8]}'):
        assert_allclose(probs(read(saved(text, "a.json")).logits), [[0.2, 0.8]], atol=1e-6)


COUNTS = RNG.integers(2, 5, 80)
CHOICES = np.where(np.arange(4) < COUNTS[:, None], RNG.normal(-60, 3, (80, 4)), -np.inf)
ANSWERS = (CHOICES / 3 + RNG.gumbel(size=(80, 4))).argmax(axis=1)


def questions(field, values, answers=ANSWERS):
    records = [{field: row[:n].tolist(), "target": int(y)} for row, n, y in zip(values, COUNTS, answers, strict=True)]
    if field == "logprobs":
        records = [{field: dict(zip("ABCD", x[field], strict=False)), "target": "ABCD"[x["target"]]} for x in records]
    return "\n".join(map(json.dumps, records))


@pytest.mark.parametrize("field", ["logits", "logprobs", "probs"])
@pytest.mark.parametrize("drop_missing", [False, True])
def test_options_that_a_question_lacks_are_impossible(saved, field, drop_missing):
    values = softmax(CHOICES, axis=1) if field == "probs" else CHOICES
    found = read(saved(questions(field, values), "a.jsonl"), drop_missing=drop_missing)
    assert_array_equal(np.isneginf(found.logits), np.isneginf(CHOICES))
    assert_allclose(probs(found.logits), softmax(CHOICES, axis=1), atol=1e-5)
    assert_array_equal(found.labels, ANSWERS)


def test_a_missing_score_or_a_label_beyond_the_options_is_no_padding(saved):
    with pytest.raises(ValueError, match="names an option that has no score"):
        read(saved(questions("logits", CHOICES, np.full(80, 3)), "a.jsonl"), labels_from=0)
    for logits in ("[]", "null", "[-1.5, null, -2]"):
        with pytest.raises(ValueError, match=r"row 81.*is empty"):
            read(saved(questions("logits", CHOICES) + f'\n{{"logits": {logits}, "target": 0}}', "a.jsonl"))


@pytest.mark.slow
def test_impossible_options_stay_so_when_calibrated(saved, tmp_path):
    found = read(saved(questions("logits", CHOICES), "a.jsonl"))
    cj.predictions.write_calibrated(tmp_path / "out.npz", found, cj.predictions.fit(found, method="temperature")[0])
    assert_array_equal(np.load(tmp_path / "out.npz")["probs"] == 0, np.isneginf(CHOICES))


def test_the_file_of_varying_choices(shared):
    found = read(shared.parent / "cases" / "varying_choices.jsonl")
    assert len(found.labels) == 120 and np.mean(found.logits.argmax(axis=1) == found.labels) == approx(0.7333, abs=1e-4)
