import gc
import hashlib
import os
import platform
import re
import time
from pathlib import Path

import jax
import numpy as np
import platformdirs
import pytest

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 4)
# Neither changes a compiled program. Tracing makes many lasting objects, and only a profiler reads the locations.
gc.set_threshold(200_000)
jax.config.update("jax_traceback_in_locations_limit", 0)


def cache_folder():
    """One for each JAX and processor: an entry is machine code, and JAX's key leaves out the instruction set."""
    info = Path("/proc/cpuinfo")
    features = re.findall(r"(?m)^(?:flags|Features)\s*:(.*)", info.read_text())[:1] if info.exists() else []
    processor = hashlib.sha256(f"{platform.processor()}{features}".encode()).hexdigest()[:8]
    name = f"jax-{jax.__version__}-{platform.machine()}-{processor}"
    return platformdirs.user_cache_path("calib_jax-tests", appauthor=False) / name


# Compiling is most of the suite's time. The environment carries the cache to subprocesses and notebooks.
for name, value in {
    "jax_compilation_cache_dir": os.environ.get("JAX_COMPILATION_CACHE_DIR") or str(cache_folder()),
    "jax_persistent_cache_min_compile_time_secs": 0,
}.items():
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)


_NOT_OURS = (
    # One worker can meet an entry that another is still writing. It then compiles the program itself.
    "ignore:Error reading persistent compilation cache",
    # After a damaged checkpoint, Orbax's other reads end on a closed event loop, during whichever test runs then.
    "ignore:(?s).*Event loop is closed:pytest.PytestUnraisableExceptionWarning",
    # Orbax 0.12.13 is behind JAX 0.12.
    "ignore:jax.sharding.SingleDeviceSharding is deprecated:DeprecationWarning:orbax.*",
)


def pytest_configure(config):
    for line in _NOT_OURS:
        config.addinivalue_line("filterwarnings", line)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share programs and fixtures, so one worker runs them all, unless they name a group themselves."""
    for item in items:
        if item.get_closest_marker("xdist_group") is None:
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}.{item.path.stem}"))


def pytest_report_header():
    return f"jax {jax.__version__}, compilation cache: {jax.config.jax_compilation_cache_dir}"


@pytest.fixture(autouse=True)
def release_programs():
    """Each compiled kernel holds memory maps, and Linux ends a process at 65,530 of those."""
    maps, start = Path("/proc/self/maps"), time.process_time()
    yield
    may_have_compiled = time.process_time() - start > 0.2  # counting takes longer than many a test
    if may_have_compiled and maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()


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
