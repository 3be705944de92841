"""What the command sets for a process of its own. The library itself changes no setting."""

import contextlib
import gc
import logging
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import platformdirs

_CACHE_BYTES = 256 * 1024**2


@contextlib.contextmanager
def quick_start() -> Iterator[None]:
    # Importing and tracing make many lasting objects, which the collector would otherwise walk again and again.
    gc.set_threshold(200_000)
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
    folder_in_use = jax.config.values["jax_compilation_cache_dir"]
    if folder_in_use:
        _replace_unreadable_entries(Path(folder_in_use))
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
            _restore_access_times(folder)
            return folder
    return None


def _restore_access_times(folder: Path) -> None:
    """While any entry lacks its "-atime" file, JAX 0.10 stores nothing. An empty one means "long ago"."""
    names = set(os.listdir(folder))
    wanted = {name.removesuffix("-cache") + "-atime" for name in names if name.endswith("-cache")}
    for name in wanted - names:
        (folder / name).touch()


def _replace_unreadable_entries(folder: Path) -> None:
    """JAX never overwrites an entry, even a damaged one. So delete one that it has missed, before it stores it anew.

    Only JAX's log names the entry.
    """
    log = logging.getLogger("jax._src.compiler")
    shown_from = log.getEffectiveLevel()

    def delete_if_missed(record: logging.LogRecord) -> bool:
        missed = re.search(r"CACHE MISS .* with key '([^'/]+)'", record.getMessage())
        if missed:
            with contextlib.suppress(OSError):
                (folder / f"{missed[1]}-cache").unlink()
        return record.levelno >= shown_from

    log.setLevel(logging.DEBUG)
    log.addFilter(delete_if_missed)
