import socket
import subprocess

import jax
import numpy as np
import pytest
import tiny
from numpy.testing import assert_allclose

import calib_jax as cj
from support import python, succeeds

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def one_device():
    return tiny.logits(tiny.train())


@pytest.mark.parametrize("at_once", [1, 2, 9])
def test_any_number_of_members_predicts_at_once(at_once):
    weights, rows = np.random.default_rng(0).random((5, 4, 3), np.float32), np.eye(4, dtype=np.float32)
    predict = cj.parallel.ensemble_predictor(lambda w, x: x @ w, weights, members_at_once=at_once)
    assert_allclose(predict(rows), weights)
    assert ("scan" in str(jax.make_jaxpr(predict)(rows))) == (at_once < 5)


def check(folder, expected, meshes):
    results = dict(np.load(folder / "results.npz"))
    assert results.pop("count") == 45
    assert_allclose(results.pop("nll"), cj.metrics.nll(expected[0, 0], tiny.LABELS), atol=1e-4)
    assert len(results) == meshes
    for mesh, logits in results.items():
        assert_allclose(logits, expected, atol=1e-4, err_msg=mesh)


@pytest.mark.release
def test_four_devices_equal_one_although_no_count_divides(tmp_path, one_device):
    succeeds(tiny.__file__, "devices", tmp_path, JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu")
    check(tmp_path, one_device, meshes=3)


@pytest.mark.parametrize("members", [2, pytest.param(1, marks=pytest.mark.release)])
def test_two_processes_on_loopback_equal_one(tmp_path, one_device, members):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    hosts = [
        python(tiny.__file__, "hosts", tmp_path, address, i, members, start=subprocess.Popen, JAX_PLATFORMS="cpu")
        for i in range(2)
    ]
    try:
        for host in hosts:
            _, errors = host.communicate(timeout=240)
            assert host.returncode == 0, errors[-3000:]
    finally:
        for host in hosts:
            host.kill()
    check(tmp_path, one_device, meshes=1)
