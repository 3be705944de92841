"""The `calib-jax` command."""

import contextlib
import sys
import warnings
from collections.abc import Sequence

from calib_jax.cli._parser import build_parser
from calib_jax.cli._process import quick_start

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 0, or 1 after a message about the input.

    Without `argv` the process is taken to be the command's own, and gets a compilation cache.
    """
    flags = build_parser().parse_args(argv)
    try:
        with warnings.catch_warnings(), quick_start() if argv is None else contextlib.nullcontext():
            from calib_jax.cli import _commands  # only now, so that help and usage errors come at once

            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            getattr(_commands, flags.command)(flags)
    except KeyboardInterrupt:
        return 130
    except MemoryError:
        print("error: out of memory. Split the file into parts.", file=sys.stderr)
        return 1
    except (ValueError, TypeError, OSError, FloatingPointError) as error:
        message = f"{error.filename}: {error.strerror}." if isinstance(error, OSError) and error.filename else error
        print(f"error: {message}", file=sys.stderr)
        return 1
    return 0
