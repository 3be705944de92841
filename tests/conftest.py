import os
from pathlib import Path

import jax
import numpy as np
import pytest

jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(autouse=True)
def quick_compilation(request, monkeypatch):
    """Compiling is most of the suite's time, so only tests marked `optimised` get optimised machine code."""
    quick = request.node.get_closest_marker("optimised") is None and not os.environ.get("CALIB_JAX_OPTIMISE_ALL")
    jax.config.update("jax_disable_most_optimizations", quick)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(quick))  # for subprocesses and notebooks


@pytest.fixture(scope="session")
def shared():
    folder = os.environ.get("CALIB_JAX_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs the real images and logits: set CALIB_JAX_DATA to their folder")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def real(shared):
    def load(name):
        with np.load(shared / "logits" / f"{name}.npz") as file:
            return file["logits"], file["labels"]

    return load
