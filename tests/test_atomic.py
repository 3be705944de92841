import errno
import os
import signal

import pytest

from calib_jax.storage import atomic_write
from support import python


def test_the_longest_name(tmp_path):
    with atomic_write(path := tmp_path / ("é" * 127)) as file:
        file.write(b"whole")
    assert path.read_bytes() == b"whole" and len(os.listdir(tmp_path)) == 1


def test_a_full_disk_names_the_file_and_keeps_the_old_one(tmp_path):
    (path := tmp_path / "model.npz").write_bytes(b"old")
    with pytest.raises(OSError, match=r"^Cannot write .*model\.npz: No space left on device\.$"), atomic_write(path):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert path.read_bytes() == b"old" and os.listdir(tmp_path) == ["model.npz"]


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
