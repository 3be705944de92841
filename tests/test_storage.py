import dataclasses
import functools
import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import calib_jax as cj
from calib_jax import ensembles
from calib_jax._core.frozen import parts
from support import FITS, ROOT, in_tiers, members, succeeds

MEMBERS, LABELS = members()
SAMPLES = ROOT / "tests" / "samples" / "fitted_v1"
ON_MEMBERS = {
    "calibrate_then_pool": functools.partial(
        ensembles.fit_calibrate_then_pool, pool=functools.partial(ensembles.trimmed_pool, trim=1)
    ),
    "joint": ensembles.fit_joint,
    "pool_then_calibrate": functools.partial(ensembles.fit_pool_then_calibrate, pool=ensembles.median_pool),
}


@pytest.mark.parametrize(
    "name", in_tiers([*FITS, *ON_MEMBERS], quick=["temperature"], slow=["bayesian", "isotonic", *ON_MEMBERS])
)
def test_round_trip(tmp_path, name):
    logits = MEMBERS if name in ON_MEMBERS else MEMBERS[0]
    fitted = (FITS | ON_MEMBERS)[name](logits, LABELS, weights=np.ones(120, np.float32))
    cj.save(tmp_path / "model", fitted)
    loaded = cj.load(tmp_path / "model")
    assert jax.tree.structure(loaded) == jax.tree.structure(fitted)
    assert_array_equal(loaded(logits), fitted(logits))


@pytest.mark.slow
def test_a_new_process_gives_the_same_output(tmp_path):
    fitted = FITS["temperature"](MEMBERS[0], LABELS)
    cj.save(tmp_path / "a.npz", fitted)
    output = succeeds(
        "-c", "import sys, calib_jax as cj; print(cj.load(sys.argv[1])([1., 2, 3, 4]).tolist())", tmp_path / "a.npz"
    )
    assert output.strip() == str(fitted([1.0, 2, 3, 4]).tolist())


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.slow
def test_released_samples_open_whole(version):
    """Never regenerate these samples: they stand for what users have stored."""
    folder = SAMPLES.with_name(f"fitted_v{version}")
    expected, seen = np.load(folder / "expected.npz"), set()
    for name in set(expected) - {"logits"}:
        loaded = cj.load(folder / f"{name}.npz")
        seen |= {type(part) for part in parts(loaded)}
        if name == "pipeline":
            assert_allclose(loaded(None, expected["logits"][[0, 1, 2, 3, 4, 0]]), expected[name], atol=1e-5)
            continue
        logits = expected["logits"] if name in ON_MEMBERS else expected["logits"][0]
        result = loaded.compute()["nll"] if name == "totals" else getattr(loaded, "decide", loaded)(logits)
        assert_allclose(result, expected[name], atol=1e-5)
    assert len(seen) == {1: 14, 2: 33}[version]
    model = cj.load(folder / "model.npz")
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
    path.write_bytes(old := (SAMPLES / "vector.npz").read_bytes())
    with pytest.raises(TypeError, match="holds no code"):
        cj.save(path, dataclasses.replace(cj.load(SAMPLES / "pool_then_calibrate.npz"), pool=lambda z: z[0]))

    def full_disk(file, **_):
        file.write(b"half")
        raise OSError("No space left")

    monkeypatch.setattr(np, "savez_compressed", full_disk)
    with pytest.raises(OSError, match="No space"):
        cj.save(path, cj.load(SAMPLES / "temperature.npz"))
    assert path.read_bytes() == old and list(tmp_path.iterdir()) == [path]


def with_field(source, target, field, change):
    arrays = dict(np.load(source))
    name = json.loads(str(arrays["structure"]))["fields"][field]["array"]
    np.savez(target, **arrays | {name: change(arrays[name])})


@pytest.mark.parametrize(
    ("sample", "field", "change"),
    [
        ("temperature", "temperature", lambda x: -x),
        ("temperature", "temperature", lambda x: 0 * x),
        ("temperature", "temperature", lambda x: np.stack([x, x])),
        ("joint", "temperature", lambda x: np.inf * x),
        ("ensemble_temperature", "mixture", lambda x: 2 * x),
        ("vector", "bias", lambda x: x[:1]),
        ("matrix", "scale", lambda x: np.nan * x),
        ("platt", "a", lambda x: np.inf * x),
        ("histogram", "frequency", lambda x: -x),
        ("isotonic", "offsets", lambda x: 1000 * x),
        ("isotonic", "smoothing", lambda x: 0 * x),
    ],
)
def test_impossible_values_are_refused(tmp_path, sample, field, change):
    with_field(SAMPLES / f"{sample}.npz", tmp_path / "a.npz", field, change)
    with pytest.raises(ValueError, match=r"a\.npz is damaged.*impossible values"):
        cj.load(tmp_path / "a.npz")


@pytest.mark.slow
def test_any_flipped_bit_is_harmless_or_a_clear_error(tmp_path):
    whole, path = (SAMPLES / "temperature.npz").read_bytes(), tmp_path / "a.npz"
    expected = cj.load(SAMPLES / "temperature.npz").temperature
    for position in range(len(whole)):
        for bit in (0, 1 + position % 7):
            path.write_bytes(whole[:position] + bytes([whole[position] ^ 1 << bit]) + whole[position + 1 :])
            try:
                assert cj.load(path).temperature == expected
            except ValueError as error:
                assert "a.npz" in str(error)


def test_a_fit_that_bad_input_spoilt_is_not_saved(tmp_path):
    spoilt = jax.jit(cj.calibrators.fit_identity)(MEMBERS[0], LABELS + 1)
    assert spoilt.status == cj.Status.INVALID and np.isnan(spoilt(MEMBERS[0])).all()
    with pytest.raises(ValueError, match="bad input under jit"):
        cj.save(tmp_path / "a.npz", spoilt)


def test_flags_of_version_1_become_a_status(tmp_path):
    for sample, flag, value, status in (
        ("temperature", "at_bound", True, cj.Status.AT_BOUND),
        ("vector", "converged", False, cj.Status.NOT_CONVERGED),
    ):
        with_field(SAMPLES / f"{sample}.npz", tmp_path / "a.npz", flag, lambda _, value=value: np.array(value))
        loaded = cj.load(tmp_path / "a.npz")
        assert loaded.status == status and getattr(loaded, flag) == value
