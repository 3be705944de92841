"""What spares people a wait: padded rows, lazy imports and the command's cache. None of it may change a result."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import calib_jax as cj
from calib_jax._core.frozen import KINDS as STORED_KINDS
from calib_jax._core.frozen import is_builtin
from calib_jax._core.padding import padded_count
from calib_jax.cli import _parser, main
from calib_jax.predictions._read.source import KINDS
from support import best_temperature, compilations, nll, probs, python, succeeds, synthetic


def test_nearby_row_counts_compile_nothing_and_match_scipy():
    def calibrated(rows):
        logits, labels = synthetic(rows, rows=rows)
        fitted = cj.calibrators.fit_temperature(cj.from_probs(np.float32(probs(logits))), labels)
        output = fitted(logits)
        assert isinstance(output, jax.Array) and cj.metrics.ece(output, labels) > 0
        assert_allclose(fitted.temperature, best_temperature(lambda t: nll(logits / t, labels)), rtol=1e-4)
        assert_allclose(np.exp(output), probs(logits / float(fitted.temperature)), atol=1e-5)

    calibrated(100)
    with compilations() as compiled:
        for rows in (65, 99, 101, 127, 128):
            calibrated(rows)
    assert compiled == []


@pytest.mark.parametrize("classes", [2, 10, 1000])
def test_there_are_few_sizes_and_large_inputs_grow_little(classes):
    rows = np.arange(1, 2**22 // classes, max(100 // classes, 1))
    counts = np.array([padded_count(int(n), int(n) * classes) for n in rows])
    assert (counts >= rows).all() and len(set(counts)) <= 40
    assert (counts <= 1.25 * rows)[rows * classes > 2**15].all()


def test_padding_keeps_the_device_the_shape_and_the_row_of_an_error():
    logits, labels = synthetic()
    device = jax.devices()[2]
    pixels = jax.device_put(logits.reshape(2, 6, 10, 4), device)
    output = cj.calibrators.fit_temperature(pixels, labels.reshape(2, 6, 10))(pixels)
    assert output.shape == pixels.shape and output.devices() == {device}
    with pytest.raises(ValueError, match="row 119 is 4294967296"):
        cj.metrics.nll(logits, np.append(np.int64(labels[:-1]), 2**32))


def test_constants_inside_a_users_jit_keep_their_shape():
    logits, labels = synthetic()
    fitted = cj.calibrators.fit_temperature(logits, labels)
    assert_allclose(jax.jit(lambda: fitted(logits))(), fitted(logits), atol=1e-5)


def test_a_users_own_fit_sees_no_extra_rows():
    assert cj.guarded(lambda logits, *, weights: len(logits))(np.zeros((70, 2))) == 70


def test_help_imports_nothing_heavy():
    result = python("-X", "importtime", "-m", "calib_jax", "fit", "--help")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--max-risk" in result.stdout and "argparse" in imported and not {"jax", "numpy"} & imported
    assert (tuple(cj.calibrators.METHODS), KINDS) == (_parser.METHODS, _parser.KINDS)


@pytest.mark.slow
def test_a_fresh_process_knows_every_stored_kind():
    script = "from calib_jax._core.frozen import KINDS, class_of; class_of('unknown'); print(*KINDS)"
    assert {name for name, cls in STORED_KINDS.items() if is_builtin(cls)} <= set(succeeds("-c", script).split())


@pytest.mark.release
def test_the_command_fits_as_the_library_does_with_a_new_a_full_or_no_cache(tmp_path, monkeypatch):
    logits, labels = synthetic(rows=600, classes=2, temperature=2)
    np.savez(tmp_path / "val.npz", logits=logits, labels=labels)
    fit = ["fit", str(tmp_path / "val.npz"), "-o", str(tmp_path / "model.npz"), "--method", "bayesian"]
    fit += ["--max-risk", "0.3"]
    settings = dict(jax.config.values)
    assert main(fit) == 0 and jax.config.values == settings
    expected = cj.load(tmp_path / "model.npz")
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")

    def check(home, *arguments):
        result = python("-m", "calib_jax", *arguments, HOME=str(home), XDG_CACHE_HOME=str(home))
        assert result.returncode == 0 and "cache" not in result.stderr, result.stderr
        model = cj.load(tmp_path / "model.npz")
        assert_allclose(np.exp(model(logits)), np.exp(expected(logits)), atol=1e-3)
        assert_allclose(model.certificate.coverage, expected.certificate.coverage, atol=1e-6)
        return set(home.rglob("*-cache"))

    entries = check(tmp_path / "home", *fit)
    assert entries and check(tmp_path / "home", *fit) == entries
    apply = ["apply", tmp_path / "model.npz", tmp_path / "val.npz", "-o", tmp_path / "out.csv"]
    assert not check(tmp_path / "val.npz" / "no folder", *apply)


@pytest.mark.slow
def test_a_damaged_cache_only_costs_time(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    script = """if True:
        import jax
        from calib_jax.cli import _quick_start

        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        with _quick_start():
            values = [float(function(1.0)) for function in (jax.lax.sin, jax.lax.cos, jax.lax.exp, jax.lax.log)]
        print(events.count("/jax/compilation_cache/cache_hits"), *values)
    """

    def hits():
        result = python("-c", script, HOME=str(tmp_path), XDG_CACHE_HOME=str(tmp_path))
        assert result.returncode == 0 and "cache" not in result.stderr.lower(), result.stderr
        count, *values = map(float, result.stdout.split())
        assert_allclose(values, [np.sin(1), np.cos(1), np.e, 0], atol=1e-6)
        return count

    assert hits() == 0
    emptied, cut_off, deleted, sound = sorted(tmp_path.rglob("*-cache"))
    emptied.write_bytes(b"")
    cut_off.write_bytes(cut_off.read_bytes()[:50])
    deleted.unlink()
    orphan = sound.with_name("of-another-command-cache")  # and without its "-atime" file
    orphan.write_bytes(sound.read_bytes())
    assert hits() == 1
