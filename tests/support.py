"""Made-up inputs and float64 references that several test files use."""

import contextlib
import ctypes
import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

import calib_jax as cj
from calib_jax._core import backend
from experiments.accelerator.enrolled import members, synthetic  # noqa: F401

ROOT = Path(__file__).parent.parent
FITS = {method.fit.__name__.removeprefix("fit_"): method.fit for method in cj.calibrators.METHODS.values()}
QUICK_FITS = ("temperature", "bayesian", "isotonic", "platt", "vector")  # one for each kind of solver


def allows(*messages):
    """Marks a test whose inputs earn these warnings, which other tests check. Any other is still an error."""
    return pytest.mark.filterwarnings(*(f"ignore:.*{message}:calib_jax.CalibrationWarning" for message in messages))


def in_tiers(names, *, quick=(), slow=None):
    """Parameters of which only some are quick. The others are slow, or if `slow` names some, left for a release."""
    tier = dict.fromkeys(names if slow is None else slow, (pytest.mark.slow,)) | dict.fromkeys(quick, ())
    assert set(tier) <= set(names)
    return [pytest.param(name, marks=tier.get(name, (pytest.mark.release,))) for name in names]


def probs(logits):
    return softmax(np.asarray(logits, float), axis=-1)


def nll(logits, labels):
    return -log_softmax(np.asarray(logits, float), axis=-1)[np.arange(len(labels)), labels].mean()


def best_temperature(loss):
    return np.exp(minimize_scalar(lambda x: loss(np.exp(x)), bounds=(-3, 3), options={"xatol": 1e-8}).x)


def python(*arguments, start=subprocess.run, **environment):
    """Run another interpreter that can import the project and the tests' helpers."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])} | environment
    command = [sys.executable, *map(str, arguments)]
    return start(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def succeeds(*arguments, **environment):
    result = python(*arguments, **environment)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@contextlib.contextmanager
def compilations():
    """The names of the programs that are compiled within, or fetched from the cache on disk."""
    names = []

    def record(event, _seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record)


def import_nnx():
    """Flax's NNX uses private parts of JAX, so a new JAX can be ahead of it, as 0.12.2 is of Flax 0.12.12."""
    return pytest.importorskip("flax.nnx", reason="this Flax cannot load NNX on this JAX", exc_type=ImportError)


def with_a_new_field(cls):
    """The settings class as a later release might have it."""
    return dataclasses.make_dataclass(cls.__name__, [("added", int, 0)], bases=(cls,), frozen=True, kw_only=True)


def padded(logits, labels):
    """A few rows, padded to the shape of `synthetic`, whose compilations then serve."""
    weights = np.float32(np.arange(120) < len(labels))
    return {
        "logits": np.resize(logits, (120, logits.shape[1])),
        "labels": np.resize(np.int32(labels), 120),
        "weights": weights,
    }


def lowered_for(platform, function, *arguments):
    """The program's text for "cpu", "cuda" or "tpu". Lowering needs no such device."""
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


@contextlib.contextmanager
def as_on_an_accelerator():
    """Make every choice as for an accelerator, and list the size of each JAX array that is read on the host.

    On a CPU such a read is no transfer, so JAX's transfer guard misses it, and NumPy takes the memory through the
    buffer protocol without running any Python. So that protocol is switched off here: a GPU's arrays lack it too.
    """
    sizes, array_type = [], type(jax.device_put(0))
    read = array_type._value

    def counted(array):
        sizes.append(array.size)
        return read.fget(array)

    # `tp_as_buffer` is the 21st word of a type object.
    protocol = ctypes.c_void_p.from_address(id(array_type) + 20 * ctypes.sizeof(ctypes.c_void_p))
    kept, protocol.value, array_type._value = protocol.value, None, property(counted)
    try:
        with backend.choosing("accelerator"):
            yield sizes
    finally:
        protocol.value, array_type._value = kept, read
