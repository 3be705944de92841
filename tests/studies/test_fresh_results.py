"""Nothing that was stored is reused after what it came from has changed."""

import os
import sys

import numpy as np
import pytest

import calib_jax as cj
from experiments import catalogue
from experiments.common import cache, datasets, flags
from experiments.common.fingerprints import fingerprint
from experiments.common.networks import Network

fingerprint = fingerprint.__wrapped__  # as in a new process


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "train.npz").write_bytes(bytes(3 << 20))
    return tmp_path / "set"


def test_the_first_contents_keep_the_released_key_and_any_edit_gets_another(folder, tmp_path):
    assert fingerprint(folder, tmp_path) == "632a2217f587d5d6"
    (folder / "train.npz").write_bytes(bytes(2 << 20) + b"x" + bytes((1 << 20) - 1))
    assert fingerprint(folder, tmp_path) != "632a2217f587d5d6"
    (folder / "train.npz").write_bytes(bytes(3 << 20))
    assert fingerprint(folder, tmp_path) == "632a2217f587d5d6"


def test_data_behind_symbolic_links_counts(folder, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (folder / "linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere" / "loop").symlink_to(folder)
    found = set()
    for text in "ab":
        (tmp_path / "elsewhere" / "image.png").write_text(text)
        found.add(fingerprint(folder, tmp_path / "out"))
    assert len(found) == 2


def test_a_released_cache_that_is_older_than_its_data_gets_a_warning(folder, tmp_path, capsys):
    cache.Run(tmp_path, tmp_path, 0).cached("x", 0, lambda: {"logits": 0})
    os.utime(next(tmp_path.glob("logits/*")), (0, 0))
    fingerprint(folder, tmp_path)
    assert "newer than the logits" in capsys.readouterr().err


def test_a_cut_off_cache_is_named(tmp_path):
    run = cache.Run(tmp_path, tmp_path, 0)
    run.cached("x", 0, lambda: {"logits": np.arange(100)})
    (path,) = tmp_path.glob("logits/*")
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(ValueError, match=f"{path.name} is cut off"):
        run.cached("x", 0, dict)


def test_a_users_data_set_counts_by_its_images(tmp_path, monkeypatch):
    images, found = cj.data.ImageSet(np.zeros((2, 1, 1, 1), np.uint8), [0, 1], "ab"), set()
    monkeypatch.setitem(catalogue.datasets, "mine", lambda *_: (images, images))
    for images.images[1] in (0, 0, 1):
        datasets._hash_of_images.cache_clear()
        found.add(datasets.identity(cache.Run(tmp_path, tmp_path, 0), "mine"))
    assert len(found) == 2


BUILDERS = {
    "Linen": "lambda count: nn.Dense(count, blocks.BIAS)",
    "a partial": "functools.partial(nn.Dense, use_bias=blocks.BIAS)",
    "NNX": "lambda count, rngs: nnx.Linear(2, count, use_bias=blocks.BIAS, rngs=rngs)",
    "NNX in two steps": "lambda count: lambda rngs: nnx.Linear(2, count, use_bias=blocks.BIAS, rngs=rngs)",
}


@pytest.mark.parametrize("builder", BUILDERS.values(), ids=BUILDERS)
def test_a_users_network_counts_by_its_file_and_all_that_this_imports(builder, tmp_path, monkeypatch):
    monkeypatch.setattr(catalogue, "networks", catalogue.Catalogue("network"))
    monkeypatch.setattr(catalogue, "extensions", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    imports = "import functools\nimport flax.linen as nn\nfrom experiments import catalogue\nfrom mylab import blocks"
    files = {
        "mine.py": f"{imports}\ncatalogue.networks.add('mine', {builder})",
        "mylab/blocks.py": "from .sizes import BIAS\ndef later():\n    import mylab.lazy",
        "mylab/sizes.py": "BIAS = True",
        "mylab/lazy.py": "",
        "mylab/unused.py": "",
    }
    (tmp_path / "mylab").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    flags._run_file(tmp_path / "mine.py")
    for name in [name for name in sys.modules if name.startswith("mylab")]:
        del sys.modules[name]

    def key():
        return cache.Run(tmp_path, tmp_path, 0).path("x", "y", Network("mine", cj.training.Recipe()).identity)

    for name, text in files.items():
        before = key()
        (tmp_path / name).write_text(f"{text}\nedited = True")
        assert (key() == before) == ("unused" in name), name


def test_a_users_data_set_must_keep_each_group_on_one_side(tmp_path, monkeypatch):
    images = cj.data.ImageSet(np.zeros((2, 1, 1, 1), np.uint8), [0, 1], "ab", groups=["p", "q"])
    monkeypatch.setitem(catalogue.datasets, "mine", lambda *_: (images, images.take([1])))
    with pytest.raises(ValueError, match="'q' is on both sides"):
        datasets.train_and_test(tmp_path, "mine", None, 0)
