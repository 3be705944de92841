import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import calib_jax as cj
from calib_jax import ensembles
from calib_jax._fitted import KINDS, parts
from support import FITS, ROOT, members, succeeds

MEMBERS, LABELS = members()
SAMPLES = ROOT / "tests" / "samples" / "fitted_v1"
ON_MEMBERS = {
    "calibrate_then_pool": functools.partial(
        ensembles.fit_calibrate_then_pool, pool=functools.partial(ensembles.trimmed_pool, trim=1)
    ),
    "joint": ensembles.fit_joint,
    "pool_then_calibrate": functools.partial(ensembles.fit_pool_then_calibrate, pool=ensembles.median_pool),
}


@pytest.mark.parametrize("name", FITS | ON_MEMBERS)
def test_round_trip(tmp_path, name):
    logits = MEMBERS if name in ON_MEMBERS else MEMBERS[0]
    fitted = (FITS | ON_MEMBERS)[name](logits, LABELS, weights=np.ones(120, np.float32))
    cj.save(tmp_path / "model", fitted)
    loaded = cj.load(tmp_path / "model")
    assert jax.tree.structure(loaded) == jax.tree.structure(fitted)
    assert_array_equal(loaded(logits), fitted(logits))


def test_a_new_process_gives_the_same_output(tmp_path):
    fitted = FITS["temperature"](MEMBERS[0], LABELS)
    cj.save(tmp_path / "a.npz", fitted)
    output = succeeds(
        "-c", "import sys, calib_jax as cj; print(cj.load(sys.argv[1])([1., 2, 3, 4]).tolist())", tmp_path / "a.npz"
    )
    assert output.strip() == str(fitted([1.0, 2, 3, 4]).tolist())


def test_format_1_samples_cover_every_kind_and_open_whole():
    """Never regenerate these samples: they stand for what users have stored."""
    expected, seen = np.load(SAMPLES / "expected.npz"), set()
    for name in set(expected) - {"logits"}:
        loaded = cj.load(SAMPLES / f"{name}.npz")
        seen |= {type(part) for part in parts(loaded)}
        logits = expected["logits"] if name in ON_MEMBERS else expected["logits"][0]
        assert_allclose(loaded.compute()["nll"] if name == "totals" else loaded(logits), expected[name], atol=1e-5)
    assert seen == set(KINDS.values())
    model = cj.load(SAMPLES / "model.npz")
    assert model.class_names == ("a", "b", "c", "d") and model.certificate.certified


def test_unusable_files_are_explained(tmp_path):
    path, sample = tmp_path / "a.npz", SAMPLES / "temperature.npz"
    for write, message in (
        (lambda: path.write_bytes(sample.read_bytes()[:-40]), "cut off"),
        (lambda: np.savez(path, **dict(np.load(sample)) | {"format_version": 99}), "version 99.*Upgrade"),
        (lambda: np.savez(path, logits=MEMBERS), "not a saved"),
        (lambda: np.savez(path, format_version=1, structure=np.array([{}])), "never unpickled"),
    ):
        write()
        with pytest.raises(ValueError, match=message):
            cj.load(path)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "a.npz"
    path.write_bytes(b"old")
    with pytest.raises(TypeError, match="holds no code"):
        cj.save(path, ensembles.fit_pool_then_calibrate(MEMBERS, LABELS, pool=lambda z: z[0]))

    def full_disk(file, **_):
        file.write(b"half")
        raise OSError("No space left")

    monkeypatch.setattr(np, "savez_compressed", full_disk)
    with pytest.raises(OSError, match="No space"):
        cj.save(path, cj.load(SAMPLES / "temperature.npz"))
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]
