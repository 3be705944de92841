"""The `calib-jax` command."""

import contextlib
import re
import sys
import warnings
from collections.abc import Sequence

from calib_jax._core.words import naming_flags
from calib_jax.cli._parser import build_parser
from calib_jax.cli._process import quick_start

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Without `argv` the process is taken to be the command's own, and gets a compilation cache.

    Returns:
        The exit status: 0, or 1 after a message about the input, 3 after a monitor's alarm or drift in `apply`, and 4
        if a monitor could not check.
    """
    flags = build_parser().parse_args(argv)
    try:
        with naming_flags(), warnings.catch_warnings(), quick_start() if argv is None else contextlib.nullcontext():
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
