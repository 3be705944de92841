"""What the command sets for a process of its own. The library itself changes no setting."""

import contextlib
import gc
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import platformdirs

_CACHE_BYTES = 256 * 1024**2


@contextlib.contextmanager
def quick_start() -> Iterator[None]:
    # Importing and tracing make many lasting objects, which the collector would otherwise walk again and again.
    gc.set_threshold(200_000)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes 75% of a GPU at its start
    import jax

    # XLA's earlier code generator compiles our many small kernels a third sooner. An unknown flag ends the process.
    if jax.lib.__version__.startswith("0.10."):
        os.environ["XLA_FLAGS"] = f"--xla_cpu_use_fusion_emitters=false {os.environ.get('XLA_FLAGS', '')}"
    jax.config.update("jax_traceback_in_locations_limit", 0)  # only a profiler would read them
    folder = None if "JAX_COMPILATION_CACHE_DIR" in os.environ else _cache_folder()
    if folder:
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # A damaged, full or locked cache only costs a compilation.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    yield
    gc.freeze()  # nor need it walk them on the way out


def _cache_folder() -> Path | None:
    """None where there is no place to write."""
    folder = platformdirs.user_cache_path("calib_jax", appauthor=False)
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)  # it holds code that the command runs
        if os.access(folder, os.W_OK):
            return folder
    return None
