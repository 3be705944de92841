"""The `calib-jax` command."""

import contextlib
import gc
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import platformdirs

from calib_jax._core.words import naming_flags
from calib_jax.cli._parser import build_parser

__all__ = ["main"]

_CACHE_BYTES = 256 * 1024**2


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Without `argv` the process is taken to be the command's own, and gets a compilation cache.

    Returns:
        The exit status: 0, or 1 after a message about the input, 3 after a monitor's alarm or drift in `apply`, and 4
        if a monitor could not check.
    """
    flags = build_parser().parse_args(argv)
    try:
        with naming_flags(), warnings.catch_warnings(), _quick_start() if argv is None else contextlib.nullcontext():
            from calib_jax.cli import _commands  # only now, so that help and usage errors come at once

            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            return vars(_commands)[flags.command](flags) or 0
    except KeyboardInterrupt:
        return 130
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("RESOURCE_EXHAUSTED|Out of memory", str(error)):
            raise
        print("error: out of memory. Split the file into parts, or use a simpler --method.", file=sys.stderr)
        return 1
    except (ValueError, TypeError, OSError, FloatingPointError) as error:
        message = f"{error.filename}: {error.strerror}." if isinstance(error, OSError) and error.filename else error
        print(f"error: {message}", file=sys.stderr)
        return 1


@contextlib.contextmanager
def _quick_start() -> Iterator[None]:
    """What the command sets for a process of its own. The library itself changes no setting."""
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
