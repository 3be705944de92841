import errno
import os
import re
import shutil
import types
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tiny
from numpy.testing import assert_array_equal

from calib_jax.training import _checkpoints
from calib_jax.training._checkpoints import Checkpoints
from support import ROOT


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(ROOT / "tests" / "samples" / "checkpoint_v1", tmp_path / "run")


def test_a_cut_off_checkpoint_is_named_in_one_line(run):
    for file in run.glob("member_0/**/d/*"):
        file.write_bytes(file.read_bytes()[:20])
    with pytest.raises(OSError, match=r"^[^\n]*member_0 is cut off or damaged[^\n]*Delete it[^\n]*$"):
        tiny.train(recipe=tiny.STORED, num_members=1, checkpoint_dir=run)


def test_a_read_only_folder_opens_but_is_refused_before_any_training(run, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    assert_array_equal(
        tiny.train(recipe=tiny.STORED, num_members=1, checkpoint_dir=run)["params"]["head"]["bias"], [[1, 2, 3]]
    )
    with pytest.raises(PermissionError, match=r"run\.json: its folder is read-only"):
        tiny.train(recipe=tiny.STORED, num_members=2, checkpoint_dir=run)


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(ocp.CheckpointManager, "save", full)
    with pytest.raises(OSError, match=r"Cannot write to .*member_0 \(No space left"):
        Checkpoints(tmp_path, {}, ()).save(0, 1, {"x": np.ones(1)})


@pytest.mark.parametrize("position", [0.5, *(pytest.param(x, marks=pytest.mark.slow) for x in (0.1, 0.9))])
def test_one_flipped_bit_in_a_large_array_is_caught(tmp_path, position):
    state = {"weights": np.random.default_rng(0).normal(size=800_000).astype(np.float32), "step": np.int32(3)}
    checkpoints = Checkpoints(tmp_path, {}, ())
    checkpoints.save(0, 1, state)
    assert_array_equal(checkpoints.restore(0, state)["weights"], state["weights"])
    largest = max(tmp_path.glob("member_0/**/d/*"), key=lambda file: file.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[int(position * len(content))] ^= 16
    largest.write_bytes(content)
    with pytest.raises(OSError, match=r"member_0 is cut off or damaged.*Delete it"):
        checkpoints.restore(0, state)


def test_an_array_that_training_has_widened_comes_back_whole(tmp_path):
    state = {"mean": np.float32([1.2345678]), "kernel": np.ones(2, jnp.bfloat16)}
    checkpoints = Checkpoints(tmp_path, {}, ())
    checkpoints.save(0, 1, state)
    restored = checkpoints.restore(0, {name: x.astype(jnp.bfloat16) for name, x in state.items()})
    for name, x in state.items():
        assert_array_equal(restored[name], x, strict=True)


@pytest.fixture
def mock_bucket(tmp_path, monkeypatch):
    local = _checkpoints.epath.Path
    bucket = types.SimpleNamespace(Path=lambda path: local(re.sub(r"^\w+://", f"{tmp_path}/mock/", str(path))))
    monkeypatch.setattr(_checkpoints, "epath", bucket)
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("mock_bucket")
def test_a_remote_path_goes_to_etils_and_never_to_a_local_folder():
    first = Checkpoints("gs://bucket/run", {"key": "a"}, ())
    first.check_writable()
    assert [path.name for path in Path("mock").rglob("*") if path.is_file()] == ["run.json"]
    first.save(0, 3, {"x": np.arange(2)})
    again = Checkpoints("gs://bucket/run", {"key": "a"}, ())
    assert again.epochs_done(0) == 3 and again.restore(0, {"x": np.arange(2)})["x"].tolist() == [0, 1]
    assert os.listdir() == ["mock"]


@pytest.mark.usefixtures("mock_bucket")
@pytest.mark.parametrize("folder", [Path("gs://bucket/run"), "s3://bucket/run", "ftp://bucket/run"])
def test_a_store_that_orbax_does_not_know_is_refused_before_any_training(folder):
    with pytest.raises(ValueError, match=r"starts with gs://.*give a local folder"):
        tiny.train(checkpoint_dir=folder)
    assert os.listdir() == []


@pytest.mark.usefixtures("mock_bucket")
def test_a_bucket_that_orbax_cannot_write_to_is_refused_before_any_training(monkeypatch):
    def denied(*_, **__):
        raise ValueError("PERMISSION_DENIED")

    monkeypatch.setattr(ocp.CheckpointManager, "save", denied)
    with pytest.raises(OSError, match=r"run \(PERMISSION_DENIED\).*credentials"):
        tiny.train(checkpoint_dir="gs://bucket/run")
