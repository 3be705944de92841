import errno
import os
import signal
from pathlib import Path

import numpy as np
import pytest

import calib_jax as cj
from calib_jax._core.atomic import PAGE, write_text
from calib_jax.storage import atomic_write
from support import ROOT, python, synthetic


def test_the_longest_name(tmp_path):
    with atomic_write(path := tmp_path / ("é" * 127)) as file:
        file.write(b"whole")
    assert path.read_bytes() == b"whole" and len(os.listdir(tmp_path)) == 1


def test_a_full_disk_names_the_file_and_keeps_the_old_one(tmp_path):
    (path := tmp_path / "model.npz").write_bytes(b"old")
    with pytest.raises(OSError, match=r"^Cannot write .*model\.npz: No space left on device\.$"), atomic_write(path):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert path.read_bytes() == b"old" and os.listdir(tmp_path) == ["model.npz"]


@pytest.mark.slow
def test_a_killed_writers_scratch_file_goes_once_it_is_old(tmp_path):
    script = "import os, sys, calib_jax as cj\nwith cj.storage.atomic_write(sys.argv[1]): os.kill(os.getpid(), 9)"
    assert python("-c", script, tmp_path / "a").returncode == -signal.SIGKILL
    (scratch,) = tmp_path.iterdir()
    with atomic_write(tmp_path / "a"):
        assert scratch.exists()
    os.utime(scratch, (0, 0))
    with atomic_write(tmp_path / "a"):
        assert not scratch.exists()


def test_a_remote_path_is_refused():
    with pytest.raises(ValueError, match="not a local path"), atomic_write("gs://bucket/model.npz"):
        pass


def test_an_output_replaces_its_own_kind_and_no_other(tmp_path):
    rows = cj.predictions.from_arrays(*synthetic())
    model = cj.load(ROOT / "tests" / "samples" / "fitted_v1" / "model.npz")
    writers = {
        "model.npz": lambda path: cj.save(path, model),
        "out.npz": lambda path: cj.predictions.write_calibrated(path, rows, model),
        "out.csv": lambda path: cj.predictions.write_calibrated(path, rows, model),
        "page.csv": lambda path: write_text(path, "<!doctype html>\n", PAGE),
    }
    np.savez(tmp_path / "scores.npz", class_names=["a", "b"], probs=np.eye(2))
    (tmp_path / "scores.csv").write_text("id,p_mel,prediction,label\n1,0.2,nv,nv\n")
    (tmp_path / "top.csv").write_bytes(b"id,prediction,confidence,label\r\n1,nv,0.8,nv\r\n")
    for i, header in enumerate(["label,prediction,confidence", "p_a,label,prediction", "p_a,prediction,confidence,y"]):
        (tmp_path / f"from_excel_{i}.csv").write_bytes(f"{header}\r\n".encode())
    for name, write in writers.items():
        (tmp_path / name).touch()  # as mktemp leaves it
        write(tmp_path / name)
        write(tmp_path / name)
    for name, write in writers.items():
        for other in tmp_path.iterdir():
            if other.stem != Path(name).stem:
                before = other.read_bytes()
                with pytest.raises(FileExistsError, match="would be lost"):
                    write(other)
                assert other.read_bytes() == before
