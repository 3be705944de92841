import errno
import os
import shutil
import types
from pathlib import Path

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
        tiny.train(num_members=1, checkpoint_dir=run)


def test_a_read_only_folder_opens_but_is_refused_before_any_training(run, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    assert_array_equal(tiny.train(num_members=1, checkpoint_dir=run)["params"]["head"]["bias"], [[1, 2, 3]])
    with pytest.raises(PermissionError, match=r"run\.json: its folder is read-only"):
        tiny.train(num_members=2, checkpoint_dir=run)


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(ocp.CheckpointManager, "save", full)
    with pytest.raises(OSError, match=r"Cannot write to .*member_0 \(No space left"):
        Checkpoints(tmp_path, {}, ()).save(0, 1, {"x": np.ones(1)})


def test_a_remote_path_goes_to_etils_and_never_to_a_local_folder(tmp_path, monkeypatch):
    local = _checkpoints.epath.Path
    bucket = types.SimpleNamespace(Path=lambda path: local(str(path).replace("gs://", f"{tmp_path}/mock/")))
    monkeypatch.setattr(_checkpoints, "epath", bucket)
    monkeypatch.chdir(tmp_path)
    Checkpoints("gs://bucket/run", {"key": "a"}, ()).save(0, 3, {"x": np.arange(2)})
    again = Checkpoints("gs://bucket/run", {"key": "a"}, ())
    assert again.epochs_done(0) == 3 and again.restore(0, {"x": np.arange(2)})["x"].tolist() == [0, 1]
    for mangled in (Path("gs://bucket/run"), "ftp://bucket/run"):
        with pytest.raises(ValueError, match="starts with gs://"):
            Checkpoints(mangled, {}, ())
    assert os.listdir() == ["mock"]
